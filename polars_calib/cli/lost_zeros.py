"""Spreadsheets save the code 01001 as 1001. Such a key must not pass for one that merely has no target."""

import polars as pl

from polars_calib import InputError
from polars_calib.frames import TEXT, literal, nameless


def require_zeros_kept(text: pl.LazyFrame, known: pl.Series) -> None:
    """`text` is a CSV file's cells, and `known` the values of a key in the targets or the fit."""
    if not isinstance(known.dtype, TEXT):
        return
    codes = nameless(known).cast(pl.String).drop_nulls().unique()
    padded = codes.filter(codes.str.contains(r"^0\d+$"))
    shortened = padded.str.replace(r"^0+(\d)", "$1")
    originals = dict(zip(shortened, padded, strict=True))
    suspects = list(set(originals) - set(codes))
    if not suspects:
        return
    cell = literal(known.name).str.strip_chars()
    found = text.select(cell).filter(cell.is_in(suspects)).head(1).collect()
    if found.height:
        raise InputError(
            f"The key {known.name!r} has {found.item()!r} in the data, but {originals[found.item()]!r} in the targets "
            "or the fit. The file seems to have lost its leading zeros. Save it again with that column as text."
        )
