"""Learns recalibration curves from outcomes."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, sum_by, times
from polars_calib.errors import ConvergenceError, InputError
from polars_calib.execution.groups import describe, sort_order, table
from polars_calib.execution.rows import Block, Reading, Rows
from polars_calib.execution.sources import Source
from polars_calib.execution.totals import Totals
from polars_calib.fitting import newton
from polars_calib.fitting.curves import PARAMETERS, features, logistic, softmax
from polars_calib.fitting.fit import Fit
from polars_calib.inputs.columns import Names, key_names, require_choice
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.scoring.counting import Counting
from polars_calib.scoring.losses import Brier
from polars_calib.scoring.schemes import Isotonic
from polars_calib.scoring.terms import Terms

TOL = 1e-9
OFFSET = 1000  # makes any feature positive, for running maxima that start at 0


def fit_recalibration(source: Source, forecasts: Forecasts, method: str, by: Names | None) -> Fit:
    require_choice(method, "method", PARAMETERS)
    if (method == "temperature") != (forecasts.labels is not None) or (
        not forecasts.labels and len(forecasts.columns) > 1
    ):
        raise InputError(
            '"temperature" takes a mapping from outcome label to column; the other methods take one column.'
        )
    forecasts = replace(forecasts.check(source.schema), skip_weightless=True)
    keys = key_names(source.schema, by, [*PARAMETERS[method], *forecasts.columns, "rows", "weight", "smoothed"])
    fitted, diagnostics = (_isotonic if method == "isotonic" else partial(_parametric, method))(source, forecasts, keys)
    if fitted.is_empty():
        raise InputError("There is nothing to fit: no row has a forecast, an outcome and a weight above 0.")
    return Fit(method, forecasts.columns, [keys], fitted, diagnostics)


def _diagnostics(keys: pl.DataFrame, rows: Array, weight: Array, smoothed: Array) -> tuple[Array, pl.DataFrame]:
    """The groups that had rows to fit, in order, and their table."""
    order = sort_order(keys)
    order = order[rows[order] > 0]
    return order, table(
        keys, order, {"rows": rows[order].astype(np.int64), "weight": weight[order], "smoothed": smoothed[order]}
    )


def _isotonic(source: Source, forecasts: Forecasts, by: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    counted = Counting(source.schema, forecasts, by, Isotonic(), Terms(Brier())).run(source)
    cells, size = counted.cells[0], counted.keys.height
    block = np.repeat(np.arange(len(cells.group)), 2)
    knots = np.column_stack([cells.lower, cells.upper]).ravel()
    kept = np.flatnonzero(np.column_stack([cells.lower >= 0, cells.upper > cells.lower]).ravel())
    kept = kept[np.argsort(np.argsort(sort_order(counted.keys))[cells.group[block[kept]]], kind="stable")]
    rate = np.minimum(cells.sums["wy"] / cells.sums["w"], 1)
    fitted = table(counted.keys, cells.group[block[kept]], {"forecast": knots[kept], "calibrated": rate[block[kept]]})
    rows, weight = (sum_by(cells.group, cells.sums[name], size) for name in ("n", "w"))
    return fitted, _diagnostics(counted.keys, rows, weight, np.zeros(size, bool))[1]


def _parametric(method: str, source: Source, forecasts: Forecasts, by: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    kind = _Temperature if method == "temperature" else _Logistic
    with source.hold(
        Reading(
            source.schema, by, forecasts.inputs, partial(_read, method, forecasts), kind.survey, len(forecasts.columns)
        )
    ) as rows:
        forecasts.check_labels(rows.survey.seen)
        x, smoothed = (
            kind(rows).fit()
            if rows.survey.sums["rows"].any()
            else (np.zeros((len(PARAMETERS[method]), 0)), np.zeros(rows.survey.keys.height, bool))
        )
    keys, sums, _ = rows.survey
    order, diagnostics = _diagnostics(keys, sums["rows"], sums["weight"], smoothed)
    values = divide(np.ones_like(x), x, np.inf) if method == "temperature" else x
    return table(keys, order, dict(zip(PARAMETERS[method], values[:, order], strict=True))), diagnostics


def _read(method: str, forecasts: Forecasts, frame: pl.DataFrame, cells: Array | None, seen: set[Any]) -> Block:
    """The features, and under them the outcome or, for several classes, the feature of the class that occurred."""
    batch = forecasts.read(frame, seen)
    x, last, unused = features(method, batch.p), batch.y, batch.missing[0]
    if forecasts.labels:
        last = np.where(batch.y, x, 0).sum(axis=0, keepdims=True)
        if (ruled_out := last[0] == -np.inf).any():  # no temperature lifts a 0, so these rows say nothing about it
            unused = ruled_out if unused is None else unused | ruled_out
    block = Block(np.concatenate([x, last]), batch.weight, cells)
    return block if unused is None else block.take(np.flatnonzero(~unused))


class _Likelihood(newton.Problem):
    """The log loss of a curve in each group. Groups where it has no minimum get smoothed outcomes."""

    slopes: slice  # the unknowns that may not be negative
    start: Array

    def __init__(self, rows: Rows) -> None:
        self.rows, self.sums, self.size = rows, rows.survey.sums, rows.survey.keys.height
        self.owner = self.cell_owner = np.arange(self.size)
        self.smoothed = np.zeros(self.size, bool)

    @abstractmethod
    def kernel(self, x: Array, curvature: bool) -> Any: ...

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        return self.rows.sum(self.kernel(x, curvature), active)

    @property
    def as_counts(self) -> Array:
        """Smoothing reads weights as counts. This lifts those that average under 1, which would smooth too much."""
        return np.maximum(divide(self.sums["rows"], self.sums["weight"], 1), 1)

    def fit(self) -> tuple[Array, Array]:
        allowed = self.free.copy()
        solution = self._constrained(self.start.copy(), most_passes=60)
        # Where the outcomes can be separated, the curve grows ever steeper and the steps never get shorter.
        unsettled = ~(solution.gap <= TOL) | (solution.last_reach > 0.1)
        if (endless := ~self.smoothed & unsettled & (self.reach(solution.x) > 12)).any() or (solution.gap > TOL).any():
            self.smoothed |= endless
            self.free = np.where(endless, allowed, self.free)
            solution = self._constrained(np.where(endless, self.start, solution.x), newton.MOST_PASSES)
        if len(failed := np.flatnonzero(~(solution.gap <= TOL))):
            where = describe(self.rows.survey.keys, failed)
            raise ConvergenceError(f'The recalibration of {where} did not converge. Try method="isotonic".')
        return solution.x, self.smoothed

    def _constrained(self, x: Array, most_passes: int) -> newton.Solution:
        """Solve, then fix each group's most negative slope at 0 and solve it again, until none is negative."""
        solution = newton.solve(self, x, TOL, most_passes)
        while (again := (solution.x[self.slopes] < 0).any(axis=0)).any():
            slopes, x = solution.x[self.slopes], np.where(again, self.start, solution.x)
            self.free[self.slopes] &= ~(again & (slopes == slopes.min(axis=0)))
            x[self.slopes] *= self.free[self.slopes] | ~again
            kept, solution = solution.last_reach, newton.solve(self, x, TOL, most_passes)
            solution = solution._replace(last_reach=np.where(again, solution.last_reach, kept))
        return solution


class _Logistic(_Likelihood):
    """Logistic regression on one feature (logistic) or two (beta)."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        count = len(self.sums["max_high"])
        self.ends = np.stack([OFFSET - self.sums["max_low"], self.sums["max_high"] - OFFSET])
        self.start = np.concatenate([np.zeros((1, self.size)), np.ones((count, self.size))])
        self.slopes = slice(1, None) if count == 2 else slice(0)
        # One distinct forecast says nothing about the slope.
        varied = (self.ends[1] - self.ends[0]).sum(axis=0) > 1e-9
        self.free = np.stack([self.sums["rows"] > 0, *[varied] * count])
        self.smoothed = (self.sums["events"] == 0) | (self.sums["others"] == 0)

    @staticmethod
    def survey(block: Block, totals: Totals, size: int) -> None:
        x, y = block.values[:-1], block.values[-1]
        totals.add("events", block.cells, times(y, block.weight), size)
        totals.add("others", block.cells, times(1 - y, block.weight), size)
        totals.raise_to("max_high", block.cells, OFFSET + x, size)
        totals.raise_to("max_low", block.cells, OFFSET - x, size)

    def kernel(self, x: Array, curvature: bool) -> Any:
        others, events = (self.sums[name] * self.as_counts for name in ("others", "events"))
        low, high = 1 / (others + 2), 1 - 1 / (events + 2)  # Platt's targets
        targets = np.where(self.smoothed, np.stack([low, high - low]), [[0], [1]]) if self.smoothed.any() else None
        return partial(_logistic_sums, x, targets, curvature)

    def model(self, x: Array, sums: Sums) -> newton.Model:
        count = len(x)
        curvature = np.array([[sums[f"{min(i, j)},{max(i, j)}"] for j in range(count)] for i in range(count)])
        rarer = np.minimum(self.sums["events"], self.sums["others"]) + 1e-4 * self.sums["weight"]
        scale = rarer * np.concatenate([np.ones((1, self.size)), np.abs(self.ends).max(axis=0)])
        return newton.Model(np.array([sums[str(i)] for i in range(count)]), scale, curvature)

    def reach(self, step: Array) -> Array:
        low, high = self.ends
        # Beta's two features both rise with the forecast, so its change can peak in between, near one half.
        probes = [low, high] if len(low) == 1 else [low, high, np.clip([[-np.log(2)], [np.log(2)]], low, high)]
        return np.max([np.abs(step[0] + (step[1:] * probe).sum(axis=0)) for probe in probes], axis=0)


def _logistic_sums(x: Array, targets: Array | None, curvature: bool, block: Block, totals: Totals, size: int) -> None:
    columns, y = [None, *block.values[:-1]], block.values[-1]
    q = logistic(block.per_row(x), block.values[:-1])
    if targets is not None:
        low, span = block.per_row(targets)
        y = low + span * y
    error = times(y - q, block.weight)
    variance = times(q * (1 - q), block.weight) if curvature else q
    for i, column in enumerate(columns):
        totals.add(str(i), block.cells, times(error, column), size)
        if curvature:
            weighted = times(variance, column)
            for j in range(i, len(columns)):
                totals.add(f"{i},{j}", block.cells, times(weighted, columns[j]), size)


class _Temperature(_Likelihood):
    """One power for all classes: the inverse of the temperature."""

    slopes = slice(None)

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.start, self.free = np.ones((1, self.size)), (self.sums["max_range"] > 1e-9)[None]

    @staticmethod
    def survey(block: Block, totals: Totals, size: int) -> None:
        totals.raise_to(
            "max_range", block.cells, -block.values.min(axis=0, where=block.values > -np.inf, initial=0), size
        )

    def kernel(self, x: Array, curvature: bool) -> Any:
        return partial(_temperature_sums, x, self.smoothed / (self.sums["weight"] * self.as_counts + 2))

    def model(self, x: Array, sums: Sums) -> newton.Model:
        return newton.Model(sums["error"][None], self.sums["weight"][None], sums["variance"][None])

    def reach(self, step: Array) -> Array:
        return np.abs(step[0]) * self.sums["max_range"]


def _temperature_sums(x: Array, smoothing: Array, block: Block, totals: Totals, size: int) -> None:
    logs, occurred = block.values[:-1], block.values[-1]
    weighted, possible = softmax(block.per_row(x), logs), logs > -np.inf
    logs = logs if possible.all() else np.where(possible, logs, 0)
    if smoothing.any():
        occurred = occurred + block.per_row(smoothing) * (logs.sum(axis=0) / possible.sum(axis=0) - occurred)
    weighted *= logs
    expected = weighted.sum(axis=0)
    totals.add("error", block.cells, times(occurred - expected, block.weight), size)
    totals.add("variance", block.cells, times(np.einsum("jn,jn->n", weighted, logs) - expected**2, block.weight), size)
