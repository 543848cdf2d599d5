"""From the targets and classes that a rake is given to checked tables and columns."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, frame_of
from polars_calib.inputs.columns import (
    Column,
    IntoColumns,
    as_list,
    find_keys,
    find_numbers,
    holds_numbers,
    names_of,
    schema_of,
)
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.margins import KINDS, Margin, Targets, TargetTable, checked_numbers, each_once, keys_in
from polars_calib.inputs.options import require_choice
from polars_calib.inputs.published import tidied, way_out
from polars_calib.inputs.vectors import MOST_CLASSES, Packed, find_packed
from polars_calib.keys import require_matching_types
from polars_calib.text import listing

_KEEP_NULLS = ' If they are not known, pass `missing="keep"`.'
_IF_LONG = " If the table has a row for each class, pass `long=` in a `Margin`."
_ABSENT_ROWS = " In a long table, a count of 0 needs a row too."


def class_targets(
    schema: Schema, targets: Targets | Margin | Sequence[Margin], by: IntoColumns | None, kind: str, *, nullable: bool
) -> list[TargetTable]:
    require_choice(kind, "kind", KINDS)
    margins: Any = targets
    if not isinstance(margins, list | tuple):
        margins = [margins if isinstance(margins, Margin) else Margin(margins)]
    for margin in margins:
        refuse_foreign(margin, "A margin")
    if not margins or not all(isinstance(margin, Margin) for margin in margins):
        raise InputError("Several targets must be a list of `calib.Margin`.")
    if isinstance(by, Mapping):
        raise InputError("If the targets have other names for the keys, pass `calib.Margin(targets, by={...})`.")
    shared = find_keys(schema, by)
    return [_class_target(schema, margin, shared, margin.kind or kind, nullable=nullable) for margin in margins]


def _class_target(schema: Schema, margin: Margin, shared: list[Column], kind: str, *, nullable: bool) -> TargetTable:
    require_choice(kind, "kind", KINDS)
    table = margin.targets
    if isinstance(table, Mapping):
        table = _class_frame(table, nullable=nullable)
    if not isinstance(table, Frame):
        raise InputError(
            f"`targets` must be a mapping from class column to number, or a Polars frame, not {type(table).__name__}."
        )
    by = each_once([*shared, *find_keys(schema, margin.by)])
    keys = keys_in(table.collect_schema(), by, margin)
    if by and not keys:
        _require_no_key_dropped(table.collect_schema(), by, margin)
    frame = tidied(table, keys=keys, columns=margin.columns, long=margin.long)
    theirs = frame.collect_schema()
    columns = {name: dtype for name, dtype in theirs.items() if name not in keys}
    _require_class_columns(columns, schema)
    require_matching_types({name: theirs[name] for name in keys}, schema_of(by), "the targets")
    return TargetTable(
        frame=frame,
        by=by,
        keys=list(keys),
        columns=list(columns),
        kind=kind,
        checked=isinstance(margin.targets, Mapping),
        nullable=nullable,
        advice_for_repeats="" if margin.long else _IF_LONG,
        advice_for_nulls=_KEEP_NULLS + (_ABSENT_ROWS if margin.long else ""),
    )


def _require_no_key_dropped(table: Schema, by: Sequence[Column], margin: Margin) -> None:
    """A table without keys serves every group. One place's targets must not do so because its key has another name."""
    if margin.columns is None and margin.long is None:
        return
    used = margin.long or (margin.columns.values() if isinstance(margin.columns, Mapping) else margin.columns)
    dropped = [name for name in table if name not in as_list(used)]
    if dropped:
        raise InputError(
            f"The targets have no key {listing(names_of(by))}, but they have {listing(dropped)}. If one of those is "
            f"the key, pass `by={{{by[0].name!r}: ...}}` in the `Margin`. If the same targets are for every group, "
            "drop those columns."
        )


def _require_class_columns(columns: Schema, data: Schema) -> None:
    if not columns:
        raise InputError("The targets name no class column.")
    text = [name for name, dtype in columns.items() if not holds_numbers(dtype)]
    if text:
        raise InputError(f"The targets' {listing(text)} must hold numbers. {way_out(columns, data)}")


def class_columns(schema: Schema, classes: Any, targeted: list[str]) -> list[Column]:
    """All class columns, those with targets first. Those of a Vector are named by their labels."""
    classes = as_list(classes) if classes is not None else None
    vectors = [vector for argument in classes or [] for vector in find_packed(schema, argument, "class")]
    if vectors:
        return _vector_classes(vectors, classes or [], targeted)
    listed = {column.name: column for column in find_numbers(schema, classes, "class")}
    try:
        unlisted = find_numbers(schema, [name for name in targeted if name not in listed], "class")
    except InputError as error:
        raise InputError(
            f"{error} A target must be named like its column of probabilities, or like a label of a Vector in "
            f"`classes=`. {way_out({}, schema)}"
        ) from None
    if unlisted and classes is not None:
        raise InputError(f"There are targets for {listing(sorted(names_of(unlisted)))}, which `classes` does not list.")
    listed |= {column.name: column for column in unlisted}
    if len(listed) > MOST_CLASSES:
        raise InputError(f"There are {len(listed):,} class columns, and the limit is {MOST_CLASSES:,}.")
    return [listed[name] for name in dict.fromkeys([*targeted, *listed])]


def _vector_classes(vectors: list[Packed], classes: list[Any], targeted: list[str]) -> list[Column]:
    if len(vectors) > 1 or len(classes) > 1:
        raise InputError("`classes` takes one Vector, or a column for each class.")
    labels = [str(label) for label in vectors[0].labels]
    unknown = sorted(set(targeted) - set(labels))
    if unknown:
        raise InputError(
            f"There are targets for {listing(unknown)}, but the labels of {vectors[0].column.name!r} are "
            f"{listing(labels, 12)}. Name its classes with `Vector(column, labels)`."
        )
    by_label = dict(zip(labels, vectors[0].classes(labels), strict=True))
    return [by_label[label] for label in dict.fromkeys([*targeted, *labels])]


def _class_frame(targets: Mapping[str, float], *, nullable: bool) -> pl.DataFrame:
    named = {str(name): value for name, value in targets.items() if isinstance(name, str | Real | np.bool_)}
    if len(named) < len(targets):
        raise InputError(f"`targets` takes column names or a Vector's labels, not {listing(targets)}.")
    targets = named
    unknown = [name for name, value in targets.items() if value is None]
    if unknown and not nullable:
        raise InputError(f"The targets must be numbers, but there is None for {listing(unknown)}.{_KEEP_NULLS}")
    known = {name: value for name, value in targets.items() if value is not None}
    numbers = dict(zip(known, checked_numbers(known, "targets").tolist(), strict=True))
    return frame_of(pl.Series(name, [numbers.get(name)], pl.Float64) for name in targets)
