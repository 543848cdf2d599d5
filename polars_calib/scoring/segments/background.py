"""What the findings so far explain: a factor on the forecasts of each, fitted together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polars_calib.arrays import Array, compacted, divide
from polars_calib.scoring.segments.tables import Records, Table

MOST_SWEEPS = 300
SETTLED = 1e-7


@dataclass(frozen=True)
class Segment:
    table: Table
    place: int

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        return [
            levels.spans[span] for levels, span in zip(self.table.levels, self.table.spans(self.place), strict=True)
        ]

    @cached_property
    def rows(self) -> Array:
        """Which records are in it."""
        levels = self.table.records.levels
        inside = np.ones(len(levels[0]), bool)
        for axis, (start, end) in zip(self.table.axes, self.spans, strict=True):
            inside &= (levels[axis] >= start) & (levels[axis] < end)
        return inside

    @cached_property
    def borders(self) -> list["Segment"]:
        """Its slices at each rough end. With factors of their own, they do not come back as further findings."""
        table, found = self.table, []
        for axis, levels in enumerate(table.levels):
            for border in levels.borders(self.spans[axis]):
                spans = table.spans(self.place)
                spans[axis] = levels.spans.index(border)
                found.append(
                    Segment(table, int(np.ravel_multi_index(spans, [len(each.spans) for each in table.levels])))
                )
        return found

    def sum(self, name: str) -> float:
        return float(self.table.sums[name][self.place])


class Background:
    """A record's expected events are multiplied by `shared` and, if it is among the `moved`, by its `factor`."""

    def __init__(self, findings: Sequence[Segment], records: Records) -> None:
        self._records = records
        self.shared, self.moved, self.factor = 1.0, np.zeros(0, np.intp), np.zeros(0)
        segments = [segment for finding in findings for segment in [finding, *finding.borders]]
        if segments:
            self._fit(list(dict.fromkeys(segments)))

    def _fit(self, segments: list[Segment]) -> None:
        """Proportional fitting, on the patterns of segments that the records are in."""
        pattern = np.zeros(len(segments[0].rows), np.intp)
        for segment in segments:
            pattern = compacted(2 * pattern + segment.rows)
        examples = np.empty(pattern.max(initial=-1) + 1, np.intp)
        examples[pattern] = np.arange(len(pattern))
        members = np.array([segment.rows[examples] for segment in segments])
        expected = np.bincount(pattern, self._records.sums["expected"], len(examples))
        ratios = [divide(np.array(each.sum("observed")), np.array(each.sum("expected")), 1) for each in segments]
        factors = _proportional_fit(members, expected, np.array(ratios) * (members @ expected))

        is_all = np.array([not segment.table.axes for segment in segments])
        self.shared = float(factors[is_all].prod())
        by_pattern = np.where(members[~is_all], factors[~is_all, None], 1).prod(axis=0)
        self.moved = np.flatnonzero((by_pattern != 1)[pattern])
        self.factor = by_pattern[pattern[self.moved]]

    @cached_property
    def expected(self) -> Array:
        """Of each record."""
        expected = self._records.sums["expected"] * self.shared
        expected[self.moved] *= self.factor
        return expected

    def ratio(self, table: Table) -> tuple[Array | float, Array | float]:
        """The ratio that it predicts for each segment, and the variance of that if the records are a sample."""
        if not len(self.moved):
            return self.shared, 0
        records = self._records
        expected, excess = records.sums["expected"][self.moved], self.factor - 1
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


def _proportional_fit(members: Array, expected: Array, observed: Array) -> Array:
    """Factors for the segments, under which the patterns' expected events add up to each one's observed."""
    factors, fitted = np.ones(len(members)), expected.copy()
    for _ in range(MOST_SWEEPS):
        largest_change = 0.0
        for place, inside in enumerate(members):
            reached = fitted[inside].sum()
            change = (
                max(observed[place] / reached, 1e-9) if reached > 0 and observed[place] + factors[place] > 1e-8 else 1
            )
            fitted[inside] *= change
            factors[place] *= change
            largest_change = max(largest_change, abs(change - 1))
        if largest_change < SETTLED:
            break
    return factors
