"""Counts the pairs of rows that two columns put in opposite order."""

from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.errors import InputError
from polars_calib.execution.batches import BATCH_ROWS, Frame, for_each
from polars_calib.execution.groups import Groups
from polars_calib.execution.sources import Source
from polars_calib.inputs import guards, rules
from polars_calib.inputs.columns import Names, Schema, key_names, names, require_numbers
from polars_calib.scoring.tables import by_forecaster

RESULTS = {"column": pl.String(), "pairs": pl.Int64(), "flipped": pl.Int64(), "flipped_share": pl.Float64()}
MOST_ROWS = 2**31 - 1


class RankFlips:
    """A checked request."""

    def __init__(self, schema: Schema, before: Names, after: Names, by: Names | None) -> None:
        self._before, self._after = names(before, "before"), names(after, "after", repeats=True)
        if not self._before or len(self._before) != len(self._after):
            raise InputError("`before` and `after` must be two columns, or two equally long lists of columns.")
        require_numbers(schema, [*self._before, *self._after], "ranked")
        self._by = key_names(schema, by, RESULTS)
        self.schema = {name: schema[name] for name in self._by} | RESULTS

    def run(self, source: Source) -> pl.DataFrame:
        columns = list(dict.fromkeys([*self._by, *self._before, *self._after]))
        frame = pl.concat(source.each(partial(_collect, columns)))
        if frame.height > MOST_ROWS:
            raise InputError(f"`rank_flips` takes up to {MOST_ROWS:,} rows, not {frame.height:,}. Use a sample.")
        groups = Groups(frame.schema, self._by)
        group = groups.add_all(frame)
        sizes = np.bincount(group, minlength=groups.size)
        pairs, results = sizes * (sizes - 1) // 2, {}
        for before, after in zip(self._before, self._after, strict=True):
            for name in (before, after):
                guards.read(frame, rules.orderable([name]))
            running = np.append(
                0, np.cumsum(_inversions(_permutation(frame[before], frame[after], group, groups.size)))
            )
            flipped = np.diff(running[np.cumsum(sizes)], prepend=0)
            results[before] = {"pairs": pairs, "flipped": flipped, "flipped_share": divide(flipped, pairs)}
        return by_forecaster(groups.keys, results, list(RESULTS)[1:], "column")


def _collect(columns: list[str], frame: Frame) -> pl.DataFrame:
    return frame.lazy().select(pl.selectors.by_name(columns)).collect()


def _permutation(before: pl.Series, after: pl.Series, group: Array, groups: int) -> Array:
    """A permutation whose inversions are the flipped pairs. Ties on either side, and other groups, make none."""
    rows = pl.DataFrame({"before": before, "after": after}).with_columns(group=pl.Series(group.astype(np.uint32)))
    within = ["group"] * (groups > 1)
    rows = rows.sort([*within, "before", "after"])
    return rows.select(pl.arg_sort_by([*within, "after"], maintain_order=True)).to_series().to_numpy()


def _inversions(permutation: Array) -> Array:
    """Counts by position, whose sum over a stretch that the permutation maps to itself is its inversions.

    In each round of a merge sort, the inversions are how far the right halves' items move left.
    """
    keys, moved = permutation.astype(np.uint32) << 1, np.zeros(len(permutation), np.int8)

    def merge(half: int, rows: slice) -> None:
        own = keys[rows]
        whole = len(own) // (2 * half) * 2 * half
        for runs in (own[:whole].reshape(-1, 2 * half), own[whole:][None]):
            runs[:, half:] |= 1
        moved[rows] += (own & 1).astype(np.int8)
        for runs in (own[:whole].reshape(-1, 2 * half), own[whole:][None]):
            runs.sort(axis=1)
        right = own & 1
        moved[rows] -= right.astype(np.int8)
        own ^= right

    for half in (1 << level for level in range(max(len(keys) - 1, 0).bit_length())):
        step = max(2 * half, 8 * BATCH_ROWS)
        for_each(partial(merge, half), (slice(start, start + step) for start in range(0, len(keys), step)))
    return moved * np.arange(len(keys))
