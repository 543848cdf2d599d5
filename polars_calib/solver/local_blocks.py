"""Blocks that are kept on this machine for more passes."""

import numpy as np

from polars_calib.arrays import Array, Sums
from polars_calib.solver.blocks import Block, Kernel, Runs, run_kernel
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.spool import Spool
from polars_calib.streaming.threads import in_threads


class LocalBlocks:
    def __init__(self, memory: float) -> None:
        self.variables = 0  # of each block
        self._spool = Spool(memory)
        self._first_values: list[tuple[list[float], int]] = []

    def append(self, block: Block) -> None:
        self.variables = len(block.values)
        cells = block.cells
        if cells is not None:
            cells = cells.astype(np.min_scalar_type(cells.max()), copy=False)
        place = self._spool.append([block.values, block.weight, cells, *(block.runs or ())])
        self._first_values.append((block.values[:2, 0].tolist(), place))

    def __getitem__(self, place: int) -> Block:
        values, weight, cells, *runs = self._spool[place]
        return Block(values, weight, cells, Runs(*runs) if runs else None)

    @property
    def places(self) -> list[int]:
        """By content, not by which thread was faster, so that the same blocks give the same sample."""
        return [place for _, place in sorted(self._first_values)]

    def sum(self, n_cells: int, kernel: Kernel, active: Array | None) -> Sums:
        running = RunningSums()
        in_threads(lambda place: run_kernel(kernel, self[place], running, n_cells, active), range(len(self._spool)))
        return running.result(n_cells)

    def close(self) -> None:
        self._spool.close()
