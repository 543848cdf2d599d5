"""Finds the fitted values for each row's group."""

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.execution.groups import Lookup, require_matching_types
from polars_calib.execution.rows import CHANGED
from polars_calib.inputs.columns import Schema, key_names, listing, require_choice, select
from polars_calib.inputs.guards import EXAMPLES, BadRows, Fault


def require_unmatched(unmatched: str) -> None:
    require_choice(unmatched, "unmatched", ["raise", "keep"])


class Matcher:
    """Each row's place in a fit's table of keys; -1 for a group that the fit lacks, if those are kept.

    `unmatched=None` says that the keys are those of these very rows.
    """

    def __init__(self, keys: pl.DataFrame, schema: Schema, unmatched: str | None) -> None:
        self.by = key_names(schema, keys.columns)
        require_matching_types(keys.schema, schema, "the fit")
        self._lookup, self._unmatched = Lookup(keys, schema), unmatched
        self._whole = not self.by and keys.height == 1

    def __call__(self, batch: pl.DataFrame) -> Array | None:
        """None if the fit has no groups."""
        if self._whole:
            return None
        rows = self._lookup(batch)
        if self._unmatched != "keep" and rows.min(initial=0) < 0:
            if self._unmatched is None:
                raise InputError(CHANGED)
            lost = np.flatnonzero(rows < 0)
            keys = [
                key[0] if len(key) == 1 else key for key in dict.fromkeys(select(batch, self.by)[lost[:1000]].rows())
            ]
            advice = 'Fit those groups too, or pass `unmatched="keep"` to leave their rows unchanged.'
            raise BadRows(Fault(f"Each {listing(self.by)} must be in the fit", advice, len(lost), keys[:EXAMPLES]))
        return rows
