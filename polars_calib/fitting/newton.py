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

log = logging.getLogger("polars_calib")
MOST_PASSES = 1000
MOST_PRODUCTS = 500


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
    owner: Array  # the problem of each level
    cell_owner: Array  # the problem of each cell, the last axis of what `measure` returns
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

    def check(self, x: Array, step: Array, active: Array) -> None:  # noqa: B027
        """Called now and then while problems are slow to converge, to raise if they never will."""

    def total(self, values: Array) -> Array:
        return sum_by(self.owner, values.sum(axis=0), self.size)

    def largest(self, values: Array) -> Array:
        return max_by(self.owner, values.max(axis=0), self.size)


class Solution(NamedTuple):
    x: Array
    sums: Sums
    gap: Array  # for each problem, its largest relative residual
    last_reach: Array


def solve(problem: Problem, x: Array, tol: float, most_passes: int = MOST_PASSES) -> Solution:
    """Iterate until every gap is within `tol`. The caller decides what a larger one means."""
    region, leapt, last_reach = _Region(problem.size), np.zeros(problem.size, bool), np.zeros(problem.size)
    sums = problem.measure(x, ~leapt, curvature=True)
    model, gap, diagonal = problem.model(x, sums), np.full(problem.size, np.inf), not problem.exact_curvature
    for passes in range(1, most_passes + 1):
        before, gap = gap, _gap(problem, model)
        log.info("fitting: pass %d, gap %.1e", passes, gap.max(initial=0))
        if not (active := ~(gap <= tol)).any():
            break
        # Where each product costs a pass, the diagonal alone serves for as long as it gains a digit a step.
        diagonal = diagonal and bool((gap < before / 8)[active].all())
        step = _newton_step(
            problem, model._replace(product=None) if diagonal else model, active, region.radius, gap, tol
        )
        step, reach = region.confine(problem, step)
        if passes >= 8 and passes % 4 == 0:
            problem.check(x, step, active)
        if model.leap is not None:
            leapt = active & ~leapt & (problem.largest(np.abs(model.leap)) > 1)
            step = np.where(leapt[problem.owner], model.leap, step)
        # The curvature changes by no more than the reach, so the last steps reuse it, as does a mere preconditioner.
        reusable = ~leapt & (reach < 0.3) & (not problem.exact_curvature or reach * gap < 10 * tol)
        trial_sums = sums | problem.measure(x + step, active, curvature=not reusable[active].all())
        trial = problem.model(x + step, trial_sums)
        safe = leapt | problem.descends(x, step, reach, _falls(problem, model, step, tol))
        taken = active & (safe | (_falls(problem, trial, step, tol) >= 0) | (_gap(problem, trial) <= tol))
        x, last_reach = np.where(taken[problem.owner], x + step, x), np.where(taken, reach, last_reach)
        if taken.all():
            sums, model = trial_sums, trial
        else:
            sums = {name: np.where(taken[problem.cell_owner], new, sums[name]) for name, new in trial_sums.items()}
            model = problem.model(x, sums)
        region.update(taken & ~leapt, active & ~taken, reach, problem.reach(np.where(problem.free, x, 0)))
    return Solution(x, sums, _gap(problem, model), last_reach)


class _Region:
    """How far each problem's unknowns may move in one step. It grows fast until a step is refused."""

    def __init__(self, size: int) -> None:
        self.radius, self._growth = np.full(size, 4.0), np.full(size, 4.0)

    def confine(self, problem: Problem, step: Array) -> tuple[Array, Array]:
        reach, most = problem.reach(step), 8 * self.radius
        return step * np.minimum(divide(most, reach, 1), 1)[problem.owner], np.minimum(reach, most)

    def update(self, taken: Array, refused: Array, reach: Array, travelled: Array) -> None:
        # The cap keeps a flat direction from carrying the shifts so far that they lose their precision.
        grown = np.minimum(self.radius * np.where(taken, self._growth, 1), 64 + travelled)
        self.radius = np.where(refused, np.minimum(self.radius, reach) / 3, grown)
        self._growth = np.where(refused, 1, np.minimum(self._growth * np.where(taken, 1.4, 1), 4))


def _falls(problem: Problem, model: Model, step: Array, tol: float) -> Array:
    """How fast each function falls along the step. One that still falls at the step's end has fallen all the way."""
    return problem.total(_significant(model, problem.free, tol) * step)


def _gap(problem: Problem, model: Model) -> Array:
    return problem.largest(np.where(problem.free, divide(np.abs(model.residual), model.scale, 0), 0))


def _noise(model: Model, tol: float) -> Array:
    return max(tol / 50, 2e-15) * model.scale


def _significant(model: Model, free: Array, tol: float) -> Array:
    """The residuals, less those so small that their rounding error would drown the small classes."""
    return np.where(free & (np.abs(model.residual) > _noise(model, tol)), model.residual, 0)


def _newton_step(problem: Problem, model: Model, active: Array, radius: Array, gap: Array, tol: float) -> Array:
    residual = _significant(model, problem.free, tol) * active[problem.owner]
    # Damping each unknown by its own residual holds it within the radius, and fades as the residual does.
    damping = np.maximum(np.abs(model.residual), _noise(model, tol)) / radius[problem.owner] + 1e-14 * model.scale
    damping = np.where(problem.free & (damping > 0), damping, 1)
    if model.exact:
        return model.exact(damping, residual)
    precondition = _inverse(model.curvature, damping, problem.free)
    if (product := model.product) is None:
        return precondition(residual)
    accuracy = np.clip(np.maximum(gap, 0.1 * divide(np.full_like(gap, tol), gap, 1)), 1e-6, 0.1)
    return _conjugate_gradients(
        problem,
        lambda v, active: problem.free * (product(v, active) + damping * v),
        precondition,
        residual,
        model.scale,
        accuracy,
    )


def _inverse(curvature: Array, damping: Array, free: Array) -> Callable[[Array], Array]:
    """Solves with each level's own damped curvature."""
    if curvature.ndim == 2:
        diagonal = np.where(free, np.maximum(curvature, 0), 0) + damping
        return lambda values: values / diagonal
    # Elimination in whole-array steps: LAPACK would take longer to visit each small matrix than to solve it.
    matrix = np.where(free[:, None] & free, curvature, 0)
    count = len(matrix)
    matrix[range(count), range(count)] += damping
    for pivot in range(count):
        rest = slice(pivot + 1, None)
        matrix[pivot, pivot] = np.maximum(matrix[pivot, pivot], damping[pivot])
        matrix[rest, pivot] /= matrix[pivot, pivot]
        matrix[rest, rest] -= matrix[rest, pivot, None] * matrix[pivot, rest]

    def apply(values: Array) -> Array:
        values = values.copy()
        for pivot in range(count):
            values[pivot + 1 :] -= matrix[pivot + 1 :, pivot] * values[pivot]
        for pivot in reversed(range(count)):
            values[pivot] /= matrix[pivot, pivot]
            values[:pivot] -= matrix[:pivot, pivot] * values[pivot]
        return values

    return apply


def _conjugate_gradients(
    problem: Problem,
    product: Callable[[Array, Array], Array],
    precondition: Callable[[Array], Array],
    residual: Array,
    scale: Array,
    accuracy: Array,
) -> Array:
    """Solve without forming the Hessian, until each problem's gap would shrink by its `accuracy`."""
    step, direction = np.zeros_like(residual), precondition(residual)
    size = problem.total(residual * direction)
    goal = accuracy * problem.largest(divide(np.abs(residual), scale, 0))
    active, small = size > 0, size * accuracy**2
    for _ in range(MOST_PRODUCTS):
        if not active.any():
            break
        bent = product(direction, active)
        curvature = problem.total(direction * bent)
        active &= curvature > 0
        length = np.where(active, divide(size, curvature, 0), 0)[problem.owner]
        step, residual = step + length * direction, residual - length * bent
        scaled = precondition(residual)
        size, before = problem.total(residual * scaled), size
        active &= (size > 4 * small) | (problem.largest(divide(np.abs(residual), scale, 0)) > goal)
        direction = np.where(active[problem.owner], scaled + divide(size, before, 0)[problem.owner] * direction, 0)
    return step
