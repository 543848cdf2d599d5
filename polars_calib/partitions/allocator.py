"""Keeps a Dask worker's allocator from doubling the time of a pass.

Dask starts its workers with MALLOC_TRIM_THRESHOLD_ at 64 KB. Then glibc maps each of NumPy's temporary arrays afresh,
and the kernel clears its pages. While one of our tasks runs, we use the limits that glibc would reach by itself.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
FIRST_MMAP_BYTES = 128 << 10
MOST_MMAP_BYTES = 32 << 20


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


@contextmanager
def _reusing_memory() -> Iterator[None]:
    trim_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim_bytes.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, MOST_MMAP_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * MOST_MMAP_BYTES)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", FIRST_MMAP_BYTES)))
        libc.mallopt(M_TRIM_THRESHOLD, int(trim_bytes))


reusing_memory = SharedSetting(_reusing_memory).held
