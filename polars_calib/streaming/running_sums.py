"""Running sums of arrays by cell, shared by the threads of one pass."""

import threading

import numpy as np

from polars_calib.arrays import Array, Sums

CELLS_PER_ROW = 4  # with more, a batch is too short for an array of sums of its own


def _as_floats(values: Array) -> Array:
    """`ufunc.at` is 40 times as slow for any other type, and even for the copy of this type that a pickle brings."""
    return values.astype(float, copy=False).view(np.float64)


def _add_at(sums: Array, cells: Array, values: Array) -> None:
    values = _as_floats(values)
    for row in np.ndindex(sums.shape[:-1]):
        np.add.at(sums[row], cells, values[row])


class RunningSums:
    """Named arrays of sums whose last axis is the cell. They grow as new cells appear."""

    def __init__(self) -> None:
        self._sums: Sums = {}
        self._locks: dict[str, threading.Lock] = {}

    def add(self, name: str, cells: Array | None, values: Array | None, size: int) -> None:
        """Add `values`, or count rows without them. `cells` is None if there is only one; `size` bounds it."""
        if cells is None:
            assert values is not None
            self.merge(name, values.sum(axis=-1, keepdims=True))
            return
        if values is None:
            values = np.ones(len(cells))
        if size > CELLS_PER_ROW * len(cells):
            with self._lock(name):
                _add_at(self._room(name, (*values.shape[:-1], size)), cells, values)
            return
        for row in np.ndindex(values.shape[:-1]):
            sums = np.bincount(cells, values[row], size)  # this lets other threads run, and loses fewer digits
            with self._lock(name):
                self._room(name, (*values.shape[:-1], size))[row][:size] += sums

    def merge(self, name: str, sums: Array) -> None:
        with self._lock(name):
            self._room(name, sums.shape)[..., : sums.shape[-1]] += sums

    def raise_to(self, name: str, cells: Array | None, values: Array, size: int) -> None:
        """Keep each cell's largest value instead of a sum. The values must be 0 or more."""
        with self._lock(name):
            largest = self._room(name, (*values.shape[:-1], size))
            if cells is None:
                np.maximum(largest, values.max(axis=-1, keepdims=True, initial=0), out=largest)
                return
            for row in np.ndindex(largest.shape[:-1]):
                np.maximum.at(largest[row], cells, _as_floats(values[row]))

    def widen(self, name: str, cells: Array | None, values: Array, size: int) -> None:
        """Keep each cell's least and largest value, for `ends`. The values must be from 0 to 1."""
        if cells is None:
            values = np.stack([values.min(axis=-1, initial=1), values.max(axis=-1, initial=0)], axis=-1)
        self.raise_to(f"max_{name}", cells, values, size)
        self.raise_to(f"max_complement_of_{name}", cells, 1 - values, size)

    @staticmethod
    def ends(sums: Sums, name: str) -> tuple[Array, Array]:
        return 1 - sums[f"max_complement_of_{name}"], sums[f"max_{name}"]

    def merge_all(self, sums: Sums) -> None:
        for name, values in sums.items():
            self.merge(name, values)

    def result(self, size: int) -> Sums:
        """The sums of the first `size` cells."""
        return {name: self._room(name, (*sums.shape[:-1], size))[..., :size] for name, sums in self._sums.items()}

    def _lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    def _room(self, name: str, shape: tuple[int, ...]) -> Array:
        old = self._sums.get(name)
        if old is None:
            self._sums[name] = np.zeros(shape)
        elif old.shape[-1] < shape[-1]:
            self._sums[name] = np.zeros((*shape[:-1], max(shape[-1], 2 * old.shape[-1])))
            self._sums[name][..., : old.shape[-1]] = old
        return self._sums[name]
