"""The rows that a command reads."""

from collections.abc import Collection
from concurrent.futures import Executor
from typing import Any

import click
import polars as pl

from polars_calib import InputError, Partitions
from polars_calib.cli import csv_cells
from polars_calib.cli.columns import require_column
from polars_calib.cli.conditions import Condition
from polars_calib.cli.formats import UNREADABLE, extension_of, format_of
from polars_calib.cli.listings import dataset_at, list_files
from polars_calib.cli.spreadsheets import STRIPPED, Conversion, KeyTypes, Sheet
from polars_calib.frames import Schema, has_rows

type Data = Any  # a LazyFrame or `Partitions`. `Calib` takes both, but is typed for frames alone


def schema_of(data: Data) -> Schema:
    if isinstance(data, Partitions):
        return data.schema
    return data.collect_schema()


def has_rows_where(data: Data, condition: pl.Expr) -> bool:
    if isinstance(data, Partitions):
        return not data.filter(condition).is_empty()
    return has_rows(data.filter(condition))


class Input:
    """A command's rows. In a CSV file, only the columns that are named as numbers or keys are parsed."""

    def __init__(self, *, source: str, scheduler: str | None, where: Condition | None) -> None:
        self._data: Sheet | Data
        if is_csv(source):
            if scheduler:
                raise click.UsageError("--scheduler needs Parquet input.")
            sheet = Sheet.open(source)
            self._data = where.filter_sheet(sheet) if where else sheet
            _require_no_totals(self._data, where)
        elif scheduler:
            partitions = Partitions.scan_parquet(source, executor=_connect(scheduler))
            self._data = where.filter_partitions(partitions) if where else partitions
        else:
            rows = scan_parquet(source)
            self._data = where.filter_frame(rows) if where else rows

    @property
    def columns(self) -> list[str]:
        if isinstance(self._data, Sheet):
            return self._data.columns
        return list(schema_of(self._data))

    def dtype_of(self, name: str) -> pl.DataType | None:
        """None in a CSV file, or if there is no such column."""
        return None if isinstance(self._data, Sheet) else schema_of(self._data).get(name)

    def holds_text(self, name: str) -> bool:
        """Whether this is a CSV column with no number in its first rows."""
        cells = self._first_cells(name)
        return cells is not None and not csv_cells.could_be_numbers(cells)

    def holds_truth_values(self, name: str) -> bool:
        """Whether this is a CSV column with TRUE and FALSE in its first rows."""
        cells = self._first_cells(name)
        return cells is not None and csv_cells.are_truth_values(cells)

    def _first_cells(self, name: str) -> pl.Series | None:
        if not isinstance(self._data, Sheet):
            return None
        sheet = self._data.spelt_as([name])
        return sheet.first_cells(name) if name in sheet.columns else None

    def scan(self, *, numbers: Collection[str], keys: KeyTypes, features: Collection[str] = ()) -> Data:
        """The rows to summarise."""
        if not isinstance(self._data, Sheet):
            return self._data
        sheet = self._data.spelt_as([*numbers, *keys])
        return sheet.scan(_conversions(sheet, numbers, keys, features))

    def scan_to_rewrite(
        self, *, numbers: Collection[str], keys: KeyTypes, changed: Collection[str], output: str
    ) -> Data:
        """The rows to transform. `RowsOutput` writes all but the `changed` columns as they were read."""
        if not isinstance(self._data, Sheet):
            return self._data
        sheet = self._data.spelt_as([*numbers, *keys])
        for name in [*numbers, *keys]:
            require_column(sheet.columns, name, "such")  # a later message would list the copies among the columns
        conversions = _conversions(sheet, numbers, keys)
        unchanged = [name for name in conversions if name not in changed]
        if format_of(output) == "csv":
            return sheet.scan(conversions, copies=dict.fromkeys(unchanged, STRIPPED))

        bystanders = [name for name in sheet.columns if name not in conversions]
        lossless = sheet.lossless([*bystanders, *unchanged])
        copies = {}
        for name in unchanged:
            if name in lossless:
                copies[name] = lossless[name]
            elif name in keys and conversions[name].dtype.is_numeric():
                copies[name] = STRIPPED
        return sheet.scan(lossless | conversions, copies=copies)


def _require_no_totals(kept: Sheet, where: Condition | None) -> None:
    for row in kept.total_rows:
        is_wanted = where is not None and where.decides_on(row)
        if not is_wanted and row.is_among(kept.text):
            raise InputError(f"{row}, so it may be a row of totals. {row.advice()}")


def _conversions(
    sheet: Sheet, numbers: Collection[str], keys: KeyTypes, features: Collection[str] = ()
) -> dict[str, Conversion]:
    conversions = sheet.conversions(numbers=numbers, keys=keys, features=features)
    for name, conversion in conversions.items():
        may_merge_texts = isinstance(conversion.parse, csv_cells.CellParser)
        if name in keys and may_merge_texts and conversion.dtype.is_numeric():
            sheet.require_distinct(name, conversion)
    return conversions


def is_csv(source: str) -> bool:
    first = source
    if format_of(source) is None:
        first = list_files(source)[0]
    if extension_of(first) in UNREADABLE:
        raise click.UsageError(f"Cannot read {source}: inputs are Parquet or CSV.")
    return format_of(first) == "csv"


def scan_parquet(source: str) -> pl.LazyFrame:
    dataset = dataset_at(source)
    click.get_current_context().obj.update(dataset.alone)  # so that a damaged one can be named
    return dataset.scan()


def _connect(address: str) -> Executor:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--scheduler needs Dask. Install polars-calib with its "dask" extra.') from error
    client = click.get_current_context().with_resource(Client(address, timeout=15))
    return client.get_executor()
