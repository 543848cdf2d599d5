"""A trust-region Newton method that minimises many independent convex functions side by side.

Unknowns are arrays of variables by levels, and each level belongs to one problem. Only gradients and curvature
are used: the objective would cost a logarithm a row, and its rounding error would hide the small classes.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide, max_by, sum_by
from polars_calib.solver.linear import block_inverse, conjugate_gradients

log = logging.getLogger("polars_calib")
MOST_PASSES = 1000

FIRST_CHECK = 8  # the pass at which a slow problem is first checked for being out of reach
CHECK_EVERY = 4
DIAGONAL_GAIN = 8  # the factor by which a gap must shrink in each pass for the diagonal alone to go on serving
LONG_LEAP = 1  # a leap beyond this many log odds is taken instead of a Newton step, every other pass
SHORT_REACH = 0.3  # over a step shorter than this, the curvature may be reused

FIRST_RADIUS = 4.0
MOST_GROWTH = 4.0  # of the radius in one pass
GROWTH_RECOVERY = 1.4  # of that growth, with each accepted step after a refusal
SHRINKAGE = 3  # of the radius, at a refusal
RADII_PER_STEP = 8  # the radius holds each unknown; a whole step may reach this many times as far
RADIUS_BEYOND_TRAVEL = 64  # keeps a flat direction from carrying the shifts so far that they lose their precision


class Model(NamedTuple):
    """The functions near one point."""

    residual: Array  # minus the gradient
    scale: Array  # what each residual is measured against
    curvature: Array  # each level's own Hessian (variables, variables, levels), or only its diagonal
    product: Callable[[Array, Array], Array] | None = None  # Hessian times vector, if `curvature` is not all of it
    exact: Callable[[Array, Array], Array] | None = None  # from damping and residual to the step, with no products
    leap: Array | None = None  # a step that always descends, for when the residuals are large


class Problem(ABC):
    size: int
    problem_of_level: Array  # the problem of each level
    problem_of_cell: Array  # the problem of each cell, the last axis of what `measure` returns
    free: Array  # which unknowns may move
    exact_curvature = True  # False if the model's product does not rest on the measured curvature

    @abstractmethod
    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        """One pass. It need only be right for the active problems."""

    @abstractmethod
    def model(self, x: Array, sums: Sums) -> Model: ...

    @abstractmethod
    def reach(self, step: Array) -> Array:
        """For each problem, the most that a step changes any row's log odds."""

    def descends(self, x: Array, step: Array, reach: Array, promised: Array) -> Array:
        """Whether a Newton step that overshot still lowered the function. `promised` is its first-order gain.

        One that moves no log odds by more than 1 does, since the curvature cannot change fast enough to undo it.
        """
        return reach <= 1

    def extrapolate(self, sums: Sums, step: Array) -> Sums | None:
        """The sums after a step, to first order, if the curvature gives them.

        Their relative error must be within `r * (r + 3 * drift) / 2`, for a short step of reach `r` from a point that
        is `drift` away from where the curvature was measured.
        """
        return None

    def check(self, x: Array, step: Array, active: Array) -> None:  # noqa: B027
        """Called now and then while problems are slow to converge, to raise if they never will."""

    def total(self, values: Array) -> Array:
        return sum_by(self.problem_of_level, values.sum(axis=0), self.size)

    def largest(self, values: Array) -> Array:
        return max_by(self.problem_of_level, values.max(axis=0), self.size)


class Point(NamedTuple):
    x: Array
    sums: Sums
    model: Model
    gap: Array  # for each problem, its largest relative residual

    @classmethod
    def at(cls, problem: Problem, x: Array, sums: Sums) -> Point:
        model = problem.model(x, sums)
        relative = divide(np.abs(model.residual), model.scale, 0)
        return cls(x, sums, model, problem.largest(np.where(problem.free, relative, 0)))


class Solution(NamedTuple):
    x: Array
    sums: Sums
    gap: Array


def solve(problem: Problem, x: Array, tol: float, most_passes: int = MOST_PASSES) -> Solution:
    """Iterate until every gap is within `tol`. The caller decides what a larger one means."""
    search = _Search(problem, x, tol)
    for passes in range(1, most_passes + 1):
        log.info("fitting: pass %d, gap %.1e", passes, search.point.gap.max(initial=0))
        if not search.active.any():
            break
        step, reach = search.propose()
        search.finish_by_extrapolation(step, reach)
        if not search.active.any():
            break
        if passes >= FIRST_CHECK and passes % CHECK_EVERY == 0:
            problem.check(search.point.x, step, search.active)
        search.try_step(step, reach)
    return Solution(search.point.x, search.point.sums, search.point.gap)


class _Search:
    """Where each problem stands, and how far it may go in one step."""

    def __init__(self, problem: Problem, x: Array, tol: float) -> None:
        self._problem = problem
        self._tol = tol
        self.point = Point.at(problem, x, problem.measure(x, np.ones(problem.size, bool), curvature=True))
        self._radius = np.full(problem.size, FIRST_RADIUS)
        self._growth = np.full(problem.size, MOST_GROWTH)
        self._leaping = np.zeros(problem.size, bool)
        self._drift = np.zeros(problem.size)  # how far each has moved since its curvature was measured
        self._gap_before = np.full(problem.size, np.inf)
        self._diagonal_serves = not problem.exact_curvature

    @property
    def active(self) -> Array:
        return ~(self.point.gap <= self._tol)

    def propose(self) -> tuple[Array, Array]:
        """A Newton step within the trust region, and its reach."""
        problem, model, gap = self._problem, self.point.model, self.point.gap
        # Where each product costs a pass, the diagonal alone serves for as long as it gains about a digit a step.
        self._diagonal_serves &= bool((gap < self._gap_before / DIAGONAL_GAIN)[self.active].all())
        self._gap_before = gap
        if self._diagonal_serves:
            model = model._replace(product=None)
        step = _newton_step(problem, model, self.active, self._radius, gap, self._tol)
        reach = problem.reach(step)
        limit = RADII_PER_STEP * self._radius
        shortening = np.minimum(divide(limit, reach, 1), 1)
        return step * shortening[problem.problem_of_level], np.minimum(reach, limit)

    def finish_by_extrapolation(self, step: Array, reach: Array) -> None:
        """Take the steps that are so short that they provably end within the tolerance. That saves the last pass."""
        is_short = self.active & (reach * (reach + 3 * self._drift) < 0.9 * self._tol)
        foreseen = self._problem.extrapolate(self.point.sums, step) if is_short.any() else None
        if foreseen is not None:
            trial = Point.at(self._problem, self.point.x + step, self.point.sums | foreseen)
            self._move(trial, is_short & (trial.gap <= self._tol / 2))

    def try_step(self, step: Array, reach: Array) -> None:
        """Measure at the step's end, and move the problems for which that is better."""
        problem, active = self._problem, self.active
        step = self._with_leaps(step)
        x = self.point.x + step
        curvature = not self._curvature_reusable(reach)[active].all()
        measured = problem.measure(x, active, curvature=curvature)
        trial = Point.at(problem, x, self.point.sums | measured)
        accepted = active & self._is_better(trial, step, reach)
        self._move(trial, accepted)
        self._drift[accepted] = 0 if curvature else (self._drift + reach)[accepted]
        self._resize_region(grown=accepted & ~self._leaping, refused=active & ~accepted, reach=reach)

    def _with_leaps(self, step: Array) -> Array:
        leap = self.point.model.leap
        if leap is None:
            return step
        self._leaping = self.active & ~self._leaping & (self._problem.largest(np.abs(leap)) > LONG_LEAP)
        return np.where(self._leaping[self._problem.problem_of_level], leap, step)

    def _curvature_reusable(self, reach: Array) -> Array:
        """It changes by no more than the reach, so the last steps reuse it, as does a mere preconditioner."""
        reusable = ~self._leaping & (reach < SHORT_REACH)
        if self._problem.exact_curvature:
            reusable &= reach * self.point.gap < 10 * self._tol
        return reusable

    def _is_better(self, trial: Point, step: Array, reach: Array) -> Array:
        promised = self._fall(self.point.model, step)
        descended = self._leaping | self._problem.descends(self.point.x, step, reach, promised)
        still_falling = self._fall(trial.model, step) >= 0  # and so it has fallen all the way
        return descended | still_falling | (trial.gap <= self._tol)

    def _fall(self, model: Model, step: Array) -> Array:
        """How fast each function falls along the step."""
        return self._problem.total(_significant(model, self._problem.free, self._tol) * step)

    def _move(self, trial: Point, accepted: Array) -> None:
        problem, old = self._problem, self.point
        if accepted.all():
            self.point = trial
            return
        x = np.where(accepted[problem.problem_of_level], trial.x, old.x)
        by_cell = accepted[problem.problem_of_cell]
        sums = {name: np.where(by_cell, new, old.sums[name]) for name, new in trial.sums.items()}
        self.point = Point.at(problem, x, sums)

    def _resize_region(self, *, grown: Array, refused: Array, reach: Array) -> None:
        """The radius grows fast until a step is refused."""
        travelled = self._problem.reach(np.where(self._problem.free, self.point.x, 0))
        larger = np.minimum(self._radius * np.where(grown, self._growth, 1), RADIUS_BEYOND_TRAVEL + travelled)
        smaller = np.minimum(self._radius, reach) / SHRINKAGE
        self._radius = np.where(refused, smaller, larger)
        recovered = np.minimum(self._growth * np.where(grown, GROWTH_RECOVERY, 1), MOST_GROWTH)
        self._growth = np.where(refused, 1, recovered)


def _noise(model: Model, tol: float) -> Array:
    return max(tol / 50, 2e-15) * model.scale


def _significant(model: Model, free: Array, tol: float) -> Array:
    """The residuals, less those so small that their rounding error would drown the small classes."""
    return np.where(free & (np.abs(model.residual) > _noise(model, tol)), model.residual, 0)


def _newton_step(problem: Problem, model: Model, active: Array, radius: Array, gap: Array, tol: float) -> Array:
    residual = _significant(model, problem.free, tol) * active[problem.problem_of_level]
    # Damping each unknown by its own residual holds it within the radius, and fades as the residual does.
    damping = (
        np.maximum(np.abs(model.residual), _noise(model, tol)) / radius[problem.problem_of_level] + 1e-14 * model.scale
    )
    damping = np.where(problem.free & (damping > 0), damping, 1)
    if model.exact:
        return model.exact(damping, residual)
    precondition = block_inverse(model.curvature, damping, problem.free)
    undamped = model.product
    if undamped is None:
        return precondition(residual)

    def product(direction: Array, active: Array) -> Array:
        return problem.free * (undamped(direction, active) + damping * direction)

    # As accurate as Newton's own convergence, but no more than the last step needs.
    last_step_needs = 0.1 * divide(np.full_like(gap, tol), gap, 1)
    accuracy = np.clip(np.maximum(gap, last_step_needs), 1e-6, 0.1)
    return conjugate_gradients(problem, product, precondition, residual, scale=model.scale, accuracy=accuracy)
