"""`keep_order="name"`: that class is shifted against all the others, and they are raked within what is left."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.frames import Schema, each, hidden, renamed
from polars_calib.inputs.columns import Column
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.raking.class_totals import with_rest_shared
from polars_calib.raking.methods import RakeMethod, RakeSolution, SolverInput, series_of
from polars_calib.raking.shifting import centred, factors_of, scaled, shifted_probability
from polars_calib.solver import kernels
from polars_calib.solver.balancing import OutOfReach
from polars_calib.solver.blocks import Block
from polars_calib.solver.kernels import Factors, minus_max
from polars_calib.streaming.softmax import IN_LOGS, TOTAL
from polars_calib.streaming.transforms import result_name

_OTHERS, _KEPT = slice(-2), slice(-2, None)  # among the solver's variables
_KEPT_IN_LOGS, _NO_OTHER, _SHARE_LEFT = hidden("kept in logs"), hidden("no other"), hidden("share left")


@dataclass(frozen=True)
class OneOrder(RakeMethod):
    """The solver keeps the other classes, p of that class, and 1 - p.

    p is taken as it stands. Dividing a rounded row by its sum would already flip ranks. Rounding can also leave p
    below 1 with 0 for all the others, which then start out equal.
    """

    kept: int  # the class's place

    @property
    def _others(self) -> list[int]:
        return [place for place in range(len(self.classes.columns)) if place != self.kept]

    @property
    def columns_read(self) -> list[Column]:
        return [self.classes.columns[place] for place in [*self._others, self.kept, self.kept]]

    def prepare(self, values: Array) -> Array:
        variables = self.classes.floored_matrix(values)
        others, (p, complement) = variables[_OTHERS], variables[_KEPT]
        if self.classes.floor:
            np.minimum(p, 1 - self.classes.floor, out=p)
        np.subtract(1, p, out=complement)
        if others[0].min(initial=1) == 0:
            others[:, ~others.any(axis=0)] = np.finfo(float).eps
        return variables

    def before(self, sums: Sums) -> Array:
        return np.insert(sums["reached"][_OTHERS], self.kept, sums["reached"][_KEPT][0], axis=0)

    def solve(self, inputs: SolverInput) -> RakeSolution:
        kept_total = with_rest_shared(inputs.totals, self.before(inputs.rows.sums), inputs.weight)[self.kept]
        totals = np.stack([kept_total, self._total_left(inputs, kept_total)])
        labels = [self.labels[self.kept], f"1 - {self.labels[self.kept]}"]
        rows = inputs.rows.part(_KEPT)
        first = ClassShifts(rows, inputs.layout, totals, labels, inputs.tol / 2).run(None)
        shifts, after = self._rake_others(inputs, first.shifts, planned=totals[1], left=first.sums[1])
        return RakeSolution(
            parameters=np.insert(centred(shifts), self.kept, first.shifts[0] - first.shifts[1], axis=0),
            after=np.insert(after, self.kept, first.sums[0], axis=0),
        )

    def _total_left(self, inputs: SolverInput, kept_total: Array) -> Array:
        of_others = inputs.totals[self._others].sum(axis=0)  # more exact than a difference, where all are known
        return np.where(np.isnan(of_others), np.maximum(inputs.weight - kept_total, 0), of_others)

    def _rake_others(
        self, inputs: SolverInput, kept_shifts: Array, *, planned: Array, left: Array
    ) -> tuple[Array, Array]:
        if len(self._others) == 1:
            return np.zeros((1, inputs.layout.n_levels)), left[None]
        rows = inputs.rows.view(partial(_within_what_is_left, Factors.of(kept_shifts)), kernels.add_unshifted)
        totals = inputs.totals[self._others] * divide(rows.sums["weight"], planned)
        labels = [self.labels[place] for place in self._others]
        try:
            return ClassShifts(rows, inputs.layout, totals, labels, inputs.tol / 2).run(None)
        except OutOfReach as error:
            kept = self.labels[self.kept]
            raise OutOfReach(
                f"With the order on {kept} kept, the other classes cannot meet their targets; without `keep_order` "
                f"they may. The weight here is what {kept} leaves. {error}",
                error.levels,
            ) from None

    @property
    def schema(self) -> Schema:
        return {
            **dict.fromkeys(self.classes.names("factor"), pl.Float64()),
            IN_LOGS: pl.Boolean(),
            _KEPT_IN_LOGS: pl.Boolean(),
        }

    def table(self, parameters: Array) -> list[pl.Series]:
        kept_factor, kept_in_logs = factors_of(parameters[[self.kept]])
        factors, in_logs = factors_of(minus_max(parameters[self._others]))
        columns = series_of(self.classes.names("factor"), np.insert(factors, self.kept, kept_factor[0], axis=0))
        return [*columns, pl.Series(IN_LOGS, in_logs), pl.Series(_KEPT_IN_LOGS, kept_in_logs)]

    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        classes = self.classes
        p = pl.col(classes.names("given")[self.kept])
        if classes.floor:
            p = p.clip(classes.floor, 1 - classes.floor)
        q = shifted_probability(p, pl.col(classes.names("factor")[self.kept]), in_logs=pl.col(_KEPT_IN_LOGS))
        rows = self._with_others_scaled(rows.with_columns(classes.given))
        rows = rows.with_columns(q.alias(result_name(self.kept)))

        left, total = 1 - pl.col(result_name(self.kept)), pl.col(TOTAL)
        share_left = pl.when(left == 0).then(0 * total).otherwise(left / total)
        rows = rows.with_columns(share_left.alias(_SHARE_LEFT))
        rows = rows.with_columns(each(self._of_others("result")) * pl.col(_SHARE_LEFT))
        return self._result_or_given(rows, pl.col(_SHARE_LEFT).is_finite(), each(classes.names("result")))

    def _with_others_scaled(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        given, starts = self._of_others("given"), self._of_others("start")
        others = each(given)
        if self.classes.floor:
            others = others.clip(self.classes.floor, 1)
        rows = rows.with_columns((pl.sum_horizontal(others, ignore_nulls=False) == 0).alias(_NO_OTHER))
        rows = rows.with_columns(renamed(pl.when(_NO_OTHER).then(others + 1).otherwise(others), given, starts))
        factors = each(self._of_others("factor"))
        return scaled(rows, each(starts), factors, names=starts, results=self._of_others("result"))

    def _of_others(self, role: str) -> list[str]:
        names = self.classes.names(role)
        return [names[place] for place in self._others]


def _within_what_is_left(kept_factors: Factors, block: Block) -> Block:
    """The other classes, with each row weighted by what the kept class leaves them."""
    left = kernels.last_class(block._replace(values=block.values[_KEPT]), kept_factors)
    return block._replace(values=block.values[_OTHERS], weight=times(left, block.weight))
