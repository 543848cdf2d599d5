"""Brings a table of targets, as it was published, to one row for each group and one column for each class."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, each, hidden, literal
from polars_calib.inputs.columns import dtype_of, holds_numbers, require_numbers
from polars_calib.text import listing

type TargetColumns = str | Iterable[str] | Mapping[str, Any]
MOST_LABELS = 20_000
_LABEL, _VALUE, _REPEAT = hidden("label"), hidden("value"), hidden("repeat")


def tidied(
    table: Frame, *, keys: Mapping[str, str], columns: TargetColumns | None, long: Sequence[str] | None
) -> Frame:
    """The keys and the targets under the data's names. `keys` maps those to the table's names."""
    if long is None and columns is None and all(ours == theirs for ours, theirs in keys.items()):
        return table
    schema = table.collect_schema()
    key_columns = [literal(theirs).alias(ours) for ours, theirs in keys.items()]
    if long is not None:
        return _widened(table, key_columns, _require_long(schema, long), columns)
    if columns is None:
        columns = [name for name in schema if name not in keys.values()]
    sources = _sources(columns, keys)
    require_numbers(
        {name: dtype_of(schema, name, "target", "the targets") for name in sources.values()}, "target", "the targets"
    )
    return table.select(*key_columns, *(literal(source).alias(name) for name, source in sources.items()))


def _sources(columns: TargetColumns, keys: Iterable[str]) -> dict[str, str]:
    """From each class column to its name or label in the table."""
    if isinstance(columns, str):
        columns = [columns]
    if isinstance(columns, Iterable) and not isinstance(columns, Mapping):
        columns = {str(name): name for name in columns}
    if not isinstance(columns, Mapping) or not columns or not all(isinstance(name, str) for name in columns):
        raise InputError(f"`columns` takes column names, or a mapping from class columns to them, not {columns!r}.")
    both = [name for name in keys if name in columns]
    if both:
        raise InputError(f"{listing(both)} cannot be a class and also a key.")
    if not all(isinstance(source, str | Integral) for source in columns.values()):
        raise InputError(f"`columns` takes one name or label for each class, not {listing(columns.values())}.")
    sources = {name: str(source) for name, source in columns.items()}
    if len(set(sources.values())) < len(sources):
        raise InputError(f"`columns` takes the targets of two classes from one place: {sources}.")
    return sources


def _require_long(schema: Schema, long: Sequence[str]) -> tuple[str, str]:
    is_pair = isinstance(long, tuple | list) and len(long) == 2
    if not is_pair or not all(isinstance(name, str) for name in long):
        raise InputError(f"`long` must name two columns, of labels and of values, not {long!r}.")
    label, value = long
    if dtype_of(schema, label, "label", "the targets").is_nested():
        raise InputError(f"The label column {label!r} in the targets must hold texts or codes, not {schema[label]}.")
    require_numbers({value: dtype_of(schema, value, "value", "the targets")}, "value", "the targets")
    return label, value


def _widened(table: Frame, keys: list[pl.Expr], long: tuple[str, str], columns: TargetColumns | None) -> Frame:
    label, value = long
    key_names = [key.meta.output_name() for key in keys]
    rows = table.lazy().select(*keys, literal(label).cast(pl.String).alias(_LABEL), literal(value).alias(_VALUE))
    labels = rows.select(pl.col(_LABEL).unique(maintain_order=True)).collect().to_series().to_list()
    if columns is None:
        _require_usable(labels, label)
    sources = _sources(labels if columns is None else columns, key_names)
    absent = [source for source in sources.values() if source not in labels]
    if absent:
        raise InputError(f"The targets' {label!r} never holds {listing(absent)}. It holds {listing(labels, 12)}.")

    rows = rows.filter(pl.col(_LABEL).is_in(list(sources.values())))
    # A label that comes twice in a group then gives that group two rows, which is refused like any duplicate.
    repeat = pl.int_range(pl.len()).over([*map(literal, key_names), _LABEL])
    values = [pl.col(_VALUE).filter(pl.col(_LABEL) == source).first().alias(name) for name, source in sources.items()]
    wide = rows.group_by(*map(literal, key_names), repeat.alias(_REPEAT), maintain_order=True).agg(values)
    wide = wide.select(each([*key_names, *sources]))
    return wide.collect() if isinstance(table, pl.DataFrame) else wide


def _require_usable(labels: list[str | None], name: str) -> None:
    if not labels or None in labels:
        raise InputError(f"The targets' {name!r} must hold a label in each row. Or name the labels with `columns=`.")
    if len(labels) > MOST_LABELS:
        raise InputError(f"The targets' {name!r} holds {len(labels):,} labels, and the limit is {MOST_LABELS:,}.")


def way_out(table: Schema, data: Schema) -> str:
    """Advice for a table whose columns, apart from its keys, are not all classes of the data."""
    numbers = [name for name, dtype in table.items() if holds_numbers(dtype)]
    texts = [name for name in table if name not in numbers]
    if texts and len(numbers) == 1 and numbers[0] not in data:
        label = next((name for name in reversed(texts) if name not in data), texts[-1])
        return (
            f"The table looks long, with a row for each class: pass `long=({label!r}, {numbers[0]!r})` in a `Margin`."
        )
    return (
        "Name each key in `by`. In a `Margin`, pass `columns=` to say which class each column of targets is for, as in "
        "{'yours': 'theirs'}, and to leave other columns out. Pass `long=` if the table has a row for each class."
    )
