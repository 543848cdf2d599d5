"""Adds up rows by the number of their bin: into an array while that is small enough, and otherwise by sorting."""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array, run_starts, stable_order

ROWS_PER_VISIT = 16  # how many rows wait for each bin before they are added
MOST_QUEUED_VALUES = 6_000_000
MOST_DENSE_VALUES = 64_000_000  # past this, only the bins that occur take memory
MOST_WAITING_VALUES = 48_000_000  # of such bins' rows, before they are added up


class Binned(NamedTuple):
    """Rows, or their sums."""

    bins: Array
    terms: Sequence[Array | None]  # None counts the rows

    @classmethod
    @np.errstate(all="ignore")
    def sum_of(cls, parts: Sequence[Binned]) -> Binned:
        """Each bin once, and in order. Where few bins repeat, a sort is faster than a `group_by`."""
        bins = np.concatenate([part.bins for part in parts])
        order = stable_order(bins)
        bins = bins.take(order)
        starts = run_starts(bins)
        sums = []
        for place in range(len(parts[0].terms)):
            values = np.concatenate([part.values_of(place) for part in parts])
            sums.append(np.add.reduceat(values.take(order), starts))
        return cls(bins.take(starts), sums)

    def between(self, start: int, stop: int) -> Binned:
        """Of bins in order, those in a range, numbered from its start."""
        rows = slice(*np.searchsorted(self.bins, [start, stop]))
        return Binned(self.bins[rows] - start, [None if term is None else term[rows] for term in self.terms])

    def values_of(self, place: int) -> Array:
        values = self.terms[place]
        return np.ones(len(self.bins)) if values is None else values

    @np.errstate(all="ignore")  # a log loss may be infinite, and so may the difference of two
    def add_to(self, sums: Array) -> None:
        """Add the rows to a small array of terms by bins."""
        for of_term, term in zip(sums, self.terms, strict=True):
            if term is None:
                of_term += np.bincount(self.bins, minlength=len(of_term))
            else:
                np.add.at(of_term, self.bins, term)


class Halves(NamedTuple):
    """Sums for the buckets that occur, in order. Bucket b has the bins 2b, for non-events, and 2b + 1, for events."""

    buckets: Array
    terms: Sequence[Array]  # each has a row for the non-events and one for the events

    @classmethod
    def used_in(cls, arrays: Array | Sequence[Array]) -> Halves:
        """From real or complex arrays of sums by bin, whose first term is 0 only in an empty bin."""
        first = arrays[0].real
        used = np.flatnonzero(np.logical_or(first[0::2], first[1::2]))
        taken = [array.reshape(-1, 2).take(used, axis=0) for array in arrays]
        return cls(used, [term.T for term in _terms_in(taken)])

    @classmethod
    def of(cls, summed: Binned) -> Halves:
        """From sums whose bins are in order. As in `used_in`, a bin whose first term is 0 is empty."""
        filled = np.flatnonzero(summed.values_of(0))
        if len(filled) < len(summed.bins):
            summed = Binned(summed.bins[filled], [summed.values_of(term)[filled] for term in range(len(summed.terms))])
        buckets = summed.bins >> 1
        is_first = np.diff(buckets, prepend=-1) > 0
        used = buckets[is_first]
        places = (summed.bins & 1) * len(used) + np.cumsum(is_first) - 1
        terms = np.zeros((len(summed.terms), 2 * len(used)))
        for halves, values in zip(terms, summed.terms, strict=True):
            halves[places] = values
        return cls(used, [halves.reshape(2, -1) for halves in terms])

    def by_bin(self) -> Binned:
        """The same sums, in no order."""
        bins = np.concatenate([2 * self.buckets, 2 * self.buckets + 1])
        return Binned(bins, [halves.ravel() for halves in self.terms])


def fits_in_array(values: int) -> bool:
    return values <= MOST_DENSE_VALUES


class DenseSums:
    """The sums of each term by bin, in arrays that grow as needed. Threads may share one.

    Each two terms share an array of complex numbers, since `np.add.at` then adds both in two thirds of the time.
    """

    def __init__(self, terms: int) -> None:
        self._terms = terms
        self._pairs = list(itertools.batched(range(terms), 2, strict=False))  # of an odd number, the last is alone
        self._arrays = [np.zeros(0, complex if len(pair) == 2 else float) for pair in self._pairs]
        self.size = 0  # how many of the bins are in use
        self._lock = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._waiting_rows = 0
        self._waiting_lock = threading.Lock()  # of its own, so that rows can queue while others are added

    @np.errstate(all="ignore")
    def add_nearby(self, rows: Binned, start: int, stop: int) -> None:
        """Take rows that lie in a short range of bins, and are numbered from its start."""
        sums = np.zeros((len(rows.terms), stop - start))
        rows.add_to(sums)
        with self._lock:
            self._make_room(stop)
            for so_far, more in zip(_terms_in(self._arrays), sums, strict=True):
                so_far[start:stop] += more

    def add_scattered(self, rows: Binned, size: int, *, kind: int) -> None:
        """Take rows that may lie anywhere below `size`. Those of one `kind` share their bins."""
        with self._waiting_lock:
            self._waiting.append(_Waiting(kind, size, rows))
            self._waiting_rows += len(rows.bins)
            if self._waiting_rows < min(ROWS_PER_VISIT * size, MOST_QUEUED_VALUES // len(rows.terms)):
                return
            waiting, self._waiting = self._waiting, []
            self._waiting_rows = 0
        self._add(waiting)

    @np.errstate(all="ignore")
    def _add(self, waiting: Sequence[_Waiting]) -> None:
        """Adding several batches to the same bins in turn keeps those in the processor's cache."""
        in_turn = sorted(waiting, key=lambda batch: batch.kind)
        with self._lock:
            self._make_room(max((batch.size for batch in waiting), default=0))
            for pair, array in zip(self._pairs, self._arrays, strict=True):
                for batch in in_turn:
                    np.add.at(array, batch.rows.bins, _packed([batch.rows.terms[place] for place in pair]))

    def _make_room(self, size: int) -> None:
        if len(self._arrays[0]) < size:
            roomy = min(2 * size, MOST_DENSE_VALUES // self._terms)  # pages that stay empty take no memory
            for place, array in enumerate(self._arrays):
                self._arrays[place] = np.zeros(max(size, roomy), array.dtype)
                self._arrays[place][: self.size] = array[: self.size]
        self.size = max(self.size, size)

    def flush(self) -> None:
        """Add the rows that still wait."""
        self._add(self._waiting)
        self._waiting = []

    def between(self, start: int, stop: int) -> Halves:
        """The buckets that occur in a range of bins, numbered from its start."""
        return Halves.used_in([array[start : min(stop, self.size)] for array in self._arrays])


def _terms_in(arrays: Sequence[Array]) -> list[Array]:
    """Views of the terms, of which a complex array holds two."""
    terms = []
    for array in arrays:
        terms += [array.real, array.imag] if array.dtype == complex else [array]
    return terms


def _packed(pair: Sequence[Array | None]) -> Array | float:
    """Two terms as complex numbers, or one as it is."""
    terms = [1.0 if term is None else term for term in pair]
    if len(terms) == 1:
        return terms[0]
    packed = np.empty(np.broadcast(*terms).shape, complex)
    packed.real, packed.imag = terms  # arithmetic would turn an infinite term's partner into NaN
    return packed


class _Waiting(NamedTuple):
    kind: int
    size: int
    rows: Binned


class SparseSums:
    """Rows by bin, which are added up whenever those that wait outnumber the sums so far."""

    def __init__(self) -> None:
        self.parts: list[Binned] = []
        self._waiting = 0
        self._summed = 0
        self._lock = threading.Lock()

    def add(self, rows: Binned) -> None:
        rows = Binned.sum_of([rows])  # sorted while it fits the cache, so that merging reads each part in order
        with self._lock:
            self.parts.append(rows)
            self._waiting += len(rows.bins)
            if self._waiting <= max(self._summed, MOST_WAITING_VALUES // (len(rows.terms) + 1)):
                return
            parts, self.parts = self.parts, []
            self._waiting = 0
        sums = Binned.sum_of(parts)
        with self._lock:
            self.parts.append(sums)
            self._summed = len(sums.bins)
