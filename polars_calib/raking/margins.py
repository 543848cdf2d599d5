"""Targets as users give them: mappings and frames, checked against the data's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame
from polars_calib.execution.groups import Groups, describe, require_matching_types
from polars_calib.inputs.columns import (
    Names,
    Schema,
    frame_of,
    key_names,
    listing,
    names,
    require_choice,
    require_numbers,
)

Targets = Mapping[str, float] | Frame
WeightTargets = Mapping[str, Mapping[Any, float]] | Frame
KINDS = ["shares", "totals", "ratios"]


@dataclass(frozen=True, eq=False)
class Margin:
    """One set of targets among several. Without a `kind`, it takes the one given to `rake`."""

    targets: Targets
    by: Names | None = None
    kind: str | None = None


@dataclass(frozen=True)
class Target:
    """A margin whose names and types fit the data."""

    frame: Frame
    by: list[str]  # the keys that define its groups
    keys: list[str]  # those of them that the frame has
    columns: list[str]
    kind: str

    def __post_init__(self) -> None:
        if isinstance(self.frame, pl.DataFrame):
            self._require_unique(self.frame)

    def collect(self) -> pl.DataFrame:
        return self.frame if isinstance(self.frame, pl.DataFrame) else self._require_unique(self.frame.collect())

    def _require_unique(self, frame: pl.DataFrame) -> pl.DataFrame:
        if frame.height < 2:
            return frame
        if not self.keys:
            raise InputError(f"The targets have {frame.height:,} rows but no key column. Name their keys with `by`.")
        groups = Groups(frame.schema, self.keys)
        if len(repeated := np.flatnonzero(np.bincount(groups.add_all(frame)) > 1)):
            raise InputError(
                f"The targets have duplicate rows for {describe(groups.keys, repeated)}. Keep one row for each."
            )
        return frame

    @property
    def title(self) -> str:
        return f"the margin by {listing(self.by)}" if self.by else "the overall margin"


def class_targets(
    schema: Schema, targets: Targets | Margin | Sequence[Margin], by: Names | None, kind: str
) -> list[Target]:
    require_choice(kind, "kind", KINDS)
    given: Any = targets
    margins = given if isinstance(given, list | tuple) else [given if isinstance(given, Margin) else Margin(given)]
    if not margins or not all(isinstance(margin, Margin) for margin in margins):
        raise InputError("Several targets must be a list of `calib.Margin`.")
    return [_class_target(schema, margin, key_names(schema, by), margin.kind or kind) for margin in margins]


def _class_target(schema: Schema, margin: Margin, shared: list[str], kind: str) -> Target:
    require_choice(kind, "kind", KINDS)
    frame = margin.targets
    if isinstance(frame, Mapping):
        values = _numbers(frame, "targets")
        frame = frame_of(map(pl.Series, names(list(frame), "targets"), values[:, None]))
    if not isinstance(frame, Frame):
        raise InputError(
            f"`targets` must be a mapping from class column to number, or a Polars frame, not {type(frame).__name__}."
        )
    theirs = frame.collect_schema()
    by = list(dict.fromkeys([*shared, *key_names(schema, margin.by)]))
    keys, columns = [name for name in by if name in theirs], [name for name in theirs if name not in by]
    if not columns:
        raise InputError("The targets name no class column.")
    if text := [name for name in columns if not theirs[name].is_numeric() and theirs[name] != pl.Null]:
        raise InputError(
            f"The targets' {listing(text)} must hold numbers. If it is a key, name it in `by`; else drop it."
        )
    try:
        require_numbers(schema, columns, "class")
    except InputError as error:
        raise InputError(f"{error} Whatever the targets name must be a class or a `by` key; drop the rest.") from None
    require_matching_types({name: theirs[name] for name in keys}, schema, "the targets")
    return Target(frame, by, keys, columns, kind)


def weight_targets(schema: Schema, margins: WeightTargets | Sequence[WeightTargets]) -> list[Target]:
    frames: list[Frame] = []
    for margin in margins if isinstance(margins, list | tuple) else [margins]:
        if isinstance(margin, Frame):
            frames.append(margin)
        elif isinstance(margin, Mapping) and all(isinstance(totals, Mapping) for totals in margin.values()):
            frames += [_level_frame(name, totals) for name, totals in margin.items()]
        else:
            raise InputError("A margin is a frame of keys and a `total` column, or {column: {level: total}}.")
    if not frames:
        raise InputError("There are no margins to calibrate to.")
    return [_weight_target(schema, frame) for frame in frames]


def _weight_target(schema: Schema, frame: Frame) -> Target:
    theirs = frame.collect_schema()
    require_numbers(theirs, ["total"], "target", "the margin")
    keys = key_names(schema, [name for name in theirs if name != "total"], role="margin")
    require_matching_types({name: theirs[name] for name in keys}, schema, "the margin")
    return Target(frame, keys, keys, ["total"], "totals")


def _level_frame(name: str, totals: Mapping[Any, float]) -> pl.DataFrame:
    if name == "total":
        raise InputError("The margin column 'total' is named like the column of totals. Rename it first.")
    try:
        levels = pl.Series(name, [level.item() if isinstance(level, np.generic) else level for level in totals])
    except TypeError as error:
        raise InputError(f"The levels of {name!r} must be of one type, not {listing(totals)}.") from error
    return pl.DataFrame([levels, pl.Series("total", _numbers(totals, f"totals of {name!r}"))])


def _numbers(values: Mapping[Any, Any], what: str) -> np.ndarray:
    if wrong := [
        name
        for name, value in values.items()
        if not isinstance(value, Real | Decimal) or not 0 <= float(value) < np.inf
    ]:
        raise InputError(f"The {what} must be finite numbers of 0 or more, but {wrong[0]!r} has {values[wrong[0]]!r}.")
    return np.array([float(value) for value in values.values()])
