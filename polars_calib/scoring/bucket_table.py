"""The `buckets` table, which is also a stored format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.frames import collect
from polars_calib.inputs.columns import Column, names_of
from polars_calib.intervals import normal_quantile, wilson
from polars_calib.scoring.clusters import ClusterSums
from polars_calib.scoring.decomposition import INDICES
from polars_calib.scoring.sampling import Sampling, sampled_sums
from polars_calib.scoring.schemes.ordered import OrderedScheme
from polars_calib.scoring.scores import COUNTS, Scoring, forecaster_name, result_schema
from polars_calib.streaming.passes import GROUP, Grouped, with_keys
from polars_calib.streaming.sources import Source

FORMAT = 1
STORED_SUMS = ["weight", "event_weight", "forecast_sum"]
LOSS_SUMS = {"brier": "brier_sum", "log": "log_loss_sum"}  # named by rule, so that a lazy rollup knows its columns
MOMENT = "moment_"  # starts the names of the further sums that `confidence=` stores


@dataclass(frozen=True)
class Layout:
    """How a bucket table was made. Each of its rows carries this, so that it survives any file format."""

    buckets: str
    rule: str
    weighted: bool
    classes: Sequence[str] | None  # the columns of a multiclass forecast that is scored as one
    format: int = FORMAT

    @classmethod
    def of(cls, scoring: Scoring, model: Sequence[Column]) -> Layout:
        return cls(
            buckets=repr(scoring.scheme),
            rule=scoring.rule,
            weighted=scoring.forecasts.weight is not None,
            classes=names_of(model) if scoring.sums_classes else None,
        )


def bucket_table(scoring: Scoring, source: Source) -> Any:
    schema = result_schema(scoring.by, _columns(scoring))
    return source.summary(scoring.bucket_pass.as_pass(source), partial(_finish, scoring), schema)


def _columns(scoring: Scoring) -> list[str]:
    columns = ["forecast", "lower", "upper", "n", "events", "mean_forecast", "observed", *INDICES]
    if scoring.confidence is not None:
        columns += ["observed_lower", "observed_upper"]
    columns += [*STORED_SUMS, LOSS_SUMS[scoring.rule], "n_missing", "group_n", "layout"]
    return [*columns, *(MOMENT + name for name in scoring.bucket_pass.terms.moments)]


def _finish(scoring: Scoring, source: Source, counted: Grouped[pl.DataFrame]) -> pl.DataFrame:
    buckets = scoring.decomposition.with_indices(scoring.bucket_pass.finish(source, counted))
    forecasters = len(scoring.forecasts.names)
    shown = _listed(buckets, forecasters).with_columns(
        forecaster_name(scoring.forecasts.names),
        pl.col(COUNTS).cast(pl.Int64),
        pl.when(pl.col("weight") > 0).then(pl.col("mean_forecast", "observed")),
        pl.col("loss_sum").alias(LOSS_SUMS[scoring.rule]),
        pl.col(scoring.bucket_pass.terms.moments).name.prefix(MOMENT),
        layout=_layout(scoring),
    )
    if isinstance(scoring.scheme, OrderedScheme):
        shown = _with_bounds_as_written(scoring, shown)
    table = collect(shown, counted.result.height)
    if scoring.confidence is not None:
        table = with_intervals(table, scoring.confidence, groups=counted.keys.height, forecasters=forecasters)
    return with_keys(counted.keys, table.select(GROUP, *_columns(scoring)))


def _layout(scoring: Scoring) -> pl.Expr:
    models = scoring.forecasts.models if scoring.sums_classes else [scoring.forecasts.columns]
    layouts = [json.dumps(asdict(Layout.of(scoring, model))) for model in models]
    return (pl.col("forecaster") // len(models[0])).replace_strict(range(len(models)), layouts, return_dtype=pl.String)


def _listed(buckets: pl.LazyFrame, forecasters: int) -> pl.LazyFrame:
    """The non-empty buckets in order, with the count of missing rows on each forecaster's first.

    A forecaster whose rows were all left out keeps one row without bounds, so that `rollup` counts them.
    """
    owner = pl.col("owner")
    totalled = buckets.with_columns(owner=pl.col(GROUP) * forecasters + pl.col("forecaster")).with_columns(
        group_n=pl.col("n").sum().over(owner), all_missing=pl.col("n_missing").sum().over(owner)
    )
    only_missing = (pl.col("group_n") == 0) & (pl.col("n_missing") > 0)
    listed = totalled.filter((pl.col("n") > 0) | only_missing).sort(owner, "lower", "upper")
    return listed.with_columns(n_missing=pl.when(owner.ne_missing(owner.shift())).then("all_missing").otherwise(0))


def _with_bounds_as_written(scoring: Scoring, table: pl.LazyFrame) -> pl.LazyFrame:
    """Bounds that are forecasts show 0.7 for a Float32 0.7, not 0.699999988."""
    forecasts, bounds = scoring.forecasts, pl.col("lower", "upper")
    for dtype in (pl.Float32, pl.Float16):
        narrow = [place for place in range(len(forecasts.names)) if forecasts.dtype_of(place) == dtype]
        if narrow:
            written = bounds.cast(dtype).cast(pl.String).cast(pl.Float64)
            table = table.with_columns(pl.when(pl.col("forecaster").is_in(narrow)).then(written).otherwise(bounds))
    return table


@np.errstate(all="ignore")
def with_intervals(
    table: pl.DataFrame, confidence: float, *, groups: int, forecasters: int, split: pl.DataFrame | None = None
) -> pl.DataFrame:
    """Add an interval for each bucket's observed rate. It is clustered if the buckets are also given `split`."""
    sums = sampled_sums(table, groups, forecasters)
    size = Sampling(sums).bucket_size(sums["observed"])
    if split is None:
        ends = wilson(sums["observed"], size, normal_quantile(confidence))
    else:
        by_cluster = ClusterSums(split.lazy(), sums)
        ends = wilson(sums["observed"], by_cluster.bucket_size(size), by_cluster.of_buckets.quantile(confidence))
        ends = tuple(np.where(by_cluster.of_buckets.count > 1, ends, np.nan))
    lower, upper = np.full((2, table.height), np.nan)
    filled = table["n"].to_numpy() > 0
    lower[filled], upper[filled] = ends
    return table.with_columns(
        observed_lower=pl.Series(lower, nan_to_null=True), observed_upper=pl.Series(upper, nan_to_null=True)
    )
