"""Parquet data sets of many files: globs, folders, Hive partitions and Delta tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema, literal
from polars_calib.storage import hive
from polars_calib.storage.access import Access, is_remote
from polars_calib.storage.delta import DeltaSnapshot
from polars_calib.storage.listing import Listing, find_files
from polars_calib.storage.table_formats import DELTA
from polars_calib.storage.versions import Version
from polars_calib.text import listing

FOOTERS_AT_ONCE = 64  # each takes a thread and a file descriptor
_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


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
    """The files of a path, folder or glob, or those that a Delta table's log names. `options` are `pl.scan_parquet`'s.

    It is listed once. Markers and drafts (`_SUCCESS`, `.x`) inside folders are left out. The first scan reads the
    footers, which must show that the files are whole and alike.
    """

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
        self._found = _find_readable(source, settled)
        self._settled = settled
        self._options = options | settled.for_polars()
        self._table = None
        if self._found.table is not None:
            if options:
                raise InputError(
                    f"{source} is a Delta table, so its log decides how it is read. Drop {listing(options)}."
                )
            self._table = DeltaSnapshot(self._found.table.folder, settled)
        self.files = self._found.files if self._table is None else self._table.files

    @cached_property
    def alone(self) -> dict[str, pl.LazyFrame]:
        """Each file as it is stored, without Hive keys."""
        return {file: _without_keys(_from_anywhere(file), self._options) for file in self.files}

    @cached_property
    def _reader(self) -> _DeltaFiles | _PlainFiles:
        if self._table is None:
            return _PlainFiles(self._found, require_same_schema(self.alone), self._options)
        return _DeltaFiles(self._table, self.alone)

    def scan(self) -> pl.LazyFrame:
        return self._reader.scan()

    @property
    def is_divisible(self) -> bool:
        """Whether `scan_some` can serve."""
        return self._table is None or self._table.is_divisible

    def scan_some(self, files: Sequence[str]) -> pl.LazyFrame:
        """These files' part of `scan`, in a plan that means the same in any working directory."""
        return self._reader.scan_some(files)

    def version_of(self, file: str) -> Version:
        return Version.of(file, self._settled)

    def heights(self) -> dict[str, int]:
        """Each file's number of rows, from its footer."""
        counting = [plan.select(pl.len()) for plan in self.alone.values()]
        counts = []
        for start in range(0, len(counting), FOOTERS_AT_ONCE):
            counts += pl.collect_all(counting[start : start + FOOTERS_AT_ONCE])
        return {file: count.item() for file, count in zip(self.files, counts, strict=True)}


class _DeltaFiles:
    def __init__(self, table: DeltaSnapshot, alone: Mapping[str, pl.LazyFrame]) -> None:
        for file, plan in alone.items():  # Polars would panic at a truncated file
            _schema(file, plan)
        self._table = table
        self._alone = alone

    def scan(self) -> pl.LazyFrame:
        return self._table.scan()

    def scan_some(self, files: Sequence[str]) -> pl.LazyFrame:
        return pl.concat(self._table.as_in_table(file, self._alone[file]) for file in files)


class _PlainFiles:
    def __init__(self, found: Listing, stored: Schema, options: dict[str, Any]) -> None:
        self._files = found.files
        self._options = _scan_options(found, stored, options)

    def scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self._files, **self._options)

    def scan_some(self, files: Sequence[str]) -> pl.LazyFrame:
        absolute = [_from_anywhere(file) for file in files]
        if not self._options["hive_partitioning"] or absolute[0].count("=") == files[0].count("="):
            return pl.scan_parquet(absolute, **self._options)
        return pl.concat(map(self._scan_below_keys, files))

    def _scan_below_keys(self, file: str) -> pl.LazyFrame:
        """The working directory has a name like `run=3`, which must not become a key."""
        as_given = pl.scan_parquet(file, **self._options)
        names = hive.keys_in([file])
        keys = as_given.select(literal(name) for name in names).head(1).collect()
        values = [pl.lit(key).first() for key in keys]
        rows = _without_keys(_from_anywhere(file), self._options).with_columns(values)
        return rows.select(literal(name) for name in as_given.collect_schema())


def _from_anywhere(file: str) -> str:
    return file if is_remote(file) else str(Path(file).absolute())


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
