"""What raking probabilities and raking weights share: shifts by level that make sums meet totals."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide, max_by, sum_by
from polars_calib.errors import ConvergenceError, InfeasibleError
from polars_calib.fitting import newton
from polars_calib.inputs.rules import rounding
from polars_calib.raking.design import Design


def agree(first: Array, second: Array, count: Array | int) -> Array:
    """Whether two sums, of `count` published totals in all, differ by no more than rounding."""
    larger = np.maximum(first, second)
    by_unit = np.minimum(0.5 * count, rounding(count) * larger)
    return np.abs(first - second) <= np.maximum(by_unit, 1e-3 * larger)


class Balanced(NamedTuple):
    shifts: Array
    sums: Array  # by cell


class Balancing(newton.Problem):
    """Totals are variables by levels. NaN means no target, and that shift stays 0."""

    advice: str  # the way out when the totals are out of reach

    def __init__(self, design: Design, totals: Array) -> None:
        self.design, self.totals = design, totals
        self.size, self.owner = design.components(design.margins)
        first = design.margins[0]
        self.cell_owner = self.owner[first.span][first.of_cell]
        self.free = totals > 0
        self.scale = np.where(self.free, totals, 0)

    @abstractmethod
    def curvature(self, x: Array, sums: Sums) -> tuple[Array, Callable[[Array, Array], Array] | None]:
        """`Model.curvature` by level, and the Hessian's product with shifts by cell, if there is more to it."""

    @abstractmethod
    def most(self, direction: Array, active: Array) -> Array:
        """For each cell, the most that its sums times `direction` could ever be."""

    def scaling(self, sums: Array) -> Array:
        """The shifts of one step of iterative proportional fitting, from the sums by level."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.free, np.log(self.totals) - np.log(np.maximum(sums, 1e-300)), 0)

    def start(self, by_cell: Array) -> Array:
        # Margins that step at once must share the step, or they overshoot together.
        return np.where(self.totals == 0, -np.inf, self.scaling(self.design.gather(by_cell)) / len(self.design.margins))

    def model(self, x: Array, sums: Sums) -> newton.Model:
        design, reached = self.design, self.design.gather(sums["sums"])
        curvature, by_cell = self.curvature(x, sums)

        def product(direction: Array, active: Array) -> Array:
            assert by_cell is not None
            return design.gather(by_cell(design.spread(direction), active[self.cell_owner]))

        residual, leap = np.where(self.free, self.totals - reached, 0), self.scaling(reached) / len(design.margins)
        return newton.Model(residual, self.scale, curvature, None if by_cell is None else product, leap)

    def check(self, x: Array, step: Array, active: Array) -> None:
        """Shifts that run away point at a direction in which the totals ask for more than the rows can give."""
        for direction in (np.where(self.free, x, 0), step):
            asked = self.scale * direction
            given = sum_by(
                self.cell_owner,
                self.most(self.design.spread(np.where(self.totals == 0, -np.inf, direction)), active),
                self.size,
            )
            if (proven := active & (self.total(asked) - given > 1e-11 * self.total(np.abs(asked)))).any():
                levels = np.flatnonzero(proven[self.owner])
                size = np.abs(direction).max(axis=0)
                worst = [
                    m.span.start + np.argmax(np.where(proven[self.owner], size, -1)[m.span])
                    for m in self.design.margins
                ]
                where = self.design.describe(levels if self.design.single else np.array(worst))
                raise InfeasibleError(
                    f"The targets cannot all be met together. The conflict involves {where}. {self.advice}"
                )

    def solve(self, start: Array, tol: float) -> Balanced:
        # Half the tolerance is left for the rounding of the pass that writes the result.
        solution = newton.solve(self, start, tol / 2)
        if (failed := ~(solution.gap <= tol / 2)).any():
            gaps = divide(np.abs(self.totals - self.design.gather(solution.sums["sums"])), self.scale, 0).max(axis=0)
            where = self.design.describe(np.flatnonzero(failed[self.owner] & ~(gaps <= tol / 2)))
            raise ConvergenceError(
                f"After {newton.MOST_PASSES} passes, {where} is still {solution.gap.max():.2g} from its targets, relative "
                f"to them, and `tol` is {tol:g}. They may be at the very edge of what can be reached. Raise `tol`. {self.advice}"
            )
        return Balanced(solution.x, solution.sums["sums"])

    def by_problem(self, by_cell: Array) -> Array:
        return max_by(self.cell_owner, by_cell, self.size)
