"""Multiclass forecasts: mappings from label to column, and Vectors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polars_calib.errors import InputError
from polars_calib.frames import TEXT, Schema
from polars_calib.inputs.columns import Column, find_columns, require_each_once
from polars_calib.inputs.vectors import Packed, Vector, find_packed
from polars_calib.text import listing

MOST_UNPACKED_FOR_TOP = 32  # classes
MOST_JOINED_NAMES = 20
_WHOLE = re.compile(r"-?\d+")


class Models(NamedTuple):
    labels: list[Any]
    columns: list[Column]  # model by model, each in the order of the labels


def arguments_of(given: Any) -> list[Any]:
    """One forecast or several, as a list."""
    if isinstance(given, Mapping | Vector | str) or not hasattr(given, "__iter__") or hasattr(given, "meta"):
        return [] if given is None else [given]
    return list(given)


def find_models(schema: Schema, given: Any, outcome: Column, *, top_only: bool = False) -> Models | None:
    """None if the forecasts are binary. With `top_only`, a wide Vector may give only its largest probability."""
    found: list[Packed | Models] = []
    binary = []
    for argument in arguments_of(given):
        if isinstance(argument, Mapping):
            found.append(Models(list(argument), find_columns(schema, list(argument.values()), "forecast")))
        elif packed := find_packed(schema, argument, "forecast"):
            found += packed
        else:
            binary.append(argument)
    if not found:
        return None
    if binary:
        raise InputError(f"Multiclass forecasts cannot be scored beside single columns, such as {binary[0]}.")
    labels = [_labels_of(model, outcome) for model in found]
    are_alike = all(own == labels[0] for own in labels) and len(labels[0]) > MOST_UNPACKED_FOR_TOP
    vectors = [model for model in found if isinstance(model, Packed)]
    if top_only and are_alike and len(vectors) == len(found):
        columns = [vector.top() for vector in vectors]
    else:
        columns = [
            column for model, own in zip(found, labels, strict=True) for column in _in_order(model, own, labels[0])
        ]
    require_each_once(columns, "forecast")
    return Models(labels[0], columns)


def _labels_of(model: Packed | Models, outcome: Column) -> list[Any]:
    """Field names are always text, even where they spell the outcome's numbers."""
    spell_numbers = (
        isinstance(model, Packed) and model.labels == model.fields and all(map(_WHOLE.fullmatch, model.labels))
    )
    if spell_numbers and not isinstance(outcome.dtype, TEXT):
        return [int(label) for label in model.labels]
    return model.labels


def _in_order(model: Packed | Models, own: list[Any], labels: list[Any]) -> list[Column]:
    columns = model.classes() if isinstance(model, Packed) else model.columns
    if len(columns) != len(own):
        raise InputError("A multiclass mapping needs exactly one column for each outcome label.")
    if set(own) != set(labels):
        raise InputError(f"All the forecasts must have the same labels, unlike {listing(labels)} and {listing(own)}.")
    by_label = dict(zip(own, columns, strict=True))
    return [by_label[label] for label in labels]


def summed_name(classes: Sequence[str]) -> str:
    """What a multiclass forecast is called, given the names of its classes."""
    stems = [classes[0][:place] for place, character in enumerate(classes[0]) if character == "["]
    shared = [stem for stem in stems if all(name.startswith(f"{stem}[") and name.endswith("]") for name in classes)]
    if shared:
        return shared[-1]
    if len(classes) > MOST_JOINED_NAMES:
        return f"{classes[0]}+...+{classes[-1]} ({len(classes):,} classes)"
    return "+".join(classes)
