"""Gives each row its values from a table of groups."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_calib.frames import Frame, frame_of, hidden
from polars_calib.inputs.columns import Column, names_of, schema_of
from polars_calib.inputs.rules import Rule
from polars_calib.keys import conform, key_names
from polars_calib.text import listing

# From a longer table, Polars' ordered join copies each value on its own. It is faster to join a place, and gather.
MOST_JOINED_ROWS = 1 << 16
PLACE = hidden("place")


def join_table(rows: pl.LazyFrame, keys: Sequence[Column], table: Frame) -> pl.LazyFrame:
    """Each row with its values from a table whose keys go by their `key_names`. Rows keep their order."""
    if not keys and isinstance(table, pl.DataFrame):
        values = table.row(0) if table.height else [None] * table.width
        columns = zip(table.schema.items(), values, strict=True)
        return rows.with_columns(pl.lit(value, dtype).alias(name) for (name, dtype), value in columns)
    if isinstance(table, pl.LazyFrame) or table.height <= MOST_JOINED_ROWS:
        return _joined(rows, keys, table)
    names = key_names(len(keys))
    structs = table.drop(names).to_struct()
    places = table.select(names).with_row_index(PLACE)
    return with_fields(_joined(rows, keys, places), structs.gather, structs.dtype)


def join_long_table(rows: pl.LazyFrame, keys: Sequence[Column], table: pl.LazyFrame, *, varying: str) -> pl.LazyFrame:
    """`join_table` for a lazy table that may turn out to be long.

    The plan keeps the table's values. So it must be `planned_afresh`, and runs may differ only in the `varying` column.
    """
    joined = [*key_names(len(keys)), varying]
    schema = table.collect_schema()
    structs = pl.Series(dtype=pl.Struct({name: dtype for name, dtype in schema.items() if name not in joined}))

    def set_values_aside(whole: pl.DataFrame) -> pl.DataFrame:
        nonlocal structs
        structs = whole.drop(joined).to_struct()
        return whole.select(joined).with_row_index(PLACE)

    def look_up(places: pl.Series) -> pl.Series:
        return structs.gather(places)  # those that were set aside by now

    places_schema = {PLACE: pl.get_index_type(), **{name: schema[name] for name in joined}}
    places = table.map_batches(set_values_aside, schema=places_schema)
    return with_fields(_joined(rows, keys, places), look_up, structs.dtype)


def with_fields(rows: pl.LazyFrame, look_up: Callable[[pl.Series], pl.Series], dtype: pl.DataType) -> pl.LazyFrame:
    """Replace the column of places by the fields of the structs that are looked up for them."""
    structs = pl.col(PLACE).map_batches(look_up, return_dtype=dtype, is_elementwise=True)
    return rows.with_columns(structs).unnest(PLACE)


def _joined(rows: pl.LazyFrame, keys: Sequence[Column], table: Frame) -> pl.LazyFrame:
    # Without `maintain_order`, Polars may hold millions of the rows to learn which side is smaller.
    if not keys:
        return rows.join(table.lazy(), how="cross", maintain_order="left")
    return rows.join(
        table.lazy(),
        left_on=[key.values for key in keys],
        right_on=key_names(len(keys)),
        how="left",
        nulls_equal=True,
        coalesce=True,
        maintain_order="left",
    )


def stored_table(keys: pl.DataFrame, by: Sequence[Column], values: pl.DataFrame) -> pl.DataFrame:
    """A fit's values, ready for `join_table` on data whose keys may have other types."""
    typed, rows = conform(keys, schema_of(by))
    return frame_of([*typed, *values[rows]])


def must_be_in_fit(by: Sequence[Column], found: pl.Expr) -> Rule:
    """The rule that each row's group was `found` in a stored table."""
    example = pl.lit("all rows")
    if len(by) == 1:
        example = by[0].values
    elif by:
        example = pl.struct(key.values.alias(key.name) for key in by)
    return Rule(
        claim=f"Each {listing(names_of(by)) or 'row'} must be in the fit",
        holds=found,
        advice=(
            "Keys must match exactly, in letter case and leading zeros too. "
            'Fit those groups too, or pass `unmatched="keep"` to leave their rows unchanged.'
        ),
        example=example,
    )
