"""Solved weights, and the fit that is made from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, Sums, divide, max_by
from polars_calib.inputs.columns import Column, formulas_of, names_of
from polars_calib.intervals import effective_size
from polars_calib.keys import keyed_table, sort_order
from polars_calib.storage.fits import FitRecord
from polars_calib.weights.shares import DIAGNOSTICS
from polars_calib.weights.solving import WeightSolver


@dataclass(frozen=True, kw_only=True)
class SolvedWeights:
    solver: WeightSolver
    shifts: Array  # by level
    rows: Array  # by cell
    keys: list[Column]
    old: list[Column]  # the design weight, if there is one
    alias: str

    @cached_property
    def new_sums(self) -> Sums:
        return self.solver.new_sums(self.shifts)

    def record(self) -> FitRecord:
        population, (low, high) = self.solver.population, self.solver.bounds
        return FitRecord(
            method="weights",
            columns=names_of(self.old),
            margins=[levels.keys.columns for levels in population.layout.margins],
            table=population.layout.table(self._by_level()),
            diagnostics=keyed_table(population.groups.keys, *self._by_group()),
            options={
                "alias": self.alias,
                "by": population.groups.keys.columns,
                "bounds": [low, high if high < np.inf else None],
            },
            formulas=formulas_of([*self.old, *self.keys]),
        )

    def _by_level(self) -> dict[str, Array]:
        population, old = self.solver.population, self.solver.old_weights.weight
        group, sum_by_level = population.group_of_level, population.layout.sum_by_level
        group_weight = population.group_weight[group]
        columns = {"shift": self.shifts}
        if self.solver.trim.given:
            columns["lowest"], columns["highest"] = self.solver.trim_limits[:, group]
        return columns | {
            "before": divide(sum_by_level(old), population.by_group(old)[group]),
            "after": divide(sum_by_level(self.new_sums["reached"]), group_weight),
            "target": divide(population.totals, group_weight),
            "group_weight": group_weight,
        }

    def _by_group(self) -> tuple[Array, dict[str, Array]]:
        population, count = self.solver.population, self.solver.count
        groups, used = population.groups, count > 0
        n = population.by_group(count)
        weight, squares = (population.by_group(self.new_sums[name]) for name in ("reached", "squares"))
        effective_n = effective_size(weight, squares)
        least = -max_by(groups.of_cell[used], -self.new_sums["least"][used], len(n))
        largest = max_by(groups.of_cell[used], self.new_sums["largest"][used], len(n))
        values = [n.astype(np.int64), effective_n, n / effective_n, *np.where(n > 0, [least, largest], np.nan)]
        order = sort_order(groups.keys)
        return order, {name: column[order] for name, column in zip(DIAGNOSTICS, values, strict=True)}
