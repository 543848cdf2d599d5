"""Temperature scaling: one power for all classes."""

from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.recalibration.likelihoods import CLOSE, NO_RANGE, STEEP, Likelihood, unit_for
from polars_calib.solver import newton
from polars_calib.solver.blocks import Block, Kernel
from polars_calib.solver.rows import SAMPLE_PASSES, SAMPLE_TOLERANCE, Rows
from polars_calib.streaming.running_sums import RunningSums


class Temperature(Likelihood):
    """One power for all classes: the inverse of the temperature."""

    slopes = slice(None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        varied = self.sums["max_range"] > NO_RANGE
        self.unit = unit_for(self.sums["max_range"])  # the unknown is the power times this
        self.start = self.unit[None]
        self.free = varied[None].copy()
        self.smoothed = varied & (self.sums["surprises"] == 0)

    @staticmethod
    def outcomes(block: Block) -> Array:
        """The last variable repeats that of the class that happened. Classes that tie with it share the row."""
        same = block.values[:-1] == block.values[-1]
        return same / same.sum(axis=0)

    @staticmethod
    def add_first_sums(block: Block, running: RunningSums, n_cells: int) -> None:
        lowest = block.values.min(axis=0, where=block.values > -np.inf, initial=0)
        running.add_extreme("max_range", block.cells, -lowest, n_cells)
        block.add(running, "surprises", (block.values[-1] < 0) * 1.0, n_cells)  # another class was more likely

    def _first_guess(self) -> Array:
        """A sample's answer saves half of the passes over many rows."""
        sample = self.rows.sample(self.add_first_sums)
        if sample is None:
            return super()._first_guess()
        rough = Temperature(sample.with_sums({"trials": sample.sums["rows"]}))
        solution = newton.solve(rough, rough.start.copy(), SAMPLE_TOLERANCE, SAMPLE_PASSES)
        is_useful = (solution.gap <= SAMPLE_TOLERANCE) & (solution.x > 0) & rough.free & ~rough.smoothed
        return np.where(is_useful, solution.x / rough.unit * self.unit, self.start)

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        return partial(_temperature_sums, x / self.unit, self.smoothing)

    def is_steep(self, x: Array) -> Array:
        width, power = self.sums["max_range"], x[0] / self.unit
        return np.asarray((width < CLOSE) & (power > STEEP) & self.is_unsure(power * width, self.sums["weight"]))

    def plain_quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        error, variance = sums["error"] / self.unit, sums["variance"] / self.unit**2
        return newton.Quadratic(error[None], self.sums["weight"][None], variance[None, None])

    def parameters(self, x: Array) -> Array:
        return divide(self.unit[None], x, np.inf)

    def step_length(self, step: Array) -> Array:
        return np.abs(step[0]) * self.sums["max_range"].clip(0) / self.unit


def _softmax(power: Array, logs: Array) -> Array:
    """Probabilities raised to a power and rescaled. A 0 stays 0, whatever the power."""
    with np.errstate(invalid="ignore"):
        q = power * logs
    if (power <= 0).any():
        q[logs == -np.inf] = -np.inf
        q -= q.max(axis=0)
    np.exp(q, out=q)
    return np.divide(q, q.sum(axis=0), out=q)


def _temperature_sums(x: Array, smoothing: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    logs, occurred = block.values[:-1], block.values[-1]
    weighted = _softmax(block.per_row(x), logs)
    possible = logs > -np.inf
    if not possible.all():
        logs = np.where(possible, logs, 0)
    if smoothing.any():
        occurred = occurred + block.per_row(smoothing) * (logs.sum(axis=0) / possible.sum(axis=0) - occurred)
    weighted *= logs
    expected = weighted.sum(axis=0)
    block.add(running, "error", times(occurred - expected, block.weight), n_cells)
    block.add(running, "variance", times(np.einsum("jn,jn->n", weighted, logs) - expected**2, block.weight), n_cells)
