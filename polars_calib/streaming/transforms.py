"""Transforms: a join on a small table, and expressions, added to the user's plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import HIDDEN, Schema, hidden
from polars_calib.inputs.columns import Column, require_new, with_computed


def result_name(place: int) -> str:
    """Where a transform computes its output of this place."""
    return hidden(f"result {place}")


class Output(NamedTuple):
    name: str
    values: pl.Expr  # of the `result_name` columns
    dtype: pl.DataType = pl.Float64()


def outputs_for(schema: Schema, columns: Sequence[Column], suffix: str) -> list[Output]:
    """Where these columns' results go: over them or, with a suffix, beside them. A Vector's go back into one column."""
    if not isinstance(suffix, str):
        raise InputError(f"`suffix` must be text, not {suffix!r}.")
    results = {column.source: result_name(place) for place, column in enumerate(columns)}
    origin = columns[0].origin
    if origin is None:
        outputs = [Output(column.name + suffix, pl.col(results[column.source])) for column in columns]
    else:
        packed = origin.vector.repacked([results[source] for source in origin.sources])
        outputs = [Output(origin.vector.column.name + suffix, *packed)]
    if suffix:
        require_new(schema, [output.name for output in outputs], "suffix")
    return outputs


@dataclass(frozen=True, kw_only=True)
class Transform:
    inputs: Sequence[Column]
    outputs: Sequence[Output]
    compute: Callable[[pl.LazyFrame], pl.LazyFrame]  # adds the `result_name` columns
    skips: Mapping[str, pl.Expr] = field(default_factory=dict)  # why a computed row may have stayed as it was

    def computed(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return self.compute(with_computed(rows, self.inputs))

    def tidied(self, computed: pl.LazyFrame) -> pl.LazyFrame:
        """The user's columns and the outputs."""
        outputs = [output.values.alias(output.name) for output in self.outputs]
        return computed.with_columns(outputs).drop(pl.selectors.starts_with(HIDDEN))

    def schema(self, before: Schema) -> Schema:
        return {**before, **{output.name: output.dtype for output in self.outputs}}
