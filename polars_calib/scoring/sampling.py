"""What the weights say about how the rows were sampled, and so how many rows they are worth.

Click logs keep a share of one outcome and weight it back. A rate is then as noisy as the rows of its rarer outcome make
it, which can be far from what the weights of all rows suggest. Without evidence of that, all weights are pooled, since
a few events say little about how heavy an event can be.

Sampling may depend on the forecast too. So weights are compared within *bands* of buckets, one log odds wide.
"""

from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide, max_by, sum_by
from polars_calib.scoring.all_groups import AllGroups
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.outcome_weights import EVIDENT, WEIGHT_SUMS, OutcomeWeights
from polars_calib.scoring.terms import SECOND_ORDER

EVIDENT_IN_ONE_BAND = 4
FEW_PAIRS = 3  # of an event and a non-event in one bucket; so few cannot show that their weights are alike
OUTERMOST_BAND = 16


class Sampling:
    def __init__(self, sums: BucketArrays) -> None:
        self._sums = sums
        self._whole = OutcomeWeights(*(sums.total(name) for name in WEIGHT_SUMS))

    @cached_property
    def by_outcome(self) -> Array:
        """For each forecaster in each group, whether its events evidently have other weights than its non-events."""
        if not self._varies.any():
            return self._varies
        # Weights that depend on the forecast alone differ between the outcomes too, but not within a bucket.
        few_mixed_buckets = self._sums.total(self._buckets.pairs) < self._whole.pairs / 3
        return self._has_both & (self._differ_within_buckets() | (self._differ_overall & few_mixed_buckets))

    @cached_property
    def maybe_by_outcome(self) -> Array:
        """The same on less evidence. One heavy row is enough to mislead the test, but too little to prove anything."""
        if not self._varies.any():
            return self._varies
        too_few_to_refute = self._sums.total(self._buckets.pairs) < FEW_PAIRS
        suspected = (self._differ_overall & too_few_to_refute) | self._all_groups.sampled_alike
        return self.by_outcome | (self._varies & suspected)

    @cached_property
    def _has_both(self) -> Array:
        return np.isfinite(self._whole.of_event + self._whole.of_other + self._whole.pooled_size)

    @cached_property
    def _varies(self) -> Array:
        return self._has_both & (self._whole.excess_variance > 0)

    @property
    def _differ_overall(self) -> Array:
        return self._whole.excess**2 > EVIDENT**2 * self._whole.excess_variance

    @cached_property
    def _lacks(self) -> tuple[Array, Array]:
        """For each forecaster in each group, whether it has no non-events, and whether no events."""
        has_rows = self._sums.weight > 0
        return has_rows & (self._whole.others == 0), has_rows & (self._sums.total("event_kept") == 0)

    @cached_property
    def chance_of_one_outcome(self) -> Array:
        """For a group that lacks a sampled outcome, the chance of that if its forecasts are true. Otherwise 0."""
        sums, heavier = self._sums, self._lacking_weight
        if (heavier == 1).all():
            return np.zeros(len(heavier))
        forecast = divide(sums["forecast_sum"], sums["weight"], 0.5).clip(0, 1)
        of_seen = np.where(self._lacks[0][sums.owner], forecast, 1 - forecast)
        among_kept = of_seen / (of_seen + (1 - of_seen) / heavier[sums.owner])
        return np.where(heavier > 1, np.exp(sums.total(sums["kept"] * np.log(among_kept))), 0)

    @cached_property
    def _lacking_weight(self) -> Array:
        """For each forecaster in each group, how many of its rows one row of the outcome that it lacks would weigh.

        Such a group cannot show that the outcome was sampled, but the other groups can. This is 1 unless they do.
        """
        lacks_others, lacks_events = self._lacks
        if self._sums.groups < 2 or not (lacks_events | lacks_others).any():
            return np.ones(len(lacks_events))
        ratio = self._all_groups.weight_ratio()
        return np.maximum(np.select([lacks_events, lacks_others], [ratio, 1 / ratio], 1), 1)

    @cached_property
    def variance_factor(self) -> Array:
        """For each forecaster in each group, the factor on its variances for heavy rows that it may lack by chance."""
        if self._sums.groups < 2 or not self._varies.any():
            return np.ones(len(self._varies))
        return self._all_groups.variance_factor()

    @cached_property
    def _all_groups(self) -> AllGroups:
        return AllGroups(self._sums, whole=self._whole, buckets=self._buckets)

    def _differ_within_buckets(self) -> Array:
        sums, buckets = self._sums, self._buckets
        overall = sums.total(buckets.excess) ** 2 > EVIDENT**2 * sums.total(buckets.excess_variance)
        in_band = self._of_band(buckets.excess) ** 2 > EVIDENT_IN_ONE_BAND**2 * self._of_band(buckets.excess_variance)
        return overall | (max_by(sums.owner, in_band, len(overall)) > 0)

    @property
    def thinned(self) -> Array:
        """Whether each bucket's outcomes were sampled differently."""
        return self.by_outcome[self._sums.owner] & (self._sums["weight"] > 0)

    @property
    def own_outcome_sizes(self) -> tuple[Array, Array]:
        """The whole weight, counted in non-events and in events."""
        return self._whole.total / self._whole.of_other, self._whole.total / self._whole.of_event

    @cached_property
    def outcome_sizes(self) -> tuple[Array, Array]:
        """The same, but with all weights pooled unless they depend on the outcome."""
        in_others, in_events = np.where(self.by_outcome, self.own_outcome_sizes, self._whole.pooled_size)
        lacks_others, lacks_events = self._lacks
        heavier = self._lacking_weight
        return in_others / np.where(lacks_others, heavier, 1), in_events / np.where(lacks_events, heavier, 1)

    def size(self, rate: Array) -> Array:
        """How many equally weighted rows would measure this overall rate as well. Pooling may only lower it."""
        whole = self._whole
        own = whole.total / (whole.of_event * (1 - rate) + whole.of_other * rate)
        size = np.where(self.by_outcome | (own < whole.pooled_size), own, whole.pooled_size / self._lacking_weight)
        return size / self.variance_factor

    def bucket_size(self, rate: Array) -> Array:
        """The same for each bucket."""
        pooled_size = self._buckets.pooled_size / (self._lacking_weight * self.variance_factor)[self._sums.owner]
        if not self.by_outcome.any():
            return pooled_size
        of_other, of_event = self.row_weights
        own = self._buckets.total / (of_event * (1 - rate) + of_other * rate)
        return np.where(self.thinned, own, pooled_size)

    @property
    def evenness(self) -> tuple[Array, Array]:
        """Of each forecaster's non-events and events: their effective number over their real one."""
        return self._whole.evenness

    @cached_property
    def likely_odds(self) -> Array:
        """Of an event in each bucket, from its forecasts and the bias that all buckets share."""
        sums = self._sums
        expected = sums.total("forecast_sum")
        bias = sums.total("event_weight") / expected * (sums.weight - expected) / sums.total(self.other_weight)
        forecast = (sums["forecast_sum"] / sums["weight"]).clip(0, 1)
        odds = forecast * bias[sums.owner] / (1 - forecast)
        return np.where(np.isnan(odds), 1, odds)

    @property
    def other_weight(self) -> Array:
        """Of all the non-events in each bucket."""
        return self._buckets.others

    @cached_property
    def row_weights(self) -> tuple[Array, Array]:
        """Of each bucket's non-events and events, at least its band's. A band that lacks one takes their ratio."""
        band = OutcomeWeights(*(self._of_band(self._sums[name]) for name in WEIGHT_SUMS))
        ratio = (self._whole.of_event / self._whole.of_other)[self._sums.owner]
        of_other = np.where(np.isnan(band.of_other), band.of_event / ratio, band.of_other)
        of_event = np.where(np.isnan(band.of_event), band.of_other * ratio, band.of_event)
        return np.fmax(of_other, self._buckets.of_other), np.fmax(of_event, self._buckets.of_event)

    @cached_property
    def _buckets(self) -> OutcomeWeights:
        return OutcomeWeights(*(self._sums[name].astype(float) for name in WEIGHT_SUMS))

    @cached_property
    def _bands(self) -> Array:
        forecast = divide(self._sums["forecast_sum"], self._sums["weight"], 0.5).clip(1e-12, 1 - 1e-12)
        band = np.floor(np.log(forecast / (1 - forecast)) + 1e-9).clip(-OUTERMOST_BAND, OUTERMOST_BAND - 1)
        return self._sums.owner * 2 * OUTERMOST_BAND + OUTERMOST_BAND + band.astype(np.int64)

    def _of_band(self, values: Array) -> Array:
        """For each bucket, the sum over its band."""
        return np.bincount(self._bands, values)[self._bands]


@np.errstate(all="ignore")
def sampled_sums(buckets: pl.DataFrame, groups: int, forecasters: int) -> BucketArrays:
    """The buckets' sums, in the units in which they were sampled."""
    sums = BucketArrays(buckets, groups, forecasters)
    return _by_sampled_rows(sums) if "same_row_products" in buckets.schema else sums


def _by_sampled_rows(sums: BucketArrays) -> BucketArrays:
    """If weights depend on the outcome though some rows of `trials` have both, then whole rows were sampled.

    The trials of a row with one outcome came or went together, so they count as fewer and heavier ones.
    """
    by_rows = Sampling(sums).by_outcome & (sums.total("in_mixed_rows") > 0)

    def split(name: str) -> Array:
        return np.stack([sums[name] - sums[f"event_{name}"], sums[f"event_{name}"]])

    products, squares = (
        sum_by(sums.owner, split(name), len(by_rows)) for name in ("same_row_products", "level_squares")
    )
    trials_together = np.where(by_rows, 1 + divide(products, squares, 0), 1)[:, sums.owner]
    scaled = {name: split(name) * trials_together for name in SECOND_ORDER} | {"kept": split("kept") / trials_together}
    columns = {name: parts.sum(axis=0) for name, parts in scaled.items()}
    columns |= {f"event_{name}": parts[1] for name, parts in scaled.items()}
    return BucketArrays(sums.table.with_columns(**columns), sums.groups, sums.forecasters)
