"""Gives each row its values from a table of groups."""

from collections.abc import Callable, Sequence
from functools import partial

import polars as pl

from polars_calib.frames import Frame, Schema, frame_of, hidden, select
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
        only_row = table.row(0) if table.height else [None] * table.width
        columns = zip(table.schema.items(), only_row, strict=True)
        return rows.with_columns(pl.lit(value, dtype).alias(name) for (name, dtype), value in columns)
    if table.height <= MOST_JOINED_ROWS:
        return _joined(rows, keys, table)
    places, values = _split(table, joined=key_names(len(keys)))
    return with_values(_joined(rows, keys, places), values.__getitem__, values.schema)


def join_deferred(
    rows: pl.LazyFrame, keys: Sequence[Column], table: pl.LazyFrame, *, most_rows: float, varying: str
) -> pl.LazyFrame:
    """`join_table` for a table that is made only when the query runs, and may then have up to `most_rows`.

    The plan keeps the table's values. So it must be `planned_afresh`, and runs may differ only in the `varying` column.
    """
    if most_rows <= MOST_JOINED_ROWS:
        return _joined(rows, keys, table)
    joined = [*key_names(len(keys)), varying]
    no_places, values = _split(pl.DataFrame(schema=table.collect_schema()), joined=joined)

    def set_values_aside(whole: pl.DataFrame) -> pl.DataFrame:
        nonlocal values
        places, values = _split(whole, joined=joined)
        return places

    def look_up(places: pl.Series) -> pl.DataFrame:
        return values[places]  # those that were set aside by now

    places = table.map_batches(set_values_aside, schema=no_places.schema)
    return with_values(_joined(rows, keys, places), look_up, values.schema)


def _split(table: pl.DataFrame, *, joined: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The columns to join, with each row's place, and the other columns."""
    return select(table, joined).with_row_index(PLACE), table.drop(joined)


def with_values(rows: pl.LazyFrame, look_up: Callable[[pl.Series], pl.DataFrame], schema: Schema) -> pl.LazyFrame:
    """Replace the column of places by the columns that are looked up for them.

    Indexing a frame is three times as fast as `Series.gather`, which runs a query of its own.
    """
    structs = pl.col(PLACE).map_batches(partial(_as_structs, look_up), pl.Struct(schema), is_elementwise=True)
    return rows.with_columns(structs).unnest(PLACE)


def _as_structs(look_up: Callable[[pl.Series], pl.DataFrame], places: pl.Series) -> pl.Series:
    return look_up(places).to_struct()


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
