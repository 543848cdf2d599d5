"""Small tables of group keys: how they are ordered and matched."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, compacted
from polars_calib.errors import InputError
from polars_calib.frames import FEW_ROWS, TEXT, Schema, collect, frame_of, hidden, nameless

FEW_KEYS = 300  # so few are looked up before a join has begun


def key_names(count: int) -> list[str]:
    """What keys are called inside a plan, where the user's names could clash or be read as patterns."""
    return [hidden(f"key {place}") for place in range(count)]


def by_position(keys: pl.DataFrame) -> pl.DataFrame:
    """The keys under their `key_names`."""
    renamed = [column.alias(name) for column, name in zip(keys, key_names(keys.width), strict=True)]
    return frame_of(renamed, keys.height)


def sort_order(keys: pl.DataFrame) -> Array:
    """Rows with equal keys keep their order."""
    if not keys.width or keys.height < 2:
        return np.arange(keys.height)
    plain = by_position(keys)
    return plain.select(pl.arg_sort_by(plain.columns, maintain_order=True)).to_series().to_numpy().astype(np.int64)


def sort_ranks(keys: pl.DataFrame) -> Array:
    """Each row's place among the sorted keys."""
    ranks = np.empty(keys.height, np.int64)
    ranks[sort_order(keys)] = np.arange(keys.height)
    return ranks


def distinct(keys: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
    """The distinct rows in order of appearance, and each row's place among them. No columns make one group."""
    if not keys.width:
        return frame_of([], 1), np.zeros(keys.height, np.int64)
    plain = by_position(keys)
    first_equal = plain.with_row_index().select(pl.col("index").first().over(plain.columns)).to_series().to_numpy()
    is_first = first_equal == np.arange(keys.height)
    return keys[np.flatnonzero(is_first)], (np.cumsum(is_first) - 1)[first_equal]


def ranks_of(keys: pl.DataFrame) -> dict[str, Array]:
    """For each key, every row's place among its sorted values, from 1. Null is 0."""
    if not keys.width:
        return {}
    rank = pl.all().rank("dense")
    if keys.height > FEW_ROWS:  # then it pays to sort only the distinct values
        values = pl.all().drop_nulls().unique().sort()
        rank = pl.all().replace_strict(values, values.rank("ordinal"), default=None)
    ranks = collect(by_position(keys).lazy().select(rank.fill_null(0)), 0)
    return {name: column.to_numpy().astype(np.intp) for name, column in zip(keys.columns, ranks, strict=True)}


def numbered_rows(keys: pl.DataFrame, ranks: Mapping[str, Array] | None = None) -> tuple[pl.DataFrame, Array]:
    """`distinct`, but sorted. The keys' `ranks_of` may be known already."""
    if not keys.width or not keys.height:
        return distinct(keys)
    ranks = ranks or ranks_of(keys)
    numbers = np.zeros(keys.height, np.intp)
    for name in keys.columns:
        numbers = compacted(numbers * (ranks[name].max() + 1) + ranks[name])
    examples = np.empty(numbers.max() + 1, np.intp)
    examples[numbers] = np.arange(keys.height)
    return keys[examples], numbers


def find_rows(wanted: pl.DataFrame, keys: pl.DataFrame) -> Array:
    """For each wanted row, the row of `keys` that has its values, or -1."""
    if not keys.width:
        return np.full(wanted.height, keys.height - 1)
    if max(wanted.height, keys.height) <= FEW_KEYS and all(map(_is_plain, [*wanted.dtypes, *keys.dtypes])):
        places = {key: place for place, key in enumerate(keys.iter_rows())}
        return np.array([places.get(key, -1) for key in wanted.iter_rows()], np.int64)
    typed, rows = conform(keys, wanted.schema)
    found = by_position(wanted).join(
        typed.with_columns(row=pl.Series(rows, dtype=pl.Int64)),
        on=typed.columns,
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    return found["row"].fill_null(-1).to_numpy()


def _is_plain(dtype: pl.DataType) -> bool:
    """Whether Python compares such values as Polars does."""
    return dtype.is_integer() or isinstance(dtype, TEXT)


def conform(keys: pl.DataFrame, schema: Schema) -> tuple[pl.DataFrame, Array]:
    """The keys in the data's types and under their `key_names`, and their rows. Those that cannot occur are dropped."""
    usable = np.ones(keys.height, bool)
    columns = []
    for given in keys:
        dtype = schema[given.name]
        theirs = nameless(given)
        if theirs.dtype != dtype:
            if isinstance(theirs.dtype, TEXT):
                theirs = theirs.cast(pl.String)
            ours = theirs.cast(dtype, strict=False)
            usable &= _same_values(ours, theirs)
            theirs = ours
        columns.append(theirs.alias(given.name))
    rows = np.flatnonzero(usable)
    typed = by_position(frame_of(columns, keys.height))[rows]
    if pl.Float32 in typed.dtypes:  # two keys may round to one, and a join would then repeat rows
        single = typed.select(pl.struct(pl.all()).is_last_distinct()).to_series().to_numpy()
        return typed.filter(single), rows[single]
    return typed, rows


def _same_values(cast: pl.Series, original: pl.Series) -> Array:
    same = cast.cast(original.dtype, strict=False).eq_missing(original)
    if cast.dtype == pl.Float32:  # the same decimal will do
        same |= cast.cast(pl.String).cast(original.dtype, strict=False).eq_missing(original)
    return same.to_numpy()


def require_matching_types(keys: Schema, schema: Schema, place: str) -> None:
    for name, theirs in keys.items():
        ours = schema[name]
        kinds = {_kind(theirs), _kind(ours)} - {pl.Null}
        if len(kinds) > 1:
            advice = "Cast one to the other's type."
            if kinds == {"text", "number"}:
                advice = "Codes read as numbers lose their leading zeros, so read both as text."
            raise InputError(f"The key {name!r} is {ours} in the data but {theirs} in {place}. {advice}")


def _kind(dtype: pl.DataType) -> Any:
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return "instant"
    if isinstance(dtype, TEXT):
        return "text"
    if dtype.is_numeric():
        return "number"
    return dtype.base_type()


def keyed_table(keys: pl.DataFrame, rows: Array, columns: Mapping[str, Array | pl.Series]) -> pl.DataFrame:
    """The keys of the given rows beside result columns, with null for NaN."""
    results = [pl.Series(name, values, nan_to_null=True) for name, values in columns.items()]
    return frame_of([*keys[rows], *results], len(rows))
