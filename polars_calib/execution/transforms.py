"""Writes a fitted transform's columns into a DataFrame, or into a stream."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from polars_calib.arrays import Array
from polars_calib.execution.batches import batch_rows, batches, for_each, in_threads, log
from polars_calib.execution.totals import Totals
from polars_calib.inputs.columns import Schema, frame_of, select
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


def transform_stream(
    plan: pl.LazyFrame,
    schema: Schema,
    outputs: Sequence[str],
    fit: Callable[[], Transform],
    finish: Callable[[Transform, Totals], None],
) -> pl.LazyFrame:
    """A plan that fits when it runs, transforms `plan`'s rows, and calls `finish` after the last one."""
    shared = _SharedFit(fit)

    def source(
        wanted: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        with reporting_faults(), shared.running() as transform:
            log.info("writing")
            needed = {*transform.inputs, *(schema if wanted is None else wanted)}
            parts = batches(plan, [name for name in schema if name in needed], batch_rows(len(outputs)))
            written, left = Totals(), np.inf if limit is None else limit
            for batch in in_threads(partial(_transform_batch, transform, written), parts):
                batch = batch.head(int(left)) if left < batch.height else batch
                left -= batch.height
                batch = batch if predicate is None else batch.filter(predicate)
                yield batch if wanted is None else select(batch, wanted)
                if left <= 0:
                    return
            finish(transform, written)

    result = {**schema, **dict.fromkeys(outputs, pl.Float64())}
    return register_io_source(source, schema=result, explain_name="polars-calib")


def _transform_batch(transform: Transform, written: Totals, batch: pl.DataFrame) -> pl.DataFrame:
    out = np.empty((len(transform.outputs), batch.height))
    transform.fill(batch, out, written)
    return transform.attach(batch, out)


_running: set[object] = set()


class _SharedFit:
    """Keeps a fit for as long as the streams that were running when it was made.

    A rake reads its input twice, so each rake in a chain would otherwise double the fits before it. The next
    `collect` fits afresh, and so sees files that have changed.
    """

    def __init__(self, fit: Callable[[], Transform]) -> None:
        self._fit = fit
        self._lock = threading.Lock()
        self._kept: tuple[Transform, set[object]] | None = None

    def __reduce__(self) -> tuple[type["_SharedFit"], tuple[Callable[[], Transform]]]:
        return _SharedFit, (self._fit,)

    @contextmanager
    def running(self) -> Iterator[Transform]:
        _running.add(run := object())
        try:
            with self._lock:
                if self._kept is None or self._kept[1].isdisjoint(_running):
                    self._kept = (self._fit(), _running.copy())
                transform = self._kept[0]
            yield transform
        except Exception:
            self._kept = None
            raise
        finally:
            _running.discard(run)
