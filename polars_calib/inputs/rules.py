"""The one statement of what input values may be.

`polars_calib.schemas` wraps these rules as Pandera checks, and `guards` runs them inside each pass. For that,
every predicate uses only operators that NumPy arrays and Polars expressions share.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.inputs.columns import listing, literal

CLIP = 1e-6  # how far outside [0, 1] a probability is clipped rather than refused


@dataclass(frozen=True)
class Rule:
    columns: tuple[str, ...]
    must: str
    holds: Callable[[Any], Any]
    advice: str
    nullable: bool = False
    interval: bool = False  # true of all values if it is true of the smallest and the largest
    signs: tuple[int, ...] | None = None  # if given, the rule is about the columns' signed sum
    fraction: bool = False  # values up to 100 suggest percentages

    def expressions(self) -> list[pl.Expr]:
        """Boolean expressions that are true on valid rows."""
        subjects = [literal(name) for name in self.columns]
        if self.signs:
            terms = [subject.cast(pl.Float64) * sign for subject, sign in zip(subjects, self.signs, strict=True)]
            subjects = [pl.sum_horizontal(terms, ignore_nulls=False)]
        return [subject.pipe_with_dtype(self._test).fill_null(self.nullable) for subject in subjects]

    def _test(self, subject: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if dtype == pl.Null:
            return subject.cast(pl.Boolean)
        numeric = dtype.is_numeric() or dtype == pl.Boolean
        return self.holds(subject.cast(pl.Float64 if numeric else pl.String))


def rounding(count: Any) -> Any:
    """How far from 1 this many rounded shares may sum."""
    return np.minimum(0.005 * count, 0.05) + 1e-7


def _between(low: float, high: float, value: Any) -> Any:
    return (value >= low) & (value <= high)


def _binary(value: Any) -> Any:
    return (value == 0) | (value == 1)


def _whole(value: Any) -> Any:
    return _between(0, 2.0**53, value) & (value % 1 == 0)


def _among(labels: Sequence[Any], value: Any) -> Any:
    return value.is_in([label if isinstance(label, str) else float(label) for label in labels])


_size = partial(_between, 0, math.nextafter(math.inf, 0))


def probabilities(columns: Sequence[str], *, nullable: bool) -> Rule:
    holds = partial(_between, -CLIP, 1 + CLIP)
    advice = "Fix or drop those rows" + ("; a missing value must be null, not NaN." if nullable else ".")
    return Rule(tuple(columns), "hold probabilities from 0 to 1", holds, advice, nullable, interval=True, fraction=True)


def sum_to_one(columns: Sequence[str], *, nullable: bool) -> Rule:
    slack = float(rounding(len(columns)))
    holds = partial(_between, 1 - slack, 1 + slack)
    hint = "" if nullable else " (`classes=` lists those without a target)"
    advice = f"Name every class{hint}, or divide each row by its sum."
    must = f"sum to 1 in each row, within {slack:.3g}"
    return Rule(tuple(columns), must, holds, advice, nullable, interval=True, signs=(1,) * len(columns))


def weights(column: str) -> Rule:
    return Rule((column,), "hold finite weights of 0 or more", _size, "Fix or drop those rows.", interval=True)


def target_values(columns: Sequence[str]) -> Rule:
    return Rule(tuple(columns), "hold finite targets of 0 or more", _size, "Fix those targets.", interval=True)


def binary_outcome(column: str) -> Rule:
    advice = (
        "For other labels, name the event with `positive=`. For ties coded 0.5, filter them out to drop them, "
        "or pass `positive=1` to count them as non-events."
    )
    return Rule((column,), "hold 0 or 1", _binary, advice, nullable=True)


def any_label(column: str) -> Rule:
    holds = partial(_between, -math.inf, math.inf)
    return Rule((column,), "hold labels, not NaN", holds, "A missing outcome must be null.", True, interval=True)


def known_label(column: str, labels: Mapping[Any, str]) -> Rule:
    must = f"hold one of the labels {listing(labels)}"
    return Rule((column,), must, partial(_among, list(labels)), "Map every label to a forecast column.", True)


def counts(column: str) -> Rule:
    return Rule(
        (column,),
        "hold whole numbers of 0 or more",
        _whole,
        "Round them, or write events and non-events as rows with a `weight=`.",
        True,
    )


def events_within_trials(outcome: str, trials: str) -> Rule:
    advice = "With `trials=`, the outcome is the number of events among that many trials."
    must = "show no more events than trials"
    return Rule((trials, outcome), must, _size, advice, nullable=True, interval=True, signs=(1, -1))


def orderable(columns: Sequence[str]) -> Rule:
    holds = partial(_between, -math.inf, math.inf)
    return Rule(tuple(columns), "hold numbers, not null or NaN", holds, "Drop those rows.", interval=True)
