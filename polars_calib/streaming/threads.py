"""Threads for NumPy work."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from polars_calib.polars_threads import thread_count

MOST_THREADS = 8  # NumPy releases the interpreter lock inside each call, but not between calls
_limiting = threading.Lock()


@cache
def _libraries() -> Any:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """NumPy's own threads would fight with ours over the cores.

    The limit holds for the whole process, and threadpoolctl lets only the thread that set it undo it. So the first
    caller does both. Callers that overlap with it do neither, and may run slower once it has left.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _libraries().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()


def in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, on several threads.

    `work` must not call Polars. The caller may be one of Polars' own threads, and all of those may be waiting here.
    """
    threads = min(thread_count(), MOST_THREADS, len(items))
    if threads < 2:
        return [work(item) for item in items]
    with one_blas_thread(), ThreadPoolExecutor(threads, "polars-calib") as pool:
        return list(pool.map(work, items))
