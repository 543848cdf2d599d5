"""CSV files as people really save them. Every column is read as text, and only those we compute on are parsed."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import TEXT, frame_of, literal, nameless
from polars_calib.storage.datasets import list_files
from polars_calib.storage.publishing import read_bytes
from polars_calib.text import listing

SAMPLE_BYTES = 1 << 20
MISSING = ["", "NA", "N/A", "#N/A", "NULL", "NONE"]
_TRUTH = {"TRUE": "1", "FALSE": "0"}
_GROUPED = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}%%?$"  # reads as a decimal and as thousands alike


@dataclass(frozen=True)
class Sheet:
    """A CSV file, or several alike, whose layout has been worked out from its first lines."""

    source: str
    text: pl.LazyFrame
    sample: pl.DataFrame
    separator: str

    @classmethod
    def open(cls, source: str) -> "Sheet":
        first, *others = map(cls._open_file, list_files(source))
        for other in others:
            if set(other.sample.columns) != set(first.sample.columns) or other.separator != first.separator:
                raise InputError(f"{first.source} and {other.source} differ in their columns or separator.")
        text = pl.concat([first.text, *(other.text for other in others)], how="diagonal")
        return cls(source, text, first.sample, first.separator)

    @classmethod
    def _open_file(cls, path: str) -> "Sheet":
        head = _head(path)
        separator = max(";\t|,", key=partial(_regularity, head))
        names, lines, rows = _layout(path, head, separator)
        eol, schema = "\r" if "\r" in head and "\n" not in head else "\n", dict.fromkeys(names, pl.String())
        text = pl.scan_csv(
            path,
            has_header=False,
            schema=schema,
            separator=separator,
            eol_char=eol,
            skip_lines=lines,
            glob=False,
            raise_if_empty=False,
            missing_columns="insert",
        )
        sample = frame_of(
            pl.Series(name, [(row[j:] or [""])[0] or None for row in rows], pl.String) for j, name in enumerate(names)
        )
        return cls(path, text, sample, separator)

    def spelt_as(self, names: Collection[str]) -> "Sheet":
        """The sheet with those columns renamed that differ from one of `names` by letter case alone."""
        ours, theirs = (
            {name for name in one if name not in other}
            for one, other in [(self.sample.columns, names), (names, self.sample.columns)]
        )
        pairs = [(old, new) for old in ours for new in theirs if old.casefold() == new.casefold()]
        renames = {old: new for old, new in pairs if sum(old == a or new == b for a, b in pairs) == 1}
        return replace(self, text=self.text.rename(renames), sample=self.sample.rename(renames))

    def is_remark(self, name: str) -> bool:
        """Whether no cell of the column's sample is a number."""
        return not nameless(self.sample[name]).str.contains(r"^[\s\d.,%+eE-]*\d[\s.,%]*$").any()

    def scan(
        self, numbers: Collection[str], keys: Mapping[str, pl.DataType | None], others: Collection[str] = ()
    ) -> pl.LazyFrame:
        """Parse `numbers` and typed `keys`. Other keys and `others` become numbers only if that loses nothing."""
        present = self.sample.columns
        types = self._lossless([name for name in present if name in others or (name in keys and keys[name] is None)])
        plain = {name for name in types if name not in numbers}
        types |= {name: pl.Float64() for name in numbers if name in present and name not in types}
        for name in (name for name in present if name in keys and name not in types):
            types[name] = dtype if (dtype := keys[name]) is not None and not isinstance(dtype, TEXT) else pl.String()
        parser = _Parser(self.source, types, plain, self._decimal_mark([name for name in present if name in numbers]))
        return self.text.map_batches(
            parser, schema={name: types.get(name, pl.String()) for name in present}, streamable=True
        )

    def _lossless(self, names: list[str]) -> dict[str, pl.DataType]:
        def test(frame: pl.LazyFrame, candidates: list[tuple[str, pl.DataType]]) -> list[tuple[str, pl.DataType]]:
            checks = {str(place): _survives(literal(name), dtype) for place, (name, dtype) in enumerate(candidates)}
            return list(itertools.compress(candidates, frame.select(**checks).collect().row(0))) if checks else []

        candidates: list[tuple[str, pl.DataType]] = list(itertools.product(names, [pl.Float64(), pl.Int64()]))
        return dict(test(self.text, test(self.sample.lazy(), candidates)))

    def _decimal_mark(self, numbers: list[str]) -> str | None:
        """The mark that some number in the sample shows beyond doubt."""
        values = pl.concat([pl.Series(dtype=pl.String), *(self.sample[name] for name in numbers)]).str.strip_chars()
        for mark in ",.":
            if (
                values.str.contains(rf"^[-+]?\d*[{mark}]\d+([eE].*| ?%)?$") & ~values.str.contains(_GROUPED % mark)
            ).any():
                return mark
        return None if self.separator == ";" else "."


def _head(path: str) -> str:
    start = read_bytes(path, SAMPLE_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not in the UTF-8 encoding ({error}). Save it as "CSV UTF-8".') from error
    if "\0" in text:
        raise InputError(f'{path} is not text in the UTF-8 encoding: it holds NUL bytes. Save it as "CSV UTF-8".')
    return text if len(start) < SAMPLE_BYTES else text[: max(text.rfind("\n"), text.rfind("\r")) + 1]


def _rows(head: str, separator: str) -> list[tuple[int, list[str]]]:
    """The first rows, each with the number of the line on which it ends."""
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
    return [(reader.line_num, row) for row in itertools.islice(reader, 1000)]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _regularity(head: str, separator: str) -> int:
    """How many rows this separator splits into the same number of cells."""
    return max(Counter(len(row) for _, row in _rows(head, separator) if len(row) > 1).values(), default=0)


def _layout(path: str, head: str, separator: str) -> tuple[list[str], int, list[list[str]]]:
    """The header's names, its line, and the rows below. Titles and notes above it fill fewer cells than the table."""
    rows = _rows(head, separator)
    if not (widths := Counter(len(row) for _, row in rows if _filled(row))):
        raise InputError(f"{path} is empty.")
    width = max(widths, key=lambda width: (widths[width], width))
    most = max(_filled(row) for _, row in rows if len(row) == width)
    # pandas leaves the index's name empty, so the first cell always counts.
    line, header = next(
        (n, row)
        for n, row in rows
        if _filled(row) and len(row) >= width - 1 and _filled(["index", *row[1:]]) > most / 2
    )
    names = [cell.strip() for cell in header]
    names = [name or (f"unnamed_{place + 1}" if place else "") for place, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The header of {path}, on line {line}, has {listing(repeated)} more than once.")
    return names, line, [row for n, row in rows if n > line]


def _survives(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Whether writing the parsed values gives the same text."""
    number = text.cast(dtype, strict=False)
    written = number.cast(pl.String)
    same = written.eq_missing(text) | (written.eq_missing(text + ".0") if dtype.is_float() else False)
    return (same & number.is_finite().fill_null(True)).all() & text.is_not_null().any()


@dataclass(frozen=True)
class _Parser:
    source: str
    types: dict[str, pl.DataType]
    plain: set[str]  # columns that are known to cast without loss
    decimal_mark: str | None

    def __call__(self, batch: pl.DataFrame) -> pl.DataFrame:
        if (nameless(batch.to_series()).str.strip_chars().fill_null("") == "").any():
            batch = batch.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
        return frame_of(self._parse(c.name, nameless(c)).alias(c.name) if c.name in self.types else c for c in batch)

    def _parse(self, name: str, text: pl.Series) -> pl.Series:
        dtype = self.types[name]
        if dtype == pl.String:
            return text.str.strip_chars().replace("", None)
        if name in self.plain or (dtype.is_numeric() and self.decimal_mark == "."):
            quick = text.cast(dtype, strict=False)
            if quick.null_count() == text.null_count():
                return quick
        text = text.str.strip_chars()
        text = text.set(text.str.to_uppercase().is_in(MISSING).fill_null(False), None)
        if dtype.is_temporal():
            parsed = text.str.strptime(dtype, "%F" if dtype == pl.Date else None, strict=False)  # type: ignore[arg-type]
        else:
            parsed = self._number(name, text, dtype)
        if len(wrong := text.filter(parsed.is_null() & text.is_not_null()).unique(maintain_order=True)):
            grouped = any(re.fullmatch(r"[-+]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?", value) for value in wrong.head(100))
            advice = "Remove the thousands separators." if grouped else "Fix those cells, or leave them empty."
            kind = "numbers" if dtype.is_float() else f"values of type {dtype}"
            raise InputError(f"Column {name!r} of {self.source} must hold {kind}, but has {listing(wrong)}. {advice}")
        return parsed

    def _number(self, name: str, text: pl.Series, dtype: pl.DataType) -> pl.Series:
        marks = {".": ",", ",": ".", None: ".,"}[self.decimal_mark]
        if len(doubtful := text.filter(text.str.contains(_GROUPED % marks))):
            raise InputError(
                f"Column {name!r} of {self.source} has {doubtful[0]!r}, which is ambiguous: it may be a decimal or "
                "have a thousands separator. Save the numbers without thousands separators and with one decimal mark."
            )
        plain = text.str.to_uppercase().replace(_TRUTH).str.replace(r"\s*%$", "e-2").str.replace("\u2212", "-")
        plain = plain.str.replace(",", ".", literal=True)
        if dtype == pl.Boolean:
            return plain.replace_strict({"1": True, "0": False}, default=None)
        return (plain.str.replace(r"\.0*$", "") if dtype.is_integer() else plain).cast(dtype, strict=False)


def as_text_cells(table: pl.DataFrame) -> pl.DataFrame:
    """Keep a spreadsheet from running labels as formulas, by putting an apostrophe before them."""

    def defuse(text: pl.Series) -> pl.Series:
        risky = text.str.contains(r"^\s*[=+\-@]|^[\t\r]") & text.cast(pl.Float64, strict=False).is_null()
        return ("'" + text).zip_with(risky.fill_null(False), text)

    columns = [
        defuse(nameless(column).cast(pl.String)) if isinstance(column.dtype, TEXT) else column for column in table
    ]
    return frame_of(
        [column.alias(name) for column, name in zip(columns, defuse(pl.Series(table.columns)), strict=True)]
    )
