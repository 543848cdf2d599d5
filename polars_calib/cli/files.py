"""The commands' inputs and outputs."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_calib.cli.spreadsheets import Sheet, as_text_cells
from polars_calib.errors import InputError
from polars_calib.execution.datasets import list_files, scan_all, sink_parts
from polars_calib.execution.partitions import Partitions
from polars_calib.execution.publishing import publishing, publishing_folder
from polars_calib.inputs.columns import Schema, key_names

FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv", ".txt": "csv", ".json": "json"}
Data = pl.LazyFrame | Partitions


def format_of(path: str) -> str | None:
    return FORMATS.get(Path(path).suffix.lower())


def _is_csv(source: str) -> bool:
    first = source if format_of(source) else list_files(source)[0]
    if format_of(first) == "json" or Path(first).suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise click.UsageError(f"Cannot read {source}: inputs are Parquet or CSV.")
    return format_of(first) == "csv"


class Input:
    """A command's rows."""

    def __init__(self, source: str, scheduler: str | None) -> None:
        if scheduler and _is_csv(source):
            raise click.UsageError("--scheduler needs Parquet input.")
        self._data: Sheet | Data = (
            Partitions.scan_parquet(source, executor=_connect(scheduler))
            if scheduler
            else Sheet.open(source)
            if _is_csv(source)
            else scan_all(source)
        )
        self.columns = self._data.sample.columns if isinstance(self._data, Sheet) else list(schema_of(self._data))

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
            self._table = scan_all(path).collect()
            self.columns = self._table.columns

    def key_types(self, keys: Collection[str]) -> dict[str, pl.DataType]:
        return {} if isinstance(self._table, Sheet) else {k: v for k, v in self._table.schema.items() if k in keys}

    def read(self, keys: Collection[str], schema: Schema) -> pl.DataFrame:
        if not isinstance(self._table, Sheet):
            return self._table
        own = key_names(schema, [name for name in self.columns if name in keys], role="key")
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


def check_rows_output(path: str, partition_by: Sequence[str], scheduler: str | None) -> None:
    folder = bool(partition_by or scheduler)
    if (
        format_of(path) == "json"
        or (folder and format_of(path) == "csv")
        or (not folder and Path(path).suffix and not format_of(path))
    ):
        raise click.UsageError(f"Cannot write rows to {path}: use .parquet, .csv or, for Parquet files, a folder.")


def write_rows(
    data: Data, path: str, partition_by: Sequence[str], source: str, also: Callable[[], None] = lambda: None
) -> None:
    """Write a transform's rows. `also` writes a second output, after the rows and before they replace anything."""
    if isinstance(data, Partitions):
        data.sink_parquet(path, partition_by=partition_by)
        also()
    elif partition_by or not format_of(path):
        keys = key_names(data.collect_schema(), partition_by, role="partition-by")
        with publishing_folder(path, list_files(source)) as folder:
            interruptibly(partial(sink_parts, folder, keys, 0, data))
            also()
    else:
        with publishing(path) as draft:
            sink = (
                data.sink_parquet
                if format_of(path) == "parquet"
                else partial(data.sink_csv, separator=_separator(path))
            )
            interruptibly(partial(sink, draft))
            also()


def interruptibly(work: Callable[[], Any]) -> Any:
    """Signal handlers run only in the main thread, and only between calls, so long calls go to another."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)
