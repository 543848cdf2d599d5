"""Gives each row its values from a table of groups."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_calib.frames import Frame, frame_of, hidden, select
from polars_calib.inputs.columns import Column, names_of, schema_of
from polars_calib.inputs.rules import Rule
from polars_calib.keys import conform, key_names
from polars_calib.text import listing

# From a longer table, Polars' ordered join copies each value on its own. It is faster to join a place, and gather.
MOST_JOINED_ROWS = 1 << 16
PLACE = hidden("place")


def join_table(rows: pl.LazyFrame, keys: Sequence[Column], table: pl.DataFrame) -> pl.LazyFrame:
    """Each row with its values from a table whose keys go by their `key_names`. Rows keep their order."""
    if not keys:
        values = table.row(0) if table.height else [None] * table.width
        columns = zip(table.schema.items(), values, strict=True)
        return rows.with_columns(pl.lit(value, dtype).alias(name) for (name, dtype), value in columns)
    if table.height <= MOST_JOINED_ROWS:
        return _joined(rows, keys, table)
    places, structs = _split(table, joined=key_names(len(keys)))
    return with_fields(_joined(rows, keys, places), structs.gather, structs.dtype)


def join_deferred(
    rows: pl.LazyFrame, keys: Sequence[Column], table: pl.LazyFrame, *, most_rows: float, varying: str
) -> pl.LazyFrame:
    """`join_table` for a table that is made only when the query runs, and may then have up to `most_rows`.

    The plan keeps the table's values. So it must be `planned_afresh`, and runs may differ only in the `varying` column.
    """
    if most_rows <= MOST_JOINED_ROWS:
        return _joined(rows, keys, table)
    joined = [*key_names(len(keys)), varying]
    no_places, structs = _split(pl.DataFrame(schema=table.collect_schema()), joined=joined)

    def set_values_aside(whole: pl.DataFrame) -> pl.DataFrame:
        nonlocal structs
        places, structs = _split(whole, joined=joined)
        return places

    def look_up(places: pl.Series) -> pl.Series:
        return structs.gather(places)  # those that were set aside by now

    places = table.map_batches(set_values_aside, schema=no_places.schema)
    return with_fields(_joined(rows, keys, places), look_up, structs.dtype)


def _split(table: pl.DataFrame, *, joined: list[str]) -> tuple[pl.DataFrame, pl.Series]:
    """The columns to join, with each row's place, and the other columns as structs."""
    return select(table, joined).with_row_index(PLACE), table.drop(joined).to_struct()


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
