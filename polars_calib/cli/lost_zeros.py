"""Spreadsheets save the code 01001 as 1001, and pandas as 1001.0. That must not pass for a group without a target."""

import polars as pl

from polars_calib import InputError
from polars_calib.cli.reading import Data, schema_of
from polars_calib.frames import TEXT, literal, nameless

_CODE = r"^0*(\d+)(?:\.0+)?$"


def require_zeros_kept(data: Data, known: pl.Series) -> None:
    """`known` has the values of one key in the targets or the fit. A cluster's rows are not read for this."""
    are_texts = isinstance(known.dtype, TEXT) and isinstance(schema_of(data).get(known.name), TEXT)
    if not are_texts or not isinstance(data, pl.LazyFrame):
        return
    theirs = _codes(known)
    if theirs.is_empty():
        return
    ours = _codes(data.select(literal(known.name)).unique().collect().to_series())
    only_ours, only_theirs = ours.join(theirs, on="key", how="anti"), theirs.join(ours, on="key", how="anti")
    alike = only_ours.join(only_theirs, on="number").sort("number", "key")
    if alike.height:
        raise InputError(
            f"The key {known.name!r} has {alike['key'][0]!r} in the data, but {alike['key_right'][0]!r} in the targets "
            "or the fit. One file seems to have lost its leading zeros. Save it again with that column as text."
        )


def _codes(keys: pl.Series) -> pl.DataFrame:
    """The keys that spell whole numbers, with those numbers."""
    texts = nameless(keys).cast(pl.String).unique()
    return pl.DataFrame({"key": texts, "number": texts.str.extract(_CODE)}).drop_nulls()
