"""Targets as users give them: mappings and frames, checked against the data's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
    dtype_of,
    find_keys,
    holds_numbers,
    names_of,
    require_numbers,
    schema_of,
)
from polars_calib.inputs.faults import find_fault
from polars_calib.inputs.guard import valid_rows
from polars_calib.inputs.options import require_choice
from polars_calib.keys import describe, distinct, require_matching_types
from polars_calib.text import listing

Targets = Mapping[str, float] | Frame
WeightTargets = Mapping[str, Mapping[Any, float]] | Frame
KINDS = ["shares", "totals", "ratios"]


@dataclass(frozen=True, eq=False)
class Margin:
    """One set of targets among several. Without a `kind`, it takes the one given to `rake`."""

    targets: Targets
    by: IntoColumns | None = None
    kind: str | None = None


@dataclass(frozen=True, kw_only=True)
class Target:
    """A margin whose names and types fit the data."""

    frame: Frame
    by: list[Column]  # the keys that define its groups
    keys: list[str]  # those of them that the frame has
    columns: list[str]
    kind: str
    checked: bool = False  # whether its values are known to be valid

    def __post_init__(self) -> None:
        if isinstance(self.frame, pl.DataFrame):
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
            raise InputError(f"The targets have {frame.height:,} rows but no key column. Name their keys with `by`.")
        keys, groups = distinct(select(frame, self.keys))
        if keys.height < frame.height:
            repeated = describe(keys, np.flatnonzero(np.bincount(groups) > 1))
            raise InputError(f"The targets have duplicate rows for {repeated}. Keep one row for each.")

    def values(self, rows: pl.DataFrame, keys: pl.DataFrame) -> Array:
        """The checked values of these rows of the frame, as columns by rows. `keys` names the rows in a message."""
        if not self.checked:
            columns = [Column(name, rows.get_column(name).dtype, name) for name in self.columns]
            schema = rules.as_schema([rules.target_values(column) for column in columns])
            valid = valid_rows(rows, schema).to_numpy()
            fault = None if valid.all() else find_fault(rows.lazy(), schema.rules)
            if fault is not None:
                advice = f"Fix the targets for {describe(keys, np.flatnonzero(~valid))}."
                raise replace(fault, advice=advice).exception()
        return np.stack([floats(rows.get_column(name)) for name in self.columns])


def all_keys(targets: Iterable[Target]) -> list[Column]:
    return _each_once([key for target in targets for key in target.by])


def _each_once(keys: Sequence[Column]) -> list[Column]:
    named: dict[str, Column] = {}
    for key in keys:
        if not key.same_as(named.setdefault(key.name, key)):
            raise InputError(f"Two different keys are both called {key.name!r}. Give an expression its own `alias`.")
    return list(named.values())


def class_targets(
    schema: Schema, targets: Targets | Margin | Sequence[Margin], by: IntoColumns | None, kind: str
) -> list[Target]:
    require_choice(kind, "kind", KINDS)
    margins: Any = targets
    if not isinstance(margins, list | tuple):
        margins = [margins if isinstance(margins, Margin) else Margin(margins)]
    if not margins or not all(isinstance(margin, Margin) for margin in margins):
        raise InputError("Several targets must be a list of `calib.Margin`.")
    shared = find_keys(schema, by)
    return [_class_target(schema, margin, shared, margin.kind or kind) for margin in margins]


def _class_target(schema: Schema, margin: Margin, shared: list[Column], kind: str) -> Target:
    require_choice(kind, "kind", KINDS)
    frame = margin.targets
    if isinstance(frame, Mapping):
        frame = _class_frame(frame)
    if not isinstance(frame, Frame):
        raise InputError(
            f"`targets` must be a mapping from class column to number, or a Polars frame, not {type(frame).__name__}."
        )
    theirs = frame.collect_schema()
    by = _each_once([*shared, *find_keys(schema, margin.by)])
    ours = schema_of(by)
    keys = [name for name in ours if name in theirs]
    columns = [name for name in theirs if name not in ours]
    if not columns:
        raise InputError("The targets name no class column.")
    text = [name for name in columns if not holds_numbers(theirs[name])]
    if text:
        raise InputError(
            f"The targets' {listing(text)} must hold numbers. If it is a key, name it in `by`; else drop it."
        )
    require_matching_types({name: theirs[name] for name in keys}, ours, "the targets")
    checked = isinstance(margin.targets, Mapping)
    return Target(frame=frame, by=by, keys=keys, columns=columns, kind=kind, checked=checked)


def _class_frame(targets: Mapping[str, float]) -> pl.DataFrame:
    if not all(isinstance(name, str) for name in targets):
        raise InputError(f"`targets` takes column names, not {listing(targets)}.")
    return frame_of(map(pl.Series, targets, _numbers(targets, "targets")[:, None]))


def weight_targets(schema: Schema, margins: WeightTargets | Sequence[WeightTargets]) -> list[Target]:
    targets = []
    for margin in margins if isinstance(margins, list | tuple) else [margins]:
        if isinstance(margin, Frame):
            targets.append(_weight_target(schema, margin, checked=False))
        elif isinstance(margin, Mapping) and all(isinstance(totals, Mapping) for totals in margin.values()):
            targets += [_weight_target(schema, _level_frame(*entry), checked=True) for entry in margin.items()]
        else:
            raise InputError("A margin is a frame of keys and a `total` column, or {column: {level: total}}.")
    if not targets:
        raise InputError("There are no margins to calibrate to.")
    return targets


def _weight_target(schema: Schema, frame: Frame, *, checked: bool) -> Target:
    theirs = frame.collect_schema()
    require_numbers({"total": dtype_of(theirs, "total", "target", "the margin")}, "target", "the margin")
    keys = [name for name in theirs if name != "total"]
    by = find_keys(schema, keys, role="margin")
    require_matching_types({name: theirs[name] for name in keys}, schema, "the margin")
    return Target(frame=frame, by=by, keys=keys, columns=["total"], kind="totals", checked=checked)


def _level_frame(name: str, totals: Mapping[Any, float]) -> pl.DataFrame:
    if name == "total":
        raise InputError("The margin column 'total' is named like the column of totals. Rename it first.")
    try:
        levels = pl.Series(name, [level.item() if isinstance(level, np.generic) else level for level in totals])
    except TypeError as error:
        raise InputError(f"The levels of {name!r} must be of one type, not {listing(totals)}.") from error
    return frame_of([levels, pl.Series("total", _numbers(totals, f"totals of {name!r}"))])


def _numbers(values: Mapping[Any, Any], what: str) -> Array:
    for name, value in values.items():
        if not isinstance(value, Real | Decimal) or not 0 <= float(value) < np.inf:
            raise InputError(f"The {what} must be finite numbers of 0 or more, but {name!r} has {value!r}.")
    return np.array([float(value) for value in values.values()])
