"""Dense numbers for 64-bit integers: a hash table that NumPy probes a whole batch at a time."""

import threading

import numpy as np
import polars as pl

from polars_calib.arrays import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # spreads consecutive integers evenly over the slots
_DIRECT = 1 << 22  # values from 0 up to this index a plain array, which is three times as fast


class Numbering:
    """Numbers distinct values 0, 1, 2... in order of appearance. Threads may share one."""

    def __init__(self) -> None:
        self.size = 0
        self._lock = threading.Lock()
        self._direct = np.full(1, -1)
        self._state = (np.full(1024, -1), np.zeros(256, np.int64))  # slot to number, and number to value

    @property
    def values(self) -> Array:
        return self._state[1][: self.size]

    def find(self, values: Array) -> Array:
        """The number of each value, or -1."""
        if values.view(np.uint64).max(initial=0) < len(direct := self._direct):
            return direct.take(values)
        table, known = self._state
        slots = _slots(values, len(table))
        numbers = table.take(slots)
        rows = np.flatnonzero(known.take(numbers) != values)
        while len(rows := rows[numbers[rows] >= 0]):
            slots[rows] += 1
            numbers[rows] = table.take(slots[rows], mode="wrap")
            rows = rows[known.take(numbers[rows]) != values[rows]]
        return numbers

    def add(self, values: Array) -> Array:
        """The number of each value, giving new values the next numbers."""
        numbers = self.find(values)
        if len(numbers) and numbers.min() < 0:
            with self._lock:
                rows = np.flatnonzero(numbers < 0)
                new = values[rows]
                self._insert(_distinct(new[self.find(new) < 0]))
                numbers[rows] = self.find(new)
        return numbers

    def _insert(self, new: Array) -> None:
        table, known = self._state
        start, size = self.size, self.size + len(new)
        if size > len(known):
            capacity = 1 << size.bit_length()
            table, known, start = np.full(4 * capacity, -1), np.resize(known, capacity), 0
        known[self.size : size] = new
        self.size = size  # before another thread can find a new number
        numbers = np.arange(start, size)
        slots = _slots(known[start:size], len(table))
        while len(numbers):
            free = table[slots] < 0
            table[slots[free]] = numbers[free]
            lost = table[slots] != numbers
            numbers, slots = numbers[lost], (slots[lost] + 1) % len(table)
        self._state = (table, known)
        direct, small = self._direct, np.flatnonzero(new.view(np.uint64) < _DIRECT)
        if (top := int(new[small].max(initial=0))) >= len(direct):
            direct = np.concatenate([direct, np.full((1 << top.bit_length()) - len(direct), -1)])
        direct[new[small]] = size - len(new) + small
        self._direct = direct


def _slots(values: Array, size: int) -> Array:
    slots = values.view(np.uint64) * _GOLDEN
    slots >>= np.uint64(65 - size.bit_length())
    return slots.view(np.int64)


def _distinct(values: Array) -> Array:
    return pl.Series(values).unique(maintain_order=True).to_numpy()
