"""Finds a CSV file's row of totals, which could pass for data."""

import re
import shlex
from dataclasses import dataclass

import polars as pl

from polars_calib.frames import literal

_LABELS = ["total", "totals", "grand total", "sum"]


@dataclass(frozen=True, kw_only=True)
class TotalRow:
    """A first or last row with a label such as "Total", which occurs nowhere else in its column."""

    path: str
    end: str  # "first" or "last"
    column: str
    label: str
    cells: dict[str, str | None]

    def __str__(self) -> str:
        return f"The {self.end} row of {self.path} has {self.label!r} in column {self.column!r}"

    @property
    def sql_label(self) -> str:
        return f"'{self.label}'"

    def is_among(self, rows: pl.LazyFrame) -> bool:
        return _count(rows, self.column, self.label) > 0

    def advice(self) -> str:
        """Both conditions keep the rows in which the column is empty."""
        dropping = self._as_option(f"IS DISTINCT FROM {self.sql_label}")
        keeping = self._as_option(f"= {self.sql_label} OR TRUE")
        return f"Delete it, or leave it out with {dropping}. If it is data, keep it with {keeping}."

    def _as_option(self, test: str) -> str:
        if _is_plain_name(self.column):
            return f'--where "{self.column} {test}"'
        name = self.column.replace('"', '""')
        return "--where " + shlex.quote(f'"{name}" {test}')


def find_total_rows(path: str, rows: pl.LazyFrame) -> list[TotalRow]:
    first_rows = rows.head(2).collect(engine="streaming")
    if first_rows.height < 2:  # there is nothing that a lone row could be the total of
        return []
    last_row = rows.tail(1).collect(engine="streaming")
    ends = {"first": first_rows.row(0, named=True), "last": last_row.row(0, named=True)}
    found = []
    for end, cells in ends.items():
        for column, cell in cells.items():
            label = (cell or "").strip()
            is_label = label.lower().removesuffix(":") in _LABELS
            if is_label and _count(rows, column, label) == 1:
                found.append(TotalRow(path=path, end=end, column=column, label=label, cells=cells))
    return found


def _count(rows: pl.LazyFrame, column: str, label: str) -> int:
    is_label = literal(column).str.strip_chars().str.to_lowercase() == label.lower()
    return int(rows.select(is_label.sum().alias("count")).collect(engine="streaming").item())


def _is_plain_name(name: str) -> bool:
    """Whether both a shell and SQL take it as it is."""
    if not re.fullmatch(r"\w+", name):
        return False
    try:
        return pl.sql_expr(f"{name} IS NULL").meta.root_names() == [name]
    except pl.exceptions.PolarsError:
        return False
