"""Recognises tables whose log says which files count. Their folders also hold deleted and unfinished files."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from polars_calib.storage.object_stores import Bucket

DELTA = "Delta"
FILES_PROBED = 1000  # of a folder that may be a log, since one called `metadata` may be anything


class _Log(NamedTuple):
    format: str
    folder: str
    pattern: str  # of a file in that folder


_LOGS = [
    _Log(DELTA, "_delta_log", "*"),  # first, because a Delta table may carry Iceberg or Hudi metadata too
    _Log("Iceberg", "metadata", "*[0-9]*.metadata.json"),
    _Log("Hudi", ".hoodie", "*"),
    _Log("Paimon", "schema", "schema-0"),
    _Log("Lance", "_versions", "*.manifest"),
    _Log("Spark streaming", "_spark_metadata", "*"),
]


class Table(NamedTuple):
    format: str
    folder: str


def local_table_around(source: Path, files: Sequence[Path]) -> Table | None:
    """The outermost table that the source is, or that one of its files lies in."""
    folders = {source.resolve()}
    for parent in {file.resolve().parent for file in _parquet_files(files)}:
        folders.update([parent, *parent.parents])
    return local_table_among(folders)


def local_table_among(folders: Iterable[Path]) -> Table | None:
    for folder in sorted(folders):
        for log in _LOGS:
            if any(folder.glob(f"{log.folder}/{log.pattern}")):
                return Table(log.format, str(folder))
    return None


def remote_table_around(bucket: Bucket, root: str, files: Sequence[str], *, listed: Sequence[str]) -> Table | None:
    """The same in an object store. `listed` is everything under `root`, so only the folders above it need asking."""
    folders = {root}
    for file in _parquet_files(files):
        folders.update(_folders_above(file, bucket))
    known = list(listed)
    for folder in folders.intersection(_folders_above(root, bucket)):
        known.extend(_probe_logs(bucket, folder))
    tables = {table for url in known for table in _tables_logged_by(url)}
    for folder in sorted(folders):
        for log in _LOGS:
            if Table(log.format, folder) in tables:
                return Table(log.format, folder)
    return None


def _parquet_files[File: (str, Path)](files: Sequence[File]) -> list[File]:
    """A CSV file of targets that lies in a table's folder is no part of the table."""
    return [file for file in files if not str(file).lower().endswith((".csv", ".tsv", ".txt"))]


def _folders_above(url: str, bucket: Bucket) -> Iterator[str]:
    while len(url) > len(bucket.url):
        url = url.rpartition("/")[0]
        yield url


def _probe_logs(bucket: Bucket, folder: str) -> list[str]:
    found: list[str] = []
    for name in {log.folder for log in _LOGS}:
        with suppress(PermissionError):  # a role is often allowed only its own prefix
            found.extend(itertools.islice(bucket.files_under(f"{folder}/{name}"), FILES_PROBED))
    return found


def _tables_logged_by(url: str) -> Iterator[Table]:
    for log in _LOGS:
        folder, found, name = url.rpartition(f"/{log.folder}/")
        if found and fnmatchcase(name, log.pattern):
            yield Table(log.format, folder)
