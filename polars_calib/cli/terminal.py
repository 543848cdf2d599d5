"""Tables, messages and progress for a terminal. Whatever comes from the data is shown as plain text."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl

from polars_calib import Fit
from polars_calib.text import printable

MOST_ROWS = 200
MOST_SHARES = 24
LABEL_WIDTH = 24


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    return "null" if value is None else printable(str(value))


def show(table: pl.DataFrame, labels: Sequence[str]) -> None:
    """Print a table within the terminal's width: on its side if it is short, else in parts that repeat the labels."""
    from rich.console import Console  # not at the top, to keep --help quick

    console = Console(highlight=False)
    columns = [[printable(column.name), *map(cell, column)] for column in table.head(MOST_ROWS)]
    fixed = len(labels)
    if 0 < table.height <= 4 and table.width > 8:
        columns, fixed = [list(row) for row in zip(*columns, strict=True)], 1
    widths = [max(map(len, column)) + 3 for column in columns]
    room = console.width - sum(min(width, LABEL_WIDTH + 3) for width in widths[:fixed])
    parts: list[list[int]] = [[]]
    for place in range(fixed, len(columns)):
        if parts[-1] and sum(widths[other] for other in parts[-1]) + widths[place] > room:
            parts.append([])
        parts[-1].append(place)
    for part in parts:
        console.print(_table([*columns[:fixed], *(columns[place] for place in part)], fixed))
    if table.height > MOST_ROWS:
        console.print(f"These are the first {MOST_ROWS} of {table.height:,} rows. Use --output to get them all.")


def _table(columns: list[list[str]], labels: int) -> Any:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for place, column in enumerate(columns):
        justify: Any = "left" if place < labels else "right"
        table.add_column(Text(column[0]), justify=justify, overflow="fold", max_width=LABEL_WIDTH + 4)
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    return table


def show_rake(fit: Fit) -> None:
    """The shares before and after beside the targets: by group, or over all groups if there are many."""
    for place, by in enumerate(fit.margins):
        shares = fit.shares(place)
        if by and shares.height > MOST_SHARES:
            print(f"Shares over {shares['group'].n_unique():,} groups by {printable(', '.join(by))}:")
            shares, by = fit.shares(place, pooled=True), []
        show(shares if by else shares.drop("group"), ["group", "class"] if by else ["class"])
    print(f"The largest gap to a target, relative to it, is {fit.diagnostics['gap'].max() or 0:.1e}.")  # type: ignore[str-bytes-safe]


def complain(message: str) -> None:
    print("\n".join(map(printable, message.splitlines())), file=sys.stderr, flush=True)


class _Progress(logging.Handler):
    """Rewrites one line with the current stage and, after it, how far its pass has come."""

    stage = ""

    def emit(self, record: logging.LogRecord) -> None:
        detail = f", {record.getMessage()}" if record.levelno < logging.INFO else ""
        self.stage = self.stage if detail else record.getMessage()
        print(f"\r\x1b[K{self.stage}{detail}"[:82], end="", file=sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    log, handler = logging.getLogger("polars_calib"), _Progress()
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        log.info("reading")
        yield
    finally:
        log.removeHandler(handler)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
