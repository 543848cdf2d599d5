"""Group keys as dense numbers, so that sums and shifts can live in plain arrays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.execution.numbering import Numbering
from polars_calib.inputs.columns import TEXT, Schema, frame_of, nameless, printable, select

_NULL = -0x7FF7_1A2B_3C4D_5E6F  # stands for null among integer keys


class Groups:
    """Numbers the distinct keys of a stream of batches. With no key column there is one group."""

    def __init__(self, schema: Schema, by: Sequence[str]) -> None:
        self.by = list(by)
        self._parts = [frame_of([pl.Series(name, dtype=schema[name]) for name in by], 1)]
        self._numberings = [Numbering() for _ in range(2 * len(by) - 1)]
        self._lock = threading.Lock()
        self.size = 0 if by else 1

    @property
    def keys(self) -> pl.DataFrame:
        """One row for each group, in the order of their numbers."""
        with self._lock:
            if len(self._parts) > 1:
                self._parts = [pl.concat(self._parts, rechunk=True)]
            return self._parts[0]

    def add(self, batch: pl.DataFrame) -> Array | None:
        """Each row's group, or None if there are no keys."""
        if not self.by:
            return None
        codes = self._codes(batch)
        numbers = self._number(codes, Numbering.find)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < self.size:
            with self._lock:
                numbers = self._number(codes, Numbering.add)
                new = np.flatnonzero(numbers >= self.size)
                rows = np.empty(self._numberings[-1].size - self.size, np.int64)
                rows[numbers[new] - self.size] = new
                self._parts.append(select(batch, self.by)[rows])
                self.size += len(rows)
        return numbers

    def add_all(self, frame: pl.DataFrame) -> Array:
        numbers = self.add(frame)
        return np.zeros(frame.height, np.int64) if numbers is None else numbers

    def find(self, batch: pl.DataFrame) -> Array:
        """Each row's group, or -1 for keys that were never added."""
        return self._number(self._codes(batch), Numbering.find) if self.by else np.zeros(batch.height, np.int64)

    def _codes(self, batch: pl.DataFrame) -> list[Array]:
        return [_code(nameless(batch.get_column(name))) for name in self.by]

    def _number(self, codes: list[Array], number: Callable[[Numbering, Array], Array]) -> Array:
        numberings = iter(self._numberings)
        numbers = number(next(numberings), codes[0])
        for code in codes[1:]:
            pairs = _pair(numbers, number(next(numberings), code))
            numbers = number(next(numberings), pairs)
        return numbers


def _pair(first: Array, second: Array) -> Array:
    """One integer for two numbers; a small one, which is quicker to look up, where the second is under 64."""
    if second.view(np.uint64).max(initial=0) < 64:
        return first << 6 | second
    return np.where(second < 64, first << 6 | second, first << 31 | second | 1 << 62)


def _code(keys: pl.Series) -> Array:
    """An Int64 for each key: the key itself where it fits, else its 64-bit hash."""
    if keys.dtype == pl.UInt64:
        keys = keys.reinterpret(signed=True)
    elif not (keys.dtype.is_temporal() or keys.dtype in _EXACT):
        return keys.hash().to_numpy().view(np.int64)
    if keys.dtype != pl.Int64:
        keys = keys.to_physical().cast(pl.Int64)
    return np.ascontiguousarray((keys.fill_null(_NULL) if keys.has_nulls() else keys).to_numpy())


_EXACT = (
    pl.Int64,
    pl.Int32,
    pl.Int16,
    pl.Int8,
    pl.UInt32,
    pl.UInt16,
    pl.UInt8,
    pl.Boolean,
    pl.Null,
    pl.Categorical,
    pl.Enum,
)


class Lookup:
    """Finds the row of a small table that each data row's keys match, by value."""

    def __init__(self, keys: pl.DataFrame, schema: Schema) -> None:
        self._arguments = (keys, {name: schema[name] for name in keys.columns})
        self._groups = Groups(schema, keys.columns)
        usable = np.ones(keys.height, bool)
        columns = []
        for name in keys.columns:
            theirs = nameless(keys[name].cast(pl.String) if isinstance(keys[name].dtype, TEXT) else keys[name])
            columns.append((ours := theirs.cast(schema[name], strict=False)).alias(name))
            if theirs.dtype != ours.dtype:  # a key that the data's type cannot hold matches nothing
                same = ours.cast(theirs.dtype, strict=False).eq_missing(theirs)
                if ours.dtype == pl.Float32:  # or holds as the same decimal
                    same |= ours.cast(pl.String).cast(theirs.dtype, strict=False).eq_missing(theirs)
                usable &= same.to_numpy()
        rows = np.flatnonzero(usable)
        numbers = self._groups.add_all(frame_of(columns, keys.height)[rows])
        self._rows = np.full(self._groups.size + 1, -1)
        self._rows[numbers] = rows
        self._in_order = np.array_equal(self._rows[:-1], np.arange(keys.height))

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, self._arguments

    def __call__(self, batch: pl.DataFrame) -> Array:
        """The matching row, or -1."""
        numbers = self._groups.find(batch)
        return numbers if self._in_order else self._rows.take(numbers)


def require_matching_types(keys: Schema, schema: Schema, place: str) -> None:
    for name, theirs in keys.items():
        ours = schema[name]
        kinds = {_kind(theirs), _kind(ours)} - {pl.Null}
        if len(kinds) > 1:
            zeros = " Codes read as numbers lose their leading zeros, so read both as text."
            advice = zeros if kinds == {pl.String, pl.Float64} else " Cast one to the other's type."
            raise InputError(f"The key {name!r} is {ours} in the data but {theirs} in {place}.{advice}")


def _kind(dtype: pl.DataType) -> Any:
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return "instant"
    return pl.String if isinstance(dtype, TEXT) else pl.Float64 if dtype.is_numeric() else dtype.base_type()


def sort_order(keys: pl.DataFrame) -> Array:
    if not keys.width or keys.height < 2:
        return np.arange(keys.height)
    plain = pl.DataFrame({str(place): column for place, column in enumerate(keys)})
    return plain.select(pl.arg_sort_by(plain.columns)).to_series().to_numpy().astype(np.int64)


def table(keys: pl.DataFrame, rows: Array, columns: Mapping[str, Array | pl.Series]) -> pl.DataFrame:
    """The keys of the given rows beside result columns, with null for NaN."""
    results = [pl.Series(name, values, nan_to_null=True) for name, values in columns.items()]
    return frame_of([*keys[rows], *results], len(rows))


def labels(keys: pl.DataFrame) -> list[str]:
    """A caption for each row of keys."""
    if not keys.width:
        return ["all rows"] * keys.height
    return [
        printable(", ".join(f"{name} = {'null' if key is None else key}" for name, key in row.items()))
        for row in keys.iter_rows(named=True)
    ]


def describe(keys: pl.DataFrame, rows: Array, most: int = 3) -> str:
    """Names a few groups for an error message."""
    if not keys.width:
        return "the data"
    shown = [
        ", ".join(f"{name}={key!r}" for name, key in keys.row(int(row), named=True).items()) for row in rows[:most]
    ]
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"{'group' if len(rows) == 1 else 'groups'} {'; '.join(shown)}{more}"
