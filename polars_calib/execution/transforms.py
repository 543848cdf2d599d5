"""Writes a fitted transform's columns into a DataFrame, or into a stream."""

import itertools
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from polars_calib.arrays import Array
from polars_calib.execution.batches import batch_rows, batches, for_each, in_threads, log
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import frame_of, select
from polars_calib.inputs.guards import BadRows


class Transform:
    """Computes output columns from a batch. One that was fitted to these very rows can check its result."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nullable = False  # whether NaN in the output stands for null

    def fill(self, batch: pl.DataFrame, out: Array, written: Totals | None) -> None:
        """Write the batch's outputs to the rows of `out`, and add to `written` what `verify` needs."""
        raise NotImplementedError

    def fill_part(self, frame: pl.DataFrame, rows: slice, out: Array) -> None:
        """`fill` for one batch of a frame in memory."""
        self.fill(frame[rows], out, None)

    def verify(self, written: Totals) -> None:
        """Raise if the rows that were written are not those that were fitted."""

    def attach(self, frame: pl.DataFrame, out: Array) -> pl.DataFrame:
        results = (pl.Series(name, row, nan_to_null=self.nullable) for name, row in zip(self.outputs, out, strict=True))
        return frame_of([*frame.get_columns(), *results])  # a later column replaces its namesake, in its place


@contextmanager
def reporting_faults() -> Iterator[None]:
    try:
        yield
    except BadRows as bad:
        error = bad.fault.exception()
        raise error from error.__cause__


def transform_frame(frame: pl.DataFrame, transform: Transform) -> pl.DataFrame:
    out = np.empty((len(transform.outputs), frame.height))
    rows, inputs = batch_rows(len(out)), select(frame, dict.fromkeys(transform.inputs))

    def fill(start: int) -> None:
        transform.fill_part(inputs, slice(start, start + rows), out[:, start : start + rows])

    for_each(fill, range(0, frame.height, rows))
    return transform.attach(frame, out)


def fitting_stream(plan: pl.LazyFrame, outputs: Sequence[str], fit: Callable[[], Transform]) -> pl.LazyFrame:
    """A plan that fits when it runs, transforms `plan`'s rows, and checks them against the fit after the last one."""
    shared = _SharedFit(fit, _NAME.findall(plan.explain(optimized=False)))

    def transformed(wanted: list[str] | None) -> Iterator[pl.DataFrame]:
        with reporting_faults():
            with shared.running() as transform:
                log.info("writing")
                rows = transform_batches(plan, transform, wanted, written := Totals())
                first = list(itertools.islice(rows, 1))  # the transforms before this one have now taken their fits
            yield from itertools.chain(first, rows)
            transform.verify(written)

    return as_plan(transformed, plan, outputs, " ".join([shared.name, *shared.earlier]))


def transform_batches(
    plan: pl.LazyFrame, transform: Transform, wanted: list[str] | None, written: Totals
) -> Iterator[pl.DataFrame]:
    names = plan.collect_schema().names()
    needed = {*transform.inputs, *(names if wanted is None else wanted)}
    parts = batches(plan, [name for name in names if name in needed] or names[:1], batch_rows(len(transform.outputs)))
    return in_threads(partial(_transform_batch, transform, written), parts)


def as_plan(
    transformed: Callable[[list[str] | None], Iterator[pl.DataFrame]],
    plan: pl.LazyFrame,
    outputs: Sequence[str],
    detail: str | None = None,
) -> pl.LazyFrame:
    """Batches as a plan. Later slices and filters apply to the batches, and never reach `plan`."""

    def source(
        wanted: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        left = np.inf if limit is None else limit
        for batch in transformed(wanted):
            batch = batch.head(int(left)) if left < batch.height else batch
            left -= batch.height
            batch = batch if predicate is None else batch.filter(predicate)
            yield batch if wanted is None else select(batch, wanted)
            if left <= 0:
                return

    schema = {**plan.collect_schema(), **dict.fromkeys(outputs, pl.Float64())}
    return register_io_source(source, schema=schema, explain_name="polars-calib", explain_detail=detail)


def _transform_batch(transform: Transform, written: Totals, batch: pl.DataFrame) -> pl.DataFrame:
    out = np.empty((len(transform.outputs), batch.height))
    transform.fill(batch, out, written)
    return transform.attach(batch, out)


_NAME = re.compile(r"fit-[0-9a-f]{12}")
_running: dict[object, list[str]] = {}  # each transform that is starting, and the names of those before it in its plan


class _SharedFit:
    """Keeps a fit while a later transform in the same plan reads its input for the second time.

    Otherwise each rake in a chain would double the fits before it. The next `collect` fits afresh.
    """

    def __init__(self, fit: Callable[[], Transform], earlier: list[str], name: str | None = None) -> None:
        self._fit, self.earlier, self.name = fit, sorted(set(earlier)), name or f"fit-{uuid.uuid4().hex[:12]}"
        self._lock = threading.Lock()
        self._kept: tuple[Transform, set[object]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedFit, (self._fit, self.earlier, self.name)

    @contextmanager
    def running(self) -> Iterator[Transform]:
        _running[run := object()] = self.earlier
        try:
            with self._lock:
                readers = {other for other, earlier in _running.copy().items() if self.name in earlier}
                transform, fitted_for = self._kept if self._kept and self._kept[1] & readers else (self._fit(), readers)
                self._kept = (transform, fitted_for) if readers else None
            yield transform
        finally:
            del _running[run]
