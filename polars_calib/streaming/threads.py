"""Threads for NumPy work."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import polars as pl
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 8  # NumPy releases the interpreter lock inside each call, but not between calls


class SharedSetting:
    """A setting of the whole process, which holds from when the first thread asks for it until the last is done."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@cache
def _libraries() -> Any:
    return ThreadpoolController()


# NumPy's own threads would fight with ours over the cores.
one_blas_thread = SharedSetting(lambda: _libraries().limit(limits=1, user_api="blas")).held


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, on several threads.

    `work` must not call Polars. The caller may be one of Polars' own threads, and all of those may be waiting here.
    """
    threads = min(pl.thread_pool_size(), MOST_THREADS, len(items))
    if threads < 2:
        return [work(item) for item in items]
    with one_blas_thread(), ThreadPoolExecutor(threads, "polars-calib") as pool:
        return list(pool.map(work, items))
