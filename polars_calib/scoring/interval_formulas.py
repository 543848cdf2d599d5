"""The formulas that intervals share, whether rows are independent or come in clusters."""

from collections.abc import Iterable

import numpy as np
lazy from scipy.special import chdtri

from polars_calib.arrays import Array, Sums, divide
from polars_calib.intervals import Interval, normal_quantile
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.decomposition import PARTS
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.sampling import Sampling


def finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def end_columns(loss: Loss, scores: Sums, ends: dict[str, Interval], has_variance: Array) -> Sums:
    """Both ends of every score, widened to contain it, and NaN for those without an interval."""
    nothing = np.full(len(has_variance), np.nan)
    columns = {}
    for name in [loss.column, *PARTS]:
        lower, upper = ends.get(name, (nothing, nothing))
        valid = has_variance & np.isfinite(scores[name])
        columns[f"{name}_lower"] = np.where(valid & np.isfinite(lower), np.minimum(lower, scores[name]), np.nan)
        columns[f"{name}_upper"] = np.where(valid & np.isfinite(upper), np.maximum(upper, scores[name]), np.nan)
    return columns


def entropy_range(loss: Loss, low: Array, high: Array) -> Interval:
    """The least and most uncertainty of a base rate between these ends."""
    return np.minimum(loss.entropy(low), loss.entropy(high)), loss.entropy(np.clip(0.5, low, high))


def imagined_rows_variance(losses: Iterable[Array], score: Array, sizes: Iterable[Array], z: float) -> Array:
    """The variance from z^2 / 2 imagined rows with each loss, so that a sample without events still has some."""
    squares = [(finite_or_zero(loss - score) / size) ** 2 for loss, size in zip(losses, sizes, strict=True)]
    return z * z / 2 * np.sum(squares, axis=0)


def base_rate_bias(loss: Loss, base_rate: Array, size: Array) -> Array:
    """How far too low the noise in the base rate makes `uncertainty`, on average."""
    return np.nan_to_num(loss.curvature(base_rate) * base_rate * (1 - base_rate)) / (2 * size)


def skill_null_variance(loss: Loss, scores: Sums, size: Array) -> Array:
    """The variance from the square of that noise. A constant forecast of the base rate has no other."""
    relative_bias = base_rate_bias(loss, scores["base_rate"], size) / scores["uncertainty"]
    return 2 * ((1 - scores["skill"]) * relative_bias) ** 2


def calibration_lower(
    estimate: Array,
    bias: Array,
    variance: Array,
    null_variance: Array,
    z: Array | float,
    *,
    sampling: Sampling,
    confidence: float,
) -> Array:
    """The interval's lower end, allowing for skew. It is 0 where a sampled outcome may be missing by chance."""
    if_skewed = null_variance * _skew_allowance(bias, null_variance, confidence)
    lower, _ = divergence_interval(estimate, bias, variance, if_skewed, z)
    return np.where(sampling.chance_of_one_outcome > (1 - confidence) / 2, 0, lower)


def _skew_allowance(mean: Array, variance: Array, confidence: float) -> Array:
    """A factor on the noise's variance. Few buckets, or ones that move together, give it a chi-square's long tail."""
    freedom = np.clip(divide(2 * mean**2, variance, 1), 1, 1e6)
    quantile = (chdtri(freedom, (1 - confidence) / 2) - freedom) / np.sqrt(2 * freedom)
    return np.maximum(quantile / normal_quantile(confidence), 1) ** 2


def divergence_interval(
    estimate: Array, bias: Array, variance: Array, null_variance: Array, z: Array | float
) -> Interval:
    """An interval for a sum of divergences, whose variance grows in step with its true value t.

    It holds each t for which (estimate - bias - t)^2 <= z^2 (null_variance + t * variance / estimate).
    """
    debiased = np.maximum(estimate - bias, 0)
    slope = z * z * divide(variance, estimate, 0)
    middle = debiased + slope / 2
    half = np.sqrt(slope * debiased + slope * slope / 4 + z * z * null_variance)
    return np.maximum(middle - half, 0), middle + half


def losses_if_each_occurs(sums: BucketArrays, loss: Loss) -> Array:
    """The loss of each group's mean multiclass forecast, as classes by groups."""
    means = sums.by_class(sums.total("forecast_sum") / sums.weight).T
    if_absent, if_present = loss.of(means, 0.0), loss.of(means, 1.0)
    return if_absent.sum(axis=0) - if_absent + if_present
