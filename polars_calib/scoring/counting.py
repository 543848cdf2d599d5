"""The scoring pass: from rows to the sums of each bucket, in one scan."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.execution.batches import BATCH_ROWS, Frame, batch_rows, batches, for_each, in_threads
from polars_calib.execution.groups import Groups
from polars_calib.execution.numbering import Numbering
from polars_calib.execution.sources import Source
from polars_calib.execution.spool import Spool
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import Schema
from polars_calib.inputs.forecasts import Forecasts, Observations
from polars_calib.scoring.ordering import Ordering
from polars_calib.scoring.schemes import FixedScheme, OrderedScheme, Scheme, nudge_for
from polars_calib.scoring.terms import Cells, Terms

DENSE_CELLS = 12_000_000  # groups past this many possible buckets keep only the buckets that they use


@dataclass(frozen=True)
class Counted:
    keys: pl.DataFrame
    cells: list[Cells]  # for each forecast column
    missing: list[Array]  # for each forecast column, by group
    seen: set[Any]


@dataclass(frozen=True)
class Counting:
    schema: Schema
    forecasts: Forecasts
    by: list[str]
    scheme: Scheme
    terms: Terms
    joint: bool = False  # whether the columns are the classes of one forecast

    def run(self, source: Source) -> Counted:
        if isinstance(self.scheme, OrderedScheme):
            counted = self._count_in_order(self.scheme, source)
        else:
            counted = self._merge(source.each(partial(self._count, self.scheme)))
        self.forecasts.check_labels(counted.seen)
        return counted

    def _count(self, scheme: FixedScheme, frame: Frame) -> Counted:
        reader = _Reader(self)
        dense = DENSE_CELLS // len(self.forecasts.columns) // (5 if self.terms.confidence else 1)
        bins = [_Bins(scheme, nudge_for(self.schema[name]), self.terms, dense) for name in self.forecasts.columns]

        def visit(batch: pl.DataFrame) -> None:
            for column, rows in zip(bins, reader.read(batch), strict=True):
                column.add(rows, reader.groups.size)

        # Each batch pays to clear and add an array of all groups' buckets, so groups get longer batches.
        rows = batch_rows(len(bins)) * (3 if self.by else 1)
        for_each(visit, batches(frame, [*self.by, *self.forecasts.inputs], rows))
        return reader.counted([column.cells(reader.empty) for column in bins])

    def _count_in_order(self, scheme: OrderedScheme, source: Source) -> Counted:
        reader = _Reader(self)
        with closing(Spool(0)) as spool:
            share = source.memory / len(self.forecasts.columns)
            orders = [Ordering(self.terms, spool, share) for _ in self.forecasts.columns]

            def encode(tally: tuple[pl.DataFrame, pl.Series | None]) -> list[Any]:
                found = zip(orders, reader.read(*tally), strict=True)
                return [order.encode(rows, reader.groups.size) for order, rows in found]

            for records in in_threads(encode, source.tallies([*self.by, *self.forecasts.inputs], BATCH_ROWS)):
                for order, record in zip(orders, records, strict=True):
                    order.sorter.add(record)
            return reader.counted([order.cells(scheme, reader.empty, reader.groups.size) for order in orders])

    def _merge(self, parts: Iterable[Counted]) -> Counted:
        """Add up partitions' sums whenever those that wait outweigh the total so far, which bounds time and memory."""
        waiting: list[Counted] = []
        for part in parts:
            waiting.append(part)
            merged, *others = (len(counted.cells[0].group) for counted in waiting)
            if sum(others) > merged:
                waiting = [self._add_up(waiting)]
        return waiting[0] if len(waiting) == 1 else self._add_up(waiting)

    def _add_up(self, parts: list[Counted]) -> Counted:
        groups = Groups(self.schema, self.by)
        numbers = [groups.add_all(part.keys) for part in parts]
        cells, missing = [], []
        for column in range(len(self.forecasts.columns)):
            own = [
                replace(p.cells[column], group=n[p.cells[column].group]) for p, n in zip(parts, numbers, strict=True)
            ]
            cells.append(Cells.join(own).pool_equal())
            missing.append(
                sum_by(np.concatenate(numbers), np.concatenate([p.missing[column] for p in parts]), groups.size)
            )
        return Counted(groups.keys, cells, missing, set().union(*(part.seen for part in parts)))


class _Reader:
    """Checks batches and splits them by forecaster, noting the groups and the rows left out."""

    def __init__(self, counting: Counting) -> None:
        self._counting, self._forecasts = counting, counting.forecasts
        self.groups, self._missing, self._seen = Groups(counting.schema, counting.by), Totals(), set[Any]()

    @property
    def empty(self) -> Observations:
        """No rows, so that a forecaster without any still has every sum."""
        columns = [*self._counting.by, *self._forecasts.inputs]
        return next(self.read(pl.DataFrame(schema={name: self._counting.schema[name] for name in columns})))

    def read(self, frame: pl.DataFrame, repeats: pl.Series | None = None) -> Iterator[Observations]:
        batch = self._forecasts.read(frame, self._seen)
        group, copies = self.groups.add(frame), None if repeats is None else repeats.to_numpy().astype(float)
        for column, missing in enumerate(batch.missing):
            if missing is not None:
                self._missing.add(str(column), group, missing * (1.0 if copies is None else copies), self.groups.size)
        joint_loss = None
        if self._counting.joint and self._counting.terms.confidence:
            joint_loss = self._counting.terms.loss.of(batch.p, batch.y).sum(axis=0)
        if copies is not None:
            batch = batch._replace(y=batch.y * copies, trials=copies * (1 if batch.trials is None else batch.trials))
        return batch.observations(group, joint_loss)

    def counted(self, cells: list[Cells]) -> Counted:
        sums = self._missing.result(self.groups.size)
        missing = [sums.get(str(column), np.zeros(self.groups.size)) for column in range(len(cells))]
        return Counted(self.groups.keys, cells, missing, self._seen)


class _Bins:
    """One forecaster's running sums under a fixed scheme, with the outcome folded into the slot number."""

    def __init__(self, scheme: FixedScheme, nudge: float, terms: Terms, dense_cells: int) -> None:
        self._scheme, self._nudge, self._terms = scheme, nudge, terms
        self._dense = 0 if scheme.size > 1024 else dense_cells
        self._sparse, self._totals = Numbering(), [Totals(), Totals()]

    def add(self, rows: Observations, groups: int) -> None:
        cells = self._scheme.index(rows.p, self._nudge)
        if rows.group is not None:
            cells += rows.group * self._scheme.size
        size = groups * self._scheme.size
        if size <= self._dense:
            self._add(0, cells, rows, size)
        else:
            self._add(1, self._sparse.add(cells), rows, self._sparse.size)

    def _add(self, store: int, slots: Array, rows: Observations, cells: int) -> None:
        slots <<= 1
        slots += rows.y
        for name, values in self._terms.of(rows):
            self._totals[store].add(name, slots, values, 2 * cells)

    def cells(self, empty: Observations) -> Cells:
        self._add(0, np.zeros(0, np.int64), empty, 0)
        parts = [self._cells(0, None), *([self._cells(1, self._sparse.values)] if self._sparse.size else [])]
        return parts[0] if len(parts) == 1 else Cells.join(parts).pool_equal()

    def _cells(self, store: int, numbers: Array | None) -> Cells:
        pairs = {name: sums.reshape(-1, 2) for name, sums in self._totals[store].result().items()}
        used = np.flatnonzero(pairs["n"][:, 0] + pairs["n"][:, 1] > 0)
        group, index = np.divmod(used if numbers is None else numbers[used], self._scheme.size)
        sums = self._terms.complete({name: pair.take(used, axis=0) for name, pair in pairs.items()})
        if self._scheme.size < len(index):
            edges = self._scheme.edge(np.arange(self._scheme.size + 1))
            return Cells(group, edges[index], edges[index + 1], sums)
        return Cells(group, self._scheme.edge(index), self._scheme.edge(index + 1), sums)
