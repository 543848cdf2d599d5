"""Reads a Delta table through its log."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import each, literal
from polars_calib.storage.access import Access, is_remote

_WIDENINGS = ([pl.Int8, pl.Int16, pl.Int32, pl.Int64], [pl.Float32, pl.Float64], [pl.Enum, pl.Categorical, pl.String])


def _widens(stored: Any, wanted: Any) -> bool:
    """Whether a file's type can be cast to its table's, with no change of any value."""
    if isinstance(stored, pl.Struct) and isinstance(wanted, pl.Struct):
        fields = wanted.to_schema()
        return all(field.name in fields and _widens(field.dtype, fields[field.name]) for field in stored.fields)
    if isinstance(stored, pl.List | pl.Array) and isinstance(wanted, pl.List):
        return _widens(stored.inner, wanted.inner)
    if isinstance(stored, pl.Datetime):  # Spark's files hold nanoseconds, and no zone
        return isinstance(wanted, pl.Datetime)
    for types in _WIDENINGS:
        if stored in types and wanted in types:
            return types.index(stored) <= types.index(wanted)
    return stored in (wanted, pl.Null)


def _require_whole_commits(folder: Path) -> None:
    """deltalake takes an empty commit for one that changes nothing, which would bring deleted rows back."""
    for commit in folder.glob("_delta_log/*.json"):
        if not commit.stat().st_size:
            raise InputError(f"Cannot read the Delta table {folder}: its commit {commit.name} is empty. Restore it.")


class DeltaSnapshot:
    """The version that is newest now. Every pass reads that one, whatever is committed meanwhile."""

    def __init__(self, folder: str, access: Access) -> None:
        try:
            from deltalake import DeltaTable
            from deltalake.exceptions import DeltaError
        except ImportError as error:
            raise InputError(
                f'{folder} is a Delta table, which needs deltalake. Install polars-calib with its "delta" extra.'
            ) from error
        if not is_remote(folder):
            _require_whole_commits(Path(folder))
        self._folder = folder
        self._access = access
        try:
            self._table = DeltaTable(folder, storage_options=access.for_deltalake(folder) or None)
            self._schema = self.scan().collect_schema()
            self._keys_by_file = self._read_live_files()
        except (DeltaError, pl.exceptions.PolarsError) as error:
            raise InputError(f"Cannot read the Delta table {folder}: {error}") from error
        self.files = sorted(self._keys_by_file)

    def scan(self) -> pl.LazyFrame:
        return pl.scan_delta(self._folder, version=self._table.version(), **self._access.for_polars())

    @property
    def is_divisible(self) -> bool:
        """Whether files can be read alone. Only the whole table's scan knows of deleted rows."""
        features = self._table.protocol().reader_features or []
        return bool(self.files) and "deletionVectors" not in features

    def _read_live_files(self) -> dict[str, dict[str, object]]:
        """Each file, with its values of the partition columns."""
        actions = pl.DataFrame(self._table.get_add_actions(flatten=False))
        entries = actions.select(pl.selectors.by_name("path", "partition", require_all=False))
        return {self._locate(entry["path"]): entry.get("partition") or {} for entry in entries.iter_rows(named=True)}

    def _locate(self, logged: str) -> str:
        path = unquote(logged)
        if is_remote(path):  # a clone names the files of its original
            return path.removeprefix("file://")
        return f"{self._folder}/{path}"

    def as_in_table(self, file: str, rows: pl.LazyFrame) -> pl.LazyFrame:
        """One file's rows as the table shows them.

        The keys come from the log, since paths need not show them. Columns newer than the file are null.
        """
        keys = self._keys_by_file[file]
        stored = rows.collect_schema()
        columns = []
        for name, dtype in self._schema.items():
            if name in keys or name not in stored:
                values = pl.lit(keys.get(name), dtype=dtype)
            elif _widens(stored[name], dtype):
                values = literal(name).cast(dtype, strict=False)  # a strict cast cannot add a struct's new fields
            else:
                raise InputError(f"Column {name!r} is {stored[name]} in {file}, but {dtype} in its Delta table.")
            columns.append(values.alias(name))
        return rows.with_columns(columns).select(each(self._schema))
