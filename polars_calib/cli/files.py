"""The commands' inputs and outputs."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_calib import Calib, InputError, Partitions
from polars_calib.cli.spreadsheets import Sheet, as_text_cells
from polars_calib.frames import Schema
from polars_calib.inputs.columns import find_keys, names_of
from polars_calib.storage.datasets import Dataset, list_files
from polars_calib.storage.publishing import publishing

FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv", ".txt": "csv", ".json": "json"}
Data = pl.LazyFrame | Partitions


def format_of(path: str) -> str | None:
    return FORMATS.get(Path(path).suffix.lower())


def _is_csv(source: str) -> bool:
    first = source if format_of(source) else list_files(source)[0]
    if format_of(first) == "json" or Path(first).suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise click.UsageError(f"Cannot read {source}: inputs are Parquet or CSV.")
    return format_of(first) == "csv"


def _scan(source: str) -> pl.LazyFrame:
    dataset = Dataset(source)
    click.get_current_context().obj.update(dataset.alone)  # so that a damaged one can be named
    return dataset.scan()


class Input:
    """A command's rows."""

    def __init__(self, source: str, scheduler: str | None) -> None:
        self._data: Sheet | Data
        if _is_csv(source):
            if scheduler:
                raise click.UsageError("--scheduler needs Parquet input.")
            self._data = Sheet.open(source)
            self.columns = self._data.sample.columns
            return
        self._data = Partitions.scan_parquet(source, executor=_connect(scheduler)) if scheduler else _scan(source)
        self.columns = list(schema_of(self._data))

    def scan(
        self, numbers: Collection[str | None], keys: Mapping[str, pl.DataType | None], output: str | None = None
    ) -> Data:
        """In a CSV file, only the named columns are parsed. `output` is where a transform writes the others."""
        if not isinstance(self._data, Sheet):
            return self._data
        parsed = [name for name in numbers if name is not None]
        sheet = self._data.spelt_as([*parsed, *keys])
        typed = [] if output is None else parsed if format_of(output) == "csv" else sheet.sample.columns
        return sheet.scan(parsed, keys, [name for name in typed if name not in keys])


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--scheduler needs Dask. Install polars-calib with its "dask" extra.') from error
    client = click.get_current_context().with_resource(Client(address, timeout=15))
    return client.get_executor(pure=False)


def schema_of(data: Data) -> Schema:
    return data.schema if isinstance(data, Partitions) else data.collect_schema()


class TargetFile:
    """Its columns say how to read the data, and the data's key types then say how to read it."""

    def __init__(self, path: str, known: Sequence[str]) -> None:
        """`known` are the names that mean something here. Other columns without numbers are remarks, and left out."""
        self._table: Sheet | pl.DataFrame
        if _is_csv(path):
            sheet = self._table = Sheet.open(path).spelt_as(known)
            named = [name for name in known if name and not name.startswith("unnamed_")]
            self.columns = [name for name in sheet.sample.columns if name in named or not sheet.is_remark(name)]
        else:
            self._table = _scan(path).collect()
            self.columns = self._table.columns

    def key_types(self, keys: Collection[str]) -> dict[str, pl.DataType]:
        return {} if isinstance(self._table, Sheet) else {k: v for k, v in self._table.schema.items() if k in keys}

    def read(self, keys: Collection[str], schema: Schema) -> pl.DataFrame:
        if not isinstance(self._table, Sheet):
            return self._table
        own = names_of(find_keys(schema, [name for name in self.columns if name in keys], role="key"))
        table = self._table.scan(
            [name for name in self.columns if name not in own], {name: schema[name] for name in own}
        )
        return table.select(pl.selectors.by_name(self.columns)).collect()


def write_summary(table: pl.DataFrame, path: str) -> None:
    with publishing(path) as draft:
        if format_of(path) == "parquet":
            table.write_parquet(draft)
        elif format_of(path) == "csv":
            as_text_cells(table).write_csv(draft, separator=_separator(path))
        else:
            rows = [{name: _json_value(value) for name, value in row.items()} for row in table.iter_rows(named=True)]
            draft.write_text(json.dumps(rows, indent=1, default=str) + "\n")


def _json_value(value: Any) -> Any:
    """JSON has no infinity, and null would read as a missing score."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _separator(path: str) -> str:
    return "\t" if path.lower().endswith(".tsv") else ","


@dataclass(frozen=True, kw_only=True)
class RowsOutput:
    """Where a transform writes its rows."""

    path: str
    partition_by: Sequence[str]
    overwrite: bool
    source: str
    scheduler: str | None

    def __post_init__(self) -> None:
        folder = bool(self.partition_by or self.scheduler)
        kind = format_of(self.path)
        unknown_file = not folder and kind is None and bool(Path(self.path).suffix)
        if kind == "json" or (folder and kind == "csv") or unknown_file:
            raise click.UsageError(
                f"Cannot write rows to {self.path}: use .parquet, .csv or, for Parquet files, a folder."
            )

    def write(self, data: Any) -> None:
        if format_of(self.path) == "csv":
            with publishing(self.path) as draft:
                data.sink_csv(draft, separator=_separator(self.path))
        else:
            overwrite = self.overwrite or self._holds_only_the_input()
            Calib(data).sink_parquet(self.path, partition_by=self.partition_by, overwrite=overwrite)

    def _holds_only_the_input(self) -> bool:
        """Then replacing the folder loses nothing, since all its rows are written again."""
        folder = Path(self.path).expanduser().resolve()
        if not folder.is_dir():
            return False
        read = {Path(name).parent.resolve() / Path(name).name for name in list_files(self.source)}
        present = [file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir()]
        data = [file for file in present if file.suffix != ".crc" and file.name != "_SUCCESS"]
        return bool(data) and read.issuperset(data)


@contextmanager
def saving_fit(path: str | None) -> Iterator[Path | None]:
    """Where to store a fit, which appears at `path` only once the block has written the rows."""
    if path is None:
        yield None
        return
    with publishing(path) as draft:
        yield draft
