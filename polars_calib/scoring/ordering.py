"""Buckets that depend on the order of the forecasts, cut from a sort that may be larger than memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, run_starts, times
from polars_calib.frames import floats
from polars_calib.scoring.binary import OTHER_TRIALS, WEIGHT, BinaryColumns, BinaryForecasts
from polars_calib.scoring.schemes.ordered import OrderedScheme, Ties
from polars_calib.scoring.terms import Observations, Terms
from polars_calib.streaming.passes import GROUP, Pass
from polars_calib.streaming.running_sums import RunningSums
from polars_calib.streaming.sorting import KeyedRows, Sorter
from polars_calib.streaming.spool import Spool
from polars_calib.streaming.threads import in_threads

BYTES_PER_ROW = 100  # a run, its sorted copy and the sort's own arrays
STRETCH_ROWS = 1 << 16


def ordered_pass(binary_forecasts: BinaryForecasts, scheme: OrderedScheme, terms: Terms, memory: float) -> Pass:
    collector = partial(_Orderings, binary_forecasts.binaries, scheme, terms, memory)
    return Pass(selection=binary_forecasts.selection, collector=collector, merger=None)


class _Orderings:
    """Collects the rows of all forecasters, and gives their bucket sums."""

    def __init__(self, binaries: Sequence[BinaryColumns], scheme: OrderedScheme, terms: Terms, memory: float) -> None:
        self._binaries = binaries
        self._spool = Spool(0)
        count = binaries[-1].forecaster + 1
        run_rows = memory / count / BYTES_PER_ROW
        self._orderings = [_Ordering(scheme, terms, Sorter(self._spool, run_rows)) for _ in range(count)]

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        for binary in self._binaries:
            self._orderings[binary.forecaster].add(*_observations(batch, binary), groups, n_groups)

    def result(self, n_groups: int) -> pl.DataFrame:
        parts = [ordering.bucket_sums(forecaster, n_groups) for forecaster, ordering in enumerate(self._orderings)]
        self._spool.close()
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return pl.DataFrame(columns, nan_to_null=True)


def _observations(batch: pl.DataFrame, binary: BinaryColumns) -> tuple[Observations, Array | None]:
    """One forecast's arrays, and which of its rows are missing, if any."""

    def optional(name: str | None) -> Array | None:
        if name is None or name not in batch.schema:
            return None
        return floats(batch.get_column(name))

    forecast, event = batch.get_column(binary.forecast), batch.get_column(binary.event)
    missing = None
    if forecast.has_nulls() or event.has_nulls():
        missing = (forecast.is_null() | event.is_null()).to_numpy()
        event = event.fill_null(False)
    rows = Observations(
        forecast=floats(forecast),
        outcome=event.to_numpy(),
        weight=optional(WEIGHT),
        trials=optional(binary.trials),
        all_class_loss=optional(binary.all_class_loss),
        other_trials=optional(OTHER_TRIALS),
    )
    return rows, missing


@dataclass(frozen=True)
class _Pieces:
    """Adjacent ranges of forecasts, in order within each group, and their sums."""

    group: Array
    lower: Array
    upper: Array
    sums: Sums

    @classmethod
    def join(cls, parts: Sequence[_Pieces]) -> _Pieces:
        return cls(
            group=np.concatenate([part.group for part in parts]),
            lower=np.concatenate([part.lower for part in parts]),
            upper=np.concatenate([part.upper for part in parts]),
            sums={name: np.concatenate([part.sums[name] for part in parts]) for name in parts[0].sums},
        )

    def pool(self, starts: Array) -> _Pieces:
        """Merge each run of pieces that begins at one of `starts`."""
        if len(starts) == len(self.group):
            return self
        sums = {name: np.add.reduceat(values, starts) for name, values in self.sums.items()}
        return _Pieces(self.group[starts], self.lower[starts], np.maximum.reduceat(self.upper, starts), sums)


class _Stretch(NamedTuple):
    rows: KeyedRows
    weight_before: float  # what its first group had in earlier stretches


class _Ordering:
    """One forecaster's rows on their way through the sort."""

    def __init__(self, scheme: OrderedScheme, terms: Terms, sorter: Sorter) -> None:
        self._scheme = scheme
        self._terms = terms
        self._sorter = sorter
        self._running = RunningSums()

    def add(self, rows: Observations, missing: Array | None, groups: Array | None, count: int) -> None:
        used = None if rows.trials is None else rows.trials > 0
        if missing is not None:
            self._running.add("missing", groups, times(missing * 1.0, rows.trials), count)
            used = times(~missing, used)
        encoded = self._encode(rows, groups)
        if used is not None:
            encoded = encoded.take(np.flatnonzero(used))
        self._running.add("weight", encoded.groups, _total_weight(encoded), count)
        self._sorter.add(encoded)

    def _encode(self, rows: Observations, groups: Array | None) -> KeyedRows:
        """Pack the forecast's bits and the outcome into one integer, which sorts far faster than a pair."""
        # To the log loss, 1 - 1e-16 is no rounding error: it is the difference between 37 and infinity.
        highest = 1 if self._terms.loss.bounded else 1 - 1e-7
        keys = _denoise(rows.forecast, highest).view(np.int64) << 1
        keys |= rows.outcome
        if groups is not None:
            groups = groups.astype(np.int32)
        return KeyedRows(keys, groups, [rows.weight, rows.trials, rows.all_class_loss, rows.other_trials])

    def bucket_sums(self, forecaster: int, count: int) -> Sums:
        """The columns of the buckets and, after them, of a row for each group that counts its missing rows."""
        totals = self._running.result(count)
        pieces = self._buckets(totals.get("weight", np.zeros(count)))
        buckets = len(pieces.group)
        no_bounds = np.full(count, np.nan)
        return {
            GROUP: np.concatenate([pieces.group, np.arange(count)]),
            "forecaster": np.full(buckets + count, forecaster),
            "lower": np.concatenate([pieces.lower, no_bounds]),
            "upper": np.concatenate([pieces.upper, no_bounds]),
            "n_missing": np.concatenate([np.zeros(buckets), totals.get("missing", np.zeros(count))]),
            **{name: np.concatenate([sums, np.zeros(count)]) for name, sums in pieces.sums.items()},
        }

    def _buckets(self, group_weight: Array) -> _Pieces:
        """Cut each stretch on its own, and then all the pieces once more."""
        parts: list[_Pieces] = []
        for stretches in _stretches(self._sorter.runs()):
            parts += in_threads(partial(self._cut, group_weight), stretches)
        if not parts:
            nothing = np.zeros(0)
            rows = Observations(
                nothing, nothing, weight=nothing if self._terms.weighted else None, trials=nothing, other_trials=nothing
            )
            names = [*self._terms.of(rows), *self._terms.event_parts.values()]
            return _Pieces(np.zeros(0, np.int64), nothing, nothing, dict.fromkeys(names, nothing))
        pieces = _Pieces.join(parts)
        pieces = pieces.pool(run_starts(pieces.group, pieces.lower))  # ties that straddled two stretches
        weight = pieces.sums.get("weight", pieces.sums["n"])
        event_weight = pieces.sums.get("event_weight", pieces.sums["events"])
        return pieces.pool(self._scheme._starts(Ties(pieces.group, weight, event_weight, 0, group_weight)))

    @np.errstate(invalid="ignore", over="ignore")
    def _cut(self, group_weight: Array, stretch: _Stretch) -> _Pieces:
        rows = _decode(stretch.rows)
        groups = stretch.rows.groups
        starts = _piece_starts(self._scheme, stretch, rows, group_weight)
        sizes = np.diff(starts, append=stretch.rows.height)
        sums = {}
        terms = self._terms.of(rows)
        for name, values in terms.items():
            sums[name] = sizes.astype(float) if values is None else np.add.reduceat(values, starts)
        for name, part in self._terms.event_parts.items():
            sums[part] = np.add.reduceat(times(rows.outcome, terms[name]), starts, dtype=float)
        group = np.zeros(len(starts), np.int64) if groups is None else groups[starts].astype(np.int64)
        return _Pieces(group, rows.forecast[starts], rows.forecast[starts + sizes - 1], sums)


def _decode(rows: KeyedRows) -> Observations:
    return Observations((rows.keys >> 1).view(np.float64), (rows.keys & 1).astype(bool), *rows.companions)


def _total_weight(rows: KeyedRows) -> Array:
    total_weight = Observations(None, None, *rows.companions).total_weight
    if total_weight is None:
        return np.ones(rows.height)
    return total_weight


def _stretches(runs: Iterator[KeyedRows]) -> Iterator[list[_Stretch]]:
    """Each run in stretches that can be cut side by side."""
    last_group = -1
    weight_so_far = 0.0  # of that group
    for run in runs:
        stretches = []
        for start in range(0, run.height, STRETCH_ROWS):
            rows = run.take(slice(start, start + STRETCH_ROWS))
            if rows.group_at(0) != last_group:
                weight_so_far = 0.0
            stretches.append(_Stretch(rows, weight_so_far))
            last_group = rows.group_at(-1)
            if rows.groups is not None and rows.group_at(0) != last_group:
                rows = rows.take(slice(np.searchsorted(rows.groups, last_group), None))
                weight_so_far = 0.0
            weight_so_far += _total_weight(rows).sum()
        yield stretches


def _piece_starts(scheme: OrderedScheme, stretch: _Stretch, rows: Observations, group_weight: Array) -> Array:
    """The rows of a stretch that start a piece. The first and last ties may go on next door, so they stay apart."""
    groups = stretch.rows.groups
    ties = run_starts(rows.forecast) if groups is None else run_starts(rows.forecast, groups)
    if len(ties) <= 2:
        return ties
    group = np.zeros(len(ties), np.int32) if groups is None else groups[ties]
    weight = _total_weight(stretch.rows)
    event_weight = weight * rows.outcome
    if len(ties) < len(weight):
        weight = np.add.reduceat(weight, ties)
        event_weight = np.add.reduceat(event_weight, ties)
    before = stretch.weight_before + weight[0] if group[0] == group[1] else 0
    inner = scheme._starts(Ties(group[1:-1], weight[1:-1], event_weight[1:-1], before, group_weight))
    return ties[np.concatenate([[0], 1 + inner, [-1]])]


def _denoise(p: Array, highest: float) -> Array:
    """Round forecasts that are within float noise of a short decimal, so that 0.1 + 0.2 ties with 0.3."""
    short = np.rint(p * 1e10)
    short /= 1e10
    near = np.flatnonzero(np.abs(short - p) < 4.5e-16)
    near = near[(short[near] > 1e-7) & (short[near] <= highest)]
    denoised = p + 0.0  # a copy, without minus zero
    denoised[near] = short[near]
    return denoised
