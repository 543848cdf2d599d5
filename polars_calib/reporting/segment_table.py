"""The report's section on the groups of `by`."""

from typing import Any

import polars as pl

from polars_calib.key_text import labels
from polars_calib.reporting.classes import model_of, top_label_of
from polars_calib.reporting.evidence import Evidence, buckets_of
from polars_calib.reporting.faults import Rates, sized
from polars_calib.reporting.figures import Figure, reliability_figure
from polars_calib.reporting.fixes import Fixes
from polars_calib.reporting.verdicts import verdicts
from polars_calib.streaming.passes import GROUP
from polars_calib.text import printable

MOST_ROWS = 30
MOST_DIAGRAMS = 6


def segment_table(evidence: Evidence, alpha: float) -> dict[str, Any]:
    """Those with evidence first, by the least that their error can be; then the others, by how near they come to it."""
    judged = verdicts(evidence, evidence.groups, alpha).filter(pl.col("score").is_not_null())
    sure_size = pl.when("evident").then(-pl.col("calibration_lower").fill_null(0))
    ordered = judged.sort(sure_size, "calibration_p_value", nulls_last=True, maintain_order=True)

    # The forecasters take turns, so that one which is bad everywhere leaves room for the others' faults.
    ranked = ordered.with_row_index("place").with_columns(turn=pl.int_range(pl.len()).over("forecaster"))
    shown = ranked.sort("turn", "place").head(MOST_ROWS).sort("place")
    captions = pl.Series(labels(evidence.groups.keys[shown[GROUP].to_numpy()]), dtype=pl.String)
    rows = [_described(evidence, row) for row in shown.with_columns(label=captions).to_dicts()]
    faulty = [row for row in rows if row["evident"]]
    return {
        "rows": rows,
        "worst": rows[0],
        "tested": judged.height,
        "testable": judged["adjusted"].is_not_null().any(),
        "groups": judged[GROUP].n_unique(),
        "flagged": judged.filter("evident")[GROUP].n_unique(),
        "fixes": _fixes(evidence, faulty),
        "diagrams": [_figure(evidence, row) for row in sorted(faulty, key=lambda row: row["turn"])[:MOST_DIAGRAMS]],
    }


def _drawn(evidence: Evidence, row: dict[str, Any]) -> pl.DataFrame:
    forecaster = row["forecaster"]
    if evidence.scoring.sums_classes:
        forecaster = top_label_of(evidence.scoring.forecasts, forecaster)
    return buckets_of(evidence.groups, row[GROUP], forecaster)


def _described(evidence: Evidence, row: dict[str, Any]) -> dict[str, Any]:
    return sized(evidence, evidence.groups, row) | {"shown": Rates.of(_drawn(evidence, row))}


def _figure(evidence: Evidence, row: dict[str, Any]) -> Figure:
    note = (
        f"The top label of {row['forecast']}"
        if evidence.scoring.sums_classes
        else f"{row['forecast']} is {row['fault']}"
    )
    return reliability_figure(evidence, _drawn(evidence, row), row["label"], note, row["forecaster"])


def _fixes(evidence: Evidence, faulty: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """One call for each model, since a fit by group corrects all its segments."""
    scoring = evidence.scoring
    shapes: dict[int, bool] = {}
    for row in faulty:
        shapes.setdefault(model_of(scoring, row["forecaster"]), row["any_shape"])
    names = scoring.forecasts.model_names
    return [
        (printable(names[model]), Fixes(scoring.forecasts, model).by_groups(scoring.by, any_shape=any_shape))
        for model, any_shape in shapes.items()
    ]
