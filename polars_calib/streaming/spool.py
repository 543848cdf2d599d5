"""Keeps arrays for later passes: in memory while they fit, then in a temporary file."""

import errno
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from polars_calib.arrays import Array

MEMORY_BYTES = 256 << 20
ALIGNMENT = 64  # bytes; NumPy copies an array that starts at an odd address before it computes with it


class _Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    original: np.dtype[Any]


class Spool:
    """A list of records of arrays. The file has no name, so it cannot outlive the process, however that ends."""

    def __init__(self, memory: float) -> None:
        self._records: list[list[Array | _Stored | None]] = []
        self._room = memory
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._records)

    def append(self, arrays: Sequence[Array | None]) -> int:
        """Keep a record, and give its place."""
        with self._lock:
            self._room -= sum(array.nbytes for array in arrays if array is not None)
            self._records.append([self._keep(array) for array in arrays])
            return len(self._records) - 1

    def __getitem__(self, place: int) -> list[Any]:
        return [self._fetch(kept) for kept in self._records[place]]

    def close(self) -> None:
        self._records.clear()
        if self._file is not None:
            self._file.close()

    def _keep(self, array: Array | None) -> Array | _Stored | None:
        if array is None or not array.size or self._room >= 0:
            return array
        try:
            return self._write(array)
        except OSError as error:
            advice = f"Cannot spool rows to {tempfile.gettempdir()} ({error.strerror}). Point TMPDIR at a larger disk"
            raise OSError(error.errno or errno.EIO, advice) from error

    def _write(self, array: Array) -> _Stored:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="polars-calib-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)  # a query that fails just drops its spool
        narrow = _narrowed(array)
        end = self._file.seek(0, os.SEEK_END)
        start = self._file.seek(-end % ALIGNMENT, os.SEEK_END)
        stored = _Stored(start, array.shape, narrow.dtype, array.dtype)
        self._file.write(np.ascontiguousarray(narrow).data)
        self._file.flush()
        return stored

    def _fetch(self, kept: Array | _Stored | None) -> Array | None:
        if not isinstance(kept, _Stored):
            return kept
        assert self._file is not None
        with self._lock:  # mapping moves the file's position
            mapped = np.memmap(self._file, kept.dtype, "r", kept.offset, kept.shape)
        return np.asarray(mapped, kept.original)


@np.errstate(over="ignore")
def _narrowed(array: Array) -> Array:
    """Values that came as Float32 go to disk as Float32."""
    if array.dtype != np.float64 or any(np.float32(value) != value for value in array.flat[:4]):
        return array
    narrow = array.astype(np.float32)
    if np.array_equal(narrow, array):
        return narrow
    return array
