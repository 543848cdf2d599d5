"""The `.calib` namespace of expressions."""

import math
from collections.abc import Callable
from functools import partial

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import literal
from polars_calib.inputs import rules
from polars_calib.inputs.columns import IntoColumn, holds_numbers
from polars_calib.inputs.options import require_between
from polars_calib.raking.shifting import FAR_SHIFT, shifted_probability
from polars_calib.scoring.decomposition import calibration_index, classification_index, rate
from polars_calib.scoring.losses import Brier
from polars_calib.scoring.schemes import FixedScheme, Nearest, nudge_for


class CalibExpr:
    """Building blocks for `select`, `group_by().agg`, `over` and `group_by_dynamic`.

    Rows with a null forecast or outcome are left out. An invalid value makes its result NaN.
    """

    def __init__(self, forecast: pl.Expr) -> None:
        self._given = forecast
        self._forecast = _probability(forecast)

    def bucket(self, buckets: FixedScheme = Nearest(0.01)) -> pl.Expr:
        """The forecast's bucket: its nearest multiple under `Nearest`, and its lower edge under the others."""
        index = self._index(buckets)
        return pl.when(self._forecast.is_nan()).then(self._forecast).otherwise(buckets.label(index))

    def brier(self, outcome: IntoColumn, *, weight: IntoColumn | None = None) -> pl.Expr:
        """The mean of (forecast - outcome)^2."""
        loss = Brier().of(self._forecast, _checked(outcome, rules.is_binary))
        if weight is None:
            return loss.mean()
        mass = _mass(weight, loss)
        return (loss.fill_null(0) * mass).sum() / pl.when(mass.sum() != 0).then(mass.sum())

    def calibration_index(
        self, outcome: IntoColumn, *, weight: IntoColumn | None = None, buckets: FixedScheme = Nearest(0.01)
    ) -> pl.Expr:
        """The sum over buckets of (p n - x)^2 / n."""
        total, forecast, observed = self._bucket_rates(outcome, weight)
        return self._sum_over(buckets, calibration_index(Brier(), total, forecast, observed))

    def classification_index(
        self, outcome: IntoColumn, *, weight: IntoColumn | None = None, buckets: FixedScheme = Nearest(0.01)
    ) -> pl.Expr:
        """The sum over buckets of x (n - x) / n."""
        total, _, observed = self._bucket_rates(outcome, weight)
        return self._sum_over(buckets, classification_index(Brier(), total, observed))

    def logit_shift(self, shift: float | pl.Expr) -> pl.Expr:
        """Add `shift` to the log odds. To find the shift that meets a target, use `rake`."""
        if not isinstance(shift, pl.Expr):
            require_between(shift, "shift", -math.inf, math.inf)
            shift = pl.lit(float(shift))
        shift = shift.cast(pl.Float64)
        shifted = shifted_probability(self._forecast, shift, far=shift.abs() > FAR_SHIFT)
        return pl.when(self._given.is_null()).then(self._forecast).otherwise(shifted)  # this way it keeps its name

    def _index(self, buckets: FixedScheme) -> pl.Expr:
        if not isinstance(buckets, FixedScheme):
            raise InputError(f"An expression takes Nearest, Uniform, Edges or LogOdds buckets, not {buckets!r}.")
        return self._given.pipe_with_dtype(partial(_bucket_index, buckets))

    def _bucket_rates(self, outcome: IntoColumn, weight: IntoColumn | None) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
        """A bucket's weight, mean forecast and observed rate."""
        event = _checked(outcome, rules.is_binary)
        # Each is null or NaN where the other is.
        forecast = self._forecast + event * 0
        event = event + self._forecast * 0
        if weight is None:
            total = forecast.count().cast(pl.Float64)
            return total, rate(forecast.sum(), total), rate(event.sum(), total)
        mass = _mass(weight, event)
        total = mass.sum()
        invalid = forecast.sum() * 0  # NaN even in a bucket without weight
        return invalid + total, rate((forecast * mass).sum(), total), rate((event * mass).sum(), total)

    def _sum_over(self, buckets: FixedScheme, part: pl.Expr) -> pl.Expr:
        """The sum of one value for each bucket, which `over` gives to each of its rows."""
        return (part / pl.len()).over(self._index(buckets)).sum()


def _bucket_index(buckets: FixedScheme, forecast: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return buckets.index(_probability(forecast), nudge_for(dtype))


def _probability(forecast: pl.Expr) -> pl.Expr:
    values = _floats(forecast)
    nearly = pl.when(rules.is_probability(values)).then(values.clip(0, 1)).otherwise(values * math.nan)
    return pl.when(values.is_between(0, 1)).then(values).otherwise(nearly)


def _checked(column: IntoColumn, is_valid: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    values = _floats(column)
    return pl.when(is_valid(values)).then(values).otherwise(values * math.nan)


def _floats(column: IntoColumn) -> pl.Expr:
    if isinstance(column, str):
        column = literal(column)
    if not isinstance(column, pl.Expr):
        raise InputError(f"Outcomes and weights are column names or expressions, not {type(column).__name__}.")
    return column.pipe_with_dtype(_as_floats)


def _as_floats(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if not holds_numbers(dtype) and dtype != pl.Boolean:
        raise InputError(f"Forecasts, outcomes and weights must be numbers, not {dtype}.")
    return values.cast(pl.Float64)


def _mass(weight: IntoColumn, values: pl.Expr) -> pl.Expr:
    """The weights, which count only where there is a value."""
    return _checked(weight, rules.is_size).fill_null(math.nan) * values.is_not_null()
