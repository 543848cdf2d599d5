"""`--where`: a SQL condition that picks the rows to read."""

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from polars_calib import InputError, Partitions
from polars_calib.cli import csv_cells
from polars_calib.cli.columns import require_column
from polars_calib.cli.spreadsheets import UNCHANGED, Conversion, Sheet, as_read
from polars_calib.cli.total_rows import TotalRow
from polars_calib.frames import Schema, has_rows
from polars_calib.text import listing

EXACT_INTEGERS = 2.0**53  # from here on, neighbouring whole numbers share a float
_QUOTED_DATE = re.compile(r"'\d{4}-\d\d-\d\d")


@dataclass(frozen=True, eq=False)
class Condition:
    text: str
    expression: pl.Expr

    @classmethod
    def parse(cls, text: str) -> Condition:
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
        self._require_rows(found=has_rows(kept))
        return kept

    def filter_partitions(self, rows: Partitions) -> Partitions:
        self._require_fit(rows.schema)
        kept = rows.filter(self.expression)
        self._require_rows(found=not kept.is_empty())
        return kept

    def filter_sheet(self, sheet: Sheet) -> Sheet:
        """The rows stay text, so a cell that only the command computes on is never parsed if its row is left out."""
        spelt = sheet.spelt_as(self.columns)
        self._require_columns(spelt.sample.schema)
        types = self._column_types(spelt)
        self._require_sortable_dates(spelt, [name for name, dtype in types.items() if dtype == pl.String])
        numbers = [name for name, dtype in types.items() if dtype.is_numeric()]
        bystanders = _number_like(spelt, [name for name in spelt.columns if name not in self.columns])
        # The other columns may show the decimal mark.
        with_bystanders = spelt.conversions(numbers=[*numbers, *bystanders], keys=types)
        conversions = {name: with_bystanders[name] for name in self.columns}
        for name in numbers:
            conversions[name] = replace(conversions[name], parse=partial(_exact_numbers, name, conversions[name]))
        parsed = spelt.scan(conversions, copies=dict.fromkeys(self.columns, UNCHANGED))
        kept = as_read(self.filter_frame(parsed))
        own_names = dict(zip(spelt.columns, sheet.columns, strict=True))
        return replace(sheet, text=kept.rename(own_names))

    def _column_types(self, sheet: Sheet) -> dict[str, pl.DataType]:
        """A column with numbers is compared as numbers, unless the condition uses it as text: `zip = '01001'`."""
        labelled = {row.column.casefold() for row in sheet.total_rows if self.decides_on(row)}
        likely = _number_like(sheet, [name for name in self.columns if name.casefold() not in labelled])
        as_text = dict.fromkeys(self.columns, pl.String())
        used_as_text = _used_as_text(self.expression, as_text | _as_numbers(likely))
        preferred = [name for name in likely if name not in used_as_text]
        for guess in _type_guesses(sheet, self.columns, preferred):
            if self._misfit(as_text | guess) is None:
                self._require_one_use(set(likely) - set(guess))
                return as_text | guess
        return as_text | _as_numbers(likely)

    def _require_one_use(self, numbers_as_text: set[str]) -> None:
        """Two such columns would be compared with each other as text, where 9 is above 10."""
        for part in _parts(self.expression):
            names = set(_columns_given_to(part)) & numbers_as_text
            if len(names) > 1:
                raise InputError(
                    f"--where {self.text!r} uses {listing(sorted(names))} as text, though they hold numbers, and "
                    "compares them with each other. Say what you mean with CAST(... AS DOUBLE) or CAST(... AS TEXT)."
                )

    def _require_sortable_dates(self, sheet: Sheet, texts: list[str]) -> None:
        """As text, 7 Dec 2023 comes after 5 Jan 2024, and neither equals '2024-01-05'."""
        ordered = _columns_of_parts(self.expression, _is_ordering)
        dated = _columns_of_parts(self.expression, _has_quoted_date)
        for name in [name for name in texts if name in ordered | dated]:
            dates = csv_cells.unsortable_dates(sheet.first_cells(name), numbers_too=name in dated)
            if not dates.is_empty():
                raise InputError(
                    f"--where {self.text!r} would compare the dates in column {name!r} as text, which goes wrong for "
                    f"{dates[0]!r}. Write dates as 2024-11-05."
                )

    def _misfit(self, schema: Schema) -> str | None:
        """Why the condition cannot be worked out on columns of these types, if it cannot."""
        try:
            one_null_row = pl.DataFrame(schema=dict(schema)).clear(1)  # without a row, `NOT` passes for any type
            one_null_row.filter(self.expression)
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


def _type_guesses(sheet: Sheet, names: list[str], numbers: list[str]) -> Iterator[dict[str, pl.DataType]]:
    """Types for the columns that are not text, the likeliest first. Flags and dates are parsed only if need be."""
    found = {name: csv_cells.flag_or_date_type(sheet.first_cells(name)) for name in names}
    flags_and_dates = {name: dtype for name, dtype in found.items() if dtype is not None}
    for parsed in reversed(list(_largest_first(list(flags_and_dates)))):
        for some_numbers in _largest_first([name for name in numbers if name not in parsed]):
            yield _as_numbers(some_numbers) | {name: flags_and_dates[name] for name in parsed}
    yield from map(_as_numbers, _largest_first(names))  # the error then shows the cells that are no numbers


def _as_numbers(names: list[str]) -> dict[str, pl.DataType]:
    return dict.fromkeys(names, pl.Float64())


def _number_like(sheet: Sheet, names: list[str]) -> list[str]:
    return [name for name in names if csv_cells.could_be_numbers(sheet.first_cells(name))]


def _parts(expression: pl.Expr) -> Iterator[pl.Expr]:
    yield expression
    for operand in expression.meta.pop():
        yield from _parts(operand)


def _columns_given_to(part: pl.Expr) -> list[str]:
    return [operand.meta.output_name() for operand in part.meta.pop() if operand.meta.is_column()]


def _columns_of_parts(expression: pl.Expr, is_wanted: Callable[[pl.Expr], bool]) -> set[str]:
    return {name for part in _parts(expression) if is_wanted(part) for name in _columns_given_to(part)}


def _has_quoted_date(part: pl.Expr) -> bool:
    values = [pl.select(operand).rows() for operand in part.meta.pop() if operand.meta.is_literal()]
    return _QUOTED_DATE.search(repr(values)) is not None


def _is_ordering(part: pl.Expr) -> bool:
    """Whether it is <, <=, > or >=. Polars turns BETWEEN into two of those."""
    comparisons = (operator.lt, operator.le, operator.gt, operator.ge)
    pairs = itertools.permutations(part.meta.pop(), 2)
    return any(part.meta.eq(compare(*pair)) for pair in pairs for compare in comparisons)


def _used_as_text(expression: pl.Expr, schema: Schema) -> set[str]:
    """The columns that are made into text, as by `COALESCE(zip, '')`. Polars would turn 01001 into '1001.0' there."""

    def gives_text(part: pl.Expr) -> bool:
        try:
            return pl.LazyFrame(schema=dict(schema)).select(part).collect_schema().dtypes() == [pl.String]
        except pl.exceptions.PolarsError:
            return False

    return _columns_of_parts(expression, gives_text)


def _largest_first(names: list[str]) -> Iterator[list[str]]:
    """Every subset of the names."""
    for size in range(len(names), -1, -1):
        yield from map(list, itertools.combinations(names, size))


def _exact_numbers(name: str, conversion: Conversion, text: pl.Series) -> pl.Series:
    numbers = conversion.parse(text)
    large = text.filter(numbers.abs() >= EXACT_INTEGERS)
    identifiers = large.filter(large.str.contains(r"^\s*-?\d+\s*$"))
    if not identifiers.is_empty():
        raise InputError(
            f"Column {name!r} has {identifiers[0]!r}, which has too many digits for --where to compare as a number. "
            "Compare it with text in single quotes."
        )
    return numbers
