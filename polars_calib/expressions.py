"""The `.calib` namespace of expressions."""

import math

import polars as pl

from polars_calib.arrays import times
from polars_calib.errors import InputError
from polars_calib.frames import literal, one_or_zero
from polars_calib.inputs import rules
from polars_calib.inputs.columns import IntoColumn, holds_numbers, row_by_row
from polars_calib.inputs.options import require_between
from polars_calib.scoring.losses import Brier
from polars_calib.scoring.schemes.fixed import FixedScheme, Graded, Nearest, nudge_for
lazy from polars_calib.raking.shifting import LARGEST_PLAIN_SHIFT, factor_of, shifted_probability


class CalibExpr:
    """The methods that `pl.col("p").calib` gives, for use in `select`, `group_by().agg`, `over` and `group_by_dynamic`.

    Scores leave out rows with a null forecast or outcome. An invalid value, such as a probability above 1, raises no
    error here, but makes its result NaN. Type checkers cannot see `.calib`, so typed code writes `CalibExpr(forecast)`.

    Parameters
    ----------
    forecast
        An expression that gives probabilities.

    Raises
    ------
    InputError
        If `forecast` is not an expression.

    Examples
    --------
    >>> games = pl.DataFrame({"season": [1, 1, 2, 2], "p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
    >>> brier = calib.CalibExpr(pl.col("p")).brier("won")
    >>> games.group_by("season").agg(brier=brier.round(3)).sort("season")
    shape: (2, 2)
    ┌────────┬───────┐
    │ season ┆ brier │
    │ ---    ┆ ---   │
    │ i64    ┆ f64   │
    ╞════════╪═══════╡
    │ 1      ┆ 0.025 │
    │ 2      ┆ 0.225 │
    └────────┴───────┘
    """

    def __init__(self, forecast: pl.Expr) -> None:
        if not isinstance(forecast, pl.Expr):
            raise InputError(f"`CalibExpr` takes an expression, such as `pl.col(name)`, not {type(forecast).__name__}.")
        self._given = forecast

    def bucket(self, buckets: FixedScheme = Nearest(0.01)) -> pl.Expr:
        """Find the bucket that each forecast falls into.

        Parameters
        ----------
        buckets
            `Nearest`, `Graded`, `Uniform`, `Edges` or `LogOdds`.

        Returns
        -------
        Expr
            The nearest multiple of the step under `Nearest`, and the bucket's lower edge under the others.

        Raises
        ------
        InputError
            At the call, for other buckets. When Polars resolves the query, if the forecast does not hold numbers.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.18, 0.25, 0.93]})
        >>> games.with_columns(bucket=pl.col("p").calib.bucket(calib.Nearest(0.1)))
        shape: (3, 2)
        ┌──────┬────────┐
        │ p    ┆ bucket │
        │ ---  ┆ ---    │
        │ f64  ┆ f64    │
        ╞══════╪════════╡
        │ 0.18 ┆ 0.2    │
        │ 0.25 ┆ 0.3    │
        │ 0.93 ┆ 0.9    │
        └──────┴────────┘
        """
        index = _bucket_index(self._given, buckets)
        return self._of_each_forecast(buckets._label(index))

    def brier(self, outcome: IntoColumn, *, weight: IntoColumn | None = None) -> pl.Expr:
        """Compute the Brier score, the mean of (forecast - outcome)^2. Lower is better.

        Parameters
        ----------
        outcome
            A column name or expression that says what happened: Boolean, or 0 and 1.
        weight
            A column name or expression of weights from 0 to 1e270.

        Returns
        -------
        Expr
            One number for the frame or for each group, named after the forecast.

        Raises
        ------
        InputError
            At the call, if an argument is neither a name nor an expression. When Polars resolves the query (for a
            LazyFrame, at `collect` at the latest), if a column holds neither numbers nor Booleans.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
        >>> games.select(brier=pl.col("p").calib.brier("won").round(3))
        shape: (1, 1)
        ┌───────┐
        │ brier │
        │ ---   │
        │ f64   │
        ╞═══════╡
        │ 0.125 │
        └───────┘
        """
        rows = _Rows(self._given, outcome, weight)
        loss = Brier().of(rows.forecast, rows.event)
        if weight is None:
            return rows.if_valid(rows.weighted(loss).mean())
        total = rows.total_weight
        return rows.if_valid(rows.weighted(loss).sum() / pl.when(total > 0).then(total))

    def calibration_index(
        self, outcome: IntoColumn, *, weight: IntoColumn | None = None, buckets: FixedScheme = Graded()
    ) -> pl.Expr:
        """Measure how far the forecasts are from the rates at which events happened. Lower is better.

        A bucket of n forecasts with mean p, of which x came true, adds (p n - x)^2 / n, as in `frame.calib.score`.

        Parameters
        ----------
        outcome, weight
            As for `brier`.
        buckets
            `Graded`, `Nearest`, `Uniform`, `Edges` or `LogOdds`.

        Returns
        -------
        Expr
            One number for the frame or for each group, named after the forecast.

        Raises
        ------
        InputError
            As for `brier`. Also at the call for other buckets, and when Polars resolves the query if an input looks at
            other rows, as `shift` does. Add such an input with `with_columns` first.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> games.select(index=pl.col("p").calib.calibration_index("won").round(2))
        shape: (1, 1)
        ┌───────┐
        │ index │
        │ ---   │
        │ f64   │
        ╞═══════╡
        │ 0.29  │
        └───────┘
        """
        rows = _Rows.in_buckets(self._given, outcome, weight)
        gap = rows.mean(rows.forecast - rows.event)  # the divergence depends on it alone, and one mean is cheaper
        divergence = Brier().divergence(gap.over(rows.bucket(buckets)), 0)
        return rows.if_valid(rows.weighted(divergence).sum())

    def classification_index(
        self, outcome: IntoColumn, *, weight: IntoColumn | None = None, buckets: FixedScheme = Graded()
    ) -> pl.Expr:
        """Measure how mixed the outcomes are among similar forecasts. It is 0 if the forecasts separate them fully.

        A bucket of n forecasts, of which x came true, adds x (n - x) / n, as in `frame.calib.score`.

        Parameters
        ----------
        outcome, weight, buckets
            As for `calibration_index`.

        Returns
        -------
        Expr
            One number for the frame or for each group, named after the forecast.

        Raises
        ------
        InputError
            As for `calibration_index`.

        Examples
        --------
        >>> games = pl.DataFrame({"p": [0.2] * 5 + [0.9] * 4, "won": [1, 1, 0, 0, 0, 1, 1, 1, 0]})
        >>> games.select(index=pl.col("p").calib.classification_index("won").round(2))
        shape: (1, 1)
        ┌───────┐
        │ index │
        │ ---   │
        │ f64   │
        ╞═══════╡
        │ 1.95  │
        └───────┘
        """
        rows = _Rows.in_buckets(self._given, outcome, weight)
        rate = rows.mean(rows.event).over(rows.bucket(buckets))
        loss = Brier().of(rate, rows.event)  # the index is what is lost by forecasting each bucket's own rate
        return rows.if_valid(rows.weighted(loss).sum())

    def logit_shift(self, shift: float | pl.Expr) -> pl.Expr:
        """Add to the log odds, log(p / (1 - p)). This moves probabilities up or down, but never past 0 or 1.

        To find the shift that meets a target, use `frame.calib.rake`.

        Parameters
        ----------
        shift
            A number or an expression. The odds are multiplied by exp(shift).

        Returns
        -------
        Expr
            The shifted probabilities.

        Raises
        ------
        InputError
            At the call, if `shift` is neither a number nor an expression. When Polars resolves the query, if the
            forecast does not hold numbers.

        Examples
        --------
        >>> voters = pl.DataFrame({"p": [0.1, 0.5, 0.9]})
        >>> voters.with_columns(shifted=pl.col("p").calib.logit_shift(1).round(2))
        shape: (3, 2)
        ┌─────┬─────────┐
        │ p   ┆ shifted │
        │ --- ┆ ---     │
        │ f64 ┆ f64     │
        ╞═════╪═════════╡
        │ 0.1 ┆ 0.23    │
        │ 0.5 ┆ 0.73    │
        │ 0.9 ┆ 0.96    │
        └─────┴─────────┘
        """
        if not isinstance(shift, pl.Expr):
            require_between(shift, "shift", -math.inf, math.inf)
            shift = pl.lit(float(shift))
        shift = shift.cast(pl.Float64)
        forecast = rules.clipped(_floats(self._given))
        in_logs = shift.abs() > LARGEST_PLAIN_SHIFT
        return self._of_each_forecast(shifted_probability(forecast, factor_of(shift, in_logs=in_logs), in_logs=in_logs))

    def _of_each_forecast(self, result: pl.Expr) -> pl.Expr:
        """The result under the forecast's name: null for a null forecast, and NaN for an invalid one."""
        forecast = _floats(self._given)
        valid = rules.is_probability(forecast).fill_null(False)
        return pl.when(~valid).then(forecast * math.nan).otherwise(result)


class _Rows:
    """Forecasts, outcomes and weights. An eager `select` repeats shared work, so they are checked only once."""

    @classmethod
    def in_buckets(cls, forecast: pl.Expr, outcome: IntoColumn, weight: IntoColumn | None) -> _Rows:
        complaint = "each bucket would see only its own. Add it as a column with `with_columns` first."
        if weight is not None:
            weight = row_by_row(_expression(weight), complaint)
        return cls(row_by_row(forecast, complaint), row_by_row(_expression(outcome), complaint), weight)

    def __init__(self, forecast: pl.Expr, outcome: IntoColumn, weight: IntoColumn | None) -> None:
        self._given = forecast
        self._outcome = _expression(outcome)
        self._weight = None if weight is None else _floats(weight)
        self._scored = forecast.is_not_null() & self._outcome.is_not_null()
        self.forecast = rules.clipped(_floats(forecast))
        self.event = self._outcome.pipe_with_dtype(_as_events)  # which need not be null in a row that is left out

    def weighted(self, values: pl.Expr) -> pl.Expr:
        """The values times their weights, or null in the rows that are left out."""
        return pl.when(self._scored).then(times(values, self._weight))

    @property
    def total_weight(self) -> pl.Expr:
        return pl.when(self._scored).then(self._weight).sum()

    def if_valid(self, result: pl.Expr) -> pl.Expr:
        holds = rules.is_probability(_floats(self._given)) & self._outcome.pipe_with_dtype(_is_outcome)
        valid = (holds | ~self._scored).all()
        if self._weight is not None:
            valid &= rules.is_weight(self._weight).all()
        invalid = self._given.len() * math.nan  # the first branch gives the result the forecast's name
        return pl.when(~valid).then(invalid).otherwise(result)

    def bucket(self, buckets: FixedScheme) -> pl.Expr:
        return pl.when(self._scored).then(_bucket_index(self._given, buckets))

    def mean(self, values: pl.Expr) -> pl.Expr:
        """For a window over the buckets. Polars gathers the rows anew for each mention of a sum."""
        if self._weight is None:
            return values.mean()
        total = self.total_weight.clip(math.ulp(0))  # so that a bucket without weight has a mean of 0
        return self.weighted(values).sum() / total


def _bucket_index(forecast: pl.Expr, buckets: FixedScheme) -> pl.Expr:
    if not isinstance(buckets, FixedScheme):
        raise InputError(f"An expression takes Graded, Nearest, Uniform, Edges or LogOdds buckets, not {buckets!r}.")

    def index(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        return buckets._index(rules.clipped(_as_floats(values, dtype)), nudge_for(dtype))

    return forecast.pipe_with_dtype(index)


def _expression(column: IntoColumn) -> pl.Expr:
    if isinstance(column, str):
        return literal(column)
    if not isinstance(column, pl.Expr):
        raise InputError(f"Outcomes and weights are column names or expressions, not {type(column).__name__}.")
    return column


def _floats(column: IntoColumn) -> pl.Expr:
    return _expression(column).pipe_with_dtype(_as_floats)


def _as_floats(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if not holds_numbers(dtype) and dtype != pl.Boolean:
        raise InputError(f"Forecasts, outcomes and weights must be numbers, not {dtype}.")
    return values.cast(pl.Float64)


def _as_events(outcome: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Boolean:
        return one_or_zero(outcome)
    return _as_floats(outcome, dtype)


def _is_outcome(outcome: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Boolean:
        return pl.lit(True)
    return rules.is_binary(_as_floats(outcome, dtype))
