"""Tells of the rows that a transform leaves unchanged, so that none is skipped silently."""

import itertools
from dataclasses import replace
from functools import partial

import polars as pl

from polars_calib.frames import hidden
from polars_calib.inputs.guard import VALID, watching
from polars_calib.streaming.passes import log
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Transform


def logging_skips(transform: Transform) -> Transform:
    """The same transform, which logs one line when it first skips a row. A plan cannot know when it has seen all."""
    if not transform.skips:
        return transform
    return replace(transform, compute=partial(_logged, transform))


def _logged(transform: Transform, rows: pl.LazyFrame) -> pl.LazyFrame:
    lines = itertools.count()
    reasons = " or ".join(transform.skips)

    def notice(batch: pl.DataFrame) -> pl.DataFrame:
        changed = batch.get_column(VALID, default=None)
        if changed is not None and not changed.all() and next(lines) == 0:
            log.warning("Left unchanged: rows %s. `count_skipped` counts them.", reasons)
        return batch

    changed = ~pl.any_horizontal(transform.skips.values())
    return watching(transform.compute(rows), changed, notice, pl.selectors.starts_with(hidden("result ")))


def count_skips(source: Source, transform: Transform) -> dict[str, int]:
    counts = dict.fromkeys(transform.skips, 0)
    if counts:
        for part in source.each(partial(_count, transform), transform.inputs):
            counts = {reason: count + part[reason] for reason, count in counts.items()}
    return counts


def _count(transform: Transform, rows: pl.LazyFrame) -> dict[str, int]:
    sums = {reason: skipped.cast(pl.Int64).sum() for reason, skipped in transform.skips.items()}
    return transform.computed(rows).select(**sums).collect(engine="streaming").row(0, named=True)
