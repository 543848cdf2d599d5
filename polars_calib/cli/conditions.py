"""`--where`: a SQL condition that picks the rows to read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from polars_calib import InputError, Partitions
from polars_calib.cli import csv_cells
from polars_calib.cli.spreadsheets import UNCHANGED, Reading, Sheet, as_read
from polars_calib.frames import Schema
from polars_calib.inputs.columns import dtype_of

EXACT_INTEGERS = 2.0**53  # from here on, neighbouring whole numbers share a float


@dataclass(frozen=True, eq=False)
class Condition:
    text: str
    expression: pl.Expr

    @classmethod
    def parse(cls, text: str) -> "Condition":
        expression = pl.sql_expr(text)
        pl.sql_expr(f"({text}\n)")  # outside brackets, a stray last word passes for an alias
        return cls(text, expression)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.expression.meta.root_names()))

    def filter_frame(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._require_fit(rows.collect_schema())
        kept = rows.filter(self.expression)
        self._require_rows(found=_has_rows(kept))
        return kept

    def filter_partitions(self, rows: Partitions) -> Partitions:
        self._require_fit(rows.schema)
        kept = rows.filter(self.expression)
        answers = list(kept.each(_has_rows, []))
        self._require_rows(found=any(answers))
        return kept

    def filter_sheet(self, sheet: Sheet) -> Sheet:
        """The rows stay text, so a cell that only the command computes on is never parsed if its row is left out."""
        spelt = sheet.spelt_as(self.columns)
        self._require_columns(spelt.sample.schema)
        numbers = self._number_columns(spelt)
        texts = {name: pl.String() for name in self.columns if name not in numbers}
        readings = spelt.readings(numbers=numbers, keys=texts)
        for name in numbers:
            readings[name] = replace(readings[name], parse=partial(_exact_numbers, name, readings[name]))
        parsed = spelt.scan(readings, copies=dict.fromkeys(self.columns, UNCHANGED))
        kept = as_read(self.filter_frame(parsed))
        own_names = dict(zip(spelt.columns, sheet.columns, strict=True))
        return replace(sheet, text=kept.rename(own_names))

    def _number_columns(self, sheet: Sheet) -> list[str]:
        """A column with numbers is compared as numbers, unless the condition uses it as text: `zip = '01001'`."""
        likely = [name for name in self.columns if csv_cells.could_be_numbers(sheet.first_cells(name))]
        for numbers in itertools.chain(_largest_first(likely), _largest_first(self.columns)):
            schema = dict(sheet.sample.schema) | dict.fromkeys(numbers, pl.Float64())
            if self._misfit(schema) is None:
                return numbers
        return likely

    def _misfit(self, schema: Schema) -> str | None:
        """Why the condition cannot be worked out on columns of these types, if it cannot."""
        try:
            pl.DataFrame(schema=dict(schema)).filter(self.expression)
        except pl.exceptions.PolarsError as error:
            return str(error).splitlines()[0]
        return None

    def _require_columns(self, schema: Schema) -> None:
        for name in self.columns:
            try:
                dtype_of(schema, name, "--where")
            except InputError as error:
                raise InputError(f"{error} In a condition, text goes in single quotes.") from None

    def _require_fit(self, schema: Schema) -> None:
        self._require_columns(schema)
        misfit = self._misfit(schema)
        if misfit is not None:
            raise InputError(f"--where {self.text!r} does not fit the columns' types: {misfit}")

    def _require_rows(self, *, found: bool) -> None:
        """A misspelt value would otherwise put an empty output in the place of a good one."""
        if not found:
            raise InputError(f"No row meets --where {self.text!r}.")


def _has_rows(rows: pl.LazyFrame) -> bool:
    return not rows.head(1).collect(engine="streaming").is_empty()


def _largest_first(names: list[str]) -> Iterator[list[str]]:
    """Every subset of the names."""
    for size in range(len(names), -1, -1):
        yield from map(list, itertools.combinations(names, size))


def _exact_numbers(name: str, reading: Reading, text: pl.Series) -> pl.Series:
    numbers = reading.parse(text)
    large = text.filter(numbers.abs() >= EXACT_INTEGERS)
    identifiers = large.filter(large.str.contains(r"^\s*-?\d+\s*$"))
    if not identifiers.is_empty():
        raise InputError(
            f"Column {name!r} has {identifiers[0]!r}, which has too many digits for --where to compare as a number. "
            "Compare it with text in single quotes."
        )
    return numbers
