"""Parquet data sets of many files: globs, folders and Hive partitions."""

import glob
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl

from polars_calib.errors import InputError
from polars_calib.execution.publishing import is_remote, object_store
from polars_calib.inputs.columns import Schema, listing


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


def _checked(source: str | Path, **options: Any) -> tuple[list[str], dict[str, Any]]:
    """The files and how to scan them, once their footers show that they are whole and alike."""
    files = list_files(source)
    require_same_schema({file: _without_keys(file, options) for file in files})
    return files, _scan_options(source, files, **options)


def scan_all(source: str | Path) -> pl.LazyFrame:
    files, options = _checked(source)
    return pl.scan_parquet(files, **options)


def scan_each(source: str | Path, **options: Any) -> list[pl.LazyFrame]:
    files, options = _checked(source, **options)
    return [pl.scan_parquet(file, **options) for file in files]


def require_same_schema(plans: Mapping[str, pl.LazyFrame]) -> Schema:
    (first, schema), *others = ((name, _schema(name, plan)) for name, plan in plans.items())
    for name, other in others:
        if different := [column for column in schema | other if schema.get(column) != other.get(column)]:
            ours, theirs = (each.get(different[0], "absent") for each in (schema, other))
            raise InputError(f"The schemas differ in {listing(different)}: {ours} in {first} and {theirs} in {name}.")
    return schema


def _schema(name: str, plan: pl.LazyFrame) -> dict[str, pl.DataType]:
    try:
        return dict(plan.collect_schema())
    except pl.exceptions.ComputeError as error:
        raise InputError(f"Cannot read {name}, which is truncated, damaged or not Parquet: {error}") from error


def sink_parts(folder: str, keys: Sequence[str], number: int, frame: pl.DataFrame | pl.LazyFrame) -> None:
    """Write `part-N.parquet` into a folder or, with keys, into Hive folders within it."""
    plan = frame.lazy()
    if keys:
        paths = partial(_hive_path, number)
        plan.sink_parquet(pl.PartitionBy(folder, key=list(keys), file_path_provider=paths), mkdir=True)
    else:
        plan.sink_parquet(f"{folder}/part-{number:05}.parquet")


def _hive_path(number: int, file: Any) -> str:
    values = {column.name: column.cast(pl.String).item() for column in file.partition_keys}
    folders = [
        f"{quote(k, '')}={'__HIVE_DEFAULT_PARTITION__' if v is None else quote(v, '')}" for k, v in values.items()
    ]
    return "/".join([*folders, f"part-{number:05}-{file.index_in_partition:05}.parquet"])
