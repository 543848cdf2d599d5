"""Arithmetic that no database refuses. PostgreSQL raises where a result overflows, or even underflows to 0.

The arguments are names or literals, since most formulas repeat them.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_calib.arrays import Array
from polars_calib.sql.spelling import joined, number
from polars_calib.sql.steps import Steps

HUGE = 1e300  # stands for infinity, which the databases spell differently
LOG_OF_ZERO = number(-HUGE)
LARGEST = number(sys.float_info.max)


def finite(values: Array) -> Array:
    return np.clip(values, -HUGE, HUGE)


def clip(value: str, low: str | float | None, high: str | float | None) -> str:
    """A bound that is None or null is no bound."""
    cases = []
    for comparison, bound in [("<", low), (">", high)]:
        if bound is not None:
            limit = bound if isinstance(bound, str) else number(bound)
            cases.append(f"WHEN {value} {comparison} {limit} THEN {limit}")
    return f"CASE {' '.join(cases)} ELSE {value} END"


def log(value: str) -> str:
    return f"CASE WHEN {value} <= 0 THEN {LOG_OF_ZERO} ELSE ln({value}) END"


def is_log_of_zero(value: str) -> str:
    """Also after other logarithms were added to it."""
    return f"{value} < {number(-HUGE / 10)}"


def exp(value: str) -> str:
    """Of at most 700. A result that is not 0 can still be divided by a sum of shares."""
    return f"CASE WHEN {value} < -700 THEN 0 ELSE exp({value}) END"


def times(first: str, second: str) -> str:
    """For factors far below 1e150."""
    return f"CASE WHEN abs({first}) < 1e-150 OR abs({second}) < 1e-150 THEN 0 ELSE {first} * {second} END"


def largest(steps: Steps, values: Sequence[str]) -> str:
    """By pairs, since SQLite has no GREATEST and the others have no such MAX."""
    while len(values) > 1:
        pairs = zip(values[::2], values[1::2], strict=False)
        unpaired = values[-1:] if len(values) % 2 else []
        values = [*(steps.let("top", clip(first, second, None)) for first, second in pairs), *unpaired]
    return values[0]


class Softmax(NamedTuple):
    shares: list[str]
    possible: str  # whether any class has a share


def softmax(steps: Steps, logs: Sequence[str]) -> Softmax:
    top = largest(steps, logs)
    terms = [steps.let("term", exp(f"{value} - {top}")) for value in logs]
    total = steps.let("total", joined("+", terms))
    shares = [steps.let("share", f"{term} / NULLIF({total}, 0)") for term in terms]
    return Softmax(shares, steps.let("possible", f"NOT ({is_log_of_zero(top)})"))
