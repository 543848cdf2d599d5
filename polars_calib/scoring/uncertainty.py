"""Intervals for the scores, from sums alone. docs/uncertainty.md gives the formulas and their sources."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from polars_calib.arrays import Array, Sums, divide
from polars_calib.intervals import Interval, effective_size, normal_quantile, wald, wilson
from polars_calib.scoring.bias import SampledBias, log_bias
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.calibration_test import calibration_test, over_classes
from polars_calib.scoring.decomposition import PARTS, Decomposition
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.sampling import Sampling

ONE_ROW = 1 + 1e-9  # an effective size up to this is a single row
NEARLY_ONE_ROW = 1.25  # below this effective size, one row has about nine tenths of the weight


def uncertainty_columns(loss: Loss) -> list[str]:
    ends = [f"{name}_{end}" for name in [loss.column, *PARTS] for end in ("lower", "upper")]
    return [*ends, "calibration_debiased", "calibration_p_value"]


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


class _Influence(NamedTuple):
    """How one row moves an estimate: a constant, plus multiples of its forecast, outcome and loss. All by bucket."""

    constant: Array | float = 0
    forecast: Array | float = 0
    outcome: Array | float = 0
    loss: Array | float = 0

    def __sub__(self, other: _Influence) -> _Influence:
        return _Influence(*(ours - theirs for ours, theirs in zip(self, other, strict=True)))


class _Noise:
    """The sampling noise of each forecaster's decomposition."""

    def __init__(self, sums: BucketArrays, loss: Loss) -> None:
        self.sums = sums
        self.loss = loss
        self.forecast = sums["mean_forecast"]
        self.observed = sums["observed"]
        self.share = divide(sums["weight"], sums.weight[sums.owner], 0)
        self.sampling = Sampling(sums)
        self.rows = np.nan_to_num(effective_size(sums["weight"], sums["w2"]), nan=1)
        self.single = self.rows < ONE_ROW
        # Buckets that mostly hold one row cannot tell noise from miscalibration.
        self.too_sparse = sums.total(self.share * self.single) > 0.5

    def mean(self, by_bucket: Array) -> Array:
        """The weighted mean over the buckets, or NaN where they are too sparse."""
        return np.where(self.too_sparse, np.nan, self.sums.total(self.share * by_bucket))

    def variance(self, influence: _Influence) -> Array:
        """The delta-method variance of an estimate that is the weighted mean of this influence."""
        sums = self.sums
        constant, forecast, outcome, loss = influence
        total = constant * sums["weight"] + forecast * sums["forecast_sum"] + outcome * sums["event_weight"]
        total += loss * sums["loss_sum"]
        centred = constant - (sums.total(total) / sums.weight)[sums.owner]
        squares = centred * (centred * sums["w2"] + 2 * forecast * sums["w2_forecast"] + 2 * outcome * sums["event_w2"])
        squares += forecast * (forecast * sums["w2_forecast_squared"] + 2 * outcome * sums["event_w2_forecast"])
        squares += outcome**2 * sums["event_w2"]
        if np.any(loss):
            with_loss = (
                centred * sums["w2_loss"] + forecast * sums["w2_forecast_loss"] + outcome * sums["event_w2_loss"]
            )
            squares += loss * (loss * sums["w2_loss_squared"] + 2 * with_loss)
        variance = np.maximum(sums.total(squares), 0) / sums.weight**2 * sums.size / (sums.size - 1)
        return variance * self.sampling.variance_factor

    def entropy(self, rate: Array) -> _Influence:
        stake = _finite(self.loss.stake(rate))
        return _Influence(constant=self.loss.entropy(rate) - stake * rate, outcome=stake)

    def divergence(self) -> _Influence:
        forecast, observed = self.forecast, self.observed
        by_forecast = np.nan_to_num(self.loss.curvature(forecast) * (forecast - observed))
        by_outcome = _finite(self.loss.stake(forecast)) - _finite(self.loss.stake(observed))
        constant = self.loss.divergence(forecast, observed) - by_forecast * forecast - by_outcome * observed
        return _Influence(constant=constant, forecast=by_forecast, outcome=by_outcome)

    @cached_property
    def _sampled(self) -> SampledBias | None:
        return SampledBias(self.sums, self.sampling, self.loss) if self.sampling.by_outcome.any() else None

    def _bias(self, *, if_single: Array, cautious: bool) -> Array:
        """What noise in its observed rate is expected to move from each bucket's entropy to its divergence.

        In a sampled log, intervals take off a `cautious`, larger amount, which keeps false alarms rare.
        `calibration_debiased` takes off only what is expected, so that it is right on average.
        """
        if self.loss.bounded:
            bias = self.loss.entropy(self.observed) / (self.rows - 1)  # Ferro and Fricker
        else:
            bias = log_bias(self.forecast, self.rows)
        bias = np.where(self.single, if_single, bias)
        sampled = self._sampled
        if sampled is None:
            return bias
        if_sampled = np.where(sampled.emptied, self._divergence, sampled.cautious if cautious else sampled.expected)
        return np.where(self.sampling.thinned, if_sampled, bias)

    @cached_property
    def _divergence(self) -> Array:
        return _finite(self.loss.divergence(self.forecast, self.observed))

    def divergence_bias(self, *, cautious: bool) -> Array:
        """For all that a bucket of one row can show, its divergence is noise."""
        bias = self._bias(if_single=self._divergence, cautious=cautious)
        if not cautious:
            return bias
        bias = np.where(self.rows < NEARLY_ONE_ROW, self._divergence, bias)
        is_one_heavy_row = self.sampling.thinned & (self.rows < 2)  # which outweighs any others
        return np.where(is_one_heavy_row, np.maximum(bias, self._divergence), bias)

    def entropy_bias(self) -> Array:
        """A bucket of one row is given the noise that its forecast claims."""
        return self._bias(if_single=self.loss.entropy(self.forecast), cautious=True)

    def null_variance(self) -> Array:
        """The variance that remains in a sum of divergences when their true value is 0."""
        nearer_half = np.abs(self.forecast - 0.5) < np.abs(self.observed - 0.5)
        rate = np.where(nearer_half, self.forecast, self.observed)
        noise = np.nan_to_num(self.loss.curvature(rate) * rate * (1 - rate)) / self.rows
        if self._sampled is not None:
            noise = np.where(self.sampling.thinned, 2 * self._sampled.cautious, noise)
        return self.sums.total((self.share * noise) ** 2 / 2)


@np.errstate(all="ignore")
def intervals(sums: BucketArrays, scores: Sums, decomposition: Decomposition, confidence: float) -> Sums:
    """The `confidence=` columns of these scores."""
    z = normal_quantile(confidence)
    loss = decomposition.loss
    noise = _Noise(sums, loss)
    nothing = np.full(len(scores["n"]), np.nan)
    bias = noise.mean(noise.divergence_bias(cautious=False))
    p_value = calibration_test(sums, noise.sampling).p_value
    size = sums.size
    if decomposition.sums_classes:
        ends = {loss.column: _multiclass_score(noise, scores[loss.column], z)}
        # A multiclass log score has no part that belongs to one class alone, so nothing to correct by class.
        bias = sums.by_class(bias).sum(axis=1) if loss.bounded else nothing
        p_value = over_classes(sums, noise.sampling, p_value)
        size = sums.by_class(size)[:, 0]
    else:
        ends = _whole_scores(noise, scores, z)
    if decomposition.recalibrates:  # the buckets were chosen by looking at the outcomes
        bias = nothing
    elif not decomposition.sums_classes:
        ends |= _bucket_parts(noise, scores, confidence)
    columns = end_columns(loss, scores, ends, size > ONE_ROW)
    return columns | {"calibration_debiased": scores["calibration"] - bias, "calibration_p_value": p_value}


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
    squares = [(_finite(loss - score) / size) ** 2 for loss, size in zip(losses, sizes, strict=True)]
    return z * z / 2 * np.sum(squares, axis=0)


def _imagined_outcomes(noise: _Noise, scores: Sums, z: float) -> Array:
    losses = [noise.loss.of(scores["mean_forecast"], outcome) for outcome in (0.0, 1.0)]
    return imagined_rows_variance(losses, scores[noise.loss.column], noise.sampling.outcome_sizes, z)


def _base_bias(loss: Loss, base_rate: Array, size: Array) -> Array:
    """How far too low the noise in the base rate makes `uncertainty`, on average."""
    return np.nan_to_num(loss.curvature(base_rate) * base_rate * (1 - base_rate)) / (2 * size)


def skill_null_variance(loss: Loss, scores: Sums, size: Array) -> Array:
    """The variance from the square of that noise. A constant forecast of the base rate has no other."""
    relative_bias = _base_bias(loss, scores["base_rate"], size) / scores["uncertainty"]
    return 2 * ((1 - scores["skill"]) * relative_bias) ** 2


def _whole_scores(noise: _Noise, scores: Sums, z: float) -> dict[str, Interval]:
    """The intervals that do not depend on the buckets."""
    loss, owner = noise.loss, noise.sums.owner
    score, uncertainty = scores[loss.column], scores["uncertainty"]
    score_variance = noise.variance(_Influence(loss=1.0)) + _imagined_outcomes(noise, scores, z)

    size = noise.sampling.size(scores["base_rate"])
    low, high = wilson(scores["base_rate"], size, z)

    ratio = (score / uncertainty)[owner]
    on_uncertainty = noise.entropy(scores["base_rate"][owner])
    on_skill = _Influence(constant=on_uncertainty.constant * ratio, outcome=on_uncertainty.outcome * ratio, loss=-1.0)
    skill_variance = noise.variance(on_skill) / uncertainty**2 + skill_null_variance(loss, scores, size)
    return {
        loss.column: wald(score, score_variance, z, most=loss.most),
        "uncertainty": entropy_range(loss, low, high),
        "skill": wald(scores["skill"], skill_variance, z, least=-np.inf, most=1),
    }


def _bucket_parts(noise: _Noise, scores: Sums, confidence: float) -> dict[str, Interval]:
    z = normal_quantile(confidence)
    loss, base_rate = noise.loss, scores["base_rate"]
    bias = noise.mean(noise.entropy_bias())
    base_bias = _base_bias(loss, base_rate, noise.sampling.size(base_rate))
    null_variance = noise.null_variance()

    on_calibration = noise.divergence()
    on_classification = noise.entropy(noise.observed)
    on_resolution = noise.entropy(base_rate[noise.sums.owner]) - on_classification
    on_remainder = _Influence(loss=1.0) - on_calibration - on_classification
    classification_variance = noise.variance(on_classification) + null_variance + _imagined_outcomes(noise, scores, z)
    remainder_variance = np.where(noise.too_sparse, np.nan, noise.variance(on_remainder))
    calibration_variance, resolution_variance = noise.variance(on_calibration), noise.variance(on_resolution)
    resolution_bias = bias - base_bias
    return {
        "calibration": _calibration(noise, scores["calibration"], calibration_variance, null_variance, confidence),
        "resolution": divergence_interval(scores["resolution"], resolution_bias, resolution_variance, null_variance, z),
        "classification": wald(scores["classification"] + bias, classification_variance, z),
        "within_bucket": wald(scores["within_bucket"], remainder_variance, z, least=-np.inf),
    }


def _calibration(noise: _Noise, estimate: Array, variance: Array, null_variance: Array, confidence: float) -> Interval:
    """Buckets of one row prove no fault, and rule none out. So there is a lower end however many there are."""
    z = normal_quantile(confidence)
    bias = noise.divergence_bias(cautious=True)
    most_bias = noise.sums.total(noise.share * bias)
    lower = calibration_lower(
        estimate, most_bias, variance, null_variance, z, sampling=noise.sampling, confidence=confidence
    )
    least_bias = np.minimum(bias, noise.entropy_bias())
    _, upper = divergence_interval(estimate, noise.mean(least_bias), variance, null_variance, z)
    return lower, upper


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


def _multiclass_score(noise: _Noise, score: Array, z: float) -> Interval:
    """The interval of a multiclass score. Its classes share their rows, so the first has the weights of all."""
    sums, loss = noise.sums, noise.loss
    weight = sums.by_class(sums.weight)[:, 0]
    size = sums.by_class(sums.size)[:, 0]
    w2 = sums.by_class(sums.total("w2"))[:, 0]
    w2_loss = sums.by_class(sums.total("w2_loss")).sum(axis=1)
    w2_loss_squared = sums.by_class(sums.total("w2_loss_squared")).sum(axis=1)
    squares = np.maximum(w2_loss_squared - 2 * score * w2_loss + score**2 * w2, 0)
    variance = squares / weight**2 * size / (size - 1)

    sizes = sums.by_class(noise.sampling.outcome_sizes[1]).T
    imagined = imagined_rows_variance(losses_if_each_occurs(sums, loss), score, sizes, z)
    return wald(score, variance + imagined, z, most=2 * loss.most)


def losses_if_each_occurs(sums: BucketArrays, loss: Loss) -> Array:
    """The loss of each group's mean multiclass forecast, as classes by groups."""
    means = sums.by_class(sums.total("forecast_sum") / sums.weight).T
    if_absent, if_present = loss.of(means, 0.0), loss.of(means, 1.0)
    return if_absent.sum(axis=0) - if_absent + if_present
