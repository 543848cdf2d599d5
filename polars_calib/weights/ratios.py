"""Finds the ratio of new weight to old weight in each cell."""

import numpy as np

from polars_calib.arrays import Array, Sums, divide, sum_by
from polars_calib.errors import InfeasibleError
from polars_calib.solver.balancing import Balancing, Curvature
from polars_calib.solver.design import Design

_ADVICE = "Merge sparse levels, or widen `bounds` if there are any."


class Ratios(Balancing):
    """Minimises the entropy distance to the old weights. A cell's ratio is exp(its shifts), cut off at the bounds."""

    def __init__(self, design: Design, totals: Array, weight: Array, bounds: tuple[float, float]) -> None:
        super().__init__(design, totals)
        self._weight = weight
        self._low, self._high = bounds

    def run(self, tol: float) -> Array:
        weight, totals = self.design.gather(self._weight), self.totals[0]
        needed = np.where(totals > 0, divide(totals, weight, np.inf), np.where(weight > 0, 0, self._low))
        empty = np.flatnonzero(needed == np.inf)
        if len(empty):
            raise InfeasibleError(
                f"The rows of {self.design.describe(empty)} have no weight, but their total is above 0."
            )
        outside = np.flatnonzero((needed < self._low * (1 - tol)) | (needed > self._high * (1 + tol)))
        if len(outside):
            raise InfeasibleError(
                f"The weights of {self.design.describe(outside)} must change by a factor of {needed[outside[0]]:.6g} "
                f"on average, which is outside `bounds` ({self._low:g}, {self._high:g}). {_ADVICE}"
            )
        return self._ratio(self.solve(self.start(self._weight[None]), tol).shifts)

    def advice(self, direction: Array, involved: Array) -> str:
        return _ADVICE

    def _ratio(self, x: Array) -> Array:
        return np.clip(np.exp(np.minimum(self.design.spread(x[0]), 600)), self._low, self._high)

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        ratio = self._ratio(x)
        sums = (self._weight * ratio)[None]
        return {"sums": sums, "slope": sums * ((ratio > self._low) & (ratio < self._high))}

    def curvature(self, x: Array, sums: Sums) -> Curvature:
        diagonal = self.design.gather(sums["slope"])
        if self.design.single:
            return Curvature(diagonal)
        return Curvature.of_contrasts(diagonal, np.eye(1), sums["slope"])

    def descends(self, x: Array, step: Array, reach: Array, promised: Array) -> Array:
        """Bounds put corners in the curvature, so here the function's rise above its tangent is worked out."""
        before, after = self._ratio(x), self._ratio(x + step)
        with np.errstate(all="ignore"):
            inside = np.log(after / before)
            beyond = self.design.spread(x[0] + step[0]) - np.log(after)
            clipped = (after == self._low) | (after == self._high)
            rise = before * (np.expm1(inside) - inside) + np.where(clipped, (after - before) * beyond, 0)
            rise = np.where(after == before, 0, self._weight * rise)
        return sum_by(self.cell_owner, rise, self.size) <= 0.9 * promised

    def reach(self, step: Array) -> Array:
        return self.by_problem(np.abs(self.design.spread(step[0])))

    def most(self, direction: Array, active: Array) -> Array:
        # No cell can outweigh a level that it is part of.
        ceiling = np.min([self.totals[0, m.span][m.of_cell] for m in self.design.margins], axis=0)
        if self._high < np.inf:
            ceiling = np.minimum(ceiling, self._weight * self._high)
        pull = np.where(np.isfinite(direction[0]) & (self._weight > 0), direction[0], 0)
        return pull * np.where(pull > 0, ceiling, self._weight * self._low)
