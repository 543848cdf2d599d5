"""Buckets that depend on the order of the forecasts, cut from a sort that may be larger than memory."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from polars_calib.arrays import Array, run_starts, times
from polars_calib.execution.batches import BATCH_ROWS, in_threads
from polars_calib.execution.sorting import Record, Sorter
from polars_calib.execution.spool import Spool
from polars_calib.execution.totals import Totals
from polars_calib.inputs.forecasts import Observations
from polars_calib.scoring.schemes import OrderedScheme, Ties
from polars_calib.scoring.terms import Cells, Terms

BYTES_PER_ROW = 100  # a run, its sorted copy and the sort's own arrays


class Ordering:
    """One forecaster's rows on their way through the sort."""

    def __init__(self, terms: Terms, spool: Spool, memory: float) -> None:
        self.sorter = Sorter(spool, memory / BYTES_PER_ROW)
        self._terms, self._weights = terms, Totals()

    def encode(self, rows: Observations, groups: int) -> Record:
        """Pack the forecast's bits and the outcome into one integer, which sorts far faster than a pair."""
        self._weights.add(
            "w", rows.group, np.broadcast_to(1.0, len(rows.p)) if rows.mass is None else rows.mass, groups
        )
        # To the log loss, 1 - 1e-16 is no rounding error: it is the difference between 37 and infinity.
        key = _denoise(rows.p, 1 if self._terms.loss.most < np.inf else 1 - 1e-7).view(np.int64) << 1
        key |= rows.y
        return [key, None if rows.group is None else rows.group.astype(np.int32), *rows[3:]]

    def cells(self, scheme: OrderedScheme, empty: Observations, groups: int) -> Cells:
        group_weight = self._weights.result(groups).get("w", np.zeros(groups))
        pieces = list(in_threads(partial(self._cut, scheme, group_weight), self._stretches()))
        if not pieces:
            sums = self._terms.complete({name: np.zeros((0, 2)) for name, _ in self._terms.of(empty)})
            return Cells(np.zeros(0, np.int64), empty.p, empty.p, sums)
        cells = Cells.join(pieces)
        cells = cells.pool(run_starts(cells.group, cells.lower))
        return cells.pool(scheme.starts(Ties(cells.group, cells.sums["w"], cells.sums["wy"], 0, group_weight)))

    def _stretches(self) -> Iterator[tuple[Record, float]]:
        """Stretches of sorted rows, each with the weight that its first group had before it."""
        last, before = -1, 0.0
        for run in self.sorter.runs():
            for start in range(0, len(run[0]), step := BATCH_ROWS // 2):
                part: Record = [None if array is None else array[start : start + step] for array in run]
                first, end = (0, 0) if part[1] is None else (part[1][0], part[1][-1])
                before = before if first == last else 0.0
                yield part, before
                tail = slice(0 if first == end else np.searchsorted(part[1], end), None)
                rows = Observations(part[0], part[0], *part[1:]).take(tail)
                before = (before if first == end else 0.0) + (len(rows.p) if rows.mass is None else rows.mass.sum())
                last = end

    def _cut(self, scheme: OrderedScheme, group_weight: Array, stretch: tuple[Record, float]) -> Cells:
        (key, *others), before = stretch
        rows = Observations((key >> 1).view(np.float64), (key & 1).astype(bool), *others)
        starts = _starts(scheme, rows, before, group_weight)
        sizes, sums = np.diff(starts, append=len(key)), {}
        for name, values in self._terms.of(rows):
            both = sizes if values is None else np.add.reduceat(values, starts)
            with np.errstate(invalid="ignore"):  # an infinite loss cannot be split by outcome, and need not be
                events = np.where(np.isfinite(both), np.add.reduceat(times(rows.y, values), starts, dtype=float), 0)
            sums[name] = np.column_stack([both - events, events])
        group = np.zeros(len(starts), np.int64) if rows.group is None else rows.group[starts].astype(np.int64)
        return Cells(group, rows.p[starts], rows.p[starts + sizes - 1], self._terms.complete(sums))


def _starts(scheme: OrderedScheme, rows: Observations, before: float, group_weight: Array) -> Array:
    """The rows of a stretch that start a piece. The first and last ties may go on next door, so they stay apart."""
    tied = run_starts(rows.p) if rows.group is None else run_starts(rows.p, rows.group)
    if len(tied) <= 2:
        return tied
    group = np.zeros(len(tied), np.int32) if rows.group is None else rows.group[tied]
    mass = np.ones(len(rows.p)) if rows.mass is None else rows.mass
    weight, event_weight = (w if len(tied) == len(mass) else np.add.reduceat(w, tied) for w in (mass, mass * rows.y))
    before = before + weight[0] if group[0] == group[1] else 0
    inner = scheme.starts(Ties(group[1:-1], weight[1:-1], event_weight[1:-1], before, group_weight))
    return tied[np.concatenate([[0], 1 + inner, [-1]])]


def _denoise(p: Array, highest: float) -> Array:
    """Round forecasts that are within float noise of a short decimal, so that 0.1 + 0.2 ties with 0.3."""
    short, p = np.rint(p * 1e10), p + 0.0  # a copy, without minus zero
    short /= 1e10
    near = np.flatnonzero(np.abs(short - p) < 4.5e-16)
    near = near[(short[near] > 1e-7) & (short[near] <= highest)]
    p[near] = short[near]
    return p
