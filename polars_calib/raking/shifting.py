"""The logit shift: multiply each class by its factor, and divide by the row's total."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.frames import Schema, each
from polars_calib.inputs.columns import names_of
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.raking.methods import RakeMethod, RakeSolution, SolverInput, series_of
from polars_calib.solver import kernels
from polars_calib.solver.blocks import Block
from polars_calib.solver.kernels import minus_max
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.softmax import IN_LOGS, TOTAL, with_exponentials
from polars_calib.streaming.transforms import result_name
from polars_calib.text import listing

LARGEST_PLAIN_SHIFT = 200  # past this, the exponential of a shift could overflow or hide a small probability


def factor_of(shift: pl.Expr, *, in_logs: pl.Expr) -> pl.Expr:
    """What multiplies the odds. Where that would be too large, it stays `in_logs`: the shift itself."""
    return pl.when(in_logs).then(shift).otherwise(shift.exp())


def factors_of(shifts: Array) -> tuple[Array, Array]:
    """`factor_of` for an array of classes by levels. Also gives the levels that stay in logs."""
    in_logs = needs_logs(shifts)
    return np.exp(shifts, out=shifts.copy(), where=~in_logs), in_logs


def needs_logs(shifts: Array, margins: int = 1) -> Array:
    return np.asarray(np.abs(shifts).max(axis=0) > LARGEST_PLAIN_SHIFT / margins)


def shifted_probability(p: pl.Expr, factor: pl.Expr, *, in_logs: pl.Expr) -> pl.Expr:
    """Shift the log odds, or give NaN where that rules the row out. Each step is monotonic, so no ranks flip."""
    odds_against = (1 - p) / p / factor
    in_logarithms = ((1 - p).log() - p.log() - factor).exp()
    return 1 / (1 + pl.when(in_logs).then(in_logarithms).otherwise(odds_against))


def scaled(
    rows: pl.LazyFrame, probabilities: pl.Expr, factors: pl.Expr, *, names: Sequence[str], results: Sequence[str]
) -> pl.LazyFrame:
    """Add each probability times its factor, and their `TOTAL`, which is 0 where the shifts rule a row out."""
    logs = probabilities.log() + factors
    return with_exponentials(rows, logs, names=names, results=results, plain=probabilities * factors)


def centred(shifts: Array) -> Array:
    """Each level's finite shifts then average 0."""
    finite = np.isfinite(shifts)
    return shifts - divide(np.where(finite, shifts, 0).sum(axis=0), finite.sum(axis=0), 0)


@dataclass(frozen=True)
class LogitShift(RakeMethod):
    """The solver sees the classes that have targets, and all the others pooled as one more."""

    untargeted: int = 0  # how many of the last columns have no target

    @property
    def labels(self) -> list[str]:
        if not self.untargeted:
            return super().labels
        return [*super().labels[: -self.untargeted], listing(names_of(self.classes.columns[-self.untargeted :]))]

    def prepare(self, values: Array) -> Array:
        values = super().prepare(values)
        if self.untargeted < 2:
            return values
        return np.vstack([values[: -self.untargeted], values[-self.untargeted :].sum(axis=0)])

    def add_first_sums(self, block: Block, running: RunningSums, n_cells: int) -> None:
        kernels.add_for_start(block, running, n_cells)

    def solve(self, inputs: SolverInput) -> RakeSolution:
        problem = ClassShifts(inputs.rows, inputs.layout, inputs.totals, self.labels, inputs.tol)
        shifts, after = problem.run(inputs.steps)
        return RakeSolution(self._of_columns(problem.centre_later_margins(shifts, inputs.weight)), after)

    def _of_columns(self, shifts: Array) -> Array:
        """The shift of each class column: against the pooled rest where there is one, else around 0."""
        if self.classes.binary:
            return shifts[:1] - shifts[1:]
        shifts = centred(shifts)
        if self.untargeted:
            shifts -= np.where(np.isfinite(shifts[-1]), shifts[-1], 0)
        return shifts[np.minimum(np.arange(len(self.classes.columns)), len(shifts) - 1)]

    @property
    def schema(self) -> Schema:
        return {**dict.fromkeys(self.classes.names("factor"), pl.Float64()), IN_LOGS: pl.Boolean()}

    def table(self, parameters: Array) -> list[pl.Series]:
        factors, in_logs = factors_of(self.relative(parameters))
        return [*series_of(self.classes.names("factor"), factors), pl.Series(IN_LOGS, in_logs)]

    def relative(self, shifts: Array) -> Array:
        """Only the differences between classes matter, so the largest shift becomes 0."""
        return shifts if self.classes.binary else minus_max(shifts)

    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        classes = self.classes
        rows = rows.with_columns(classes.given)
        factors = each(classes.names("factor"))
        results = classes.names("result")
        if classes.binary:
            result = pl.col(result_name(0))
            rows = rows.with_columns(
                shifted_probability(classes.floored, factors, in_logs=pl.col(IN_LOGS)).alias(results[0])
            )
            return self._result_or_given(rows, result.is_not_nan(), result)
        rows = scaled(rows, classes.floored, factors, names=classes.names("given"), results=results)
        return self._result_or_given(rows, pl.col(TOTAL) > 0, each(results) / pl.col(TOTAL))
