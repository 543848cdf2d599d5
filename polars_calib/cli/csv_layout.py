"""Finds a CSV file's separator and header in its first lines."""

import codecs
import csv
import io
import itertools
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import polars as pl

from polars_calib import InputError
from polars_calib.frames import frame_of
from polars_calib.storage.publishing import read_bytes
from polars_calib.text import listing, repeated

SAMPLE_BYTES = 1 << 20
SAMPLE_ROWS = 1000
SEPARATORS = ";\t|,"  # a tie goes to the earlier one, since commas may be decimal marks
SAVE_AS_UTF8 = 'Save it as "CSV UTF-8".'


@dataclass(frozen=True, kw_only=True)
class CsvLayout:
    path: str
    separator: str
    line_end: str
    header_line: int  # on which the header ends, counted from 1
    sample: pl.DataFrame  # the first rows as text, under the header's names


class _Row(NamedTuple):
    cells: list[str]
    end: int  # how many characters of the file have been read after it


def find_layout(path: str) -> CsvLayout:
    head = _read_head(path)
    separator = max(SEPARATORS, key=partial(_regularity, head))
    rows = _filled_rows(head, separator)
    if not rows:
        raise InputError(f"{path} is empty.")
    header = _find_header(rows)

    # A line break of the other kind, in a quoted name, ends no line for Polars.
    line_end = "\n"
    if "\r" in head and "\n" not in head:
        line_end = "\r"
    header_line = head.count(line_end, 0, header.end)
    if head[header.end - 1] not in "\r\n":
        header_line += 1
    elif head[header.end - 1] != line_end:
        raise InputError(f"{path} mixes line endings: its header ends in a lone CR. Save it with one kind.")

    names = [_column_name(cell, place) for place, cell in enumerate(header.cells)]
    if repeats := repeated(names):
        raise InputError(f"The header of {path}, on line {header_line}, has {listing(repeats)} more than once.")
    below = [row.cells for row in rows if row.end > header.end and len(row.cells) == len(names)]
    sample = _as_frame(names, below)
    return CsvLayout(path=path, separator=separator, line_end=line_end, header_line=header_line, sample=sample)


def _read_head(path: str) -> str:
    """The file's first whole lines."""
    start = read_bytes(path, SAMPLE_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not in the UTF-8 encoding ({error}). {SAVE_AS_UTF8}") from error
    if "\0" in text:
        raise InputError(f"{path} is not text in the UTF-8 encoding: it holds NUL bytes. {SAVE_AS_UTF8}")
    if len(start) < SAMPLE_BYTES:
        return text
    last_break = text.rfind("\n")
    if last_break < 0:
        last_break = text.rfind("\r")
    return text[: last_break + 1]


def _filled_rows(head: str, separator: str) -> list[_Row]:
    csv.field_size_limit(SAMPLE_BYTES)  # an unclosed quote makes one cell of the rest, and is reported later
    stream = io.StringIO(head, newline="")
    reader = csv.reader(stream, delimiter=separator)
    rows = (_Row(cells, stream.tell()) for cells in reader if _count_filled(cells))
    return list(itertools.islice(rows, SAMPLE_ROWS))


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(head: str, separator: str) -> int:
    """How many rows this separator splits into the same number of cells."""
    widths = Counter(len(row.cells) for row in _filled_rows(head, separator))
    del widths[1]
    return max(widths.values(), default=0)


def _find_header(rows: list[_Row]) -> _Row:
    """Titles and notes above the header fill fewer cells than the table does."""
    widths = Counter(len(row.cells) for row in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    most_filled = max(_count_filled(row.cells) for row in rows if len(row.cells) == usual_width)

    def could_be_header(row: _Row) -> bool:
        filled = 1 + _count_filled(row.cells[1:])  # pandas leaves the index's name empty
        return len(row.cells) >= usual_width - 1 and filled > most_filled / 2

    return next(filter(could_be_header, rows))


def _column_name(cell: str, place: int) -> str:
    name = cell.strip()
    if name or place == 0:
        return name
    return f"unnamed_{place + 1}"


def _as_frame(names: list[str], rows: list[list[str]]) -> pl.DataFrame:
    columns = []
    for place, name in enumerate(names):
        cells = [row[place] or None for row in rows]
        columns.append(pl.Series(name, cells, dtype=pl.String))
    return frame_of(columns)
