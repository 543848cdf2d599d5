"""Keeps a source's rows at hand for a solver: on this machine, on the workers, or by reading them again."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import frame_of, hidden
from polars_calib.inputs.columns import with_computed
from polars_calib.keys import by_position, find_rows
from polars_calib.solver.blocks import Block, Kernel, visit
from polars_calib.solver.kept_blocks import KeptBlocks
from polars_calib.solver.reading import Reading, Survey
from polars_calib.solver.rows import Rows
from polars_calib.streaming.numbering import KeyNumbers
from polars_calib.streaming.passes import Grouped, for_each_batch, gather
from polars_calib.streaming.sources import Kept, Local, Source
from polars_calib.streaming.threads import one_blas_thread
from polars_calib.streaming.totals import Totals
from polars_calib.streaming.transforms import join_table

MOST_KEPT_BYTES = 1 << 30  # of one partition, on its worker
_CELL = hidden("cell")


@contextmanager
def hold(source: Source, reading: Reading, *, again: bool = True) -> Iterator[Rows]:
    """Survey the rows and, if they will be needed `again`, keep them at hand."""
    if not isinstance(source, Local):
        with closing(_OnWorkers(source, reading)) as workers:
            yield Rows(workers.survey(again=again), workers.sum)
        return
    with closing(KeptBlocks(source.memory)) as kept:
        with one_blas_thread():
            survey = source.feed(reading.selection, partial(Survey, reading, kept.append if again else None))
        yield Rows(survey, partial(kept.sum, survey.keys.height), kept)


class _OnWorkers:
    """Rows on other machines. Unless the executor can keep their blocks, each pass reads them again."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        self._keys = pl.DataFrame()
        self._kept: Kept | None = None
        self._first_checksum: float | None = None

    def survey(self, *, again: bool) -> Grouped[Sums]:
        selection = self._reading.selection
        if again:
            self._kept = self._source.keep(partial(_load, self._reading), selection.read)
        if self._kept is None:
            job = partial(gather, selection, partial(Survey, self._reading))
            return self._merged(self._source.each(job, selection.read))
        survey = self._merged(self._kept.each(attrgetter("survey")))
        is_whole = list(self._kept.each(attrgetter("is_whole")))
        if all(is_whole):
            self._kept = self._kept.changed(partial(_renumbered, self._keys))
        else:
            self.close()
        return survey

    def _merged(self, surveys: Iterable[Grouped[Sums]]) -> Grouped[Sums]:
        numbers, totals = KeyNumbers(self._reading.selection.keys), Totals()
        for part in surveys:
            cells = numbers.number_table(part.keys)
            for name, sums in part.result.items():
                combine = totals.raise_to if name.startswith("max_") else totals.add
                combine(name, cells, sums, numbers.count)
        self._keys = numbers.keys
        return Grouped(self._keys, totals.result(numbers.count))

    def sum(self, kernel: Kernel, active: Array | None) -> Sums:
        size = self._keys.height
        if self._kept is None:
            job = partial(_sum_rows, self._reading, self._keys, kernel, active)
            parts = self._source.each(job, self._reading.selection.read)
        else:
            parts = self._kept.each(partial(_sum_blocks, size, kernel, active))
        totals, checksum = Totals(), 0.0
        for part in parts:
            totals.merge_all(part.sums)
            checksum += part.checksum
        self._require_unchanged(checksum)
        return totals.result(size)

    def _require_unchanged(self, checksum: float) -> None:
        """If the source keeps changing, no solver can converge, and that is the cause."""
        if self._first_checksum is None:
            self._first_checksum = checksum
        if not math.isclose(self._first_checksum, checksum, rel_tol=1e-10):
            raise InputError(CHANGED)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = None


# On a worker:


class _Loaded(NamedTuple):
    survey: Grouped[Sums]
    blocks: list[Block]  # with the partition's own cell numbers
    is_whole: bool  # False if it was too large to keep


class _Held(NamedTuple):
    blocks: list[Block]
    checksum: float


class _Summed(NamedTuple):
    sums: Sums
    checksum: float


def _load(reading: Reading, rows: pl.LazyFrame) -> _Loaded:
    blocks: list[Block] = []
    sizes: list[int] = []

    def keep(block: Block) -> None:
        sizes.append(sum(array.nbytes for array in (block.values, block.weight, block.cells) if array is not None))
        if sum(sizes) <= MOST_KEPT_BYTES:
            blocks.append(block)

    with one_blas_thread():
        survey = gather(reading.selection, partial(Survey, reading, keep), rows)
    return _Loaded(survey, blocks, is_whole=sum(sizes) <= MOST_KEPT_BYTES)


def _renumbered(keys: pl.DataFrame, loaded: _Loaded) -> _Held:
    """By the keys, since a partition that is loaded again may number its cells in another order."""
    numbers = find_rows(loaded.survey.keys, keys)
    if not loaded.is_whole or (numbers < 0).any():
        raise InputError(CHANGED)
    blocks = [block.renumbered(numbers) for block in loaded.blocks]
    return _Held(blocks, sum(map(_checksum, blocks)))


def _checksum(block: Block) -> float:
    return float(np.abs(block.values[:1]).clip(max=1e3).sum())


def _sum_blocks(size: int, kernel: Kernel, active: Array | None, held: _Held) -> _Summed:
    totals = Totals()
    with one_blas_thread():
        for block in held.blocks:
            visit(kernel, block, totals, size, active)
    return _Summed(totals.result(size), held.checksum)


def _sum_rows(
    reading: Reading, keys: pl.DataFrame, kernel: Kernel, active: Array | None, rows: pl.LazyFrame
) -> _Summed:
    selection = reading.selection
    if selection.by:
        numbered = frame_of([*by_position(keys), pl.Series(_CELL, np.arange(keys.height))])
        rows = join_table(with_computed(rows, selection.read), selection.by, numbered)
        selection = replace(selection, by=[], inputs=[], columns={**selection.columns, _CELL: pl.col(_CELL)})
    totals = Totals()
    checksums = []

    def add(batch: pl.DataFrame) -> None:
        cells = batch.get_column(_CELL, default=None)
        if cells is not None and cells.has_nulls():
            raise InputError(CHANGED)
        for block in reading.blocks(batch, None if cells is None else cells.to_numpy()):
            checksums.append(_checksum(block))
            visit(kernel, block, totals, keys.height, active)

    with one_blas_thread():
        for_each_batch(selection.plan(rows), add)
    return _Summed(totals.result(keys.height), sum(checksums))
