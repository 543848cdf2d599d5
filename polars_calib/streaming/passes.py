"""One pass over the rows: what it selects from them, and what collects the batches."""

import itertools
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from polars_calib.arrays import Array, stable_order
from polars_calib.frames import Schema, collect, frame_of, hidden, select
from polars_calib.inputs.columns import Column, schema_of, with_computed
from polars_calib.inputs.guard import explaining_faults, guard
from polars_calib.inputs.rules import Rule, as_schema
from polars_calib.keys import key_names, sort_ranks
from polars_calib.logs import logger
from polars_calib.streaming.numbering import KeyNumbers, key_codes

BATCH_ROWS = 1 << 17  # longer batches are cut, so that their arrays fit the processor's cache
BATCHES_PER_LOG = 16
ROW = hidden("row")  # each row's place in the input, for a selection that has this among its columns
GROUP = "group"  # the column of group numbers in a collected table
_TOTAL_GROUP = -1


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What a job reads from each row, once the rules have been checked."""

    by: Sequence[Column]
    inputs: Sequence[Column]
    rules: Sequence[Rule]
    steps: Sequence[Mapping[str, pl.Expr]] = ()  # columns to add first, each step after the one before
    where: pl.Expr | None = None
    columns: Mapping[str, pl.Expr] = field(default_factory=dict)
    needs_all_groups: bool = False  # whether one group's result may depend on the others, so none may be left out

    @property
    def keys(self) -> Schema:
        return schema_of(self.by)

    @property
    def read(self) -> list[Column]:
        return [*self.by, *self.inputs]

    def separable_keys(self, result: Schema) -> list[Column]:
        """The keys by which a result may be filtered or divided early. Clusters are keys that no result shows."""
        if self.needs_all_groups:
            return []
        return [key for key, name in zip(self.by, result, strict=False) if key.name == name]

    def plan(self, rows: pl.LazyFrame, *, coded: bool = True) -> pl.LazyFrame:
        """The keys under their `key_names`, their `key_codes` if asked for, and the columns."""
        rows = with_computed(rows, self.read)  # first, so that their selectors see no hidden column
        if ROW in self.columns:
            rows = rows.with_row_index(ROW)
        # A step of its own keeps Polars from sharing the next ones between two summaries, which holds all their rows.
        rows = rows.with_columns(pl.lit(None).alias(hidden(uuid.uuid4().hex)))
        codes = key_codes(self.by) if coded and self.by else {}
        if codes:
            # Before the guard, since Polars codes texts much faster straight from a Parquet dictionary.
            rows = rows.with_columns(**codes)
        if self.rules:
            rows = guard(rows, as_schema(self.rules))
        for step in self.steps:
            rows = rows.with_columns(**step)
        if self.where is not None:
            rows = rows.filter(self.where)
        keys = {name: key.values for name, key in zip(key_names(len(self.by)), self.by, strict=True)}
        return rows.select(*codes, **keys, **self.columns)


class Collector[Result](Protocol):
    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        """Take rows, in any order and from any thread. `groups` numbers them below `n_groups`; None means one group."""

    def result(self, n_groups: int) -> Result: ...


class Grouped[Result](NamedTuple):
    keys: pl.DataFrame  # a row for each group, in the order of their numbers
    result: Result


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A pass that gives a table with a `group` column, on one machine or on several."""

    selection: Selection
    collector: Callable[[], Collector[pl.DataFrame]]
    merger: Callable[[], Collector[pl.DataFrame]] | None  # collects the partitions' tables; None if they do not add up
    aggregate: Callable[[pl.LazyFrame], pl.LazyFrame] | None = None  # the table as an ordinary plan, if it can be one
    aggregate_is_faster: bool = False  # if not, a pass that runs now uses the collector


def with_total(pass_: Pass) -> Pass:
    """The same pass, whose table also has all the rows together, for `apart_from_total`."""
    return replace(pass_, collector=partial(_WithTotal, pass_.collector), merger=None)


def apart_from_total(gathered: Grouped[pl.DataFrame]) -> tuple[Grouped[pl.DataFrame], Grouped[pl.DataFrame]]:
    """The groups, and all the rows as one group."""
    keys, table = gathered
    is_total = table[GROUP] == _TOTAL_GROUP
    total = table.filter(is_total).with_columns(pl.col(GROUP) - _TOTAL_GROUP)
    return Grouped(keys, table.filter(~is_total)), Grouped(frame_of([], 1), total)


class _WithTotal:
    def __init__(self, collector: Callable[[], Collector[pl.DataFrame]]) -> None:
        self._by_group = collector()
        self._total = collector()

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        self._by_group.add(batch, groups, n_groups)
        self._total.add(batch, None, 1)

    def result(self, n_groups: int) -> pl.DataFrame:
        total = self._total.result(1).with_columns(pl.col(GROUP) + _TOTAL_GROUP)
        return pl.concat([self._by_group.result(n_groups), total])


class RunningPass[Result]:
    """Numbers each batch's groups, and hands it to a collector."""

    def __init__(self, keys: Schema, collector: Collector[Result]) -> None:
        self._numbers = KeyNumbers(keys)
        self._collector = collector
        self._batches = itertools.count(1)
        self._rows = 0
        self._short: list[pl.DataFrame] = []  # batches that wait for others, as those of small files do
        self._short_rows = 0
        self._lock = threading.Lock()

    def coded(self, selected: pl.LazyFrame) -> pl.LazyFrame:
        """For batches from several plans, since each plan's own codes would differ."""
        return selected.with_columns(**self._numbers.codes)

    def add(self, batch: pl.DataFrame) -> None:
        if batch.height * batch.width >= BATCH_ROWS:
            self._collect(batch)
            return
        with self._lock:
            self._short.append(batch)
            self._short_rows += batch.height
            if self._short_rows * batch.width < 2 * BATCH_ROWS:
                return
            short, self._short = self._short, []
            self._short_rows = 0
        self._collect(pl.concat(short, rechunk=True))

    def _collect(self, batch: pl.DataFrame) -> None:
        for part in batch.iter_slices(BATCH_ROWS):
            groups = self._numbers.number(part)
            self._collector.add(part, groups, self._numbers.count)
            self._rows += part.height
            if next(self._batches) % BATCHES_PER_LOG == 0:
                logger.debug("%s rows", f"{self._rows:,}")

    def finish(self) -> Grouped[Result]:
        if self._short:
            self._collect(pl.concat(self._short, rechunk=True))
        return Grouped(self._numbers.keys, self._collector.result(self._numbers.count))


def for_each_batch(plan: pl.LazyFrame, work: Callable[[pl.DataFrame], None], height: float = np.inf) -> None:
    """Call `work` on Polars' threads. `collect_batches` would take a damaged page for the end of the data."""

    nothing = pl.DataFrame(schema={"nothing": pl.Null})

    def consume(batch: pl.DataFrame) -> pl.DataFrame:
        work(batch)
        return nothing

    collect(plan.map_batches(consume, streamable=True, schema=nothing.schema), height)


def run_pass[Result](
    selection: Selection, collector: Callable[[], Collector[Result]], rows: pl.LazyFrame, height: float = np.inf
) -> Grouped[Result]:
    """Run a pass now."""
    running = RunningPass(selection.keys, collector())
    with explaining_faults():
        for_each_batch(selection.plan(rows), running.add, height)
    return running.finish()


def merge[Result](
    keys: Schema, collector: Collector[Result], parts: Iterable[Grouped[pl.DataFrame]]
) -> Grouped[Result]:
    """Collect the tables of several partitions, each of which numbered its groups in its own way."""
    numbers = KeyNumbers(keys)
    for part in parts:
        renumbered = numbers.number_table(part.keys)
        for batch in part.result.iter_slices(BATCH_ROWS):
            groups = None if renumbered is None else renumbered.take(batch[GROUP].to_numpy())
            collector.add(batch.drop(GROUP), groups, numbers.count)
    return Grouped(numbers.keys, collector.result(numbers.count))


def numbered(keys: Schema, rows: pl.DataFrame) -> Grouped[pl.DataFrame]:
    """Selected rows with their group numbers in place of their keys."""
    numbers = KeyNumbers(keys)
    names = key_names(len(keys))
    groups = numbers.number_table(select(rows, names))
    if groups is None:
        groups = np.zeros(rows.height, np.intp)
    return Grouped(numbers.keys, rows.drop(names).hstack([pl.Series(GROUP, groups)]))


def with_keys(keys: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """The results with their keys in place of their group numbers, sorted by the keys and otherwise in order."""
    groups = results[GROUP].to_numpy()
    results = results.drop(GROUP)
    if not keys.width:
        return results
    order = stable_order(sort_ranks(keys)[groups])
    return frame_of([*keys[groups[order]], *results[order]])
