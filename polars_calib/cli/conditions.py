"""`--where`: a SQL condition that picks the rows to read."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from polars_calib import InputError, Partitions
from polars_calib.cli import csv_cells
from polars_calib.cli.columns import require_column
from polars_calib.cli.spreadsheets import UNCHANGED, Reading, Sheet, as_read
from polars_calib.cli.total_rows import TotalRow
from polars_calib.frames import Schema
from polars_calib.text import listing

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

    def decides_on(self, row: TotalRow) -> bool:
        """Whether it names the row's column and label. Any other condition may keep the row by oversight."""
        return row.column.casefold() in map(str.casefold, self.columns) and row.sql_label in self.text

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
        bystanders = _number_like(spelt, [name for name in spelt.columns if name not in self.columns])
        with_bystanders = spelt.readings(numbers=[*numbers, *bystanders], keys=texts)  # they may show the decimal mark
        readings = {name: with_bystanders[name] for name in self.columns}
        for name in numbers:
            readings[name] = replace(readings[name], parse=partial(_exact_numbers, name, readings[name]))
        parsed = spelt.scan(readings, copies=dict.fromkeys(self.columns, UNCHANGED))
        kept = as_read(self.filter_frame(parsed))
        own_names = dict(zip(spelt.columns, sheet.columns, strict=True))
        return replace(sheet, text=kept.rename(own_names))

    def _number_columns(self, sheet: Sheet) -> list[str]:
        """A column with numbers is compared as numbers, unless the condition uses it as text: `zip = '01001'`."""
        labelled = {row.column.casefold() for row in sheet.total_rows if self.decides_on(row)}
        likely = _number_like(sheet, [name for name in self.columns if name.casefold() not in labelled])
        as_numbers = dict(sheet.sample.schema) | dict.fromkeys(likely, pl.Float64())
        used_as_text = _used_as_text(self.expression, as_numbers)
        preferred = [name for name in likely if name not in used_as_text]
        for numbers in itertools.chain(_largest_first(preferred), _largest_first(self.columns)):
            schema = dict(sheet.sample.schema) | dict.fromkeys(numbers, pl.Float64())
            if self._misfit(schema) is None:
                self._require_one_use(set(likely) - set(numbers))
                return numbers
        return likely

    def _require_one_use(self, numbers_as_text: set[str]) -> None:
        """Two such columns would be compared with each other as text, where 9 is above 10."""
        for part in _parts(self.expression):
            names = set(_columns_given_to(part)) & numbers_as_text
            if len(names) > 1:
                raise InputError(
                    f"--where {self.text!r} uses {listing(sorted(names))} as text, though they hold numbers, and "
                    "compares them with each other. Say what you mean with CAST(... AS DOUBLE) or CAST(... AS TEXT)."
                )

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
                require_column(schema, name, "--where")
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


def _number_like(sheet: Sheet, names: list[str]) -> list[str]:
    return [name for name in names if csv_cells.could_be_numbers(sheet.first_cells(name))]


def _parts(expression: pl.Expr) -> Iterator[pl.Expr]:
    yield expression
    for operand in expression.meta.pop():
        yield from _parts(operand)


def _columns_given_to(part: pl.Expr) -> list[str]:
    return [operand.meta.output_name() for operand in part.meta.pop() if operand.meta.is_column()]


def _used_as_text(expression: pl.Expr, schema: Schema) -> set[str]:
    """The columns that are made into text, as by `COALESCE(zip, '')`. Polars would turn 01001 into '1001.0' there."""
    names = set()
    for part in _parts(expression):
        with suppress(pl.exceptions.PolarsError):
            if pl.LazyFrame(schema=dict(schema)).select(part).collect_schema().dtypes() == [pl.String]:
                names.update(_columns_given_to(part))
    return names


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
