"""Transforms: a join on a small table, and expressions, added to the user's plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import CHANGED, InputError
from polars_calib.frames import HIDDEN, Frame, Schema, floats, frame_of, hidden, indicator
from polars_calib.inputs.columns import Column, names_of, schema_of, with_computed
from polars_calib.inputs.rules import Rule
from polars_calib.keys import by_position, conform, key_names
from polars_calib.streaming.cell_sums import Summing
from polars_calib.streaming.lazy_passes import gather_lazily
from polars_calib.streaming.passes import GROUP, Grouped, Selection
from polars_calib.text import listing

# Sums of Float32 values upstream differ from run to run, as their order does. That is no change of the data. Such noise
# is larger in one row than in a sum of many, and larger still in columns that are Float32 themselves.
NOISE_OF_SUMS = 1e-6
NOISE_OF_ROWS = 1e-4
FLOAT32_FACTOR = 30

_CELL, _ROWS, _CHECKSUM = hidden("cell"), hidden("fitted rows"), hidden("fitted checksum")


def result_name(place: int) -> str:
    """Where a transform computes its output of this place."""
    return hidden(f"result {place}")


@dataclass(frozen=True, kw_only=True)
class Transform:
    inputs: Sequence[Column]
    outputs: Sequence[str]
    compute: Callable[[pl.LazyFrame], pl.LazyFrame]  # adds a `result_name` column for each output

    def computed(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return self.compute(with_computed(rows, self.inputs))

    def tidied(self, computed: pl.LazyFrame) -> pl.LazyFrame:
        """The user's columns and the outputs."""
        outputs = [pl.col(result_name(place)).alias(name) for place, name in enumerate(self.outputs)]
        return computed.with_columns(outputs).drop(pl.selectors.starts_with(HIDDEN))

    def schema(self, before: Schema) -> Schema:
        return {**before, **dict.fromkeys(self.outputs, pl.Float64())}


def join_table(rows: pl.LazyFrame, keys: Sequence[Column], table: Frame) -> pl.LazyFrame:
    """Each row with its values from a table whose keys go by their `key_names`. Rows keep their order."""
    if not keys and isinstance(table, pl.DataFrame):
        values = table.row(0) if table.height else [None] * table.width
        columns = zip(table.schema.items(), values, strict=True)
        return rows.with_columns(pl.lit(value, dtype).alias(name) for (name, dtype), value in columns)
    # Without `build_side`, Polars may hold millions of the rows to learn which side is smaller.
    if not keys:
        return rows.join(table.lazy(), how="cross", maintain_order="left", build_side="force_right")
    return rows.join(
        table.lazy(),
        left_on=[key.values for key in keys],
        right_on=key_names(len(keys)),
        how="left",
        nulls_equal=True,
        coalesce=True,
        maintain_order="left",
        build_side="force_right",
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
        claim=f"Each {listing(names_of(by))} must be in the fit",
        holds=found,
        advice='Fit those groups too, or pass `unmatched="keep"` to leave their rows unchanged.',
        example=example,
    )


def fitted_table(keys: pl.DataFrame, values: Sequence[pl.Series], *, rows: Array, checksum: Array) -> pl.DataFrame:
    """The table of a `FittedTransform`: each cell's values, and what its rows must add up to. NaN means anything."""
    expected = {_CELL: np.arange(keys.height), _ROWS: rows.astype(float), _CHECKSUM: checksum.astype(float)}
    return frame_of([*by_position(keys), *values, *(pl.Series(name, each) for name, each in expected.items())])


@dataclass(frozen=True, kw_only=True)
class FittedTransform:
    """A transform whose table is fitted to the very rows that it is applied to.

    Unless they are in memory, the rows are read twice. So the second reading is checked against the first.
    """

    by: Sequence[Column]
    values: Schema  # the table's columns that `joined` uses
    joined: Transform  # of rows that have those columns
    checksum: pl.Expr  # of a computed row

    @property
    def table_schema(self) -> Schema:
        keys = {name: key.dtype for name, key in zip(key_names(len(self.by)), self.by, strict=True)}
        return {**keys, **self.values, _CELL: pl.Int64(), _ROWS: pl.Float64(), _CHECKSUM: pl.Float64()}

    def using(self, table: Frame) -> Transform:
        compute = partial(self._compute, table.drop(_ROWS, _CHECKSUM))
        return Transform(inputs=[*self.by, *self.joined.inputs], outputs=self.joined.outputs, compute=compute)

    def _compute(self, table: Frame, rows: pl.LazyFrame) -> pl.LazyFrame:
        return self.joined.compute(join_table(rows, self.by, table))

    def watched(
        self, rows: pl.LazyFrame, table: Frame, schema: Schema, report: Callable[[pl.DataFrame], None]
    ) -> pl.LazyFrame:
        """The transformed rows. After the last of them, `report` is given their sums for `verify`."""
        transform = self.using(table)
        computed = transform.computed(rows).cache()

        def no_rows(sums: pl.DataFrame) -> pl.DataFrame:
            report(sums)
            return pl.DataFrame(schema=after)

        after = dict(transform.schema(schema))
        return pl.concat([transform.tidied(computed), self._sums(computed).map_batches(no_rows, schema=after)])

    def _sums(self, computed: pl.LazyFrame) -> pl.LazyFrame:
        if not self.by:
            count = indicator(pl.col(_CELL).is_not_null()).sum()  # `pl.len()` wraps at 32 bits
            return computed.select(cell=pl.lit(0, pl.Int64), rows=count, checksum=self.checksum.sum())
        summing = Summing.by_group({"rows": None, "checksum": pl.col(_CHECKSUM)})
        cell = Column("cell", pl.Int64(), _CELL)
        selection = summing.select(Selection(by=[cell], inputs=[], rules=[], columns={_CHECKSUM: self.checksum}))
        schema = {"cell": pl.Int64(), "rows": pl.Float64(), "checksum": pl.Float64()}
        return gather_lazily(selection, summing.collector, computed, _sums_by_cell, schema)

    def verify(self, table: pl.DataFrame, sums: pl.DataFrame) -> None:
        """Raise unless the rows that were written are those that were fitted."""
        sums = sums.filter(pl.col("rows") > 0)
        if sums["cell"].has_nulls():
            raise InputError(CHANGED)
        cells = sums["cell"].to_numpy()
        rows = np.bincount(cells, sums["rows"].to_numpy(), table.height)
        checksum = np.bincount(cells, sums["checksum"].to_numpy(), table.height)
        expected = floats(table[_CHECKSUM])
        noise = NOISE_OF_SUMS + NOISE_OF_ROWS / np.sqrt(np.maximum(rows, 1))
        if any(column.dtype in (pl.Float32, pl.Float16) for column in self.joined.inputs):
            noise *= FLOAT32_FACTOR
        agrees = np.isnan(expected) | (np.abs(checksum - expected) <= noise * expected)
        if not agrees.all() or not np.array_equal(rows, floats(table[_ROWS])):
            raise InputError(CHANGED)


def _sums_by_cell(grouped: Grouped[pl.DataFrame]) -> pl.DataFrame:
    sums = grouped.result
    return frame_of([grouped.keys["cell"].gather(sums[GROUP]), sums["rows"], sums["checksum"]])
