"""Evaluates a Pandera schema's checks inside a plan, so that good data is never scanned just to be checked."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import polars as pl

from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import hidden, literal
from polars_calib.inputs.faults import Fault, find_fault
from polars_calib.inputs.rules import Rule

if TYPE_CHECKING:
    from polars_calib.inputs.validation import Schema

VALID = hidden("valid")


def guard(rows: pl.LazyFrame, schema: "Schema") -> pl.LazyFrame:
    """The same rows, in a plan that raises if one fails a check. Later filters, selections and slices pass through."""
    rules = schema.rules
    checked = rows.with_columns(_all_hold(rules).alias(VALID)).map_batches(
        _Alarm(rows, rules),
        streamable=True,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
    )
    return behind_guard(checked, [column.source for rule in rules for column in rule.columns])


def behind_guard(checked: pl.LazyFrame, names: Iterable[str]) -> pl.LazyFrame:
    """Make these columns depend on the verdict. A filter on one then stays above the guard, and using one keeps it."""
    guarded = [pl.when(VALID).then(literal(name)).alias(name) for name in dict.fromkeys(names)]
    return checked.with_columns(guarded).drop(VALID)


def valid_rows(frame: pl.DataFrame, schema: "Schema") -> pl.Series:
    return frame.select(_all_hold(schema.rules)).to_series()


def _all_hold(rules: Sequence[Rule]) -> pl.Expr:
    return pl.all_horizontal(rule.holds for rule in rules).fill_null(True)


class _Alarm:
    """Lets valid batches by. At an invalid one it counts the bad rows of the whole input, and raises."""

    def __init__(self, rows: pl.LazyFrame, rules: Sequence[Rule]) -> None:
        self._rows = rows
        self._rules = rules
        self._lock = threading.Lock()
        self._searches = 0
        self._fault: Fault | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Alarm, (self._rows, self._rules)

    def __call__(self, batch: pl.DataFrame) -> pl.DataFrame:
        # Polars prunes the verdict when no checked column is used.
        valid = batch.get_column(VALID, default=None)
        if valid is None or valid.all():
            return batch
        # Polars lends this thread's place to another while it waits for a query, but not while it waits for a lock.
        raising = pl.defer(partial(self._raise, self._searches), schema={VALID: pl.Boolean})
        return raising.collect(engine="streaming")

    def _raise(self, searches_before: int) -> NoReturn:
        """Batches that fail at the same time share one search."""
        with self._lock:
            if self._searches == searches_before:
                self._fault = find_fault(self._rows, self._rules)
                self._searches += 1
            fault = self._fault
        if fault is None:
            raise InputError(CHANGED)
        raise fault.exception()
