"""The columns that hold class probabilities, and what they must hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from polars_calib.arrays import Array
from polars_calib.frames import each, hidden_names, renamed
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, each_as_floats
from polars_calib.inputs.rules import Rule

KEEP_NULLS = 'Fix or drop those rows, or pass `missing="keep"` to leave rows without a prediction as they are.'


@dataclass(frozen=True)
class Classes:
    """One column is a binary problem: its other class is 1 - p."""

    columns: list[Column]
    weight: Column | None = None
    floor: float = 0.0
    nullable: bool = False  # whether a row may lack its prediction

    @property
    def binary(self) -> bool:
        return len(self.columns) == 1

    @property
    def inputs(self) -> list[Column]:
        if self.weight is None:
            return self.columns
        return [*self.columns, self.weight]

    @property
    def rules(self) -> list[Rule]:
        hint = " (`classes=` lists them all, with or without a target)"
        found = rules.distributions(self.columns, nullable=self.nullable, advice_for_nulls=KEEP_NULLS, hint=hint)
        if self.weight is not None:
            found.append(self.unless_missing(rules.weights(self.weight)))
        return found

    @property
    def is_missing(self) -> pl.Expr:
        """Whether a row lacks any of its probabilities."""
        return pl.any_horizontal(each(column.source for column in self.columns).is_null())

    def unless_missing(self, rule: Rule) -> Rule:
        """The rule, for the rows that count."""
        if not self.nullable:
            return rule
        return replace(rule, holds=rule.holds | self.is_missing)

    def are_all_in(self, names: Sequence[str]) -> bool:
        """Whether these class columns are all of several, so that their shares must make a whole."""
        return len(names) == len(self.columns) > 1

    def names(self, role: str) -> list[str]:
        """Of one hidden column for each class."""
        return hidden_names(role, len(self.columns))

    @property
    def given(self) -> pl.Expr:
        """The probabilities as they came, but within [0, 1], under the `names` of "given"."""
        return self._named(rules.clipped(each_as_floats(self.columns)))

    @property
    def floored(self) -> pl.Expr:
        """The probabilities that are shifted, for rows that have the `given` columns."""
        given = each(self.names("given"))
        if not self.floor:
            return given
        return given.clip(*self._limits)

    def floored_matrix(self, values: Array) -> Array:
        """The same for an array of classes by rows, in place if it is our own. The result may be written to."""
        if not values.flags.writeable:
            return values.clip(*self._limits)
        if not self.floor and rules.need_no_clipping(values):
            return values
        return values.clip(*self._limits, out=values)

    @property
    def _limits(self) -> tuple[float, float]:
        return float(self.floor), 1.0 - self.floor if self.binary else 1.0

    def _named(self, values: pl.Expr) -> pl.Expr:
        return renamed(values, [column.source for column in self.columns], self.names("given"))
