"""Finds the ratio of new weight to old weight in each cell.

The solver's rows have three variables: an old weight, and the least and the most that it may become. A row may stand
for several alike, as a whole cell does unless its rows have different limits.
"""

from functools import cached_property, partial

import numpy as np

from polars_calib.arrays import Array, Sums, sum_by, times
from polars_calib.errors import InfeasibleError
from polars_calib.solver.balancing import Balancing, Curvature, OutOfReach
from polars_calib.solver.blocks import Block
from polars_calib.solver.layout import MarginLayout
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums

LARGEST_SHIFT = 600  # whose exponential is still finite


def ratio_of(shift: Array) -> Array:
    return np.exp(np.minimum(shift, LARGEST_SHIFT))


def new_weights(ratio: Array, block: Block) -> Array:
    old, least, most = block.values
    return np.minimum(np.maximum(old * block.per_row(ratio), least), most)


def add_limits(block: Block, running: RunningSums, n_cells: int) -> None:
    """The first sums that `Ratios` needs."""
    _, least, most = block.values
    block.add(running, "limits", times(block.values, block.weight), n_cells)
    block.add(running, "contradictions", (least > most) * 1.0, n_cells)


def _add_new(ratio: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    _, least, most = block.values
    new = new_weights(ratio, block)
    sums = times(new, block.weight)
    block.add(running, "reached", sums, n_cells)
    block.add(running, "unclipped", sums * ((new > least) & (new < most)), n_cells)


@np.errstate(all="ignore")
def _add_rise(ratio: Array, later_shift: Array, block: Block, running: RunningSums, n_cells: int) -> None:
    old, least, most = block.values
    before, after = new_weights(ratio, block), new_weights(ratio_of(later_shift), block)
    inside = np.log(after / before)
    beyond = block.per_row(later_shift) - np.log(after / old)
    clipped = (after == least) | (after == most)
    rise = before * (np.expm1(inside) - inside) + np.where(clipped, (after - before) * beyond, 0)
    block.add(running, "rise", times(np.where(after == before, 0, rise), block.weight), n_cells)


class Ratios(Balancing):
    """Minimises the entropy distance to the old weights. A new weight is the old times exp(shifts), within limits."""

    def __init__(self, layout: MarginLayout, totals: Array, rows: Rows) -> None:
        super().__init__(layout, totals[None])
        self._rows = rows
        self._old, self._least, self._most = rows.sums["limits"]

    def run(self, tol: float) -> Array:
        """The shifts, by level."""
        totals = self.totals[0]
        empty = np.flatnonzero((totals > 0) & (self.layout.sum_by_level(self._old) == 0))
        if len(empty):
            raise InfeasibleError(
                f"The rows of {self.layout.describe(empty)} have no weight, but their total is above 0."
            )
        least, most = self.layout.sum_by_level(self._least), self.layout.sum_by_level(self._most)
        outside = np.flatnonzero((totals < least * (1 - tol)) | (totals > most * (1 + tol)))
        if len(outside):
            first = outside[0]
            raise OutOfReach(
                f"The total of {self.layout.describe(outside[:1])} is {totals[first]:.6g}, but its weights can sum "
                f"only to between {least[first]:.6g} and {most[first]:.6g}.",
                outside,
            )
        return self.solve(self.start(self._old[None]), tol).shifts[0]

    def advice(self, direction: Array, involved: Array) -> str:
        return "Merge sparse levels."

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        sums = self._rows.sum(partial(_add_new, ratio_of(self.layout.sum_by_cell(x[0]))))
        return {name: values[None] for name, values in sums.items()}

    def curvature(self, x: Array, sums: Sums) -> Curvature:
        diagonal = self.layout.sum_by_level(sums["unclipped"])
        if self.layout.single:
            return Curvature(diagonal)
        return Curvature.of_contrasts(diagonal, np.eye(1), sums["unclipped"])

    def descends(self, x: Array, step: Array, length: Array, promised: Array) -> Array:
        """Limits put corners in the curvature, so then the function's rise above its tangent is worked out."""
        if not self._is_limited and (length <= 1).all():
            return np.ones(self.n_problems, bool)
        kernel = partial(_add_rise, ratio_of(self.layout.sum_by_cell(x[0])), self.layout.sum_by_cell(x[0] + step[0]))
        return sum_by(self.problem_of_cell, self._rows.sum(kernel)["rise"], self.n_problems) <= 0.9 * promised

    @cached_property
    def _is_limited(self) -> bool:
        return bool(self._least.any() or (np.isfinite(self._most) & (self._old > 0)).any())

    def step_length(self, step: Array) -> Array:
        return self.by_problem(np.abs(self.layout.sum_by_cell(step[0])))

    def most_possible(self, direction: Array, active: Array) -> Array:
        # No cell can outweigh a level that it is part of.
        ceiling = np.min([self.totals[0, m.span][m.of_cell] for m in self.layout.margins], axis=0)
        pull = np.where(np.isfinite(direction[0]) & (self._old > 0), direction[0], 0)
        return pull * np.where(pull > 0, np.minimum(ceiling, self._most), self._least)
