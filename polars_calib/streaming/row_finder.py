"""Finds rows of a table by the integer codes of their keys.

In a long table with one key, Polars' ordered join takes about five times as long. With many keys, the two are even.
"""

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts

MOST_SLOTS = 1 << 22  # codes within this range index an array; others are found by binary search
_NO_ROW = np.iinfo(np.uint32).max


class RowFinder:
    """The table's codes are Int64 columns, whose rows all differ. As in our joins, null matches null.

    Each key's codes are ranked. The ranks so far and those of the next key make a pair, which is ranked in turn, so
    that the numbers stay small however many keys there are.
    """

    def __init__(self, codes: pl.DataFrame) -> None:
        self._of_keys = [_Ranks(column.drop_nulls().to_numpy()) for column in codes]
        self._of_pairs: list[_Ranks] = []
        ranks = self._of_keys[0].of_column(codes.to_series(0))
        for place in range(1, codes.width):
            pairs = self._paired(ranks, codes, place)
            self._of_pairs.append(_Ranks(pairs))
            ranks = self._of_pairs[-1].of(pairs)
        self._row_of_rank = np.full(codes.height + 2, _NO_ROW, np.uint32)  # with the ranks of other codes and of null
        self._row_of_rank[ranks] = np.arange(codes.height)

    def find(self, codes: pl.DataFrame) -> pl.Series:
        """The table's row for each of these, or null."""
        ranks = self._of_keys[0].of_column(codes.to_series(0))
        for place, of_pairs in enumerate(self._of_pairs, start=1):
            ranks = of_pairs.of(self._paired(ranks, codes, place))
        rows = self._row_of_rank.take(ranks, mode="wrap")  # all are in range, and this mode is the fastest
        if rows.max(initial=0) < _NO_ROW:
            return pl.Series(rows)
        return pl.Series(rows).scatter(np.flatnonzero(rows == _NO_ROW), None)

    def _paired(self, ranks: Array, codes: pl.DataFrame, place: int) -> Array:
        of_key = self._of_keys[place]
        return np.asarray(ranks * (of_key.null + 1) + of_key.of_column(codes.to_series(place)))


class _Ranks:
    """Ranks the known integers from 0. One more rank stands for any other integer, and the last for null."""

    def __init__(self, known: Array) -> None:
        in_order = np.sort(known)  # several times as fast as `np.unique`
        self._known = in_order[run_starts(in_order)]
        self._other = len(self._known)
        self.null = self._other + 1
        self._lowest = int(self._known[0]) if len(known) else 0
        span = int(self._known.max(initial=self._lowest)) - self._lowest + 1
        self._by_slot = None
        if span <= MOST_SLOTS:
            self._by_slot = np.full(span + 1, self._other)
            self._by_slot[self._known - self._lowest] = np.arange(self._other)

    def of(self, values: Array) -> Array:
        if self._by_slot is None:
            ranks = self._known.searchsorted(values)
            return np.where(self._known.take(ranks, mode="clip") == values, ranks, self._other)
        slots = (values - self._lowest).view(np.uint64)  # so a value below the lowest lies past the highest too
        np.minimum(slots, len(self._by_slot) - 1, out=slots)
        return self._by_slot.take(slots.view(np.int64), mode="wrap")

    def of_column(self, values: pl.Series) -> Array:
        if not values.has_nulls():
            return self.of(values.to_numpy())
        return np.where(values.is_null().to_numpy(), self.null, self.of(values.fill_null(0).to_numpy()))
