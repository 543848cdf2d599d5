"""Applies a stored rake: join each margin's parameters, work out the results, and check the rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InfeasibleError
from polars_calib.frames import Schema, each, floats, frame_of, hidden, select
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, names_of
from polars_calib.inputs.guard import guard
from polars_calib.inputs.options import Gaps
from polars_calib.inputs.rules import Rule, as_schema
from polars_calib.raking.choosing import form_of
from polars_calib.raking.forms import MOVED, Form, series_of
from polars_calib.raking.shifting import FAR, LogitShift, factor_of, is_far
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.joining import join_table, must_be_in_fit, stored_table
from polars_calib.streaming.transforms import Transform, outputs_for
from polars_calib.text import listing

_FOUND = hidden("found")


@dataclass(frozen=True)
class _Margin:
    by: list[Column]
    table: pl.DataFrame


@dataclass(frozen=True)
class _Applying:
    form: Form
    margins: list[_Margin]
    gaps: Gaps

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        classes = self.form.classes
        rules = classes.rules
        for place, margin in enumerate(self.margins):
            rows = join_table(rows, margin.by, margin.table)
            if self.gaps.unmatched == "raise":
                found = pl.col(_of_margin(_FOUND, place)).is_not_null()
                rules.append(classes.unless_missing(must_be_in_fit(margin.by, found)))
        if len(self.margins) > 1:
            rows = rows.with_columns(self._summed())
        if self.gaps.unreachable == "raise":
            rules.append(self._allows_a_class())
        return guard(self.form.results(rows), as_schema(rules), derived=[MOVED, *classes.names("result")])

    def _summed(self) -> list[pl.Expr]:
        """Each row's factors over all margins, which are null if no margin has any."""

        def of_each_margin(name: str) -> pl.Expr:
            return each(_of_margin(name, place) for place in range(len(self.margins)))

        names = self.form.classes.names("shift")
        has_any = pl.any_horizontal(of_each_margin(names[0]).is_not_null())
        far = pl.any_horizontal(of_each_margin(FAR))
        sums = {name: pl.when(has_any).then(pl.sum_horizontal(of_each_margin(name))) for name in names}
        return [*(factor_of(shift, far=far).alias(name) for name, shift in sums.items()), far.alias(FAR)]

    def _allows_a_class(self) -> Rule:
        columns = self.form.classes.columns
        shown = {column.name: column for margin in self.margins for column in [*margin.by, *columns[:8]]}
        return Rule(
            claim=f"Each row of {listing(names_of(columns))} must allow a class whose target is above 0",
            holds=pl.col(MOVED),
            advice='Fit with `floor=` to lift zeros, or pass `unreachable="keep"` to leave those rows unchanged.',
            example=pl.struct(column.values.alias(name) for name, column in shown.items()),
            error=InfeasibleError,
        )


def _of_margin(name: str, margin: int) -> str:
    return f"{name} of margin {margin}"


def applying_rake(fit: FitRecord, schema: Schema, *, suffix: str, gaps: Gaps) -> Transform:
    classes = Classes(fit.find_numbers(schema, "class"), floor=fit.floor, nullable=gaps.missing == "keep")
    form = form_of(classes, fit.options.get("keep_order", False)) if len(fit.margins) == 1 else LogitShift(classes)
    margins = [_stored_margin(fit, form, place, schema) for place in range(len(fit.margins))]
    return Transform(
        inputs=[*classes.columns, *(key for margin in margins for key in margin.by)],
        outputs=outputs_for(schema, classes.columns, suffix),
        compute=_Applying(form, margins, gaps),
        skips=_skips(fit, classes, gaps),
    )


def _skips(fit: FitRecord, classes: Classes, gaps: Gaps) -> dict[str, pl.Expr]:
    """The reasons for which this fit, with these options, may leave a row unchanged."""
    moved = pl.col(MOVED)
    skips = {}
    if gaps.missing == "keep":
        skips["without a prediction"] = classes.is_missing
    if gaps.unmatched == "keep" or fit.table[fit.columns[0]].has_nulls():
        skips["in groups that the fit did not rake"] = moved.is_null() & ~classes.is_missing
    if gaps.unreachable == "keep":
        skips["that the targets rule out"] = moved.eq_missing(False)
    return skips


def _stored_margin(fit: FitRecord, form: Form, place: int, schema: Schema) -> _Margin:
    table = fit.of_margin(fit.table, place)
    by = fit.find_keys(schema, place)
    parameters = np.stack([floats(table.get_column(name)) for name in form.parameters])
    found = pl.Series(_of_margin(_FOUND, place), np.ones(table.height, bool))
    if len(fit.margins) == 1:
        values = form.table(parameters)
    else:
        shifts = _shifts_to_sum(form.classes, parameters, len(fit.margins))
        values = [column.alias(_of_margin(column.name, place)) for column in shifts]
    return _Margin(by, stored_table(select(table, fit.margins[place]), by, frame_of([*values, found])))


def _shifts_to_sum(classes: Classes, shifts: Array, margins: int) -> list[pl.Series]:
    shifts = LogitShift(classes).relative(shifts)
    return [*series_of(classes.names("shift"), shifts), pl.Series(FAR, is_far(shifts, margins))]
