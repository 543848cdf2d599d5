"""Intervals for the scores when only clusters are independent. docs/uncertainty.md gives the formulas."""

import numpy as np
lazy from scipy.sparse import csr_array

from polars_calib.arrays import Array, Sums, divide, sum_by
from polars_calib.intervals import Interval, normal_quantile, wald, wilson
from polars_calib.scoring.bias import SampledBias
from polars_calib.scoring.calibration_test import over_classes
from polars_calib.scoring.clustered_test import clustered_test
from polars_calib.scoring.clusters import ClusterSums
from polars_calib.scoring.decomposition import Decomposition
from polars_calib.scoring.interval_formulas import (
    calibration_lower,
    divergence_interval,
    end_columns,
    entropy_range,
    imagined_rows_variance,
    losses_if_each_occurs,
    skill_null_variance,
)
from polars_calib.scoring.losses import Brier, Loss
from polars_calib.scoring.sampling import Sampling

ROWS_AT_ONCE = 1024  # of a product of sparse matrices


@np.errstate(all="ignore")
def clustered_intervals(split: ClusterSums, scores: Sums, decomposition: Decomposition, confidence: float) -> Sums:
    """The `confidence=` columns of these scores. Those without a clustered formula are NaN."""
    sums, loss = split.sums, decomposition.loss
    sampling = Sampling(sums)
    p_value = clustered_test(split, sampling).p_value
    debiased = np.full(len(scores["n"]), np.nan)
    if decomposition.sums_classes:
        valid = split.of_groups.count > 1
        ends = {loss.column: _multiclass_score(split, sampling, loss, scores[loss.column], confidence)}
        p_value = over_classes(sums, sampling, p_value)
        if loss.bounded:
            debiased = sums.by_class(_Calibration(split, sampling).debiased).sum(axis=1)
    else:
        valid = split.of_forecasters.count > 1
        ends = _whole_scores(split, sampling, loss, scores, confidence)
        if loss.bounded:  # only a square can be estimated from products between clusters
            calibration = _Calibration(split, sampling)
            debiased = calibration.debiased
            ends["calibration"] = calibration.interval(scores["calibration"], confidence)
    return end_columns(loss, scores, ends, valid) | {"calibration_debiased": debiased, "calibration_p_value": p_value}


def _whole_scores(
    split: ClusterSums, sampling: Sampling, loss: Loss, scores: Sums, confidence: float
) -> dict[str, Interval]:
    clusters = split.of_forecasters
    t = clusters.quantile(confidence)
    score, uncertainty, base_rate = scores[loss.column], scores["uncertainty"], scores["base_rate"]
    losses = [loss.of(scores["mean_forecast"], outcome) for outcome in (0.0, 1.0)]
    imagined = imagined_rows_variance(losses, score, _outcome_sizes(split, sampling), normal_quantile(confidence))

    ratio = (score / uncertainty)[split.owner]
    stake = loss.stake(base_rate)[split.owner]
    skill_variance = clusters.variance(ratio * stake * split["event_weight"] - split["loss_sum"]) / uncertainty**2
    skill_variance *= sampling.variance_factor
    score_variance = clusters.variance(split["loss_sum"]) * sampling.variance_factor
    size = split.size(sampling.size(base_rate))
    return {
        loss.column: wald(score, score_variance + imagined, t, most=loss.most),
        "uncertainty": entropy_range(loss, *wilson(base_rate, size, t)),
        "skill": wald(
            scores["skill"], skill_variance + skill_null_variance(loss, scores, size), t, least=-np.inf, most=1
        ),
    }


def _outcome_sizes(split: ClusterSums, sampling: Sampling) -> list[Array]:
    """The whole weight, counted in independent non-events and events."""
    rows = sampling.size(split.sums.total("event_weight") / split.sums.weight)
    return [size * split.size(rows) / rows for size in sampling.outcome_sizes]


def _multiclass_score(split: ClusterSums, sampling: Sampling, loss: Loss, score: Array, confidence: float) -> Interval:
    sums, clusters = split.sums, split.of_groups
    sizes = sums.by_class(_outcome_sizes(split, sampling)[1]).T
    imagined = imagined_rows_variance(losses_if_each_occurs(sums, loss), score, sizes, normal_quantile(confidence))
    variance = clusters.variance(split["loss_sum"]) + imagined
    return wald(score, variance, clusters.quantile(confidence), most=2 * loss.most)


class _Calibration:
    """The Brier score's calibration term. Two clusters' errors share no noise, so their product is unbiased."""

    def __init__(self, split: ClusterSums, sampling: Sampling) -> None:
        self._split = split
        self._sampling = sampling
        sums, buckets = split.sums, split.of_buckets
        self._share = divide(sums["weight"], sums.weight[sums.owner], 0)
        self._gap = sums["mean_forecast"] - sums["observed"]
        self._single = buckets.count < 2
        self._too_sparse = (sums.total(self._share * self._single) > 0.5) | (split.of_forecasters.count < 2)

        # Each cluster's part of its bucket's gap, and the share of the bucket's pairs that lie in different clusters.
        self._errors = (split["forecast_sum"] - split["event_weight"]) / sums["weight"][split.bucket]
        apart = np.where(self._single, 0, 1 - 1 / buckets.size)
        self._scale = divide(self._share, apart, 0)
        products = self._gap**2 - sum_by(split.bucket, self._errors**2, len(apart))
        proven = self._scale * products  # a bucket of one cluster counts as all noise
        self._proven = self._estimate = sums.total(proven)
        if not sampling.by_outcome.any():
            return

        # The rows that were kept misjudge their own noise, so take off what is expected, as without clusters.
        sampled = SampledBias(sums, sampling, Brier())
        own_noise, own_pairs = (sums[name] / sums["weight"] ** 2 for name in ("level_squares", "w2"))

        def without(bias: Array) -> Array:
            if_sampled = np.where(sampled.emptied, 0, self._share * (products + own_noise - bias) / (apart + own_pairs))
            return sums.total(np.where(sampling.thinned & ~self._single, if_sampled, proven))

        self._proven, self._estimate = without(sampled.cautious), without(sampled.expected)

    @property
    def debiased(self) -> Array:
        return np.where(self._too_sparse, np.nan, self._estimate)

    def interval(self, estimate: Array, confidence: float) -> Interval:
        split, sums = self._split, self._split.sums
        t = split.of_forecasters.quantile(confidence)
        gap = self._gap[split.bucket]
        influence = 2 * gap * (split["forecast_sum"] - split["event_weight"]) - gap**2 * split["weight"]
        variance = split.of_forecasters.variance(influence)
        bias = estimate - self._proven
        null_variance = np.maximum(self._variance_of_products(), self._claimed_variance())
        lower = calibration_lower(
            estimate, bias, variance, null_variance, t, sampling=self._sampling, confidence=confidence
        )

        # A bucket of one cluster rules out no fault beyond the noise that its forecast claims.
        forecast = sums["mean_forecast"]
        unexplained = np.maximum(self._gap**2 - forecast * (1 - forecast), 0)
        least_bias = bias - sums.total(self._share * self._single * unexplained)
        _, upper = divergence_interval(estimate, least_bias, variance, null_variance, t)
        return lower, np.where(self._too_sparse, np.nan, upper)

    def _claimed_variance(self) -> Array:
        """What unrelated buckets would give. It knows of upsets that did not happen."""
        sums = self._split.sums
        forecast = sums["mean_forecast"]
        noise = forecast * (1 - forecast) / self._split.bucket_size(self._sampling.bucket_size(forecast))
        return 2 * sums.total(np.where(self._single, 0, self._share * noise) ** 2)

    def _variance_of_products(self) -> Array:
        """For true forecasts: twice the sum, over pairs of clusters, of their product squared.

        A cluster may move many buckets at once, so the products are added over the buckets before they are squared.
        """
        split, clusters = self._split, self._split.of_forecasters
        values = self._errors * np.sqrt(self._scale[split.bucket])
        matrix = csr_array((values, (clusters.unit, split.bucket)), shape=(len(clusters.owner), len(self._scale)))
        owner = clusters.owner
        # Products between clusters and between buckets have the same sum of squares, so take the cheaper.
        if np.square(np.bincount(clusters.unit)).sum() < np.square(np.bincount(split.bucket)).sum():
            matrix, owner = matrix.T.tocsr(), split.sums.owner
        transposed = matrix.T.tocsr()
        squares = np.zeros(len(owner))
        for start in range(0, len(owner), ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            squares[some] = (matrix[some] @ transposed).power(2).sum(axis=1)
        with_itself = clusters.total(clusters.by_unit(values**2) ** 2)
        return 2 * np.maximum(sum_by(owner, squares, len(with_itself)) - with_itself, 0)
