"""Vector scaling: a power and a bias for each class.

A level of the solver is one class in one group, with those two unknowns. The Hessian that couples the classes would
grow with the square of their number, so only its products are worked out.
"""

from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, times
from polars_calib.recalibration.likelihoods import NO_RANGE, TOL, Likelihood
from polars_calib.solver import newton
from polars_calib.solver.rows import Block, Kernel, Rows
from polars_calib.streaming.totals import Totals

ROUGH_TOL = 1e-5
LARGEST_REACH = 30  # a logarithm further below the top matters to no sum


class VectorScaling(Likelihood):
    """The variables are each class's log probability, and then the place of the class that occurred."""

    slopes = slice(1, None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self._classes = len(self.sums["events"])
        self.owner = np.tile(np.arange(self.size), self._classes)
        self.start = np.stack([np.zeros(len(self.owner)), np.ones(len(self.owner))])
        possible = self.sums["possible"].ravel() > 0
        self.free = np.stack([possible, possible & (self.sums["max_range"].ravel() > NO_RANGE)])
        self.smoothed = ((self.sums["events"] == 0) & (self.sums["possible"] > 0)).any(axis=0)

    @staticmethod
    def survey(block: Block, totals: Totals, size: int) -> None:
        logs, happened, possible = _parts_of(block)
        totals.add("events", block.cells, times(happened, block.weight), size)
        totals.add("possible", block.cells, possible * 1.0, size)
        totals.raise_to("max_range", block.cells, -logs, size)

    def _first_guess(self) -> Array:
        """At a maximum, more precision changes little. Where the classes are separable, it carries the curve on."""
        rough = newton.solve(self, self.start.copy(), ROUGH_TOL)
        fine = newton.solve(self, rough.x, TOL, most_passes=30)
        running_off = self.reach(fine.x - rough.x) > 1
        self.smoothed = self.smoothed | running_off
        return np.where(running_off[self.owner], self.start, fine.x)

    def _by_class(self, x: Array) -> Array:
        return x.reshape(2, self._classes, self.size)

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        return partial(_add_sums, self._by_class(x), self.smoothed / (self.sums["weight"] * self.as_counts + 2))

    def plain_model(self, x: Array, sums: Sums) -> newton.Model:
        def product(direction: Array, active: Array) -> Array:
            kernel = partial(_add_product, self._by_class(x), self._by_class(direction))
            return self.rows.sum(kernel, active)["product"].reshape(2, -1)

        level, cross, slope = sums["curvature"].reshape(3, -1)
        events = (self.sums["events"] + 1e-4 * self.sums["weight"] / self._classes).ravel()
        scale = np.stack([events, events * np.minimum(self.sums["max_range"].ravel(), LARGEST_REACH)])
        return newton.Model(sums["error"].reshape(2, -1), scale, np.array([[level, cross], [cross, slope]]), product)

    def reach(self, step: Array) -> Array:
        bias, power = self._by_class(step)
        far = bias - power * np.minimum(self.sums["max_range"], LARGEST_REACH)
        return np.asarray(np.ptp(np.concatenate([bias, far]), axis=0))

    def parameters(self, x: Array) -> Array:
        """The temperatures, and then the biases, which average 0."""
        bias, power = x.reshape(2, self._classes, -1)
        with np.errstate(divide="ignore"):
            return np.concatenate([1 / power, bias - bias.mean(axis=0)])


def _parts_of(block: Block) -> tuple[Array, Array, Array]:
    """The logarithms with 0 for minus infinity, 1 for the class that occurred, and where the probability is above 0."""
    logs, occurred = block.values[:-1], block.values[-1]
    possible = logs > -np.inf
    happened = (occurred == np.arange(len(logs))[:, None]) * 1.0
    return np.where(possible, logs, 0), happened, possible


def _scaled(x: Array, block: Block, logs: Array, possible: Array) -> Array:
    bias, power = block.per_row(x)
    q = np.where(possible, bias + power * logs, -np.inf)
    q -= q.max(axis=0)
    np.exp(q, out=q)
    return np.divide(q, q.sum(axis=0), out=q)


def _add_sums(x: Array, smoothing: Array, block: Block, totals: Totals, size: int) -> None:
    logs, happened, possible = _parts_of(block)
    q = _scaled(x, block, logs, possible)
    if smoothing.any():
        happened += block.per_row(smoothing) * (possible / possible.sum(axis=0) - happened)
    error, variance = times(happened - q, block.weight), times(q * (1 - q), block.weight)
    totals.add("error", block.cells, np.concatenate([error, error * logs]), size)
    totals.add("curvature", block.cells, np.concatenate([variance, variance * logs, variance * logs * logs]), size)


def _add_product(x: Array, direction: Array, block: Block, totals: Totals, size: int) -> None:
    logs = block.values[:-1]
    possible = logs > -np.inf
    logs = np.where(possible, logs, 0)
    q = _scaled(x, block, logs, possible)
    bias, power = block.per_row(direction)
    change = bias + power * logs
    change -= np.einsum("jn,jn->n", q, change)
    change *= times(q, block.weight)
    totals.add("product", block.cells, np.concatenate([change, change * logs]), size)
