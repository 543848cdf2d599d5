"""Evaluates a Pandera schema's checks inside a plan, so that good data is never scanned just to be checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import polars as pl

from polars_calib.errors import CHANGED, CalibError, InputError
from polars_calib.frames import each, hidden
from polars_calib.inputs.faults import Fault, find_fault, uncounted_error
from polars_calib.inputs.rules import Rule
from polars_calib.once import run_once
from polars_calib.polars_threads import spare_thread
lazy from polars_calib.inputs.validation import Schema

VALID = hidden("valid")
_watched = ContextVar("watched", default=False)
_uncounted: WeakKeyDictionary[CalibError, _Alarm] = WeakKeyDictionary()  # who can count each error's rows
type Watcher = Callable[[pl.DataFrame], pl.DataFrame]  # gives back each batch, after a look at its `VALID` column


def guard(rows: pl.LazyFrame, schema: Schema, *, derived: Sequence[str] = ()) -> pl.LazyFrame:
    """The same rows, in a plan that raises if one fails a check. Later filters, selections and slices pass through.

    Polars prunes the checks unless something uses a checked column, so every output must depend on one, or on one of
    the `derived` columns that were computed from them.
    """
    rules = schema.rules
    judged = [column.source for rule in rules for column in rule.columns]
    return behind_guard(_shown(rows, _all_hold(rules), _Alarm(rows, rules, _watched.get())), [*judged, *derived])


def watching(rows: pl.LazyFrame, holds: pl.Expr, watcher: Watcher, kept_by: pl.Expr) -> pl.LazyFrame:
    """A guard that refuses no row. It shows the watcher where `holds` is false, if any column of `kept_by` is used."""
    return _shown(rows, holds, watcher).with_columns(pl.when(pl.col(VALID).is_not_null()).then(kept_by)).drop(VALID)


def _shown(rows: pl.LazyFrame, holds: pl.Expr, watcher: Watcher) -> pl.LazyFrame:
    return rows.with_columns(holds.alias(VALID)).map_batches(
        watcher, streamable=True, predicate_pushdown=True, projection_pushdown=True, slice_pushdown=True
    )


def behind_guard(checked: pl.LazyFrame, names: Iterable[str]) -> pl.LazyFrame:
    """Make these columns depend on the verdict. A filter on one then stays above the guard, and using one keeps it."""
    guarded = pl.when(VALID).then(each(dict.fromkeys(names)))
    return checked.with_columns(guarded).drop(VALID)


def valid_rows(frame: pl.DataFrame, schema: Schema) -> pl.Series:
    return frame.select(_all_hold(schema.rules)).to_series()


def _all_hold(rules: Sequence[Rule]) -> pl.Expr:
    return pl.all_horizontal(rule.holds for rule in rules).fill_null(True)


@contextmanager
def explaining_faults() -> Iterator[None]:
    """For plans that are built and run within this, count the bad rows once the query has stopped.

    Queries within queries can use up Polars' threads, and then wait for each other.
    """
    outside = _watched.set(True)
    try:
        yield
    except CalibError as error:
        if error not in _uncounted:
            raise
        counted = _uncounted[error].error()
        raise counted from counted.__cause__
    finally:
        _watched.reset(outside)


class _Alarm:
    """Lets valid batches by. At an invalid one it counts the bad rows of the whole input, and raises."""

    def __init__(self, rows: pl.LazyFrame, rules: Sequence[Rule], watched: bool) -> None:
        self._rows = rows
        self._rules = rules
        self._watched = watched
        self._searches: dict[str, Future[Fault | None]] = {}

    def __call__(self, batch: pl.DataFrame) -> pl.DataFrame:
        valid = batch.get_column(VALID, default=None)
        if valid is None or valid.all():
            return batch
        if not self._watched:
            with spare_thread() as may_query:
                if may_query:
                    raise self.error()
        error = uncounted_error(batch, self._rules)
        _uncounted[error] = self
        raise error

    def error(self) -> CalibError:
        fault = self._search()
        if fault is None:
            return InputError(CHANGED)
        return fault.exception()

    def _search(self) -> Fault | None:
        """Batches that fail at the same time share one search."""
        search = run_once(self._searches, "running", self._find)
        if not search.done():
            return _awaited(search)
        self._searches.clear()  # the next query may read other rows
        return search.result()

    def _find(self) -> Fault | None:
        with explaining_faults():  # a guard before this one may fail too
            return find_fault(self._rows, self._rules)


def _awaited(search: Future[Fault | None]) -> Fault | None:
    """Waits inside a query, since only then does Polars lend this thread's place to the search."""

    def wait() -> pl.DataFrame:
        search.exception()
        return pl.DataFrame(schema={VALID: pl.Boolean})

    pl.defer(wait, schema={VALID: pl.Boolean}).collect(engine="streaming")
    return search.result()
