"""The score test that a logistic recalibration would keep intercept 0 and slope 1."""

from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array
from polars_calib.scoring.bucket_sums import BucketSums


class CalibrationTest(NamedTuple):
    level: Array  # standard errors by which there were more events than forecast
    slope: Array  # the same for the slope on the log odds; negative if the forecasts were too extreme
    p_value: Array


@np.errstate(all="ignore")
def calibration_test(sums: BucketSums) -> CalibrationTest:
    from scipy.special import chdtrc

    surplus = sums.total("event_weight") - sums.total("forecast_sum")
    variance = sums.total("level_variance")
    level = surplus / np.sqrt(variance)

    # The slope is judged after the level has been allowed for. One distinct forecast says nothing about it.
    centre = sums.total("level_slope_covariance") / variance
    slope_variance = sums.total("slope_variance") - centre**2 * variance
    varied = slope_variance > 1e-9 * (sums.total("slope_variance") + variance)
    slope = np.where(varied, (sums.total("slope_score") - centre * surplus) / np.sqrt(slope_variance), 0)

    # The level's heavy tail is an excess of the rarer outcome. The slope hangs on the few outermost forecasts, so
    # both its tails are heavy; the factor comes from simulating rare events.
    tails = np.sqrt(np.maximum(sums.total("fourth_cumulant"), 0)) / variance
    toward_rarer = np.where(centre < 0, level, -level)
    statistic = _tempered(toward_rarer, tails) + _tempered(np.abs(slope), tails * (0.5 + 3 * tails))

    # Certain forecasts have no variance: they pass if all came true, and fail outright if one did not.
    p_value = np.where(variance > 0, chdtrc(1 + varied, statistic), sums.total("loss_sum") == 0)
    return CalibrationTest(
        level=level,
        slope=np.where(variance > 0, slope, -np.inf),
        p_value=np.where(sums.size > 0, p_value, np.nan),
    )


def _tempered(z: Array, tails: Array) -> Array:
    """z^2, but growing like a Poisson deviance where few events are expected and the normal tail is too thin."""
    excess = z * tails
    deviance = 2 * ((1 + excess) * np.log1p(excess) - excess) / tails**2
    return np.where((np.abs(excess) > 1e-4) & (excess > -1), deviance, z * z)
