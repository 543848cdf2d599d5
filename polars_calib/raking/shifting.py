"""Applies fitted shifts to rows: join each class's factor, multiply, and divide by the row's total."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InfeasibleError
from polars_calib.frames import Schema, floats, frame_of, hidden, indicator, select
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, names_of, output_names
from polars_calib.inputs.guard import guard
from polars_calib.inputs.rules import Rule, as_schema
from polars_calib.solver.kernels import below_zero
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.transforms import Transform, join_table, must_be_in_fit, result_name, stored_table
from polars_calib.text import listing

FAR_SHIFT = 200  # past this, the exponential of a shift could overflow or hide a small probability
_FAR, _FOUND, _MOVED = hidden("far"), hidden("found"), hidden("moved")
_TOP, _TOTAL = hidden("top"), hidden("total")


def factor_of(shift: pl.Expr, *, far: pl.Expr) -> pl.Expr:
    """What multiplies the odds. A `far` shift stands for itself, and is added to their logarithm."""
    return pl.when(far).then(shift).otherwise(shift.exp())


def shifted_probability(p: pl.Expr, factor: pl.Expr, *, far: pl.Expr) -> pl.Expr:
    """Shift the log odds, or give NaN where that rules the row out. Each step is monotonic, so no ranks flip."""
    odds_against = (1 - p) / p / factor
    in_logarithms = ((1 - p).log() - p.log() - factor).exp()
    return 1 / (1 + pl.when(far).then(in_logarithms).otherwise(odds_against))


def _shift_name(place: int) -> str:
    return hidden(f"shift {place}")


def _given_name(place: int) -> str:
    return hidden(f"given {place}")


def shift_schema(classes: int) -> Schema:
    return {**{_shift_name(place): pl.Float64() for place in range(classes)}, _FAR: pl.Boolean()}


def shift_columns(shifts: Array, margins: int = 1) -> list[pl.Series]:
    """The columns that `shifted` needs, from classes by levels. A level whose shifts are NaN is left unchanged.

    They hold factors, which spares each row an exponential. Shifts of several margins must be added up first.
    """
    if len(shifts) > 1:
        shifts = below_zero(shifts)
    far = np.abs(shifts).max(axis=0) > FAR_SHIFT / margins
    if margins == 1:
        shifts = np.exp(shifts, out=shifts.copy(), where=~far)
    columns = [pl.Series(_shift_name(place), values, nan_to_null=True) for place, values in enumerate(shifts)]
    return [*columns, pl.Series(_FAR, far)]


def shifted(classes: Classes, rows: pl.LazyFrame) -> pl.LazyFrame:
    """The results of rows that have `shift_columns`. One that no shift applies to, or that they rule out, stays."""
    return _results(classes, _scaled(classes, rows))


def _scaled(classes: Classes, rows: pl.LazyFrame) -> pl.LazyFrame:
    """Add the shifted probabilities and their total, which is 0 where the shifts rule a row out.

    A single probability needs no dividing, so its total is 1.
    """
    places = range(len(classes.columns))
    rows = rows.with_columns(given.alias(_given_name(place)) for place, given in enumerate(classes.given))
    probabilities = classes.floored if classes.floor else [pl.col(_given_name(place)) for place in places]
    factors = [pl.col(_shift_name(place)) for place in places]
    far = pl.col(_FAR)
    if classes.binary:
        result = shifted_probability(probabilities[0], factors[0], far=far)
        rows = rows.with_columns(result.alias(result_name(0)))
        return rows.with_columns(indicator(pl.col(result_name(0)).is_not_nan()).alias(_TOTAL))
    logs = [p.log() + shift for p, shift in zip(probabilities, factors, strict=True)]
    top = pl.when(far).then(pl.max_horizontal(*logs, -1e300))
    scaled = {
        result_name(place): pl.when(far).then((logs[place] - pl.col(_TOP)).exp()).otherwise(p * factors[place])
        for place, p in enumerate(probabilities)
    }
    rows = rows.with_columns(top.alias(_TOP)).with_columns(**scaled)
    return rows.with_columns(pl.sum_horizontal(list(scaled), ignore_nulls=False).alias(_TOTAL))


def _results(classes: Classes, scaled: pl.LazyFrame) -> pl.LazyFrame:
    total, moved = pl.col(_TOTAL), pl.col(_MOVED)
    return scaled.with_columns((total > 0).alias(_MOVED)).with_columns(
        pl.when(moved).then(pl.col(result_name(place)) / total).otherwise(_given_name(place))
        for place in range(len(classes.columns))
    )


@dataclass(frozen=True)
class _Margin:
    by: list[Column]
    table: pl.DataFrame


@dataclass(frozen=True)
class _Applying:
    classes: Classes
    margins: list[_Margin]
    unmatched: str

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        rules = self.classes.rules
        for place, margin in enumerate(self.margins):
            rows = join_table(rows, margin.by, margin.table)
            if self.unmatched == "raise":
                rules.append(must_be_in_fit(margin.by, pl.col(self._own(_FOUND, place)).is_not_null()))
        if len(self.margins) > 1:
            rows = rows.with_columns(self._summed())
        checked = guard(_scaled(self.classes, rows), as_schema([*rules, self._allows_a_class()]), derived=[_TOTAL])
        return _results(self.classes, checked)

    def _own(self, name: str, margin: int) -> str:
        return _of_margin(name, margin, len(self.margins))

    def _summed(self) -> list[pl.Expr]:
        """Each row's factors over all margins, which are null if no margin has any."""

        def of_each_margin(name: str) -> list[pl.Expr]:
            return [pl.col(self._own(name, place)) for place in range(len(self.margins))]

        has_any = pl.coalesce(of_each_margin(_shift_name(0))).is_not_null()
        names = [_shift_name(place) for place in range(len(self.classes.columns))]
        far = pl.any_horizontal(of_each_margin(_FAR))
        sums = {name: pl.when(has_any).then(pl.sum_horizontal(of_each_margin(name))) for name in names}
        return [*(factor_of(shift, far=far).alias(name) for name, shift in sums.items()), far.alias(_FAR)]

    def _allows_a_class(self) -> Rule:
        shown = {column.name: column for margin in self.margins for column in [*margin.by, *self.classes.columns]}
        return Rule(
            claim=f"Each row of {listing(names_of(self.classes.columns))} must allow a class whose target is above 0",
            holds=pl.col(_TOTAL) > 0,
            advice="Fit with `floor=` to lift zeros.",
            example=pl.struct(column.values.alias(name) for name, column in shown.items()),
            error=InfeasibleError,
        )


def _of_margin(name: str, margin: int, margins: int) -> str:
    if margins == 1:
        return name
    return f"{name} of margin {margin}"


def applying_rake(fit: FitRecord, schema: Schema, *, suffix: str, unmatched: str) -> Transform:
    classes = Classes(fit.find_numbers(schema, "class"), floor=fit.floor)
    margins = [_stored_margin(fit, place, keys, schema) for place, keys in enumerate(fit.margins)]
    outputs = output_names(schema, classes.columns, suffix)
    inputs = [*classes.columns, *(key for margin in margins for key in margin.by)]
    return Transform(inputs=inputs, outputs=outputs, compute=_Applying(classes, margins, unmatched))


def _stored_margin(fit: FitRecord, place: int, key_names: Sequence[str], schema: Schema) -> _Margin:
    table = fit.of_margin(fit.table, place)
    by = fit.find_keys(schema, place)
    keys = select(table, key_names)
    shifts = np.stack([floats(table.get_column(name)) for name in fit.columns])
    columns = [*shift_columns(shifts, len(fit.margins)), pl.Series(_FOUND, np.ones(table.height, bool))]
    values = frame_of(column.alias(_of_margin(column.name, place, len(fit.margins))) for column in columns)
    return _Margin(by, stored_table(keys, by, values))
