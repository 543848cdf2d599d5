"""Group keys as text for messages and captions."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.text import printable


def labels(keys: pl.DataFrame) -> list[str]:
    """A caption for each row of keys."""
    if not keys.width:
        return ["all rows"] * keys.height
    captions = []
    for row in keys.iter_rows(named=True):
        parts = [f"{name} = {'null' if key is None else key}" for name, key in row.items()]
        captions.append(printable(", ".join(parts)))
    return captions


def describe(keys: pl.DataFrame, rows: Array | Sequence[int], most: int = 3) -> str:
    """Names a few groups for an error message."""
    if not keys.width:
        return "the data"
    shown = []
    for row in rows[:most]:
        values = keys.row(int(row), named=True)
        shown.append(", ".join(f"{name}={key!r}" for name, key in values.items()))
    if len(rows) == 1:
        return f"group {shown[0]}"
    text = f"groups {'; '.join(shown)}"
    if len(rows) > most:
        text += f" and {len(rows) - most:,} more"
    return text


def of_the_first(rows: Array) -> str:
    """Follows a figure in a message that has just `describe`d these groups."""
    return " (in the first of them)" if len(rows) > 1 else ""


def unused_keys(keys: pl.DataFrame, used_rows: Array, place: str) -> str:
    """A sentence on the keys of a table that match no group, which is where a misspelt one shows."""
    unused = np.setdiff1d(np.arange(keys.height), used_rows)
    if not len(unused) or not keys.width:
        return ""
    return f" {place} list {describe(keys, unused)}, which the data lacks."
