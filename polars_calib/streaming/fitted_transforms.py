"""A transform that is fitted to its own rows, and the check that those did not change in between."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import Frame, Schema, frame_of, hidden
from polars_calib.inputs.columns import Column
from polars_calib.inputs.margins import TargetTable
from polars_calib.keys import by_position, key_names
from polars_calib.streaming.joining import PLACE, join_deferred, join_table, with_values
from polars_calib.streaming.transforms import Transform

# Sums of Float32 values upstream differ from run to run, as their order does. That is no change of the data. Such noise
# is larger in one row than in a sum of many, and larger still in columns that are Float32 themselves.
NOISE_OF_SUMS = 1e-6
NOISE_OF_ROWS = 1e-4
FLOAT32_FACTOR = 30

_MARK, _SCALE, _CHECKSUM, _RUN = hidden("mark"), hidden("scale"), hidden("checksum"), hidden("run")


@dataclass(frozen=True, kw_only=True)
class ValuesByCell:
    """What a fit found for each cell, and what the cell's rows must add up to."""

    keys: pl.DataFrame
    values: Sequence[pl.Series]
    rows: Array
    checksum: Array  # NaN means anything


@dataclass(frozen=True)
class Written:
    """The sums of some transformed rows."""

    marks: int = 0
    checksum: float = 0.0

    def __add__(self, other: Written) -> Written:
        return Written(self.marks + other.marks, self.checksum + other.checksum)


@dataclass(frozen=True, kw_only=True)
class FittedTransform:
    """A transform whose table is fitted to the very rows that it is applied to.

    Unless they are in memory, the rows are read twice. So the second reading is checked against the first. Each cell
    has a random mark and a random scale, so two plain sums over all rows serve for all cells. One that gains or
    loses a row shows at once; its values must change by more than the noise of all cells together.
    """

    by: Sequence[Column]
    values: Schema  # the table's columns that `joined` uses
    joined: Transform  # of rows that have those columns
    checksum: pl.Expr  # of a computed row
    targets: Sequence[TargetTable]  # what the fit reads besides the rows

    @property
    def table_schema(self) -> Schema:
        keys = {name: key.dtype for name, key in zip(key_names(len(self.by)), self.by, strict=True)}
        return {**keys, **self.values, _MARK: pl.Int64(), _SCALE: pl.Float64(), _RUN: pl.Int64()}

    def table(self, fitted: ValuesByCell) -> pl.DataFrame:
        marks, scales = self._marks_and_scales(fitted)
        run = np.full(len(marks), uuid.uuid4().int >> 65)
        checks = [pl.Series(_MARK, marks), pl.Series(_SCALE, scales), pl.Series(_RUN, run, pl.Int64)]
        return frame_of([*by_position(fitted.keys), *fitted.values, *checks])

    def _marks_and_scales(self, fitted: ValuesByCell) -> tuple[Array, Array]:
        """A scale makes the noise that its cell may have count as 1."""
        random = np.random.default_rng(0)
        marks = random.integers(1, 1 << 20, len(fitted.rows))
        signs = random.choice([-1.0, 1.0], len(fitted.rows))
        noise = NOISE_OF_SUMS + NOISE_OF_ROWS / np.sqrt(np.maximum(fitted.rows, 1))
        if any(column.dtype in (pl.Float32, pl.Float16) for column in self.joined.inputs):
            noise *= FLOAT32_FACTOR
        allowed = np.where(fitted.checksum == 0, 1e-100, np.maximum(noise * fitted.checksum, 1e-300))
        return marks, np.nan_to_num(signs / allowed)

    def using(self, table: Frame) -> Transform:
        compute = partial(self._compute, table)
        return Transform(inputs=[*self.by, *self.joined.inputs], outputs=self.joined.outputs, compute=compute)

    def using_cells(self, fitted: ValuesByCell, cells: Array) -> Transform:
        """The same without a join, for a frame whose rows are known to be in these cells."""
        values = frame_of(fitted.values)

        def values_of(places: pl.Series) -> pl.DataFrame:
            first = places[0] if len(places) else 0  # no step has dropped a row yet, so they follow each other
            return values[pl.Series(cells[first : first + len(places)])]

        def compute(rows: pl.LazyFrame) -> pl.LazyFrame:
            return self.joined.compute(with_values(rows.with_row_index(PLACE), values_of, values.schema))

        return replace(self.joined, compute=compute)

    def _compute(self, table: Frame, rows: pl.LazyFrame) -> pl.LazyFrame:
        if isinstance(table, pl.DataFrame):
            return self.joined.compute(join_table(rows, self.by, table))
        return self.joined.compute(join_deferred(rows, self.by, table, varying=_RUN))

    def watched(self, rows: pl.LazyFrame, table: Frame, report: Callable[[list[Written]], None]) -> pl.LazyFrame:
        """The transformed rows. After the last of them, `report` is given the sums of each run so far.

        An extra row marks the end. A second branch or a running sum could do the adding, but Polars would then read
        ahead for it, and hold all the rows that the output is not ready for.
        """
        transform = self.using(table)
        checksum = (self.checksum * pl.col(_SCALE)).fill_null(0).alias(_CHECKSUM)
        watch = _Watch(report)
        options: dict[str, Any] = {"streamable": True, "projection_pushdown": True}
        counted = transform.computed(rows).with_columns(checksum).map_batches(watch.add, **options)
        closed = pl.concat([counted, pl.LazyFrame({_RUN: [None]}, {_RUN: pl.Int64})], how="diagonal")
        # Naming these columns in the filter also keeps Polars from pruning them.
        return transform.tidied(closed.map_batches(watch.close, **options).drop_nulls([_RUN, _MARK, _CHECKSUM]))

    def verify(self, fitted: ValuesByCell, runs: Sequence[Written]) -> None:
        """Raise unless one of the runs wrote the rows that were fitted. Others may be under way."""
        marks, scales = self._marks_and_scales(fitted)
        expected = Written(int(np.dot(marks, fitted.rows.astype(np.int64))), np.nansum(scales * fitted.checksum))
        leeway = max(1, np.sqrt(len(marks)) / 2)
        if not any(run.marks == expected.marks and abs(run.checksum - expected.checksum) <= leeway for run in runs):
            raise InputError(CHANGED)


class _Watch:
    """Adds up the rows as they go by. Polars may run a step twice in one query, so each run has its own sums."""

    def __init__(self, report: Callable[[list[Written]], None]) -> None:
        self._report = report
        self._runs: dict[int, Written] = {}
        self._lock = threading.Lock()

    def add(self, batch: pl.DataFrame) -> pl.DataFrame:
        if batch[_MARK].has_nulls():  # a group that the fit never saw
            raise InputError(CHANGED)
        if batch.height:
            run = batch.item(0, _RUN)
            sums = Written(int(batch[_MARK].sum()), float(batch[_CHECKSUM].sum()))
            with self._lock:
                self._runs[run] = self._runs.get(run, Written()) + sums
        return batch

    def close(self, batch: pl.DataFrame) -> pl.DataFrame:
        if batch[_RUN].has_nulls():
            self._report(list(self._runs.values()) or [Written()])
        return batch
