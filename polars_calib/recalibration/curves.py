"""Recalibration curves: their form, and how a fitted one is applied, as a join and expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts
from polars_calib.frames import Schema, floats, frame_of, hidden, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, output_names
from polars_calib.inputs.guard import guard
from polars_calib.keys import distinct
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.transforms import Transform, join_table, must_be_in_fit, result_name, stored_table

EDGE = 1e-15  # how far inside (0, 1) a certain forecast is taken to be, so that its logarithm is finite
PARAMETERS = {
    "isotonic": ["forecast", "calibrated"],
    "logistic": ["intercept", "slope"],
    "beta": ["intercept", "a", "b"],
    "temperature": ["temperature"],
}
_GROUP, _PIECE, _TOP, _TOTAL = hidden("group"), hidden("piece"), hidden("top"), hidden("total")

Curve = Callable[[Sequence[pl.Expr], pl.LazyFrame], pl.LazyFrame]  # adds the results for these probabilities


def features(method: str, p: pl.Expr) -> list[pl.Expr]:
    """What the log odds of a logistic or beta curve are linear in."""
    for_event, against = _at_least(p, EDGE), _at_least(1 - p, EDGE)
    if method == "logistic":
        return [(for_event / against).log()]
    return [for_event.log(), -against.log()]


def _at_least(values: pl.Expr, least: float) -> pl.Expr:
    return pl.when(values < least).then(least).otherwise(values)  # faster than `clip` where no row needs it


def class_features(probabilities: Sequence[pl.Expr], top: pl.Expr) -> list[pl.Expr]:
    """What a temperature divides. `top` is the largest of the probabilities."""
    return [(p / top).log() for p in probabilities]


def _logistic(method: str, probabilities: Sequence[pl.Expr], rows: pl.LazyFrame) -> pl.LazyFrame:
    intercept, *slopes = (pl.col(hidden(name)) for name in PARAMETERS[method])
    log_odds = intercept
    for slope, feature in zip(slopes, features(method, probabilities[0]), strict=True):
        log_odds = log_odds + slope * feature
    against = (-_at_least(log_odds, -700)).exp()  # so that the result is never exactly 0
    return rows.with_columns((1 / (1 + against)).alias(result_name(0)))


def _temperature(probabilities: Sequence[pl.Expr], rows: pl.LazyFrame) -> pl.LazyFrame:
    power = 1 / pl.col(hidden("temperature"))
    logs = class_features(probabilities, pl.col(_TOP))
    raised = {
        result_name(place): pl.when(p == 0).then(0.0).otherwise((power * logs[place]).exp())  # a 0 stays 0
        for place, p in enumerate(probabilities)
    }
    rows = rows.with_columns(pl.max_horizontal(probabilities).alias(_TOP)).with_columns(**raised)
    rows = rows.with_columns(pl.sum_horizontal(list(raised), ignore_nulls=False).alias(_TOTAL))
    return rows.with_columns(pl.col(list(raised)) / pl.col(_TOTAL))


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

    def __call__(self, probabilities: Sequence[pl.Expr], rows: pl.LazyFrame) -> pl.LazyFrame:
        p = probabilities[0]
        if self._starts is None:
            piece = p.bin_intervals(pl.Series(self._all_knots[1:]), labels=False)
        else:
            rank = p.bin_intervals(pl.Series(self._all_knots), labels=False)
            piece = (pl.col(_GROUP) * self._ranks + rank).bin_intervals(pl.Series(self._starts), labels=False)
        rows = rows.with_columns(piece.alias(_PIECE))
        rows = rows.join(self._pieces.lazy(), on=_PIECE, how="left", maintain_order="left", build_side="force_right")
        start, width, low, high = (pl.col(hidden(name)) for name in ("start", "width", "low", "high"))
        along = ((p - start) / width).clip(0, 1)
        return rows.with_columns((low + along * (high - low)).clip(upper_bound=high).alias(result_name(0)))


@dataclass(frozen=True, kw_only=True)
class _Applying:
    columns: list[Column]
    by: list[Column]
    table: pl.DataFrame  # a row for each group
    curve: Curve
    unmatched: str

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        found = pl.col(_GROUP).is_not_null()
        checks = [rules.probabilities(self.columns, nullable=True)]
        if len(self.columns) > 1:
            checks.append(rules.sum_to_one(self.columns))
        if self.unmatched == "raise":
            checks.append(must_be_in_fit(self.by, found))
        probabilities = [rules.clipped(column.floats) for column in self.columns]
        rows = self.curve(probabilities, guard(join_table(rows, self.by, self.table), rules.as_schema(checks)))
        if self.unmatched == "raise":
            return rows
        return rows.with_columns(
            pl.when(found).then(pl.col(result_name(place))).otherwise(p) for place, p in enumerate(probabilities)
        )


def applying_curves(fit: FitRecord, schema: Schema, *, suffix: str, unmatched: str) -> Transform:
    columns = fit.find_numbers(schema, "forecast")
    by = fit.find_keys(schema)
    keys, group = distinct(select(fit.table, fit.by))
    values = [pl.Series(_GROUP, np.arange(keys.height))]
    curve: Curve
    if fit.method == "isotonic":
        curve = _Lines(fit.table, group)
    else:
        values += [fit.table[name].gather(run_starts(group)).alias(hidden(name)) for name in PARAMETERS[fit.method]]
        curve = _temperature if fit.method == "temperature" else partial(_logistic, fit.method)
    table = stored_table(keys, by, frame_of(values))
    compute = _Applying(columns=columns, by=by, table=table, curve=curve, unmatched=unmatched)
    skips = {}
    if unmatched == "keep":
        skips["in groups that the fit lacks"] = pl.col(_GROUP).is_null()
    return Transform(
        inputs=[*columns, *by], outputs=output_names(schema, columns, suffix), compute=compute, skips=skips
    )
