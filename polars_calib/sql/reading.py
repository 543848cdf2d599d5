"""The numbers that a fit transforms, and the rules that they must meet."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from polars_calib.inputs.rules import CLIP, rounding
from polars_calib.sql.arithmetic import LOG_OF_ZERO, clip, largest, log, softmax
from polars_calib.sql.groups import column
from polars_calib.sql.spelling import as_double, identifier, joined, number
from polars_calib.sql.steps import Steps
from polars_calib.storage.fits import FitRecord

# Only for Vectors: SQLite reads these as 0, but it has no arrays.
_NAN, _INFINITY, _MINUS_INFINITY = (as_double(f"'{name}'") for name in ("NaN", "Infinity", "-Infinity"))


class Results(NamedTuple):
    values: list[str]  # in the order of the fit's columns
    conditions: list[str]  # a row that fails one gets nulls


class Probabilities(NamedTuple):
    given: list[str]  # within [0, 1]
    logs: list[str]  # as a temperature takes them
    valid: str


def read_number(steps: Steps, name: str) -> str:
    # A column in SQLite can hold any text, which a CAST alone would turn into 0.
    value = column(name)
    return steps.read("input", f"CASE WHEN {value} = {as_double(value)} THEN {as_double(value)} END")


def read_probabilities(steps: Steps, fit: FitRecord) -> Probabilities:
    vector = fit.options.get("vector")
    if vector is None:
        return _checked(steps, [read_number(steps, name) for name in fit.columns])
    by_name = dict(zip(vector["names"], _elements(vector), strict=True))
    values = [steps.read("input", by_name[name]) for name in fit.columns]
    return _from_logits(steps, values) if vector["logits"] else _checked(steps, values)


def _elements(vector: Mapping[str, Any]) -> list[str]:
    whole, width = column(vector["column"]), len(vector["names"])
    if vector["fields"] is not None:
        return [as_double(f"({whole}).{identifier(name)}") for name in vector["fields"]]
    first, *others = (as_double(f"{whole}[{place + 1}]") for place in range(width))
    return [f"CASE WHEN array_length({whole}, 1) = {width} THEN {first} END", *others]


def _checked(steps: Steps, inputs: list[str]) -> Probabilities:
    in_range = f"BETWEEN {number(-CLIP)} AND {number(1 + CLIP)}"
    values = [steps.let("checked", f"CASE WHEN {value} {in_range} THEN {value} END") for value in inputs]
    valid = f"{values[0]} IS NOT NULL"
    if len(values) > 1:
        slack = float(rounding(len(values)))
        valid = f"{joined('+', values)} BETWEEN {number(1 - slack)} AND {number(1 + slack)}"
    return Probabilities(
        given=[steps.let("given", clip(value, 0, 1)) for value in values],
        logs=[steps.let("log", log(value)) for value in values],
        valid=steps.let("valid", valid),
    )


def _from_logits(steps: Steps, logits: list[str]) -> Probabilities:
    top = largest(steps, logits)
    below = [steps.let("below", _below_top(logit, top)) for logit in logits]
    shares = softmax(steps, below).shares
    # The likeliest class has the logit 0 by now, so its share is 1 over the total.
    offset = steps.let("offset", log(largest(steps, shares)))
    sound = [*(f"{logit} <> {_NAN}" for logit in logits), f"{top} > {_MINUS_INFINITY}"]
    return Probabilities(
        given=shares,
        logs=[steps.let("log", f"{value} + {offset}") for value in below],
        valid=steps.let("valid", joined("AND", sound)),
    )


def _below_top(logit: str, top: str) -> str:
    """Infinite logits share all. Huge ones are not subtracted, which could overflow."""
    return (
        f"CASE WHEN {logit} = {top} THEN 0 WHEN {logit} = {_MINUS_INFINITY} OR {top} = {_INFINITY} THEN {LOG_OF_ZERO} "
        f"WHEN abs({logit}) > 1e140 OR abs({top}) > 1e140 THEN -1e140 ELSE {logit} - {top} END"
    )
