"""The arithmetic on rows: shifted probabilities, and the sums that the solver needs from them.

`np.dot` stands where `@` might, because `@` holds the interpreter lock when its result is short.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, times
from polars_calib.execution.rows import Block
from polars_calib.execution.totals import Totals

SAFE = 1e-100  # below this, a row's denominator is taken in logarithms


class Factors(NamedTuple):
    """Shifts of classes by cells, with the largest at 0, and their exponentials."""

    log: Array
    linear: Array

    @classmethod
    def of(cls, shifts: Array) -> "Factors":
        log = _below_zero(shifts)
        return cls(log, np.exp(log))


def _below_zero(logs: Array) -> Array:
    top = logs.max(axis=0)
    return logs - np.where(top == -np.inf, 0, top)


def unnormalised(block: Block, factors: Factors, out: Array | None = None) -> tuple[Array, Array]:
    """Shifted probabilities and their row sums. A sum is 0 where the shifts rule out all of a row's classes."""
    if out is None and block.cells is not None:
        q = block.per_row(factors.linear)
        q *= block.values
    else:
        q = np.multiply(block.values, block.per_row(factors.linear), out=out)
    total = q.sum(axis=0)
    if total.min(initial=1) < SAFE:
        with np.errstate(divide="ignore"):
            np.exp(_below_zero(np.log(block.values) + block.per_row(factors.log)), out=q)
        total = q.sum(axis=0)
    return q, total


def shift_odds(p: Array, shift: Array, out: Array) -> None:
    """The binary shift, or NaN where it rules the row out. Each step is monotonic, so rounding flips no ranks."""
    with np.errstate(all="ignore"):
        np.subtract(1, p, out=out)
        if np.abs(shift).max(initial=0) < 200:
            out /= p
            out *= np.exp(-shift)
        else:
            np.exp(np.log(out) - np.log(p) - shift, out=out)
        out += 1
        np.reciprocal(out, out=out)


class _Shifted:
    """A block's probabilities as `by_class * matrix * by_row`. With one cell, the matrix is never multiplied out."""

    def __init__(self, block: Block, factors: Factors, totals: Totals, size: int) -> None:
        self._cells, self._totals, self._size = block.cells, totals, size
        self.matrix, self.by_class = block.values, factors.linear
        total = None if block.cells is not None else np.dot(factors.linear[:, 0], block.values)
        if total is None or total.min(initial=1) < SAFE:
            self.matrix, total = unnormalised(block, factors)
            self.by_class = np.ones((len(self.matrix), 1))
        if total.min(initial=1) == 0:
            totals.add("stranded", block.cells, times((total == 0) * 1.0, block.weight), size)
            total[total == 0] = np.inf
        self.by_row: Array | None = np.reciprocal(total, out=total)
        if block.cells is not None:
            self.matrix *= total
            self.by_row = None
        # What a sum of one probability, and of a product of two, must be multiplied by in each row.
        self.once = block.weight if self.by_row is None else times(self.by_row, block.weight)

    @cached_property
    def twice(self) -> Array | None:
        return self.once if self.by_row is None else times(self.by_row, self.once)

    def add(self, name: str, by_row: Array | None, classes: slice = slice(None), scale: Array | float = 1) -> None:
        """Add up `by_class * matrix * by_row` for these classes."""
        if self._cells is None and by_row is not None:
            self._totals.merge(name, scale * self.by_class[classes] * np.dot(self.matrix[classes], by_row)[:, None])
        else:
            self._totals.add(name, self._cells, times(self.matrix[classes], by_row), self._size)


def add_columns(block: Block, totals: Totals, size: int) -> None:
    if block.cells is None:
        weight = np.ones(block.values.shape[1]) if block.weight is None else block.weight
        totals.merge("sums", np.dot(block.values, weight)[:, None])
    else:
        totals.add("sums", block.cells, times(block.values, block.weight), size)


def add_shifted(factors: Factors, curvature: str | None, block: Block, totals: Totals, size: int) -> None:
    """The sums of w q_j and, for `curvature`, of w q_j q_k over all "pairs" or of the "squares" alone."""
    q = _Shifted(block, factors, totals, size)
    q.add("sums", q.once)
    if curvature == "pairs":
        for j in range(len(q.matrix) - 1):
            q.add(f"pairs{j}", times(q.matrix[j], q.twice), slice(j + 1, None), q.by_class[j])
    elif curvature and block.cells is None and q.twice is not None:
        totals.merge("squares", q.by_class**2 * np.einsum("jn,jn,n->j", q.matrix, q.matrix, q.twice)[:, None])
    elif curvature:
        q.add("squares", times(q.matrix, q.twice))


def add_product(factors: Factors, direction: Array, block: Block, totals: Totals, size: int) -> None:
    """The sums of w q_j (q . direction): the costly half of the Hessian's product with a direction."""
    q = _Shifted(block, factors, totals, size)
    if block.cells is None:
        mean = np.dot((q.by_class * direction)[:, 0], q.matrix)
    else:
        mean = np.einsum("jn,jn->n", q.matrix, block.per_row(direction))
    q.add("product", times(mean, q.twice))


def add_best(direction: Array, block: Block, totals: Totals, size: int) -> None:
    """The sum of each row's weight times the largest direction among the classes that it allows."""
    best = np.where(block.values > 0, block.per_row(direction), -np.inf).max(axis=0)
    totals.add("best", block.cells, times(np.where(best == -np.inf, 0, best), block.weight), size)


def add_first_allowed(rank: Array, block: Block, totals: Totals, size: int) -> None:
    """The weight of the rows by the best rank among the classes that they allow."""
    first = np.where(block.values > 0, block.per_row(rank), len(rank)).min(axis=0)
    totals.add("first", block.cells, times((first == np.arange(len(rank))[:, None]) * 1.0, block.weight), size)
