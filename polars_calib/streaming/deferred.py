"""Work that waits for `collect`, and happens once in each query."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import polars as pl

from polars_calib.frames import Frame, file_scans, hidden
from polars_calib.once import run_once

type Fitting = Callable[[], Any]
_SHOWN = hidden("shown")


def planned_afresh(build: Callable[[], pl.LazyFrame]) -> pl.LazyFrame:
    """A plan that is built again for each query, so that the query owns its state and frees it however it ends."""
    return pl.LazyFrame().pipe_with_schema(lambda *_: build())


def showing_scans(table: pl.LazyFrame, targets: Sequence[Frame], rows: pl.LazyFrame) -> pl.LazyFrame:
    """The same table, in a plan that also shows the files of lazy targets, so that Polars won't sink into one.

    Targets that come from the rows' own files are left out. Polars would share that scan, and hold all its rows.
    """
    for target in targets:
        scans = file_scans(target)
        if scans and scans.isdisjoint(file_scans(rows)):
            one_row = target.lazy().head(1).select(pl.len().alias(_SHOWN))
            table = table.join(one_row, how="cross").drop(_SHOWN)
    return table


class _Thread(threading.local):
    """Polars plans a query on the thread that collects it, which is how its steps find each other."""

    planning: weakref.ref[Query] | None = None
    fitting_for: Query | None = None


_thread = _Thread()


class Query:
    """The fits of one `collect`.

    A fit reads the plan before it, which holds the earlier fits. If those ran again, each rake in a chain would double
    the work.
    """

    def __init__(self) -> None:
        self._fits: dict[Fitting, Future[Any]] = {}

    @classmethod
    def being_planned(cls) -> Query:
        """The query that this thread is planning. What a fit reads counts as part of the fit's query."""
        if _thread.fitting_for is not None:
            return _thread.fitting_for
        query = _thread.planning() if _thread.planning else None
        if query is None or query._fits:  # one that has begun to fit is past its planning
            query = cls()
            _thread.planning = weakref.ref(query)
        return query

    def result_of[Result](self, fit: Callable[[], Result]) -> Result:
        return run_once(self._fits, fit, partial(self._run, fit)).result()

    def _run(self, fit: Fitting) -> Any:
        enclosing = _thread.fitting_for
        _thread.fitting_for = self
        try:
            return fit()
        except pl.exceptions.PanicException as error:  # Polars would print its traceback, and panic again
            raise pl.exceptions.ComputeError(str(error)) from None
        finally:
            _thread.fitting_for = enclosing
