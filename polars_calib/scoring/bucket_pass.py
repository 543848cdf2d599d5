"""The scoring pass: from rows to the sums of each bucket, in one scan."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import every_pair
from polars_calib.frames import indicator, one_or_zero, select
from polars_calib.inputs.columns import Column, names_of
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.keys import distinct
from polars_calib.scoring.binary import BinaryColumns, BinaryForecasts
from polars_calib.scoring.clusters import CLUSTER, cluster_keys
from polars_calib.scoring.positive import require_known_positive
from polars_calib.scoring.schemes import Scheme
from polars_calib.scoring.schemes.fixed import FixedScheme, nudge_for
from polars_calib.scoring.terms import Terms
from polars_calib.streaming.passes import GROUP, Grouped, Pass
from polars_calib.streaming.sources import Source
from polars_calib.streaming.summing import BUCKET, Contribution, Summing
lazy from polars_calib.scoring.ordering import ordered_pass


@dataclass(frozen=True, kw_only=True)
class BucketPass:
    """Gives the bucket sums: a table of `group`, `forecaster`, `lower`, `upper`, `n_missing` and the sums of the terms.

    Each forecaster has a row in each group. One whose `n` is 0 is no bucket, and only counts the rows left out.
    With `cluster`, the bucket sums are split by a `cluster` number, which means the same in all groups.
    """

    forecasts: Forecasts
    by: list[Column]
    scheme: Scheme
    terms: Terms
    sums_classes: bool = False  # whether the columns are the classes of one forecast
    also_top_label: bool = False  # as one more forecaster for each forecast, after all classes
    loss_as_total: bool = False  # whether one bucket may hold all of a forecaster's `loss_sum`
    where: pl.Expr | None = None
    cluster: list[Column] = field(default_factory=list)

    @property
    def _forecasters(self) -> int:
        return len(self.forecasts.names) + self.also_top_label * len(self.forecasts.models)

    @cached_property
    def _binary_forecasts(self) -> BinaryForecasts:
        all_class_loss = self.terms.loss if self.sums_classes and self.terms.confidence else None
        found = BinaryForecasts.of(
            self.forecasts,
            [*self.by, *cluster_keys(self.cluster)],
            all_class_loss=all_class_loss,
            also_top_label=self.also_top_label,
            other_trials=self.terms.weighted_trials,
            where=self.where,
        )
        learns_sampling = self.terms.weighted and self.terms.confidence  # from all groups, for those of one outcome
        return replace(found, selection=replace(found.selection, needs_all_groups=learns_sampling))

    def as_pass(self, source: Source) -> Pass:
        if not isinstance(self.scheme, FixedScheme):
            return ordered_pass(self._binary_forecasts, self.scheme, self.terms, source.memory)
        summing = Summing(
            contributions=[self._contribution(self.scheme, binary) for binary in self._binary_forecasts.binaries],
            buckets=self._forecasters * (self.scheme._size + 1),
            event_parts=self.terms.event_parts,
            sparse=bool(self.cluster),
            total_only="loss_sum" if self.loss_as_total else None,
        )
        return summing.as_pass(self._binary_forecasts.selection)

    def _contribution(self, scheme: FixedScheme, binary: BinaryColumns) -> Contribution:
        """Each forecaster has its own buckets, and after them one more for its missing rows."""
        rows = self._binary_forecasts.expressions(binary)
        bucket = scheme._index(rows.forecast, nudge_for(self.forecasts.dtype_of(binary.forecaster)))
        bin_number = (bucket * 2 + indicator(pl.col(binary.event), pl.Int32)).fill_null(scheme._size * 2)
        first_bucket = binary.forecaster * (scheme._size + 1)
        if self._forecasters > 1:
            bin_number = bin_number.cast(pl.Int64) + 2 * first_bucket
        # The bin sets the missing rows apart, so their outcome need not be null, which is faster.
        outcome = one_or_zero(pl.col(binary.event))
        terms = self.terms.of(rows._replace(outcome=outcome))
        if self.loss_as_total:  # no bin sets a missing row's loss apart
            terms["loss_sum"] = pl.when(pl.col(binary.event).is_not_null()).then(terms["loss_sum"]).fill_null(0.0)
        return Contribution(bin_number, terms, first_bucket)

    def bucket_sums(self, table: pl.LazyFrame, groups: int) -> pl.LazyFrame:
        """The bucket sums, from the table of the pass."""
        if isinstance(self.scheme, FixedScheme):
            table = self._with_edges(self.scheme, table, groups)
        return table.with_columns(**self.terms.implied)

    def _with_edges(self, scheme: FixedScheme, table: pl.LazyFrame, groups: int) -> pl.LazyFrame:
        width = scheme._size + 1
        group, forecaster = every_pair(groups, self._forecasters)
        everyone = pl.LazyFrame({GROUP: group, BUCKET: forecaster * width + scheme._size})
        bucket = pl.col(BUCKET) % width if self._forecasters > 1 else pl.col(BUCKET)
        scored = bucket < scheme._size
        return pl.concat([table, everyone], how="diagonal").select(
            GROUP,
            pl.when(scored).then(pl.exclude(GROUP, BUCKET)).otherwise(0.0),
            forecaster=pl.col(BUCKET) // width,
            lower=pl.when(scored).then(scheme._edge(bucket)),
            upper=pl.when(scored).then(scheme._edge(bucket + 1)),
            n_missing=pl.when(~scored).then("n").fill_null(0.0),
        )

    def keys(self, counted: Grouped[pl.DataFrame]) -> pl.DataFrame:
        """The keys of the groups of the bucket sums. The pass counts each cluster in a group as a group of its own."""
        if not self.cluster:
            return counted.keys
        return distinct(select(counted.keys, names_of(self.by)))[0]

    def finish(self, source: Source, counted: Grouped[pl.DataFrame]) -> pl.LazyFrame:
        """The bucket sums, from the result of the pass."""
        if not counted.result["events"].sum():
            require_known_positive(source, self.forecasts)
        if not self.cluster:
            return self.bucket_sums(counted.result.lazy(), counted.keys.height)
        keys, group = distinct(select(counted.keys, names_of(self.by)))
        if counted.keys.is_empty():  # without `by`, no rows still make one group
            return self._without_rows(counted.result, keys.height)
        _, cluster = distinct(select(counted.keys, names_of(cluster_keys(self.cluster))))
        numbers = {
            name: pl.lit(pl.Series(of)).gather(pl.col(GROUP)) for name, of in [(GROUP, group), (CLUSTER, cluster)]
        }
        return self.bucket_sums(counted.result.lazy(), counted.keys.height).with_columns(**numbers)

    def _without_rows(self, table: pl.DataFrame, groups: int) -> pl.LazyFrame:
        group, forecaster = every_pair(groups, self._forecasters)
        everyone = pl.LazyFrame({GROUP: group, "forecaster": forecaster, CLUSTER: np.zeros_like(group)})
        bucket_sums = pl.concat([self.bucket_sums(table.lazy(), 0), everyone], how="diagonal")
        return bucket_sums.with_columns(pl.exclude("lower", "upper").fill_null(0))
