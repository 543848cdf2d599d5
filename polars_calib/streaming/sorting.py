"""Sorts more rows than fit in memory, by group and then by an integer key."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts, stable_order
from polars_calib.streaming.spool import Spool
from polars_calib.streaming.threads import in_threads

PAGE_ROWS = 1 << 13
MANY_ROWS = 1 << 18  # worth sorting on several threads
SMALL_GROUP = 20  # rows on average, below which a call for each group costs more than its sort


class KeyedRows(NamedTuple):
    keys: Array
    groups: Array | None  # None if there is only one
    companions: Sequence[Array | None]  # arrays that travel with the keys

    @property
    def height(self) -> int:
        return len(self.keys)

    @property
    def arrays(self) -> list[Array | None]:
        return [self.keys, self.groups, *self.companions]

    @classmethod
    def of(cls, arrays: Sequence[Array | None]) -> KeyedRows:
        keys, groups, *companions = arrays
        assert keys is not None
        return cls(keys, groups, companions)

    @classmethod
    def join(cls, parts: Sequence[KeyedRows]) -> KeyedRows:
        alike = zip(*(part.arrays for part in parts), strict=True)
        return cls.of([None if arrays[0] is None else np.concatenate(arrays) for arrays in alike])

    def take(self, rows: Array | slice) -> KeyedRows:
        return KeyedRows.of([None if array is None else array[rows] for array in self.arrays])

    def group_at(self, row: int) -> int:
        return 0 if self.groups is None else int(self.groups[row])

    def count_up_to(self, group: int, key: int) -> int:
        """How many of these sorted rows come no later than this group and key."""
        start, stop = 0, self.height
        if self.groups is not None:
            start, stop = np.searchsorted(self.groups, [group, group + 1]).tolist()
        return int(start + np.searchsorted(self.keys[start:stop], key, side="right"))


class _Page(NamedTuple):
    first_group: int
    first_key: int
    place: int  # in the spool


class Sorter:
    """Spools sorted runs in pages. Reading the pages in the order of their first rows merges the runs."""

    def __init__(self, spool: Spool, run_rows: float) -> None:
        self._spool = spool
        self._run_rows = run_rows
        self._waiting: list[KeyedRows] = []
        self._waiting_rows = 0
        self._pages: list[_Page] = []
        self._lock = threading.Lock()

    def add(self, rows: KeyedRows) -> None:
        with self._lock:
            if self._waiting_rows >= self._run_rows:
                self._spill()
            if rows.height:
                self._waiting.append(rows)
                self._waiting_rows += rows.height

    def runs(self) -> Iterator[KeyedRows]:
        """All rows in order, a run at a time. Equal keys may straddle two runs."""
        if self._pages:
            self._spill()
            yield from self._merge()
        elif self._waiting:
            yield self._sort_waiting()

    def _sort_waiting(self) -> KeyedRows:
        rows = KeyedRows.join(self._waiting)
        self._waiting = []  # before the sort, which needs the memory
        self._waiting_rows = 0
        return _sorted(rows)

    def _spill(self) -> None:
        if not self._waiting:
            return
        run = self._sort_waiting()
        for start in range(0, run.height, PAGE_ROWS):
            page = run.take(slice(start, start + PAGE_ROWS))
            self._pages.append(_Page(page.group_at(0), int(page.keys[0]), self._spool.append(page.arrays)))

    def _read(self, page: _Page) -> KeyedRows:
        """A copy, since each array that is mapped from the file holds a file descriptor."""
        return KeyedRows.of([None if array is None else array.copy() for array in self._spool[page.place]])

    def _merge(self) -> Iterator[KeyedRows]:
        pages = sorted(self._pages)
        step = max(int(self._run_rows) // PAGE_ROWS, 1)
        for start in range(0, len(pages), step):
            self._waiting += [self._read(page) for page in pages[start : start + step]]
            run = self._sort_waiting()
            ready = run.height
            if start + step < len(pages):
                following = pages[start + step]
                ready = run.count_up_to(following.first_group, following.first_key)
            self._waiting = [run.take(slice(ready, None))]
            yield run.take(slice(ready))


def _sorted(rows: KeyedRows) -> KeyedRows:
    """The rows in order. Their arrays may be reused."""
    if rows.groups is None:
        return _by_key(rows)
    if rows.height < SMALL_GROUP * int(np.ptp(rows.groups)):
        return _by_group(_by_key(rows))
    rows = _by_group(rows)
    assert rows.groups is not None
    _sort_spans(rows, np.append(run_starts(rows.groups), rows.height))
    return rows


def _by_group(rows: KeyedRows) -> KeyedRows:
    assert rows.groups is not None
    return rows.take(stable_order(rows.groups))


def _by_key(rows: KeyedRows) -> KeyedRows:
    if any(array is not None for array in rows.arrays[1:]):
        return rows.take(pl.Series(rows.keys).arg_sort().to_numpy())
    if rows.height < MANY_ROWS:
        rows.keys.sort()
        return rows
    middle = rows.height // 2
    rows.keys.partition(middle)  # two halves that sort side by side
    _sort_spans(rows, np.array([0, middle, rows.height]))
    return rows


def _sort_spans(rows: KeyedRows, edges: Array) -> None:
    """Sort the rows between each pair of edges by key, in place."""
    companions = [array for array in rows.companions if array is not None]

    def sort(spans: Array) -> None:
        for start, stop in spans.tolist():
            if not companions:
                rows.keys[start:stop].sort()
                continue
            order = rows.keys[start:stop].argsort()
            for array in (rows.keys, *companions):
                array[start:stop] = array[start:stop].take(order)

    spans = np.column_stack([edges[:-1], edges[1:]])
    long_spans = rows.height > 1000 * len(spans)  # with short ones, threads would only fight over the interpreter lock
    in_threads(sort, np.array_split(spans, 2 if long_spans else 1))
