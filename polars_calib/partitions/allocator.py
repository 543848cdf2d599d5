"""Keeps a Dask worker's allocator from doubling the time of a pass.

Dask starts its workers with MALLOC_TRIM_THRESHOLD_ at 64 KB. Then glibc maps each of NumPy's temporary arrays afresh,
and the kernel clears its pages. While one of our tasks runs, we use the limits that glibc would reach by itself.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from polars_calib.streaming.threads import SharedSetting

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
FIRST_MMAP_BYTES = 128 << 10
MOST_MMAP_BYTES = 32 << 20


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
