"""What the parametric curves share, as problems for the solver."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide
from polars_calib.errors import ConvergenceError, InputError
from polars_calib.key_text import describe
from polars_calib.solver import newton
from polars_calib.solver.blocks import Block, Kernel
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums, extreme_for

TOL = 1e-9
NO_RANGE = 1e-9  # a feature that varies less than this gets no slope of its own
CLOSE = 1  # in log odds; a slope that rests on so narrow a range of forecasts may be far too steep beyond it
STEEP = 3
SURE = 300  # rows times the rise squared, at which a slope is about 5 standard errors from 0
FIRST_PASSES = 100  # enough to see a slope run off below 0


class Curves(NamedTuple):
    """All by group."""

    parameters: Array
    smoothed: Array
    limits: Array  # the least and the most that a result may be; 0 and 1 unless the curve is steep


class Prior(NamedTuple):
    mean: Array  # unknowns by levels
    precision: Array  # unknowns by unknowns by levels

    def pull(self, departure: Array) -> Array:
        return np.asarray(np.einsum("ijl,jl->il", self.precision, departure))


class Likelihood(newton.Problem):
    """The log loss of a curve in each group. Groups where it has no minimum get smoothed outcomes."""

    slopes: slice  # the unknowns that may not be negative
    start: Array
    prior: Prior | None = None
    _shared_smoothing: Array | None = None
    _ever_free: Array | bool = False  # with the slopes that were later fixed at 0

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.sums = rows.sums
        self.n_problems = rows.keys.height
        self.problem_of_level = self.problem_of_cell = np.arange(self.n_problems)
        self.smoothed = np.zeros(self.n_problems, bool)

    @staticmethod
    @abstractmethod
    def add_first_sums(block: Block, running: RunningSums, n_cells: int) -> None: ...

    @staticmethod
    @abstractmethod
    def outcomes(block: Block) -> Array:
        """Outcomes by rows: 1 for the one that happened or, with trials, each one's share."""

    def telling_chances(self, x: Array) -> list[Array]:
        """For one group, the outcomes' chances in the kinds of rows that decide the curve."""
        weights = self.sums["outcome_weight"]
        return [weights / weights.sum()]

    @abstractmethod
    def kernel(self, x: Array, curvature: bool) -> Kernel: ...

    @abstractmethod
    def plain_quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        """Without the prior. Its curvature is unknowns by unknowns by levels."""

    @abstractmethod
    def parameters(self, x: Array) -> Array:
        """The unknowns as the fit's table has them, by group."""

    def quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        plain, prior = self.plain_quadratic(x, sums), self.prior
        if prior is None:
            return plain
        product = plain.product
        return plain._replace(
            residual=plain.residual - prior.pull(x - prior.mean),
            scale=plain.scale + 1e-3 * np.einsum("iil->il", prior.precision),  # whose rounding shows in the residual
            curvature=plain.curvature + prior.precision,
            product=product and (lambda direction, active: product(direction, active) + prior.pull(direction)),
        )

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        return self.rows.sum(self.kernel(x, curvature), active)

    def curves(self, x: Array, classes: int) -> Curves:
        """A steep curve through close forecasts would give 0 or 1 just outside them, so its results get limits."""
        parameters = self.parameters(x)
        limits = np.where(self.is_steep(x), self._limits(x, classes), [[0.0], [1.0]])
        return Curves(parameters, self.smoothed, limits)

    @abstractmethod
    def is_steep(self, x: Array) -> Array:
        """By group, whether the curve is `STEEP` over `CLOSE` forecasts and `is_unsure`."""

    def _limits(self, x: Array, classes: int) -> Array:
        """By group, the least and the most that a steep curve may give."""
        return np.stack([self.least_share / classes, np.ones(self.n_problems)])

    @property
    def rows_in_weight(self) -> Array:
        """By group, how many rows a unit of weight counts as in smoothing.

        Weights are counts, scaled up if they average under 1. Fractions cannot be counts, so if there are any, the
        lightest row of all counts as one at most.
        """
        has_fractions = self.sums.get("fractional_weights", np.zeros(1)).any()
        lightest = max(self.sums["min_weight"].min(), 1) if has_fractions else 1
        return np.maximum(divide(self.sums["trials"], self.sums["weight"], 1), 1 / lightest)

    def is_unsure(self, rise: Array, weight: Array) -> Array:
        """By group, whether rows of this weight are too few to pin down such a rise in the log odds."""
        return np.asarray(self.smoothed | (weight * self.rows_in_weight * rise**2 < SURE))

    @property
    def least_share(self) -> Array:
        """By group, the share of each outcome that smoothing spreads over the classes."""
        return 1 / (self.sums["weight"] * self.rows_in_weight + 2)

    @property
    def evidence(self) -> Array:
        """By level, how many trials a unit of weight is worth. Weights do not say how many rows there are."""
        squares = self.sums["squared_weight"]
        if not (np.isfinite(squares) & (squares > 0)).all():
            raise InputError("The weights are too large or too small to be squared. Rescale them.")
        return (self.sums["weight"] / squares)[self.problem_of_level]

    @property
    def smoothing(self) -> Array:
        """By group, what the kernel needs to smooth the outcomes."""
        return self._own_smoothing() if self._shared_smoothing is None else self._shared_smoothing

    def _own_smoothing(self) -> Array:
        """The share of each outcome that is spread over the classes."""
        return self.smoothed * self.least_share

    def for_groups(self, rows: Rows) -> Likelihood:
        """For the groups of the rows that this took as one. All get its units and its smoothing."""
        n_groups = rows.keys.height
        extremes = {name: np.repeat(sums, n_groups, axis=-1) for name, sums in self.sums.items() if extreme_for(name)}
        groups = type(self)(rows.with_sums(extremes))
        groups.free = np.repeat(self.free | self._ever_free, n_groups, axis=1)
        groups.smoothed = np.repeat(self.smoothed, n_groups)
        groups._shared_smoothing = np.repeat(self.smoothing, n_groups, axis=-1)
        return groups

    def solve(self, guess: Array | None = None) -> Array:
        solution = self._constrained(self._first_guess() if guess is None else guess, FIRST_PASSES)
        if not (solution.gap <= TOL).all():
            solution = self._constrained(solution.x, newton.MOST_PASSES)
        failed = np.flatnonzero(~(solution.gap <= TOL))
        if len(failed):
            where = describe(self.rows.keys, failed)
            raise ConvergenceError(f"The recalibration of {where} did not converge. Try another `method`.")
        return solution.x

    def _first_guess(self) -> Array:
        return self.start.copy()

    def _constrained(self, x: Array, most_passes: int) -> newton.Solution:
        """Solve, then fix each group's most negative slope at 0 and solve it again, until none is negative."""
        solution = newton.solve(self, x, TOL, most_passes)
        while (solution.x[self.slopes] < 0).any():
            slopes = solution.x[self.slopes]
            again = (slopes < 0).any(axis=0)
            most_negative = again & (slopes == slopes.min(axis=0))
            self._ever_free = self._ever_free | self.free
            self.free[self.slopes] &= ~most_negative
            x = np.where(again, self.start, solution.x)
            x[self.slopes] *= self.free[self.slopes] | ~again
            solution = newton.solve(self, x, TOL, most_passes)
        return solution


def unit_for(extent: Array) -> Array:
    return np.where(extent > NO_RANGE, np.minimum(extent, 1), 1)
