"""A solved rake, and the two things made from it: a transform of its own rows, and a `Fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide
from polars_calib.execution.groups import sort_order, table
from polars_calib.execution.rows import Block
from polars_calib.fitting.fit import Fit
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Schema, select
from polars_calib.raking.design import Design
from polars_calib.raking.shifting import MarginShifts, Promise, Shifting


def share_columns(targeted: Sequence[str]) -> list[str]:
    return [f"{name}_{stage}" for name in targeted for stage in ("before", "after", "target")]


@dataclass(frozen=True)
class Raked:
    """The arrays are by level or, from `totals` on, of the solver's classes by levels."""

    classes: Classes
    targeted: int  # how many of the first class columns have targets
    design: Design
    blocks: list[Block] | None
    rows: Array
    weight: Array
    matched: Array
    totals: Array
    before: Array
    after: Array
    shifts: Array

    @cached_property
    def _column_shifts(self) -> Array:
        """The shift of each class column: against the pooled rest where there is one, else around 0."""
        shifts, columns = self.shifts, len(self.classes.columns)
        if columns == 1:
            shifts = shifts[:1] - shifts[1:]
        else:
            finite = np.isfinite(shifts)
            middle = divide(np.where(finite, shifts, 0).sum(axis=0), finite.sum(axis=0), 0)
            origin = np.where(finite[-1], shifts[-1], middle) if columns > self.targeted else middle
            shifts = (shifts - origin)[np.minimum(np.arange(columns), len(shifts) - 1)]
        return np.where(np.isnan(self.totals).all(axis=0), np.nan, shifts)

    def shifting(self, schema: Schema, outputs: Sequence[str], tol: float) -> Shifting:
        margins = self.design.margins
        expected = np.where(np.isnan(self.totals), np.nan, self.after)[: self.targeted]
        sums, of_cell = [expected[:, m.span] for m in margins], [m.of_cell for m in margins]
        promise = Promise(self.rows[margins[0].span].sum(), self.targeted, sums, tol, self.blocks, of_cell)
        shifts = [MarginShifts(m.keys, self._column_shifts[:, m.span]) for m in margins]
        return Shifting(schema, self.classes, shifts, outputs, None, promise)

    def fit(self) -> Fit:
        columns, names = self.classes.columns, share_columns(self.classes.columns[: self.targeted])
        shares = divide(np.stack([self.before, self.after, self.totals], axis=1)[: self.targeted], self.weight)
        gap = np.where(self.totals > 0, divide(np.abs(self.after - self.totals), self.totals, 0), 0).max(axis=0)
        diagnostics = {"rows": self.rows.astype(np.int64), "weight": self.weight}
        diagnostics |= dict(zip(names, shares.reshape(len(names), -1), strict=True)) | {"gap": gap}
        shifts = dict(zip(columns, self._column_shifts, strict=True))
        margins = [levels.keys.columns for levels in self.design.margins]
        return Fit("rake", columns, margins, self._table(shifts), self._table(diagnostics), self.classes.floor)

    def _table(self, columns: dict[str, Array]) -> pl.DataFrame:
        """One row for each level with a target. Several margins stand one below another, numbered in `margin`."""
        parts = []
        for place, levels in enumerate(self.design.margins):
            order = sort_order(levels.keys)
            order = order[self.matched[levels.span][order]]
            number = {} if self.design.single else {"margin": np.full(len(order), place)}
            own = {name: values[levels.span][order] for name, values in columns.items()}
            parts.append(table(levels.keys, order, number | own))
        if self.design.single:
            return parts[0]
        return select(pl.concat(parts, how="diagonal"), ["margin", *self.design.cells.columns, *columns])
