"""Tells of the rows that a transform leaves unchanged, so that none is skipped silently."""

import itertools
from dataclasses import replace
from functools import partial

import polars as pl

from polars_calib.frames import hidden
from polars_calib.inputs.guard import VALID, watching
from polars_calib.logs import logger
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Transform


def logging_skips(transform: Transform) -> Transform:
    """The same transform, which logs one line when it first skips a row. A plan cannot know when it has seen all."""
    if not transform.skips:
        return transform
    return replace(transform, compute=partial(_logged, transform))


def _logged(transform: Transform, rows: pl.LazyFrame) -> pl.LazyFrame:
    changed = ~pl.any_horizontal(transform.skips.values())
    message = f"Left unchanged: rows {' or '.join(transform.skips)}. `count_skipped` counts them."
    return logging_once(transform.compute(rows), unless=changed, message=message)


def logging_once(computed: pl.LazyFrame, *, unless: pl.Expr, message: str) -> pl.LazyFrame:
    """The same rows of a transform, with a warning at the first for which `unless` is false."""
    lines = itertools.count()

    def notice(batch: pl.DataFrame) -> pl.DataFrame:
        is_usual = batch.get_column(VALID, default=None)
        if is_usual is not None and not is_usual.all() and next(lines) == 0:
            logger.warning("%s", message)
        return batch

    return watching(computed, unless, notice, pl.selectors.starts_with(hidden("result ")))


def count_skips(source: Source, transform: Transform) -> dict[str, int]:
    counts = dict.fromkeys(transform.skips, 0)
    if counts:
        for part in source.each(partial(_count, transform), transform.inputs):
            counts = {reason: count + part[reason] for reason, count in counts.items()}
    return counts


def _count(transform: Transform, rows: pl.LazyFrame) -> dict[str, int]:
    sums = {reason: skipped.cast(pl.Int64).sum() for reason, skipped in transform.skips.items()}
    return transform.computed(rows).select(**sums).collect(engine="streaming").row(0, named=True)
