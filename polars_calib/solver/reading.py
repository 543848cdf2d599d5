"""From a source's rows to blocks, and the first pass over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.frames import hidden, select
from polars_calib.solver.blocks import Block, Kernel, add_with_counts
from polars_calib.streaming import passes
from polars_calib.streaming.passes import Selection
from polars_calib.streaming.running_sums import RunningSums

WEIGHT = hidden("weight")
MISSING = hidden("missing")
# How many times shorter than a batch a block may be. With cells, each pass makes a call for each column of each block.
MOST_SHORTENING = 128
MOST_SHORTENING_WITH_CELLS = 32


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How rows become blocks, and what the first pass adds up."""

    selection: Selection  # its columns are the variables, and perhaps `WEIGHT` and the flag of `MISSING` rows
    add_first_sums: Kernel
    prepare: Callable[[Array], Array] = np.asarray  # from those variables to a block's values

    @property
    def columns(self) -> list[str]:
        return [name for name in self.selection.columns if name not in (WEIGHT, MISSING)]

    def blocks(self, batch: pl.DataFrame, cells: Array | None) -> Iterator[Block]:
        """Fewer rows for wide matrices, but enough to outweigh the cost of visiting each column."""
        missing = batch.get_column(MISSING, default=None)
        if missing is not None and missing.any():
            batch = batch.filter(~missing)
            cells = None if cells is None else cells[~missing.to_numpy()]
        variables = select(batch, self.columns)
        weight = batch.get_column(WEIGHT, default=None)
        shortening = MOST_SHORTENING if cells is None else MOST_SHORTENING_WITH_CELLS
        step = max(4 * passes.BATCH_ROWS // max(variables.width, 1), passes.BATCH_ROWS // shortening)
        for start in range(0, batch.height, step):
            rows = slice(start, start + step)
            yield Block(
                values=self.prepare(_matrix(variables[rows])),
                weight=None if weight is None else weight[rows].to_numpy(),
                cells=None if cells is None else cells[rows],
            )


def _matrix(variables: pl.DataFrame) -> Array:
    if not variables.width:
        return np.zeros((0, variables.height))
    return variables.to_numpy(order="fortran").T


class FirstPass:
    """Collects the first pass."""

    def __init__(self, reading: Reading, keep: Callable[[Block], None] | None = None) -> None:
        self._reading = reading
        self._keep = keep
        self._running = RunningSums()

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        if MISSING in self._reading.selection.columns:
            self._running.add("missing", groups, batch[MISSING].to_numpy() * 1.0, n_groups)
        for block in self._reading.blocks(batch, groups):
            if self._keep is not None:
                block = block.sorted(n_groups)
                self._keep(block)
            add_with_counts(self._reading.add_first_sums, block, self._running, n_groups)

    def result(self, n_groups: int) -> Sums:
        nothing = Block(self._reading.prepare(np.zeros((len(self._reading.columns), 0))), None, np.zeros(0, np.intp))
        # An empty block makes every sum exist, even if there was no row.
        add_with_counts(self._reading.add_first_sums, nothing, self._running, n_groups)
        return self._running.result(n_groups)
