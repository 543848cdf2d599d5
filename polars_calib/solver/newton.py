"""A trust-region Newton method that minimises many independent convex functions side by side.

Unknowns are arrays of variables by levels, and each level belongs to one problem. Only gradients and curvature
are used: the objective would cost a logarithm a row, and its rounding error would hide the small classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide, max_by, sum_by
from polars_calib.logs import logger
from polars_calib.solver.linear import block_inverse, conjugate_gradients

MOST_PASSES = 1000

FIRST_CHECK = 8  # the pass at which a slow problem is first checked for being out of reach
CHECK_EVERY = 4
DIAGONAL_GAIN = 8  # the factor by which a gap must shrink in each pass for the diagonal alone to go on serving
LONG_LEAP = 1  # a leap beyond this many log odds is taken instead of a Newton step, every other pass
AIMED_STEPS = 4  # only so many steps follow `Quadratic.aim`, so that it cannot keep a problem from converging
LEAST_DAMPING = 0.01  # of such a step, relative to the usual
SHORT_STEP = 0.3  # over a step shorter than this, the curvature may be reused

FIRST_RADIUS = 4.0
MOST_GROWTH = 4.0  # of the radius in one pass
GROWTH_RECOVERY = 1.4  # of that growth, with each accepted step after a refusal
SHRINKAGE = 3  # of the radius, at a refusal
RADII_PER_STEP = 8  # the radius holds each unknown; a whole step may reach this many times as far
RADIUS_BEYOND_TRAVEL = 64  # keeps a flat direction from carrying the shifts so far that they lose their precision


class Quadratic(NamedTuple):
    """The functions near one point."""

    residual: Array  # minus the gradient
    scale: Array  # what each residual is measured against
    curvature: Array  # each level's own Hessian (variables, variables, levels), or only its diagonal
    product: Callable[[Array, Array], Array] | None = None  # Hessian times vector, if `curvature` is not all of it
    direct_step: Callable[[Array, Array], Array] | None = None  # from damping and residual, with no products
    leap: Array | None = None  # a step that always descends, for when the residuals are large
    aim: Array | None = None  # in place of the residual, it usually gives a better step, but may give a bad one


class Problem(ABC):
    n_problems: int
    problem_of_level: Array
    problem_of_cell: Array  # cells are the last axis of what `measure` returns
    free: Array  # which unknowns may move
    exact_curvature = True  # False if the quadratic's product does not rest on the measured curvature

    @abstractmethod
    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        """One pass. It need only be right for the active problems."""

    @abstractmethod
    def quadratic(self, x: Array, sums: Sums) -> Quadratic: ...

    @abstractmethod
    def step_length(self, step: Array) -> Array:
        """For each problem, the most that a step changes any row's log odds."""

    def descends(self, x: Array, step: Array, length: Array, promised: Array) -> Array:
        """Whether a Newton step that overshot still lowered the function. `promised` is its first-order gain.

        One that moves no log odds by more than 1 does, since the curvature cannot change fast enough to undo it.
        """
        return length <= 1

    def extrapolate(self, sums: Sums, step: Array) -> Sums | None:
        """The sums after a step, to first order, if the curvature gives them.

        Their relative error must be within `r * (r + 3 * drift) / 2`, for a short step of length `r` from a point that
        is `drift` away from where the curvature was measured.
        """
        return None

    def check(self, x: Array, step: Array, active: Array) -> None:  # noqa: B027
        """Called now and then while problems are slow to converge, to raise if they never will."""

    def total(self, values: Array) -> Array:
        return sum_by(self.problem_of_level, values.sum(axis=0), self.n_problems)

    def largest(self, values: Array) -> Array:
        return max_by(self.problem_of_level, values.max(axis=0), self.n_problems)


class Point(NamedTuple):
    x: Array
    sums: Sums
    quadratic: Quadratic
    gap: Array  # for each problem, its largest relative residual

    @classmethod
    def at(cls, problem: Problem, x: Array, sums: Sums) -> Point:
        quadratic = problem.quadratic(x, sums)
        relative = divide(np.abs(quadratic.residual), quadratic.scale, 0)
        return cls(x, sums, quadratic, problem.largest(np.where(problem.free, relative, 0)))


class Solution(NamedTuple):
    x: Array
    sums: Sums
    gap: Array


def solve(problem: Problem, x: Array, tol: float, most_passes: int = MOST_PASSES, *, may_leave: int = 0) -> Solution:
    """Iterate until every gap, or all but `may_leave`, is within `tol`. The caller decides what a larger one means."""
    search = _Search(problem, x, tol)
    for passes in range(1, most_passes + 1):
        logger.info("fitting: pass %d, gap %.1e", passes, search.point.gap.max(initial=0))
        if not search.active.any():
            break
        step, length = search.propose()
        search.finish_by_extrapolation(step, length)
        if np.count_nonzero(search.active) <= may_leave:
            break
        if passes >= FIRST_CHECK and passes % CHECK_EVERY == 0:
            problem.check(search.point.x, step, search.active)
        search.try_step(step, length)
    return Solution(search.point.x, search.point.sums, search.point.gap)


class _Search:
    """Where each problem stands, and how far it may go in one step."""

    def __init__(self, problem: Problem, x: Array, tol: float) -> None:
        self._problem = problem
        self._tol = tol
        self.point = Point.at(problem, x, problem.measure(x, np.ones(problem.n_problems, bool), curvature=True))
        self._radius = np.full(problem.n_problems, FIRST_RADIUS)
        self._growth = np.full(problem.n_problems, MOST_GROWTH)
        self._leaping = np.zeros(problem.n_problems, bool)
        self._drift = np.zeros(problem.n_problems)  # how far each has moved since its curvature was measured
        self._gap_before = np.full(problem.n_problems, np.inf)
        self._diagonal_serves = not problem.exact_curvature
        self._steps = 0

    @property
    def active(self) -> Array:
        return ~(self.point.gap <= self._tol)

    def propose(self) -> tuple[Array, Array]:
        """A Newton step within the trust region, and its length."""
        problem, quadratic, gap = self._problem, self.point.quadratic, self.point.gap
        # Where each product costs a pass, the diagonal alone serves for as long as it gains about a digit a step.
        self._diagonal_serves &= bool((gap < self._gap_before / DIAGONAL_GAIN)[self.active].all())
        self._gap_before = gap
        if self._diagonal_serves:
            quadratic = quadratic._replace(product=None)
        radius = self._radius
        self._steps += 1
        if quadratic.aim is not None and self._steps <= AIMED_STEPS:
            quadratic = quadratic._replace(residual=quadratic.aim)
            radius = radius / gap.clip(LEAST_DAMPING, 1)  # the usual damping would be most of the step's error
        step = _newton_step(problem, quadratic, self.active, radius, gap, self._tol)
        length = problem.step_length(step)
        limit = RADII_PER_STEP * self._radius
        shortening = np.minimum(divide(limit, length, 1), 1)
        return step * shortening[problem.problem_of_level], np.minimum(length, limit)

    def finish_by_extrapolation(self, step: Array, length: Array) -> None:
        """Take the steps that are so short that they provably end within the tolerance. That saves the last pass."""
        is_short = self.active & (length * (length + 3 * self._drift) < 0.9 * self._tol)
        foreseen = self._problem.extrapolate(self.point.sums, step) if is_short.any() else None
        if foreseen is not None:
            trial = self._moved(is_short, self.point.x + step, foreseen)
            self._accept(trial, tried=is_short, accepted=is_short & (trial.gap <= self._tol / 2))

    def try_step(self, step: Array, length: Array) -> None:
        """Measure at the step's end, and move the problems for which that is better."""
        problem, active = self._problem, self.active
        step = self._with_leaps(step)
        x = self.point.x + step
        curvature = not self._curvature_reusable(length)[active].all()
        measured = problem.measure(x, active, curvature=curvature)
        trial = self._moved(active, x, measured)
        accepted = active & self._is_better(trial, step, length)
        self._accept(trial, tried=active, accepted=accepted)
        self._drift[accepted] = 0 if curvature else (self._drift + length)[accepted]
        self._resize_region(grown=accepted & ~self._leaping, refused=active & ~accepted, length=length)

    def _with_leaps(self, step: Array) -> Array:
        leap = self.point.quadratic.leap
        if leap is None:
            return step
        self._leaping = self.active & ~self._leaping & (self._problem.largest(np.abs(leap)) > LONG_LEAP)
        return np.where(self._leaping[self._problem.problem_of_level], leap, step)

    def _curvature_reusable(self, length: Array) -> Array:
        """It changes by no more than the step's length, so the last steps reuse it, as does a mere preconditioner."""
        reusable = ~self._leaping & (length < SHORT_STEP)
        if self._problem.exact_curvature:
            reusable &= length * self.point.gap < 10 * self._tol
        return reusable

    def _is_better(self, trial: Point, step: Array, length: Array) -> Array:
        promised = self._fall(self.point.quadratic, step)
        descended = self._leaping | self._problem.descends(self.point.x, step, length, promised)
        still_falling = self._fall(trial.quadratic, step) >= 0  # and so it has fallen all the way
        return descended | still_falling | (trial.gap <= self._tol)

    def _fall(self, quadratic: Quadratic, step: Array) -> Array:
        """How fast each function falls along the step."""
        return self._problem.total(_significant(quadratic, self._problem.free, self._tol) * step)

    def _accept(self, trial: Point, *, tried: Array, accepted: Array) -> None:
        if np.array_equal(tried, accepted):
            self.point = trial
        else:
            self.point = self._moved(accepted, trial.x, trial.sums)

    def _moved(self, moving: Array, x: Array, sums: Sums) -> Point:
        """The point at which only the `moving` problems have these unknowns and sums."""
        problem, old = self._problem, self.point
        if not moving.all():
            x = np.where(moving[problem.problem_of_level], x, old.x)
            by_cell = moving[problem.problem_of_cell]
            sums = {name: np.where(by_cell, new, old.sums[name]) for name, new in sums.items()}
        return Point.at(problem, x, old.sums | sums)

    def _resize_region(self, *, grown: Array, refused: Array, length: Array) -> None:
        """The radius grows fast until a step is refused."""
        travelled = self._problem.step_length(np.where(self._problem.free, self.point.x, 0))
        larger = np.minimum(self._radius * np.where(grown, self._growth, 1), RADIUS_BEYOND_TRAVEL + travelled)
        smaller = np.minimum(self._radius, length) / SHRINKAGE
        self._radius = np.where(refused, smaller, larger)
        recovered = np.minimum(self._growth * np.where(grown, GROWTH_RECOVERY, 1), MOST_GROWTH)
        self._growth = np.where(refused, 1, recovered)


def _noise(quadratic: Quadratic, tol: float) -> Array:
    return max(tol / 50, 2e-15) * quadratic.scale


def _significant(quadratic: Quadratic, free: Array, tol: float) -> Array:
    """The residuals, less those so small that their rounding error would drown the small classes."""
    return np.where(free & (np.abs(quadratic.residual) > _noise(quadratic, tol)), quadratic.residual, 0)


def _newton_step(problem: Problem, quadratic: Quadratic, active: Array, radius: Array, gap: Array, tol: float) -> Array:
    residual = _significant(quadratic, problem.free, tol) * active[problem.problem_of_level]
    # Damping each unknown by its own residual holds it within the radius, and fades as the residual does.
    damping = (
        np.maximum(np.abs(quadratic.residual), _noise(quadratic, tol)) / radius[problem.problem_of_level]
        + 1e-14 * quadratic.scale
    )
    damping = np.where(problem.free & (damping > 0), damping, 1)
    if quadratic.direct_step:
        return quadratic.direct_step(damping, residual)
    precondition = block_inverse(quadratic.curvature, damping, problem.free)
    undamped = quadratic.product
    if undamped is None:
        return precondition(residual)

    def product(direction: Array, active: Array) -> Array:
        return problem.free * (undamped(direction, active) + damping * direction)

    # As accurate as Newton's own convergence, but no more than the last step needs.
    last_step_needs = 0.1 * divide(np.full_like(gap, tol), gap, 1)
    accuracy = np.clip(np.maximum(gap, last_step_needs), 1e-6, 0.1)
    return conjugate_gradients(problem, product, precondition, residual, scale=quadratic.scale, accuracy=accuracy)
