"""Finds the relative paths that a LazyFrame scans.

Polars has no call for that, and `explain` shows only the first of many. They are all in the serialised plan, which is
MessagePack.
"""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from polars_calib.errors import InputError
from polars_calib.storage.access import is_remote

_FILE_LIST = re.compile(rb"\xa7sources\x81\xa5Paths")
_BEFORE_EACH_FILE = b"\x81\xa5inner"
_LENGTH_BYTES = {0xD9: 1, 0xDA: 2, 0xDB: 4, 0xDC: 2, 0xDD: 4}  # that follow the tag of a longer text or list

# A Delta scan is a pickle within the plan, with \xcc before each byte above 127. Its path is a short or a long text.
_DELTA_PATH = re.compile(
    rb"table_uri_\xcc\x94(?:\xcc\x8c\xcc?.|X(?:\xcc?.){4})((?:\xcc.|[^\xcc])*?)\xcc\x94\xcc\x8c", re.S
)
_ESCAPED_BYTE = re.compile(rb"\xcc(.)", re.S)


def working_directory() -> str | None:
    """None if it has been deleted, which does not stop a process that uses absolute paths."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def require_same_files(plan: pl.LazyFrame, client_directory: str | None) -> None:
    """Refuse a plan that means other files in this process than on the client."""
    directory = working_directory()
    if directory == client_directory:
        return
    for path in _scanned_paths(plan):
        if not is_remote(path) and not Path(path).expanduser().is_absolute():
            raise InputError(
                f"A partition scans the relative path {path!r}, but its worker runs in {directory} and the client in "
                f"{client_directory}. Scan an absolute path, or use `Partitions.scan_parquet`."
            )


def _scanned_paths(plan: pl.LazyFrame) -> Iterator[str]:
    serialised = plan.serialize()
    stream = io.BytesIO(serialised)
    for file_list in _FILE_LIST.finditer(serialised):
        stream.seek(file_list.end())
        for _ in range(_read_length(stream)):
            stream.read(len(_BEFORE_EACH_FILE))
            yield stream.read(_read_length(stream)).decode()
    for escaped in _DELTA_PATH.findall(serialised):
        yield _ESCAPED_BYTE.sub(rb"\1", escaped).decode()


def _read_length(stream: io.BytesIO) -> int:
    """The length of the text or list that starts here. A short one has it in the tag's low bits."""
    tag = stream.read(1)[0]
    if tag in _LENGTH_BYTES:
        return int.from_bytes(stream.read(_LENGTH_BYTES[tag]), "big")
    is_text = tag >= 0xA0
    return tag & (0x1F if is_text else 0x0F)
