"""Adds up expressions by group and cell.

Without groups this is a plain `group_by`. With thousands of shuffled groups, the memory of a streaming `group_by` grows
with the rows, so there the same expressions are added into arrays.
"""

import queue
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.frames import collect, hidden
from polars_calib.streaming.passes import GROUP, Pass, Selection, gather

CELL = "cell"
MOST_ARRAYS = 4  # copies of the sums, each of which one thread at a time adds to
MOST_DENSE_VALUES = 12_000_000  # in one copy; past this, only the cells that occur take memory
MOST_WAITING_VALUES = 16_000_000  # of such cells' rows, before they are added up
MOST_COUNTED_SLOTS = 4096  # so few may each get billions of rows, whose sum is more exact a batch at a time
MOST_PLANNED_COLUMNS = 64  # more would take too much memory at once, so each tally is then worked out in its turn
MOST_NATIVE_TALLIES = 8  # each is a `group_by` of its own
MOST_NATIVE_CELLS = 4096  # for each tally; with more, Polars' memory grows with the rows
_SLOT = "slot"


@dataclass(frozen=True)
class Tally:
    """What one row adds to one cell."""

    slot: pl.Expr  # 2 * cell, plus 1 for an event, which gives the events' part of every sum at no cost
    terms: Mapping[str, pl.Expr | None]  # None counts the rows; the first term is 0 only in an empty cell


@dataclass(frozen=True, kw_only=True)
class Summing:
    """Gives a table of `group`, `cell`, each term's sum, and the sums over events alone that are asked for."""

    tallies: Sequence[Tally]  # all with the same terms
    cells: int  # in each group
    event_parts: Mapping[str, str]  # from a term to the name of its sum over events
    planned: bool = True  # False if the batches come from no plan that could work out the tallies

    @classmethod
    def by_group(cls, terms: Mapping[str, pl.Expr | None]) -> "Summing":
        """One cell for each group. The selection needs a key or a term that is not constant, to have any rows."""
        return cls(tallies=[Tally(pl.lit(0), terms)], cells=1, event_parts={})

    @property
    def terms(self) -> list[str]:
        return list(self.tallies[0].terms)

    @property
    def _in_plan(self) -> bool:
        few = len(self.tallies) == 1 or len(self.tallies) * (len(self.terms) + 1) <= MOST_PLANNED_COLUMNS
        return self.planned and few

    @property
    def _suits_polars(self) -> bool:
        return len(self.tallies) <= MOST_NATIVE_TALLIES and self.cells <= MOST_NATIVE_CELLS * len(self.tallies)

    def _columns(self, place: int) -> dict[str, pl.Expr]:
        tally = self.tallies[place]
        columns = {_SLOT: tally.slot, **tally.terms}
        return {hidden(f"{name} of tally {place}"): values for name, values in columns.items() if values is not None}

    def select(self, selection: Selection) -> Selection:
        """The selection for `collector`."""
        if not self._in_plan:
            return selection
        columns: dict[str, pl.Expr] = {}
        for place in range(len(self.tallies)):
            columns |= self._columns(place)
        return replace(selection, steps=[*selection.steps, selection.columns], columns=columns)

    def columns_of(self, batch: pl.DataFrame, place: int) -> tuple[pl.Series, list[pl.Series | None]]:
        """One tally's slots and terms."""
        if not self._in_plan:
            batch = batch.select(**self._columns(place))
        terms = [batch.get_column(hidden(f"{name} of tally {place}"), default=None) for name in self.terms]
        return batch.get_column(hidden(f"{_SLOT} of tally {place}")), terms

    def collector(self) -> "CellSums":
        return CellSums(self)

    def as_pass(self, selection: Selection) -> Pass:
        """The tallies may use the selection's columns."""
        summed = self.select(selection)
        terms = {name: pl.col(name) for name in [*self.terms, *self.event_parts.values()]}
        merging = Summing(tallies=[Tally(pl.col(CELL) * 2, terms)], cells=self.cells, event_parts={}, planned=False)
        native = not selection.by and self._suits_polars
        return Pass(
            selection=summed,
            collector=self.collector,
            on_worker=partial(gather, summed, self.collector),
            merger=merging.collector,
            aggregate=partial(self._aggregate, selection) if native else None,
        )

    def _aggregate(self, selection: Selection, rows: pl.LazyFrame) -> pl.LazyFrame:
        rows = selection.plan(rows)
        if len(self.tallies) > 1:
            rows = rows.cache()
        parts = []
        for tally in self.tallies:
            # `pl.len()` wraps at 32 bits.
            terms = {
                name: pl.lit(1.0, pl.Float64) if values is None else values for name, values in tally.terms.items()
            }
            sums = rows.select(tally.slot.alias(_SLOT), **terms).group_by(_SLOT).sum()
            parts.append(sums.cast({_SLOT: pl.Int64}))
        return self.by_cell(pl.concat(parts))

    def by_cell(self, slots: pl.LazyFrame) -> pl.LazyFrame:
        """From terms by slot, where the slots run on from group to group, to the table."""
        is_event = pl.col(_SLOT) % 2 == 1
        parts = {part: pl.when(is_event).then(pl.col(name)) for name, part in self.event_parts.items()}
        cells = slots.select((pl.col(_SLOT) // 2).alias(CELL), *self.terms, **parts)
        cell = pl.col(CELL)
        return cells.group_by(CELL).sum().with_columns((cell // self.cells).alias(GROUP), cell % self.cells)


class CellSums:
    def __init__(self, summing: Summing) -> None:
        self._summing = summing
        self._slots = 2 * summing.cells
        self._terms = summing.terms
        self._copies = min(pl.thread_pool_size(), MOST_ARRAYS)
        self._arrays: queue.LifoQueue[Array] = queue.LifoQueue()
        for _ in range(self._copies):
            self._arrays.put(np.zeros((len(self._terms), 0)))
        self._sparse = _SparseSums()

    def add(self, batch: pl.DataFrame, groups: Array | None, count: int) -> None:
        offsets = 0 if groups is None else groups * self._slots
        size = count * self._slots
        for place in range(len(self._summing.tallies)):
            slots, terms = self._summing.columns_of(batch, place)
            addresses = np.add(slots.to_numpy(), offsets, dtype=np.int64)
            if size * len(terms) <= MOST_DENSE_VALUES:
                self._add_dense(addresses, terms, size)
            else:
                self._sparse.add(self._frame(addresses, terms))

    def _add_dense(self, addresses: Array, terms: Sequence[pl.Series | None], size: int) -> None:
        values = [None if term is None else term.to_numpy() for term in terms]
        sums = self._arrays.get()
        try:
            if sums.shape[1] < size:
                sums = _grown(sums, size)
            for row, added in zip(sums, values, strict=True):
                if size <= MOST_COUNTED_SLOTS:
                    row[:size] += np.bincount(addresses, added, size)
                else:
                    np.add.at(row, addresses, 1.0 if added is None else added)
        finally:
            self._arrays.put(sums)

    def _frame(self, addresses: Array, terms: Sequence[pl.Series | Array | None]) -> pl.DataFrame:
        columns = [np.ones(len(addresses)) if term is None else term for term in terms]
        return pl.DataFrame({_SLOT: addresses, **dict(zip(self._terms, columns, strict=True))})

    def result(self, count: int) -> pl.DataFrame:
        arrays = sorted((self._arrays.get() for _ in range(self._copies)), key=np.size)
        sums = arrays.pop()
        for other in arrays:
            sums[:, : other.shape[1]] += other
        used = np.flatnonzero(sums[0])
        slots = pl.concat([self._frame(used, [row.take(used) for row in sums]), *self._sparse.parts])
        return collect(self._summing.by_cell(slots.lazy()), slots.height)


def _grown(sums: Array, size: int) -> Array:
    terms, old_size = sums.shape
    roomy = min(2 * old_size, MOST_DENSE_VALUES // terms)
    grown = np.zeros((terms, max(size, roomy)))
    grown[:, :old_size] = sums
    return grown


class _SparseSums:
    """Rows by slot, which are added up whenever those that wait outnumber the sums so far."""

    def __init__(self) -> None:
        self.parts: list[pl.DataFrame] = []
        self._waiting = 0
        self._summed = 0
        self._lock = threading.Lock()

    def add(self, rows: pl.DataFrame) -> None:
        with self._lock:
            self.parts.append(rows)
            self._waiting += rows.height
            if self._waiting > max(self._summed, MOST_WAITING_VALUES // rows.width):
                sums = pl.concat(self.parts).lazy().group_by(_SLOT).sum().collect(engine="streaming")
                self.parts = [sums]
                self._waiting = 0
                self._summed = sums.height
