"""Turns the text of CSV cells into numbers and dates."""

import re
from dataclasses import dataclass

import polars as pl

from polars_calib import InputError
from polars_calib.text import MISSING_SPELLINGS, listing

FIRST_LOOK = 100  # cells
NEARLY_ALL = 0.9  # if this share of the cells are numbers or dates, the others are mistakes
_TRUTH = {"TRUE": "1", "FALSE": "0"}
_ZONED_DATETIME = r"^\d{4}-\d\d-\d\d[ T][\d:.]+(Z|[-+][\d:]+)$"
_END_OR_TIME = r"($|,?[ T]\d\d?:\d\d)"
_SORTABLE_DATE = r"\d{4}-\d\d-\d\d"
_DATE_FORMS = [
    _SORTABLE_DATE,
    r"(19|20)\d\d[-/]\d\d?[-/]\d\d?",
    r"(\d\d?[-/. ]\w+|[A-Za-z]+ \d\d?,)[-/. ](19|20)\d\d",
    r"[0-3]?\d[-/]([0-3]?\d|[A-Za-z]{3})[-/]\d\d",
    r"((19|20)\d\d|[0-3]\d)\.[01]\d\.\d\d",  # with leading zeros, so that a version such as 1.2.30 is no date
]
_CODE = r"^(0\d|\d{16})"  # as a number, it would lose a leading zero or its last digits
_THOUSANDS = re.compile(r"[-+]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?")


def stripped(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().replace("", None)


def without_missing(text: pl.Series) -> pl.Series:
    """The stripped text, with null for each way to write a missing value."""
    text = text.str.strip_chars()
    is_missing = text.str.to_uppercase().is_in(MISSING_SPELLINGS)
    return text.set(is_missing.fill_null(False), None)


def has_numbers(text: pl.Series) -> bool:
    """Whether any cell is meant as a number, even if it is badly written."""
    return text.str.contains(r"^[\s\d.,%+eE\u2212-]*\d[\s.,%]*$").any()


def could_be_numbers(text: pl.Series) -> bool:
    """Whether some cell reads as a number, or no cell has a value."""
    values = without_missing(text).drop_nulls()
    numbers = _plain_numbers(values).cast(pl.Float64, strict=False)
    return values.is_empty() or numbers.is_finite().any()


def are_truth_values(text: pl.Series) -> bool:
    """Whether the cells are the words TRUE and FALSE, as opposed to numbers."""
    values = without_missing(text).drop_nulls()
    return not values.is_empty() and values.str.to_uppercase().is_in(list(_TRUTH)).all()


def flag_or_date_type(text: pl.Series) -> pl.DataType | None:
    """What the cells can be besides numbers or text."""
    values = without_missing(text).drop_nulls()
    if _plain_numbers(values).is_in(list(_TRUTH.values())).all():
        return pl.Boolean()
    if _is_date(values).any():
        return _date_or_datetime(values)
    return None


def ordered_type(text: pl.Series) -> pl.DataType | None:
    """Float64, Date or Datetime, if nearly all the cells look like that."""
    values = without_missing(text).drop_nulls()
    if _is_number(values).sum() > NEARLY_ALL * len(values):
        return None if values.str.contains(_CODE).any() else pl.Float64()
    if _is_date(values).sum() <= NEARLY_ALL * len(values):
        return None
    if values.str.contains(_ZONED_DATETIME).all():
        return pl.Datetime(time_zone="UTC")
    return _date_or_datetime(values)


def unsortable_dates(text: pl.Series, *, numbers_too: bool) -> pl.Series:
    """The dates whose order as text is not their order in time. A spreadsheet may save a date as a number of days."""
    values = without_missing(text).drop_nulls()
    is_date = _is_date(values) | (_is_number(values) & numbers_too)
    return values.filter(is_date & ~values.str.contains(f"^{_SORTABLE_DATE}"))


def _is_number(text: pl.Series) -> pl.Series:
    """Numbers with thousands separators count, so that an error can ask to remove those."""
    is_plain = _plain_numbers(text).cast(pl.Float64, strict=False).is_not_null()
    return (is_plain | text.str.contains(f"^{_THOUSANDS.pattern}$")) & text.str.contains(r"\d")


def _is_date(text: pl.Series) -> pl.Series:
    """Dates count in any form, so that an error can ask for ours."""
    return text.str.contains(f"^({'|'.join(_DATE_FORMS)}){_END_OR_TIME}")


def _date_or_datetime(text: pl.Series) -> pl.DataType:
    if text.str.contains(":", literal=True).any():
        return pl.Datetime()
    return pl.Date()


def survives(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Whether all the cells can be numbers that stay distinct, and give the same text when they are written."""
    number = text.cast(dtype, strict=False)
    is_same = number.cast(pl.String).eq_missing(text)
    is_ordinary = number.is_finite() & (text != "-0.0")
    return (is_same & is_ordinary.fill_null(True)).all() & text.is_not_null().any()


def find_decimal_mark(numbers: pl.Series, separator: str) -> str | None:
    """The mark that one of these numbers shows beyond doubt. Without one, semicolons leave it open."""
    numbers = numbers.str.strip_chars()
    for mark in ",.":
        has_mark = numbers.str.contains(rf"^[-+]?\d*[{mark}]\d+([eE].*| ?%)?$")
        if (has_mark & ~_may_be_thousands(numbers, mark)).any():
            return mark
    if separator == ";":
        return None
    return "."


def _may_be_thousands(text: pl.Series, marks: str) -> pl.Series:
    return text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{marks}]\d{{3}}%?$")


def _has_few_words(text: pl.Series) -> bool:
    """Such as TRUE and FALSE, so that it pays to read each just once."""
    return 0 < text.head(FIRST_LOOK).n_unique() < FIRST_LOOK / 10


def _year_first(text: pl.Series) -> pl.Series:
    """Null for any other date. Polars would take 01/02/2024 for 1 February, and 05-01-24 for a day in the year 5."""
    lacks_year = ~text.str.contains(r"^\d{4}")
    return text.set(lacks_year.fill_null(False), None)


def _plain_numbers(text: pl.Series) -> pl.Series:
    """Numbers as spreadsheets write them, in the form that Polars reads."""
    text = text.str.to_uppercase().replace(_TRUTH)
    text = text.str.replace(r"\s*%$", "e-2")
    text = text.str.replace("\u2212", "-")
    return text.str.replace(",", ".", literal=True)


@dataclass(frozen=True, kw_only=True)
class CellParser:
    """Parses one column, and refuses a cell that it cannot read for sure."""

    source: str
    column: str
    dtype: pl.DataType
    decimal_mark: str | None

    def __post_init__(self) -> None:
        if self.dtype.is_nested() or self.dtype == pl.Duration:
            raise InputError(f"The key column {self.column!r} has type {self.dtype}, which a CSV file cannot hold.")

    def __call__(self, text: pl.Series) -> pl.Series:
        if self.dtype in (pl.String, pl.Binary):
            return stripped(text).cast(self.dtype)
        if self.dtype.is_numeric() and self.decimal_mark == ".":
            quick = text.cast(self.dtype, strict=False)
            if quick.null_count() == text.null_count():
                return quick
        if _has_few_words(text):
            distinct = text.unique(maintain_order=True)
            return text.replace_strict(distinct, self._parse_or_refuse(distinct), return_dtype=self.dtype)
        return self._parse_or_refuse(text)

    def _parse_or_refuse(self, text: pl.Series) -> pl.Series:
        text = without_missing(text)
        try:
            parsed = self._parse(text)
        except pl.exceptions.ComputeError as error:
            if "appropriate format" not in str(error):
                raise
            raise self._unreadable(text.drop_nulls().head(1)) from None  # Polars takes the form of times from this cell
        unread = text.filter(parsed.is_null() & text.is_not_null())
        if not unread.is_empty():
            raise self._unreadable(unread.unique(maintain_order=True))
        return parsed

    def _parse(self, text: pl.Series) -> pl.Series:
        if self.dtype == pl.Date:
            return _year_first(text).str.to_date("%F", strict=False)
        if isinstance(self.dtype, pl.Datetime):
            return self._parse_datetimes(text, self.dtype)
        if self.dtype == pl.Time:
            return text.str.to_time(strict=False)
        self._require_unambiguous(text)
        plain = _plain_numbers(text)
        if self.dtype == pl.Boolean:
            return plain.replace_strict({"1": True, "0": False}, default=None)
        if self.dtype.is_integer():
            plain = plain.str.replace(r"\.0*$", "")
        return plain.cast(self.dtype, strict=False)

    def _parse_datetimes(self, text: pl.Series, dtype: pl.Datetime) -> pl.Series:
        parsed = _year_first(text).str.strptime(dtype, strict=False)
        if parsed.dtype != dtype:
            example = text.drop_nulls().first()  # Polars takes the form of times from this cell
            raise InputError(
                f"Column {self.column!r} of {self.source} has {example!r}, but must match times that have no time "
                "zone. Write them without one, as 2024-11-05 18:30:00."
            )
        return parsed

    def _require_unambiguous(self, text: pl.Series) -> None:
        other_marks = {".": ",", ",": ".", None: ".,"}[self.decimal_mark]
        doubtful = text.filter(_may_be_thousands(text, other_marks))
        if not doubtful.is_empty():
            raise InputError(
                f"Column {self.column!r} of {self.source} has {doubtful[0]!r}, which is ambiguous: it may be a decimal "
                "or have a thousands separator. Save the numbers without thousands separators and with one decimal "
                "mark."
            )

    def _unreadable(self, cells: pl.Series) -> InputError:
        kind = f"values of type {self.dtype}"
        if self.dtype.is_float():
            kind = "numbers"
        advice = "Fix those cells, or leave them empty."
        if self.dtype == pl.Date:
            advice = "Write dates as 2024-11-05."
        elif isinstance(self.dtype, pl.Datetime):
            advice = "Write dates as 2024-11-05 18:30:00."
            if self.dtype.time_zone:
                advice += " If a clock change repeats one of the times, give each time its offset, such as +02:00."
        elif any(_THOUSANDS.fullmatch(cell) for cell in cells.head(100)):
            advice = "Remove the thousands separators."
        return InputError(
            f"Column {self.column!r} of {self.source} must hold {kind}, but has {listing(cells)}. {advice}"
        )
