"""The arrays that a solver's kernels work on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from polars_calib.arrays import Array, run_starts, stable_order
from polars_calib.streaming.running_sums import RunningSums

# In rows, on average: runs of one cell from which it pays to use them, and from which it pays to sort for them.
SHORTEST_USED_RUN = 24
SHORTEST_SORTED_RUN = 100
FEWEST_SORTED = 4096  # rows
MOST_CACHED_CELLS = 500_000  # the sums of more leave the processor's cache, unless the rows visit them in order


class Runs(NamedTuple):
    """Stretches of neighbouring rows that are in the same cell."""

    cells: Array
    starts: Array
    lengths: Array

    @classmethod
    def of(cls, cells: Array) -> Runs:
        starts = run_starts(cells)
        return cls(cells[starts].astype(np.intp), starts, np.diff(starts, append=len(cells)))


class Block(NamedTuple):
    values: Array  # variables by rows
    weight: Array | None
    cells: Array | None  # None if there is only one
    runs: Runs | None = None  # if they are long, which halves the cost of a pass

    @property
    def height(self) -> int:
        return self.values.shape[1]

    def take(self, rows: Array | slice) -> Block:
        """Some of the rows, in their order."""
        taken = Block(_take(self.values, rows), _take(self.weight, rows), _take(self.cells, rows))
        if self.runs is None or taken.cells is None or not taken.height:
            return taken
        return taken._replace(runs=Runs.of(taken.cells))

    def sorted(self, n_cells: int) -> Block:
        """The same rows, sorted if that pays. `n_cells` is the number of cells."""
        if self.cells is None or self.height < FEWEST_SORTED:
            return self
        cells = self.cells.astype(np.min_scalar_type(n_cells))
        is_clustered = np.count_nonzero(cells[1:] != cells[:-1]) * SHORTEST_USED_RUN < self.height
        if is_clustered:
            return self._replace(cells=cells, runs=Runs.of(cells))
        has_runs = n_cells * SHORTEST_SORTED_RUN <= self.height
        if not has_runs and n_cells <= MOST_CACHED_CELLS:
            return self
        block = self._replace(cells=cells).take(stable_order(cells))
        if not has_runs:
            return block
        assert block.cells is not None
        return block._replace(runs=Runs.of(block.cells))

    def renumbered(self, numbers: Array) -> Block:
        """With each cell's number replaced by the one at its place."""
        if self.cells is None:
            return self
        cells = numbers.astype(np.min_scalar_type(numbers.max())).take(self.cells)
        runs = self.runs and self.runs._replace(cells=numbers.take(self.runs.cells))
        return self._replace(cells=cells, runs=runs)

    def per_row(self, by_cell: Array) -> Array:
        """Each row's own column of an array that has one for each cell."""
        if self.cells is None:
            return by_cell
        if self.runs is None:
            return by_cell.take(self.cells, axis=-1, mode="wrap")
        return by_cell.take(self.runs.cells, axis=-1).repeat(self.runs.lengths, axis=-1)

    def add(self, running: RunningSums, name: str, values: Array | None, n_cells: int) -> None:
        """Add each row's values to its cell's sums, or count the rows."""
        if self.runs is None:
            running.add(name, self.cells, values, n_cells)
        elif values is None:
            running.add(name, self.runs.cells, self.runs.lengths * 1.0, n_cells)
        else:
            running.add(name, self.runs.cells, np.add.reduceat(values, self.runs.starts, axis=-1, dtype=float), n_cells)


def _take(array: Any, rows: Array | slice) -> Any:
    if array is None:
        return None
    if isinstance(rows, slice):
        return np.ascontiguousarray(array[..., rows])
    return array.take(rows, axis=-1, mode="wrap")


type Kernel = Callable[[Block, RunningSums, int], None]  # adds a block's sums, given the number of cells
type Change = Callable[[Block], Block]


def run_kernel(kernel: Kernel, block: Block, running: RunningSums, n_cells: int, active: Array | None) -> None:
    """Run a kernel on the rows of the `active` cells, or on all."""
    if block.cells is not None and block.runs is None:  # kept narrow, but each use would widen them again
        block = block._replace(cells=block.cells.astype(np.intp, copy=False))
    if active is not None and block.cells is not None:
        block = block.take(np.flatnonzero(block.per_row(active)))
    kernel(block, running, n_cells)


def add_with_counts(kernel: Kernel, block: Block, running: RunningSums, n_cells: int) -> None:
    """Add `rows` and `weight` to a kernel's sums."""
    if block.cells is None:
        running.merge("rows", np.array([block.height]))
    else:
        block.add(running, "rows", None, n_cells)
    add_with_weight(kernel, block, running, n_cells)


@np.errstate(over="ignore", invalid="ignore")  # whatever uses the squares of weights checks that they are finite
def add_with_weight(kernel: Kernel, block: Block, running: RunningSums, n_cells: int) -> None:
    if block.weight is not None:
        block.add(running, "weight", block.weight, n_cells)
    kernel(block, running, n_cells)
