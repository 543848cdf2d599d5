"""What raking probabilities and raking weights share: shifts by level that make sums meet totals."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from polars_calib.arrays import Array, Sums, divide, max_by, sum_by
from polars_calib.errors import ConvergenceError, InfeasibleError
from polars_calib.solver import newton
from polars_calib.solver.layout import MarginLayout

QUICK_PASSES = 25
MOST_COUPLED = 2000  # shifts outside the largest margin; an exact step treats them as one dense matrix
MOST_DENSE_SHIFTS = 100  # for a problem as small as a poll, one dense solve is faster than conjugate gradients
MOST_DENSE_LOADINGS = 100_000


class OutOfReach(InfeasibleError):
    """The targets of some levels cannot be met, whatever the other levels ask."""

    def __init__(self, message: str, levels: Array) -> None:
        super().__init__(message)
        self.levels = levels


class ShiftsAndSums(NamedTuple):
    shifts: Array
    sums: Array  # by cell


class Curvature(NamedTuple):
    by_level: Array  # as `Quadratic.curvature`
    product: Callable[[Array, Array], Array] | None = None  # the Hessian's product with shifts, both by cell
    contrasts: tuple[Array, Array] | None = None  # with their amounts, as in `of_contrasts`

    @classmethod
    def of_contrasts(cls, levels: Array, contrasts: Array, amounts: Array) -> Curvature:
        """Each cell's Hessian is the sum, over the contrasts, of its amount times the contrast's outer product."""
        return cls(levels, lambda shifts, _: contrasts.T @ (amounts * (contrasts @ shifts)), (contrasts, amounts))


class Balancing(newton.Problem):
    """Totals are variables by levels. NaN means no target, and that shift stays 0."""

    def __init__(self, layout: MarginLayout, totals: Array) -> None:
        self.layout = layout
        self.totals = totals
        self.n_problems, self.problem_of_level = layout.components(layout.margins)
        first = layout.margins[0]
        self.problem_of_cell = self.problem_of_level[first.span][first.of_cell]
        self.free = totals > 0
        self._factorise = False
        self._loadings: Any = None  # unknowns by the contrasts of each cell
        self.scale = np.where(self.free, totals, 0)
        self._log_totals = np.log(np.where(self.free, totals, 1))

    @abstractmethod
    def curvature(self, x: Array, sums: Sums) -> Curvature: ...

    @abstractmethod
    def most_possible(self, direction: Array, active: Array) -> Array:
        """For each cell, the most that its sums times `direction` could ever be."""

    @abstractmethod
    def advice(self, direction: Array, involved: Array) -> str:
        """The way out, when the totals of these problems ask for too much in this direction."""

    def ipf_step(self, sums: Array) -> Array:
        """The shifts of one step of iterative proportional fitting, from the sums by level."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.free, self._log_totals - np.log(np.maximum(sums, 1e-300)), 0)

    def start(self, by_cell: Array) -> Array:
        # Margins that step at once must share the step, or they overshoot together.
        return np.where(
            self.totals == 0, -np.inf, self.ipf_step(self.layout.sum_by_level(by_cell)) / len(self.layout.margins)
        )

    def quadratic(self, x: Array, sums: Sums) -> newton.Quadratic:
        layout = self.layout
        reached = layout.sum_by_level(sums["reached"])
        curvature = self.curvature(x, sums)
        quadratic = newton.Quadratic(
            residual=np.where(self.free, self.totals - reached, 0),
            scale=self.scale,
            curvature=curvature.by_level,
            leap=self.ipf_step(reached) / len(layout.margins),
        )
        by_cell = curvature.product
        if by_cell is None:
            return quadratic

        def product(shifts: Array, active: Array) -> Array:
            return layout.sum_by_level(by_cell(layout.sum_by_cell(shifts), active[self.problem_of_cell]))

        if (
            curvature.contrasts
            and curvature.contrasts[1].size * x.size <= MOST_DENSE_LOADINGS
            and x.size <= MOST_DENSE_SHIFTS
        ):
            return quadratic._replace(direct_step=partial(self._dense_step, *curvature.contrasts))
        if curvature.contrasts and self._factorise:
            return quadratic._replace(product=product, direct_step=partial(self._exact_step, *curvature.contrasts))
        return quadratic._replace(product=product)

    def _dense_step(self, contrasts: Array, amounts: Array, damping: Array, residual: Array) -> Array:
        if self._loadings is None:
            self._loadings = np.kron(contrasts.T, self.layout.members.toarray().T) * self.free.reshape(-1, 1)
        matrix = (self._loadings * amounts.ravel()) @ self._loadings.T + np.diag(damping.ravel())
        return np.linalg.solve(matrix, residual.ravel()).reshape(residual.shape)

    def _exact_step(self, contrasts: Array, amounts: Array, damping: Array, residual: Array) -> Array:
        # With the largest margin first, elimination fills in only the small corner that the others share.
        margins = sorted(self.layout.margins, key=lambda margin: -margin.keys.height)
        levels = np.concatenate([np.arange(margin.span.start, margin.span.stop) for margin in margins])
        level, variable = np.nonzero(self.free[:, levels].T)
        unknowns = (variable, levels[level])
        if self._loadings is None:
            loadings = sparse.kron(sparse.coo_array(contrasts.T), self.layout.members.T, format="csr")
            self._loadings = loadings[np.ravel_multi_index(unknowns, self.free.shape)]
        matrix = (self._loadings * amounts.ravel()) @ self._loadings.T + sparse.diags_array(damping[unknowns])
        step = np.zeros_like(residual)
        step[unknowns] = splu(matrix.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0).solve(residual[unknowns])
        return step

    def check(self, x: Array, step: Array, active: Array) -> None:
        """Shifts that run away point at a direction in which the totals ask for more than the rows can give."""
        for direction in (np.where(self.free, x, 0), step):
            asked = self.scale * direction
            by_cell = self.direction_by_cell(direction)
            given = sum_by(self.problem_of_cell, self.most_possible(by_cell, active), self.n_problems)
            proven = active & (self.total(asked) - given > 1e-11 * self.total(np.abs(asked)))
            if proven.any():
                raise self._conflict(proven, direction)

    def direction_by_cell(self, direction: Array) -> Array:
        """Whatever has a total of 0 is ruled out."""
        return self.layout.sum_by_cell(np.where(self.totals == 0, -np.inf, direction))

    def _conflict(self, proven: Array, direction: Array) -> InfeasibleError:
        involved = proven[self.problem_of_level]
        levels = np.flatnonzero(involved)
        if not self.layout.single:  # then name the level of each margin that pulls hardest
            pull = np.where(involved, np.abs(direction).max(axis=0), -1)
            levels = np.array([margin.span.start + np.argmax(pull[margin.span]) for margin in self.layout.margins])
        where = self.layout.describe(levels)
        advice = self.advice(direction, proven)
        return InfeasibleError(f"The targets cannot all be met together. The conflict involves {where}. {advice}")

    def use_exact_steps(self) -> None:
        """Slow progress means badly scaled steps. From here on, solve for them exactly if that is affordable."""
        sizes = sorted(margin.keys.height for margin in self.layout.margins)
        self._factorise = sum(sizes[:-1]) * len(self.totals) <= MOST_COUPLED

    def quick_passes(self, start: Array, goal: float) -> newton.Solution:
        """Enough for all but badly scaled problems."""
        return newton.solve(self, start, goal, most_passes=QUICK_PASSES)

    def solve(self, start: Array, tol: float) -> ShiftsAndSums:
        goal = tol / 2  # half is left for the rounding of the pass that writes the result
        solution = self.quick_passes(start, goal)
        if not (solution.gap <= goal).all():
            self.use_exact_steps()
            solution = newton.solve(self, solution.x, goal)
        failed = ~(solution.gap <= goal)
        if failed.any():
            reached = self.layout.sum_by_level(solution.sums["reached"])
            gaps = divide(np.abs(self.totals - reached), self.scale, 0).max(axis=0)
            where = self.layout.describe(np.flatnonzero(failed[self.problem_of_level] & ~(gaps <= goal)))
            raise ConvergenceError(
                f"After {QUICK_PASSES + newton.MOST_PASSES} passes, {where} is still {solution.gap.max():.2g} from its "
                f"targets, relative to them, and `tol` is {tol:g}. They may be at the very edge of what can be "
                f"reached. Raise `tol`. {self.advice(np.where(self.free, solution.x, 0), failed)}"
            )
        return ShiftsAndSums(solution.x, solution.sums["reached"])

    def by_problem(self, by_cell: Array) -> Array:
        return max_by(self.problem_of_cell, by_cell, self.n_problems)
