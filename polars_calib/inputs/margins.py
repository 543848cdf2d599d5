"""Targets as users give them: mappings and frames, checked against the data's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, floats, frame_of, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import (
    Column,
    IntoColumns,
    as_list,
    dtype_of,
    find_keys,
    find_numbers,
    holds_numbers,
    names_of,
    schema_of,
)
from polars_calib.inputs.faults import find_fault
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.guard import valid_rows
from polars_calib.inputs.options import require_choice
from polars_calib.inputs.published import TargetColumns, tidied, way_out
from polars_calib.inputs.vectors import MOST_CLASSES, Packed, find_packed
from polars_calib.keys import describe, distinct, require_matching_types
from polars_calib.text import listing

type Targets = Mapping[Any, float] | Frame
KINDS = ["shares", "totals", "ratios"]
_KEEP_NULLS = ' If they are not known, pass `missing="keep"`.'
_IF_LONG = " If the table has a row for each class, pass `long=` in a `Margin`."
_ABSENT_ROWS = " In a long table, a count of 0 needs a row too."


@dataclass(frozen=True, eq=False)
class Margin:
    """One table of targets, and how to read it.

    Use it for a table whose names or layout differ from the data's, or to give `rake` several tables at once. It
    serves `rake_weights` too. The table is checked by the method that receives it.

    Parameters
    ----------
    targets
        A frame, or a mapping from class column to number.
    by
        The key columns. If the table has other names for them, a mapping from the data's names to the table's.
    kind
        "shares", "totals" or "ratios", as for `rake`. By default it is the `kind` that the method was given.
    columns
        The columns that hold targets, or a mapping from the data's class columns to them. The table's other columns
        are then ignored. For weights, it names the one column of totals.
    long
        For a table with a row for each class, the names of its column of labels and its column of values. `columns`
        then names labels.

    Raises
    ------
    InputError
        If `targets` is another library's frame, such as a pandas DataFrame.

    Examples
    --------
    >>> voters = pl.DataFrame({"county": ["a", "a", "b"], "p": [0.2, 0.5, 0.5]})
    >>> results = pl.DataFrame({"GEOID": ["a", "b"], "turnout": [0.65, 0.4]})
    >>> margin = calib.Margin(results, by={"county": "GEOID"}, columns={"p": "turnout"})
    >>> voters.calib.rake(margin).with_columns(pl.col("p").round(2))
    shape: (3, 2)
    ┌────────┬─────┐
    │ county ┆ p   │
    │ ---    ┆ --- │
    │ str    ┆ f64 │
    ╞════════╪═════╡
    │ a      ┆ 0.5 │
    │ a      ┆ 0.8 │
    │ b      ┆ 0.4 │
    └────────┴─────┘
    """

    targets: Targets
    by: IntoColumns | Mapping[str, str] | None = None
    kind: str | None = None
    _: KW_ONLY
    columns: TargetColumns | None = None
    long: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        refuse_foreign(self.targets, "A margin")


@dataclass(frozen=True, kw_only=True)
class TargetTable:
    """A margin whose names and types fit the data."""

    frame: Frame
    by: list[Column]  # the keys that define its groups
    keys: list[str]  # those of them that the frame has
    columns: list[str]
    kind: str
    checked: bool = False  # whether its values are known to be valid, and its keys unique
    nullable: bool = False  # whether a null is no target, rather than an error
    advice_for_nulls: str = ""
    advice_for_repeats: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.frame, pl.DataFrame) and not self.checked:
            self._require_unique(self.frame)

    @property
    def title(self) -> str:
        if not self.by:
            return "the overall margin"
        return f"the margin by {listing(names_of(self.by))}"

    def collect(self) -> pl.DataFrame:
        if isinstance(self.frame, pl.DataFrame):
            return self.frame
        frame = self.frame.collect(engine="streaming")
        self._require_unique(frame)
        return frame

    def _require_unique(self, frame: pl.DataFrame) -> None:
        if frame.height < 2:
            return
        if not self.keys:
            raise InputError(
                f"The targets have {frame.height:,} rows but no key column. Name their keys with `by`."
                f"{self.advice_for_repeats}"
            )
        keys, groups = distinct(select(frame, self.keys))
        if keys.height < frame.height:
            repeated = describe(keys, np.flatnonzero(np.bincount(groups) > 1))
            raise InputError(
                f"The targets have duplicate rows for {repeated}. Keep one for each, or name the other keys in `by`."
                f"{self.advice_for_repeats}"
            )

    def values(self, rows: pl.DataFrame, keys: pl.DataFrame) -> Array:
        """The checked values of these rows of the frame, as columns by rows. `keys` names the rows in a message."""
        if not self.checked:
            columns = [Column(name, rows.get_column(name).dtype, name) for name in self.columns]
            schema = rules.as_schema([rules.target_values(column, nullable=self.nullable) for column in columns])
            valid = valid_rows(rows, schema).to_numpy()
            fault = None if valid.all() else find_fault(rows.lazy(), schema.rules)
            if fault is not None:
                advice = f"Fix the targets for {describe(keys, np.flatnonzero(~valid))}."
                if None in fault.examples:
                    advice += self.advice_for_nulls
                raise replace(fault, advice=advice).exception()
        return np.stack([floats(rows.get_column(name)) for name in self.columns])


def most_cells(targets: Sequence[TargetTable]) -> float:
    """How many combinations of groups these margins can list, or infinity if only the rows can tell."""
    cells = 1.0
    for target in targets:
        if not target.by:
            continue
        if isinstance(target.frame, pl.LazyFrame) or len(target.keys) < len(target.by):
            return np.inf
        cells *= target.frame.height
    return cells


def all_keys(targets: Iterable[TargetTable]) -> list[Column]:
    return each_once([key for target in targets for key in target.by])


def each_once(keys: Sequence[Column]) -> list[Column]:
    named: dict[str, Column] = {}
    for key in keys:
        if not key.same_as(named.setdefault(key.name, key)):
            raise InputError(f"Two different keys are both called {key.name!r}. Give an expression its own `alias`.")
    return list(named.values())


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


def keys_in(table: Schema, by: Sequence[Column], margin: Margin) -> dict[str, str]:
    """From the data's name of each key that the table has to the table's name."""
    renamed = dict(margin.by) if isinstance(margin.by, Mapping) else {}
    for name in renamed.values():
        dtype_of(table, str(name), "key", "the targets")
    keys = {name: renamed.get(name, name) for name in names_of(by)}
    return {ours: theirs for ours, theirs in keys.items() if theirs in table}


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


def checked_numbers(values: Mapping[Any, Any], what: str) -> Array:
    for name, value in values.items():
        if not isinstance(value, Real | Decimal) or not 0 <= float(value) < np.inf:
            raise InputError(f"The {what} must be finite numbers of 0 or more, but {name!r} has {value!r}.")
    return np.array([float(value) for value in values.values()])
