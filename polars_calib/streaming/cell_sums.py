"""Adds up expressions by group and cell.

A *cell* is a part of a group, such as one forecaster's bucket. It has two *slots*, for non-events and for events.
A *tally* says which slot a row adds to, and what it adds; each forecaster has one.

Without groups this is a plain `group_by`. With thousands of shuffled groups, the memory of a streaming `group_by` grows
with the rows, so there the same expressions are added into arrays.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts, stable_order, sum_by
from polars_calib.frames import hidden
from polars_calib.streaming.passes import GROUP, Pass, Selection

CELL = "cell"
ROWS_PER_VISIT = 8  # how many rows wait for each slot before they are added
MOST_QUEUED_VALUES = 6_000_000
MOST_DENSE_VALUES = 64_000_000  # past this, only the cells that occur take memory
FEW_DENSE_VALUES = 4_000_000  # the same where most cells are known to stay empty
MOST_WAITING_VALUES = 48_000_000  # of such cells' rows, before they are added up
MOST_COUNTED_SLOTS = 16_384  # a batch within so few is summed on its own first, which is faster and more exact
MOST_PLANNED_COLUMNS = 64  # more would take too much memory at once, so each tally is then worked out in its turn
MOST_NATIVE_TALLIES = 8  # with more, adding into arrays is faster
MOST_NATIVE_CELLS = 4096  # for each tally; with more, Polars' memory grows with the rows
MOST_MASKED_CELLS = 2  # for so few, plain sums are twice as fast as a `group_by`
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
    sparse: bool = False  # whether most cells of a group stay empty, so that only those that occur should take memory

    @classmethod
    def by_group(cls, terms: Mapping[str, pl.Expr | None]) -> Summing:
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

    def collector(self) -> CellSums:
        return CellSums(self)

    def as_pass(self, selection: Selection) -> Pass:
        """The tallies may use the selection's columns."""
        summed = self.select(selection)
        terms = {name: pl.col(name) for name in [*self.terms, *self.event_parts.values()]}
        merging = replace(self, tallies=[Tally(pl.col(CELL) * 2, terms)], event_parts={}, planned=False)
        native = not selection.by and self._suits_polars
        return Pass(
            selection=summed,
            collector=self.collector,
            merger=merging.collector,
            aggregate=partial(self._aggregate, selection) if native else None,
        )

    def _aggregate(self, selection: Selection, rows: pl.LazyFrame) -> pl.LazyFrame:
        rows = selection.plan(rows)
        one = pl.lit(1.0, pl.Float64)  # `pl.len()` wraps at 32 bits
        tallies = [
            {_SLOT: tally.slot, **{name: one if term is None else term for name, term in tally.terms.items()}}
            for tally in self.tallies
        ]
        stacked = _stacked(rows, tallies)
        if self.cells <= MOST_MASKED_CELLS:
            return self._masked_sums(stacked)
        return self._by_cell(stacked.group_by(_SLOT).sum().cast({_SLOT: pl.Int64}))

    def _masked_sums(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        slot = pl.col(_SLOT)
        cells = []
        for cell in range(self.cells):
            is_in_cell, is_event = slot.is_between(2 * cell, 2 * cell + 1), slot == 2 * cell + 1
            sums = {name: pl.when(is_in_cell).then(name).sum() for name in self.terms}
            parts = {part: pl.when(is_event).then(name).sum() for name, part in self.event_parts.items()}
            place = {CELL: pl.lit(cell, pl.Int64), GROUP: pl.lit(0, pl.Int64)}
            cells.append(pl.struct(values.alias(name) for name, values in (sums | parts | place).items()))
        table = rows.select(sums=pl.concat_list(cells)).explode("sums").unnest("sums")
        return table.filter(pl.col(self.terms[0]) != 0)

    def _by_cell(self, slots: pl.LazyFrame) -> pl.LazyFrame:
        """From one group's terms by slot to the table."""
        is_event = pl.col(_SLOT) % 2 == 1
        parts = {part: pl.when(is_event).then(pl.col(name)) for name, part in self.event_parts.items()}
        cells = slots.select((pl.col(_SLOT) // 2).alias(CELL), *self.terms, **parts)
        return cells.group_by(CELL).sum().with_columns(pl.lit(0, pl.Int64).alias(GROUP))


def _stacked(rows: pl.LazyFrame, tallies: Sequence[Mapping[str, pl.Expr]]) -> pl.LazyFrame:
    """A row for each row and tally. With a `group_by` for each tally, Polars would hold the rows for all but one."""
    if len(tallies) > 1:
        rows = rows.cache()
    return pl.concat([rows.select(**tally) for tally in tallies])


class _Rows(NamedTuple):
    tally: int
    slots: Array  # these run on from group to group
    terms: list[Array | None]


def _add_rows(sums: Array, batches: Sequence[_Rows]) -> None:
    for place, of_term in enumerate(sums):
        for rows in batches:
            term = rows.terms[place]
            np.add.at(of_term, rows.slots, 1.0 if term is None else term)


class CellSums:
    """Threads may share one."""

    def __init__(self, summing: Summing) -> None:
        self._summing = summing
        self._terms = summing.terms
        self._dense = np.zeros((len(self._terms), 0))
        self._used = 0  # how many of its slots belong to a group
        self._waiting: list[_Rows] = []
        self._waiting_rows = 0
        self._sparse = _SparseSums()
        self._lock = threading.Lock()

    def add(self, batch: pl.DataFrame, groups: Array | None, count: int) -> None:
        width = 2 * self._summing.cells
        most_values = FEW_DENSE_VALUES if self._summing.sparse else MOST_DENSE_VALUES
        dense = count * width * len(self._terms) <= most_values
        offsets: Array | int = 0
        start, end = 0, width
        if groups is not None:
            offsets = groups * width
            start, end = int(offsets.min()), int(offsets.max()) + width
        narrow = dense and end - start <= MOST_COUNTED_SLOTS
        if narrow:
            offsets -= start
        for place in range(len(self._summing.tallies)):
            slots, terms = self._summing.columns_of(batch, place)
            values = [None if term is None else term.to_numpy() for term in terms]
            rows = _Rows(place, np.add(slots.to_numpy(), offsets, dtype=np.int64), values)
            if narrow:
                self._count(rows, start, end)
            elif dense:
                self._queue(rows, count * width)
            else:
                self._sparse.add(_Slots(rows.slots, rows.terms))

    def _count(self, rows: _Rows, start: int, end: int) -> None:
        sums = np.zeros((len(self._terms), end - start))
        _add_rows(sums, [rows])
        with self._lock:
            self._make_room(end)
            self._dense[:, start:end] += sums

    def _queue(self, rows: _Rows, size: int) -> None:
        """Adding several batches to one array in turn keeps that array in the processor's cache."""
        with self._lock:
            self._make_room(size)
            self._waiting.append(rows)
            self._waiting_rows += len(rows.slots)
            if self._waiting_rows >= min(ROWS_PER_VISIT * size, MOST_QUEUED_VALUES // len(self._terms)):
                self._add_waiting()

    def _add_waiting(self) -> None:
        self._waiting.sort(key=attrgetter("tally"))
        _add_rows(self._dense, self._waiting)
        self._waiting = []
        self._waiting_rows = 0

    def _make_room(self, size: int) -> None:
        terms, old_size = self._dense.shape
        if old_size < size:
            roomy = min(2 * size, MOST_DENSE_VALUES // terms)  # pages that stay empty take no memory
            grown = np.zeros((terms, max(size, roomy)))
            grown[:, : self._used] = self._dense[:, : self._used]
            self._dense = grown
        self._used = max(self._used, size)

    def result(self, count: int) -> pl.DataFrame:
        self._add_waiting()
        used = np.flatnonzero(self._dense[0, : self._used] != 0)
        summed = _Slots(used, [sums.take(used) for sums in self._dense])
        if self._sparse.parts:
            summed = _Slots.sum_of([summed, *self._sparse.parts])
        return self._table(summed)

    def _table(self, summed: _Slots) -> pl.DataFrame:
        """From slots in order, so that a cell's two are neighbours."""
        cells = summed.slots >> 1
        starts = run_starts(cells)
        is_event = (summed.slots & 1).astype(bool)
        place = np.cumsum(np.diff(cells, prepend=-1) > 0) - 1
        sums, parts = {}, {}
        for name, values in zip(self._terms, summed.terms, strict=True):
            sums[name] = sum_by(place, values, len(starts))
            if name in self._summing.event_parts:
                parts[self._summing.event_parts[name]] = sum_by(place, np.where(is_event, values, 0), len(starts))
        group, cell = np.divmod(cells[starts], self._summing.cells)
        return pl.DataFrame({CELL: cell, **sums, **parts, GROUP: group})


class _Slots(NamedTuple):
    slots: Array
    terms: Sequence[Any]  # an array for each term, or None for a count

    @classmethod
    def sum_of(cls, parts: Sequence[_Slots]) -> _Slots:
        """Each slot once, and in order. Where few slots repeat, a sort is faster than a `group_by`."""
        slots = np.concatenate([part.slots for part in parts])
        order = stable_order(slots)
        slots = slots.take(order)
        starts = run_starts(slots)
        sums = []
        for place in range(len(parts[0].terms)):
            values = np.concatenate([part.values_of(place) for part in parts])
            sums.append(np.add.reduceat(values.take(order), starts))
        return cls(slots.take(starts), sums)

    def values_of(self, place: int) -> Array:
        values = self.terms[place]
        return np.ones(len(self.slots)) if values is None else values


class _SparseSums:
    """Rows by slot, which are added up whenever those that wait outnumber the sums so far."""

    def __init__(self) -> None:
        self.parts: list[_Slots] = []
        self._waiting = 0
        self._summed = 0
        self._lock = threading.Lock()

    def add(self, rows: _Slots) -> None:
        rows = _Slots.sum_of([rows])  # sorted while it fits the cache, so that merging reads each part in order
        with self._lock:
            self.parts.append(rows)
            self._waiting += len(rows.slots)
            if self._waiting <= max(self._summed, MOST_WAITING_VALUES // (len(rows.terms) + 1)):
                return
            parts, self.parts = self.parts, []
            self._waiting = 0
        sums = _Slots.sum_of(parts)
        with self._lock:
            self.parts.append(sums)
            self._summed = len(sums.slots)
