"""What the weights say about how the rows were sampled, and so how many rows they are worth.

Click logs keep a share of one outcome and weight it back. A rate is then as noisy as the rows of its rarer outcome make
it, which can be far from what the weights of all rows suggest. Without evidence of that, all weights are pooled, since
a few events say little about how heavy an event can be.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, divide
from polars_calib.scoring.bucket_sums import BucketSums, effective_size

EVIDENT = 3  # standard errors between the events' weights and the others'
ROWS_FOR_OWN_RATE = 10
FEW_EXPECTED = 10  # rows, of which none may turn up by chance
_NAMES = ("n", "events", "weight", "event_weight", "w2", "event_w2")


class _Weights:
    """The weights of some sets of rows, by outcome."""

    @np.errstate(all="ignore")
    def __init__(self, n: Array, events: Array, weight: Array, event_weight: Array, w2: Array, event_w2: Array) -> None:
        self.total = weight
        self.pooled_size = effective_size(weight, w2)
        # The weight of the row that a random unit of weight belongs to, or NaN if there is none.
        self.of_event = divide(event_w2, event_weight)
        has_others = (n > events) & (weight > event_weight) & (w2 > event_w2)
        self.of_other = np.where(has_others, (w2 - event_w2) / (weight - event_weight), np.nan)

        # The events' weight beyond their share, and its variance if they were a random choice of the rows.
        spread = w2 - weight * weight / n
        varies = (n > 1) & (spread > 1e-10 * w2)
        self.pairs = events * (n - events) / n
        self.excess = np.where(varies, event_weight - weight * events / n, 0)
        self.excess_variance = np.where(varies, spread * self.pairs / (n - 1), 0)


class Unthinned(NamedTuple):
    """What each bucket would be like, but for the sampling."""

    rate: Array
    weight: Array
    size: Array  # how many equally weighted rows would measure its rate as well
    emptied: Array  # whether the sampling may well have dropped every row of its commoner outcome


class Sampling:
    def __init__(self, sums: BucketSums) -> None:
        self._sums = sums
        self._whole = _Weights(*(sums.total(name) for name in _NAMES))

    @cached_property
    def by_outcome(self) -> Array:
        """For each forecaster in each group, whether its events evidently have other weights than its non-events."""
        whole = self._whole
        has_both = np.isfinite(whole.of_event + whole.of_other + whole.pooled_size)
        differ = has_both & (whole.excess**2 > EVIDENT**2 * whole.excess_variance)
        comparable = self._sums.total(self._buckets.pairs) > whole.pairs / 3
        return differ & (self._differ_within_buckets | ~comparable)

    @cached_property
    def _differ_within_buckets(self) -> Array:
        """Weights that depend on the forecast alone differ between the outcomes too, but not within a bucket."""
        excess = self._sums.total(self._buckets.excess)
        return excess**2 > EVIDENT**2 * self._sums.total(self._buckets.excess_variance)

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
        of_other, of_event = self._row_weights
        own = self._buckets.total / (of_event * (1 - rate) + of_other * rate)
        return np.where(self.thinned, own, self._buckets.pooled_size)

    @cached_property
    def thinned(self) -> Array:
        """Whether each bucket's outcomes were sampled differently."""
        by_outcome = self.by_outcome | self._differ_within_buckets
        return by_outcome[self._sums.owner] & np.isfinite(np.add(*self._row_weights))

    @cached_property
    def unthinned(self) -> Unthinned:
        """A thinned bucket may have lost all rows of one outcome, so its own rate and weight are poor guides."""
        sums, (of_other, of_event) = self._sums, self._row_weights
        events, others = (
            sums["event_weight"],
            np.where(sums["n"] > sums["events"], sums["weight"] - sums["event_weight"], 0),
        )
        # Start from the forecast, with the bias that all buckets share, and move toward the bucket's own rate.
        expected = sums.total("forecast_sum")
        surplus_odds = sums.total(events) / expected * (sums.weight - expected) / sums.total(others)
        lifted = sums["mean_forecast"] * surplus_odds[sums.owner]
        guess = lifted / (lifted + 1 - sums["mean_forecast"])
        rarer_rows = np.minimum(events / of_event, others / of_other)
        rate = guess + (sums["observed"] - guess) * rarer_rows / (rarer_rows + ROWS_FOR_OWN_RATE)
        row_weight = of_event * (1 - rate) + of_other * rate
        weight = (of_other * events + of_event * others) / row_weight  # its noise is unrelated to the rate's
        odds = guess / (1 - guess)
        lost_others = (others == 0) & (odds < 1) & (events / odds / of_other < FEW_EXPECTED)
        lost_events = (events == 0) & (odds > 1) & (others * odds / of_event < FEW_EXPECTED)
        return Unthinned(rate, weight, np.maximum(weight / row_weight, 1), emptied=lost_others | lost_events)

    @cached_property
    def _row_weights(self) -> tuple[Array, Array]:
        """Of each bucket's non-events and events. One that lacks an outcome takes their ratio from all buckets."""
        buckets = self._buckets
        ratio = (self._whole.of_event / self._whole.of_other)[self._sums.owner]
        of_other = np.where(np.isnan(buckets.of_other), buckets.of_event / ratio, buckets.of_other)
        of_event = np.where(np.isnan(buckets.of_event), buckets.of_other * ratio, buckets.of_event)
        return of_other, of_event

    @cached_property
    def _buckets(self) -> _Weights:
        return _Weights(*(self._sums[name].astype(float) for name in _NAMES))
