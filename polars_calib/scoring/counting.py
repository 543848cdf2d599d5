"""The scoring pass: from rows to the sums of each bucket, in one scan."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from polars_calib.frames import hidden, indicator, one_or_zero, select
from polars_calib.inputs.columns import Column, names_of, with_computed
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.keys import distinct
from polars_calib.scoring.clusters import CLUSTER
from polars_calib.scoring.observing import Observing, Stream
from polars_calib.scoring.ordering import ordered_pass
from polars_calib.scoring.schemes import FixedScheme, Scheme, nudge_for
from polars_calib.scoring.terms import Terms
from polars_calib.streaming.cell_sums import CELL, Summing, Tally
from polars_calib.streaming.passes import GROUP, Grouped, Pass
from polars_calib.streaming.sources import Source


@dataclass(frozen=True, kw_only=True)
class Counting:
    """Gives *cells*: a table of `group`, `forecaster`, `lower`, `upper`, `n_missing` and the sums of the terms.

    Each forecaster has a row in each group. One whose `n` is 0 is no bucket, and only counts the rows left out.
    With `cluster`, the cells are split by a `cluster` number, which means the same in all groups.
    """

    forecasts: Forecasts
    by: list[Column]
    scheme: Scheme
    terms: Terms
    joint: bool = False  # whether the columns are the classes of one forecast
    also_top_label: bool = False  # as one more forecaster for each forecast, after all classes
    lumped_loss: bool = False  # whether one bucket may hold all of a forecaster's `loss_sum`
    where: pl.Expr | None = None
    cluster: list[Column] = field(default_factory=list)

    @property
    def _cluster_keys(self) -> list[Column]:
        """Clusters are known by their place, so that their names can be any."""
        return [replace(key, name=hidden(f"cluster {place}")) for place, key in enumerate(self.cluster)]

    @property
    def _forecasters(self) -> int:
        return len(self.forecasts.names) + self.also_top_label * len(self.forecasts.models)

    @cached_property
    def _observing(self) -> Observing:
        joint_loss = self.terms.loss if self.joint and self.terms.confidence else None
        return Observing.of(
            self.forecasts,
            [*self.by, *self._cluster_keys],
            joint_loss=joint_loss,
            also_top_label=self.also_top_label,
            mates=self.terms.bundled,
            where=self.where,
        )

    def as_pass(self, source: Source) -> Pass:
        if not isinstance(self.scheme, FixedScheme):
            return ordered_pass(self._observing, self.scheme, self.terms, source.memory)
        summing = Summing(
            tallies=[self._tally(self.scheme, stream) for stream in self._observing.streams],
            cells=self._forecasters * (self.scheme.size + 1),
            event_parts=self.terms.event_parts,
            sparse=bool(self.cluster),
            lumped="loss_sum" if self.lumped_loss else None,
        )
        return summing.as_pass(self._observing.selection)

    def _tally(self, scheme: FixedScheme, stream: Stream) -> Tally:
        """Each forecaster has a cell for each bucket, and after them one for its missing rows."""
        rows = self._observing.expressions(stream)
        bucket = scheme.index(rows.forecast, nudge_for(self.forecasts.dtype_of(stream.forecaster)))
        slot = (bucket * 2 + indicator(pl.col(stream.event), pl.Int32)).fill_null(scheme.size * 2)
        first_cell = stream.forecaster * (scheme.size + 1)
        if self._forecasters > 1:
            slot = slot.cast(pl.Int64) + 2 * first_cell
        # The slot sets the missing rows apart, so their outcome need not be null, which is faster.
        outcome = one_or_zero(pl.col(stream.event))
        terms = self.terms.of(rows._replace(outcome=outcome))
        if self.lumped_loss:  # no slot sets a missing row's loss apart
            terms["loss_sum"] = pl.when(pl.col(stream.event).is_not_null()).then(terms["loss_sum"]).fill_null(0.0)
        return Tally(slot, terms, first_cell)

    def cells(self, table: pl.LazyFrame, groups: int) -> pl.LazyFrame:
        """The cells, from the table of the pass."""
        if isinstance(self.scheme, FixedScheme):
            table = self._fixed_cells(self.scheme, table, groups)
        return table.with_columns(**self.terms.implied)

    def _fixed_cells(self, scheme: FixedScheme, table: pl.LazyFrame, groups: int) -> pl.LazyFrame:
        width = scheme.size + 1
        group, forecaster = np.divmod(np.arange(groups * self._forecasters), self._forecasters)
        everyone = pl.LazyFrame({GROUP: group, CELL: forecaster * width + scheme.size})
        bucket = pl.col(CELL) % width
        scored = bucket < scheme.size
        return pl.concat([table, everyone], how="diagonal").select(
            GROUP,
            pl.when(scored).then(pl.exclude(GROUP, CELL)).otherwise(0.0),
            forecaster=pl.col(CELL) // width,
            lower=pl.when(scored).then(scheme.edge(bucket)),
            upper=pl.when(scored).then(scheme.edge(bucket + 1)),
            n_missing=pl.when(~scored).then("n").fill_null(0.0),
        )

    def keys(self, counted: Grouped[pl.DataFrame]) -> pl.DataFrame:
        """The keys of the groups of the cells. The pass counts each cluster in a group as a group of its own."""
        if not self.cluster:
            return counted.keys
        return distinct(select(counted.keys, names_of(self.by)))[0]

    def finish(self, source: Source, counted: Grouped[pl.DataFrame]) -> pl.LazyFrame:
        """The cells, from the result of the pass."""
        if not counted.result["events"].sum():
            check_positive(source, self.forecasts)
        if not self.cluster:
            return self.cells(counted.result.lazy(), counted.keys.height)
        keys, group = distinct(select(counted.keys, names_of(self.by)))
        if counted.keys.is_empty():  # without `by`, no rows still make one group
            return self._no_cells(counted.result, keys.height)
        _, cluster = distinct(select(counted.keys, names_of(self._cluster_keys)))
        numbers = {
            name: pl.lit(pl.Series(of)).gather(pl.col(GROUP)) for name, of in [(GROUP, group), (CLUSTER, cluster)]
        }
        return self.cells(counted.result.lazy(), counted.keys.height).with_columns(**numbers)

    def _no_cells(self, table: pl.DataFrame, groups: int) -> pl.LazyFrame:
        group, forecaster = np.divmod(np.arange(groups * self._forecasters), self._forecasters)
        everyone = pl.LazyFrame({GROUP: group, "forecaster": forecaster, CLUSTER: np.zeros_like(group)})
        cells = pl.concat([self.cells(table.lazy(), 0), everyone], how="diagonal")
        return cells.with_columns(pl.exclude("lower", "upper").fill_null(0))


def check_positive(source: Source, forecasts: Forecasts) -> None:
    """After a pass that found no event, look whether `positive` is misspelt."""
    if forecasts.positive is not None:
        labels = source.each(partial(_labels_in, forecasts), [forecasts.outcome])
        forecasts.check_positive(set().union(*labels))


def _labels_in(forecasts: Forecasts, rows: pl.LazyFrame) -> set[object]:
    return forecasts.labels_in(with_computed(rows, [forecasts.outcome]))
