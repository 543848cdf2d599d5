"""Rows that a solver visits several times, and what each visit adds up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame, batch_rows, batches, for_each
from polars_calib.execution.groups import Groups, Lookup
from polars_calib.execution.spool import Spool
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import Schema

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
        return by_cell if self.cells is None else by_cell.take(self.cells, axis=-1)


Kernel = Callable[[Block, Totals, int], None]


@dataclass(frozen=True)
class Reading:
    """How to turn a frame into blocks, and what to add up while doing so."""

    schema: Schema
    by: Sequence[str]
    columns: Sequence[str]
    read: Callable[[pl.DataFrame, Array | None, set[Any]], Block]
    kernel: Kernel | None = None

    def batches(self, frame: Frame) -> Iterator[pl.DataFrame]:
        return batches(frame, [*self.by, *self.columns], batch_rows(len(self.columns) or 1))


class Survey(NamedTuple):
    """What the first pass finds."""

    keys: pl.DataFrame
    sums: Sums  # `rows`, `weight` and the reading's own sums, for each cell
    seen: set[Any]


def survey(reading: Reading, frame: Frame, spool: Spool | None = None) -> Survey:
    groups, totals, seen = Groups(reading.schema, reading.by), Totals(), set[Any]()

    def visit(batch: pl.DataFrame) -> None:
        block = reading.read(batch, groups.add(batch), seen)
        cells, size = block.cells, groups.size
        if cells is None:
            totals.merge("rows", np.array([block.values.shape[1]]))
        else:
            totals.add("rows", cells, None, size)
        if block.weight is not None:
            totals.add("weight", cells, block.weight, size)
        if reading.kernel:
            reading.kernel(block, totals, size)
        if spool is not None and block.values.size:
            spool.append([block.values, block.weight, None if cells is None else _narrow(cells, size)])

    visit(pl.DataFrame(schema={name: reading.schema[name] for name in [*reading.by, *reading.columns]}))
    for_each(visit, reading.batches(frame))
    sums = totals.result(groups.size)
    sums.setdefault("weight", sums["rows"])
    return Survey(groups.keys, sums, seen)


def _narrow(cells: Array, size: int) -> Array:
    return cells.astype(np.min_scalar_type(size))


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


def sum_spool(spool: Spool, size: int, kernel: Kernel, active: Array | None) -> Sums:
    totals = Totals()

    def visit(index: int) -> None:
        values, weight, cells = spool[index]
        _visit(kernel, Block(values, weight, None if cells is None else cells.astype(np.intp)), totals, size, active)

    for_each(visit, range(len(spool)))
    return totals.result(size)


def sum_frame(reading: Reading, keys: pl.DataFrame, kernel: Kernel, active: Array | None, frame: Frame) -> Sums:
    totals, lookup = Totals(), Lookup(keys, reading.schema)

    def visit(batch: pl.DataFrame) -> None:
        cells = lookup(batch) if reading.by else None
        if cells is not None and (cells < 0).any():
            raise InputError(CHANGED)
        _visit(kernel, reading.read(batch, cells, set()), totals, keys.height, active)

    for_each(visit, reading.batches(frame))
    return totals.result(keys.height)


@dataclass(frozen=True)
class Rows:
    """Surveyed rows, ready for more passes."""

    survey: Survey
    run: Callable[[Kernel, Array | None], Sums]

    def sum(self, kernel: Kernel, active: Array | None = None) -> Sums:
        """One pass. The sums of cells that are not `active` may be left at 0."""
        rows = self.survey.sums["rows"]
        worth_skipping = active is not None and rows[active].sum() < rows.sum() / 2
        return self.run(kernel, active if worth_skipping else None)


def rows_in_memory(block: Block, size: int, kernel: Kernel) -> Rows:
    """One weighted block as `Rows`, surveyed with this kernel."""
    spool = Spool(np.inf)
    spool.append(block)
    assert block.cells is not None
    sums = {"rows": np.bincount(block.cells, minlength=size), "weight": np.bincount(block.cells, block.weight, size)}
    run = partial(sum_spool, spool, size)
    return Rows(Survey(pl.DataFrame({"cell": np.arange(size)}), sums | run(kernel, None), set()), run)
