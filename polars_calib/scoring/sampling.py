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
from polars_calib.scoring.bucket_sums import BucketSums, effective_size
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

        # The events' weight beyond their share, and its variance if they were a random choice of the rows.
        spread = w2 - weight * weight / n
        self.pairs = divide(events * (n - events), n, 0)
        varies = (self.pairs > 0) & (spread > 1e-10 * w2)  # otherwise the excess is only rounding
        self.excess = np.where(varies, event_weight - weight * events / n, 0)
        self.excess_variance = np.where(varies, spread * self.pairs / (n - 1), 0)


class Sampling:
    def __init__(self, sums: BucketSums) -> None:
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
        return in_others, in_events

    def size(self, rate: Array) -> Array:
        """How many equally weighted rows would measure this overall rate as well. Pooling may only lower it."""
        whole = self._whole
        own = whole.total / (whole.of_event * (1 - rate) + whole.of_other * rate)
        return np.where(self.by_outcome | (own < whole.pooled_size), own, whole.pooled_size)

    def bucket_size(self, rate: Array) -> Array:
        """The same for each bucket."""
        if not self.by_outcome.any():
            return self._buckets.pooled_size
        of_other, of_event = self.row_weights
        own = self._buckets.total / (of_event * (1 - rate) + of_other * rate)
        return np.where(self.thinned, own, self._buckets.pooled_size)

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
def sampled_sums(buckets: pl.DataFrame, groups: int, forecasters: int) -> BucketSums:
    """The buckets' sums, in the units in which they were sampled.

    If weights depend on the outcome though some rows of `trials` have both outcomes, then whole rows were sampled. The
    trials of a row with one outcome came or went together, so they count as fewer and heavier ones.
    """
    sums = BucketSums(buckets, groups, forecasters)
    if "same_row_products" not in buckets.schema:
        return sums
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
    return BucketSums(sums.table.with_columns(**columns), groups, forecasters)
