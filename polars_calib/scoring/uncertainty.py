"""Intervals for the scores, from sums alone. docs/uncertainty.md gives the formulas and their sources."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, Sums, divide
from polars_calib.intervals import Interval, effective_size, normal_quantile, wald, wilson
from polars_calib.scoring.bias import SampledBias, log_bias
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.calibration_test import calibration_test, over_classes
from polars_calib.scoring.decomposition import PARTS, Decomposition
from polars_calib.scoring.interval_formulas import (
    base_rate_bias,
    calibration_lower,
    divergence_interval,
    end_columns,
    entropy_range,
    finite_or_zero,
    imagined_rows_variance,
    losses_if_each_occurs,
    skill_null_variance,
)
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.sampling import Sampling

ONE_ROW = 1 + 1e-9  # an effective size up to this is a single row
NEARLY_ONE_ROW = 1.25  # below this effective size, one row has about nine tenths of the weight


def uncertainty_columns(loss: Loss) -> list[str]:
    ends = [f"{name}_{end}" for name in [loss.column, *PARTS] for end in ("lower", "upper")]
    return [*ends, "calibration_debiased", "calibration_p_value"]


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
        self.rows = np.nan_to_num(effective_size(sums["weight"], sums["w2"], power=4), nan=1)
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
        stake = finite_or_zero(self.loss.stake(rate))
        return _Influence(constant=self.loss.entropy(rate) - stake * rate, outcome=stake)

    def divergence(self) -> _Influence:
        forecast, observed = self.forecast, self.observed
        by_forecast = np.nan_to_num(self.loss.curvature(forecast) * (forecast - observed))
        by_outcome = finite_or_zero(self.loss.stake(forecast)) - finite_or_zero(self.loss.stake(observed))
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
        return finite_or_zero(self.loss.divergence(self.forecast, self.observed))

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


def _imagined_outcomes(noise: _Noise, scores: Sums, z: float) -> Array:
    losses = [noise.loss.of(scores["mean_forecast"], outcome) for outcome in (0.0, 1.0)]
    return imagined_rows_variance(losses, scores[noise.loss.column], noise.sampling.outcome_sizes, z)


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
    base_bias = base_rate_bias(loss, base_rate, noise.sampling.size(base_rate))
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
