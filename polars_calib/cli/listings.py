"""A command lists each path once, so that its checks and its scan see the same files."""

import click

from polars_calib import InputError
from polars_calib.storage.datasets import Dataset


def dataset_at(source: str) -> Dataset:
    datasets = click.get_current_context().meta.setdefault(__name__, {})
    if source not in datasets:
        datasets[source] = Dataset(source)
    return datasets[source]


def list_files(source: str) -> list[str]:
    """A Delta table's log is not among them, so they are never a whole folder."""
    files = dataset_at(source).files
    if not files:
        raise InputError(f"The Delta table {source} has no rows.")
    return files
