"""Parquet data sets of many files: globs, folders and Hive partitions."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema
from polars_calib.storage.publishing import is_remote, object_store
from polars_calib.text import listing

_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


def list_files(source: str | Path) -> list[str]:
    """The files of a path, folder or glob, less the markers and drafts (`_SUCCESS`, `.x`) inside folders."""
    text = str(source) if is_remote(source) else str(Path(source).expanduser())
    if not is_remote(source) and Path(text).is_file():
        return [text]
    root = text if not is_remote(source) and Path(text).is_dir() else re.sub(r"/?[^/]*[*?\[].*", "", text)
    if is_remote(source):
        files = _list_remote(text.rstrip("/"), root.rstrip("/"))
    else:
        folders = [text] if root == text else glob.glob(text, recursive=True)
        files = [str(file) for path in map(Path, folders) for file in [path, *path.rglob("*")] if file.is_file()]
    files = sorted({file for file in files if not re.search(r"(^|[/\\])[._][^/\\=]*([/\\]|$)", file[len(root) :])})
    if not files:
        raise InputError(f"There is no file at {source}.")
    return files


def _list_remote(pattern: str, root: str) -> list[str]:
    from pyarrow import fs

    store, key = object_store(root)
    if store.get_file_info(key).is_file:
        return [root]
    found = store.get_file_info(fs.FileSelector(key, recursive=True, allow_not_found=True))
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!": "[^", "[": "[", "]": "]", "-": "-"}
    regex = "".join(wild.get(part) or re.escape(part) for part in re.split(r"(\*\*/?|\[!|[-*?\[\]])", pattern))
    return [url for file in found if file.is_file and re.fullmatch(f"{regex}(/.*)?", url := f"s3://{file.path}")]


def _without_keys(file: str, options: dict[str, Any]) -> pl.LazyFrame:
    options = {"glob": False, **options, "hive_partitioning": False, "hive_schema": None}
    return pl.scan_parquet(file, **options)


def _scan_options(source: str | Path, files: list[str], **options: Any) -> dict[str, Any]:
    """Options under which each file alone gets the same Hive keys as all together, and 01001 stays text."""
    options = {"glob": False, "hive_partitioning": files != [str(source)], **options}
    if not options["hive_partitioning"] or "hive_schema" in options:
        return options
    found = [pair for file in files for pair in re.findall(r"([^/\\=]+)=([^/\\]*)(?=[/\\])", file)]
    schema = pl.scan_parquet(files, **options).collect_schema()
    stored = _without_keys(files[0], options).collect_schema()
    codes = {name for name, value in found if re.fullmatch(r"0\d+", value) and name not in stored}
    return options | {"hive_schema": {name: pl.String if name in codes else schema[name] for name, _ in found} or None}


class Dataset:
    """Files whose footers show that they are whole and alike."""

    def __init__(self, source: str | Path, **options: Any) -> None:
        self.files = list_files(source)
        self.alone = {file: _without_keys(file, options) for file in self.files}
        require_same_schema(self.alone)
        self._options = _scan_options(source, self.files, **options)

    def scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.files, **self._options)

    def scan_each(self) -> dict[str, pl.LazyFrame]:
        return {file: pl.scan_parquet(file, **self._options) for file in self.files}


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
                plan.sink_batches(lambda _: None, engine="streaming")
            except _READ_ERRORS as error:
                raise _unreadable(name, error) from None
        raise
