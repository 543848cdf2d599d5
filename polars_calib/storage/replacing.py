"""Which existing folders an output may replace without `overwrite=True`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import file_scans
from polars_calib.storage import hive
from polars_calib.storage.datasets import Dataset
from polars_calib.storage.listing import DESKTOP_FILES
from polars_calib.storage.publishing import PART_NAME
from polars_calib.text import listing

_MARK = "polars_calib.part"


def our_mark(keys: Sequence[str | None]) -> dict[str, str]:
    """The metadata of each file that we write into a folder. It names the keys of the Hive folders above the file."""
    return {_MARK: json.dumps(keys)}


def require_ours(folder: Path) -> None:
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
            return pl.read_parquet_metadata(stream).get(_MARK) == our_mark(keys)[_MARK]
    except OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return False


def require_no_partition_lost(inputs: Sequence[pl.LazyFrame], *, old: Path, new: Path) -> None:
    """A job that adds or updates some Hive folders, and writes them to the whole data set, would delete the others."""
    before, after = _hive_folders(old), _hive_folders(new)
    lost = sorted(before - after)
    if not lost:
        return
    has_new_keys = hive.keys_in(lost) != hive.keys_in(sorted(after))
    if has_new_keys and _height_of(new) >= _height_of(old):
        return
    loses_half = len(lost) >= len(before) / 2
    adds_a_part = not has_new_keys and loses_half and _adds_rows(after, old=old, new=new)
    is_from_there = any(_reads_from(old, rows) for rows in inputs)
    if adds_a_part or is_from_there or (after <= before and _is_update(after, old=old, new=new)):
        raise InputError(
            f"Cannot replace the folder {old}: the job seems to write only a part of it, and does not write back "
            f"{listing(lost)}. Write to that part's own folder, or pass `overwrite=True` to delete the rest."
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


def _adds_rows(subfolders: Iterable[str], *, old: Path, new: Path) -> bool:
    return any(not (old / name).exists() or _height_of(new / name) > _height_of(old / name) for name in subfolders)


def _is_update(subfolders: Iterable[str], *, old: Path, new: Path) -> bool:
    """Whether these have as many rows as before, but other values. A DataFrame shows no more of where it came from."""
    is_changed = False
    for name in subfolders:
        if _height_of(old / name) != _height_of(new / name):
            return False
        is_changed = is_changed or _digest_of(old / name) != _digest_of(new / name)
    return is_changed


def _height_of(folder: Path) -> int:
    return sum(Dataset(folder).heights().values())


def _digest_of(folder: Path) -> int:
    """It does not depend on the order of the rows."""
    rows = pl.scan_parquet(list(folder.glob("part-*")), glob=False, hive_partitioning=False)
    return int(rows.select(pl.struct(pl.all()).hash().sum()).collect(engine="streaming").item())
