"""Names and values as SQL."""

import math
from collections.abc import Sequence

from polars_calib.errors import InputError


def identifier(name: str) -> str:
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"A name in SQL must be text that is not empty and has no NUL, unlike {name!r}. Rename it.")
    return '"' + name.replace('"', '""') + '"'


def text(value: str) -> str:
    pieces = ["'" + piece.replace("'", "''") + "'" for piece in value.split("\\")]
    # PostgreSQL can be set to read backslashes as escapes. This is one backslash either way.
    return joined(r"|| substr('\\', 1, 1) ||", pieces)


def number(value: float) -> str:
    """A finite double, or NULL for NaN.

    Without an exponent, DuckDB reads a DECIMAL. With fewer than 17 digits, SQLite may read the next double.
    """
    if math.isnan(value):
        return "NULL"
    digits, exponent = f"{value:.16e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"


def as_double(value: str) -> str:
    return f"CAST({value} AS DOUBLE PRECISION)"


def joined(operator: str, terms: Sequence[str]) -> str:
    """The terms with an operator between them, as a shallow tree, since databases limit an expression's depth."""
    if len(terms) == 1:
        return terms[0]
    if len(terms) > 16:
        middle = len(terms) // 2
        terms = [joined(operator, terms[:middle]), joined(operator, terms[middle:])]
    return "(" + f" {operator} ".join(terms) + ")"
