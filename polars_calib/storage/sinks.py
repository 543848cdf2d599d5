"""Writes rows as a Parquet file or folder that appears whole or not at all."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import HIDDEN, Schema, nameless
from polars_calib.inputs.columns import Column, IntoColumns, find_keys, with_computed
from polars_calib.storage.publishing import publishing, publishing_folder

_MARK = "polars_calib.part"  # in the metadata of each file of a folder, as the proof that we wrote it


def is_folder_name(path: str | Path) -> bool:
    return not Path(path).suffix or str(path).endswith("/") or Path(path).expanduser().is_dir()


def sink_parquet(rows: pl.LazyFrame, path: str | Path, *, partition_by: IntoColumns, overwrite: bool) -> None:
    keys = partition_keys(rows.collect_schema(), partition_by)
    if keys or is_folder_name(path):
        with publishing_parts(path, overwrite=overwrite) as folder:
            sink_parts(folder, keys, 0, rows)
    else:
        with publishing(path) as draft:
            rows.sink_parquet(draft)


def partition_keys(schema: Schema, partition_by: IntoColumns) -> list[Column]:
    keys = find_keys(schema, partition_by, role="partition_by")
    for key in keys:
        if key.computed is not None and key.name in schema:
            raise InputError(f"A computed key would hide the column {key.name!r} from readers. Give it an `alias`.")
    return keys


def publishing_parts(path: str | Path, *, overwrite: bool) -> AbstractContextManager[str]:
    """A folder for `sink_parts`."""
    return publishing_folder(path, lambda folder: None if overwrite else _require_ours(folder))


def _require_ours(folder: Path) -> None:
    for file in folder.rglob("*"):
        if (file.is_symlink() or not file.is_dir()) and not _is_ours(file):
            raise InputError(
                f"Cannot replace the folder {folder}: polars-calib did not write {file.relative_to(folder)} in it, "
                "which would be lost. Choose a new folder, or pass `overwrite=True`."
            )


def _is_ours(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            return _MARK in pl.read_parquet_metadata(stream)
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return False


def sink_parts(folder: str, keys: Sequence[Column], number: int, rows: pl.LazyFrame) -> None:
    """Write `part-N.parquet` into a folder or, with keys, into Hive folders within it."""
    metadata = {_MARK: str(number)}
    if not keys:
        rows.sink_parquet(f"{folder}/part-{number:05}.parquet", metadata=metadata)
        return
    computed = [key.values.alias(key.name) for key in keys if key.computed is not None]
    if computed:
        rows = with_computed(rows, keys).with_columns(computed).drop(pl.selectors.starts_with(HIDDEN))
    names = [key.name for key in keys]
    parts = pl.PartitionBy(folder, key=names, file_path_provider=partial(_hive_path, number))
    rows.sink_parquet(parts, mkdir=True, metadata=metadata)


def _hive_path(number: int, file: Any) -> str:
    folders = []
    for key in file.partition_keys:
        value = nameless(key).cast(pl.String).item()
        written = "__HIVE_DEFAULT_PARTITION__" if value is None else quote(value, safe="")
        folders.append(f"{quote(key.name, safe='')}={written}")
    return "/".join([*folders, f"part-{number:05}-{file.index_in_partition:05}.parquet"])
