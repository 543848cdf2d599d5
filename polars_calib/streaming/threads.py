"""Threads for NumPy work."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import polars as pl
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 8  # NumPy releases the interpreter lock inside each call, but not between calls


class _Blas:
    """Holds NumPy's own threads back while others run; the two kinds would fight over the cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController()

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        with self._lock:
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


one_blas_thread = _Blas().one_thread


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, on several threads.

    `work` must not call Polars. The caller may be one of Polars' own threads, and all of those may be waiting here.
    """
    threads = min(pl.thread_pool_size(), MOST_THREADS, len(items))
    if threads < 2:
        return [work(item) for item in items]
    with one_blas_thread(), ThreadPoolExecutor(threads, "polars-calib") as pool:
        return list(pool.map(work, items))
