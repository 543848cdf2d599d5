"""Numbers the distinct keys of a stream 0, 1, 2..., so that their sums can live in plain arrays."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import polars as pl

from polars_calib.arrays import Array, run_starts
from polars_calib.frames import Schema, frame_of, hidden, own_categories
from polars_calib.inputs.columns import Column
from polars_calib.keys import by_position, key_names

MOST_REMEMBERED = 1 << 24  # combinations of codes; memory is taken only where they occur
NEIGHBOURS = 128  # pairs of rows that show whether a batch is clustered
SMALL_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)


def _code_names(count: int) -> list[str]:
    return [hidden(f"code {place}") for place in range(count)]


def key_codes(keys: Sequence[Column]) -> dict[str, pl.Expr]:
    """For each key, an Int64 that is equal exactly where the key is."""
    codes = [_code(key.values, key.dtype) for key in keys]
    return dict(zip(_code_names(len(keys)), codes, strict=True))


def codes_by_position(keys: Schema) -> dict[str, pl.Expr]:
    """The `key_codes` of columns that go by their `key_names`. Each call numbers texts in a way of its own."""
    named = zip(keys.items(), key_names(len(keys)), strict=True)
    return key_codes([Column(name, dtype, source) for (name, dtype), source in named])


def _code(key: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_float():
        key = pl.when(key == 0).then(0.0).otherwise(key)  # minus zero is written differently
    elif dtype == pl.Binary:
        key = key.bin.encode("hex")
    if dtype in (pl.String, pl.Binary) or (dtype.is_numeric() and dtype not in SMALL_INTEGERS):
        key = key.cast(pl.String).cast(own_categories())
    return key.to_physical().cast(pl.Int64, wrap_numerical=True)


class KeyNumbers:
    """Threads may share one. With no key column there is one group."""

    def __init__(self, keys: Schema) -> None:
        self.count = 0 if keys else 1
        self._schema = keys
        self._parts = [frame_of([pl.Series(name, dtype=dtype) for name, dtype in keys.items()], 1)]
        # Polars numbers the categories of this type as they appear, and keeps them while a Series of it lives.
        self._categories = pl.Series(dtype=own_categories())
        self._memo: _Memo | None = None
        self._lock = threading.Lock()

    @property
    def keys(self) -> pl.DataFrame:
        """One row for each group, in the order of their numbers."""
        if len(self._parts) == 1:
            return self._parts[0]
        return pl.concat(self._parts, rechunk=True)

    def number(self, batch: pl.DataFrame) -> Array | None:
        """Each row's group, or None if there are no keys. The batch holds the keys and their `key_codes`."""
        if not self._schema:
            return None
        if batch.is_empty():
            return np.zeros(0, np.intp)
        codes = [_Codes.of(batch.get_column(name)) for name in _code_names(len(self._schema))]
        if all(each.clustered for each in codes):
            starts = run_starts(*(each.values for each in codes))
            return np.repeat(self._look_up(batch, starts), np.diff(starts, append=batch.height))
        memo = self._memo_for(codes)
        if memo is None:
            return self._look_up(batch)
        places = memo.places(codes)
        if memo.are_own_numbers(codes):
            return places
        numbers = memo.numbers.take(places, mode="wrap")  # all are in range, and this mode is the fastest
        if numbers.min() == 0:
            rows = _one_for_each_place(np.flatnonzero(numbers == 0), places)
            memo.remember(places[rows], self._look_up(batch, rows))
            numbers = memo.numbers.take(places)
        return np.subtract(numbers, 1, dtype=np.intp)

    def number_table(self, keys: pl.DataFrame) -> Array | None:
        """`number`, for a frame of the keys alone."""
        return self.number(by_position(keys).with_columns(**self.codes))

    @cached_property
    def codes(self) -> dict[str, pl.Expr]:
        """The `codes_by_position`, which mean the same in every plan."""
        return codes_by_position(self._schema)

    def _memo_for(self, codes: Sequence[_Codes]) -> _Memo | None:
        """The memo, widened or moved if need be, or None if the codes lie too far apart."""
        spans = [each.span for each in codes]
        memo = self._memo
        if memo is None:
            memo = _Memo.covering(spans)
        elif not memo.covers(spans):
            memo = _Memo.covering(memo.widened(spans)) or _Memo.covering(spans)
        self._memo = memo
        return memo

    def _look_up(self, batch: pl.DataFrame, rows: Array | None = None) -> Array:
        """The exact numbers, by way of the codes as one text."""
        codes = [batch[name] for name in _code_names(len(self._schema))]
        if rows is not None:
            codes = [each[rows] for each in codes]
        text = reduce(lambda left, right: left + "," + right, map(_as_text, codes))
        with self._lock:
            numbers = text.cast(self._categories.dtype).to_physical().to_numpy().astype(np.intp)
            new = np.flatnonzero(numbers >= self.count)
            if len(new):
                examples = np.empty(numbers.max() + 1 - self.count, np.intp)
                examples[numbers[new] - self.count] = new if rows is None else rows[new]
                names = zip(key_names(len(self._schema)), self._schema, strict=True)
                self._parts.append(frame_of(batch[inner][examples].alias(name) for inner, name in names))
                self.count += len(examples)
        return numbers


def _one_for_each_place(rows: Array, places: Array) -> Array:
    """The first of these rows in each place.

    If those places leave no gap, the rows come in their order, so that each place may become its own number.
    """
    rows = rows[pl.Series(places[rows]).arg_unique().to_numpy()]
    distinct = places[rows]
    if np.ptp(distinct) < len(distinct):
        return rows[distinct.argsort()]
    return rows


def _as_text(codes: pl.Series) -> pl.Series:
    text = codes.cast(pl.String)
    if text.has_nulls():
        return text.fill_null("")
    return text


@dataclass(frozen=True)
class _Codes:
    values: Array
    nulls: Array | None

    @classmethod
    def of(cls, codes: pl.Series) -> _Codes:
        nulls = None
        if codes.has_nulls():
            nulls = codes.is_null().to_numpy()
            codes = codes.fill_null(codes.min() or 0)
        return cls(codes.to_numpy(), nulls)

    @cached_property
    def span(self) -> tuple[int, int]:
        return int(self.values.min()), int(self.values.max())

    @property
    def clustered(self) -> bool:
        """Whether equal codes seem to come in long runs, judged by a few neighbours."""
        if self.nulls is not None:
            return False
        step = max(len(self.values) // NEIGHBOURS, 1)
        changes = self.values[:-1:step] != self.values[1::step]
        return int(np.count_nonzero(changes)) <= 1


@dataclass
class _Memo:
    """Remembers the numbers of codes that lie close together, in an array with an axis for each key.

    Indexing it is ten times as fast as looking them up. The last place on each axis stands for null.
    """

    lowest: list[int]
    sizes: list[int]
    numbers: Array  # each number plus 1, so that 0 means unknown
    own_numbers: int = 0  # how many of the first places have their own place as their number

    @classmethod
    def covering(cls, spans: Sequence[tuple[int, int]]) -> _Memo | None:
        sizes = [1 << (highest - lowest + 1).bit_length() for lowest, highest in spans]
        if math.prod(sizes) > MOST_REMEMBERED:
            return None
        return cls([lowest for lowest, _ in spans], sizes, np.zeros(math.prod(sizes), np.uint32))

    def widened(self, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        return [
            (min(lowest, start), max(highest, start + size - 2))
            for (lowest, highest), start, size in zip(spans, self.lowest, self.sizes, strict=True)
        ]

    def covers(self, spans: Sequence[tuple[int, int]]) -> bool:
        return all(
            start <= lowest and highest < start + size - 1
            for (lowest, highest), start, size in zip(spans, self.lowest, self.sizes, strict=True)
        )

    def remember(self, places: Array, numbers: Array) -> None:
        self.numbers[places] = numbers + 1
        following = self.own_numbers + np.arange(len(places))
        if np.array_equal(places, following) and np.array_equal(numbers, following):
            self.own_numbers = int(following[-1]) + 1  # no lock, since a lost update only leaves it too low

    def are_own_numbers(self, codes: Sequence[_Codes]) -> bool:
        """Whether the `places` need no look-up, as is usual for one key of consecutive integers or of categories."""
        if len(codes) > 1 or codes[0].nulls is not None:
            return False
        _, highest = codes[0].span
        return highest - self.lowest[0] < self.own_numbers

    def places(self, codes: Sequence[_Codes]) -> Array:
        places = self._along(0, codes[0])
        for axis in range(1, len(codes)):
            places *= self.sizes[axis]
            places += self._along(axis, codes[axis])
        return places

    def _along(self, axis: int, codes: _Codes) -> Array:
        places = codes.values - self.lowest[axis]
        if codes.nulls is not None:
            places[codes.nulls] = self.sizes[axis] - 1
        return places
