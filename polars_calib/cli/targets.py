"""Files of targets. Their columns say how to read the data, and the data's key types then say how to read them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click
import polars as pl

from polars_calib import InputError, Margin
from polars_calib.cli.columns import require_column
from polars_calib.cli.csv_cells import has_numbers
from polars_calib.cli.reading import is_csv, scan_parquet
from polars_calib.cli.spreadsheets import Sheet
from polars_calib.frames import Schema, each
from polars_calib.text import listing, no_such_column


class TargetFile:
    def __init__(self, path: str, *, typed: Sequence[str], in_data: Sequence[str]) -> None:
        """In a CSV file, the names that were `typed` or are `in_data` may have any letter case.

        Its other columns without numbers are remarks, and left out.
        """
        self.path = path
        folded = {name.casefold() for name in typed}
        known = [*typed, *(name for name in in_data if name.casefold() not in folded)]
        self._table: Sheet | pl.DataFrame
        if is_csv(path):
            self._table = Sheet.open(path).spelt_as(known)
            self.texts = [name for name in self._table.columns if not has_numbers(self._table.first_cells(name))]
            named = [name for name in known if name and not name.startswith("unnamed_")]
            remarks = [name for name in self.texts if name not in named]
        else:
            self._table = scan_parquet(path).collect()
            self.texts = [name for name, dtype in self._table.schema.items() if not dtype.is_numeric()]
            remarks = []
        self.all_columns = self._table.columns
        self.columns = [name for name in self.all_columns if name not in remarks]

    def key_type(self, name: str) -> pl.DataType | None:
        """A Parquet file says what type a key has. A CSV file takes the data's."""
        return None if isinstance(self._table, Sheet) else self._table.schema[name]

    def read(self, *, keys: Schema, numbers: Collection[str]) -> pl.DataFrame:
        """These columns alone. The keys come with the types that they should have."""
        wanted = each([*keys, *numbers])
        if not isinstance(self._table, Sheet):
            return self._table.select(wanted)
        _require_no_keyless_totals(self._table, list(keys))
        return self._table.scan(self._table.conversions(numbers=numbers, keys=keys)).select(wanted).collect()


def _require_no_keyless_totals(targets: Sheet, keys: Sequence[str]) -> None:
    """With "Total" as its key, a row matches no group. With an empty key, it would match the rows whose key is null."""
    folded_keys = {name.casefold() for name in keys}
    for row in targets.total_rows:
        key_cells = [(cell or "").strip() for name, cell in row.cells.items() if name.casefold() in folded_keys]
        if "" in key_cells and row.label not in key_cells:
            raise InputError(
                f"{row} and an empty key, so it may be a row of totals. "
                "Delete it or, if it is meant for the rows without a key, change that label."
            )


@dataclass(frozen=True, kw_only=True)
class MarginFile:
    """A file, and what its columns are for. Mappings lead from the data's names to the file's."""

    file: TargetFile
    keys: Mapping[str, str]
    columns: Mapping[str, str]  # to labels, if it is long
    long: tuple[str, str] | None = None

    def margin(self, data: Schema) -> Margin:
        for name in self.keys:
            require_column(data, name, "key")
        key_types = {theirs: data[ours] for ours, theirs in self.keys.items()}
        if self.long is None:
            table = self.file.read(keys=key_types, numbers=dict.fromkeys(self.columns.values()))
        else:
            label, value = self.long
            table = self.file.read(keys=key_types | {label: pl.String()}, numbers=[value])
        return Margin(table, by=self.keys, columns=self.columns, long=self.long)


def key_types(margins: Sequence[MarginFile], keys: Collection[str]) -> dict[str, pl.DataType | None]:
    """The types in which to read the data's keys. None leaves that to the data."""
    types: dict[str, pl.DataType | None] = dict.fromkeys(keys)
    for margin in margins:
        for ours, theirs in margin.keys.items():
            types[ours] = margin.file.key_type(theirs) or types.get(ours)
    return types


@dataclass(frozen=True, kw_only=True)
class TargetLayout:
    """What the options say of the files' columns. Each option serves the files that have the columns that it names."""

    keys: Mapping[str, str]
    columns: Mapping[str, str]
    long: tuple[str, str] | None
    in_data: Sequence[str]

    def open(self, paths: Sequence[str]) -> list[MarginFile]:
        typed = [*self.keys.values(), *(self.long or self.columns.values())]
        files = [TargetFile(path, typed=typed, in_data=self.in_data) for path in paths]
        renamed = [theirs for ours, theirs in self.keys.items() if ours != theirs]
        in_files = [name for file in files for name in file.columns]
        for name in [*renamed, *(self.long or self.columns.values())]:
            require_column(in_files, name, "such", "the targets")
        both = [name for name in self.columns.values() if name in self.keys.values() and not self.long]
        if both:
            raise InputError(f"{listing(both)} cannot hold targets and also be a key.")
        margins = [self._margin(file) for file in files]
        self._require_no_key_dropped(margins)
        return margins

    def _require_no_key_dropped(self, margins: Sequence[MarginFile]) -> None:
        """A file without keys serves every group. One place's targets must not do so because its key is misnamed."""
        shared = [name for name in self.keys if not any(name in margin.keys for margin in margins)]
        for margin in margins:
            dropped = [name for name in margin.file.all_columns if name not in (margin.long or margin.columns.values())]
            if shared and not margin.keys and dropped and (self.columns or self.long):
                raise InputError(
                    f"{margin.file.path} has no key {listing(shared)}, but it has {listing(dropped)}. If one of those "
                    f"is the key, name it with --key {shared[0]}=NAME. If the same targets are for every group, "
                    "remove those columns."
                )

    def _margin(self, file: TargetFile) -> MarginFile:
        keys = {ours: theirs for ours, theirs in self.keys.items() if theirs in file.columns}
        if self.long and set(self.long) <= set(file.columns):
            return MarginFile(file=file, keys=keys, columns=self._labels(file, self.long[0]), long=self.long)
        columns = {ours: theirs for ours, theirs in self.columns.items() if theirs in file.columns}
        if not columns:
            columns = {name: name for name in file.columns if name not in keys.values()}
            self._require_classes(file, list(columns))
        return MarginFile(file=file, keys=keys, columns=columns)

    def _labels(self, file: TargetFile, label: str) -> dict[str, str]:
        column = file.read(keys={label: pl.String()}, numbers=[]).to_series().alias("").cast(pl.String)
        labels = column.drop_nulls().unique(maintain_order=True).to_list()
        if self.columns:
            return {ours: _spelt_as(labels, theirs) for ours, theirs in self.columns.items()}
        columns = {_spelt_as(self.in_data, name): name for name in labels}
        if column.has_nulls() or column.is_empty():
            raise InputError(f"{file.path} must have rows, and a label in {label!r} in each of them.")
        if len(columns) < len(labels):
            raise InputError(f"{file.path} must have one label for each class in {label!r}, not {listing(labels, 12)}.")
        self._require_classes(file, list(columns))
        return columns

    def _require_classes(self, file: TargetFile, names: list[str]) -> None:
        if not names:
            raise InputError(f"{file.path} has no column of targets.")
        absent = [name for name in names if _spelt_as(self.in_data, name) not in self.in_data]
        if not absent:
            return
        texts = [name for name in file.texts if name not in self.keys.values()]
        numbers = [name for name in names if name not in texts]
        if texts and numbers == absent[-1:]:
            raise InputError(
                f"{file.path} looks long, with a row for each class: add `long=({texts[-1]!r}, {numbers[0]!r})`. "
                f"If it is not, say which class {numbers[0]!r} is for with --columns."
            )
        raise InputError(
            f"{no_such_column(self.in_data, absent[0], 'class', 'the data')} If it is the target for a column of "
            "another name, add --columns YOURS=THEIRS, which also leaves other columns out. Name each key with --by, "
            "and add --long if the table has a row for each class."
        )


def take_weight_margins(given: dict[str, Any], in_data: Sequence[str]) -> list[MarginFile]:
    """Remove the options that say where the margins are, and open those files."""
    paths, renamed = given.pop("margins"), given.pop("key")
    totals = [name.removeprefix("total=") for name in given.pop("columns")]
    if (totals or renamed) and not paths:
        raise click.UsageError("--columns and --key say how to read --margins, so they need that option.")
    files = [TargetFile(path, typed=["total", *totals, *renamed.values()], in_data=in_data) for path in paths]
    for name in [*totals, *renamed.values()]:
        require_column([name for file in files for name in file.columns], name, "such", "the margins")
    return [_weight_margin(file, totals, renamed, in_data) for file in files]


def _weight_margin(
    file: TargetFile, totals: list[str], renamed: Mapping[str, str], in_data: Sequence[str]
) -> MarginFile:
    named = [name for name in totals if name in file.columns]
    if len(named) > 1:
        raise InputError(f"{file.path} has {listing(named)}, but a margin has one column of totals.")
    total = named[0] if named else "total"
    if total not in file.columns:
        advice = "If it has another name, give that with --columns."
        raise InputError(f"{no_such_column(file.columns, total, 'target', file.path)} {advice}")
    keys = {ours: theirs for ours, theirs in renamed.items() if theirs in file.columns}
    others = [name for name in file.columns if name != total and name not in keys.values()]
    if named:
        others = [name for name in others if _spelt_as(in_data, name) in in_data]
    keys |= {name: name for name in others}
    if not keys and len(file.all_columns) > 1:
        unknown = [name for name in file.all_columns if name != total]
        raise InputError(
            f"The data has none of {listing(unknown)} of {file.path}. Name its key with --key COLUMN=THEIRS."
        )
    return MarginFile(file=file, keys=keys, columns={"total": total})


def _spelt_as(known: Sequence[str], name: str) -> str:
    """The one known name that differs from this in letter case alone, or else the name itself."""
    alike = [other for other in known if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name
