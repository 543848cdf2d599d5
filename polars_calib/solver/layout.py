"""The rows as a contingency table, and its margins.

With targets by county and by age, a cell is one age in one county. Each county and each age is a level of its margin.
With a single margin, cells and levels are both just its groups.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array

from polars_calib.arrays import Array, compacted, linked, sum_by
from polars_calib.frames import select
from polars_calib.inputs.margins import TargetTable
from polars_calib.key_text import describe
from polars_calib.keys import find_rows, keyed_table, numbered_rows, ranks_of, sort_order

MOST_SWEEPS = 500


@dataclass(frozen=True)
class Levels:
    """The groups of one margin that occur in the data."""

    keys: pl.DataFrame
    of_cell: Array
    span: slice  # its place among the levels of all margins

    def match(self, target: TargetTable, frame: pl.DataFrame) -> tuple[Array, Array]:
        """Each level's row of the targets or -1, and its checked values or NaN."""
        rows = find_rows(select(self.keys, target.keys), select(frame, target.keys))
        found = np.flatnonzero(rows >= 0)
        values = np.full((len(target.columns), len(rows)), np.nan)
        values[:, found] = target.values(frame[rows[found]], self.keys[found])
        return rows, values


class MarginLayout:
    """Arrays over levels hold all margins side by side in their last axis."""

    def __init__(self, cells: pl.DataFrame, margins: Sequence[Sequence[str]]) -> None:
        self.cells = cells
        self.single = len(margins) == 1
        self.margins: list[Levels] = []
        self.n_levels = 0
        for by in margins:
            whole = Levels(cells, np.arange(cells.height), slice(0, cells.height))
            self.margins.append(whole if self.single else self.levels_of(by, start=self.n_levels))
            self.n_levels = self.margins[-1].span.stop

    def levels_of(self, by: Sequence[str], start: int = 0) -> Levels:
        keys, of_cell = numbered_rows(select(self.cells, by), self._ranks if by else None)
        return Levels(keys, of_cell, slice(start, start + keys.height))

    @cached_property
    def _ranks(self) -> dict[str, Array]:
        return ranks_of(self.cells)

    def table(self, columns: Mapping[str, Array | pl.Series], shown: Array | None = None) -> pl.DataFrame:
        """A row for each level, or each that is `shown`. Several margins follow each other, numbered in `margin`."""
        parts = []
        for place, levels in enumerate(self.margins):
            order = sort_order(levels.keys)
            if shown is not None:
                order = order[shown[levels.span][order]]
            own = {name: values[levels.span.start + order] for name, values in columns.items()}
            if self.single:
                return keyed_table(levels.keys, order, own)
            parts.append(keyed_table(levels.keys, order, {"margin": np.full(len(order), place), **own}))
        return select(pl.concat(parts, how="diagonal"), ["margin", *self.cells.columns, *columns])

    @cached_property
    def members(self) -> Any:
        """A sparse matrix of cells by levels, with 1 where the cell is part of the level."""
        levels = np.stack([m.of_cell + m.span.start for m in self.margins], axis=1, dtype=np.int32).ravel()
        starts = np.arange(0, len(levels) + 1, len(self.margins))
        return csr_array((np.ones(len(levels)), levels, starts), (self.cells.height, self.n_levels))

    @cached_property
    def _members_by_level(self) -> Any:
        return self.members.T

    def sum_by_cell(self, by_level: Array) -> Array:
        """For each cell, the sum over its levels."""
        if self.single:
            return by_level
        return _product(self.members, by_level)

    def sum_by_level(self, by_cell: Array) -> Array:
        """For each level, the sum over its cells."""
        if self.single:
            return by_cell
        return _product(self._members_by_level, by_cell)

    def components(self, margins: Sequence[Levels]) -> tuple[int, Array]:
        """The sets of these margins' levels that shared cells link together: how many, and each level's set."""
        if self.single:
            return self.n_levels, np.arange(self.n_levels)
        first, *others = (m.of_cell + m.span.start for m in margins)
        sets = compacted(linked(self.n_levels, np.tile(first, len(others)), np.concatenate(others)))
        return int(sets.max(initial=-1)) + 1, sets

    def overlaps(self) -> Iterator[list[Overlap]]:
        """For each margin but the first, its overlaps with all before it."""
        for later in range(1, len(self.margins)):
            yield [self._overlap(earlier, later) for earlier in range(later)]

    def _overlap(self, earlier: int, later: int) -> Overlap:
        first, second = self.margins[earlier], self.margins[later]
        component = self.components([first, second])[1]
        numbers = compacted(np.concatenate([component[first.span], component[second.span]]))
        sets = numbers[: first.keys.height], numbers[first.keys.height :]
        return Overlap((earlier, later), (first, second), sets, int(numbers.max(initial=-1)) + 1)

    def describe(self, levels: Array) -> str:
        named = []
        for margin in self.margins:
            own = levels[(levels >= margin.span.start) & (levels < margin.span.stop)]
            if len(own):
                named.append(describe(margin.keys, own - margin.span.start))
        return " and ".join(named)


def _product(matrix: Any, values: Array) -> Array:
    """Along the last axis. One vector at a time is faster than all at once."""
    if values.ndim == 1:
        return np.asarray(matrix @ values)
    return np.array([matrix @ vector for vector in values])


@dataclass(frozen=True)
class Overlap:
    """Two margins, and the sets of rows that both cover with whole levels. On those their totals must agree."""

    places: tuple[int, int]
    margins: tuple[Levels, Levels]
    sets: tuple[Array, ...]  # for each of the two, the set of each level
    size: int

    def totals(self, by_level: Array) -> tuple[Array, Array]:
        first, second = (
            sum_by(s, by_level[..., m.span], self.size) for m, s in zip(self.margins, self.sets, strict=True)
        )
        return first, second

    def describe(self, index: int) -> str:
        if self.size == 1:
            return "overall"
        side = int(np.argmin([(sets == index).sum() for sets in self.sets]))
        return f"in {describe(self.margins[side].keys, np.flatnonzero(self.sets[side] == index))}"


def align(layout: MarginLayout, check: Callable[[Overlap], None], adjust: Callable[[Overlap], bool]) -> None:
    """Make each margin agree with all before it. `adjust` says whether it had to, as it may undo another's work."""
    for overlaps in layout.overlaps():
        for overlap in overlaps:
            check(overlap)
        for _ in range(MOST_SWEEPS):
            if not sum(map(adjust, overlaps)):
                break
