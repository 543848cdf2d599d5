"""Checks that the targets add up, fills in those that are implied, and reconciles margins."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import CalibError, InfeasibleError, InputError
from polars_calib.inputs.margins import TargetTable
from polars_calib.inputs.rules import CLIP, agree, rounding
from polars_calib.key_text import describe, of_the_first
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.solver import kernels
from polars_calib.solver.blocks import Block
from polars_calib.solver.layout import MarginLayout, Overlap
from polars_calib.solver.rows import Rows
from polars_calib.text import listing

SAME = 1e-6  # margins this close differ only by the precision in which their targets were stored
FAR_APART = 10  # totals that are this many times too small are in another unit, and no shift should hide that


@dataclass(frozen=True)
class TargetSums:
    """The sum of each level's targets, and whether it is what their kind demands."""

    target: TargetTable
    values: Array  # the target's columns by levels, with NaN where there is none
    weight: Array
    _: KW_ONLY
    complete: bool  # whether the target has a column for every class

    @cached_property
    def total(self) -> Array:
        return np.where(np.isnan(self.values).all(axis=0), np.nan, np.nansum(self.values, axis=0))

    @cached_property
    def _covers_all(self) -> Array:
        return np.asarray(self.complete & ~np.isnan(self.values).any(axis=0))

    @property
    def _whole(self) -> Array:
        return self.weight if self.target.kind == "totals" else np.ones(len(self.weight))

    @cached_property
    def wrong(self) -> Array:
        kind, total, classes = self.target.kind, self.total, len(self.values)
        if kind == "ratios":
            valid = total > 0
        elif kind == "totals":
            valid = np.where(self._covers_all, agree(total, self.weight, classes), total <= self.weight * (1 + CLIP))
        else:
            slack = CLIP if classes == 1 else rounding(classes)
            valid = (total <= 1 + slack) & (~self._covers_all | (total >= 1 - slack))
        matters = (self.weight > 0) | (kind == "totals")
        return np.asarray(~valid & ~np.isnan(total) & matters)

    @property
    def out_of_reach(self) -> Array:
        """Wrong sums that real counts can have. Shares of all classes that miss 1 are a mistake instead."""
        is_mistake = (self.target.kind == "shares") & self._covers_all & (self.total > 0)
        return np.asarray(self.wrong & ~is_mistake)

    @property
    def shares(self) -> Array:
        return divide(self.values, np.where(self._covers_all, self.total, np.maximum(self.total, self._whole)))

    def complaint(self, keys: pl.DataFrame, wrong: Array) -> str:
        levels = np.flatnonzero(wrong)
        first = levels[0]
        must, advice = _demand(self.target.kind, covers_all=bool(self._covers_all[first]))
        if self.total[first] == 0:
            advice = 'To take counts that are all 0 for no target, pass `missing="keep"`.'
        found = f"{self.total[first]:.10g}"
        if self.target.kind == "totals":
            found += f" against a weight of {self.weight[first]:.10g}"
        where = f"in {describe(keys, levels)} " if keys.width else ""
        return (
            f"The {self.target.kind} for {listing(self.target.columns)} must {must}, but {where}"
            f"they sum to {found}{of_the_first(levels)}. {advice}"
        )


def _demand(kind: str, *, covers_all: bool) -> tuple[str, str]:
    """What the sum must be, and what to do if it is not."""
    fix = "Fix those targets."
    use_ratios = 'For counts or percentages of which only the proportions matter, pass kind="ratios".'
    if kind == "ratios":
        return "sum to more than 0", fix
    if kind == "totals" and covers_all:
        return "sum to the weight of the rows", use_ratios
    if kind == "totals":
        return "sum to at most the weight of the rows", fix
    if covers_all:
        return "sum to 1", use_ratios
    return "sum to at most 1", 'Give shares as fractions, not percentages, and counts with kind="totals".'


def with_rest_shared(totals: Array, before: Array, weight: Array) -> Array:
    """Classes without a target share what is left, in the proportions that they had. Without any, they share evenly."""
    unknown = np.isnan(totals) & ~np.isnan(totals).all(axis=0)
    if not unknown.any():
        return totals
    had = np.where(unknown, before, 0)
    had = np.where(had.any(axis=0), had, unknown)
    left = np.maximum(weight - np.nansum(totals, axis=0), 0)
    return np.where(unknown, left * divide(had, had.sum(axis=0)), totals)


def fill_implied(shares: Array) -> None:
    """Where a level leaves one class without a target, or leaves nothing over, the rest is known too."""
    unknown = np.isnan(shares)
    if unknown.any():
        rest = 1 - np.nansum(shares, axis=0)
        rest[rest < 1e-14] = 0
        implied = unknown & ((unknown.sum(axis=0) == 1) | (rest == 0))
        np.copyto(shares, np.broadcast_to(rest, shares.shape), where=implied)


@dataclass(frozen=True)
class Agreement:
    """Brings later margins' totals into line with earlier ones, in place."""

    targets: list[TargetTable]
    totals: Array
    weight: Array
    labels: list[str]
    reconcile: bool

    def _compare(self, overlap: Overlap) -> tuple[Array, Array, Array]:
        first, second = overlap.totals(np.where(self.weight > 0, self.totals, 0))
        return first, second, np.nan_to_num(divide(np.abs(first - second), np.maximum(first, second), 0))

    def check(self, overlap: Overlap) -> None:
        first, second, gap = self._compare(overlap)
        self._require_same_unit(overlap, first, second)
        if not self.reconcile and gap.max() > SAME:
            raise InputError(f"{self._disagreement(overlap)} Pass `reconcile=True` to shift later margins into line.")

    def _require_same_unit(self, overlap: Overlap, first: Array, second: Array) -> None:
        """Totals for all the classes are in the right unit, since they make up the rows' weight."""
        for place, own, other in zip(overlap.places, (first, second), (second, first), strict=True):
            target = self.targets[place]
            is_given = np.isin(self.labels, [repr(name) for name in target.columns])
            if target.kind != "totals" or is_given.all():
                continue
            compared = is_given[:, None] & ~np.isnan(own + other)
            if FAR_APART * own[compared].sum() < other[compared].sum():
                raise InputError(
                    f"{self._disagreement(overlap)} That is too far apart to reconcile. If {target.title} holds shares "
                    "or percentages, multiply them by the size of each group, or give all the margins as shares."
                )

    def _disagreement(self, overlap: Overlap) -> str:
        first, second, gap = self._compare(overlap)
        j, index = np.unravel_index(np.argmax(np.where(gap > SAME, 1, gap)), gap.shape)
        whole = overlap.totals(self.weight)[0][index]
        sides = [
            f"{sums[j, index]:.10g} (a share of {sums[j, index] / whole:.10g}) in {self.targets[place].title}"
            for sums, place in zip((first, second), overlap.places, strict=True)
        ]
        return f"The margins disagree: {overlap.describe(int(index))}, {self.labels[j]} totals {' and '.join(sides)}."

    def adjust(self, overlap: Overlap) -> bool:
        """Rake the later margin's targets, as rows, to the earlier margin's totals."""
        first, second, gap = self._compare(overlap)
        if gap.max() <= 1e-12:
            return False
        span = overlap.margins[1].span
        levels = np.flatnonzero(~np.isnan(self.totals[:, span]).all(axis=0))
        own, weight = self.totals[:, span][:, levels], self.weight[span][levels]
        unknown = np.isnan(own)
        rest = divide(weight - np.nansum(own, axis=0), unknown.sum(axis=0), 0)
        block = Block(np.where(unknown, rest, own) / weight, weight, overlap.sets[1][levels])
        rows = Rows.of(block, pl.DataFrame({"cell": np.arange(overlap.size)}), kernels.add_unshifted)
        goal = np.where(np.isnan(second) | (rows.sums["weight"] == 0), np.nan, first)
        try:
            shifts = ClassShifts(rows, MarginLayout(rows.keys, [["cell"]]), goal, self.labels, 1e-12).run(None).shifts
        except CalibError as error:
            advice = "Zeros in the targets keep any shift from reconciling them."
            raise InfeasibleError(f"{self._disagreement(overlap)} {advice}") from error
        q, total = kernels.unnormalised(block, kernels.Factors.of(shifts))
        self.totals[:, span.start + levels] = np.where(unknown, np.nan, q / total * weight)
        return True
