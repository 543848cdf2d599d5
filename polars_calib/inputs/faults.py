"""Counts the rows that break a rule, and words the error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from polars_calib.errors import CalibError, InputError
from polars_calib.frames import hidden, select
from polars_calib.inputs.rules import Rule, one_by_one
from polars_calib.text import listing
lazy from polars_calib.inputs.validation import explain

EXAMPLES = 5
SAMPLED = 1000  # bad rows from which the examples are picked
_EXAMPLE = hidden("example")


@dataclass(frozen=True)
class Fault:
    """The rows that break one rule. Faults of the same rule add up across machines."""

    rule: Rule
    rows: int
    examples: list[Any]
    advice: str
    evidence: pl.DataFrame  # a few of the rows
    complete: bool = True  # False if another fault may have hidden some of the rows

    def __add__(self, other: Fault) -> Fault:
        if other.rule.claim != self.rule.claim:
            return replace(self, complete=False)
        examples = {repr(value): value for value in self.examples + other.examples}
        return replace(
            self,
            rows=self.rows + other.rows,
            examples=list(examples.values())[:EXAMPLES],
            complete=self.complete and other.complete,
        )

    def exception(self) -> CalibError:
        count = "1 row breaks" if self.rows == 1 else f"{self.rows:,} rows break"
        if not self.complete:
            count = f"at least {count}"
        error = self.rule.error(f"{self.rule.claim}, but {count} that rule: {listing(self.examples)}. {self.advice}")
        error.fault = self
        if self.rule.columns:
            error.__cause__ = explain(self.rule, self.evidence)
        return error


def find_fault(rows: pl.LazyFrame, rules: Sequence[Rule]) -> Fault | None:
    """The first rule that any row breaks. This can run inside a query, where only the streaming engine is safe."""
    rules = one_by_one(rules)
    counts = [(~rule.holds).cast(pl.Int64).sum().alias(str(place)) for place, rule in enumerate(rules)]
    broken = rows.select(counts).collect(engine="streaming").row(0)
    for rule, count in zip(rules, broken, strict=True):
        if count:
            return _describe(rows, rule, count)
    return None


def uncounted_error(batch: pl.DataFrame, rules: Sequence[Rule]) -> CalibError:
    """The error for a batch with bad rows, where no query can run to count them."""
    suspects = _suspects(batch, one_by_one(rules))
    note = "Several steps failed at once, so the rows were not counted. Run this one alone to see them."
    if len(suspects) > 1:
        return InputError(f"Some rows break one of these rules: {listing(rule.claim for rule in suspects)}. {note}")
    (rule,) = suspects
    return rule.error(f"{rule.claim}, but some rows break that rule. {rule.advice} {note}")


def _suspects(batch: pl.DataFrame, rules: Sequence[Rule]) -> list[Rule]:
    """The first rule that the batch breaks, or else those whose columns Polars has already dropped."""
    unchecked = []
    for rule in rules:
        try:
            if not batch.select(rule.holds.all()).item():
                return [rule]
        except pl.exceptions.ColumnNotFoundError:
            unchecked.append(rule)
    return unchecked


def _describe(rows: pl.LazyFrame, rule: Rule, count: int) -> Fault:
    judged = {column.source: column.values for column in rule.columns}
    bad = rows.filter(~rule.holds).select(*judged.values(), rule.example.alias(_EXAMPLE))
    sample = bad.head(SAMPLED).collect(engine="streaming")
    values = sample[_EXAMPLE]
    advice = rule.advice
    if rule.advice_for_nulls and values.has_nulls():
        advice = rule.advice_for_nulls
    elif rule.percentages and _look_like_percentages(values):
        advice = "They look like percentages: divide by 100."
    examples = {repr(value): value for value in values.to_list()}
    return Fault(rule, count, list(examples.values())[:EXAMPLES], advice, select(sample, judged).head(EXAMPLES))


def _look_like_percentages(values: pl.Series) -> bool:
    numbers = values.cast(pl.Float64).to_numpy()
    if len(numbers) == 1 and not numbers[0].is_integer():
        return False  # as likely the sum of the other rows
    return bool((numbers > 1.5).any() and ((numbers > 0) & (numbers <= 100)).all())
