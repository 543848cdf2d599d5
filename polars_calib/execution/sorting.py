"""Sorts more rows than fit in memory, by group and then by an integer key."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts
from polars_calib.execution.batches import for_each
from polars_calib.execution.spool import Spool

PAGE_ROWS = 1 << 13

# The key, the group (None if there is only one), then any arrays that travel with them.
Record = Sequence[Any]


class Sorter:
    """Spools sorted runs in pages. Reading the pages in the order of their first rows merges the runs."""

    def __init__(self, spool: Spool, run_rows: float) -> None:
        self._spool, self._run_rows = spool, run_rows
        self._pending: list[Record] = []
        self._pending_rows = 0
        self._pages: list[tuple[int, int, int]] = []  # first group, first key, place in the spool

    def add(self, record: Record) -> None:
        if self._pending_rows >= self._run_rows:
            self._spill()
        if len(record[0]):
            self._pending.append(record)
            self._pending_rows += len(record[0])

    def runs(self) -> Iterator[Record]:
        """All rows in order, a run at a time. Equal keys may straddle two runs."""
        if self._pages:
            self._spill()
            yield from self._merge()
        elif self._pending:
            yield _sorted(self._pending)

    def _spill(self) -> None:
        if self._pending:
            run = _sorted(self._pending)
            for start in range(0, len(run[0]), PAGE_ROWS):
                page = _rows(run, slice(start, start + PAGE_ROWS))
                self._pages.append(
                    (0 if page[1] is None else int(page[1][0]), int(page[0][0]), self._spool.append(page))
                )
        self._pending_rows = 0

    def _merge(self) -> Iterator[Record]:
        pages = sorted(self._pages)
        step = max(int(self._run_rows) // PAGE_ROWS, 1)
        held: list[Record] = []
        for start in range(0, len(pages), step):
            run = _sorted(held + [self._spool[place] for *_, place in pages[start : start + step]])
            ready = len(run[0]) if start + step >= len(pages) else _count_up_to(run, *pages[start + step][:2])
            held = [_rows(run, slice(ready, None))]
            yield _rows(run, slice(ready))


def _rows(record: Record, rows: Array | slice) -> Record:
    return [None if array is None else array[rows] for array in record]


def _count_up_to(run: Record, group: int, key: int) -> int:
    low, high = (0, len(run[0])) if run[1] is None else np.searchsorted(run[1], [group, group + 1])
    return int(low + np.searchsorted(run[0][low:high], key, side="right"))


def _sorted(parts: list[Record]) -> Record:
    """Joins and sorts the parts, and empties the list to free their memory."""
    run: Record = [None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    parts.clear()
    keys, groups, *others = run
    if groups is None:
        edges = np.array([0, len(keys)])
        if all(array is None for array in others) and len(keys) > 1 << 18:
            keys.partition(len(keys) // 2)  # two halves that sort side by side
            edges = np.array([0, len(keys) // 2, len(keys)])
    else:
        order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
        keys, groups, *others = run = _rows(run, order)
        edges = np.append(run_starts(groups), len(keys))
    companions = [array for array in others if array is not None]

    def sort(spans: Array) -> None:
        for start, stop in spans.tolist():
            if companions:
                own = keys[start:stop]
                order = (
                    pl.Series(own).arg_sort().to_numpy() if len(own) > 1 << 18 else own.argsort()
                )  # Polars has threads
                for array in (keys, *companions):
                    array[start:stop] = array[start:stop].take(order)
            else:
                keys[start:stop].sort()

    spans = np.column_stack([edges[:-1], edges[1:]])[np.diff(edges) > 1]
    for_each(sort, np.array_split(spans, 2) if len(keys) > 1000 * len(spans) > 1000 else [spans])
    return run
