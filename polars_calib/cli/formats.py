"""File formats, by their extensions."""

from pathlib import Path

FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv", ".txt": "csv", ".json": "json"}
UNREADABLE = [".json", ".xlsx", ".xls", ".ods", ".gz", ".zip"]


def extension_of(path: str) -> str:
    return Path(path).suffix.lower()


def format_of(path: str) -> str | None:
    return FORMATS.get(extension_of(path))
