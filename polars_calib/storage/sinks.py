"""Writes rows as a Parquet file or folder that appears whole or not at all."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import HIDDEN, Schema, file_scans
from polars_calib.inputs.columns import Column, IntoColumns, find_keys, schema_of, with_computed
from polars_calib.storage import hive
from polars_calib.storage.access import DEFAULT_ACCESS, Access, is_remote
from polars_calib.storage.datasets import Dataset
from polars_calib.storage.listing import DESKTOP_FILES
from polars_calib.storage.object_stores import Bucket
from polars_calib.storage.publishing import PART_NAME, publishing, publishing_folder
from polars_calib.text import listing

_MARK = "polars_calib.part"  # in the metadata of each file of a folder: the keys of the Hive folders above it
_SHARE_THE_OUTPUT = "Every worker must reach the output under the same name: use a shared disk or an object store."


def is_folder_name(path: str | Path) -> bool:
    return not Path(path).suffix or str(path).endswith("/") or Path(path).expanduser().is_dir()


def sink_parquet(rows: pl.LazyFrame, path: str | Path, *, partition_by: IntoColumns, overwrite: bool) -> None:
    schema = rows.collect_schema()
    keys = partition_keys(schema, partition_by)
    if keys or is_folder_name(path):
        with publishing_parts(path, keys, inputs=[rows], overwrite=overwrite) as writer:
            written = writer.write(0, rows)
            writer.finish(written, schema)
    else:
        with publishing(path) as draft:
            rows.sink_parquet(draft)


def partition_keys(schema: Schema, partition_by: IntoColumns) -> list[Column]:
    keys = find_keys(schema, partition_by, role="partition_by")
    for key in keys:
        if key.computed is not None and key.name in schema:
            raise InputError(f"A computed key would hide the column {key.name!r} from readers. Give it an `alias`.")
    for name, dtype in schema_of(keys).items():
        hive.require_folder_key(name, dtype)
    return keys


@contextmanager
def publishing_parts(
    path: str | Path,
    keys: Sequence[Column],
    *,
    inputs: Sequence[pl.LazyFrame] = (),
    overwrite: bool,
    access: Access = DEFAULT_ACCESS,
) -> Iterator[PartWriter]:
    """A writer whose folder becomes `path` if the block ends well."""

    def require_replaceable(folder: Path) -> None:
        if not overwrite:
            _require_ours(folder)

    access = access.settled(path)
    with publishing_folder(path, require_replaceable, access) as folder:
        yield PartWriter(folder, keys, access)
        if not overwrite and not is_remote(path):
            _require_no_partition_lost(inputs, old=Path(path).expanduser().resolve(), new=Path(folder))


def _require_no_partition_lost(inputs: Sequence[pl.LazyFrame], *, old: Path, new: Path) -> None:
    """A query that reads one Hive folder of a data set, and writes to the whole, would delete all the others."""
    before, after = _hive_folders(old), _hive_folders(new)
    lost = sorted(before - after)
    if not lost or not any(_reads_from(old, rows) for rows in inputs):
        return
    has_new_keys = hive.keys_in(lost) != hive.keys_in(sorted(after))
    if has_new_keys and _height_of(new) >= _height_of(old):
        return
    raise InputError(
        f"Cannot replace the folder {old}: the query reads from it, but does not write back {listing(lost)}. "
        "Write to a new folder, or pass `overwrite=True` to delete those rows."
    )


def _hive_folders(folder: Path) -> set[str]:
    parents = {file.parent for file in folder.rglob("part-*") if file.is_file()} - {folder}
    return {f"{parent.relative_to(folder).as_posix()}/" for parent in parents}


def _reads_from(folder: Path, rows: pl.LazyFrame) -> bool:
    """For a folder of ours, whose files all have a `PART_NAME`."""
    for scan in file_scans(rows):
        files = scan.partition(" SCAN [")[2].removeprefix("file://")
        first = PART_NAME.search(files)
        if first and Path(files[: first.end()]).resolve().is_relative_to(folder):
            return True
    return False


def _height_of(folder: Path) -> int:
    return sum(Dataset(folder).heights().values())


def _require_ours(folder: Path) -> None:
    for file in folder.rglob("*"):
        is_subfolder = file.is_dir() and not file.is_symlink()
        if is_subfolder or file.name in DESKTOP_FILES:
            continue
        if not _is_ours(file, folder):
            raise InputError(
                f"Cannot replace the folder {folder}: polars-calib did not write {file.relative_to(folder)} in it, "
                "which would be lost. Choose a new folder, or pass `overwrite=True`."
            )


def _is_ours(file: Path, folder: Path) -> bool:
    """Whether an output to this very folder wrote it. One that was moved or renamed, the user means to keep."""
    *subfolders, name = file.relative_to(folder).parts
    keys = [subfolder.partition("=")[0] if "=" in subfolder else None for subfolder in subfolders]
    if file.is_symlink() or not file.is_file() or not PART_NAME.fullmatch(name):
        return False
    try:
        with file.open("rb") as stream:
            return pl.read_parquet_metadata(stream).get(_MARK) == json.dumps(keys)
    except OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return False


@dataclass(frozen=True)
class PartWriter:
    """Fills a draft folder. Workers each `write`, and the client then calls `finish`."""

    folder: str
    keys: Sequence[Column]
    access: Access

    def write(self, number: int, rows: pl.LazyFrame) -> list[str]:
        """Write `part-N.parquet` into the folder or, with keys, into Hive folders. Gives the files' relative paths."""
        if not is_remote(self.folder) and not Path(self.folder).is_dir():
            raise InputError(f"A worker cannot see the draft folder {self.folder}. {_SHARE_THE_OUTPUT}")
        if self.keys:
            return self._write_by_key(number, self._with_keys(rows))
        return self._write_one_file(number, rows)

    def finish(self, written: Sequence[str], schema: Schema) -> None:
        """Check that all these files are where the client looks, and that there is at least one."""
        if not written:  # no rows, so no keys; a folder without a file could not be read
            no_rows = self._with_keys(pl.LazyFrame(schema=dict(schema)))
            written = self._write_one_file(0, no_rows)
        missing = sorted(set(written) - self._present())
        if missing:
            raise InputError(
                f"{len(missing):,} of the {len(written):,} files written did not arrive, such as {missing[0]}, so "
                f"nothing is published. {_SHARE_THE_OUTPUT} A disk that ignores case cannot keep keys a and A apart."
            )

    def _with_keys(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        computed = [key.values.alias(key.name) for key in self.keys if key.computed is not None]
        if not computed:
            return rows
        return with_computed(rows, self.keys).with_columns(computed).drop(pl.selectors.starts_with(HIDDEN))

    def _write_one_file(self, number: int, rows: pl.LazyFrame) -> list[str]:
        name = f"part-{number:05}.parquet"
        rows.sink_parquet(f"{self.folder}/{name}", metadata={_MARK: json.dumps([])}, **self.access.for_polars())
        return [name]

    def _write_by_key(self, number: int, rows: pl.LazyFrame) -> list[str]:
        written = []

        def place(file: Any) -> str:
            folders = [hive.folder_name(key) for key in file.partition_keys]
            self._make_folders(folders)
            path = "/".join([*folders, f"part-{number:05}-{file.index_in_partition:05}.parquet"])
            written.append(path)
            return path

        names = [key.name for key in self.keys]
        parts = pl.PartitionBy(self.folder, key=names, file_path_provider=place)
        rows.sink_parquet(parts, metadata={_MARK: json.dumps(names)}, **self.access.for_polars())
        return written

    def _make_folders(self, names: Sequence[str]) -> None:
        """One at a time, so that a task that outlives its job fails, and does not bring the draft back."""
        if is_remote(self.folder):
            return
        folder = Path(self.folder)
        for name in names:
            folder = folder / name
            folder.mkdir(exist_ok=True)

    def _present(self) -> set[str]:
        if is_remote(self.folder):
            urls = Bucket(self.folder, self.access).files_under(self.folder)
            return {url.removeprefix(f"{self.folder}/") for url in urls}
        return {path.relative_to(self.folder).as_posix() for path in Path(self.folder).rglob("*")}
