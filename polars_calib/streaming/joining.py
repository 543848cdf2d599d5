"""Gives each row its values from a table of groups."""

from collections.abc import Callable, Sequence
from functools import partial

import polars as pl

from polars_calib.frames import Schema, frame_of, hidden, select
from polars_calib.inputs.columns import Column, names_of, schema_of
from polars_calib.inputs.rules import Rule
from polars_calib.keys import conform, key_names
from polars_calib.streaming.numbering import SMALL_INTEGERS, codes_by_position
from polars_calib.streaming.row_finder import RowFinder
from polars_calib.streaming.tickets import join_by_ticket
from polars_calib.text import listing

# From a longer table, Polars' ordered join is several times as slow. It is faster to find a place, and gather.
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
    if not all(key.dtype in SMALL_INTEGERS for key in keys):  # coding any other type may take memory for each key
        places = select(table, key_names(len(keys))).with_row_index(PLACE)
        values = table.drop(key_names(len(keys)))
        return with_values(_joined(rows, keys, places), values.__getitem__, values.schema)
    looked_up = _LookUpTable(keys, table.schema)
    looked_up.fill(looked_up.with_codes(table))
    return looked_up.give_values(looked_up.prepare_rows(rows))


def join_deferred(rows: pl.LazyFrame, keys: Sequence[Column], table: pl.LazyFrame, *, varying: str) -> pl.LazyFrame:
    """`join_table` for a table that is made only when the query runs.

    The plan keeps the table's values. So it must be `planned_afresh`, and runs may differ only in the `varying` column,
    which has one value throughout a run.
    """
    if not keys:
        return join_by_ticket(rows, table)
    schema = table.collect_schema()
    values = {name: dtype for name, dtype in schema.items() if name not in key_names(len(keys))}
    del schema[varying]  # it comes from the joined row alone
    looked_up = _LookUpTable(keys, schema)

    def set_aside(coded: pl.DataFrame) -> pl.DataFrame:
        looked_up.fill(coded)
        if coded.is_empty():  # joined to no row at all, any rows that have appeared since would vanish
            return pl.DataFrame(schema=values).clear(1)
        return select(coded, values).head(1)

    first_row = looked_up.with_codes(table).map_batches(set_aside, schema=values)
    codes = list(looked_up.codes)
    joined = join_by_ticket(looked_up.prepare_rows(rows), first_row, looked_up.values_for, reads=codes)
    return joined.drop(codes)


class _LookUpTable:
    """Gives rows their values without a join. Until it is filled, it has none."""

    def __init__(self, keys: Sequence[Column], schema: Schema) -> None:
        self._keys = {name: key.values for name, key in zip(key_names(len(keys)), keys, strict=True)}
        self.codes = codes_by_position(schema_of(keys))  # the same ones for the table and the rows
        self._schema = {name: dtype for name, dtype in schema.items() if name not in self._keys}
        self.fill(pl.DataFrame(schema=dict.fromkeys(self.codes, pl.Int64()) | self._schema))

    def with_codes[Table: (pl.DataFrame, pl.LazyFrame)](self, table: Table) -> Table:
        return table.with_columns(**self.codes)

    def fill(self, coded: pl.DataFrame) -> None:
        self._finder = RowFinder(select(coded, self.codes))
        self._values = select(coded, self._schema)

    def prepare_rows(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """This comes before any join, since Polars codes texts much faster straight from a Parquet dictionary."""
        return self.with_codes(rows.with_columns(**self._keys)).drop(*self._keys)

    def give_values(self, coded: pl.LazyFrame) -> pl.LazyFrame:
        packed = coded.with_columns(pl.struct(*self.codes).alias(PLACE)).drop(*self.codes)
        return with_values(packed, lambda codes: self.values_for(codes.struct.unnest()), self._schema)

    def values_for(self, coded: pl.DataFrame) -> pl.DataFrame:
        return self._values[self._finder.find(select(coded, self.codes))]


def with_values(rows: pl.LazyFrame, look_up: Callable[[pl.Series], pl.DataFrame], schema: Schema) -> pl.LazyFrame:
    """Replace the column `PLACE`, of row numbers or of key codes, by the columns that are looked up for it.

    Indexing a frame is three times as fast as `Series.gather`, which runs a query of its own.
    """
    structs = pl.col(PLACE).map_batches(partial(_as_structs, look_up), pl.Struct(schema), is_elementwise=True)
    return rows.with_columns(structs).unnest(PLACE)


def _as_structs(look_up: Callable[[pl.Series], pl.DataFrame], places: pl.Series) -> pl.Series:
    return look_up(places).to_struct()


def _joined(rows: pl.LazyFrame, keys: Sequence[Column], table: pl.DataFrame) -> pl.LazyFrame:
    # Without `maintain_order`, Polars may hold millions of the rows to learn which side is smaller.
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
