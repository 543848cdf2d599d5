"""Matches the targets to the groups of the data, and says what became of each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import InfeasibleError, InputError
from polars_calib.frames import select
from polars_calib.inputs.margins import TargetTable
from polars_calib.key_text import describe, of_the_first, unused_keys
from polars_calib.raking.class_totals import TargetSums, fill_implied
from polars_calib.raking.methods import RakeMethod
from polars_calib.raking.options import KEEP_UNREACHABLE, RakeOptions
from polars_calib.solver.layout import Levels, MarginLayout
from polars_calib.text import counted


class Status(IntEnum):
    RAKED = 0
    NO_TARGET = 1
    NO_WEIGHT = 2
    UNREACHABLE = 3

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class MatchedTargets:
    """All by level. The solver may yet find that some are out of reach."""

    totals: Array  # the sum that each of the solver's classes must reach, or NaN
    status: Array
    listed: Array  # whether the targets have a row for it
    incomplete: Array  # whether some of its targets are null

    def give_up(self, levels: Array) -> None:
        self.totals[:, levels] = np.nan
        self.status[levels] = Status.UNREACHABLE


@dataclass(frozen=True, kw_only=True)
class Matching:
    method: RakeMethod
    options: RakeOptions
    layout: MarginLayout
    sums: Sums  # of the first pass

    def match(self, targets: Sequence[TargetTable], frames: Sequence[pl.DataFrame]) -> MatchedTargets:
        layout = self.layout
        places = {column.name: place for place, column in enumerate(self.method.classes.columns)}
        count, weight = layout.sum_by_level(self.sums["rows"]), layout.sum_by_level(self.sums["weight"])
        shares = np.full((len(self.method.labels), layout.n_levels), np.nan)
        listed, refused, incomplete = np.zeros((3, layout.n_levels), bool)
        for target, frame, levels in zip(targets, frames, layout.margins, strict=True):
            span = levels.span
            rows, values = levels.match(target, frame)
            listed[span] = rows >= 0
            incomplete[span] = np.isnan(values).any(axis=0)
            self._require_targets(levels, select(frame, target.keys), rows, count[span])
            found, refused[span] = self._shares(target, levels, values, count[span], weight[span])
            shares[[places[name] for name in target.columns], span] = found
        reasons = {
            Status.UNREACHABLE: refused,
            Status.NO_WEIGHT: listed & (weight == 0),
            Status.NO_TARGET: np.isnan(shares).all(axis=0),
        }
        status = np.select(list(reasons.values()), list(reasons), Status.RAKED)
        fill_implied(shares)
        return MatchedTargets(np.where(weight > 0, shares * weight, np.nan), status, listed, incomplete)

    def _require_targets(self, levels: Levels, their_keys: pl.DataFrame, rows: Array, count: Array) -> None:
        """`rows` are each level's row of the targets, or -1."""
        lost = np.flatnonzero((rows < 0) & (count > 0))
        if not len(lost):
            return
        problem = (
            f"There is no target for {describe(levels.keys, lost)} ({count[lost].sum():,.0f} rows)."
            f"{unused_keys(their_keys, rows, 'The targets')} "
            "Keys must match exactly, in letter case and leading zeros too."
        )
        matched = their_keys[rows[rows >= 0]]
        if all(key.null_count() == len(key) for key in matched):  # blank keys match, however wrong the others are
            raise InputError(f"{problem} No group at all has one, so check the keys of the targets.")
        if self.options.unmatched == "raise":
            raise InputError(f'{problem} Add the target, or pass `unmatched="keep"` to leave those rows unchanged.')

    def _shares(
        self, target: TargetTable, levels: Levels, values: Array, count: Array, weight: Array
    ) -> tuple[Array, Array]:
        """One margin's shares, and the levels whose targets are refused as out of reach."""
        values = np.where(count > 0, values, np.nan)
        complete = self.method.classes.are_all_in(target.columns)
        if self.options.missing == "keep":
            values[:, _says_nothing(target.kind, values, complete=complete)] = np.nan
        if self.method.counts_events:
            _require_whole(values[0], levels)
        summed = TargetSums(target, values, weight, complete=complete)
        refused = summed.wrong
        if refused.any():
            self._require_tolerated(summed, levels)
        return np.where(refused, np.nan, summed.shares), refused

    def _require_tolerated(self, summed: TargetSums, levels: Levels) -> None:
        """Some groups may be skipped. Targets that are wrong throughout are in the wrong unit or of another kind."""
        mistaken = summed.wrong & ~summed.out_of_reach
        if mistaken.any():
            raise InputError(summed.complaint(levels.keys, mistaken))
        error = InfeasibleError if self.method.counts_events else InputError
        complaint = summed.complaint(levels.keys, summed.wrong) + self._what_the_weight_is(summed, levels)
        wrong, sound = np.count_nonzero(summed.wrong), np.count_nonzero(~summed.wrong & (summed.total > 0))
        if wrong > 1 and not sound:
            raise error(f"{complaint} No group at all has targets that can be met.")
        if np.count_nonzero(summed.wrong & (summed.total > 1)) > max(int(sound), 1) and summed.target.kind == "shares":
            raise error(f"{complaint} That is so in most groups.")  # small percentages look like shares
        if self.options.unreachable == "raise":
            raise error(f"{complaint} {KEEP_UNREACHABLE}")

    def _what_the_weight_is(self, summed: TargetSums, levels: Levels) -> str:
        notes = " The weight is the number of rows." if self.method.counts_events else ""
        by_level = self.layout.sum_by_level(self.sums["missing"])
        missing = by_level[levels.span][summed.wrong][0]
        if missing and summed.target.kind == "totals":
            notes += f" The weight leaves out {counted(int(missing), 'row')} without a prediction."
        return notes


def _says_nothing(kind: str, values: Array, *, complete: bool) -> Array:
    """Counts that are all 0 give no shares. Nor do ratios of which one is unknown."""
    all_zero = complete & (values == 0).all(axis=0)
    return np.asarray(all_zero | ((kind == "ratios") & np.isnan(values).any(axis=0)))


def _require_whole(events: Array, levels: Levels) -> None:
    broken = np.flatnonzero(np.abs(events - np.round(events)) > 1e-9)
    if len(broken):
        raise InputError(
            f"The targets must be whole numbers of events, but in {describe(levels.keys, broken)} there are "
            f"{events[broken[0]]:.10g}{of_the_first(broken)}. For a share or an expected number, use `rake`."
        )
