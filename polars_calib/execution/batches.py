"""Cuts a frame into batches that fit the processor's cache, and works on them in threads."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import polars as pl
from threadpoolctl import ThreadpoolController

from polars_calib.inputs.columns import select
from polars_calib.inputs.guards import BadRows

Frame = pl.DataFrame | pl.LazyFrame
A = TypeVar("A")
T = TypeVar("T")

log = logging.getLogger("polars_calib")
BATCH_ROWS = 1 << 17
MOST_THREADS = 8  # NumPy releases the interpreter lock inside each call, but not between calls


class _Blas:
    """Holds NumPy's own threads back while ours run; the two kinds would fight over the cores."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._libraries: Any = None

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        with self._lock:
            self._libraries = self._libraries or ThreadpoolController()
            if not self._users:
                self._limit = self._libraries.limit(limits=1, user_api="blas")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_BLAS = _Blas()


def batch_rows(width: int) -> int:
    """Fewer rows for wide matrices, but enough to outweigh the cost of visiting each column."""
    return max(min(BATCH_ROWS, 4 * BATCH_ROWS // width), BATCH_ROWS // 32, 1)


def batches(frame: Frame, columns: Sequence[str], rows: int | None = None) -> Iterator[pl.DataFrame]:
    """These columns, a batch at a time and in order."""
    columns, rows = list(dict.fromkeys(columns)), rows or BATCH_ROWS
    if isinstance(frame, pl.LazyFrame):
        for done, batch in enumerate(frame.select(pl.selectors.by_name(columns)).collect_batches(chunk_size=rows), 1):
            if done % 16 == 0:
                log.debug("%s rows", f"{done * rows:,}")
            yield batch
    else:
        narrow = select(frame, columns)
        yield from (narrow.slice(start, rows) for start in range(0, frame.height, rows))


def in_threads(work: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
    """`map`, in order and reading only a little ahead."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    threads = min(pl.thread_pool_size(), MOST_THREADS)
    if len(first) < 2 or threads == 1:
        yield from _results(partial(work, item) for item in itertools.chain(first, items))
        return
    with _BLAS.one_thread(), ThreadPoolExecutor(threads, "polars-calib") as pool:
        yield from on_executor(pool, work, itertools.chain(first, items), ahead=3 * threads)


def for_each(work: Callable[[A], Any], items: Iterable[A]) -> None:
    deque(in_threads(work, items), maxlen=0)


def on_executor(executor: Executor, work: Callable[[A], T], items: Iterable[A], ahead: int) -> Generator[T, None, None]:
    pending: deque[Future[T]] = deque()

    def submitted() -> Iterator[Callable[[], T]]:
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result
        while pending:
            yield pending.popleft().result

    try:
        yield from _results(submitted())
    finally:
        # A task that is still writing could otherwise leave files behind after they were cleared away.
        wait([future for future in pending if not future.cancel()], timeout=60)


def _results(calls: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Each call's result until one meets bad rows. The rest then run only to complete the count."""
    fault = None
    for call in calls:
        try:
            result = call()
        except BadRows as bad:
            fault = bad.fault if fault is None else fault + bad.fault
        else:
            if fault is None:
                yield result
    if fault is not None:
        raise BadRows(fault)
