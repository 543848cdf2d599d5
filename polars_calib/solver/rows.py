"""Rows that a solver visits several times, and what each visit adds up."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.frames import frame_of
from polars_calib.solver.blocks import Block, Change, Kernel, add_with_counts, add_with_weight, run_kernel
from polars_calib.solver.local_blocks import LocalBlocks
from polars_calib.streaming.passes import Grouped
from polars_calib.streaming.running_sums import RunningSums, extreme_for

# A sample tells the solver where to start. It pays only where every cell is large.
LEAST_ROWS_TO_SAMPLE = 100_000
LEAST_ROWS_PER_VARIABLE = 3_000  # in each cell
SAMPLED_SHARE = 1 / 32
LEAST_SAMPLED = 300  # rows for each cell
MOST_SAMPLED = 100_000
MOST_SAMPLED_VALUES = 4_000_000  # so that a sample's memory does not grow with the rows
SAMPLED_BLOCKS = 64
SAMPLE_TOLERANCE = 1e-4  # to which a solver fits a sample
SAMPLE_PASSES = 12


class Rows:
    """Rows that have had their first pass, and are ready for more."""

    def __init__(
        self,
        first_pass: Grouped[Sums],
        run: Callable[[Kernel, Array | None], Sums],
        kept: LocalBlocks | None = None,
        change: Change | None = None,
    ) -> None:
        self.keys = first_pass.keys  # of each cell
        rows = first_pass.result["rows"]
        self.sums = {"weight": rows, "missing": np.zeros(rows.shape)} | first_pass.result
        self._run = run
        self._kept = kept
        self._change = change  # what a view makes of the kept blocks

    @classmethod
    def of(cls, block: Block, keys: pl.DataFrame, add_first_sums: Kernel) -> Rows:
        """A block in memory."""

        def run(kernel: Kernel, active: Array | None) -> Sums:
            running = RunningSums()
            run_kernel(kernel, block, running, keys.height, active)
            return running.result(keys.height)

        return cls(Grouped(keys, run(partial(add_with_counts, add_first_sums), None)), run)

    def view(self, change: Change, add_first_sums: Kernel) -> Rows:
        """The rows as `change` makes them from each block. It works anew in each pass, so no more is kept."""
        run = partial(_run_changed, self._run, change)
        return Rows(
            Grouped(self.keys, run(partial(add_with_weight, add_first_sums), None) | {"rows": self.sums["rows"]}),
            run,
            self._kept,
            change,
        )

    def part(self, variables: slice) -> Rows:
        """A view of some of the variables, whose sums are known already."""
        change = partial(_part_of, variables)
        sums = {name: values[variables] if name == "reached" else values for name, values in self.sums.items()}
        return Rows(Grouped(self.keys, sums), partial(_run_changed, self._run, change), self._kept, change)

    def with_sums(self, sums: Sums) -> Rows:
        return Rows(Grouped(self.keys, self.sums | sums), self._run, self._kept, self._change)

    def as_one(self) -> Rows:
        """All the rows as a single cell."""

        def run(kernel: Kernel, _: Array | None) -> Sums:
            sums = _run_changed(self._run, _without_cells, kernel, None)
            return {name: values[..., :1] for name, values in sums.items()}

        sums = {name: _over_cells(name, values) for name, values in self.sums.items()}
        return Rows(Grouped(frame_of([], 1), sums), run)

    def of_cells(self, chosen: Array) -> Rows:
        """The rows of these cells alone, which are numbered anew in this order."""
        numbers = np.full(self.keys.height, -1)
        numbers[chosen] = np.arange(len(chosen))

        def run(kernel: Kernel, active: Array | None) -> Sums:
            visited = np.zeros(self.keys.height, bool)
            visited[chosen] = True if active is None else active
            sums = self._run(partial(_run_kernel_renumbered, numbers, len(chosen), kernel), visited)
            return {name: values[..., : len(chosen)] for name, values in sums.items()}

        sums = {name: values[..., chosen] for name, values in self.sums.items()}
        return Rows(Grouped(self.keys[chosen], sums), run)

    def sum(self, kernel: Kernel, active: Array | None = None) -> Sums:
        """One pass. The sums of cells that are not `active` may be left at 0."""
        rows = self.sums["rows"]
        worth_skipping = active is not None and rows[active].sum() < rows.sum() / 2
        return self._run(kernel, active if worth_skipping else None)

    def sample(self, add_first_sums: Kernel) -> Rows | None:
        """A few rows from all over, if they can tell a solver where to start at a small part of a pass's cost."""
        rows, n_cells = self.sums["rows"], self.keys.height
        if self._kept is None or rows.sum() < LEAST_ROWS_TO_SAMPLE:
            return None
        variables = self._kept.variables
        if rows.min() < LEAST_ROWS_PER_VARIABLE * variables:
            return None
        wanted = min(rows.sum() * SAMPLED_SHARE, MOST_SAMPLED * n_cells, MOST_SAMPLED_VALUES / variables)
        if wanted < LEAST_SAMPLED * n_cells:
            return None
        places = self._kept.places
        chosen = places[:: max(len(places) // SAMPLED_BLOCKS, 1)]
        stride = max(int(rows.sum() * len(chosen) / len(places) / wanted), 1)
        parts = [self._kept[place].take(slice(0, None, stride)) for place in chosen]
        values, weight, cells = (
            None if arrays[0] is None else np.concatenate(arrays, axis=-1)
            for arrays in zip(*(part[:3] for part in parts), strict=True)
        )
        assert values is not None
        block = Block(values, weight, cells)
        return Rows.of(block if self._change is None else self._change(block), self.keys, add_first_sums)


def _over_cells(name: str, sums: Array) -> Array:
    combine = extreme_for(name) or np.add
    return np.asarray(combine.reduce(sums, axis=-1, keepdims=True))


def _without_cells(block: Block) -> Block:
    return block._replace(cells=None, runs=None)


def _part_of(variables: slice, block: Block) -> Block:
    return block._replace(values=block.values[variables])


def _run_changed(
    run: Callable[[Kernel, Array | None], Sums], change: Change, kernel: Kernel, active: Array | None
) -> Sums:
    return run(partial(_run_kernel_changed, change, kernel), active)


def _run_kernel_changed(change: Change, kernel: Kernel, block: Block, running: RunningSums, n_cells: int) -> None:
    kernel(change(block), running, n_cells)


def _run_kernel_renumbered(
    numbers: Array, n_cells: int, kernel: Kernel, block: Block, running: RunningSums, _: int
) -> None:
    assert block.cells is not None
    kernel(Block(block.values, block.weight, numbers.take(block.cells)), running, n_cells)
