"""Runs the rules on each batch of a pass, so that good data is never scanned just to be checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import CalibError, InputError
from polars_calib.inputs.columns import listing, nameless, select
from polars_calib.inputs.rules import Rule

EXAMPLES = 5


@dataclass(frozen=True)
class Fault:
    """The rows that break one rule. Faults of the same rule add up across batches and machines."""

    claim: str
    advice: str
    rows: int
    examples: list[Any]
    error: type[CalibError] = InputError
    evidence: tuple[Rule, pl.DataFrame] | None = field(default=None, repr=False)
    alone: bool = True  # False once another fault may have hidden some of these rows

    def __add__(self, other: "Fault") -> "Fault":
        if other.claim != self.claim:
            return replace(self, alone=False)
        examples = list({repr(value): value for value in self.examples + other.examples}.values())
        return replace(
            self, rows=self.rows + other.rows, examples=examples[:EXAMPLES], alone=self.alone and other.alone
        )

    def exception(self) -> CalibError:
        count = f"{'' if self.alone else 'at least '}{self.rows:,} {'row breaks' if self.rows == 1 else 'rows break'}"
        error = self.error(f"{self.claim}, but {count} that rule: {listing(self.examples)}. {self.advice}")
        if self.evidence:
            from polars_calib.inputs.validation import explain  # Pandera takes a second to import

            error.__cause__ = explain(*self.evidence)
        return error


class BadRows(Exception):
    """Carries a fault out of one batch. The pass adds up the rest, then raises the user's error."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def floats(series: pl.Series) -> Array:
    """The values as Float64, with NaN for null."""
    return (series if series.dtype == pl.Float64 else nameless(series).cast(pl.Float64)).to_numpy()


def read(batch: pl.DataFrame, rule: Rule) -> Array:
    """The rule's columns as the rows of a checked matrix, which may be the caller's own memory."""
    if len(rule.columns) == 1:
        values = floats(batch.get_column(rule.columns[0]))[None]
    else:
        frame = select(batch, rule.columns)
        if set(frame.dtypes) - {pl.Float64(), pl.Float32()}:
            frame = frame.cast(pl.Float64)
        values = frame.to_numpy(order="fortran").T.astype(float, copy=False)
    if rule.fraction and values.size and values.min() >= 0 and values.max() <= 1:
        return values
    check(batch, rule, values)
    return np.clip(values, 0, 1) if rule.fraction else values


def check(batch: pl.DataFrame, rule: Rule, values: Array) -> None:
    """Raise `BadRows` unless `values`, one row for each of the rule's columns, obey it."""
    with np.errstate(invalid="ignore"):
        if rule.signs:
            values = np.dot(np.array(rule.signs, float), values)[None]
        if not values.size or (rule.interval and rule.holds(values.min()) and rule.holds(values.max())):
            return
        subjects = [rule.columns] if rule.signs else [(name,) for name in rule.columns]
        for columns, row in zip(subjects, values, strict=True):
            _refuse(batch, replace(rule, columns=columns), ~rule.holds(row), row)


def check_labels(batch: pl.DataFrame, rule: Rule, labels: pl.Series) -> None:
    _refuse(batch, rule, ~rule.holds(labels).fill_null(False).to_numpy(), None)


def _refuse(batch: pl.DataFrame, rule: Rule, bad: Array, values: Array | None) -> None:
    if not bad.any():
        return
    columns = [batch.get_column(name) for name in rule.columns]
    if rule.nullable:
        bad = bad & ~nulls(columns)
        if not bad.any():
            return
    rows = np.flatnonzero(bad)
    sample = select(batch, rule.columns)[rows[:1000]]
    summed = values is not None and rule.signs is not None and min(rule.signs) > 0
    shown = pl.Series(values[rows[:1000]]) if summed and values is not None else nameless(sample.to_series(-1))
    advice = rule.advice
    if rule.fraction and values is not None and 1.5 < values[rows].max() <= 100 and values[rows].min() > 0:
        advice = "They look like percentages: divide by 100."
    claim = f"{'Columns' if len(columns) > 1 else 'Column'} {listing(rule.columns)} must {rule.must}"
    examples = shown.unique(maintain_order=True).head(EXAMPLES).to_list()
    raise BadRows(Fault(claim, advice, len(rows), examples, evidence=(rule, sample.head(EXAMPLES))))


def nulls(columns: Sequence[pl.Series]) -> Array:
    """Which rows have a null in any of the columns."""
    found = np.zeros(len(columns[0]), bool)
    for column in columns:
        if column.has_nulls():
            found |= nameless(column).is_null().to_numpy()
    return found
