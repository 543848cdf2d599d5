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
from polars_calib.scoring.bucket_arrays import BucketArrays, effective_size
from polars_calib.scoring.terms import SECOND_ORDER

EVIDENT = 3  # standard errors between the events' weights and the others'
EVIDENT_IN_ONE_BAND = 4
OUTERMOST_BAND = 16
_NAMES = ("kept", "event_kept", "weight", "event_weight", "w2", "event_w2")


class _Weights:
    """The weights of some sets of rows, by outcome. Rows without weight do not count."""

    @np.errstate(all="ignore")
    def __init__(self, n: Array, events: Array, weight: Array, event_weight: Array, w2: Array, event_w2: Array) -> None:
        self.total = weight
        self.others = np.where(n > events, np.maximum(weight - event_weight, 0), 0)
        self.pooled_size = effective_size(weight, w2)
        # The weight of the row that a random unit of weight belongs to, or NaN if there is none.
        self.of_event = divide(event_w2, event_weight)
        self.of_other = np.where(w2 > event_w2, divide(w2 - event_w2, self.others), np.nan)

        self.evenness = (self.others / (n - events) / self.of_other, event_weight / events / self.of_event)

        # The events' weight beyond their share, and its variance if they were a random choice of the rows.
        spread = w2 - weight * weight / n
        self.pairs = divide(events * (n - events), n, 0)
        varies = (self.pairs > 0) & (spread > 1e-10 * w2)  # otherwise the excess is only rounding
        self.excess = np.where(varies, event_weight - weight * events / n, 0)
        self.excess_variance = np.where(varies, spread * self.pairs / (n - 1), 0)


class Sampling:
    def __init__(self, sums: BucketArrays) -> None:
        self._sums = sums
        self._whole = _Weights(*(sums.total(name) for name in _NAMES))

    @cached_property
    def by_outcome(self) -> Array:
        """For each forecaster in each group, whether its events evidently have other weights than its non-events."""
        whole = self._whole
        has_both = np.isfinite(whole.of_event + whole.of_other + whole.pooled_size)
        if not (has_both & (whole.excess_variance > 0)).any():
            return np.zeros(len(has_both), bool)
        # Weights that depend on the forecast alone differ between the outcomes too, but not within a bucket.
        differ = whole.excess**2 > EVIDENT**2 * whole.excess_variance
        few_mixed_buckets = self._sums.total(self._buckets.pairs) < whole.pairs / 3
        return has_both & (self._differ_within_buckets() | (differ & few_mixed_buckets))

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
        sums, whole = self._sums, self._whole
        lacks_others, lacks_events = self._lacks
        if sums.groups < 2 or not (lacks_events | lacks_others).any():
            return np.ones(len(lacks_events))

        def over_groups(values: Array) -> Array:
            return np.tile(sums.by_class(np.nan_to_num(values)).sum(axis=0), sums.groups)

        # Each bucket's excess in standard errors, since the groups' weights may have different units.
        excess = divide(self._buckets.excess, np.sqrt(self._buckets.excess_variance), 0)
        is_evident = over_groups(sums.total(excess)) ** 2 > EVIDENT**2 * over_groups(sums.total(excess != 0))
        log_ratio = np.log(whole.of_event / whole.of_other)
        pairs = np.where(np.isfinite(log_ratio), whole.pairs, 0)
        ratio = np.exp(divide(over_groups(pairs * log_ratio), over_groups(pairs), 0))
        heavier = np.select([lacks_events, lacks_others], [ratio, 1 / ratio], 1)
        return np.where(is_evident, np.maximum(heavier, 1), 1)

    def _differ_within_buckets(self) -> Array:
        sums, buckets = self._sums, self._buckets
        overall = sums.total(buckets.excess) ** 2 > EVIDENT**2 * sums.total(buckets.excess_variance)
        in_band = self._of_band(buckets.excess) ** 2 > EVIDENT_IN_ONE_BAND**2 * self._of_band(buckets.excess_variance)
        return overall | (max_by(sums.owner, in_band, len(overall)) > 0)

    @property
    def thinned(self) -> Array:
        """Whether each bucket's outcomes were sampled differently."""
        return self.by_outcome[self._sums.owner] & (self._sums["weight"] > 0)

    @cached_property
    def outcome_sizes(self) -> tuple[Array, Array]:
        """The whole weight, counted in non-events and in events."""
        whole = self._whole
        in_others = np.where(self.by_outcome, whole.total / whole.of_other, whole.pooled_size)
        in_events = np.where(self.by_outcome, whole.total / whole.of_event, whole.pooled_size)
        lacks_others, lacks_events = self._lacks
        heavier = self._lacking_weight
        return in_others / np.where(lacks_others, heavier, 1), in_events / np.where(lacks_events, heavier, 1)

    def size(self, rate: Array) -> Array:
        """How many equally weighted rows would measure this overall rate as well. Pooling may only lower it."""
        whole = self._whole
        own = whole.total / (whole.of_event * (1 - rate) + whole.of_other * rate)
        return np.where(self.by_outcome | (own < whole.pooled_size), own, whole.pooled_size / self._lacking_weight)

    def bucket_size(self, rate: Array) -> Array:
        """The same for each bucket."""
        pooled_size = self._buckets.pooled_size / self._lacking_weight[self._sums.owner]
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
        band = _Weights(*(self._of_band(self._sums[name]) for name in _NAMES))
        ratio = (self._whole.of_event / self._whole.of_other)[self._sums.owner]
        of_other = np.where(np.isnan(band.of_other), band.of_event / ratio, band.of_other)
        of_event = np.where(np.isnan(band.of_event), band.of_other * ratio, band.of_event)
        return np.fmax(of_other, self._buckets.of_other), np.fmax(of_event, self._buckets.of_event)

    @cached_property
    def _buckets(self) -> _Weights:
        return _Weights(*(self._sums[name].astype(float) for name in _NAMES))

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
