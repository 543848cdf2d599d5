"""A pass that adds up in our own collector, yet is part of the user's plan:

    rows -> hold each batch -> join its run's number -> add it to that run -> finish the run -> unpack

Every step shows the keys, if only as nulls, so that Polars moves a later filter on them down to the scan.
"""

import itertools
from collections.abc import Callable
from typing import Any

import polars as pl

from polars_calib.frames import Schema, frame_of, hidden, hidden_names, select
from polars_calib.keys import by_position, key_names
from polars_calib.streaming.deferred import planned_afresh
from polars_calib.streaming.passes import Collector, Grouped, RunningPass, Selection
from polars_calib.streaming.tickets import TICKET, HeldBatches

_RUN = hidden("run")
_RESULTS = hidden("results")
_ALWAYS = hidden("always")


def run_pass_lazily[Result](
    selection: Selection,
    collector: Callable[[], Collector[Result]],
    rows: pl.LazyFrame,
    finish: Callable[[Grouped[Result]], pl.DataFrame],
    schema: Schema,
) -> pl.LazyFrame:
    """A pass as steps of the user's plan. `finish` and `schema` are as for `summarise`."""
    keys = _inner_keys(selection, schema)

    def build() -> pl.LazyFrame:
        runs = _Runs(lambda: RunningPass(selection.keys, collector()), keys)
        options: dict[str, Any] = {"streamable": True, "predicate_pushdown": bool(keys)}
        tickets = selection.plan(rows).map_batches(runs.hold, schema=runs.ticket_schema, **options)
        start = pl.defer(runs.start, schema={_RUN: pl.Int64})
        receipts = tickets.join(start, how="cross", maintain_order="left").map_batches(runs.add, **options)
        return summarise(selection, receipts, lambda batch: finish(runs.finish(batch)), schema)

    return planned_afresh(build)


def summarise(
    selection: Selection, selected: pl.LazyFrame, finish: Callable[[pl.DataFrame], pl.DataFrame], schema: Schema
) -> pl.LazyFrame:
    """A step that gives all its input to `finish`. The schema of the result starts with the selection's first keys.

    A later filter on those keys reaches the scan. The other columns are packed, so that a filter on them stays above.
    """
    keys = _inner_keys(selection, schema)
    names = list(schema)[: len(keys)]
    results = {name: dtype for name, dtype in schema.items() if name not in names}

    fields = hidden_names("result", len(results))  # Polars would read some of the users' names as patterns

    def packed(batch: pl.DataFrame) -> pl.DataFrame:
        finished = finish(batch)
        values = frame_of(finished.get_column(name).alias(field) for name, field in zip(results, fields, strict=True))
        return frame_of([*by_position(select(finished, names)), values.to_struct(_RESULTS)])

    packed_schema = {**keys, _RESULTS: pl.Struct(dict(zip(fields, results.values(), strict=True)))}
    summary = selected.map_batches(packed, schema=packed_schema, predicate_pushdown=bool(keys))
    # Polars lets a later `head` through any step that lets filters through, but not through a filter.
    summary = summary.with_columns(pl.col(_RESULTS).is_not_null().alias(_ALWAYS)).filter(_ALWAYS)
    return summary.select(
        *(pl.col(inner).alias(name) for inner, name in zip(keys, names, strict=True)),
        *(pl.col(_RESULTS).struct.field(field).alias(name) for name, field in zip(results, fields, strict=True)),
    )


def _inner_keys(selection: Selection, schema: Schema) -> Schema:
    """The keys that the result shows, under their `key_names`."""
    shown = selection.separable_keys(schema)
    return {name: key.dtype for name, key in zip(key_names(len(shown)), shown, strict=True)}


class _Runs[Result]:
    """Keeps the runs of one plan apart. Polars may run a step twice in a query, under different filters.

    A join tells each batch which run it belongs to.
    """

    def __init__(self, new: Callable[[], RunningPass[Result]], keys: Schema) -> None:
        self._new = new
        self._numbers = itertools.count()
        self._running: dict[int, RunningPass[Result]] = {}
        self._held = HeldBatches()
        self.ticket_schema = {**keys, TICKET: pl.Int64()}  # a filter passes a step only if that has the keys
        self._blank_keys = frame_of([pl.Series(name, [None], dtype) for name, dtype in keys.items()], 1)

    def start(self) -> pl.DataFrame:
        run = next(self._numbers)
        self._running[run] = self._new()
        return pl.DataFrame({_RUN: [run]})

    def hold(self, batch: pl.DataFrame) -> pl.DataFrame:
        return self._blank_keys.hstack([self._held.hold(batch)])

    def add(self, tickets: pl.DataFrame) -> pl.DataFrame:
        for ticket, run in zip(tickets[TICKET].to_list(), tickets[_RUN].to_list(), strict=True):
            self._running[run].add(self._held.release(ticket))
        return tickets

    def finish(self, receipts: pl.DataFrame) -> Grouped[Result]:
        if receipts.is_empty():
            return self._new().finish()
        return self._running.pop(receipts.item(0, _RUN)).finish()
