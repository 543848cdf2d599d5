"""What all groups together show of the sampling, for a group that happens to have kept none of the heavy rows."""

from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, divide
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.outcome_weights import EVIDENT, OutcomeWeights

NOTABLE_FACTOR = 1.2  # a smaller one hardly moves an interval, and is not worth making a group depend on the others
LEAST_HEAVY_ROWS = 4  # in all groups, so that one odd weight does not pass for sampling


class AllGroups:
    """Results have a value for each forecaster in each group. They use only ratios, since groups may differ in unit.

    When one class is sampled, only some of another class's non-events are heavy, and a small group may have none.
    An outcome's *design effect* is its number of rows over their effective number.
    """

    def __init__(self, sums: BucketArrays, *, whole: OutcomeWeights, buckets: OutcomeWeights) -> None:
        self._sums = sums
        self._whole = whole
        self._buckets = buckets
        self._own_effects = 1 / np.stack(whole.evenness)

    def weight_ratio(self) -> Array:
        """An event's typical weight over a non-event's, or 1 unless they evidently differ."""
        whole = self._whole
        log_ratio = self._mean(np.log(whole.of_event / whole.of_other), weight=whole.pairs)
        return np.where(self._outcomes_differ, np.exp(log_ratio), 1)

    @cached_property
    def sampled_alike(self) -> Array:
        """Whether weights evidently depend on the outcome, and the group's own differ from the rest only by chance."""
        by_chance = self._variance_of_log_odds(self._usual_effects - 1)
        return self._outcomes_differ & (self._gap**2 < EVIDENT**2 * by_chance + 1e-12)

    def variance_factor(self) -> Array:
        """For the heavy rows that a group may lack. They could not have moved its log odds by more than its `_gap`."""
        lacking = self._variance_of_log_odds(np.maximum(self._usual_effects - self._own_effects, 0))
        factor = 1 + np.minimum(lacking, self._gap**2) / self._variance_of_log_odds(self._own_effects)
        return np.where(self.sampled_alike & (factor > NOTABLE_FACTOR), factor, 1)

    def _variance_of_log_odds(self, design_effects: Array) -> Array:
        return (design_effects / self._whole.rows).sum(axis=0)

    @cached_property
    def _gap(self) -> Array:
        """How far the ratio of the outcomes' mean weights lies from the usual one, in logarithms."""
        of_others, of_events = self._whole.means
        log_ratio = np.log(of_events / of_others)
        return log_ratio - self._mean(log_ratio, weight=self._whole.pairs)

    @cached_property
    def _usual_effects(self) -> Array:
        """Unevenness that both outcomes share is a group's own. Only what one has beyond it comes from sampling."""
        shared = self._own_effects.min(axis=0)
        sums = self._sums
        carrying_rows = sums.total("level_squares") ** 2 / sums.total("level_fourth_powers")
        usual = []
        for own, rows in zip(self._own_effects, self._whole.rows, strict=True):
            beyond = own / shared - 1
            heavy_rows = self._sum(rows * beyond) ** 2 / self._sum((rows * beyond) ** 2 / carrying_rows)
            usual.append(1 + np.where(heavy_rows >= LEAST_HEAVY_ROWS, self._mean(beyond, weight=rows), 0))
        return shared * np.stack(usual)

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
