"""Recalibration curves: their form, and how a fitted one is applied, as a join and expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts
from polars_calib.frames import Schema, each, floats, frame_of, hidden, hidden_names, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, each_as_floats
from polars_calib.inputs.guard import guard
from polars_calib.keys import distinct
from polars_calib.storage.fits import FitRecord, changed_columns, key_columns
from polars_calib.streaming.joining import join_table, must_be_in_fit, stored_table
from polars_calib.streaming.skips import logging_once
from polars_calib.streaming.softmax import TOTAL, with_exponentials
from polars_calib.streaming.transforms import Transform, outputs_for, result_name

EDGE = 1e-15  # how far inside (0, 1) a certain forecast is taken to be, so that its logarithm is finite
PARAMETERS = {
    "isotonic": ["forecast", "calibrated"],
    "logistic": ["intercept", "slope"],
    "beta": ["intercept", "a", "b"],
    "temperature": ["temperature"],
    "vector": ["temperature", "bias"],  # for each class
}
LIMITS = ["least_result", "most_result"]  # further parameters, which a fit has only if some curve is steep
NOTHING_TO_FIT = "There is nothing to fit: no row has a forecast, an outcome and a weight above 0."
MULTICLASS = ["temperature", "vector"]
_GROUP, _PIECE, _KEPT = hidden("group"), hidden("piece"), hidden("kept")
_GIVEN_OVERALL = "Given the overall curve: rows in groups that the pooled fit never saw."

type Curve = Callable[[Sequence[Column], pl.LazyFrame], pl.LazyFrame]  # adds the results for these columns


def features(method: str, p: pl.Expr) -> list[pl.Expr]:
    """What the log odds of a logistic or beta curve are linear in."""
    for_event, against = _at_least(p, EDGE), _at_least(1 - p, EDGE)
    if method == "logistic":
        return [(for_event / against).log()]
    return [for_event.log(), -against.log()]


def _at_least(values: pl.Expr, least: float) -> pl.Expr:
    return pl.when(values < least).then(least).otherwise(values)  # faster than `clip` where no row needs it


def parameter_names(method: str, columns: Sequence[str]) -> list[str]:
    if method == "vector":
        return [f"{name}_{parameter}" for parameter in PARAMETERS[method] for name in columns]
    return PARAMETERS[method]


def stored_parameters(fit: FitRecord) -> list[str]:
    """The `parameter_names`, and after them the `LIMITS` if this fit has them."""
    names = parameter_names(fit.method, fit.columns)
    return [*names, *LIMITS] if has_limits(fit) else names


def has_limits(fit: FitRecord) -> bool:
    return all(name in fit.table.columns and name not in fit.by for name in LIMITS)


def _parameters(count: int) -> list[pl.Expr]:
    return [pl.col(name) for name in hidden_names("parameter", count)]


def _logistic(method: str, columns: Sequence[Column], rows: pl.LazyFrame) -> pl.LazyFrame:
    log_odds, *slopes = _parameters(len(PARAMETERS[method]))
    for slope, feature in zip(slopes, features(method, rules.clipped(columns[0].floats)), strict=True):
        log_odds = log_odds + slope * feature
    against = (-_at_least(log_odds, -700)).exp()  # so that the result is never exactly 0
    return rows.with_columns((1 / (1 + against)).alias(result_name(0)))


def _scaled(method: str, columns: Sequence[Column], rows: pl.LazyFrame) -> pl.LazyFrame:
    """The softmax of log p / temperature + bias. A 0 stays 0."""
    names = hidden_names("result", len(columns))
    results = each(names)
    if method == "vector":
        parameters = hidden_names("parameter", 2 * len(columns))
        line = results / each(parameters[: len(columns)]) + each(parameters[len(columns) :])
    else:
        line = results / _parameters(1)[0]
    rows = rows.with_columns(column.log.alias(name) for column, name in zip(columns, names, strict=True))
    rows = rows.with_columns(pl.when(results == -np.inf).then(results).otherwise(line))
    return with_exponentials(rows, results, names=names, results=names).with_columns(results / pl.col(TOTAL))


def _limited(rows: pl.LazyFrame, columns: Sequence[Column], least: pl.Expr, most: pl.Expr) -> pl.LazyFrame:
    """Keep the results within a steep curve's limits. A class that had no chance still gets none."""
    if len(columns) == 1:
        return rows.with_columns(pl.col(result_name(0)).clip(least, most))
    return _lifted(rows, [least * (column.log > -np.inf) for column in columns])


def _floored(rows: pl.LazyFrame, classes: int, floor: float) -> pl.LazyFrame:
    if classes == 1:
        return rows.with_columns(pl.col(result_name(0)).clip(floor, 1 - floor))
    return _lifted(rows, [pl.lit(floor, pl.Float64)] * classes)


def _lifted(rows: pl.LazyFrame, floors: Sequence[pl.Expr]) -> pl.LazyFrame:
    """Lift each class to its floor. The others pay for that, in proportion to what they have above theirs."""
    names = hidden_names("result", len(floors))
    rows = rows.with_columns((pl.col(name) - floor).clip(0) for name, floor in zip(names, floors, strict=True))
    kept = ((1 - pl.sum_horizontal(floors)) / pl.sum_horizontal(each(names))).fill_nan(0)
    rows = rows.with_columns(kept.alias(_KEPT))
    return rows.with_columns(pl.col(name) * pl.col(_KEPT) + floor for name, floor in zip(names, floors, strict=True))


class _Lines:
    """Straight lines between each group's knots, and level beyond them."""

    def __init__(self, table: pl.DataFrame, group: Array) -> None:
        knots, values = (floats(table[name]) for name in PARAMETERS["isotonic"])
        first = run_starts(group)
        is_last = np.append(group[1:] != group[:-1], True)
        following = np.where(is_last, np.arange(len(knots)), np.arange(len(knots)) + 1)
        self._pieces = pl.DataFrame(
            {
                _PIECE: np.arange(len(knots), dtype=np.uint32),
                hidden("start"): knots,
                hidden("width"): np.maximum(knots[following] - knots, 1e-300),
                hidden("low"): values,
                hidden("high"): values[following],
            }
        )
        # One search serves all groups: among all knots for a rank, and then among the pairs of group and rank.
        self._all_knots = np.unique(knots)
        self._ranks = len(self._all_knots) + 1
        rank = np.searchsorted(self._all_knots, knots, side="right")
        rank[first] = 0
        self._starts = (group * self._ranks + rank)[1:] if len(first) > 1 else None

    def __call__(self, columns: Sequence[Column], rows: pl.LazyFrame) -> pl.LazyFrame:
        p = rules.clipped(columns[0].floats)
        if self._starts is None:
            piece = p.bin_intervals(pl.Series(self._all_knots[1:]), labels=False)
        else:
            rank = p.bin_intervals(pl.Series(self._all_knots), labels=False)
            piece = (pl.col(_GROUP) * self._ranks + rank).bin_intervals(pl.Series(self._starts), labels=False)
        rows = rows.with_columns(piece.alias(_PIECE))
        rows = rows.join(self._pieces.lazy(), on=_PIECE, how="left", maintain_order="left")
        start, width, low, high = (pl.col(hidden(name)) for name in ("start", "width", "low", "high"))
        along = ((p - start) / width).clip(0, 1)
        return rows.with_columns((low + along * (high - low)).clip(upper_bound=high).alias(result_name(0)))


@dataclass(frozen=True, kw_only=True)
class _Applying:
    columns: list[Column]
    by: list[Column]
    table: pl.DataFrame  # a row for each group
    overall: list[float] | None  # the parameters for any other group
    curve: Curve
    limits: list[pl.Expr]  # none, or the least and the most
    floor: float
    unmatched: str

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        found = pl.col(_GROUP).is_not_null()
        checks = rules.distributions(self.columns, nullable=True)
        rows = join_table(rows, self.by, self.table)
        if self.overall is not None:
            rows = rows.with_columns(map(pl.Expr.fill_null, _parameters(len(self.overall)), self.overall, strict=True))
        elif self.unmatched == "raise":
            checks.append(must_be_in_fit(self.by, found))
        logs = [column.log_source for column in self.columns if column.log_source is not None]
        rows = self.curve(self.columns, guard(rows, rules.as_schema(checks), derived=logs))
        if self.limits:
            rows = _limited(rows, self.columns, *self.limits)
        if self.floor:
            rows = _floored(rows, len(self.columns), self.floor)
        if self.overall is not None and self.by:
            return logging_once(rows, unless=found, message=_GIVEN_OVERALL)
        if self.overall is not None or self.unmatched == "raise":
            return rows
        results = each(hidden_names("result", len(self.columns)))
        return rows.with_columns(pl.when(found).then(results).otherwise(rules.clipped(each_as_floats(self.columns))))


def applying_curves(fit: FitRecord, schema: Schema, *, suffix: str, unmatched: str) -> Transform:
    columns = changed_columns(fit, schema, "forecast")
    by = key_columns(fit, schema)
    keys, group = distinct(select(fit.table, fit.by))
    values = [pl.Series(_GROUP, np.arange(keys.height))]
    names = stored_parameters(fit)
    curve: Curve
    if fit.method == "isotonic":
        curve = _Lines(fit.table, group)
    else:
        parameters = zip(names, hidden_names("parameter", len(names)), strict=True)
        values += [fit.table.get_column(name).alias(alias) for name, alias in parameters]
        curve = partial(_scaled if fit.method in MULTICLASS else _logistic, fit.method)
    overall = fit.options.get("overall")
    compute = _Applying(
        columns=columns,
        by=by,
        table=stored_table(keys, by, frame_of(values)),
        overall=overall and [overall[name] for name in names],
        curve=curve,
        limits=_parameters(len(names))[-len(LIMITS) :] if has_limits(fit) else [],
        floor=fit.floor,
        unmatched=unmatched,
    )
    may_skip = unmatched == "keep" and overall is None
    return Transform(
        inputs=[*columns, *by],
        outputs=outputs_for(schema, columns, suffix),
        compute=compute,
        skips={"in groups that the fit lacks": pl.col(_GROUP).is_null()} if may_skip else {},
    )
