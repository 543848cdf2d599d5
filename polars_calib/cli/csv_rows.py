"""Reads a CSV file's rows as text, after checking their shape. Polars alone would pad a short row with nulls."""

import json
import re
import tempfile
from collections.abc import Iterator

import polars as pl

from polars_calib import InputError
from polars_calib.cli.csv_layout import SAVE_AS_UTF8, CsvLayout

_QUOTING = 'Put such a cell in quotes and double the quotes in it, as in "5"" pipe".'


def scan_text(layout: CsvLayout) -> pl.LazyFrame:
    """The rows below the header, less the blank ones."""
    checker = _ShapeChecker(layout)
    checker.check_file()
    rows = pl.scan_csv(
        layout.path,
        has_header=False,
        schema=layout.sample.schema,
        separator=layout.separator,
        eol_char=layout.line_end,
        skip_lines=checker.lines_above_rows,
        glob=False,
        raise_if_empty=False,
        truncate_ragged_lines=True,  # only blank rows can still be ragged
    )
    if checker.saw_blank_rows:
        return rows.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))
    return rows


def _unusual_lines(layout: CsvLayout) -> pl.LazyFrame:
    """The numbered lines that are not plainly one whole row. Most files have none, which keeps the check fast."""
    lines = pl.scan_csv(
        layout.path,
        has_header=False,
        schema={"line": pl.String},
        separator="\0",
        quote_char=None,
        eol_char=layout.line_end,
        skip_lines=layout.header_line,
        glob=False,
        raise_if_empty=False,
    )
    line = pl.col("line").fill_null("")
    separator = re.escape(layout.separator).replace("\\\t", "\t")
    cell = f'(?:[^"\r{separator}]*|"(?:[^"]|"")*")'
    has_quotes_or_cr = line.str.contains('["\r]')
    row_pattern = f"^{cell}(?:{separator}{cell})*$"
    # Polars skips a branch that no row takes, so most files are spared these two searches.
    is_well_quoted = pl.when(has_quotes_or_cr).then(line.str.contains(row_pattern)).otherwise(True)
    unquoted = pl.when(has_quotes_or_cr).then(line.str.replace_all('"[^"]*"', "")).otherwise(line)
    separators = unquoted.str.count_matches(layout.separator, literal=True)
    is_filled = line.str.contains(rf'[^\s"{separator}]')
    is_whole_row = is_well_quoted & is_filled & (separators == layout.sample.width - 1)
    numbered = lines.with_row_index("number", offset=layout.header_line + 1)
    return numbered.filter(~is_whole_row).select("number", line)


def _in_order(lines: pl.LazyFrame) -> Iterator[tuple[int, str]]:
    """They go through a file, since every line is unusual if each row has a cell with a line break."""
    with tempfile.TemporaryFile() as spool:
        lines.sink_ndjson(spool, engine="streaming")
        spool.seek(0)
        for record in map(json.loads, spool):
            yield record["number"], record["line"]


class _ShapeChecker:
    """Judges the unusual lines in order: blank rows, the parts of rows that span lines, and faults."""

    def __init__(self, layout: CsvLayout) -> None:
        self.saw_blank_rows = False
        self.lines_above_rows = layout.header_line  # Polars takes the table's width from the first line that it reads
        self._layout = layout
        self._row_start = 0  # the line on which the current row began
        self._cells_so_far = 0
        self._in_quotes = False

        separator = re.escape(layout.separator)
        open_cell = '"(?:[^"]|"")*+'
        cell = f'(?:{open_cell}"|(?!")[^\r{separator}]*+)'
        self._cell_and_separator = re.compile(cell + separator)
        self._line = re.compile(f"(?P<before>(?:{cell}{separator})*+)(?:{cell}|(?P<open>{open_cell}))")
        self._blank = re.compile(rf'(?:"\s*"|[\s{separator}])*+')

    def check_file(self) -> None:
        try:
            for number, line in _in_order(_unusual_lines(self._layout)):
                self._check_line(number, line)
        except pl.exceptions.ComputeError as error:
            cause = str(error).splitlines()[0]
            if "utf-8" not in cause.lower() and "more fields" not in cause:  # the second is a NUL byte
                raise
            path = self._layout.path
            raise InputError(f"{path} is not text in the UTF-8 encoding. {SAVE_AS_UTF8}") from error
        if self._in_quotes:
            raise self._fault(f"opens a quote that is never closed. {_QUOTING}")

    def _check_line(self, number: int, line: str) -> None:
        if self._in_quotes:
            self._check_cells('"' + line)
        elif self._blank.fullmatch(line):
            self._note_blank_row(number)
        else:
            self._row_start = number
            self._cells_so_far = 0
            self._check_cells(line)

    def _note_blank_row(self, number: int) -> None:
        if number == self.lines_above_rows + 1:
            self.lines_above_rows = number
        else:
            self.saw_blank_rows = True

    def _check_cells(self, line: str) -> None:
        parts = self._line.fullmatch(line)
        if parts is None and '"' not in line:
            raise self._fault("has a lone CR outside quotes. Save the file with one kind of line ending.")
        self._in_quotes = line.count('"') % 2 == 1
        if parts is None or self._in_quotes != bool(parts["open"]):
            raise self._fault(f'has a stray quote ("). {_QUOTING}')
        self._cells_so_far += len(self._cell_and_separator.findall(parts["before"]))
        if not self._in_quotes:
            self._require_width(self._cells_so_far + 1)

    def _require_width(self, cells: int) -> None:
        width = self._layout.sample.width
        if cells < width:
            raise self._fault(
                f"has fewer cells than the header: {cells} of {width}. "
                "Give each missing value an empty cell, or remove the line if it is a note."
            )
        if cells > width:
            raise self._fault(
                f"has more cells than the header: {cells} for {width}. Quote the cells that contain the separator."
            )

    def _fault(self, complaint: str) -> InputError:
        return InputError(f"The row on line {self._row_start} of {self._layout.path} {complaint}")
