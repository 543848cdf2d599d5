"""Keeps arrays for later passes: in memory while they fit, then in a temporary file."""

import errno
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from polars_calib.arrays import Array

MEMORY_BYTES = 256 << 20


class _Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    original: np.dtype[Any]


class Spool:
    """A list of records of arrays. The file has no name, so it cannot outlive the process, however that ends."""

    def __init__(self, memory: float) -> None:
        self._records: list[list[Array | _Stored | None]] = []
        self._memory, self.limited = memory, memory < np.inf
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._records)

    def append(self, arrays: Sequence[Array | None]) -> int:
        with self._lock:
            self._memory -= sum(array.nbytes for array in arrays if array is not None)
            self._records.append(
                [a if a is None or not a.size or self._memory >= 0 else self._write(a) for a in arrays]
            )
            return len(self._records) - 1

    def __getitem__(self, index: int) -> list[Any]:
        return [self._read(item) if isinstance(item, _Stored) else item for item in self._records[index]]

    def close(self) -> None:
        self._records.clear()
        if self._file is not None:
            self._file.close()

    def _write(self, array: Array) -> _Stored:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="polars-calib-")  # noqa: SIM115
            narrow = _narrowed(array)
            stored = _Stored(self._file.seek(0, 2), array.shape, narrow.dtype, array.dtype)
            self._file.write(np.ascontiguousarray(narrow).data)
            self._file.flush()
        except OSError as error:
            advice = f"Cannot spool rows to {tempfile.gettempdir()} ({error.strerror}). Point TMPDIR at a larger disk"
            raise OSError(error.errno or errno.EIO, advice) from error
        return stored

    def _read(self, stored: _Stored) -> Array:
        assert self._file is not None
        with self._lock:  # mapping moves the file's position
            mapped = np.memmap(self._file, stored.dtype, "r", stored.offset, stored.shape)
        return np.asarray(mapped, stored.original)


def _narrowed(array: Array) -> Array:
    """Values that came as Float32 go to disk as Float32."""
    with np.errstate(over="ignore"):
        if array.dtype == np.float64 and all(np.float32(value) == value for value in array.flat[:4]):
            narrow = array.astype(np.float32)
            return narrow if np.array_equal(narrow, array) else array
    return array
