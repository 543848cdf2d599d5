"""The score test that a logistic recalibration would keep intercept 0 and slope 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc

from polars_calib.arrays import Array
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.sampling import Sampling
from polars_calib.scoring.terms import VARIANCES_AS_FORECAST, VARIANCES_AS_OBSERVED

ROWS_FOR_HALF_TRUST = 100


class CalibrationTest(NamedTuple):
    level: Array  # standard errors by which there were more events than forecast
    slope: Array  # the same for the slope on the log odds; negative if the forecasts were too extreme
    p_value: Array


class _Moments(NamedTuple):
    """Of the two scores, if the forecasts are true."""

    level_variance: Array
    covariance: Array
    slope_variance: Array
    level_skew: Array
    tails: Array  # about 1 over the root of the number of rows of the rarer outcome

    def repeated(self, times: Array | float) -> _Moments:
        return _Moments(
            level_variance=self.level_variance * times,
            covariance=self.covariance * times,
            slope_variance=self.slope_variance * times,
            level_skew=self.level_skew * np.sqrt(times),
            tails=self.tails * np.sqrt(times),
        )


@np.errstate(all="ignore")
def calibration_test(sums: BucketArrays, sampling: Sampling, repeats: Array | float = 1) -> CalibrationTest:
    """`repeats` is how many rows tell only as much as one independent row."""
    moments = _moments(sums, sampling).repeated(repeats)
    surplus = sums.total("event_weight") - sums.total("forecast_sum")
    variance = moments.level_variance
    level = surplus / np.sqrt(variance)

    # The slope is judged after the level has been allowed for. One distinct forecast says nothing about it.
    centre = moments.covariance / variance
    slope_variance = moments.slope_variance - centre**2 * variance
    varied = slope_variance > 1e-9 * (moments.slope_variance + variance)
    slope = np.where(varied, (sums.total("slope_score") - centre * surplus) / np.sqrt(slope_variance), 0)

    # The level's heavy tail is an excess of the rarer outcome. The slope hangs on the few outermost forecasts, so
    # both its tails are heavy; the factor comes from simulating rare events.
    slope_tails = moments.tails * (0.5 + 3 * moments.tails)
    statistic = tempered(level, moments.level_skew) + tempered(np.abs(slope), slope_tails)

    # Certain forecasts have no variance: they pass if all came true, and fail outright if one did not.
    p_value = np.where(variance > 0, chdtrc(1 + varied, statistic), sums.total("loss_sum") == 0)
    # A group that lacks a sampled outcome says only how unlikely that is. Doubling makes that two-sided.
    by_chance = sampling.chance_of_one_outcome
    p_value = np.where(by_chance > 0, np.minimum(2 * by_chance, 1), p_value)
    return CalibrationTest(
        level=level,
        slope=np.where(variance > 0, slope, -np.inf),
        p_value=np.where(sums.size > 0, p_value, np.nan),
    )


def over_classes(sums: BucketArrays, sampling: Sampling, p_value: Array) -> Array:
    """Bonferroni's bound. If sampling may have dropped all rows of one class, that explains the others' surplus too."""
    least = sums.by_class(p_value).min(axis=1) * sums.forecasters
    by_chance = 2 * sums.by_class(sampling.chance_of_one_outcome).max(axis=1)
    return np.minimum(np.maximum(least, by_chance), 1)


def _moments(sums: BucketArrays, sampling: Sampling) -> _Moments:
    claimed = _as_forecast(sums, sampling)
    if not sampling.maybe_by_outcome.any():
        return claimed
    return _Moments(*np.where(sampling.maybe_by_outcome, _as_observed(sums, sampling), claimed))


def _as_forecast(sums: BucketArrays, sampling: Sampling) -> _Moments:
    """The moments that the forecasts claim, which hold if any row's weight could have had either outcome."""
    variance = sums.total("level_variance")
    covariance = sums.total("level_slope_covariance")
    tails = np.sqrt(np.maximum(sums.total("fourth_cumulant"), 0)) / variance
    inflation = sums.size / sampling.size(sums.total("forecast_sum") / sums.weight)
    return _Moments(
        level_variance=variance * inflation,
        covariance=covariance * inflation,
        slope_variance=sums.total("slope_variance") * inflation,
        level_skew=np.where(covariance < 0, tails, -tails),
        tails=tails,
    )


def _as_observed(sums: BucketArrays, sampling: Sampling) -> _Moments:
    """Two estimates, blended. The sandwich holds for any weights, but is too small when few rows carry it.

    The other is steadier, and holds if non-events weigh a fixed multiple of what events with their forecast do.
    """
    rate = sums.total("forecast_sum") / sums.weight
    base_rate = sums.total("event_weight") / sums.weight
    of_events, of_others = _by_outcome(sums, VARIANCES_AS_OBSERVED)
    carrying_rows = (of_events[0] + of_others[0]) ** 2 / sums.total("level_fourth_powers")
    of_events *= rate / base_rate
    of_others *= (1 - rate) / (1 - base_rate)
    sandwich = of_events + of_others

    in_others, in_events = sampling.own_outcome_sizes
    multiple = in_events / in_others
    claimed_by_events, claimed_by_others = _by_outcome(sums, VARIANCES_AS_FORECAST)
    steady = claimed_by_events * multiple + claimed_by_others / multiple
    trust = carrying_rows / (carrying_rows + ROWS_FOR_HALF_TRUST)
    blend = trust * sandwich + (1 - trust) * steady
    shortfall = np.nanmax(sandwich[[0, 2]] / blend[[0, 2]], axis=0, initial=1)  # there may be no fixed multiple
    variance, covariance, slope_variance = blend * shortfall * sampling.variance_factor

    # Each outcome counts like a Poisson number of rows.
    events, others = rate * in_events, (1 - rate) * in_others
    event_share = of_events[0] / sandwich[0]
    skew = event_share**1.5 / np.sqrt(events) - (1 - event_share) ** 1.5 / np.sqrt(others)
    tails = np.sqrt(event_share**2 / events + (1 - event_share) ** 2 / others)
    return _Moments(variance, covariance, slope_variance, skew, tails)


def _by_outcome(sums: BucketArrays, names: Sequence[str]) -> tuple[Array, Array]:
    of_events = np.stack([sums.total(f"event_{name}") for name in names])
    of_others = np.stack([sums.total(name) for name in names]) - of_events
    of_others[[0, 2]] = np.maximum(of_others[[0, 2]], 0)
    return of_events, of_others


def tempered(z: Array, tails: Array) -> Array:
    """z^2, but growing like a Poisson deviance where few events are expected and the normal tail is too thin."""
    excess = z * tails
    deviance = 2 * ((1 + excess) * np.log1p(excess) - excess) / tails**2
    return np.where((np.abs(excess) > 1e-4) & (excess > -1), deviance, z * z)
