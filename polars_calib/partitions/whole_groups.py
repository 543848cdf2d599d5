"""Passes that need all of a group's rows in one place, as a sort does.

One worker reads every partition and keeps the rows of its own groups. So no row travels, and any executor will do.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from polars_calib.frames import TEXT, select
from polars_calib.inputs.columns import Column
from polars_calib.keys import sort_order
from polars_calib.streaming.passes import Grouped, Pass, RunningPass, Selection, for_each_batch
from polars_calib.streaming.sources import FinishPass, Source

MOST_PORTIONS = 8  # each reads all the rows, so more would only add to the reading


def run_on_whole(pass_: Pass, source: Source) -> Grouped[pl.DataFrame]:
    """On a worker, where the source runs its jobs in place."""
    selection = pass_.selection
    running = RunningPass(selection.keys, pass_.collector())
    for _ in source.each(partial(_feed, pass_, running), selection.read):
        pass
    return running.finish()


def _feed(pass_: Pass, running: RunningPass[pl.DataFrame], rows: pl.LazyFrame) -> None:
    for_each_batch(running.coded(pass_.selection.plan(rows, coded=False)), running.add)


def summarise_whole(pass_: Pass, finish: FinishPass, source: Source) -> pl.DataFrame:
    return finish(source, run_on_whole(pass_, source))


def check_rows(selection: Selection, rows: pl.LazyFrame) -> None:
    for_each_batch(selection.plan(rows, coded=False), lambda _: None)


def portions_of(pass_: Pass, keys: Sequence[Column], threads: int) -> list[Pass]:
    """Passes that each take some of the groups, by a hash of these keys."""
    count = min(threads, MOST_PORTIONS)
    if not keys or count == 1:
        return [pass_]
    # A category's hash follows its number, which differs from process to process.
    values = [key.values.cast(pl.String) if isinstance(key.dtype, TEXT) else key.values for key in keys]
    portion = pl.struct(key.alias(str(place)) for place, key in enumerate(values)).hash() % count
    selection = pass_.selection
    passes = []
    for own in range(count):
        where = portion == own if selection.where is None else (portion == own) & selection.where
        passes.append(replace(pass_, selection=replace(selection, where=where)))
    return passes


def in_order(summaries: Sequence[pl.DataFrame], keys: Sequence[Column]) -> pl.DataFrame:
    """The summaries of all portions, sorted by their keys and otherwise as they are."""
    rows = pl.concat(summaries)
    names = [key.name for key in keys]
    return rows[sort_order(select(rows, names))]
