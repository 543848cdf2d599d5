"""The arithmetic on rows: shifted probabilities, and the sums that the solver needs from them.

`np.dot` stands where `@` might, because `@` holds the interpreter lock when its result is short.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, divide, times
from polars_calib.solver.blocks import Block
from polars_calib.streaming.running_sums import RunningSums

SAFE = 1e-100  # below this, a row's denominator is taken in logarithms


class Factors(NamedTuple):
    """Shifts of classes by cells, with the largest at 0, and their exponentials."""

    log: Array
    exp: Array

    @classmethod
    def of(cls, shifts: Array) -> Factors:
        log = minus_max(shifts)
        return cls(log, np.exp(log))


def minus_max(logs: Array) -> Array:
    """Each column less its largest value."""
    top = logs.max(axis=0)
    return logs - np.where(top == -np.inf, 0, top)


def unnormalised(block: Block, factors: Factors) -> tuple[Array, Array]:
    """Shifted probabilities and their row sums. A sum is 0 where the shifts rule out all of a row's classes."""
    if block.cells is None:
        q = block.values * factors.exp
    else:
        q = block.per_row(factors.exp)
        q *= block.values
    total = q.sum(axis=0)
    if total.min(initial=1) < SAFE:
        with np.errstate(divide="ignore"):
            np.exp(minus_max(np.log(block.values) + block.per_row(factors.log)), out=q)
        total = q.sum(axis=0)
    return q, total


def normalised(block: Block, factors: Factors) -> tuple[Array, Array]:
    """Shifted probabilities, and the row sums by which they were divided. The block's values may be overwritten."""
    if block.cells is None:
        total = np.dot(factors.exp[:, 0], block.values)
        if total.min(initial=1) >= SAFE:
            inverse = 1 / total
            for values, factor in zip(block.values, factors.exp[:, 0], strict=True):
                values *= factor * inverse
            return block.values, total
    q, total = unnormalised(block, factors)
    q /= total
    return q, total


def last_class(block: Block, factors: Factors) -> Array:
    """That class's shifted probability, or 0 where the shifts rule a row out."""
    if block.cells is None:
        total = np.dot(factors.exp[:, 0] / max(factors.exp[-1, 0], SAFE), block.values)
        if min(total.min(initial=1), factors.exp[-1, 0]) >= SAFE:
            return np.divide(block.values[-1], total, out=total)
    q, total = unnormalised(block, factors)
    return divide(q[-1], total, 0)


class _Shifted:
    """A block's probabilities as `by_class * matrix * by_row`. With one cell, the matrix is never multiplied out."""

    def __init__(self, block: Block, factors: Factors, running: RunningSums, n_cells: int) -> None:
        self._block = block
        self._running = running
        self._n_cells = n_cells
        self.matrix = block.values
        self.by_class = factors.exp
        total = None
        if block.cells is None:
            total = np.dot(factors.exp[:, 0], block.values)
        if total is None or total.min(initial=1) < SAFE:
            self.matrix, total = unnormalised(block, factors)
            self.by_class = np.ones((len(self.matrix), 1))
        if total.min(initial=1) == 0:
            block.add(running, "ruled_out", times((total == 0) * 1.0, block.weight), n_cells)
            total[total == 0] = np.inf
        self.by_row: Array | None = np.reciprocal(total, out=total)
        if block.cells is not None:
            self.matrix *= total
            self.by_row = None
        # What a sum of one probability, and of a product of two, must be multiplied by in each row.
        self.weight_for_sums = block.weight if self.by_row is None else times(self.by_row, block.weight)

    @cached_property
    def weight_for_products(self) -> Array | None:
        return self.weight_for_sums if self.by_row is None else times(self.by_row, self.weight_for_sums)

    def add(self, name: str, by_row: Array | None, classes: slice = slice(None), scale: Array | float = 1) -> None:
        """Add up `by_class * matrix * by_row` for these classes."""
        if self._block.cells is None and by_row is not None:
            self._running.merge(name, scale * self.by_class[classes] * np.dot(self.matrix[classes], by_row)[:, None])
        else:
            self._block.add(self._running, name, times(self.matrix[classes], by_row), self._n_cells)


def add_unshifted(block: Block, running: RunningSums, n_cells: int) -> None:
    if block.cells is None:
        weight = np.ones(block.height) if block.weight is None else block.weight
        running.merge("reached", np.dot(block.values, weight)[:, None])
    else:
        block.add(running, "reached", times(block.values, block.weight), n_cells)


def add_for_start(block: Block, running: RunningSums, n_cells: int) -> None:
    """The unshifted sums, and that of the rows' sharpness: the sum of a row's squares."""
    add_unshifted(block, running, n_cells)
    block.add(running, "sharpness", times(np.einsum("jn,jn->n", block.values, block.values), block.weight), n_cells)


def add_shifted(factors: Factors, curvature: str | None, block: Block, running: RunningSums, n_cells: int) -> None:
    """The sums of w q_j and, for `curvature`, of w q_j q_k over all "pairs" or of the "squares" alone."""
    q = _Shifted(block, factors, running, n_cells)
    q.add("reached", q.weight_for_sums)
    if curvature == "pairs":
        for j in range(len(q.matrix) - 1):
            q.add(f"pairs{j}", times(q.matrix[j], q.weight_for_products), slice(j + 1, None), q.by_class[j])
    elif curvature and block.cells is None and q.weight_for_products is not None:
        running.merge("squares", q.by_class**2 * np.dot(np.square(q.matrix), q.weight_for_products)[:, None])
    elif curvature:
        q.add("squares", times(q.matrix, q.weight_for_products))


def add_product(factors: Factors, direction: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    """The sums of w q_j (q . direction): the costly half of the Hessian's product with a direction."""
    q = _Shifted(block, factors, running, n_cells)
    if block.cells is None:
        mean = np.dot((q.by_class * direction)[:, 0], q.matrix)
    else:
        mean = np.einsum("jn,jn->n", q.matrix, block.per_row(direction))
    q.add("product", times(mean, q.weight_for_products))


def add_best(direction: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    """The sum of each row's weight times the largest direction among the classes that it allows."""
    best = np.where(block.values > 0, block.per_row(direction), -np.inf).max(axis=0)
    block.add(running, "best", times(np.where(best == -np.inf, 0, best), block.weight), n_cells)


def add_first_allowed(rank: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    """The weight of the rows by the best rank among the classes that they allow."""
    first = np.where(block.values > 0, block.per_row(rank), len(rank)).min(axis=0)
    block.add(running, "first", times((first == np.arange(len(rank))[:, None]) * 1.0, block.weight), n_cells)
