"""Writes rows as a Parquet file or folder that appears whole or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import HIDDEN, Schema
from polars_calib.inputs.columns import Column, IntoColumns, find_keys, schema_of, with_computed
from polars_calib.storage import hive
from polars_calib.storage.access import DEFAULT_ACCESS, Access, is_remote
from polars_calib.storage.object_stores import Bucket
from polars_calib.storage.publishing import publishing, publishing_folder
from polars_calib.storage.replacing import our_mark, require_no_partition_lost, require_ours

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
            require_ours(folder)

    access = access.settled(path)
    with publishing_folder(path, require_replaceable, access) as folder:
        yield PartWriter(folder, keys, access)
        if not overwrite and not is_remote(path):
            require_no_partition_lost(inputs, old=Path(path).expanduser().resolve(), new=Path(folder))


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
        rows.sink_parquet(f"{self.folder}/{name}", metadata=our_mark([]), **self.access.for_polars())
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
        rows.sink_parquet(parts, metadata=our_mark(names), **self.access.for_polars())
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
