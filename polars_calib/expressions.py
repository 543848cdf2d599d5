"""The `.calib` namespace of expressions."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.inputs import rules
from polars_calib.inputs.columns import literal, require_between
from polars_calib.inputs.guards import floats
from polars_calib.scoring.schemes import FixedScheme, Nearest, nudge_for

Column = str | pl.Expr
_PROBABILITY, _OUTCOME, _WEIGHT = rules.probabilities([], nullable=True), rules.binary_outcome(""), rules.weights("")


class CalibExpr:
    """Building blocks for `select`, `group_by().agg`, `over` and `group_by_dynamic`.

    Rows with a null forecast or outcome are left out. An invalid value makes its result NaN.
    """

    def __init__(self, forecast: pl.Expr) -> None:
        self._raw = forecast
        self._p = _checked(forecast, _PROBABILITY).clip(0, 1)

    def bucket(self, buckets: FixedScheme = Nearest(0.01)) -> pl.Expr:
        """The forecast's bucket: its nearest multiple under `Nearest`, and its lower edge under the others."""
        if not isinstance(buckets, FixedScheme):
            raise InputError(f"An expression takes Nearest, Uniform, Edges or LogOdds buckets, not {buckets!r}.")
        return self._raw.pipe_with_dtype(_numeric).map_batches(
            partial(_labels, buckets), pl.Float64, is_elementwise=True
        )

    def brier(self, outcome: Column, *, weight: Column | None = None) -> pl.Expr:
        """The mean of (forecast - outcome)^2."""
        squared = (self._p - _checked(outcome, _OUTCOME)) ** 2
        if weight is None:
            return squared.mean()
        w = _weight(weight, squared)
        return (squared.fill_null(0) * w).sum() / pl.when(w.sum() != 0).then(w.sum())

    def calibration_index(
        self, outcome: Column, *, weight: Column | None = None, buckets: FixedScheme = Nearest(0.01)
    ) -> pl.Expr:
        """The sum over buckets of (p n - x)^2 / n."""
        error = self._p - _checked(outcome, _OUTCOME)
        return self._index(error, lambda mean: mean**2, weight, buckets)

    def classification_index(
        self, outcome: Column, *, weight: Column | None = None, buckets: FixedScheme = Nearest(0.01)
    ) -> pl.Expr:
        """The sum over buckets of x (n - x) / n."""
        y = self._p * 0 + _checked(outcome, _OUTCOME)  # null or NaN where the forecast is
        return self._index(y, lambda rate: rate * (1 - rate), weight, buckets)

    def logit_shift(self, shift: float | pl.Expr) -> pl.Expr:
        """Add `shift` to the log odds. To find the shift that meets a target, use `rake`."""
        if not isinstance(shift, pl.Expr):
            require_between(shift, "shift", -math.inf, math.inf)
        return (-self._p.log() + (-self._p).log1p() - shift).exp().add(1).pow(-1)

    def _index(
        self, value: pl.Expr, term: Callable[[pl.Expr], pl.Expr], weight: Column | None, buckets: FixedScheme
    ) -> pl.Expr:
        """The sum over buckets of their weight times `term` of the mean value."""
        if weight is None:
            share = term(value.mean()) * value.count() / pl.len()
        else:
            w = _weight(weight, value)
            share = term((value * w).sum() / pl.when(w.sum() != 0).then(w.sum()).otherwise(1)) * w.sum() / pl.len()
        return share.over(self.bucket(buckets)).sum()


def _checked(column: Column, rule: rules.Rule) -> pl.Expr:
    if not isinstance(column, Column):
        raise InputError(f"Outcomes and weights are column names or expressions, not {type(column).__name__}.")
    values = (literal(column) if isinstance(column, str) else column).pipe_with_dtype(_numeric).cast(pl.Float64)
    return pl.when(rule.holds(values)).then(values).otherwise(values * math.nan)


def _numeric(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
        raise InputError(f"Forecasts, outcomes and weights must be numbers, not {dtype}.")
    return values


def _weight(weight: Column, values: pl.Expr) -> pl.Expr:
    return _checked(weight, _WEIGHT).fill_null(math.nan) * values.is_not_null()


def _labels(scheme: FixedScheme, forecast: pl.Series) -> pl.Series:
    p = floats(forecast)
    valid = _PROBABILITY.holds(p)
    labels = scheme.label(scheme.index(np.clip(np.where(valid, p, 0), 0, 1), nudge_for(forecast.dtype)))
    found = pl.Series(np.where(valid, labels, np.nan))
    return found.set(forecast.is_null(), None) if forecast.has_nulls() else found
