"""The `score` table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema, collect, floats
from polars_calib.inputs.columns import Column, require_room, schema_of
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.inputs.models import summed_name
from polars_calib.inputs.options import require_confidence
from polars_calib.scoring.bucket_pass import BucketPass
from polars_calib.scoring.clusters import CLUSTER, ClusterSums, pooled
from polars_calib.scoring.decomposition import Decomposition, score_columns
from polars_calib.scoring.losses import Loss, loss_named
from polars_calib.scoring.schemes import Scheme, require_scheme
from polars_calib.scoring.schemes.fixed import FixedScheme
from polars_calib.scoring.schemes.ordered import Exact
from polars_calib.scoring.terms import Terms
from polars_calib.streaming.passes import GROUP, Grouped, with_keys
from polars_calib.streaming.sources import Source
lazy from polars_calib.scoring.clustered_intervals import clustered_intervals
lazy from polars_calib.scoring.sampling import sampled_sums
lazy from polars_calib.scoring.uncertainty import intervals, uncertainty_columns

COUNTS = ("n", "n_missing", "events", "group_n")
_TEXTS = ("forecast", "layout")


def result_schema(by: Sequence[Column], columns: Sequence[str]) -> Schema:
    require_room(by, columns)
    schema = schema_of(by) | dict.fromkeys(columns, pl.Float64())
    schema |= {name: pl.Int64() for name in columns if name in COUNTS}
    schema |= {name: pl.String() for name in columns if name in _TEXTS}
    return schema


def forecaster_name(names: Sequence[str]) -> pl.Expr:
    """The `forecast` column, from the `forecaster` numbers."""
    if len(names) == 1:
        return pl.lit(names[0]).alias("forecast")
    return pl.col("forecaster").replace_strict(range(len(names)), names, return_dtype=pl.String).alias("forecast")


def named_scores(decomposition: Decomposition, buckets: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """`group`, `forecast` and the score columns."""
    if decomposition.sums_classes:
        names = [summed_name(names)]
    return decomposition.scores(buckets).select(GROUP, forecaster_name(names), *score_columns(decomposition.loss))


def scores_with_intervals(
    decomposition: Decomposition,
    bucket_sums: pl.LazyFrame,
    names: Sequence[str],
    *,
    scheme: Scheme,
    confidence: float,
    groups: int,
    height: int,
) -> pl.DataFrame:
    """`named_scores` and their intervals, clustered if the bucket sums are split. Each group needs every forecaster."""
    is_split = CLUSTER in bucket_sums.collect_schema()
    buckets = collect(decomposition.with_indices(pooled(bucket_sums).lazy() if is_split else bucket_sums), height)
    scores = collect(named_scores(decomposition, buckets.lazy(), names), height)
    sums = sampled_sums(buckets, groups, len(names))
    estimates = {name: floats(scores.get_column(name)) for name in score_columns(decomposition.loss)}
    if is_split:
        found = clustered_intervals(ClusterSums(bucket_sums, sums), estimates, decomposition, confidence)
    else:
        found = intervals(sums, estimates, decomposition, confidence)
    if isinstance(scheme, Exact):  # more rows would not fill its buckets, so the lower end would stay at 0
        found["calibration_lower"][np.isnan(found["calibration_upper"])] = np.nan
    return scores.hstack([pl.Series(name, values, nan_to_null=True) for name, values in found.items()])


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """A checked request for scores or bucket tables."""

    forecasts: Forecasts
    by: list[Column]
    scheme: Scheme
    rule: str
    per_class: bool
    confidence: float | None
    cluster: list[Column] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_scheme(self.scheme)
        loss_named(self.rule)
        if self.per_class and self.forecasts.top_label:
            raise InputError("`per_class=True` and `top_label=True` score different things. Use one.")
        if self.confidence is not None:
            require_confidence(self.confidence)
        if self.clustered and not isinstance(self.scheme, FixedScheme | Exact):
            raise InputError(
                f"`cluster` needs buckets that are known before the rows are read, and {self.scheme!r} cuts them from "
                "the rows. Use the default, or give cut points with Edges."
            )

    @property
    def clustered(self) -> bool:
        """Clusters change only the intervals and tests."""
        return bool(self.cluster) and self.confidence is not None

    @property
    def sums_classes(self) -> bool:
        return self.forecasts.labels is not None and not self.per_class and not self.forecasts.top_label

    @cached_property
    def loss(self) -> Loss:
        return loss_named(self.rule, sums_classes=self.sums_classes)

    @cached_property
    def bucket_pass(self) -> BucketPass:
        weighted, confidence = self.forecasts.weight is not None, self.confidence is not None
        weighted_trials = weighted and confidence and self.forecasts.trials is not None
        terms = Terms(loss=self.loss, weighted=weighted, confidence=confidence, weighted_trials=weighted_trials)
        return BucketPass(
            forecasts=self.forecasts,
            by=self.by,
            scheme=self.scheme,
            terms=terms,
            sums_classes=self.sums_classes,
            cluster=self.cluster if self.clustered else [],
        )

    @cached_property
    def _pass_for_scores(self) -> BucketPass:
        # Intervals need each bucket's loss, and so does a loss that can be infinite.
        loss_as_total = self.confidence is None and self.loss.bounded
        return replace(self.bucket_pass, also_top_label=self.sums_classes, loss_as_total=loss_as_total)

    @cached_property
    def decomposition(self) -> Decomposition:
        classes = len(self.forecasts.labels or []) if self.sums_classes else 0
        return Decomposition(loss=self.loss, recalibrates=self.scheme._recalibrates, classes=classes)

    @property
    def schema(self) -> Schema:
        columns = ["forecast", *score_columns(self.loss)]
        if self.confidence is not None:
            columns += uncertainty_columns(self.loss)
        return result_schema(self.by, columns)

    def run(self, source: Source) -> Any:
        only_expressions = self.confidence is None and self.forecasts.positive is None and not self._several_multiclass
        return source.summary(
            self._pass_for_scores.as_pass(source),
            self._finish,
            self.schema,
            finish_plan=self._finish_plan if only_expressions else None,
        )

    def _finish_plan(self, table: pl.LazyFrame) -> pl.LazyFrame:
        buckets = self.decomposition.with_indices(self._pass_for_scores.bucket_sums(table, groups=1))
        return named_scores(self.decomposition, buckets, self.forecasts.names).drop(GROUP)

    def _finish(self, source: Source, counted: Grouped[pl.DataFrame]) -> pl.DataFrame:
        keys = self._pass_for_scores.keys(counted)
        bucket_sums = self._pass_for_scores.finish(source, counted)
        return with_keys(keys, self.scores(bucket_sums, groups=keys.height, height=counted.result.height))

    def scores(self, bucket_sums: pl.LazyFrame, *, groups: int, height: int) -> pl.DataFrame:
        """The scores, with group numbers for keys, from bucket sums of about this `height`, which picks the engine."""
        if not self._several_multiclass:
            return self._scores(bucket_sums, self.forecasts.names, groups=groups, height=height)
        # Each multiclass forecast in each group is scored as a group of its own.
        names, classes = self.forecasts.model_names, self.decomposition.classes
        forecaster, all_classes = pl.col("forecaster"), len(self.forecasts.columns)
        is_class = forecaster < all_classes
        model = pl.when(is_class).then(forecaster // classes).otherwise(forecaster - all_classes)
        apart = bucket_sums.with_columns(
            pl.col(GROUP) * len(names) + model, pl.when(is_class).then(forecaster % classes).otherwise(classes)
        )
        scores = self._scores(apart, self.forecasts.names[:classes], groups=groups * len(names), height=height)
        numbered = scores.with_columns(pl.col(GROUP) // len(names), forecaster=pl.col(GROUP) % len(names))
        return numbered.with_columns(forecaster_name(names)).drop("forecaster")

    @property
    def _several_multiclass(self) -> bool:
        return self.sums_classes and len(self.forecasts.models) > 1

    def _scores(self, bucket_sums: pl.LazyFrame, names: Sequence[str], *, groups: int, height: int) -> pl.DataFrame:
        if self.confidence is None:
            return collect(
                named_scores(self.decomposition, self.decomposition.with_indices(bucket_sums), names), height
            )
        if self.clustered:
            height = 0  # the streaming engine gains nothing on the few buckets that are left once clusters are pooled
        return scores_with_intervals(
            self.decomposition,
            bucket_sums,
            names,
            scheme=self.scheme,
            confidence=self.confidence,
            groups=groups,
            height=height,
        )
