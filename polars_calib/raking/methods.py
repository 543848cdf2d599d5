"""What the ways of meeting the targets have in common. Each has a half for the solver, and a half for the plan."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.frames import Schema, each, hidden
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, names_of
from polars_calib.inputs.margins import TargetTable
from polars_calib.solver import kernels
from polars_calib.solver.blocks import Block
from polars_calib.solver.layout import MarginLayout
from polars_calib.solver.rows import Rows
from polars_calib.streaming.running_sums import RunningSums

# Whether a row has a result. It is false if the targets rule the row out, and null if nothing applies to it.
HAS_RESULT = hidden("has result")


@dataclass(frozen=True, kw_only=True)
class SolverInput:
    rows: Rows
    layout: MarginLayout
    totals: Array  # what each class must sum to in each level; NaN is no target
    tol: float
    steps: int | None

    @property
    def weight(self) -> Array:
        """Of each level."""
        return self.layout.sum_by_level(self.rows.sums["weight"])


class RakeSolution(NamedTuple):
    parameters: Array  # by level
    after: Array  # the sums of the solver's classes, by cell
    totals: Array | None = None  # if they were to be found, not given


@dataclass(frozen=True)
class RakeMethod(ABC):
    classes: Classes

    one_pass: ClassVar[bool] = False  # whether the first pass's sums are all that it needs
    counts_events: ClassVar[bool] = False  # whether its targets are numbers of rows

    def check(self, targets: Sequence[TargetTable]) -> None:  # noqa: B027
        """Raise if it cannot serve these targets."""

    # For the solver:

    @property
    def labels(self) -> list[str]:
        """What messages call the solver's classes."""
        labels = [repr(name) for name in names_of(self.classes.columns)]
        if self.classes.binary:
            labels.append(f"1 - {labels[0]}")
        return labels

    @property
    def columns_read(self) -> list[Column]:
        """The columns for `prepare`. One that comes twice makes room for its complement."""
        return self.classes.columns * 2 if self.classes.binary else self.classes.columns

    def prepare(self, values: Array) -> Array:
        """What the solver keeps of `columns_read`. Both arrays have a column for each row."""
        values = self.classes.floored_matrix(values)
        if self.classes.binary:
            np.subtract(1, values[0], out=values[1])
        return values

    def add_first_sums(self, block: Block, running: RunningSums, n_cells: int) -> None:
        """What the first pass adds up."""
        kernels.add_unshifted(block, running, n_cells)

    def before(self, sums: Sums) -> Array:
        """The sums of the solver's classes, from those of the first pass."""
        return sums["reached"]

    @property
    def parameters(self) -> list[str]:
        """The names of the fit's columns."""
        return names_of(self.classes.columns)

    @abstractmethod
    def solve(self, inputs: SolverInput) -> RakeSolution: ...

    # For the plan:

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """Of the `table`."""

    @abstractmethod
    def table(self, parameters: Array) -> list[pl.Series]:
        """The columns to join to the rows. A level whose parameters are NaN is left unchanged."""

    @abstractmethod
    def results(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Add `HAS_RESULT` and the results to rows that have their columns of the `table`."""

    def _result_or_given(self, rows: pl.LazyFrame, has_result: pl.Expr, results: pl.Expr) -> pl.LazyFrame:
        """The last step of `results`: other rows keep their "given" probabilities."""
        given = each(self.classes.names("given"))
        return rows.with_columns(has_result.alias(HAS_RESULT)).with_columns(
            pl.when(HAS_RESULT).then(results).otherwise(given)
        )


def series_of(names: list[str], values: Array) -> list[pl.Series]:
    return [pl.Series(name, row, nan_to_null=True) for name, row in zip(names, values, strict=True)]
