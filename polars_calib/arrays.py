"""Array types, and the few array operations that NumPy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sums = dict[str, Array]


def divide(top: Array, bottom: Array, otherwise: float = np.nan) -> Array:
    """`top / bottom`, or `otherwise` where `bottom` is 0."""
    with np.errstate(all="ignore"):
        quotient = top / bottom
    return quotient if bottom.all() else np.where(bottom == 0, otherwise, quotient)


def times(values: Any, factor: Any | None) -> Any:
    """`values * factor`, where no factor means 1. They may be arrays or expressions."""
    return values if factor is None else values * factor


def run_starts(*columns: Array) -> Array:
    """The positions at which any of the columns takes a new value."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changed)


def sum_by(ids: Array, values: Array, size: int) -> Array:
    """Sum the last axis of `values` by id."""
    if size == 1:
        return values.sum(axis=-1, keepdims=True, dtype=float)
    if values.ndim == 1:
        return np.bincount(ids, values, size).astype(float, copy=False)
    return np.stack([sum_by(ids, row, size) for row in values])


def max_by(ids: Array, values: Array, size: int) -> Array:
    """The largest value of each id, and -inf for an id that has none."""
    largest = np.full(size, -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(largest, ids, values)
    return largest
