"""Tables, messages and progress for a terminal. Whatever comes from the data is shown as plain text."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from polars_calib import Fit
from polars_calib.storage.fits import raked_groups, targeted_classes
from polars_calib.text import counted, printable

CLEAR_LINE = "\r\x1b[K"
MOST_ROWS = 200
MOST_SHARES = 24
LABEL_WIDTH = 24
PADDING = 3  # between two columns


def cell(value: Any) -> str:
    if value is None:
        return "null"
    if not isinstance(value, float):
        return printable(str(value))
    if 1e6 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.6g}"


def show(table: pl.DataFrame, labels: Sequence[str]) -> None:
    """Print a table within the terminal's width: on its side if it is short, else in parts that repeat the labels."""
    console = Console(highlight=False)
    columns = [[printable(column.name), *map(cell, column)] for column in table.head(MOST_ROWS)]
    label_count = len(labels)
    is_short_and_wide = 0 < table.height <= 4 and table.width > 8
    if is_short_and_wide:
        columns = [list(row) for row in zip(*columns, strict=True)]
        label_count = 1

    label_columns = columns[:label_count]
    labels_width = sum(min(_width(column), LABEL_WIDTH + PADDING) for column in label_columns)
    for part in _parts(columns[label_count:], room=console.width - labels_width):
        console.print(_table([*label_columns, *part], label_count))
    if table.height > MOST_ROWS:
        console.print(f"These are the first {MOST_ROWS} of {table.height:,} rows. Use --output to get them all.")


def _width(column: list[str]) -> int:
    return max(map(len, column)) + PADDING


def _parts(columns: list[list[str]], *, room: int) -> list[list[list[str]]]:
    """The columns in runs that each fit the room."""
    parts: list[list[list[str]]] = [[]]
    used = 0
    for column in columns:
        if used and used + _width(column) > room:
            parts.append([])
            used = 0
        parts[-1].append(column)
        used += _width(column)
    return parts


def _table(columns: list[list[str]], label_count: int) -> Any:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for place, column in enumerate(columns):
        justify: Any = "left" if place < label_count else "right"
        table.add_column(Text(column[0]), justify=justify, overflow="fold", max_width=LABEL_WIDTH + 4)
    bodies = [column[1:] for column in columns]
    for row in zip(*bodies, strict=True):
        table.add_row(*map(Text, row))
    return table


def show_rake(fit: Fit) -> None:
    """The shares before and after beside the targets: by group, or over all groups if there are many."""
    for place, by in enumerate(fit.margins):
        groups = raked_groups(fit, place).height
        classes = len(targeted_classes(fit))
        pooled = bool(by) and groups * classes > MOST_SHARES
        if pooled:
            print(f"Shares over {groups:,} groups by {printable(', '.join(by))}:")
        shares = fit.shares(place, pooled=pooled)
        if by and not pooled:
            show(shares, ["group", "class"])
        else:
            show(shares.drop("group"), ["class"])
    largest_gap = fit.diagnostics["gap"].to_numpy().max(initial=0)
    print(f"The largest gap to a target, relative to it, is {largest_gap:.1e}.")


def show_weights(fit: Fit) -> None:
    """The balance, by group or over all groups if there are many, and then each group's design effect."""
    shares, groups = fit.shares(), fit.options["by"]
    if groups and shares.height > MOST_SHARES:
        print(f"Shares over {fit.diagnostics.height:,} groups by {printable(', '.join(groups))}:")
        shares = fit.shares(pooled=True)
    if shares["group"].n_unique() == 1:
        shares = shares.drop("group")
    show(shares, shares.columns[:-3])
    show(fit.diagnostics, groups)


def show_skipped(counts: Mapping[str, int]) -> None:
    parts = [f"{counted(count, 'row')} {reason}" for reason, count in counts.items() if count]
    if parts:
        print(f"Left unchanged: {'; '.join(parts)}.")


def complain(message: str) -> None:
    print("\n".join(map(printable, message.splitlines())), file=sys.stderr, flush=True)


class _Progress(logging.Handler):
    """Rewrites one line with the current stage and, after it, how far its pass has come. Warnings wait."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self._stage = ""

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.levelno >= logging.WARNING:
            self.warnings.append(line)
            return
        if record.levelno < logging.INFO:
            line = f"{self._stage}, {line}"
        else:
            self._stage = line
        print(CLEAR_LINE + line[:78], end="", file=sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[list[str]]:
    """Gives a list that gathers the library's warnings, for the command's summary."""
    log = logging.getLogger("polars_calib")
    handler = _Progress()
    is_watched = sys.stderr.isatty()
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if is_watched else logging.WARNING)
    try:
        log.info("reading")
        yield handler.warnings
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        if is_watched:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)


def show_lines(lines: Sequence[str]) -> None:
    for line in lines:
        print(printable(line))
