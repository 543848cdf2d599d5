"""Parquet data sets of many files: globs, folders, Hive partitions and Delta tables."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema, literal
from polars_calib.storage import hive
from polars_calib.storage.access import DEFAULT_ACCESS, Access, is_remote
from polars_calib.storage.delta import DeltaSnapshot
from polars_calib.storage.listing import Listing, find_files
from polars_calib.storage.table_formats import DELTA
from polars_calib.text import listing

_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


def list_files(source: str | Path) -> list[str]:
    """The files of a path, folder or glob, less the markers and drafts (`_SUCCESS`, `.x`) inside folders.

    Of a Delta table, they are those that its log names. The log is not among them, so they are never a whole folder.
    """
    access = DEFAULT_ACCESS.settled(source)
    found = _find_readable(source, access)
    if found.table is None:
        return found.files
    files = DeltaSnapshot(found.table.folder, access).files
    if not files:
        raise InputError(f"The Delta table {source} has no rows.")
    return files


def _find_readable(source: str | Path, access: Access) -> Listing:
    """Plain files or one whole Delta table. Anything else might include rows that a table has deleted."""
    found = find_files(source, access)
    table = found.table
    if table is None:
        if not found.files:
            raise InputError(f"There is no file at {source}.")
    elif table.format != DELTA:
        raise InputError(
            f"Cannot read {source}: {table.folder} is a table in the {table.format} format, whose folder may hold "
            "deleted or unfinished files. Export it to Parquet, or in Python give a LazyFrame from its own reader."
        )
    elif not found.is_whole_table:
        raise InputError(
            f"Cannot read {source}: it has files of the Delta table {table.folder}, and only the table's log says "
            "which rows are deleted. Give the table's own folder, and filter its rows."
        )
    return found


class Dataset:
    """Files whose footers show that they are whole and alike, or a Delta table. `options` are `pl.scan_parquet`'s."""

    def __init__(
        self,
        source: str | Path,
        *,
        storage_options: Mapping[str, Any] | None = None,
        credential_provider: Any = "auto",
        **options: Any,
    ) -> None:
        self.access = Access(storage_options or {}, credential_provider)
        settled = self.access.settled(source)
        found = _find_readable(source, settled)
        self._reader: DeltaSnapshot | _PlainFiles
        if found.table is None:
            self._reader = _PlainFiles(found, options | settled.for_polars())
        elif options:
            raise InputError(f"{source} is a Delta table, so its log decides how it is read. Drop {listing(options)}.")
        else:
            self._reader = DeltaSnapshot(found.table.folder, settled)
        self.files = self._reader.files
        self.alone = {file: _without_keys(file, options | settled.for_polars()) for file in self.files}
        if found.table is not None:  # Polars would panic at a truncated file
            for file, plan in self.alone.items():
                _schema(file, plan)

    def scan(self) -> pl.LazyFrame:
        return self._reader.scan()

    def scan_each(self) -> dict[str, pl.LazyFrame]:
        """Plans that together have the rows of `scan`, and that mean the same in any working directory."""
        return self._reader.scan_each()


class _PlainFiles:
    def __init__(self, found: Listing, options: dict[str, Any]) -> None:
        self.files = found.files
        stored = require_same_schema({file: _without_keys(file, options) for file in self.files})
        self._options = _scan_options(found, stored, options)

    def scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.files, **self._options)

    def scan_each(self) -> dict[str, pl.LazyFrame]:
        return {file: self._scan_from_anywhere(file) for file in self.files}

    def _scan_from_anywhere(self, file: str) -> pl.LazyFrame:
        if is_remote(file):
            return pl.scan_parquet(file, **self._options)
        absolute = str(Path(file).absolute())
        if not self._options["hive_partitioning"] or absolute.count("=") == file.count("="):
            return pl.scan_parquet(absolute, **self._options)
        # The working directory has a name like `run=3`, which must not become a key.
        as_given = pl.scan_parquet(file, **self._options)
        names = hive.keys_in([file])
        keys = as_given.select(literal(name) for name in names).head(1).collect()
        values = [pl.lit(key).first() for key in keys]
        rows = _without_keys(absolute, self._options).with_columns(values)
        return rows.select(literal(name) for name in as_given.collect_schema())


def _without_keys(file: str, options: dict[str, Any]) -> pl.LazyFrame:
    options = {"glob": False, **options, "hive_partitioning": False, "hive_schema": None}
    return pl.scan_parquet(file, **options)


def _scan_options(found: Listing, stored: Schema, given: dict[str, Any]) -> dict[str, Any]:
    """Options under which each file alone gets the same Hive keys as all together, and 01001 stays text."""
    keys = hive.keys_in(found.files)
    has_keys = bool(keys) and not found.is_one_file
    options = {"glob": False, "hive_partitioning": has_keys, **given}
    if not keys or not options["hive_partitioning"] or "hive_schema" in options:
        return options
    inferred = pl.scan_parquet(found.files, **options).collect_schema()
    key_types = {name: inferred[name] for name in keys}
    for name in hive.keys_with_leading_zeros(found.files):
        if name not in stored:
            key_types[name] = pl.String()
    return {**options, "hive_schema": key_types}


def require_same_schema(plans: Mapping[str, pl.LazyFrame]) -> Schema:
    (first, schema), *others = ((name, _schema(name, plan)) for name, plan in plans.items())
    for name, other in others:
        different = [column for column in schema | other if schema.get(column) != other.get(column)]
        if different:
            ours, theirs = (each.get(different[0], "absent") for each in (schema, other))
            raise InputError(f"The schemas differ in {listing(different)}: {ours} in {first} and {theirs} in {name}.")
    return schema


def _schema(name: str, plan: pl.LazyFrame) -> dict[str, pl.DataType]:
    try:
        return dict(plan.collect_schema())
    except (pl.exceptions.ComputeError, pl.exceptions.PanicException) as error:
        raise _unreadable(name, error) from error


def _unreadable(name: str, error: BaseException) -> InputError:
    cause = str(error).split("\n")[0]
    if isinstance(error, pl.exceptions.PanicException):
        cause = "a page cannot be decoded."
    return InputError(f"Cannot read {name}, which is truncated, damaged or not Parquet: {cause}")


@contextmanager
def naming_damage(plans: Mapping[str, pl.LazyFrame]) -> Iterator[None]:
    """Polars does not say which file it failed on. If the block fails, read each of these alone to find out."""
    try:
        yield
    except _READ_ERRORS:
        for name, plan in plans.items():
            try:
                _decode_all(plan)
            except _READ_ERRORS as error:
                raise _unreadable(name, error) from None
        raise


def _decode_all(plan: pl.LazyFrame) -> None:
    """Read every page, and keep no row."""
    emptied = plan.map_batches(pl.DataFrame.clear, streamable=True, projection_pushdown=False)
    emptied.collect(engine="streaming")
