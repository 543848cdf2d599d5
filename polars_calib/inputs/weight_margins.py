"""Margins for weights as users give them, checked against the data's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, frame_of
from polars_calib.inputs.columns import Column, as_list, find_keys, names_of, require_numbers, schema_of
from polars_calib.inputs.margins import KINDS, Margin, TargetTable, checked_numbers, each_once, keys_in
from polars_calib.inputs.options import require_choice
from polars_calib.inputs.published import tidied
from polars_calib.keys import require_matching_types
from polars_calib.text import listing, no_such_column

type WeightTargets = Mapping[str, Mapping[Any, float]] | Frame | Margin
TOTAL = "total"
_FORMS = "A margin is a frame of keys and a `total` column, {column: {level: total}}, or a `Margin`."


def weight_targets(
    schema: Schema, margins: WeightTargets | Sequence[WeightTargets], groups: list[Column], kind: str
) -> list[TargetTable]:
    """Each target's keys are the `groups`, and then its own."""
    require_choice(kind, "kind", KINDS)
    targets = []
    listed: Any = margins if isinstance(margins, list | tuple) else [margins]
    for given in listed:
        margin: Any = given if isinstance(given, Margin) else Margin(given)
        margin = replace(margin, kind=margin.kind or kind)
        require_choice(margin.kind, "kind", KINDS)
        if isinstance(margin.targets, Frame):
            targets.append(_of_table(schema, margin, groups))
        else:
            targets += [_of_levels(key, totals, groups, margin.kind) for key, totals in _levels_by_key(schema, margin)]
    if not targets:
        raise InputError("There are no margins to calibrate to.")
    return targets


def _levels_by_key(schema: Schema, margin: Margin) -> list[tuple[Column, Mapping[Any, float]]]:
    if not isinstance(margin.targets, Mapping) or margin.columns is not None or margin.long is not None:
        raise InputError(_FORMS)
    keys = find_keys(schema, margin.by, role="margin")
    nested: dict[Any, Any] = dict(margin.targets)
    if all(isinstance(totals, Mapping) for totals in nested.values()):
        named = {key.name: key for key in keys}
        if not set(named) <= set(nested):
            raise InputError(f"The margin has no levels for {listing(named)}. To weight groups apart, use `by=`.")
        return [(named.get(name) or find_keys(schema, name, role="margin")[0], nested[name]) for name in nested]
    if len(keys) != 1:
        raise InputError(_FORMS)
    return [(keys[0], nested)]


def _of_levels(key: Column, totals: Mapping[Any, float], groups: list[Column], kind: str) -> TargetTable:
    _require_not_total([key])
    try:
        levels = pl.Series(key.name, [level.item() if isinstance(level, np.generic) else level for level in totals])
    except TypeError as error:
        raise InputError(f"The levels of {key.name!r} must be of one type, not {listing(totals)}.") from error
    require_matching_types({key.name: levels.dtype}, schema_of([key]), "the margin")
    frame = frame_of([levels, pl.Series(TOTAL, checked_numbers(totals, f"totals of {key.name!r}"))])
    by = each_once([*groups, key])
    return TargetTable(frame=frame, by=by, keys=[key.name], columns=[TOTAL], kind=kind, checked=True)


def _of_table(schema: Schema, margin: Margin, groups: list[Column]) -> TargetTable:
    table: Any = margin.targets
    theirs = table.collect_schema()
    total = _total_column(theirs, margin)
    own = find_keys(schema, _own_keys(theirs, schema, margin, total, names_of(groups)), role="margin")
    by = each_once([*groups, *own])
    _require_not_total(by)
    keys = keys_in(theirs, by, margin)
    for key in own:
        if key.name not in keys:
            raise InputError(no_such_column(theirs, key.name, "key", "the margin"))
    frame = tidied(table, keys=keys, columns={TOTAL: total}, long=None)
    require_matching_types({name: theirs[source] for name, source in keys.items()}, schema_of(by), "the margin")
    return TargetTable(frame=frame, by=by, keys=list(keys), columns=[TOTAL], kind=str(margin.kind))


def _total_column(table: Schema, margin: Margin) -> str:
    given = margin.columns
    if isinstance(given, Mapping):
        if list(given) != [TOTAL]:
            raise InputError(
                f'For weights, `columns` names the column of totals, as in {{"total": "Freq"}}, not {given}.'
            )
        given = given[TOTAL]
    names = [*as_list(given), *as_list(margin.long)[1:]] or [TOTAL]
    if len(names) != 1 or not isinstance(names[0], str):
        raise InputError(f"A margin for weights has one column of totals, not {listing(names)}.")
    if names[0] not in table:
        advice = " If it has another name, pass that as `columns=` in a `Margin`." if names == [TOTAL] else ""
        raise InputError(no_such_column(table, names[0], "target", "the margin") + advice)
    require_numbers({names[0]: table[names[0]]}, "target", "the margin")
    return names[0]


def _own_keys(table: Schema, data: Schema, margin: Margin, total: str, groups: list[str]) -> Any:
    """Those that the margin names, or else its other columns. With `columns`, only those that the data has too."""
    if margin.by is not None:
        return margin.by
    if margin.long is not None:
        return margin.long[0]
    others = [name for name in table if name != total and name not in groups]
    if margin.columns is None:
        return others
    shared = [name for name in others if name in data]
    if others and not shared and not set(groups) & set(table):
        raise InputError(f"The data has none of the margin's columns {listing(others)}. Name its keys with `by`.")
    return shared


def _require_not_total(keys: Sequence[Column]) -> None:
    if TOTAL in names_of(keys):
        raise InputError("The margin column 'total' is named like the column of totals. Rename it first.")
