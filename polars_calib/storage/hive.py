"""Keys in folder names, such as `county=01001`."""

import re
from collections.abc import Iterable
from urllib.parse import quote

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import TEXT, nameless

_NULL = "__HIVE_DEFAULT_PARTITION__"
_KEY_AND_VALUE = re.compile(r"([^/\\=]+)=([^/\\]*)(?=[/\\])")
_CODE = re.compile(r"0\d+")
# Separators, wildcards, what Windows forbids, and an escape that only some readers would decode.
_NOT_IN_A_NAME = re.compile(r'[/\\=*?:"<>|\x00-\x1f]|%[0-9A-Fa-f]{2}')
_PLAIN_TYPES = (*TEXT, pl.Boolean, pl.Date, pl.Datetime, pl.Time)


def keys_in(files: Iterable[str]) -> list[str]:
    names = [name for file in files for name, _ in _KEY_AND_VALUE.findall(file)]
    return list(dict.fromkeys(names))


def keys_with_leading_zeros(files: Iterable[str]) -> set[str]:
    return {name for file in files for name, value in _KEY_AND_VALUE.findall(file) if _CODE.fullmatch(value)}


def require_folder_key(name: str, dtype: pl.DataType) -> None:
    if not name:
        raise InputError("Cannot partition by a column without a name. Rename it.")
    forbidden = _NOT_IN_A_NAME.search(name)
    if forbidden:
        raise InputError(f"Cannot partition by {name!r}: a folder's key cannot contain {forbidden[0]!r}. Rename it.")
    if not dtype.is_numeric() and not isinstance(dtype, _PLAIN_TYPES):
        raise InputError(
            f"Cannot partition by {name!r}: a {dtype} value cannot name a folder. Make it text, a number or a date."
        )


def folder_name(key: pl.Series) -> str:
    """The folder for a key's one value. Readers decode the value, but not the name."""
    values = nameless(key)
    if key.dtype == pl.Time:
        values = values.dt.to_string("%H:%M:%S%.f")  # a cast would drop the fraction of a second
    value = values.cast(pl.String).item()
    if value is None:
        return f"{key.name}={_NULL}"
    return f"{key.name}={quote(value, safe='')}"
