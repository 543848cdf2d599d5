"""Counts the pairs of rows that two columns put in opposite order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import InputError
from polars_calib.frames import hidden
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, names_of, require_room, schema_of
from polars_calib.inputs.options import require_between
from polars_calib.streaming.passes import GROUP, Grouped, Selection, with_keys
from polars_calib.streaming.sources import Source
from polars_calib.streaming.threads import in_threads

RESULTS = {"column": pl.String(), "pairs": pl.Int64(), "flipped": pl.Int64(), "flipped_share": pl.Float64()}
MOST_ROWS = 2**31 - 1
MERGED_ROWS = 1 << 20  # by one thread at a time


def rank_flips(
    source: Source, before: Sequence[Column], after: Sequence[Column], by: Sequence[Column], top: int | None
) -> Any:
    if not before or len(before) != len(after):
        raise InputError("`before` and `after` must be two columns, or two equally long lists of columns.")
    results = RESULTS
    if top is not None:
        require_between(top, "top", 1, MOST_ROWS, whole=True)
        results = RESULTS | {"replaced": pl.Int64()}
    require_room(by, results)
    columns = {hidden(f"before {place}"): column.values for place, column in enumerate(before)}
    columns |= {hidden(f"after {place}"): column.values for place, column in enumerate(after)}
    ranked = [*before, *after]
    selection = Selection(by=by, inputs=ranked, rules=[rules.orderable(column) for column in ranked], columns=columns)
    return source.summary_of_rows(selection, partial(_count, names_of(before), top), schema_of(by) | results)


def _count(names: Sequence[str], top: int | None, grouped: Grouped[pl.DataFrame]) -> pl.DataFrame:
    rows, groups = grouped.result, grouped.keys.height
    if rows.height > MOST_ROWS:
        raise InputError(f"`rank_flips` takes up to {MOST_ROWS:,} rows, not {rows.height:,}. Use a sample.")
    sizes = np.bincount(rows[GROUP].to_numpy(), minlength=groups)
    pairs = sizes * (sizes - 1) // 2
    parts = []
    for place, name in enumerate(names):
        ranked = rows.select(
            pl.col(GROUP).cast(pl.UInt32), before=hidden(f"before {place}"), after=hidden(f"after {place}")
        )
        permutation = _permutation(ranked, groups)
        flipped = _sum_runs(_inversions(permutation), sizes)
        columns = [np.arange(groups), [name] * groups, pairs, flipped, divide(flipped, pairs)]
        part = pl.DataFrame(columns, schema={GROUP: pl.Int64, **RESULTS}, orient="col", nan_to_null=True)
        if top is not None:
            part = part.with_columns(replaced=pl.Series(_replaced(permutation, sizes, int(top)), dtype=pl.Int64))
        parts.append(part)
    return with_keys(grouped.keys, pl.concat(parts))


def _sum_runs(counts: Array, sizes: Array) -> Array:
    running = np.append(0, np.cumsum(counts))
    return np.diff(running[np.cumsum(sizes)], prepend=0)


def _replaced(permutation: Array, sizes: Array, top: int) -> Array:
    """Each group's highest rows come last, in the order before and in the order after."""
    first_of_top = np.repeat(np.cumsum(sizes) - top, sizes)
    newcomers = (np.arange(len(permutation)) >= first_of_top) & (permutation < first_of_top)
    return _sum_runs(newcomers, sizes)


def _permutation(rows: pl.DataFrame, groups: int) -> Array:
    """A permutation whose inversions are the flipped pairs. Ties on either side, and other groups, make none."""
    within = [GROUP] if groups > 1 else []
    rows = rows.sort([*within, "before", "after"])
    return rows.select(pl.arg_sort_by([*within, "after"], maintain_order=True)).to_series().to_numpy()


def _inversions(permutation: Array) -> Array:
    """Counts by position, whose sum over a stretch that the permutation maps to itself is its inversions.

    In each round of a merge sort, the inversions are how far the right halves' items move left.
    """
    keys = permutation.astype(np.uint32) << 1  # the last bit marks the items of right halves
    moved = np.zeros(len(permutation), np.int8)

    def merge(half: int, rows: slice) -> None:
        own = keys[rows]
        whole = len(own) // (2 * half) * 2 * half
        pairs_of_runs = (own[:whole].reshape(-1, 2 * half), own[whole:][None])
        for runs in pairs_of_runs:
            runs[:, half:] |= 1
        moved[rows] += (own & 1).astype(np.int8)
        for runs in pairs_of_runs:
            runs.sort(axis=1)
        right = own & 1
        moved[rows] -= right.astype(np.int8)
        own ^= right

    half = 1
    while half < len(keys):
        step = max(2 * half, MERGED_ROWS)
        in_threads(partial(merge, half), [slice(start, start + step) for start in range(0, len(keys), step)])
        half *= 2
    return moved * np.arange(len(keys))
