"""What the findings so far explain: a factor on the forecasts of each, fitted together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, compacted, divide
from polars_calib.scoring.segments.features import Span
from polars_calib.scoring.segments.tables import BANDS, Records, Table

MOST_SWEEPS = 100
SETTLED = 1e-6
LARGEST_FACTOR = 1e13
EVIDENT_GAIN = 2  # in log likelihood

type Form = Callable[[Array, Array], Array]  # from forecasts and their factors to rates


@dataclass(frozen=True)
class Segment:
    table: Table
    place: int

    @classmethod
    def at(cls, table: Table, conditions: Mapping[int, Span]) -> Segment:
        """The table's segment with these spans of its axes."""
        place = 0
        for axis, levels in zip(table.axes, table.levels, strict=True):
            place = place * len(levels.spans) + levels.spans.index(conditions[axis])
        return cls(table, place)

    @cached_property
    def conditions(self) -> dict[int, Span]:
        """The span of each feature that it restricts."""
        table = self.table
        spans = zip(table.axes, table.levels, table.spans(self.place), strict=True)
        return {axis: levels.spans[span] for axis, levels, span in spans}

    @cached_property
    def rows(self) -> Array:
        """Which records are in it."""
        levels = self.table.records.levels
        inside = np.ones(len(levels[0]), bool)
        for axis, (start, end) in self.conditions.items():
            inside &= (levels[axis] >= start) & (levels[axis] < end)
        return inside

    @cached_property
    def borders(self) -> list[Segment]:
        """Its slices at each rough end. With factors of their own, they do not come back as further findings."""
        return [
            Segment.at(self.table, self.conditions | {axis: border})
            for axis, levels in zip(self.table.axes, self.table.levels, strict=True)
            for border in levels.borders(self.conditions[axis])
        ]

    def sum(self, name: str) -> float:
        return float(self.table.sums[name][self.place])


class Background:
    """A record's expected events are multiplied by `shared` and, if it is among the `moved`, by its `factor`."""

    def __init__(self, findings: Sequence[Segment], records: Records, *, shared: float = 1.0) -> None:
        self._records = records
        self.shared, self.moved, self.factor = shared, np.zeros(0, np.intp), np.zeros(0)
        segments = [segment for finding in findings for segment in [finding, *finding.borders]]
        if segments:
            self._fit(list(dict.fromkeys(segments)))

    def _fit(self, segments: list[Segment]) -> None:
        """The factors multiply the forecasts or, if that fits evidently better, their odds."""
        records = self._records
        cell = _cells(records.bands, [segment.rows for segment in segments])
        examples = np.empty(cell.max(initial=-1) + 1, np.intp)
        examples[cell] = np.arange(len(cell))
        members = np.array([segment.rows[examples] for segment in segments])
        weight, expected, observed = (
            np.bincount(cell, records.sums[name]) for name in ("weight", "expected", "observed")
        )
        ratios = np.array([each.sum("observed") / max(each.sum("expected"), 1e-300) for each in segments])
        goals, forecast = ratios * (members @ expected), divide(expected, weight, 0)

        factors, of_odds = (_fitted(members, weight, forecast, goals, form) for form in (_as_ratio, _as_odds))
        rows_per_weight = records.sums["n"].sum() / weight.sum()
        gain = _likelihood(_as_odds(forecast, _product(members, of_odds)), weight, observed)
        gain -= _likelihood(_as_ratio(forecast, _product(members, factors)), weight, observed)
        if gain * rows_per_weight > EVIDENT_GAIN:
            by_record = _product(members, of_odds)[cell]
            own = divide(records.sums["expected"], records.sums["weight"], 0)
            by_record /= 1 + own * (by_record - 1)
        else:
            is_all = np.array([not segment.table.axes for segment in segments])
            self.shared = float(factors[is_all].prod())
            by_record = _product(members[~is_all], factors[~is_all])[cell]
        self.moved = np.flatnonzero(by_record != 1)
        self.factor = by_record[self.moved]

    @cached_property
    def expected(self) -> Array:
        """Of each record."""
        expected = self._records.sums["expected"] * self.shared
        expected[self.moved] *= self.factor
        return expected

    @cached_property
    def _of_moved(self) -> tuple[Array, Array]:
        return self._records.sums["expected"][self.moved], self.factor - 1

    def ratio(self, table: Table) -> tuple[Array | float, Array | float]:
        """The ratio that it predicts for each segment, and the variance of that if the records are a sample."""
        if not len(self.moved):
            return self.shared, 0
        records = self._records
        expected, excess = self._of_moved
        gained = table.record_sums(expected * excess, self.moved)
        if records.sampled_share == 1:
            return self.shared * (1 + divide(gained, table.sums["expected"], 0)), 0
        sampled = table.sampled
        mean = divide(gained, sampled["first"], 0)
        first, second = (table.record_sums(expected**2 * excess**power, self.moved) for power in (1, 2))
        variance = divide(
            np.maximum(second - 2 * mean * first + mean**2 * sampled["second"], 0), sampled["first"] ** 2, 0
        )
        unseen = (3 * np.abs(excess).max() / (sampled["n"] + 1)) ** 2  # a few records may all miss the findings
        return self.shared * (1 + mean), self.shared**2 * (1 - records.sampled_share) * (variance + unseen)


def _cells(bands: Array, memberships: Sequence[Array]) -> Array:
    """Numbers the records that are alike in their forecast's band and in all these segments."""
    cell, most = bands, BANDS
    for inside in memberships:
        cell, most = 2 * cell + inside, 2 * most
        if most > len(cell):
            cell = compacted(cell)
            most = int(cell.max(initial=0)) + 1
    return compacted(cell)


def _as_ratio(forecast: Array, factor: Array) -> Array:
    return forecast * factor


def _as_odds(forecast: Array, factor: Array) -> Array:
    return forecast * factor / (1 + forecast * (factor - 1))


def _product(members: Array, factors: Array) -> Array:
    return np.exp(np.log(factors) @ members)


def _likelihood(rate: Array, weight: Array, observed: Array) -> float:
    rate = rate.clip(1e-300, 1 - 1e-9)
    return float(observed @ np.log(rate) + (weight - observed) @ np.log1p(-rate))


def _fitted(members: Array, weight: Array, forecast: Array, goals: Array, form: Form) -> Array:
    """Factors for the segments, under which each one's cells add up to its goal. Each is solved for in its turn."""
    factors, by_cell = np.ones(len(members)), np.ones(len(weight))
    for _ in range(MOST_SWEEPS):
        largest_change = 0.0
        for place, inside in enumerate(members):
            reached = weight[inside] @ form(forecast[inside], by_cell[inside])
            if reached > 0:
                change = goals[place] / reached
                if form is _as_odds:
                    total = weight[inside].sum()
                    change *= max(total - reached, 1e-12 * total) / max(total - goals[place], 1e-12 * total)
                change = np.clip(factors[place] * change, 1 / LARGEST_FACTOR, LARGEST_FACTOR) / factors[place]
                by_cell[inside] *= change
                factors[place] *= change
                largest_change = max(largest_change, abs(change - 1))
        if largest_change < SETTLED:
            break
    return factors
