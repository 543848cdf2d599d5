"""How the weights of events compare with those of non-events."""

from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, divide
from polars_calib.intervals import effective_size

EVIDENT = 3  # standard errors between the events' weights and the others'
WEIGHT_SUMS = ("kept", "event_kept", "weight", "event_weight", "w2", "event_w2")
ROUNDING = 1e-9  # of sums, relative to them


class TypicalWeights(NamedTuple):
    """The weight of the row that a random unit of weight belongs to, or NaN if there is none."""

    of_event: Array
    of_other: Array
    of_any: Array

    @classmethod
    def from_sums(cls, *, weight: Array, event_weight: Array, w2: Array, event_w2: Array) -> TypicalWeights:
        others = weight - event_weight
        has_others = (others > ROUNDING * weight) & (w2 > event_w2)
        of_other = np.where(has_others, divide(w2 - event_w2, others), np.nan)
        return cls(divide(event_w2, event_weight), of_other, divide(w2, weight))


class OutcomeWeights:
    """The weights of some sets of rows, by outcome. Rows without weight do not count."""

    @np.errstate(all="ignore")
    def __init__(self, n: Array, events: Array, weight: Array, event_weight: Array, w2: Array, event_w2: Array) -> None:
        self.total = weight
        self.others = np.where(n > events, np.maximum(weight - event_weight, 0), 0)
        self.pooled_size = effective_size(weight, w2, power=4)
        typical = TypicalWeights.from_sums(weight=weight, event_weight=event_weight, w2=w2, event_w2=event_w2)
        self.of_event, self.of_other = typical.of_event, typical.of_other

        # These pairs have the non-events first.
        self.rows = (n - events, events)
        self.means = (self.others / (n - events), event_weight / events)
        self.evenness = (self.means[0] / self.of_other, self.means[1] / self.of_event)

        # The events' weight beyond their share, and its variance if they were a random choice of the rows.
        spread = w2 - weight * weight / n
        self.pairs = divide(events * (n - events), n, 0)
        varies = (self.pairs > 0) & (spread > 1e-10 * w2)  # otherwise the excess is only rounding
        self.excess = np.where(varies, event_weight - weight * events / n, 0)
        self.excess_variance = np.where(varies, spread * self.pairs / (n - 1), 0)
