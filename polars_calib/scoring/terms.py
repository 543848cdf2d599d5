"""The sums that scoring needs from each bucket. Everything else is arithmetic on them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from polars_calib.arrays import times
from polars_calib.scoring.losses import Loss, Values, log, zero_unless

LOG_ODDS_EDGE = 1e-12  # how far inside (0, 1) the test takes a certain forecast to be

# The terms whose sum over the events alone is needed too, and that sum's name. `w2` is the squared weight.
_EVENT_PARTS = {"n": "events", "weight": "event_weight"}
_SECOND_ORDER_EVENT_PARTS = {name: f"event_{name}" for name in ("kept", "w2", "w2_forecast", "w2_loss")}
# The variances and covariance of the test's two scores: as the forecasts claim them, and as the rows show them.
VARIANCES_AS_FORECAST = ("level_variance", "level_slope_covariance", "slope_variance")
VARIANCES_AS_OBSERVED = ("level_squares", "level_slope_products", "slope_squares")
SECOND_ORDER = (
    *("w2", "w2_forecast", "w2_loss", "w2_forecast_squared", "w2_forecast_loss", "w2_loss_squared"),
    *VARIANCES_AS_FORECAST,
    *VARIANCES_AS_OBSERVED,
)
# Without weights, these sums equal others.
_UNWEIGHTED = {"weight": "n", "kept": "n", "w2": "n", "w2_forecast": "forecast_sum", "w2_loss": "loss_sum"}


class Observations(NamedTuple):
    """Forecasts and what happened. An optional part is None where it would be constant."""

    forecast: Values
    outcome: Values  # 0 or 1
    weight: Values | None = None
    trials: Values | None = None  # how many trials each row stands for
    all_class_loss: Values | None = None  # a multiclass row's loss over all its classes
    other_trials: Values | None = None  # how many others share a trial's row, or -1 if their outcomes differ

    log_forecast: Values | None = None

    @property
    def total_weight(self) -> Values | None:
        if self.weight is None:
            return self.trials
        return times(self.weight, self.trials)


@dataclass(frozen=True, kw_only=True)
class Terms:
    loss: Loss
    weighted: bool
    confidence: bool = False
    squared_weights: bool = False  # enough to tell whether the rows were sampled by outcome; `confidence` has them too
    weighted_trials: bool = False  # whether weighted rows hold several trials, which matters to the intervals

    def of(self, rows: Observations) -> dict[str, Values | None]:
        """Each term's value in each row, or None for a plain count."""
        total_weight = rows.total_weight
        loss = self._finite_without_weight(
            self.loss.exactly(rows.forecast, rows.outcome, rows.log_forecast), total_weight
        )
        terms = {"n": rows.trials}
        if self.weighted:
            terms["weight"] = total_weight
        terms["forecast_sum"] = times(rows.forecast, total_weight)
        terms["loss_sum"] = times(loss, total_weight)
        if self.squared_weights:
            terms["w2"] = _squared_weight(rows)
        if self.confidence:
            terms |= self._for_intervals(rows, loss)
            terms |= _for_test(rows)
        if self.weighted_trials:
            terms |= _for_sampled_rows(rows, terms["level_squares"])
        return terms

    @property
    def moments(self) -> list[str]:
        """The names of the sums that only intervals and tests need."""
        plain = replace(self, confidence=False, weighted_trials=False)._sums
        return [name for name in self._sums if name not in plain]

    @property
    def _sums(self) -> list[str]:
        """All that the bucket sums have, whether added up or implied."""
        value = pl.lit(0.0)
        rows = Observations(value, value, weight=value if self.weighted else None, trials=value, other_trials=value)
        return list(dict.fromkeys([*self.of(rows), *self.event_parts.values(), *self.implied]))

    def _finite_without_weight(self, loss: Values, total_weight: Values | None) -> Values:
        """A row without weight adds 0, not 0 times infinity."""
        if total_weight is None or self.loss.bounded:
            return loss
        return zero_unless(total_weight > 0, loss)

    def _for_intervals(self, rows: Observations, loss: Values) -> dict[str, Values]:
        w2 = _squared_weight(rows)
        w2_forecast = times(rows.forecast, w2)
        w2_loss = times(loss, w2)
        whole_loss = loss
        if rows.all_class_loss is not None:
            whole_loss = self._finite_without_weight(rows.all_class_loss, rows.total_weight)
        terms = {
            "w2_forecast_squared": w2_forecast * rows.forecast,
            "w2_forecast_loss": w2_forecast * loss,
            "w2_loss_squared": w2_loss * whole_loss,
        }
        if rows.weight is not None:
            terms["kept"] = times(zero_unless(rows.weight > 0, 1.0), rows.trials)
            terms |= {"w2": w2, "w2_forecast": w2_forecast, "w2_loss": w2_loss}
        return terms

    @property
    def _wanted_event_parts(self) -> dict[str, str]:
        if self.weighted_trials:
            return _EVENT_PARTS | {name: f"event_{name}" for name in ("kept", "same_row_products", *SECOND_ORDER)}
        if self.confidence and self.weighted:
            return (
                _EVENT_PARTS
                | _SECOND_ORDER_EVENT_PARTS
                | {name: f"event_{name}" for name in VARIANCES_AS_FORECAST + VARIANCES_AS_OBSERVED}
            )
        if self.confidence:
            return _EVENT_PARTS | _SECOND_ORDER_EVENT_PARTS
        if self.squared_weights:
            return _EVENT_PARTS | {"w2": "event_w2"}
        return _EVENT_PARTS

    def _summed_as(self, name: str) -> str:
        if self.weighted:
            return name
        return _UNWEIGHTED.get(name, name)

    @property
    def event_parts(self) -> dict[str, str]:
        """From a term to the name of its sum over the events."""
        parts: dict[str, str] = {}
        for name, part in self._wanted_event_parts.items():
            parts.setdefault(self._summed_as(name), part)
        return parts

    @property
    def implied(self) -> dict[str, pl.Expr]:
        """The sums that were not added up because they equal others."""
        same = {}
        for name, part in self._wanted_event_parts.items():
            same[name] = self._summed_as(name)
            same[part] = self.event_parts[self._summed_as(name)]
        return {name: pl.col(other) for name, other in same.items() if name != other}


def _squared_weight(rows: Observations) -> Values | None:
    if rows.weight is None:
        return rows.trials
    return rows.weight * rows.total_weight


def _for_sampled_rows(rows: Observations, squared_error: Values) -> dict[str, Values]:
    """What shows whether whole rows were sampled, and how much variance that would add."""
    assert rows.other_trials is not None
    return {
        "in_mixed_rows": zero_unless(rows.other_trials < 0, rows.trials),
        "same_row_products": zero_unless(rows.other_trials > 0, squared_error * rows.other_trials),
    }


def _for_test(rows: Observations) -> dict[str, Values]:
    """The score of a logistic recalibration's slope, and the moments of its two scores if the forecasts are true."""
    inner = rows.forecast.clip(LOG_ODDS_EDGE, 1 - LOG_ODDS_EDGE)
    log_odds = log(inner / (1 - inner))
    variance = rows.forecast * (1 - rows.forecast)
    level_variance = times(variance, _squared_weight(rows))
    fourth_cumulant = level_variance * (1 - 6 * variance)
    if rows.weight is not None:
        fourth_cumulant = fourth_cumulant * rows.weight**2
    terms = {
        "slope_score": times((rows.outcome - rows.forecast) * log_odds, rows.total_weight),
        "level_variance": level_variance,
        "level_slope_covariance": level_variance * log_odds,
        "slope_variance": level_variance * log_odds * log_odds,
        "fourth_cumulant": fourth_cumulant,
    }
    if rows.weight is not None:
        squared_error = times((rows.outcome - rows.forecast) ** 2, _squared_weight(rows))
        products = [squared_error, squared_error * log_odds, squared_error * log_odds * log_odds]
        terms |= dict(zip(VARIANCES_AS_OBSERVED, products, strict=True))
        terms["level_fourth_powers"] = squared_error * ((rows.outcome - rows.forecast) * rows.weight) ** 2
    return terms
