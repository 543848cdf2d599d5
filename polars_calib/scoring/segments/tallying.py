"""The scan: exact sums for each feature and each pair, and *records* that show how segments overlap.

The records are the rows themselves or, past `MOST_RECORDS`, a random sample a quarter to half as large. With
clusters they are all the combinations of cluster and features that occur.
"""

import itertools
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.frames import floats, hidden_names
from polars_calib.inputs.columns import Column
from polars_calib.scoring.segments.features import bits_to_drop, is_ordered, most_values, require_few_values

MOST_RECORDS = 1 << 20
MOST_CELLS_IN_BLOCK = 128
MOST_PLACES = 1 << 17
ROWS, LOT = "rows", "lot"  # a row's lot is a random number, and the sample holds the lowest

type Axes = tuple[int, ...]  # the places of one or two features


@dataclass(frozen=True, kw_only=True)
class Plan:
    features: Sequence[Column]
    clusters: list[str]
    terms: list[str]
    depth: int

    @property
    def codes(self) -> list[str]:
        return hidden_names("feature", len(self.features))

    @property
    def tables(self) -> list[Axes]:
        places = range(len(self.features))
        return [axes for depth in range(1, self.depth + 1) for axes in itertools.combinations(places, depth)]

    def summed(self, rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        # Not streaming: this runs on the threads that a streaming query would need.
        return rows.lazy().group_by(keys).agg(pl.col(ROWS, *self.terms).sum()).collect(engine="in-memory")


@dataclass(frozen=True, kw_only=True)
class Tallies:
    """Those of two sets of rows add up."""

    plan: Plan
    rows: int
    dropped_bits: list[int]  # from each feature's codes
    tables: dict[Axes, pl.DataFrame]
    records: pl.DataFrame
    sampled_share: float = 1.0

    @classmethod
    def of(cls, plan: Plan, rows: pl.DataFrame) -> Tallies:
        bits = _bits_to_drop(plan, [rows[code] for code in plan.codes])
        rows = _coarser(rows.with_columns(pl.lit(1.0).alias(ROWS)), plan, bits)
        records = plan.summed(rows, [*plan.clusters, *plan.codes]) if plan.clusters else rows
        return cls(plan=plan, rows=rows.height, dropped_bits=bits, tables=_tables(plan, rows), records=records)

    @property
    def is_large(self) -> bool:
        return self.records.height > 2 * MOST_RECORDS

    def _sample(self, share: float) -> pl.DataFrame:
        return self.records if share == self.sampled_share else self.records.filter(self.records[LOT] < share)

    def __add__(self, other: Tallies) -> Tallies:
        plan = self.plan
        common = np.maximum(self.dropped_bits, other.dropped_bits)

        def both(ours: pl.DataFrame, theirs: pl.DataFrame) -> pl.DataFrame:
            parts = [(ours, self.dropped_bits), (theirs, other.dropped_bits)]
            return pl.concat([_coarser(frame, plan, common - bits) for frame, bits in parts])

        tables = {axes: both(table, other.tables[axes]) for axes, table in self.tables.items()}
        more = _bits_to_drop(plan, [tables[place,][code] for place, code in enumerate(plan.codes)])
        for axes, table in tables.items():
            tables[axes] = plan.summed(_coarser(table, plan, more), [plan.codes[place] for place in axes])
        rows, share = self.rows + other.rows, min(self.sampled_share, other.sampled_share)
        while not plan.clusters and rows > MOST_RECORDS and rows * share > MOST_RECORDS / 2:
            share /= 2
        records = _coarser(both(self._sample(share), other._sample(share)), plan, more)
        if plan.clusters:
            records = plan.summed(records, [*plan.clusters, *plan.codes])
        bits = (common + more).tolist()
        return Tallies(plan=plan, rows=rows, dropped_bits=bits, tables=tables, records=records, sampled_share=share)


def _tables(plan: Plan, rows: pl.DataFrame) -> dict[Axes, pl.DataFrame]:
    """Features with few values form blocks. One pass over the rows for two blocks then serves all their pairs."""
    blocks: list[list[str]] = []
    cells = MOST_CELLS_IN_BLOCK
    for values, code in sorted((most_values(rows[code]), code) for code in plan.codes):
        if not blocks or cells * values > MOST_CELLS_IN_BLOCK:
            blocks.append([])
            cells = 1
        blocks[-1].append(code)
        cells *= values
    together = itertools.combinations(blocks, min(plan.depth, len(blocks)))
    joint = [_joint_table(plan, rows, list(itertools.chain(*some))) for some in together]
    tables = {}
    for axes in plan.tables:
        keys = [plan.codes[place] for place in axes]
        tables[axes] = plan.summed(next(table for table in joint if set(keys) <= set(table.columns)), keys)
    return tables


def _joint_table(plan: Plan, rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """`Plan.summed`. A few categories are places in an array, which is three times as fast as a `group_by`."""
    if not all(isinstance(rows[key].dtype, pl.Categorical) for key in keys):
        return plan.summed(rows, keys)
    place, size = pl.lit(0, pl.UInt32), 1
    for key in keys:
        highest: Any = rows[key].to_physical().max() or 0
        place = place + pl.col(key).to_physical().fill_null(highest + 1) * size
        size *= highest + 2
        if size > MOST_PLACES:
            return plan.summed(rows, keys)
    places = rows.select(place).to_series().to_numpy().astype(np.intp)
    example = np.full(size, -1)
    example[places] = np.arange(rows.height)
    used = np.flatnonzero(example >= 0)
    terms = [rows[name].fill_null(0) for name in [ROWS, *plan.terms]]
    sums = [pl.Series(term.name, sum_by(places, floats(term), size)[used]) for term in terms]
    return rows[example[used], keys].hstack(sums)


def _bits_to_drop(plan: Plan, codes: Sequence[pl.Series]) -> list[int]:
    bits = []
    for feature, own in zip(plan.features, codes, strict=True):
        if not is_ordered(feature):
            require_few_values(feature, most_values(own))
        bits.append(bits_to_drop(own) if is_ordered(feature) else 0)
    return bits


def _coarser(frame: pl.DataFrame, plan: Plan, bits: Sequence[int] | Array) -> pl.DataFrame:
    dropped = {
        code: int(count) for code, count in zip(plan.codes, bits, strict=True) if count and code in frame.columns
    }
    if not dropped:
        return frame
    return frame.with_columns(pl.col(code) // (1 << count) for code, count in dropped.items())


class Tallying:
    """The collector, which threads may share. Past the rows that are kept anyway, it adds them up in smaller lots."""

    def __init__(self, plan: Plan, schema: pl.Schema) -> None:
        self._plan = plan
        self._waiting = [pl.DataFrame(schema={**schema, LOT: pl.Float32})]
        self._tallies: list[Tallies] = []
        self._flushed = False
        self._lock = threading.Lock()

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        seed = zlib.crc32(repr([batch[name].head(8).to_list() for name in batch.columns]).encode())
        batch = batch.hstack([pl.Series(LOT, np.random.default_rng(seed).random(batch.height, np.float32))])
        with self._lock:
            self._waiting.append(batch)
            if sum(rows.height for rows in self._waiting) < (MOST_RECORDS // 4 if self._flushed else MOST_RECORDS):
                return
            waiting, self._waiting = self._waiting, [batch.clear()]
            earlier = self._take_tallies()
            self._flushed = True
        tallies = self._added(waiting, earlier)
        with self._lock:
            self._tallies.append(tallies)

    def result(self, n_groups: int) -> Tallies:
        return self._added(self._waiting, self._tallies)

    def _take_tallies(self) -> list[Tallies]:
        """Records by cluster keep growing, so they are merged only with others of their size."""
        large = [each for each in self._tallies if each.is_large]
        small = [each for each in self._tallies if not each.is_large]
        heights = [each.records.height for each in large]
        if 2 * max(heights, default=0) > sum(heights):
            self._tallies = large
            return small
        self._tallies = []
        return large + small

    def _added(self, waiting: list[pl.DataFrame], earlier: list[Tallies]) -> Tallies:
        return reduce(Tallies.__add__, reversed(earlier), Tallies.of(self._plan, pl.concat(waiting, rechunk=False)))
