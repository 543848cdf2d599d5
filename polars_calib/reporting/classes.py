"""Which parts of a multiclass forecast are worth a diagram."""

from collections.abc import Sequence

import polars as pl

from polars_calib.inputs.forecasts import Forecasts
from polars_calib.reporting.evidence import GroupedSums
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.passes import GROUP
from polars_calib.text import printable

BANDS = 10
TOP_FORECASTS = "top-label forecasts"


def top_label_of(forecasts: Forecasts, model: int) -> int:
    """Its number among the forecasters of a summed multiclass score."""
    return len(forecasts.columns) + model


def class_of(forecasts: Forecasts, model: int, label: int) -> int:
    return model * len(forecasts.models[0]) + label


def has_classes(scoring: Scoring) -> bool:
    """Whether each class has buckets of its own."""
    return scoring.forecasts.labels is not None and not scoring.forecasts.top_label


def model_of(scoring: Scoring, scored: int) -> int:
    """The forecast that a row of the score table belongs to."""
    return scored // len(scoring.forecasts.models[0]) if scoring.per_class else scored


def class_caption(forecasts: Forecasts, label: int) -> str:
    assert forecasts.labels is not None
    return printable(f"Class {forecasts.labels[label]}")


def places_by_caption(scoring: Scoring, model: int, labels: Sequence[int]) -> dict[str, int]:
    """The top label, unless each class is scored alone, and then these classes."""
    forecasts = scoring.forecasts
    top_label = {"Top label": top_label_of(forecasts, model)} if scoring.sums_classes else {}
    return top_label | {class_caption(forecasts, label): class_of(forecasts, model, label) for label in labels}


def most_biased(forecasts: Forecasts, bucket_sums: GroupedSums, group: int, model: int) -> tuple[int, str]:
    """The number and name of the part of a summed score, a class or the top label, that is most surely off."""
    assert forecasts.labels is not None
    first, top = class_of(forecasts, model, 0), top_label_of(forecasts, model)
    is_own = pl.col("forecaster").is_in([*range(first, first + len(forecasts.labels)), top])
    surplus = pl.col("event_weight").sum() - pl.col("forecast_sum").sum()
    parts = bucket_sums.result.filter(pl.col(GROUP) == group, is_own).group_by("forecaster")
    scores = parts.agg(z=(surplus.abs() / pl.col("level_variance").sum().sqrt()).fill_nan(0))
    forecaster = scores.sort("z", "forecaster")["forecaster"][-1]
    if forecaster == top:
        return top, TOP_FORECASTS
    return forecaster, printable(f"forecasts of class {forecasts.labels[forecaster - first]}")


def worst_classes(forecasts: Forecasts, bucket_sums: pl.DataFrame, most: int, model: int | None = None) -> list[int]:
    """The places of the labels with the largest squared error beyond noise, in one model or in any."""
    classes = len(forecasts.models[0])
    forecaster, weight, expected = pl.col("forecaster"), pl.col("weight"), pl.col("forecast_sum")
    buckets = bucket_sums.filter(forecaster < len(forecasts.columns), weight > 0)
    if model is not None:
        buckets = buckets.filter(forecaster // classes == model)
    bands = buckets.group_by(forecaster, band=(expected / weight * BANDS).floor()).agg(
        pl.col("n", "weight", "forecast_sum", "event_weight").sum()
    )
    noise = expected * (weight - expected) / pl.col("n")
    excess = ((pl.col("event_weight") - expected) ** 2 - noise) / weight
    errors = bands.group_by(forecaster).agg(error=excess.sum())
    by_label = errors.group_by(label=forecaster % classes).agg(pl.col("error").max())
    return by_label.sort("error", "label", descending=[True, False])["label"].head(most).to_list()
