"""Loads Pandera without pandas.

Pandera imports pandas wherever that is installed, which doubles the time that a command takes to start. No command
needs it. The library cannot do the same, since its user may want Pandera's pandas schemas in the same process.
"""

import importlib
import sys
from typing import Any


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("No module named 'pandas'", name=name)  # the words that Pandera looks for


def load_pandera() -> None:
    finder: Any = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module("pandera.polars")
    finally:
        sys.meta_path.remove(finder)
