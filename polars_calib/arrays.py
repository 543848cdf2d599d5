"""Array types, and the few array operations that NumPy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Sums = dict[str, Array]

# Until it has freed one large array, glibc gives each batch's temporary arrays back to the system, which must clear
# them again for the next batch. This one is never touched, so it takes no memory.
np.empty(30 << 20, np.uint8)


def divide(top: Array, bottom: Array, otherwise: float = np.nan) -> Array:
    """`top / bottom`, or `otherwise` where `bottom` is 0."""
    with np.errstate(all="ignore"):
        quotient = top / bottom
    return quotient if bottom.all() else np.where(bottom == 0, otherwise, quotient)


def times(values: Any, factor: Any | None) -> Any:
    """`values * factor`, where no factor means 1. They may be arrays or expressions."""
    return values if factor is None else values * factor


def every_pair(first: int, second: int) -> tuple[Array, Array]:
    """Each number below `first` with each below `second`, in order."""
    return np.divmod(np.arange(first * second), second)


def run_starts(*columns: Array) -> Array:
    """The positions at which any of the columns takes a new value."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changed)


def stable_order(ids: Array) -> Array:
    """`argsort` for whole numbers from 0, in which equal ones keep their order."""
    largest = int(ids.max(initial=0))
    place_bits = len(ids).bit_length()
    if largest < 1 << 16 or largest.bit_length() + place_bits > 63:
        return np.argsort(ids.astype(np.min_scalar_type(largest)), kind="stable")  # linear time up to 16 bits
    # Sorting each id with its place in the low bits is much faster than sorting places by ids.
    packed = np.left_shift(ids, place_bits, dtype=np.int64)
    packed |= np.arange(len(ids))
    packed.sort()
    packed &= (1 << place_bits) - 1
    return packed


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


def compacted(ids: Array) -> Array:
    """The ids renumbered 0, 1, 2... in their order."""
    if ids.max(initial=0) > 8 * len(ids) + 1000:
        return np.unique(ids, return_inverse=True)[1]
    return (np.cumsum(np.bincount(ids) > 0) - 1)[ids]


def linked(size: int, first: Array, second: Array) -> Array:
    """For each of `size` items, the lowest one that these pairs link it to. SciPy is slow to start for a few."""
    lowest = np.arange(size)
    while len(first):
        some = slice(None, None, max(len(first) // (4 * size + 1000), 1))  # a few pairs usually link all that can be
        np.minimum.at(lowest, np.maximum(first[some], second[some]), np.minimum(first[some], second[some]))
        while not np.array_equal(lowest, further := lowest[lowest]):
            lowest = further
        first, second = lowest[first], lowest[second]
        apart = first != second
        first, second = first[apart], second[apart]
    return lowest
