"""The calibration test when only clusters are independent."""

import numpy as np
lazy from scipy.special import stdtr

from polars_calib.arrays import Array, divide
from polars_calib.scoring.calibration_test import CalibrationTest, calibration_test
from polars_calib.scoring.clusters import Clusters, ClusterSums
from polars_calib.scoring.sampling import Sampling

MIXED_ROWS_PRESUMED = 2  # so that a few pairs that agree by chance do not pass for repetition


@np.errstate(all="ignore")
def clustered_test(split: ClusterSums, sampling: Sampling) -> CalibrationTest:
    """The more cautious of two tests.

    The sandwich holds for any dependence within clusters, but is far too small if the rare upsets happen to be absent.
    The variance that the forecasts claim knows of those upsets.
    """
    observed = _sandwich_test(split)
    claimed = calibration_test(split.sums, sampling, repeats=_repeats(split))
    uncertain = split.sums.total("level_variance") > 0
    cautious = np.where(uncertain & (observed.p_value > claimed.p_value), observed, claimed)
    return CalibrationTest(*np.where(split.of_forecasters.count > 1, cautious, np.nan))


def _sandwich_test(split: ClusterSums) -> CalibrationTest:
    """A t test of each of the clusters' two scores, with Bonferroni's bound.

    Hotelling's joint test would lean on their correlation, and raise twice its level of false alarms with ten clusters.
    """
    clusters, sums = split.of_forecasters, split.sums
    surplus = sums.total("event_weight") - sums.total("forecast_sum")
    of_level = clusters.residuals(split["event_weight"] - split["forecast_sum"])
    of_slope = clusters.residuals(split["slope_score"])
    variance = clusters.total(of_level**2)
    level_varies = variance > 1e-18 * clusters.total(clusters.unit_weight**2)  # not if both sides of a game are listed
    level = np.where(level_varies, _studentised(clusters, surplus, of_level), 0)

    centre = divide(sums.total("level_slope_covariance"), sums.total("level_variance"), 0)
    beyond_level = of_slope - centre[clusters.owner] * of_level
    slope_variance = clusters.total(beyond_level**2)
    slope_varies = slope_variance > 1e-9 * (clusters.total(of_slope**2) + variance)
    slope_score = sums.total("slope_score") - centre * surplus
    slope = np.where(slope_varies, _studentised(clusters, slope_score, beyond_level), 0)

    tests = level_varies * 1 + slope_varies  # with none, this gives 0 and leaves it to the claimed variance
    least = 2 * stdtr(clusters.freedom, -np.maximum(np.abs(level), np.abs(slope)))
    return CalibrationTest(level, slope, np.minimum(tests * least, 1))


def _studentised(clusters: Clusters, total: Array, residuals: Array) -> Array:
    """A total in standard errors, drawn toward 0 by Hall's transformation if the clusters are skewed the other way.

    A sample that lacks its share of the long tail has both a mean that is off and a variance that is too small.
    """
    error = np.sqrt(clusters.total(residuals**2))
    skew = clusters.total((residuals / error[clusters.owner]) ** 3)
    t = total / error
    unskewed = t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6
    return np.clip(unskewed, np.minimum(t, 0), np.maximum(t, 0))


def _repeats(split: ClusterSums) -> Array:
    """The factor on the claimed variance: 1 if outcomes mix within clusters, and most if they are only repeated."""
    clusters = split.of_forecasters
    mixing = np.minimum(_mixing_in_clusters(split), _mixing_in_buckets(split))
    repetition = np.clip(1 - 2 * mixing, 0, 1)
    deviation = np.sqrt(split["weight"] * _spread(split["forecast_sum"], split["weight"]))
    if_repeated = divide(clusters.total(clusters.by_unit(deviation) ** 2), split.sums.total("level_variance"), 1)
    return 1 + repetition * np.maximum(if_repeated - 1, 0)


def _spread(part: Array, whole: Array) -> Array:
    """The sum of squares of outcomes about their mean, if this part of the weight are events."""
    return np.maximum(part * (1 - part / whole), 0)


def _mixing_in_clusters(split: ClusterSums) -> Array:
    """How much outcomes vary within clusters: about 1 for independent rows, and 0 if each cluster has one outcome."""
    clusters, sums = split.of_forecasters, split.sums
    within = clusters.total(_spread(clusters.by_unit(split["event_weight"]), clusters.unit_weight))
    as_forecast = clusters.total(_spread(clusters.by_unit(split["forecast_sum"]), clusters.unit_weight))
    as_observed = _spread(sums.total("event_weight"), sums.weight)
    return divide(within, np.minimum(as_forecast, as_observed), 0)


def _mixing_in_buckets(split: ClusterSums) -> Array:
    """The same among a cluster's rows in one bucket. A race's winner and loser mix in the cluster, but not there."""
    sums, weight = split.sums, split["weight"]
    pairs = np.maximum(1 - split["w2"] / weight**2, 0)  # a part of one row cannot mix
    within = split.total(_spread(split["event_weight"], weight))
    as_forecast = split.total(pairs * _spread(split["forecast_sum"], weight))
    # Forecasts of ten times too many events expect ten times too much mixing.
    observed = _spread(sums.total("event_weight"), sums.weight)
    expected = _spread(sums.total("forecast_sum"), sums.weight)
    as_observed = as_forecast * divide(observed, expected, 1)
    presumed = MIXED_ROWS_PRESUMED * sums.weight / sums.size
    return (within + presumed) / (np.minimum(as_forecast, as_observed) + presumed)
