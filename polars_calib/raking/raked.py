"""A solved rake, and the two things made from it: the table for its own rows, and a fit to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide, times
from polars_calib.frames import select
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, formulas_of, names_of
from polars_calib.keys import keyed_table, sort_order
from polars_calib.raking.shifting import shift_columns
from polars_calib.solver.design import Design
from polars_calib.storage.fits import FitRecord, Unmatched
from polars_calib.streaming.transforms import Fitted, result_name

CHECKED_CLASSES = 8  # each result depends on all classes, so a few of them show any change


def share_columns(targeted: Sequence[str]) -> list[str]:
    return [f"{name}_{stage}" for name in targeted for stage in ("before", "after", "target")]


def _checksum_factors(targeted: int) -> Array:
    return np.arange(1.0, min(targeted, CHECKED_CLASSES) + 1)  # unequal, since the results always sum to 1


def row_checksum(classes: Classes, targeted: int) -> pl.Expr:
    terms = [pl.col(result_name(place)) * factor for place, factor in enumerate(_checksum_factors(targeted))]
    weight = None if classes.weight is None else classes.weight.floats
    return times(pl.sum_horizontal(terms), weight)


@dataclass(frozen=True, kw_only=True)
class Raked:
    classes: Classes
    by: list[Column]
    targeted: int  # how many of the first class columns have targets
    design: Design
    # By cell:
    rows: Array
    weight: Array
    before: Array  # the sums of the solver's classes
    after: Array
    # By level:
    matched: Array
    totals: Array  # of the solver's classes
    shifts: Array

    @cached_property
    def _idle(self) -> Array:
        return np.asarray(np.isnan(self.totals).all(axis=0))

    @cached_property
    def _column_shifts(self) -> Array:
        """The shift of each class column: against the pooled rest where there is one, else around 0."""
        shifts, columns = self.shifts, len(self.classes.columns)
        if self.classes.binary:
            return shifts[:1] - shifts[1:]
        finite = np.isfinite(shifts)
        origin = divide(np.where(finite, shifts, 0).sum(axis=0), finite.sum(axis=0), 0)
        if columns > self.targeted:
            origin = np.where(finite[-1], shifts[-1], origin)
        return (shifts - origin)[np.minimum(np.arange(columns), len(shifts) - 1)]

    @np.errstate(invalid="ignore")
    def fitted(self) -> Fitted:
        """For the `FittedTransform`."""
        idle = self.design.spread(~self._idle) == 0
        shifts = np.where(idle, np.nan, self.design.spread(np.where(self._idle, 0, self._column_shifts)))
        factors = _checksum_factors(self.targeted)
        checksum = np.where(idle, np.nan, np.dot(factors, self.after[: len(factors)]))
        return Fitted(keys=self.design.cells, values=shift_columns(shifts), rows=self.rows, checksum=checksum)

    def record(self) -> FitRecord:
        columns = names_of(self.classes.columns)
        weight, before, after = map(self.design.gather, (self.weight, self.before, self.after))
        shares = divide(np.stack([before, after, self.totals], axis=1)[: self.targeted], weight)
        names = share_columns(columns[: self.targeted])
        gaps = np.where(self.totals > 0, divide(np.abs(after - self.totals), self.totals, 0), 0)
        diagnostics = {
            "rows": self.design.gather(self.rows).astype(np.int64),
            "weight": weight,
            **dict(zip(names, shares.reshape(len(names), -1), strict=True)),
            "gap": gaps.max(axis=0),
        }
        shifts = np.where(self._idle, np.nan, self._column_shifts)
        return FitRecord(
            method="rake",
            columns=columns,
            margins=[levels.keys.columns for levels in self.design.margins],
            table=self._by_level(dict(zip(columns, shifts, strict=True))),
            diagnostics=self._by_level(diagnostics),
            floor=self.classes.floor,
            formulas=formulas_of([*self.classes.columns, *self.by]),
            unmatched=self._unmatched(),
        )

    def _unmatched(self) -> Unmatched:
        rows = self.rows[self.design.spread(self.matched * 1.0) == 0]
        return Unmatched(groups=int(np.count_nonzero(rows)), rows=int(rows.sum()))

    def _by_level(self, columns: dict[str, Array]) -> pl.DataFrame:
        """One row for each level with a target. Several margins stand one below another, numbered in `margin`."""
        parts = []
        for place, levels in enumerate(self.design.margins):
            order = sort_order(levels.keys)
            order = order[self.matched[levels.span][order]]
            own = {name: values[levels.span][order] for name, values in columns.items()}
            if self.design.single:
                return keyed_table(levels.keys, order, own)
            parts.append(keyed_table(levels.keys, order, {"margin": np.full(len(order), place), **own}))
        return select(pl.concat(parts, how="diagonal"), ["margin", *self.design.cells.columns, *columns])
