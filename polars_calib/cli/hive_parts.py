"""Keeps a Hive folder such as `lake/state=OH` like its neighbours when a transform replaces its files."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from polars_calib import InputError
from polars_calib.cli.formats import format_of
from polars_calib.cli.listings import list_files
from polars_calib.cli.places import Places
from polars_calib.storage import hive
from polars_calib.storage.access import is_remote


def keys_to_leave_out(source: str, output: str, *, partition_by: Sequence[str], on_cluster: bool) -> list[str]:
    """The keys that the replaced files have in their paths alone, and that the new ones must not store either."""
    if is_remote(source) or is_remote(output):
        return []
    target = Path(output).expanduser().resolve()
    folder = target if target.is_dir() else target.parent
    outer_keys = hive.keys_in([f"{folder}/"])
    if not outer_keys:
        return []
    files = list_files(source)
    if format_of(files[0]) == "csv" or not Places().held(output, files):
        return []

    stored = pl.scan_parquet(files[0], glob=False, hive_partitioning=False).collect_schema()
    unstored = [key for key in hive.keys_in(files) if key not in stored]
    left_out = [key for key in unstored if key in outer_keys]
    inner_keys = [key for key in hive.keys_in(files) if key not in outer_keys]
    keeps_folders = list(partition_by) == inner_keys
    # Our Hive folders store their keys, and `Partitions` cannot drop a column.
    keeps_columns = unstored == left_out and not (on_cluster and left_out)
    if _has_neighbours(target) and not (keeps_folders and keeps_columns):
        raise InputError(
            f"Cannot replace {output}: it is one partition of {target.parent}, and would no longer have the columns "
            "and folders of the others. Transform the whole data set with `--partition-by`, or choose another output."
        )
    return [key for key in left_out if key not in partition_by]


def _has_neighbours(folder: Path) -> bool:
    key, equals, _ = folder.name.partition("=")
    return bool(equals) and any(
        other != folder and other.name.startswith(f"{key}=") for other in folder.parent.iterdir()
    )
