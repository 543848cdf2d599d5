"""The columns that hold class probabilities, and what they must hold."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column


@dataclass(frozen=True)
class Classes:
    """One column is a binary problem: its other class is 1 - p."""

    columns: list[Column]
    weight: Column | None = None
    floor: float = 0.0

    @property
    def binary(self) -> bool:
        return len(self.columns) == 1

    @property
    def inputs(self) -> list[Column]:
        if self.weight is None:
            return self.columns
        return [*self.columns, self.weight]

    @property
    def rules(self) -> list[rules.Rule]:
        found = [rules.probabilities(column, nullable=False) for column in self.columns]
        if not self.binary:
            found.append(rules.sum_to_one(self.columns, hint=" (`classes=` lists those without a target)"))
        if self.weight is not None:
            found.append(rules.weights(self.weight))
        return found

    @cached_property
    def given(self) -> list[pl.Expr]:
        """The probabilities as they came, but within [0, 1]."""
        return [rules.clipped(column.floats) for column in self.columns]

    @cached_property
    def floored(self) -> list[pl.Expr]:
        """The probabilities that are shifted."""
        if not self.floor:
            return self.given
        ceiling = 1 - self.floor if self.binary else 1
        return [column.floats.clip(self.floor, ceiling) for column in self.columns]
