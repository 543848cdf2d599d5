"""What all groups together show of the sampling, for a group that happens to have kept none of the heavy rows."""

from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, divide
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.outcome_weights import EVIDENT, OutcomeWeights

NOTABLE_FACTOR = 1.2  # a smaller one hardly moves an interval, and is not worth making a group depend on the others


class AllGroups:
    """Results have a value for each forecaster in each group. They use only ratios, since groups may differ in unit."""

    def __init__(self, sums: BucketArrays, *, whole: OutcomeWeights, buckets: OutcomeWeights) -> None:
        self._sums = sums
        self._whole = whole
        self._buckets = buckets

    def weight_ratio(self) -> Array:
        """An event's typical weight over a non-event's, or 1 unless they evidently differ."""
        whole = self._whole
        log_ratio = self._mean(np.log(whole.of_event / whole.of_other), weight=whole.pairs)
        return np.where(self._outcomes_differ, np.exp(log_ratio), 1)

    def unseen_spread(self) -> Array:
        """A factor on the variance of a group's rate, if its weights could be more even than the others' by chance.

        When one class is sampled, only some of another class's non-events are heavy, and a small group may have none.
        """
        own, rows = self._spread, self._whole.rows
        factor = (np.maximum(self._usual_spread, own) / rows).sum(axis=0) / (own / rows).sum(axis=0)
        return np.where(self.sampled_alike & (factor > NOTABLE_FACTOR), factor, 1)

    @cached_property
    def sampled_alike(self) -> Array:
        """Whether weights evidently depend on the outcome, and the group's own differ from the rest only by chance."""
        whole = self._whole
        log_ratio = np.log(whole.means[1] / whole.means[0])
        gap = log_ratio - self._mean(log_ratio, weight=whole.pairs)
        gap_variance = ((self._usual_spread - 1) / whole.rows).sum(axis=0)
        return self._outcomes_differ & (gap**2 < EVIDENT**2 * gap_variance + 1e-12)

    @cached_property
    def _spread(self) -> Array:
        """Of the non-events and the events: their real number over their effective one."""
        return 1 / np.stack(self._whole.evenness)

    @cached_property
    def _usual_spread(self) -> Array:
        by_outcome = zip(self._spread, self._whole.rows, strict=True)
        return np.stack([self._mean(spread, weight=rows) for spread, rows in by_outcome])

    @cached_property
    def _outcomes_differ(self) -> Array:
        sums = self._sums
        in_standard_errors = divide(self._buckets.excess, np.sqrt(self._buckets.excess_variance), 0)
        excess = self._sum(sums.total(in_standard_errors))
        return excess**2 > EVIDENT**2 * self._sum(sums.total(in_standard_errors != 0))

    def _sum(self, values: Array) -> Array:
        return np.tile(self._sums.by_class(np.nan_to_num(values)).sum(axis=0), self._sums.groups)

    def _mean(self, values: Array, *, weight: Array) -> Array:
        weight = np.where(np.isfinite(values), weight, 0)
        return divide(self._sum(weight * values), self._sum(weight), 0)
