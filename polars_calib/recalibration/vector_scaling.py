"""Vector scaling: a power and a bias for each class.

A level of the solver is one class in one group, with those two unknowns. The Hessian that couples the classes would
grow with the square of their number, so only its products are worked out.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np

from polars_calib.arrays import Array, Sums, times
from polars_calib.recalibration.likelihoods import NO_RANGE, TOL, Likelihood, Prior
from polars_calib.recalibration.temperature import Temperature
from polars_calib.solver import newton
from polars_calib.solver.blocks import Block, Kernel
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums

ROUGH_TOL = 1e-5
SMOOTHED_SPREAD = 0.2  # of a bias, and of a power relative to the shared one
LARGEST_REACH = 30  # a logarithm further below the top matters to no sum
_FOR_SMOOTHING = ["trials", "min_weight", "fractional_weights"]


class VectorScaling(Likelihood):
    """The variables are each class's log probability, and then the place of the class that occurred.

    Powers are multiples of the one that temperature scaling finds, so the size of the logits does not matter.
    """

    slopes = slice(1, None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self._classes = len(self.sums["events"])
        self.problem_of_level = np.tile(np.arange(self.n_problems), self._classes)
        self.start = np.stack([np.zeros(len(self.problem_of_level)), np.ones(len(self.problem_of_level))])
        possible = self.sums["possible"].ravel() > 0
        self.free = np.stack([possible, possible & (self.sums["max_range"].ravel() > NO_RANGE)])
        self.smoothed = ((self.sums["events"] == 0) & (self.sums["possible"] > 0)).any(axis=0)

    @cached_property
    def _shared_power(self) -> tuple[Array, Array]:
        """By group, the power that temperature scaling finds, and whether it is steep."""
        rows = self.rows.view(_for_temperature, Temperature.add_first_sums)
        counts = {name: sums for name, sums in self.sums.items() if name in _FOR_SMOOTHING}
        temperature = Temperature(rows.with_sums(counts))
        x = temperature.solve()
        power = 1 / temperature.parameters(x)[0]
        if_flat = 1 / np.maximum(self.sums["max_range"].max(axis=0), 1)
        return np.where(power > 0, power, if_flat), temperature.is_steep(x)

    @property
    def _unit(self) -> Array:
        return self._shared_power[0]

    @property
    def _range(self) -> Array:
        return np.minimum(self.sums["max_range"] * self._unit, LARGEST_REACH)

    def for_groups(self, rows: Rows) -> Likelihood:
        groups: Any = super().for_groups(rows)
        groups._shared_power = tuple(np.repeat(values, groups.n_problems) for values in self._shared_power)
        return groups

    @staticmethod
    def add_first_sums(block: Block, running: RunningSums, n_cells: int) -> None:
        logs, happened, possible = _parts_of(block)
        block.add(running, "events", times(happened, block.weight), n_cells)
        block.add(running, "possible", possible * 1.0, n_cells)
        running.add_extreme("max_range", block.cells, -logs, n_cells)

    @staticmethod
    def outcomes(block: Block) -> Array:
        return _parts_of(block)[1]

    def _first_guess(self) -> Array:
        """At a maximum, more precision changes little. Where the classes are separable, it carries the curve on."""
        rough = newton.solve(self, self.start.copy(), ROUGH_TOL)
        fine = newton.solve(self, rough.x, TOL, most_passes=30)
        running_off = self.step_length(fine.x - rough.x) > 1
        self.smoothed = self.smoothed | running_off
        if self.smoothed.any():  # too few rows for so many unknowns, so they stay near one shared temperature
            strength = self.smoothed[self.problem_of_level] / self.evidence / SMOOTHED_SPREAD**2
            self.prior = Prior(self.start, np.eye(2)[:, :, None] * strength)
        return np.where(self.smoothed[self.problem_of_level], self.start, fine.x)

    def _by_class(self, x: Array) -> Array:
        return x.reshape(2, self._classes, self.n_problems)

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        return partial(_add_sums, self._by_class(x), self._unit, self.smoothing)

    def is_steep(self, x: Array) -> Array:
        return self._shared_power[1]

    def plain_quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        def product(direction: Array, active: Array) -> Array:
            kernel = partial(_add_product, self._by_class(x), self._unit, self._by_class(direction))
            return self.rows.sum(kernel, active)["product"].reshape(2, -1)

        level, cross, slope = sums["curvature"].reshape(3, -1)
        events = (self.sums["events"] + 1e-4 * self.sums["weight"] / self._classes).ravel()
        scale = np.stack([events, events * self._range.ravel()])
        return newton.Quadratic(
            sums["error"].reshape(2, -1), scale, np.array([[level, cross], [cross, slope]]), product
        )

    def step_length(self, step: Array) -> Array:
        bias, power = self._by_class(step)
        far = bias - power * self._range
        return np.asarray(np.ptp(np.concatenate([bias, far]), axis=0))

    def parameters(self, x: Array) -> Array:
        """The temperatures, and then the biases, which average 0."""
        bias, power = x.reshape(2, self._classes, -1)
        with np.errstate(divide="ignore"):
            return np.concatenate([1 / (power * self._unit), bias - bias.mean(axis=0)])


def _for_temperature(block: Block) -> Block:
    logs, occurred = block.values[:-1], block.values[-1].astype(np.intp)
    values = np.vstack([logs, logs[occurred, np.arange(block.height)]])
    return block._replace(values=values - logs.max(axis=0))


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


def _add_sums(x: Array, unit: Array, smoothing: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    logs, happened, possible = _parts_of(block)
    logs *= block.per_row(unit)
    q = _scaled(x, block, logs, possible)
    if smoothing.any():
        happened += block.per_row(smoothing) * (possible / possible.sum(axis=0) - happened)
    error, variance = times(happened - q, block.weight), times(q * (1 - q), block.weight)
    block.add(running, "error", np.concatenate([error, error * logs]), n_cells)
    block.add(running, "curvature", np.concatenate([variance, variance * logs, variance * logs * logs]), n_cells)


def _add_product(x: Array, unit: Array, direction: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    logs = block.values[:-1]
    possible = logs > -np.inf
    logs = np.where(possible, logs, 0) * block.per_row(unit)
    q = _scaled(x, block, logs, possible)
    bias, power = block.per_row(direction)
    change = bias + power * logs
    change -= np.einsum("jn,jn->n", q, change)
    change *= times(q, block.weight)
    block.add(running, "product", np.concatenate([change, change * logs]), n_cells)
