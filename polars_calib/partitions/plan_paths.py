"""Finds the relative paths that a LazyFrame scans.

Polars has no call for that, and `explain` shows only the first of many. They are all in the serialised plan, which is
MessagePack. Python objects lie in it as pickles, and may hold further plans, as a lazy rake does.
"""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from polars_calib.errors import InputError
from polars_calib.storage.access import is_remote

_ESCAPE = 0xCC  # stands before each byte of a pickle that is above 127, itself included
_FILE_LIST = re.compile(rb"sources(?P<escapes>\xcc*)\x81\xcc*\xa5Paths")
_DELTA_PATH = re.compile(rb"table_uri_(?P<escapes>\xcc+)\x94")
_BEFORE_EACH_FILE = b"\x81\xa5inner"
_LENGTH_BYTES = {0xD9: 1, 0xDA: 2, 0xDB: 4, 0xDC: 2, 0xDD: 4}  # after MessagePack's tag of a longer text or list
_PICKLE_LENGTH_BYTES = {0x8C: 1, 0x58: 4}  # after pickle's tag of a text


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
    for marker in _FILE_LIST.finditer(serialised):
        stream = _bytes_after(marker)
        for _ in range(_read_length(stream)):
            _read(stream, len(_BEFORE_EACH_FILE))
            yield _read(stream, _read_length(stream)).decode()
    for marker in _DELTA_PATH.finditer(serialised):
        stream = _bytes_after(marker)
        length = _read(stream, _PICKLE_LENGTH_BYTES[next(stream)])
        yield _read(stream, int.from_bytes(length, "little")).decode()


def _bytes_after(marker: re.Match[bytes]) -> Iterator[int]:
    stream: Iterator[int] = iter(memoryview(marker.string)[marker.end() :])
    pickles_around = len(marker["escapes"]).bit_length()  # they give a byte 1, 3, 7... escapes
    for _ in range(pickles_around):
        stream = _unescaped(stream)
    return stream


def _unescaped(stream: Iterator[int]) -> Iterator[int]:
    for byte in stream:
        yield next(stream) if byte == _ESCAPE else byte


def _read(stream: Iterator[int], count: int) -> bytes:
    return bytes(itertools.islice(stream, count))


def _read_length(stream: Iterator[int]) -> int:
    """The length of the text or list that starts here. A short one has it in the tag's low bits."""
    tag = next(stream)
    if tag in _LENGTH_BYTES:
        return int.from_bytes(_read(stream, _LENGTH_BYTES[tag]), "big")
    is_text = tag >= 0xA0
    return tag & (0x1F if is_text else 0x0F)
