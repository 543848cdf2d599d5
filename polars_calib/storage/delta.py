"""Reads a Delta table through its log."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import each, literal
from polars_calib.storage.access import Access, is_remote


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

    def scan_some(self, files: Sequence[str]) -> pl.LazyFrame:
        return pl.concat(self._scan_file(file, keys=self._keys_by_file[file]) for file in files)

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

    def _scan_file(self, file: str, *, keys: dict[str, object]) -> pl.LazyFrame:
        """The keys come from the log, since paths need not show them. Columns newer than the file are null."""
        rows = pl.scan_parquet(file, glob=False, hive_partitioning=False, **self._access.for_polars())
        stored = rows.collect_schema()
        columns = []
        for name, dtype in self._schema.items():
            if name in keys or name not in stored:
                values = pl.lit(keys.get(name), dtype=dtype)
            else:
                values = literal(name).cast(dtype, strict=not dtype.is_nested())  # only a lax cast adds new fields
            columns.append(values.alias(name))
        return rows.with_columns(columns).select(each(self._schema))
