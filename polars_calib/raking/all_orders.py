"""`keep_order=True`: q = target + slope (m - mean of m), with the largest slope up to 1 that keeps q in [0, 1]."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.frames import Schema, each, hidden, renamed
from polars_calib.raking.class_totals import with_rest_shared
from polars_calib.raking.methods import RakeMethod, RakeSolution, SolverInput, series_of
from polars_calib.solver.blocks import Block
from polars_calib.streaming.running_sums import RunningSums

SLOPE = "slope"
ROUNDING = 1e-13  # a row this near to the mean, or this far outside [0, 1], is so by rounding alone
_SLOPE, _OUTSIDE, _RESCALE = hidden(SLOPE), hidden("outside"), hidden("rescale")


@dataclass(frozen=True)
class AllOrders(RakeMethod):
    """The parameters are each class's intercept, and the slope that they share."""

    one_pass = True

    def add_first_sums(self, block: Block, running: RunningSums, n_cells: int) -> None:
        super().add_first_sums(block, running, n_cells)
        running.add_extreme("min_values", block.cells, block.values, n_cells)
        running.add_extreme("max_values", block.cells, block.values, n_cells)

    @property
    def parameters(self) -> list[str]:
        return [*super().parameters, SLOPE]

    def solve(self, inputs: SolverInput) -> RakeSolution:
        sums, weight = inputs.rows.sums, inputs.weight
        totals = with_rest_shared(inputs.totals, sums["reached"], weight)
        target, mean = divide(totals, weight), divide(sums["reached"], weight)
        least, most = sums["min_values"], sums["max_values"]
        reach = np.concatenate([mean - least, most - mean])
        room = np.concatenate([target, 1 - target])
        slope = np.where(reach > ROUNDING, divide(room, reach), 1).min(axis=0).clip(0, 1)
        intercepts = (target - slope * mean)[: len(self.classes.columns)]
        return RakeSolution(np.vstack([intercepts, slope]), after=np.where(np.isnan(totals), sums["reached"], totals))

    @property
    def _names(self) -> list[str]:
        return [*self.classes.names("intercept"), _SLOPE]

    @property
    def schema(self) -> Schema:
        return dict.fromkeys(self._names, pl.Float64())

    def table(self, parameters: Array) -> list[pl.Series]:
        return series_of(self._names, parameters)

    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Only a row that the fit never saw can leave [0, 1]. It is cut off there, and scaled back to its sum."""
        given, results = self.classes.names("given"), self.classes.names("result")
        line = each(given) * pl.col(_SLOPE) + each(self.classes.names("intercept"))
        rows = rows.with_columns(self.classes.given).with_columns(renamed(line, given, results))

        q = each(results)
        inside = q.clip(0, 1)
        rows = rows.with_columns(pl.any_horizontal(~q.is_between(0, 1)).alias(_OUTSIDE))
        if not self.classes.binary:
            rescale = pl.sum_horizontal(q) / pl.sum_horizontal(q.clip(lower_bound=0))
            is_beyond = pl.min_horizontal(q) < -2 * ROUNDING
            rescale = pl.when(_OUTSIDE).then(pl.when(is_beyond).then(rescale).otherwise(1.0))
            rows = rows.with_columns(rescale.alias(_RESCALE))
            inside = (q * pl.col(_RESCALE)).clip(0, 1)
        has_result = pl.when(pl.all_horizontal(q.is_not_null())).then(True)
        return self._result_or_given(rows, has_result, pl.when(_OUTSIDE).then(inside).otherwise(q))
