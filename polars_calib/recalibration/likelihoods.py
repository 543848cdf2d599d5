"""The likelihoods of the parametric curves, as problems for the solver."""

from abc import abstractmethod
from functools import partial

import numpy as np

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.errors import ConvergenceError
from polars_calib.keys import describe
from polars_calib.solver import newton
from polars_calib.solver.rows import Block, Kernel, Rows
from polars_calib.streaming.totals import Totals

TOL = 1e-9
OFFSET = 1000  # makes any feature positive, for running maxima that start at 0


class Likelihood(newton.Problem):
    """The log loss of a curve in each group. Groups where it has no minimum get smoothed outcomes."""

    slopes: slice  # the unknowns that may not be negative
    start: Array

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.sums = rows.sums
        self.size = rows.keys.height
        self.owner = self.cell_owner = np.arange(self.size)
        self.smoothed = np.zeros(self.size, bool)

    @abstractmethod
    def kernel(self, x: Array, curvature: bool) -> Kernel: ...

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        return self.rows.sum(self.kernel(x, curvature), active)

    @property
    def as_counts(self) -> Array:
        """Smoothing reads weights as counts. This lifts those that average under 1, which would smooth too much."""
        return np.maximum(divide(self.sums["rows"], self.sums["weight"], 1), 1)

    def fit(self) -> tuple[Array, Array]:
        allowed = self.free.copy()
        solution = self._constrained(self.start.copy(), most_passes=60)
        # Where the outcomes can be separated, the curve grows ever steeper and the steps never get shorter.
        unsettled = ~(solution.gap <= TOL) | (solution.last_reach > 0.1)
        endless = ~self.smoothed & unsettled & (self.reach(solution.x) > 12)
        if endless.any() or (solution.gap > TOL).any():
            self.smoothed |= endless
            self.free = np.where(endless, allowed, self.free)
            solution = self._constrained(np.where(endless, self.start, solution.x), newton.MOST_PASSES)
        failed = np.flatnonzero(~(solution.gap <= TOL))
        if len(failed):
            where = describe(self.rows.keys, failed)
            raise ConvergenceError(f'The recalibration of {where} did not converge. Try method="isotonic".')
        return solution.x, self.smoothed

    def _constrained(self, x: Array, most_passes: int) -> newton.Solution:
        """Solve, then fix each group's most negative slope at 0 and solve it again, until none is negative."""
        solution = newton.solve(self, x, TOL, most_passes)
        while (solution.x[self.slopes] < 0).any():
            slopes = solution.x[self.slopes]
            again = (slopes < 0).any(axis=0)
            x = np.where(again, self.start, solution.x)
            self.free[self.slopes] &= ~(again & (slopes == slopes.min(axis=0)))
            x[self.slopes] *= self.free[self.slopes] | ~again
            kept = solution.last_reach
            solution = newton.solve(self, x, TOL, most_passes)
            solution = solution._replace(last_reach=np.where(again, solution.last_reach, kept))
        return solution


class Logistic(Likelihood):
    """Logistic regression on one feature (logistic) or two (beta)."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        count = len(self.sums["max_high"])
        self.ends = np.stack([OFFSET - self.sums["max_low"], self.sums["max_high"] - OFFSET])
        self.start = np.concatenate([np.zeros((1, self.size)), np.ones((count, self.size))])
        self.slopes = slice(1, None) if count == 2 else slice(0)
        # One distinct forecast says nothing about the slope.
        varied = (self.ends[1] - self.ends[0]).sum(axis=0) > 1e-9
        self.free = np.stack([self.sums["rows"] > 0, *[varied] * count])
        self.smoothed = (self.sums["events"] == 0) | (self.sums["others"] == 0)

    @staticmethod
    def survey(block: Block, totals: Totals, size: int) -> None:
        x, y = block.values[:-1], block.values[-1]
        totals.add("events", block.cells, times(y, block.weight), size)
        totals.add("others", block.cells, times(1 - y, block.weight), size)
        totals.raise_to("max_high", block.cells, OFFSET + x, size)
        totals.raise_to("max_low", block.cells, OFFSET - x, size)

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        others, events = (self.sums[name] * self.as_counts for name in ("others", "events"))
        low, high = 1 / (others + 2), 1 - 1 / (events + 2)  # Platt's targets
        targets = np.where(self.smoothed, np.stack([low, high - low]), [[0], [1]]) if self.smoothed.any() else None
        return partial(_logistic_sums, x, targets, curvature)

    def model(self, x: Array, sums: Sums) -> newton.Model:
        count = len(x)
        curvature = np.array([[sums[f"{min(i, j)},{max(i, j)}"] for j in range(count)] for i in range(count)])
        rarer = np.minimum(self.sums["events"], self.sums["others"]) + 1e-4 * self.sums["weight"]
        scale = rarer * np.concatenate([np.ones((1, self.size)), np.abs(self.ends).max(axis=0)])
        return newton.Model(np.array([sums[str(i)] for i in range(count)]), scale, curvature)

    def reach(self, step: Array) -> Array:
        low, high = self.ends
        # Beta's two features both rise with the forecast, so its change can peak in between, near one half.
        probes = [low, high] if len(low) == 1 else [low, high, np.clip([[-np.log(2)], [np.log(2)]], low, high)]
        return np.max([np.abs(step[0] + (step[1:] * probe).sum(axis=0)) for probe in probes], axis=0)


def _logistic(coefficients: Array, features: Array) -> Array:
    """The probability whose log odds are the first coefficient plus the others times the features."""
    against = -coefficients[0] - coefficients[1] * features[0]
    for coefficient, feature in zip(coefficients[2:], features[1:], strict=True):
        against -= coefficient * feature
    np.exp(np.minimum(against, 700, out=against), out=against)
    against += 1
    return np.reciprocal(against, out=against)


def _logistic_sums(x: Array, targets: Array | None, curvature: bool, block: Block, totals: Totals, size: int) -> None:
    columns, y = [None, *block.values[:-1]], block.values[-1]
    q = _logistic(block.per_row(x), block.values[:-1])
    if targets is not None:
        low, span = block.per_row(targets)
        y = low + span * y
    error = times(y - q, block.weight)
    variance = times(q * (1 - q), block.weight) if curvature else q
    for i, column in enumerate(columns):
        totals.add(str(i), block.cells, times(error, column), size)
        if curvature:
            weighted = times(variance, column)
            for j in range(i, len(columns)):
                totals.add(f"{i},{j}", block.cells, times(weighted, columns[j]), size)


class Temperature(Likelihood):
    """One power for all classes: the inverse of the temperature."""

    slopes = slice(None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.start = np.ones((1, self.size))
        self.free = (self.sums["max_range"] > 1e-9)[None]

    @staticmethod
    def survey(block: Block, totals: Totals, size: int) -> None:
        totals.raise_to(
            "max_range", block.cells, -block.values.min(axis=0, where=block.values > -np.inf, initial=0), size
        )

    def kernel(self, x: Array, curvature: bool) -> Kernel:
        return partial(_temperature_sums, x, self.smoothed / (self.sums["weight"] * self.as_counts + 2))

    def model(self, x: Array, sums: Sums) -> newton.Model:
        return newton.Model(sums["error"][None], self.sums["weight"][None], sums["variance"][None])

    def reach(self, step: Array) -> Array:
        return np.abs(step[0]) * self.sums["max_range"]


def _softmax(power: Array, logs: Array) -> Array:
    """Probabilities raised to a power and rescaled. A 0 stays 0, whatever the power."""
    with np.errstate(invalid="ignore"):
        q = power * logs
    if (power <= 0).any():
        q[logs == -np.inf] = -np.inf
        q -= q.max(axis=0)
    np.exp(q, out=q)
    return np.divide(q, q.sum(axis=0), out=q)


def _temperature_sums(x: Array, smoothing: Array, block: Block, totals: Totals, size: int) -> None:
    logs, occurred = block.values[:-1], block.values[-1]
    weighted = _softmax(block.per_row(x), logs)
    possible = logs > -np.inf
    if not possible.all():
        logs = np.where(possible, logs, 0)
    if smoothing.any():
        occurred = occurred + block.per_row(smoothing) * (logs.sum(axis=0) / possible.sum(axis=0) - occurred)
    weighted *= logs
    expected = weighted.sum(axis=0)
    totals.add("error", block.cells, times(occurred - expected, block.weight), size)
    totals.add("variance", block.cells, times(np.einsum("jn,jn->n", weighted, logs) - expected**2, block.weight), size)
