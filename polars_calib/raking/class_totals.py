"""Turns shares, totals and ratios into the weighted sum that each class must reach in each level."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import CalibError, InfeasibleError, InputError
from polars_calib.inputs.margins import Target
from polars_calib.inputs.rules import CLIP, rounding
from polars_calib.keys import describe
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.solver import kernels
from polars_calib.solver.balancing import agree
from polars_calib.solver.design import Design, Overlap
from polars_calib.solver.rows import Block, Rows
from polars_calib.text import listing

SAME = 1e-6  # margins this close differ only by the precision in which their targets were stored


def shares_of(target: Target, values: Array, weight: Array, keys: pl.DataFrame, *, complete: bool) -> Array:
    """Checked shares, of the target's columns by levels. `complete` says that every class has a target."""
    total = values.sum(axis=0)
    whole = weight if target.kind == "totals" else np.ones(len(weight))
    valid, must, advice = _expected_sum(target.kind, total, whole, classes=len(values), complete=complete)
    matters = (weight > 0) | (target.kind == "totals")
    wrong = np.flatnonzero(~valid & ~np.isnan(total) & matters)
    if len(wrong):
        found = f"{total[wrong[0]]:.10g}"
        if target.kind == "totals":
            found += f" against a weight of {whole[wrong[0]]:.10g}"
        raise InputError(
            f"The {target.kind} for {listing(target.columns)} must {must}, but in {describe(keys, wrong)} they sum to "
            f"{found}. {advice}"
        )
    if complete:
        return divide(values, total)
    return divide(values, np.maximum(total, whole))


def _expected_sum(kind: str, total: Array, whole: Array, *, classes: int, complete: bool) -> tuple[Array, str, str]:
    """Which levels' targets have the sum that they should, what that is, and what to do if not."""
    fix = "Fix those targets."
    use_ratios = 'For counts or percentages of which only the proportions matter, pass kind="ratios".'
    if kind == "ratios":
        return total > 0, "sum to more than 0", fix
    if kind == "totals" and complete:
        return agree(total, whole, classes), "sum to the weight of the rows", use_ratios
    if kind == "totals":
        return total <= whole * (1 + CLIP), "sum to at most the weight of the rows", fix
    if complete:
        return np.abs(total - 1) <= rounding(classes), "sum to 1", use_ratios
    slack = CLIP if classes == 1 else rounding(classes)
    use_fractions = 'Give shares as fractions, not percentages, and counts with kind="totals".'
    return total <= 1 + slack, "sum to at most 1", use_fractions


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
        rows = Rows.of(block, pl.DataFrame({"cell": np.arange(overlap.size)}), kernels.add_columns)
        goal = np.where(np.isnan(second) | (rows.sums["weight"] == 0), np.nan, first)
        try:
            shifts = ClassShifts(rows, Design(rows.keys, [["cell"]]), goal, self.labels, 1e-12).run(None).shifts
        except CalibError as error:
            advice = "Zeros in the targets keep any shift from reconciling them."
            raise InfeasibleError(f"{self._disagreement(overlap)} {advice}") from error
        q, total = kernels.unnormalised(block, kernels.Factors.of(shifts))
        self.totals[:, span.start + levels] = np.where(unknown, np.nan, q / total * weight)
        return True
