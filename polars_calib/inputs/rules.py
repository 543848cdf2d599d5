"""The one statement of what input values may be. Each rule becomes a check of a Pandera schema."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import CalibError, InputError
from polars_calib.inputs.columns import Column, each_as_floats, names_of
from polars_calib.inputs.unpacking import LEAST, TOTAL
from polars_calib.text import listing
lazy from polars_calib.inputs.validation import Schema, schema_of

CLIP = 1e-6  # how far outside [0, 1] a probability is clipped rather than refused
LARGEST_WEIGHT = 1e270  # so that no sum of weights times trials times losses can overflow
_BITS_OF_ONE = 0x3FF0_0000_0000_0000
FIX_OR_DROP = "Fix or drop those rows."


@dataclass(frozen=True, eq=False)
class Rule:
    claim: str
    holds: pl.Expr  # false on the rows that break the rule; null breaks nothing
    advice: str
    example: pl.Expr  # what a message shows of such a row
    columns: Sequence[Column] = ()  # the input that it judges; no later filter on these may get past it
    percentages: bool = False  # whether values up to 100 suggest percentages
    error: type[CalibError] = InputError
    advice_for_nulls: str | None = None
    of_one: Callable[[list[Column]], Rule] | None = None  # if it stands for the same rule on each of its columns


def one_by_one(rules: Sequence[Rule]) -> list[Rule]:
    """The same rules as messages need them, each about the very column that breaks it."""
    parts = []
    for rule in rules:
        if rule.of_one is None:
            parts.append(rule)
        else:
            parts += [rule.of_one([column]) for column in rule.columns]
    return parts


def as_schema(rules: Sequence[Rule]) -> Schema:
    return schema_of(rules)


def is_probability(values: pl.Expr) -> pl.Expr:
    return values.is_between(-CLIP, 1 + CLIP)


def is_weight(values: pl.Expr) -> pl.Expr:
    return values.is_between(0, LARGEST_WEIGHT).fill_null(False)


def is_binary(values: pl.Expr) -> pl.Expr:
    return (values == 0) | (values == 1)


def clipped(probability: pl.Expr) -> pl.Expr:
    """Float64 values, held within [0, 1]."""
    # Polars skips a branch that no row takes, which makes this five times as fast as `clip` alone.
    outside = probability.reinterpret(dtype=pl.UInt64) > _BITS_OF_ONE  # one test, since a minus sign is the top bit
    return pl.when(outside).then(probability.clip(0, 1)).otherwise(probability)


def need_no_clipping(probabilities: Array) -> bool:
    """The test of `clipped` for an array of Float64, which takes a third of the time that clipping does."""
    return bool(probabilities.view(np.uint64).max(initial=0) <= _BITS_OF_ONE)


def agree(first: Array, second: Array, count: Array | int) -> Array:
    """Whether two sums, of `count` published totals in all, differ by no more than rounding."""
    larger = np.maximum(first, second)
    by_unit = np.minimum(0.5 * count, rounding(count) * larger)
    return np.abs(first - second) <= np.maximum(by_unit, 1e-3 * larger)


def rounding(count: Any) -> Any:
    """How far from 1 this many rounded shares may sum."""
    return np.minimum(0.005 * count, 0.05) + 1e-7


def _about(column: Column, must: str, holds: pl.Expr, advice: str, *, percentages: bool = False) -> Rule:
    claim = f"Column {column.name!r} must {must}"
    return Rule(claim, holds, advice, example=column.values, columns=[column], percentages=percentages)


def probabilities(columns: Sequence[Column], *, nullable: bool, advice_for_nulls: str | None = None) -> Rule:
    holds = is_probability(each_as_floats(columns))
    if not nullable:
        holds = holds.fill_null(False)
    advice = "Fix or drop those rows; a missing value must be null, not NaN."
    rule = _about(columns[0], "hold probabilities from 0 to 1", holds, advice, percentages=True)
    if len(columns) == 1:
        return replace(rule, advice_for_nulls=advice_for_nulls)
    of_one = partial(probabilities, nullable=nullable, advice_for_nulls=advice_for_nulls)
    return replace(rule, holds=pl.all_horizontal(holds), columns=columns, of_one=of_one)


def distributions(
    columns: Sequence[Column], *, nullable: bool, advice_for_nulls: str | None = None, hint: str = ""
) -> list[Rule]:
    """The rules for one forecast's classes, or for a single probability."""
    in_range = probabilities(columns, nullable=nullable, advice_for_nulls=advice_for_nulls)
    origin = columns[0].origin
    if origin is None:
        return [in_range, sum_to_one(columns, hint=hint)] if len(columns) > 1 else [in_range]
    vector = origin.vector
    whole = _about(
        vector.column,
        f"hold {len(vector.labels):,} numbers in each row, none of them null or NaN",
        pl.col(origin.sound),
        "Fix or drop those rows; a missing prediction must be null as a whole.",
    )
    logits = f"If they are logits, pass `logits=True` in a `Vector`. {FIX_OR_DROP}"
    if not origin.summary:
        return [whole, _advising(in_range, logits), sum_to_one(columns)]
    least, total = origin.summary[LEAST], origin.summary[TOTAL]
    extremes = probabilities([least, *columns], nullable=nullable)
    return [whole, _advising(extremes, logits), sum_to_one([total], classes=len(vector.labels))]


def _advising(rule: Rule, advice: str) -> Rule:
    return replace(rule, of_one=partial(_with_advice, rule.of_one, advice))


def _with_advice(of_one: Any, advice: str, columns: list[Column]) -> Rule:
    return replace(of_one(columns), advice=advice, percentages=False)


def sum_to_one(columns: Sequence[Column], *, hint: str = "", classes: int | None = None) -> Rule:
    slack = float(rounding(classes or len(columns)))
    total = pl.sum_horizontal(each_as_floats(columns), ignore_nulls=False)
    return Rule(
        claim=f"Columns {listing(names_of(columns))} must sum to 1 in each row, within {slack:.3g}",
        holds=total.is_between(1 - slack, 1 + slack),
        advice=f"Name every class{hint}, or divide each row by its sum.",
        example=total,
        columns=columns,
    )


def weights(column: Column) -> Rule:
    must = f"hold finite weights of 0 or more, up to {LARGEST_WEIGHT:g}"
    return _about(column, must, is_weight(column.floats), FIX_OR_DROP)


def target_values(column: Column, *, nullable: bool = False) -> Rule:
    holds = column.floats.is_between(0, sys.float_info.max).fill_null(False)
    if nullable:
        holds |= column.values.is_null()
    return _about(column, "hold finite targets of 0 or more", holds, "Fix those targets.")


def binary_outcome(column: Column) -> Rule:
    advice = (
        "For other labels, name the event with `positive=`. For ties coded 0.5, filter them out to drop them, "
        "or pass `positive=1` to count them as non-events."
    )
    return _about(column, "hold 0 or 1", is_binary(column.floats), advice)


def any_label(column: Column) -> Rule:
    return _about(column, "hold labels, not NaN", column.floats.is_not_nan(), "A missing outcome must be null.")


def known_label(column: Column, labels: Sequence[Any], place: pl.Expr) -> Rule:
    """`place` is the label's place among the labels, or null."""
    holds = place.is_not_null() | column.values.is_null()
    return _about(column, f"hold one of the labels {listing(labels)}", holds, "Map every label to a forecast column.")


def counts(column: Column) -> Rule:
    holds = column.floats.is_between(0, 2.0**53) & (column.floats.floor() == column.floats)
    advice = "Round them, or write events and non-events as rows with a `weight=`."
    return _about(column, "hold whole numbers of 0 or more", holds, advice)


def events_within_trials(outcome: Column, trials: Column) -> Rule:
    return Rule(
        claim=f"Columns {trials.name!r}, {outcome.name!r} must show no more events than trials",
        holds=outcome.floats <= trials.floats,
        advice="With `trials=`, the outcome is the number of events among that many trials.",
        example=outcome.values,
        columns=[trials, outcome],
    )


def known(column: Column) -> Rule:
    return _about(column, "have a value in each row", column.values.is_not_null(), FIX_OR_DROP)


def finite(column: Column) -> Rule:
    return _about(column, "hold finite numbers", column.floats.is_finite(), "A missing value must be null, not NaN.")


def orderable(column: Column) -> Rule:
    holds = column.floats.is_not_nan().fill_null(False)
    return _about(column, "hold numbers, not null or NaN", holds, "Drop those rows.")
