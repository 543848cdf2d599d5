"""Checks a column's name where a command needs the column before the library sees it."""

from collections.abc import Collection

from polars_calib import InputError
from polars_calib.text import no_such_column


def require_column(columns: Collection[str], name: str, role: str, place: str = "the data") -> None:
    if name not in columns:
        raise InputError(no_such_column(columns, name, role, place))
