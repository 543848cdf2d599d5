"""How much noise is expected to add to a bucket's calibration term, under the log rule and in a sampled log."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import binom

from polars_calib.arrays import Array
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.sampling import Sampling

ROWS_FOR_OWN_RATE = 10
FEW_EXPECTED = 10  # rows, of which none may turn up by chance
FEW_ROWS = 19.5  # in a bucket, below which each way that they can fall is worked out; not whole, because of rounding


def log_bias(forecast: Array, size: Array) -> Array:
    """1 / 2n, a little more in small buckets, and by the Poisson series where under a third of an event is due."""
    small_sample = np.minimum((1 / (forecast * (1 - forecast)) - 1) / (6 * size), 0.15)
    expected = size * np.minimum(forecast, 1 - forecast)
    poisson = np.nan_to_num(-expected * np.log(expected) + np.log(2) * expected**2)
    return np.minimum((1 + small_sample) / 2, np.where(expected < 0.35, poisson, np.inf)) / size


class _Buckets(NamedTuple):
    """What is known of sampled buckets, besides their own outcomes."""

    forecast: Array
    rate: Array  # the best guess at the true one
    odds: Array  # of an event, from the forecast and the bias that all buckets share
    rows: Array
    of_event: Array  # the weight of such a row
    of_other: Array

    def is_emptied(self, events: Array, others: Array) -> Array:
        """Whether a bucket with these weights may well have lost every row of its commoner outcome."""
        lost_others = (others == 0) & (self.odds < 1) & (events / self.odds / self.of_other < FEW_EXPECTED)
        lost_events = (events == 0) & (self.odds > 1) & (others * self.odds / self.of_event < FEW_EXPECTED)
        return np.asarray(lost_others | lost_events)

    def expected_excess(self, loss: Loss) -> Array:
        """What noise adds to the calibration index, over the ways in which the rows can fall and not be emptied."""
        rows = np.maximum(np.rint(self.rows), 1)
        scale = self.rows / rows
        kept_events, kept_others = self.rate / self.of_event, (1 - self.rate) / self.of_other
        chance = kept_events / (kept_events + kept_others)
        true = loss.divergence(self.forecast, self.rate)
        excess, total = np.zeros((2, len(rows)))
        for count in range(int(rows.max(initial=0)) + 1):
            rest = np.maximum(rows - count, 0)
            events, others = count * scale * self.of_event, rest * scale * self.of_other
            likelihood = binom(rows, count) * chance**count * (1 - chance) ** rest * ~self.is_emptied(events, others)
            seen = loss.divergence(self.forecast, events / (events + others))
            excess += likelihood * (events + others) * (seen - true)
            total += likelihood
        return np.asarray(excess / total)


class SampledBias:
    """For each bucket of a sampled log. One may have lost all its heavy rows, so its own rate is a poor guide."""

    def __init__(self, sums: BucketArrays, sampling: Sampling, loss: Loss) -> None:
        self._sums = sums
        self._sampling = sampling
        self._loss = loss
        self._events = sums["event_weight"]
        self._others = sampling.other_weight
        of_other, of_event = sampling.row_weights
        event_rows, other_rows = self._events / of_event, self._others / of_other

        # Start from the forecast, with the bias that all buckets share, and move toward the bucket's own rate.
        odds = sampling.likely_odds
        guess = 1 / (1 + 1 / odds)
        rarer_rows = np.minimum(event_rows, other_rows)
        rate = guess + (sums["observed"] - guess) * rarer_rows / (rarer_rows + ROWS_FOR_OWN_RATE)
        self._buckets = _Buckets(sums["mean_forecast"], rate, odds, event_rows + other_rows, of_event, of_other)
        self.emptied = self._buckets.is_emptied(self._events, self._others)  # then its whole error counts as noise

    @cached_property
    def cautious(self) -> Array:
        """The formula for large buckets. It is too high for small ones, which suits an interval's lower end."""
        _, rate, _, _, of_event, of_other = self._buckets
        row_weight = of_event * (1 - rate) + of_other * rate
        weight = (of_other * self._events + of_event * self._others) / row_weight  # its noise is not the rate's
        size = np.maximum(weight / row_weight, 1)
        bias = self._loss.entropy(rate) / size if self._loss.bounded else log_bias(rate, size)
        return np.asarray(bias * weight / self._sums["weight"])

    @cached_property
    def expected(self) -> Array:
        small = np.flatnonzero(self._sampling.thinned & (self._buckets.rows < FEW_ROWS))
        excess = _Buckets(*(values[small] for values in self._buckets)).expected_excess(self._loss)
        bias = self.cautious.copy()
        bias[small] = np.where(np.isfinite(excess), excess / self._sums["weight"][small], bias[small])
        return bias
