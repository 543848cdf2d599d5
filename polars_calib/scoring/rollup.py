"""Scores from stored bucket tables."""

import json

import numpy as np
import polars as pl

from polars_calib.arrays import sum_by
from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame
from polars_calib.execution.groups import Groups, describe
from polars_calib.execution.sources import Source
from polars_calib.inputs.columns import Names, Schema, key_names, listing, literal, require_numbers
from polars_calib.inputs.guards import floats
from polars_calib.scoring.decomposition import Decomposition, score_columns
from polars_calib.scoring.losses import loss_named
from polars_calib.scoring.tables import FORMAT, LOSS_SUMS, STORED_SUMS, Layout, result_schema, score_table
from polars_calib.scoring.terms import Cells


class Rollup:
    """A checked request to add bucket tables up."""

    def __init__(self, schema: Schema, by: Names | None) -> None:
        rules = [rule for rule, name in LOSS_SUMS.items() if name in schema]
        if len(rules) > 1:
            raise InputError("These bucket tables do not line up: some use the Brier score and some the log loss.")
        if not rules or not {"layout", "forecast"} <= set(schema):
            raise InputError("`rollup` takes tables made by `buckets`, with all their columns.")
        self._rule = rules[0]
        self._sums = {"n": "n", "events": "events", **STORED_SUMS, LOSS_SUMS[self._rule]: "wl"}
        self._numbers = ["lower", "upper", "n_missing", "group_n", *self._sums]
        require_numbers(schema, self._numbers, "bucket table")
        self._columns = ["forecast", *score_columns(loss_named(self._rule))]
        self._input, self._by = schema, key_names(schema, by, self._columns)

    @property
    def schema(self) -> Schema:
        return result_schema({name: self._input[name] for name in self._by}, self._columns)

    def run(self, source: Source) -> pl.DataFrame:
        stored = pl.concat(source.each(self._read))
        if stored.is_empty():
            return pl.DataFrame(schema=dict(self.schema))
        layout = _layout(stored["layout"].cast(pl.String).unique(maintain_order=True).to_list())
        groups, forecast = Groups(self._input, self._by), stored["forecast"].cast(pl.String)
        group, loss = groups.add_all(stored), loss_named(self._rule, joint=layout.classes is not None)
        values = {name: floats(stored[name]) for name in self._numbers}
        if forecast.has_nulls() or not all((values[name] >= 0).all() for name in ["n_missing", *self._sums]):
            raise InputError("A bucket table is damaged: each row needs a forecaster, and sums of 0 or more.")
        sums = {term: values[name] for name, term in self._sums.items()}
        cells, parts, present = Cells(group, values["lower"], values["upper"], sums), {}, []
        for name in layout.classes or forecast.unique(maintain_order=True):
            own = np.flatnonzero((forecast == name).to_numpy())
            missing = sum_by(group[own], values["n_missing"][own], groups.size)
            present.append(np.bincount(group[own], minlength=groups.size) > 0)
            if layout.buckets.startswith(("Quantile", "Isotonic")):
                _require_whole(layout, groups.keys, cells.take(own), values["group_n"][own])
            used = cells.take(own[sums["n"][own] > 0]).pool_equal()
            parts[name] = Decomposition(used, missing, loss, layout.buckets.startswith("Isotonic"))
        if layout.classes and len({part.total(part.cells.sums["n"]).tobytes() for part in parts.values()}) > 1:
            raise InputError(f"A multiclass bucket table needs all its rows for each of {listing(layout.classes)}.")
        return score_table(groups.keys, parts, layout.classes is not None, present=None if layout.classes else present)

    def _read(self, frame: Frame) -> pl.DataFrame:
        columns = dict.fromkeys([*self._by, "forecast", "layout", *self._numbers])
        return frame.lazy().select(map(literal, columns)).collect()


def _layout(found: list[str]) -> Layout:
    try:
        fields = [json.loads(text) for text in found]
        if (newest := max(each["format"] for each in fields)) > FORMAT:
            raise InputError(
                f"A bucket table has format {newest}, and this release reads up to {FORMAT}. Upgrade polars-calib."
            )
        layouts = [Layout(**each) for each in fields]
    except (json.JSONDecodeError, TypeError, KeyError) as error:
        raise InputError("A bucket table is damaged: its `layout` column is not what `buckets` wrote.") from error
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            f"These bucket tables do not line up: {' and '.join(found[:2])}. Make them with the same options."
        )
    return layouts[0]


def _require_whole(layout: Layout, keys: pl.DataFrame, cells: Cells, group_n: np.ndarray) -> None:
    """Buckets that were cut from the data describe only the rows that they were cut from."""
    mixed = sum_by(cells.group, cells.sums["n"], keys.height)[cells.group] != group_n
    if (mixed := mixed & (group_n > 0)).any():
        raise InputError(
            f"{layout.buckets} buckets depend on their own rows, so those in "
            f"{describe(keys, np.unique(cells.group[mixed]))} "
            "do not line up. Store tables with fixed buckets, such as Nearest or LogOdds."
        )
