"""From the margins as given to the weight that each level of each group must have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide, sum_by
from polars_calib.errors import InfeasibleError, InputError
from polars_calib.frames import select
from polars_calib.inputs.margins import TargetTable
from polars_calib.inputs.rules import agree, rounding
from polars_calib.key_text import describe, of_the_first, unused_keys
from polars_calib.keys import distinct, find_rows
from polars_calib.solver.layout import Levels, MarginLayout, Overlap, align


@dataclass(frozen=True)
class Population:
    layout: MarginLayout
    groups: Levels
    group_of_level: Array
    totals: Array  # by level

    @classmethod
    def of(
        cls,
        cells: pl.DataFrame,
        weight: Array,
        margins: Sequence[tuple[TargetTable, pl.DataFrame]],
        *,
        by: Sequence[str],
        ignore_nulls: bool,
    ) -> Population:
        """`weight` is each cell's starting weight."""
        layout = MarginLayout(cells, [[key.name for key in target.by] for target, _ in margins])
        groups = layout.levels_of(by)
        read = [
            _Margin(target, frame, levels, groups, weight, ignore_nulls=ignore_nulls)
            for (target, frame), levels in zip(margins, layout.margins, strict=True)
        ]
        known_weights = [margin.sums for margin in read if margin.target.kind == "totals"]
        group_weight = known_weights[0] if known_weights else sum_by(groups.of_cell, weight, groups.keys.height)
        totals = np.concatenate([margin.totals(group_weight) for margin in read])
        population = cls(layout, groups, np.concatenate([margin.group for margin in read]), totals)
        if cells.height:
            targets = [target for target, _ in margins]
            align(layout, partial(population._require_agreement, targets), population._scale_later)
        return population

    @property
    def group_weight(self) -> Array:
        """Each group's total weight."""
        first = self.layout.margins[0].span
        return sum_by(self.group_of_level[first], self.totals[first], self.groups.keys.height)

    def by_group(self, by_cell: Array) -> Array:
        return sum_by(self.groups.of_cell, by_cell, self.groups.keys.height)

    def _require_agreement(self, targets: Sequence[TargetTable], overlap: Overlap) -> None:
        earlier, later = (targets[place] for place in overlap.places)
        totals = self.totals
        if "shares" in (earlier.kind, later.kind):  # published shares are rounded to whole percentages
            totals = 100 * divide(totals, self.group_weight[self.group_of_level], 0)
        first, second = overlap.totals(totals)
        if (np.abs(first - second) <= 1e-12 * first).all():
            return
        wrong = np.flatnonzero(~agree(first, second, np.add(*overlap.totals(np.ones(len(totals))))))
        if len(wrong):
            part = int(wrong[0])
            raise InputError(
                f"The margins disagree: {overlap.describe(part)}, {earlier.title} sums to {first[part]:.10g} "
                f"and {later.title} to {second[part]:.10g}. That is more than rounding. Scale them to the same "
                "population."
            )

    def _scale_later(self, overlap: Overlap) -> bool:
        factor = divide(*overlap.totals(self.totals), 1)
        self.totals[overlap.margins[1].span] *= factor[overlap.sets[1]]
        return bool((np.abs(factor - 1) > 1e-14).any())


class _Margin:
    """One margin, matched to the data's levels. Its table has a *part* for each group, or one that serves several."""

    def __init__(
        self,
        target: TargetTable,
        frame: pl.DataFrame,
        levels: Levels,
        groups: Levels,
        weight: Array,
        *,
        ignore_nulls: bool,
    ) -> None:
        self.target = target
        self._levels, self._groups = levels, groups
        self.group = np.zeros(levels.keys.height, np.intp)  # of each level
        self.group[levels.of_cell] = groups.of_cell
        self._own_keys = [name for name in target.keys if name not in groups.keys.columns]
        self._keys = select(frame, target.keys)
        self._given = target.values(frame, self._keys)[0]
        self._row = find_rows(select(levels.keys, target.keys), self._keys)

        shared = [name for name in target.keys if name in groups.keys.columns]
        parts, self._part_of_row = distinct(select(frame, shared))
        self._part = find_rows(select(groups.keys, shared), parts)  # of each group
        self._require_totals(ignore_nulls)
        self.sums = self._by_part(self._given)

        level_weight = sum_by(levels.of_cell, weight, levels.keys.height)
        share = divide(level_weight, self._by_group(level_weight)[self.group], 0)
        self._ignored_share = np.where(self._row < 0, share, 0)
        self._require_rows()
        self._require_proportions()

    def totals(self, group_weight: Array) -> Array:
        """By level, given the size of each group for a margin that says nothing of it."""
        if self.target.kind == "totals":
            group_weight = self.sums
        answered = np.maximum(1 - self._by_group(self._ignored_share), 0)
        scale = divide(answered * group_weight, self.sums, 0)
        return np.where(
            self._row < 0, self._ignored_share * group_weight[self.group], self._matched * scale[self.group]
        )

    @property
    def _matched(self) -> Array:
        return np.append(self._given, 0)[self._row]

    def _by_group(self, by_level: Array) -> Array:
        return sum_by(self.group, by_level, self._groups.keys.height)

    def _by_part(self, by_row: Array) -> Array:
        """For each group, the sum over its part of the table."""
        return np.bincount(self._part_of_row, by_row, minlength=1)[self._part]

    def _require_totals(self, ignore_nulls: bool) -> None:
        unmatched = self._row < 0
        if not unmatched.any():
            return
        has_null = np.zeros(len(unmatched), bool)
        for name in self._own_keys:
            has_null |= self._levels.keys[name].is_null().to_numpy()
        excused = has_null & (self._part[self.group] >= 0)
        advice = (
            "Levels must match exactly, in letter case and spaces too. Add a total, or merge or drop those rows. "
            'To treat them as no answer, make them null and pass `missing="ignore"`.'
        )
        if (unmatched & ~excused).any():
            unmatched &= ~excused
        elif ignore_nulls:
            return
        else:
            advice = 'To keep rows without an answer at their present share, pass `missing="ignore"`.'
        raise InputError(
            f"There is no total for {describe(self._levels.keys, np.flatnonzero(unmatched))}."
            f"{unused_keys(self._keys, self._row, 'The totals')} {advice}"
        )

    def _require_rows(self) -> None:
        """A group in which nobody answered is not weighted on this margin."""
        nobody_answered = (self._by_group(self._row >= 0) == 0) & (self._by_group(self._row < 0) > 0)
        short = (self._by_group(self._matched > 0) < self._by_part(self._given > 0)) & ~nobody_answered
        if not short.any():
            return
        group = int(np.argmax(short))
        wanted = np.flatnonzero((self._given > 0) & (self._part_of_row == self._part[group]))
        absent = describe(select(self._keys, self._own_keys), np.setdiff1d(wanted, self._row[self.group == group]))
        where = f" of {describe(self._groups.keys, [group])}" if self._groups.keys.width else ""
        raise InfeasibleError(
            f"No row{where} is in {absent}, whose total is above 0. Merge such a level with another, set it to 0, or "
            "remove it if it is the sum of the others."
        )

    def _require_proportions(self) -> None:
        if self.target.kind == "totals":
            return
        valid, must, advice = self.sums > 0, "more than 0", "Fix that margin."
        if self.target.kind == "shares":
            valid = is_whole(self.sums, self._by_part(np.ones(len(self._given))))
            must = "1 or 100"
            advice = (
                'Check that no level is left out. For counts of which only the proportions matter, pass kind="ratios".'
            )
        wrong = np.flatnonzero(~valid)
        if len(wrong):
            raise InputError(
                f"The {self.target.kind} of {self.target.title} must sum to {must}, but in "
                f"{describe(self._groups.keys, wrong)} they sum to {self.sums[wrong[0]]:.10g}"
                f"{of_the_first(wrong)}. {advice}"
            )


def is_whole(sums: Array, count: Array | int) -> Array:
    """Whether this many rounded shares or percentages make up a whole."""
    return np.asarray(np.minimum(np.abs(sums - 1), np.abs(sums / 100 - 1)) <= rounding(count))
