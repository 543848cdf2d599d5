"""Rows that a solver visits several times, and what each visit adds up."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import frame_of, hidden, select
from polars_calib.inputs.columns import with_computed
from polars_calib.keys import by_position
from polars_calib.streaming import passes
from polars_calib.streaming.numbering import KeyNumbers
from polars_calib.streaming.passes import Grouped, Selection, for_each_batch, gather
from polars_calib.streaming.sources import Local, Source
from polars_calib.streaming.spool import Spool
from polars_calib.streaming.threads import in_threads, one_blas_thread
from polars_calib.streaming.totals import Totals
from polars_calib.streaming.transforms import join_table

WEIGHT = hidden("weight")
MISSING = hidden("missing")
_CELL = hidden("cell")

# A sample tells the solver where to start. It pays only where every cell is large.
LEAST_ROWS_TO_SAMPLE = 100_000  # in each cell
LEAST_ROWS_PER_VARIABLE = 5_000
SAMPLED_SHARE = 1 / 32
LEAST_SAMPLED = 1000  # rows for each cell
MOST_SAMPLED = 100_000
MOST_SAMPLED_VALUES = 4_000_000  # so that a sample's memory does not grow with the rows
SAMPLED_BLOCKS = 64


class Block(NamedTuple):
    values: Array  # variables by rows
    weight: Array | None
    cells: Array | None  # None if there is only one

    @property
    def height(self) -> int:
        return self.values.shape[1]

    def take(self, rows: Array | slice) -> "Block":
        weight, cells = (
            None if array is None else np.ascontiguousarray(array[rows]) for array in (self.weight, self.cells)
        )
        return Block(np.ascontiguousarray(self.values[:, rows]), weight, cells)

    def per_row(self, by_cell: Array) -> Array:
        """Each row's own column of an array that has one for each cell."""
        if self.cells is None:
            return by_cell
        return by_cell.take(self.cells, axis=-1, mode="wrap")


Kernel = Callable[[Block, Totals, int], None]  # adds a block's sums, given the number of cells
Change = Callable[[Block], Block]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How rows become blocks, and what the first pass adds up."""

    selection: Selection  # its columns are the variables, and perhaps `WEIGHT` and the flag of `MISSING` rows
    survey: Kernel
    prepare: Callable[[Array], Array] = np.asarray  # from those variables to a block's values

    @property
    def variables(self) -> list[str]:
        return [name for name in self.selection.columns if name not in (WEIGHT, MISSING)]

    def blocks(self, batch: pl.DataFrame, cells: Array | None) -> Iterator[Block]:
        """Fewer rows for wide matrices, but enough to outweigh the cost of visiting each column."""
        missing = batch.get_column(MISSING, default=None)
        if missing is not None and missing.any():
            batch = batch.filter(~missing)
            cells = None if cells is None else cells[~missing.to_numpy()]
        variables = select(batch, self.variables)
        weight = batch.get_column(WEIGHT, default=None)
        step = max(4 * passes.BATCH_ROWS // max(variables.width, 1), passes.BATCH_ROWS // 32)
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


class _Blocks:
    """Blocks that are kept for more passes."""

    def __init__(self, memory: float) -> None:
        self._spool = Spool(memory)
        self._first_values: list[tuple[list[float], int]] = []

    def append(self, block: Block, size: int) -> None:
        if block.cells is not None:
            block = block._replace(cells=block.cells.astype(np.min_scalar_type(size)))
        self._first_values.append((block.values[:2, 0].tolist(), self._spool.append(block)))

    def __getitem__(self, place: int) -> Block:
        values, weight, cells = self._spool[place]
        return Block(values, weight, None if cells is None else cells.astype(np.intp))

    @property
    def places(self) -> list[int]:
        """In an order that does not depend on which thread was faster, so that every run takes the same sample."""
        return [place for _, place in sorted(self._first_values)]

    def sum(self, size: int, kernel: Kernel, active: Array | None) -> Sums:
        totals = Totals()
        in_threads(lambda place: _visit(kernel, self[place], totals, size, active), range(len(self._spool)))
        return totals.result(size)

    def close(self) -> None:
        self._spool.close()


def _visit(kernel: Kernel, block: Block, totals: Totals, size: int, active: Array | None) -> None:
    if active is not None and block.cells is not None:
        block = block.take(np.flatnonzero(active.take(block.cells)))
    kernel(block, totals, size)


def _take_stock(kernel: Kernel, block: Block, totals: Totals, size: int) -> None:
    if block.cells is None:
        totals.merge("rows", np.array([block.height]))
    else:
        totals.add("rows", block.cells, None, size)
    _weigh(kernel, block, totals, size)


def _weigh(kernel: Kernel, block: Block, totals: Totals, size: int) -> None:
    if block.weight is not None:
        totals.add("weight", block.cells, block.weight, size)
    kernel(block, totals, size)


class _Survey:
    """Collects the first pass."""

    def __init__(self, reading: Reading, kept: _Blocks | None = None) -> None:
        self._reading = reading
        self._kept = kept
        self._totals = Totals()

    def add(self, batch: pl.DataFrame, groups: Array | None, count: int) -> None:
        if MISSING in self._reading.selection.columns:
            self._totals.add("missing", groups, batch[MISSING].to_numpy() * 1.0, count)
        for block in self._reading.blocks(batch, groups):
            _take_stock(self._reading.survey, block, self._totals, count)
            if self._kept is not None:
                self._kept.append(block, count)

    def result(self, count: int) -> Sums:
        nothing = Block(self._reading.prepare(np.zeros((len(self._reading.variables), 0))), None, np.zeros(0, np.intp))
        _take_stock(self._reading.survey, nothing, self._totals, count)  # so that there is every sum without any row
        return self._totals.result(count)


def require_finite_weight(weight: Array) -> None:
    if not np.isfinite(weight).all():
        raise InputError("The weights add up to more than a float can hold. Rescale them.")


class Rows:
    """Surveyed rows, ready for more passes."""

    def __init__(
        self,
        survey: Grouped[Sums],
        run: Callable[[Kernel, Array | None], Sums],
        kept: _Blocks | None = None,
        change: Change | None = None,
    ) -> None:
        self.keys = survey.keys  # of each cell
        self.sums = {"weight": survey.result["rows"]} | survey.result  # `rows`, `weight` and the survey's own
        self._run = run
        self._kept = kept
        self._change = change  # what a view makes of the kept blocks
        require_finite_weight(self.sums["weight"])

    @classmethod
    def of(cls, block: Block, keys: pl.DataFrame, survey: Kernel) -> "Rows":
        """A block in memory."""

        def run(kernel: Kernel, active: Array | None) -> Sums:
            totals = Totals()
            _visit(kernel, block, totals, keys.height, active)
            return totals.result(keys.height)

        return cls(Grouped(keys, run(partial(_take_stock, survey), None)), run)

    def view(self, change: Change, survey: Kernel) -> "Rows":
        """The rows as `change` makes them from each block. It works anew in each pass, so no more is kept."""
        run = partial(_run_changed, self._run, change)
        return Rows(
            Grouped(self.keys, run(partial(_weigh, survey), None) | {"rows": self.sums["rows"]}),
            run,
            self._kept,
            change,
        )

    def part(self, variables: slice) -> "Rows":
        """A view of some of the variables, whose sums are known already."""
        change = partial(_part_of, variables)
        sums = {name: values[variables] if name == "sums" else values for name, values in self.sums.items()}
        return Rows(Grouped(self.keys, sums), partial(_run_changed, self._run, change), self._kept, change)

    def with_sums(self, sums: Sums) -> "Rows":
        return Rows(Grouped(self.keys, self.sums | sums), self._run)

    def as_one(self) -> "Rows":
        """All the rows as a single cell."""

        def run(kernel: Kernel, _: Array | None) -> Sums:
            sums = _run_changed(self._run, _without_cells, kernel, None)
            return {name: values[..., :1] for name, values in sums.items()}

        sums = {
            name: (np.max if name.startswith("max_") else np.sum)(values, axis=-1, keepdims=True)
            for name, values in self.sums.items()
        }
        return Rows(Grouped(frame_of([], 1), sums), run)

    def sum(self, kernel: Kernel, active: Array | None = None) -> Sums:
        """One pass. The sums of cells that are not `active` may be left at 0."""
        rows = self.sums["rows"]
        worth_skipping = active is not None and rows[active].sum() < rows.sum() / 2
        return self._run(kernel, active if worth_skipping else None)

    def sample(self, survey: Kernel, variables: int) -> "Rows | None":
        """A few rows from all over, if they can tell a solver where to start at a small part of a pass's cost."""
        rows, size = self.sums["rows"], self.keys.height
        least_rows = max(LEAST_ROWS_TO_SAMPLE, LEAST_ROWS_PER_VARIABLE * variables)
        if self._kept is None or not size or rows.min() < least_rows:
            return None
        wanted = min(rows.sum() * SAMPLED_SHARE, MOST_SAMPLED * size, MOST_SAMPLED_VALUES / variables)
        if wanted < LEAST_SAMPLED * size:
            return None
        places = self._kept.places
        chosen = places[:: max(len(places) // SAMPLED_BLOCKS, 1)]
        stride = max(int(rows.sum() * len(chosen) / len(places) / wanted), 1)
        parts = [self._kept[place].take(slice(0, None, stride)) for place in chosen]
        values, weight, cells = (
            None if arrays[0] is None else np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)
        )
        assert values is not None
        block = Block(values, weight, cells)
        return Rows.of(block if self._change is None else self._change(block), self.keys, survey)


def _without_cells(block: Block) -> Block:
    return block._replace(cells=None)


def _part_of(variables: slice, block: Block) -> Block:
    return block._replace(values=block.values[variables])


def _run_changed(
    run: Callable[[Kernel, Array | None], Sums], change: Change, kernel: Kernel, active: Array | None
) -> Sums:
    return run(partial(_visit_changed, change, kernel), active)


def _visit_changed(change: Change, kernel: Kernel, block: Block, totals: Totals, size: int) -> None:
    kernel(change(block), totals, size)


@contextmanager
def hold(source: Source, reading: Reading, *, again: bool = True) -> Iterator[Rows]:
    """Survey the rows and, if they will be needed `again`, keep them at hand."""
    if not isinstance(source, Local):
        yield _Rereading(source, reading).rows
        return
    with closing(_Blocks(source.memory)) as kept:
        with one_blas_thread():
            survey = source.feed(reading.selection, partial(_Survey, reading, kept if again else None))
        yield Rows(survey, partial(kept.sum, survey.keys.height), kept)


class _Rereading:
    """Rows on other machines. An executor keeps nothing between tasks, so each pass reads them again."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        self._columns = [*reading.selection.by, *reading.selection.inputs]
        self._first_checksum: float | None = None
        self.rows = Rows(self._survey(), self._sum)

    def _survey(self) -> Grouped[Sums]:
        selection = self._reading.selection
        numbers, totals = KeyNumbers(selection.keys), Totals()
        for part in self._source.each(partial(gather, selection, partial(_Survey, self._reading)), self._columns):
            cells = numbers.number_table(part.keys)
            for name, sums in part.result.items():
                combine = totals.raise_to if name.startswith("max_") else totals.add
                combine(name, cells, sums, numbers.count)
        return Grouped(numbers.keys, totals.result(numbers.count))

    def _sum(self, kernel: Kernel, active: Array | None) -> Sums:
        totals = Totals()
        keys = self.rows.keys
        for sums in self._source.each(partial(_sum_partition, self._reading, keys, kernel, active), self._columns):
            totals.merge_all(sums)
        sums = totals.result(keys.height)
        # If the source keeps changing, no solver can converge, and that is the cause.
        checksum = float(sums.pop("checksum", np.zeros(1)).sum())
        if self._first_checksum is None:
            self._first_checksum = checksum
        if not math.isclose(self._first_checksum, checksum, rel_tol=1e-10):
            raise InputError(CHANGED)
        return sums


def _sum_partition(
    reading: Reading, keys: pl.DataFrame, kernel: Kernel, active: Array | None, rows: pl.LazyFrame
) -> Sums:
    selection = reading.selection
    if selection.by:
        numbered = frame_of([*by_position(keys), pl.Series(_CELL, np.arange(keys.height))])
        rows = join_table(with_computed(rows, [*selection.by, *selection.inputs]), selection.by, numbered)
        selection = replace(selection, by=[], inputs=[], columns={**selection.columns, _CELL: pl.col(_CELL)})
    totals = Totals()

    def visit(batch: pl.DataFrame) -> None:
        cells = batch.get_column(_CELL, default=None)
        if cells is not None and cells.has_nulls():
            raise InputError(CHANGED)
        for block in reading.blocks(batch, None if cells is None else cells.to_numpy()):
            totals.merge("checksum", np.abs(block.values[:1]).clip(max=1e3).sum(axis=1))
            _visit(kernel, block, totals, keys.height, active)

    with one_blas_thread():
        for_each_batch(selection.plan(rows), visit)
    return totals.result(keys.height)
