"""The type of a List column does not say how many classes it has, so its first row is read for that."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from polars_calib.inputs.columns import Column, IntoColumn, find_columns, with_computed
from polars_calib.inputs.vectors import Vector
from polars_calib.streaming.sources import Source


def lists_as_vectors(source: Source, given: Any, role: str) -> Any:
    """The same argument, in which each List column is a `Vector` with labels."""
    if isinstance(given, Iterable) and not isinstance(given, IntoColumn | Mapping):
        return [measured for argument in given for measured in _measured(source, argument, role)]
    measured = _measured(source, given, role)
    return measured[0] if len(measured) == 1 else measured


def _measured(source: Source, argument: Any, role: str) -> list[Any]:
    vector = Vector(argument) if isinstance(argument, IntoColumn) else argument
    if not isinstance(vector, Vector) or vector.labels is not None:
        return [argument]
    columns = find_columns(source.schema, [vector.column], role)
    if not any(isinstance(column.dtype, pl.List) for column in columns):
        return [argument]
    if len(columns) > 1:  # a selector
        return [each for column in columns for each in _measured(source, replace(vector, column=column.name), role)]
    lengths = [length for length in source.each(partial(_first_length, columns[0]), columns) if length is not None]
    return [replace(vector, labels=range(lengths[0] if lengths else 2))]


def _first_length(column: Column, rows: pl.LazyFrame) -> int | None:
    lengths = with_computed(rows, [column]).select(column.values.list.len()).drop_nulls().head(1)
    return lengths.collect(engine="streaming").to_series().first()  # type: ignore[return-value]
