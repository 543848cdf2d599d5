"""How cells, the distinct combinations of all keys, fall into the levels of each margin."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.frames import select
from polars_calib.inputs.margins import Target
from polars_calib.keys import describe, distinct, find_rows

MOST_SWEEPS = 500


@dataclass(frozen=True)
class Levels:
    """The groups of one margin that occur in the data."""

    keys: pl.DataFrame
    of_cell: Array
    span: slice  # its place among the levels of all margins

    def match(self, target: Target, frame: pl.DataFrame) -> tuple[Array, Array]:
        """Each level's row of the targets or -1, and its checked values or NaN."""
        rows = find_rows(select(self.keys, target.keys), select(frame, target.keys))
        found = np.flatnonzero(rows >= 0)
        values = np.full((len(target.columns), len(rows)), np.nan)
        values[:, found] = target.values(frame[rows[found]], self.keys[found])
        return rows, values


class Design:
    """Arrays over levels hold all margins side by side in their last axis."""

    def __init__(self, cells: pl.DataFrame, margins: Sequence[Sequence[str]]) -> None:
        self.cells = cells
        self.single = len(margins) == 1
        self.margins: list[Levels] = []
        self.size = 0
        for by in margins:
            if self.single:
                keys, of_cell = cells, np.arange(cells.height)
            else:
                keys, of_cell = distinct(select(cells, by))
            self.margins.append(Levels(keys, of_cell, slice(self.size, self.size + keys.height)))
            self.size += keys.height

    def spread(self, by_level: Array) -> Array:
        """For each cell, the sum over its levels."""
        if self.single:
            return by_level
        return np.sum([by_level[..., m.span].take(m.of_cell, axis=-1) for m in self.margins], axis=0)

    def gather(self, by_cell: Array) -> Array:
        """For each level, the sum over its cells."""
        if self.single:
            return by_cell
        return np.concatenate([sum_by(m.of_cell, by_cell, m.keys.height) for m in self.margins], axis=-1)

    def components(self, margins: Sequence[Levels]) -> tuple[int, Array]:
        """The sets of these margins' levels that shared cells link together: how many, and each level's set."""
        if self.single:
            return self.size, np.arange(self.size)
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        first, *others = (m.of_cell + m.span.start for m in margins)
        ends = (np.tile(first, len(others)), np.concatenate(others))
        return connected_components(coo_array((np.ones(len(ends[0]), bool), ends), (self.size,) * 2), directed=False)

    def overlaps(self) -> Iterator[list["Overlap"]]:
        """For each margin but the first, its overlaps with all before it."""
        for later in range(1, len(self.margins)):
            yield [self._overlap(earlier, later) for earlier in range(later)]

    def _overlap(self, earlier: int, later: int) -> "Overlap":
        first, second = self.margins[earlier], self.margins[later]
        component = self.components([first, second])[1]
        used, numbers = np.unique(component[np.r_[first.span, second.span]], return_inverse=True)
        return Overlap((earlier, later), (first, second), tuple(np.split(numbers, [first.keys.height])), len(used))

    def describe(self, levels: Array) -> str:
        named = []
        for margin in self.margins:
            own = levels[(levels >= margin.span.start) & (levels < margin.span.stop)]
            if len(own):
                named.append(describe(margin.keys, own - margin.span.start))
        return " and ".join(named)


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


def align(design: Design, check: Callable[[Overlap], None], adjust: Callable[[Overlap], bool]) -> None:
    """Make each margin agree with all before it. `adjust` says whether it had to, as it may undo another's work."""
    for overlaps in design.overlaps():
        for overlap in overlaps:
            check(overlap)
        for _ in range(MOST_SWEEPS):
            if not sum(map(adjust, overlaps)):
                break
