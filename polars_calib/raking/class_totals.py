"""Turns shares, totals and ratios into the weighted sum that each class must reach in each level."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import CalibError, InfeasibleError, InputError
from polars_calib.execution.groups import describe
from polars_calib.execution.rows import Block, Rows
from polars_calib.inputs.columns import listing
from polars_calib.inputs.rules import CLIP, rounding
from polars_calib.raking import kernels
from polars_calib.raking.balancing import agree
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.raking.design import Design, Overlap
from polars_calib.raking.margins import Target

SAME = 1e-6  # margins this close differ only by the precision in which their targets were stored


def shares_of(target: Target, values: Array, weight: Array, keys: pl.DataFrame, *, complete: bool) -> Array:
    """Checked shares, of the target's columns by levels. `complete` says that every class has a target."""
    total, count = values.sum(axis=0), len(values)
    whole = weight if target.kind == "totals" else np.ones(len(weight))
    if target.kind == "ratios":
        valid, must = total > 0, "sum to more than 0"
    elif target.kind == "totals":
        valid = agree(total, whole, count) if complete else total <= whole * (1 + CLIP)
        must = f"sum to {'' if complete else 'at most '}the weight of the rows"
    else:
        valid = (
            np.abs(total - 1) <= rounding(count) if complete else total <= 1 + (CLIP if count == 1 else rounding(count))
        )
        must = "sum to 1" if complete else "sum to at most 1"
    if len(wrong := np.flatnonzero(~valid & ~np.isnan(total) & ((weight > 0) | (target.kind == "totals")))):
        found = f"{total[wrong[0]]:.10g}" + (
            f" against a weight of {whole[wrong[0]]:.10g}" if target.kind == "totals" else ""
        )
        advice = 'For counts or percentages of which only the proportions matter, pass kind="ratios".'
        if not complete and target.kind == "shares":
            advice = 'Give shares as fractions, not percentages, and counts with kind="totals".'
        raise InputError(
            f"The {target.kind} for {listing(target.columns)} must {must}, but in {describe(keys, wrong)} they sum to "
            f"{found}. "
            f"{advice if target.kind == 'shares' or (complete and target.kind == 'totals') else 'Fix those targets.'}"
        )
    return divide(values, total if complete else np.maximum(total, whole))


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

    targets: list[Target]
    totals: Array
    weight: Array
    labels: list[str]
    reconcile: bool

    def _compare(self, overlap: Overlap) -> tuple[Array, Array, Array]:
        first, second = overlap.totals(np.where(self.weight > 0, self.totals, 0))
        return first, second, np.nan_to_num(divide(np.abs(first - second), np.maximum(first, second), 0))

    def check(self, overlap: Overlap) -> None:
        if not self.reconcile and self._compare(overlap)[2].max() > SAME:
            raise InputError(f"{self._disagreement(overlap)} Pass `reconcile=True` to shift later margins into line.")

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
        rows = Rows.of([block], pl.DataFrame({"cell": np.arange(overlap.size)}), kernels.add_columns)
        goal = np.where(np.isnan(second) | (rows.survey.sums["weight"] == 0), np.nan, first)
        try:
            shifts = ClassShifts(rows, Design(rows.survey.keys, [["cell"]]), goal, self.labels, 1e-12).run(None).shifts
        except CalibError as error:
            advice = "Zeros in the targets keep any shift from reconciling them."
            raise InfeasibleError(f"{self._disagreement(overlap)} {advice}") from error
        q, total = kernels.unnormalised(block, kernels.Factors.of(shifts))
        self.totals[:, span.start + levels] = np.where(unknown, np.nan, q / total * weight)
        return True
