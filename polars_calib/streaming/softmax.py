"""The softmax of a row's classes, as steps of a plan."""

from collections.abc import Sequence

import polars as pl

from polars_calib.frames import each, hidden, renamed

IN_LOGS, TOTAL = hidden("in logs"), hidden("total")
_TOP = hidden("top")


def with_exponentials(
    rows: pl.LazyFrame,
    logs: pl.Expr,
    *,
    names: Sequence[str],
    results: Sequence[str],
    plain: pl.Expr | None = None,
) -> pl.LazyFrame:
    """Add numbers in proportion to the exponentials of `logs`, and their `TOTAL`, which is 0 if all of them are.

    `logs` gives the columns `names`, and the numbers are named `results`. `plain` is a cheaper way to them, for the
    rows whose column `IN_LOGS` is false.
    """
    top = pl.max_horizontal(logs, -1e300)  # taking it off keeps the exponentials from overflowing
    numbers = (logs - pl.col(_TOP)).exp()
    if plain is not None:
        top = pl.when(IN_LOGS).then(top)
        numbers = pl.when(IN_LOGS).then(numbers).otherwise(plain)
    rows = rows.with_columns(top.alias(_TOP)).with_columns(renamed(numbers, names, results))
    return rows.with_columns(pl.sum_horizontal(each(results), ignore_nulls=False).alias(TOTAL))
