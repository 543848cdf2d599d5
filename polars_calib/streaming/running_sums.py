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


def _summed(cells: Array, values: Array, n_cells: int) -> Array:
    if values.flags.writeable:
        return np.bincount(cells, values, n_cells)
    sums = np.zeros(n_cells)
    _add_at(sums, cells, values)  # `bincount` would first copy values that it may not write to, as Polars' are
    return sums


def extreme_for(name: str) -> np.ufunc | None:
    """A name that starts with `min_` or `max_` stands for that extreme instead of a sum."""
    return {"min_": np.minimum, "max_": np.maximum}.get(name[:4])


def _empty_value(name: str) -> float:
    return {"min_": np.inf, "max_": -np.inf}.get(name[:4], 0.0)


def _empty(name: str, shape: tuple[int, ...]) -> Array:
    value = _empty_value(name)
    return np.full(shape, value) if value else np.zeros(shape)  # zeros take no memory until they are used


class RunningSums:
    """Named arrays of sums whose last axis is the cell. They grow as new cells appear."""

    def __init__(self) -> None:
        self._sums: Sums = {}
        self._locks: dict[str, threading.Lock] = {}

    def add(self, name: str, cells: Array | None, values: Array | None, n_cells: int) -> None:
        """Add `values`, or count rows without them. `cells` is None if there is only one; `n_cells` bounds it."""
        if cells is None:
            assert values is not None
            self.merge(name, values.sum(axis=-1, keepdims=True))
            return
        if n_cells > CELLS_PER_ROW * len(cells):
            values = np.ones(len(cells)) if values is None else values
            with self._lock(name):
                _add_at(self._room(name, (*values.shape[:-1], n_cells)), cells, values)
            return
        if values is None:
            self.merge(name, np.bincount(cells, minlength=n_cells))
            return
        for row in np.ndindex(values.shape[:-1]):
            sums = _summed(cells, values[row], n_cells)  # this lets other threads run, and loses fewer digits
            with self._lock(name):
                self._room(name, (*values.shape[:-1], n_cells))[row][:n_cells] += sums

    def merge(self, name: str, sums: Array) -> None:
        with self._lock(name):
            self._room(name, sums.shape)[..., : sums.shape[-1]] += sums

    def add_extreme(self, name: str, cells: Array | None, values: Array, n_cells: int) -> None:
        """Keep each cell's least or largest value, as the name says."""
        pick = extreme_for(name)
        assert pick is not None
        with self._lock(name):
            extremes = self._room(name, (*values.shape[:-1], n_cells))
            if cells is None:
                pick(extremes, pick.reduce(values, axis=-1, keepdims=True, initial=_empty_value(name)), out=extremes)
                return
            for row in np.ndindex(extremes.shape[:-1]):
                pick.at(extremes[row], cells, _as_floats(values[row]))

    def merge_all(self, sums: Sums) -> None:
        for name, values in sums.items():
            self.merge(name, values)

    def result(self, n_cells: int) -> Sums:
        """The sums of the first `n_cells` cells."""
        return {name: self._room(name, (*sums.shape[:-1], n_cells))[..., :n_cells] for name, sums in self._sums.items()}

    def _lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    def _room(self, name: str, shape: tuple[int, ...]) -> Array:
        old = self._sums.get(name)
        if old is None:
            self._sums[name] = _empty(name, shape)
        elif old.shape[-1] < shape[-1]:
            self._sums[name] = _empty(name, (*shape[:-1], max(shape[-1], 2 * old.shape[-1])))
            self._sums[name][..., : old.shape[-1]] = old
        return self._sums[name]
