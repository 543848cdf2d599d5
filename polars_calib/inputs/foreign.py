"""Other libraries' tables, known by their classes' names so that none of those libraries is imported."""

from typing import Any

from polars_calib.errors import InputError

_CONVERSIONS = {
    ("pandas", "DataFrame"): ("a pandas DataFrame", "pl.from_pandas(df)"),
    ("pyarrow", "Table"): ("a PyArrow Table", "pl.from_arrow(table)"),
    ("pyarrow", "RecordBatch"): ("a PyArrow RecordBatch", "pl.from_arrow(batch)"),
    ("duckdb", "DuckDBPyRelation"): ("a DuckDB relation", "relation.pl()"),
}


def refuse_foreign(given: Any, taker: str) -> None:
    """Raise if this is a table that one line would convert."""
    for kind in type(given).__mro__:
        library = kind.__module__.partition(".")[0].lstrip("_")
        if (library, kind.__name__) in _CONVERSIONS:
            what, conversion = _CONVERSIONS[library, kind.__name__]
            raise InputError(f"{taker} takes Polars frames, not {what}. Convert it with `{conversion}`.")
