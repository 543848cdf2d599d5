"""Rows that a solver visits several times, and what each visit adds up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame, batch_rows, batches, for_each, in_threads
from polars_calib.execution.groups import Groups, Lookup
from polars_calib.execution.spool import Spool
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import Schema

MOST_SAMPLED = 4_000_000  # values, so that a sample's memory does not grow with the rows
CHANGED = (
    "The data changed between two reads, so the result would miss its targets. Either a file was rewritten, or the "
    "plan is not deterministic (an unseeded sample, say). Seed it, or collect or sink it first."
)


class Block(NamedTuple):
    values: Array  # variables by rows
    weight: Array | None
    cells: Array | None

    def take(self, rows: Array | slice) -> "Block":
        weight, cells = (None if array is None else array[rows] for array in self[1:])
        return Block(np.ascontiguousarray(self.values[:, rows]), weight, cells)

    def per_row(self, by_cell: Array) -> Array:
        """Each row's own column of an array that has one for each cell."""
        return by_cell if self.cells is None else by_cell.take(self.cells, axis=-1, mode="wrap")


Kernel = Callable[[Block, Totals, int], None]


@dataclass(frozen=True)
class Reading:
    """How to turn a frame into blocks, and what to add up while doing so."""

    schema: Schema
    by: Sequence[str]
    columns: Sequence[str]
    read: Callable[[pl.DataFrame, Array | None, set[Any]], Block]
    kernel: Kernel | None = None
    width: int = 1  # how many variables a block has, at most

    def batches(self, frame: Frame) -> Iterator[pl.DataFrame]:
        return batches(frame, [*self.by, *self.columns], batch_rows(self.width))


class Survey(NamedTuple):
    """What the first pass finds."""

    keys: pl.DataFrame
    sums: Sums  # `rows`, `weight` and the reading's own sums, for each cell
    seen: set[Any]


def survey(reading: Reading, frame: Frame, spool: Spool | None = None) -> Survey:
    groups, totals, seen = Groups(reading.schema, reading.by), Totals(), set[Any]()

    def visit(batch: pl.DataFrame) -> Block:
        block = reading.read(batch, groups.add(batch), seen)
        cells, size = block.cells, groups.size
        _take_stock(reading.kernel, block, totals, size)
        return block if cells is None else block._replace(cells=cells.astype(np.min_scalar_type(size)))

    visit(pl.DataFrame(schema={name: reading.schema[name] for name in [*reading.by, *reading.columns]}))
    for block in in_threads(visit, reading.batches(frame)):
        if spool is not None:
            spool.append(block)
    return Survey(groups.keys, _with_weight(totals.result(groups.size)), seen)


def _take_stock(kernel: Kernel | None, block: Block, totals: Totals, size: int) -> None:
    if block.cells is None:
        totals.merge("rows", np.array([block.values.shape[1]]))
    else:
        totals.add("rows", block.cells, None, size)
    if block.weight is not None:
        totals.add("weight", block.cells, block.weight, size)
    if kernel:
        kernel(block, totals, size)


def _with_weight(sums: Sums) -> Sums:
    if not np.isfinite(sums.get("weight", 0)).all():
        raise InputError("The weights add up to more than a float can hold. Rescale them.")
    return {"weight": sums["rows"]} | sums


def merge_surveys(reading: Reading, parts: Iterable[Survey]) -> Survey:
    groups, totals, seen = Groups(reading.schema, reading.by), Totals(), set[Any]()
    for part in parts:
        cells = groups.add_all(part.keys)
        seen |= part.seen
        for name, sums in part.sums.items():
            (totals.raise_to if name.startswith("max_") else totals.add)(name, cells, sums, groups.size)
    return Survey(groups.keys, totals.result(groups.size), seen)


def _visit(kernel: Kernel, block: Block, totals: Totals, size: int, active: Array | None) -> None:
    if active is not None and block.cells is not None:
        block = block.take(np.flatnonzero(active.take(block.cells)))
    kernel(block, totals, size)


def _block(spool: Spool, index: int) -> Block:
    values, weight, cells = spool[index]
    return Block(values, weight, None if cells is None else cells.astype(np.intp))


def sum_spool(spool: Spool, size: int, kernel: Kernel, active: Array | None) -> Sums:
    totals = Totals()
    for_each(lambda index: _visit(kernel, _block(spool, index), totals, size, active), range(len(spool)))
    return totals.result(size)


def sum_frame(reading: Reading, keys: pl.DataFrame, kernel: Kernel, active: Array | None, frame: Frame) -> Sums:
    totals, lookup = Totals(), Lookup(keys, reading.schema)

    def visit(batch: pl.DataFrame) -> None:
        cells = lookup(batch) if reading.by else None
        if cells is not None and (cells < 0).any():
            raise InputError(CHANGED)
        block = reading.read(batch, cells, set())
        totals.merge("checksum", np.abs(block.values[:1]).clip(max=1e3).sum(axis=1))
        _visit(kernel, block, totals, keys.height, active)

    for_each(visit, reading.batches(frame))
    return totals.result(keys.height)


@dataclass(frozen=True)
class Rows:
    """Surveyed rows, ready for more passes."""

    survey: Survey
    run: Callable[[Kernel, Array | None], Sums]
    spool: Spool | None = None  # the blocks, if they are on this machine

    @classmethod
    def of(cls, blocks: Sequence[Block], keys: pl.DataFrame, kernel: Kernel | None) -> "Rows":
        """Blocks in memory, surveyed with this kernel."""
        spool = Spool(np.inf)
        for block in blocks:
            spool.append(block)
        run = partial(sum_spool, spool, keys.height)
        return cls(Survey(keys, _with_weight(run(partial(_take_stock, kernel), None)), set()), run)

    def sum(self, kernel: Kernel, active: Array | None = None) -> Sums:
        """One pass. The sums of cells that are not `active` may be left at 0."""
        rows = self.survey.sums["rows"]
        worth_skipping = active is not None and rows[active].sum() < rows.sum() / 2
        return self.run(kernel, active if worth_skipping else None)

    def sample(self, kernel: Kernel | None, variables: int) -> "Rows | None":
        """A few rows from all over, if they can tell a solver where to start at a small part of a pass's cost."""
        rows, size = self.survey.sums["rows"], self.survey.keys.height
        if self.spool is None or rows.min(initial=np.inf) < max(100_000, 5_000 * variables) or not size:
            return None
        spool, wanted = self.spool, min(rows.sum() / 32, 100_000 * size, MOST_SAMPLED / variables)
        if wanted < 1000 * size:
            return None
        chosen = range(0, len(spool), max(len(spool) // 64, 1))
        each = int(wanted / len(chosen)) + 1
        parts = [
            (block := _block(spool, i)).take(slice(0, None, max(block.values.shape[1] // each, 1))) for i in chosen
        ]
        joined = (None if arrays[0] is None else np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        return Rows.of([Block(*joined)], self.survey.keys, kernel)  # type: ignore[arg-type]

    def blocks(self) -> list[Block] | None:
        """The blocks in order, if keeping them costs nothing because all are in memory to stay."""
        return (
            None
            if self.spool is None or self.spool.limited
            else [Block(*self.spool[i]) for i in range(len(self.spool))]
        )
