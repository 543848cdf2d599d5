"""A solver's passes over rows that are on other machines."""

import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, sum_by, times
from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import frame_of, hidden
from polars_calib.inputs.columns import with_computed
from polars_calib.keys import by_position, find_rows
from polars_calib.solver.blocks import Block, Kernel, run_kernel
from polars_calib.solver.reading import FirstPass, Reading
from polars_calib.streaming.joining import join_table
from polars_calib.streaming.numbering import KeyNumbers
from polars_calib.streaming.passes import Grouped, for_each_batch, run_pass
from polars_calib.streaming.running_sums import RunningSums, extreme_for
from polars_calib.streaming.sources import Source, WorkerResults
from polars_calib.streaming.threads import one_blas_thread

MOST_KEPT_BYTES = 1 << 30  # of one partition, on its worker
_CELL = hidden("cell")
_CHECKSUM = "checksum"


class OnWorkers:
    """Rows on other machines. Unless the executor can keep their blocks, each pass reads them again."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        self._keys = pl.DataFrame()
        self._kept: WorkerResults | None = None
        self._checksum = 0.0

    def first_pass(self, *, again: bool) -> Grouped[Sums]:
        selection = self._reading.selection
        reading = self._reading
        if again:
            reading = replace(reading, add_first_sums=partial(_with_checksum, reading.add_first_sums))
            self._kept = self._source.keep(partial(_load, reading), selection.read)
        if self._kept is None:
            first_passes = self._source.each(partial(run_pass, selection, partial(FirstPass, reading)), selection.read)
        else:
            first_passes = self._kept_first_passes(self._kept)
        first_pass = self._merged(first_passes)
        self._checksum = _total_checksum(first_pass.result.pop(_CHECKSUM, np.zeros(0)))
        if self._kept is not None:
            self._kept = self._kept.changed(partial(_renumbered, self._keys))
        return first_pass

    def _kept_first_passes(self, kept: WorkerResults) -> Iterator[Grouped[Sums]]:
        """If one partition is too large to keep, none is kept."""
        all_whole = True
        for first_pass, is_whole in kept.each(attrgetter("first_pass", "is_whole")):
            all_whole &= is_whole
            yield first_pass
        if not all_whole:
            self.close()

    def _merged(self, first_passes: Iterable[Grouped[Sums]]) -> Grouped[Sums]:
        numbers, running = KeyNumbers(self._reading.selection.keys), RunningSums()
        for part in first_passes:
            cells = numbers.number_table(part.keys)
            for name, sums in part.result.items():
                combine = running.add_extreme if extreme_for(name) else running.add
                combine(name, cells, sums, numbers.count)
        self._keys = numbers.keys
        return Grouped(self._keys, running.result(numbers.count))

    def sum(self, kernel: Kernel, active: Array | None) -> Sums:
        n_cells = self._keys.height
        if self._kept is None:
            job = partial(_sum_rows, self._reading, self._keys, kernel, active)
            parts = self._source.each(job, self._reading.selection.read)
        else:
            parts = self._kept.each(partial(_sum_blocks, n_cells, kernel, active))
        running, checksum = RunningSums(), 0.0
        for part in parts:
            running.merge_all(part.sums)
            checksum += part.checksum
        if not math.isclose(checksum, self._checksum, rel_tol=1e-10):
            raise InputError(CHANGED)
        return running.result(n_cells)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = None


# On a worker:


class _Loaded(NamedTuple):
    first_pass: Grouped[Sums]
    blocks: list[Block]  # with the partition's own cell numbers
    is_whole: bool  # False if it was too large to keep


class _WorkerBlocks(NamedTuple):
    blocks: list[Block]
    checksum: float


class _Summed(NamedTuple):
    sums: Sums
    checksum: float


def _load(reading: Reading, rows: pl.LazyFrame) -> _Loaded:
    blocks: list[Block] = []
    room = MOST_KEPT_BYTES
    lock = threading.Lock()

    def keep(block: Block) -> None:
        nonlocal room
        with lock:
            room -= sum(array.nbytes for array in (block.values, block.weight, block.cells) if array is not None)
            if room >= 0:
                blocks.append(block)

    with one_blas_thread():
        first_pass = run_pass(reading.selection, partial(FirstPass, reading, keep), rows)
    return _Loaded(first_pass, blocks, is_whole=room >= 0)


def _renumbered(keys: pl.DataFrame, loaded: _Loaded) -> _WorkerBlocks:
    """By the keys, since a partition that is loaded again may number its cells in another order."""
    numbers = find_rows(loaded.first_pass.keys, keys)
    if not loaded.is_whole or (numbers < 0).any():
        raise InputError(CHANGED)
    checksums = sum_by(numbers, loaded.first_pass.result[_CHECKSUM], keys.height)
    return _WorkerBlocks([block.renumbered(numbers) for block in loaded.blocks], _total_checksum(checksums))


def _with_checksum(kernel: Kernel, block: Block, running: RunningSums, n_cells: int) -> None:
    _add_checksum(block, running, n_cells)
    kernel(block, running, n_cells)


def _add_checksum(block: Block, running: RunningSums, n_cells: int) -> None:
    """A sum that changes with any value or weight, and when values change places between variables or rows."""
    values = np.fmax(np.fmin(block.values, 1e6), -1e6)
    mixed = np.dot(_unequal_factors(len(values)), values) / max(len(values), 1)
    block.add(running, _CHECKSUM, times(1 + np.abs(mixed) / (1 + np.abs(mixed)), block.weight), n_cells)


def _total_checksum(checksums: Array) -> float:
    """Their total, which changes if rows move to another cell."""
    return float(np.dot(_unequal_factors(len(checksums)), checksums))


def _unequal_factors(count: int) -> Array:
    return 1 + np.arange(count) * math.pi % 1


def _sum_blocks(n_cells: int, kernel: Kernel, active: Array | None, held: _WorkerBlocks) -> _Summed:
    running = RunningSums()
    with one_blas_thread():
        for block in held.blocks:
            run_kernel(kernel, block, running, n_cells, active)
    return _Summed(running.result(n_cells), held.checksum)


def _sum_rows(
    reading: Reading, keys: pl.DataFrame, kernel: Kernel, active: Array | None, rows: pl.LazyFrame
) -> _Summed:
    selection = reading.selection
    if selection.by:
        numbered = frame_of([*by_position(keys), pl.Series(_CELL, np.arange(keys.height))])
        rows = join_table(with_computed(rows, selection.read), selection.by, numbered)
        selection = replace(selection, by=[], inputs=[], columns={**selection.columns, _CELL: pl.col(_CELL)})
    running = RunningSums()

    def add(batch: pl.DataFrame) -> None:
        cells = batch.get_column(_CELL, default=None)
        if cells is not None and cells.has_nulls():
            raise InputError(CHANGED)
        for block in reading.blocks(batch, None if cells is None else cells.to_numpy()):
            _add_checksum(block, running, keys.height)
            run_kernel(kernel, block, running, keys.height, active)

    with one_blas_thread():
        for_each_batch(selection.plan(rows), add)
    sums = running.result(keys.height)
    checksum = _total_checksum(sums.pop(_CHECKSUM, np.zeros(0)))
    return _Summed(sums, checksum)
