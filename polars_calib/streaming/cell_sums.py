"""Adds up expressions by group and cell.

A *cell* is a part of a group, such as one forecaster's bucket. It has two *slots*, for non-events and for events.
A *tally* says which slot a row adds to, and what it adds; each forecaster has one.

Without groups, each batch is summed by slot, and a `group_by` adds up those sums. With thousands of shuffled groups,
the memory of a streaming `group_by` grows with the rows, so there all batches are added into arrays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts, sum_by
from polars_calib.frames import frame_of, hidden
from polars_calib.streaming.passes import BATCH_ROWS, GROUP, Pass, Selection
from polars_calib.streaming.slot_sums import DenseSums, Slots, SparseSums, fit_an_array
from polars_calib.streaming.threads import in_threads
from polars_calib.streaming.totals import Totals

CELL = "cell"
FEW_DENSE_VALUES = 4_000_000  # the largest array for cells that are known to stay mostly empty
MOST_COUNTED_SLOTS = 16_384  # a batch within so few is summed on its own first, which is faster and more exact
MOST_PLANNED_COLUMNS = 64  # more would take too much memory at once, so each tally is then worked out in its turn
MOST_GROUPED_CELLS = 4096  # that a `group_by` adds up; with more, its memory grows with the rows
MOST_MASKED_CELLS = 2  # for so few, plain sums are twice as fast
SLOTS_PER_SLICE = 1000  # on average, so that cutting many parts costs little
FIRST_LOOK = 64  # rows
_SLOT = "slot"


@dataclass(frozen=True)
class Tally:
    """What one row adds to one cell."""

    slot: pl.Expr  # 2 * cell, plus 1 for an event, which gives the events' part of every sum at no cost
    terms: Mapping[str, pl.Expr | None]  # None counts the rows; the first term is 0 only in an empty cell
    first_cell: int = 0  # of those that it adds to


@dataclass(frozen=True, kw_only=True)
class Summing:
    """Gives a table of `group`, `cell`, each term's sum, and the sums over events alone that are asked for."""

    tallies: Sequence[Tally]  # all with the same terms
    cells: int  # in each group
    event_parts: Mapping[str, str]  # from a term to the name of its sum over events
    planned: bool = True  # False if the batches come from no plan that could work out the tallies
    sparse: bool = False  # whether most cells of a group stay empty, so that only those that occur should take memory
    lumped: str | None = None  # a term that matters only as each tally's total, which is cheaper to add up

    @classmethod
    def by_group(cls, terms: Mapping[str, pl.Expr | None]) -> Summing:
        """One cell for each group. The selection needs a key or a term that is not constant, to have any rows."""
        return cls(tallies=[Tally(pl.lit(0), terms)], cells=1, event_parts={})

    @property
    def terms(self) -> list[str]:
        return list(self.tallies[0].terms)

    @property
    def terms_by_slot(self) -> int:
        return sum(name != self.lumped for name in self.terms)

    @property
    def _in_plan(self) -> bool:
        few = len(self.tallies) == 1 or len(self.tallies) * (len(self.terms) + 1) <= MOST_PLANNED_COLUMNS
        return self.planned and few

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

    def rows_of(self, batch: pl.DataFrame, place: int) -> tuple[Slots, Array | None]:
        """A copy of one tally's slots with their terms, and apart from those the term that is `lumped`."""
        if not self._in_plan:
            batch = batch.select(**self._columns(place))
        slots = batch.get_column(hidden(f"{_SLOT} of tally {place}"))
        columns = [batch.get_column(hidden(f"{name} of tally {place}"), default=None) for name in self.terms]
        terms = [None if column is None else column.to_numpy() for column in columns]
        lumped = terms.pop(self.terms.index(self.lumped)) if self.lumped else None
        return Slots(slots.to_numpy().astype(np.intp), terms), lumped

    def with_lumps(self, summed: Slots, lumps: Array) -> Slots:
        """Add the lumped term, given as tallies by groups. Each total goes to the first of its slots with a count."""
        if not self.lumped:
            return summed
        tally, group = np.nonzero(lumps)
        first_cells = np.array([each.first_cell for each in self.tallies])
        counted = np.flatnonzero(summed.values_of(0))
        places = counted[np.searchsorted(summed.slots[counted], 2 * (group * self.cells + first_cells[tally]))]
        terms = list(summed.terms)
        terms.insert(self.terms.index(self.lumped), sum_by(places, lumps[tally, group], len(summed.slots)))
        return Slots(summed.slots, terms)

    def collector(self) -> CellSums:
        return CellSums(self)

    def as_pass(self, selection: Selection) -> Pass:
        """The tallies may use the selection's columns."""
        summed = self.select(selection)
        terms = {name: pl.col(name) for name in [*self.terms, *self.event_parts.values()]}
        merging = replace(self, tallies=[Tally(pl.col(CELL) * 2, terms)], event_parts={}, planned=False, lumped=None)
        native = not selection.by and self.cells <= MOST_GROUPED_CELLS
        return Pass(
            selection=summed,
            collector=self.collector,
            merger=merging.collector,
            aggregate=partial(self._aggregate, selection) if native else None,
        )

    def _aggregate(self, selection: Selection, rows: pl.LazyFrame) -> pl.LazyFrame:
        if len(self.tallies) == 1 and self.cells <= MOST_MASKED_CELLS:
            return self._masked_sums(selection.plan(rows))
        schema = {_SLOT: pl.Int64, **dict.fromkeys(self.terms, pl.Float64)}
        by_batch = self.select(selection).plan(rows).map_batches(self._by_slot, streamable=True, schema=schema)
        return self._by_cell(by_batch)

    def _by_slot(self, batch: pl.DataFrame) -> pl.DataFrame:
        """One batch's sums, for the slots that occur."""
        if batch.height > BATCH_ROWS:  # a long running sum loses digits
            return pl.concat(map(self._by_slot, batch.iter_slices(BATCH_ROWS)))
        sums = np.zeros((self.terms_by_slot, 2 * self.cells))
        lumps = np.zeros((len(self.tallies), 1))
        for place in range(len(self.tallies)):
            rows, lumped = self.rows_of(batch, place)
            rows.add_to(sums)
            if lumped is not None:
                lumps[place] = lumped.sum()
        used = self.with_lumps(Slots.used_in(sums), lumps)
        return frame_of([pl.Series(_SLOT, used.slots), *map(pl.Series, self.terms, used.terms, strict=True)])

    def _masked_sums(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        (tally,) = self.tallies
        one = pl.lit(1.0, pl.Float64)  # `pl.len()` wraps at 32 bits
        terms = {name: one if term is None else term for name, term in tally.terms.items()}
        rows = rows.select(tally.slot.alias(_SLOT), **terms)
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


class CellSums:
    """Threads may share one."""

    def __init__(self, summing: Summing) -> None:
        self._summing = summing
        self._dense = DenseSums(summing.terms_by_slot)
        self._sparse = SparseSums()
        self._lumps = Totals()  # under each tally's place

    def add(self, batch: pl.DataFrame, groups: Array | None, count: int) -> None:
        width = 2 * self._summing.cells
        values = count * width * self._summing.terms_by_slot
        dense = values <= FEW_DENSE_VALUES if self._summing.sparse else fit_an_array(values)
        numbers = np.zeros(1, np.intp) if groups is None else groups
        nearby = _range_of(numbers, most=MOST_COUNTED_SLOTS // width) if dense else None
        if nearby and nearby.start:
            numbers = numbers - nearby.start
        offsets = numbers * width
        for place in range(len(self._summing.tallies)):
            rows, lumped = self._summing.rows_of(batch, place)
            if lumped is not None:
                self._lumps.add(str(place), groups, lumped, count)
            np.add(rows.slots, offsets, out=rows.slots)
            if nearby:
                self._dense.add_nearby(rows, nearby.start * width, nearby.stop * width)
            elif dense:
                self._dense.add_scattered(rows, count * width, kind=place)
            else:
                self._sparse.add(rows)

    def result(self, count: int) -> pl.DataFrame:
        """A few groups at a time, so that the work fits the processor's cache and threads can share it."""
        self._dense.flush()
        lumps = np.zeros((len(self._summing.tallies), count))
        for place, totals in self._lumps.result(count).items():
            lumps[int(place)] = totals
        parts = self._sparse.parts
        slots = self._dense.size + sum(len(part.slots) for part in parts)
        pieces = 1 + slots // max(BATCH_ROWS, SLOTS_PER_SLICE * len(parts))
        step = 1 + count // pieces
        groups = [slice(first, first + step) for first in range(0, max(count, 1), step)]
        return pl.concat(map(pl.DataFrame, in_threads(partial(self._columns, lumps), groups)))

    def _columns(self, lumps: Array, groups: slice) -> dict[str, Array]:
        """The table of these groups."""
        width = 2 * self._summing.cells
        start, stop = groups.start * width, groups.stop * width
        summed = self._dense.between(start, stop)
        if self._sparse.parts:
            summed = Slots.sum_of([summed, *(part.between(start, stop) for part in self._sparse.parts)])
        summed = self._summing.with_lumps(summed, lumps[:, groups])
        cells = summed.slots >> 1  # the slots are in order, so a cell's two are neighbours
        starts = run_starts(cells)
        is_event = (summed.slots & 1).astype(bool)
        place = np.cumsum(np.diff(cells, prepend=-1) > 0) - 1
        sums, parts = {}, {}
        for term, name in enumerate(self._summing.terms):
            values = summed.values_of(term)
            sums[name] = sum_by(place, values, len(starts))
            if name in self._summing.event_parts:
                parts[self._summing.event_parts[name]] = sum_by(place, np.where(is_event, values, 0), len(starts))
        group, cell = np.divmod(cells[starts], self._summing.cells)
        return {CELL: cell, **sums, **parts, GROUP: group + groups.start}


def _range_of(groups: Array, *, most: int) -> range | None:
    """From the first group to the last, unless those are more than `most`. A few rows usually show that they are."""
    if np.ptp(groups[:FIRST_LOOK]) >= most:
        return None
    found = range(groups.min(), groups.max() + 1)
    return found if len(found) <= most else None
