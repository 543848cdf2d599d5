"""The commands' outputs: summaries, rows and fits."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_calib import Calib
from polars_calib.cli.formats import extension_of, format_of
from polars_calib.cli.hive_parts import keys_to_leave_out
from polars_calib.cli.listings import list_files
from polars_calib.cli.spreadsheets import as_read
from polars_calib.frames import TEXT, frame_of, nameless
from polars_calib.storage.access import is_remote
from polars_calib.storage.listing import DESKTOP_FILES
from polars_calib.storage.publishing import publishing

_MARKERS = {"_SUCCESS", *DESKTOP_FILES}  # files that hold nothing of the user's


def write_summary(table: pl.DataFrame, path: str) -> None:
    with publishing(path) as draft:
        if format_of(path) == "parquet":
            table.write_parquet(draft)
        elif format_of(path) == "csv":
            _without_formulas(table).write_csv(draft, separator=_separator(path))
        else:
            draft.write_text(_as_json(table))


def _separator(path: str) -> str:
    return "\t" if extension_of(path) == ".tsv" else ","


def _without_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Keep a spreadsheet from running labels as formulas, by putting an apostrophe before them."""
    names = _defused(pl.Series(table.columns))
    columns = []
    for name, column in zip(names, table, strict=True):
        if isinstance(column.dtype, TEXT):
            column = _defused(nameless(column).cast(pl.String))
        columns.append(column.alias(name))
    return frame_of(columns)


def _defused(text: pl.Series) -> pl.Series:
    starts_like_formula = text.str.contains(r"^\s*[=+\-@]|^[\t\r]")
    is_number = text.cast(pl.Float64, strict=False).is_not_null()
    is_risky = (starts_like_formula & ~is_number).fill_null(False)
    return ("'" + text).zip_with(is_risky, text)


def _as_json(table: pl.DataFrame) -> str:
    rows = []
    for row in table.iter_rows(named=True):
        rows.append({name: _json_value(value) for name, value in row.items()})
    return json.dumps(rows, indent=1, default=str) + "\n"


def _json_value(value: Any) -> Any:
    """JSON has no infinity, and null would read as a missing score."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


@dataclass(frozen=True, kw_only=True)
class RowsOutput:
    """Where a transform writes its rows."""

    path: str
    partition_by: Sequence[str]
    overwrite: bool
    source: str
    scheduler: str | None

    def __post_init__(self) -> None:
        kind = format_of(self.path)
        if self.partition_by or self.scheduler:
            is_writable = kind in ("parquet", None)
        else:
            is_writable = kind in ("parquet", "csv") or not extension_of(self.path)
        if not is_writable:
            raise click.UsageError(
                f"Cannot write rows to {self.path}: use .parquet, .csv or, for Parquet files, a folder."
            )

    def write(self, rows: Any) -> None:
        on_cluster = bool(self.scheduler)
        path_keys = keys_to_leave_out(self.source, self.path, partition_by=self.partition_by, on_cluster=on_cluster)
        if isinstance(rows, pl.LazyFrame):
            rows = as_read(rows).drop(pl.selectors.by_name(path_keys, require_all=False))
        if format_of(self.path) == "csv":
            with publishing(self.path) as draft:
                rows.sink_csv(draft, separator=_separator(self.path))
        else:
            overwrite = self.overwrite or self._holds_only_the_input()
            Calib(rows).sink_parquet(self.path, partition_by=self.partition_by, overwrite=overwrite)

    def _holds_only_the_input(self) -> bool:
        """Then replacing the folder loses nothing. With `--where` it would, and the check of paths has refused that."""
        folder = Path(self.path).expanduser().resolve()
        if is_remote(self.path) or not folder.is_dir():
            return False
        source = Path(self.source).expanduser()
        if source.is_file() and source.parent.resolve() != folder:  # it is read without the Hive keys above it
            return False
        # A link counts as itself, since replacing the folder leaves the file that it points to.
        read = {file.parent.resolve() / file.name for file in map(Path, list_files(self.source))}
        present = [file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir()]
        data = [file for file in present if file.suffix != ".crc" and file.name not in _MARKERS]
        return bool(data) and read.issuperset(data)


@contextmanager
def saving_fit(path: str | None) -> Iterator[Path | None]:
    """Where to store a fit, which appears at `path` only once the block has written the rows."""
    if path is None:
        yield None
        return
    with publishing(path) as draft:
        yield draft
