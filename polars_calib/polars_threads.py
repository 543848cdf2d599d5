"""What a callback must know of the threads that run a streaming query."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import polars as pl

_borrowers: set[object] = set()
_lock = threading.Lock()


@cache
def thread_count() -> int:
    """How many threads Polars has. A new thread asks, since a callback is always told 1."""
    with ThreadPoolExecutor(1) as asking:
        return asking.submit(pl.thread_pool_size).result()


@contextmanager
def spare_thread() -> Iterator[bool]:
    """Whether this callback may wait for a query of its own.

    Polars has one spare for each thread. If more callbacks than that wait, no thread may be left to run their queries.
    """
    borrower = object()
    with _lock:
        if len(_borrowers) < thread_count():
            _borrowers.add(borrower)
    try:
        yield borrower in _borrowers
    finally:
        _borrowers.discard(borrower)
