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
from polars_calib.inputs.options import SkipOptions
from polars_calib.inputs.rules import Rule, as_schema
from polars_calib.raking.choosing import method_for
from polars_calib.raking.methods import HAS_RESULT, RakeMethod, series_of
from polars_calib.raking.shifting import LogitShift, factor_of, needs_logs
from polars_calib.storage.fits import FitRecord, changed_columns, key_columns, margin_table
from polars_calib.streaming.joining import join_table, must_be_in_fit, stored_table
from polars_calib.streaming.softmax import IN_LOGS
from polars_calib.streaming.transforms import Transform, outputs_for
from polars_calib.text import listing

_FOUND = hidden("found")


@dataclass(frozen=True)
class _Margin:
    by: list[Column]
    table: pl.DataFrame


@dataclass(frozen=True)
class _Applying:
    method: RakeMethod
    margins: list[_Margin]
    skipping: SkipOptions

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        classes = self.method.classes
        rules = classes.rules
        for place, margin in enumerate(self.margins):
            rows = join_table(rows, margin.by, margin.table)
            if self.skipping.unmatched == "raise":
                found = pl.col(_of_margin(_FOUND, place)).is_not_null()
                rules.append(classes.unless_missing(must_be_in_fit(margin.by, found)))
        if len(self.margins) > 1:
            rows = rows.with_columns(self._summed())
        if self.skipping.unreachable == "raise":
            rules.append(self._allows_a_class())
        return guard(self.method.results(rows), as_schema(rules), derived=[HAS_RESULT, *classes.names("result")])

    def _summed(self) -> list[pl.Expr]:
        """Each row's factors over all margins, which are null if no margin has any."""

        def of_each_margin(name: str) -> pl.Expr:
            return each(_of_margin(name, place) for place in range(len(self.margins)))

        shifts, factors = self.method.classes.names("shift"), self.method.classes.names("factor")
        has_any = pl.any_horizontal(of_each_margin(shifts[0]).is_not_null())
        in_logs = pl.any_horizontal(of_each_margin(IN_LOGS))
        columns = [in_logs.alias(IN_LOGS)]
        for shift, factor in zip(shifts, factors, strict=True):
            summed = pl.when(has_any).then(pl.sum_horizontal(of_each_margin(shift)))
            columns.append(factor_of(summed, in_logs=in_logs).alias(factor))
        return columns

    def _allows_a_class(self) -> Rule:
        columns = self.method.classes.columns
        shown = {column.name: column for margin in self.margins for column in [*margin.by, *columns[:8]]}
        return Rule(
            claim=f"Each row of {listing(names_of(columns))} must allow a class whose target is above 0",
            holds=pl.col(HAS_RESULT),
            advice='Fit with `floor=` to lift zeros, or pass `unreachable="keep"` to leave those rows unchanged.',
            example=pl.struct(column.values.alias(name) for name, column in shown.items()),
            error=InfeasibleError,
        )


def _of_margin(name: str, margin: int) -> str:
    return f"{name} of margin {margin}"


def applying_rake(fit: FitRecord, schema: Schema, *, suffix: str, skipping: SkipOptions) -> Transform:
    classes = Classes(changed_columns(fit, schema, "class"), floor=fit.floor, nullable=skipping.missing == "keep")
    method = method_for(classes, fit.options.get("keep_order", False)) if len(fit.margins) == 1 else LogitShift(classes)
    margins = [_stored_margin(fit, method, place, schema) for place in range(len(fit.margins))]
    return Transform(
        inputs=[*classes.columns, *(key for margin in margins for key in margin.by)],
        outputs=outputs_for(schema, classes.columns, suffix),
        compute=_Applying(method, margins, skipping),
        skips=_skips(fit, classes, skipping),
    )


def _skips(fit: FitRecord, classes: Classes, skipping: SkipOptions) -> dict[str, pl.Expr]:
    """The reasons for which this fit, with these options, may leave a row unchanged."""
    has_result = pl.col(HAS_RESULT)
    skips = {}
    if skipping.missing == "keep":
        skips["without a prediction"] = classes.is_missing
    if skipping.unmatched == "keep" or fit.table[fit.columns[0]].has_nulls():
        skips["in groups that the fit did not rake"] = has_result.is_null() & ~classes.is_missing
    if skipping.unreachable == "keep":
        skips["that the targets rule out"] = has_result.eq_missing(False)
    return skips


def _stored_margin(fit: FitRecord, method: RakeMethod, place: int, schema: Schema) -> _Margin:
    table = margin_table(fit, place)
    by = key_columns(fit, schema, place)
    parameters = np.stack([floats(table.get_column(name)) for name in method.parameters])
    found = pl.Series(_of_margin(_FOUND, place), np.ones(table.height, np.uint8))  # Booleans join more slowly
    if len(fit.margins) == 1:
        values = method.table(parameters)
    else:
        shifts = _shifts_to_sum(method.classes, parameters, len(fit.margins))
        values = [column.alias(_of_margin(column.name, place)) for column in shifts]
    return _Margin(by, stored_table(select(table, fit.margins[place]), by, frame_of([*values, found])))


def _shifts_to_sum(classes: Classes, shifts: Array, margins: int) -> list[pl.Series]:
    shifts = LogitShift(classes).relative(shifts)
    return [*series_of(classes.names("shift"), shifts), pl.Series(IN_LOGS, needs_logs(shifts, margins))]
