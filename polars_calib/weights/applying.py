"""New weights as expressions, for the rows that were fitted and for a stored fit."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import times
from polars_calib.frames import Schema, frame_of, hidden, hidden_names, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, names_of, require_new
from polars_calib.inputs.guard import guard
from polars_calib.storage.fits import FitRecord, changed_columns, key_columns, margin_table
from polars_calib.streaming.joining import join_table, must_be_in_fit, stored_table
from polars_calib.streaming.transforms import Output, Transform, result_name
from polars_calib.weights.options import Limits
from polars_calib.weights.ratios import LARGEST_SHIFT

RATIO, LOWEST, HIGHEST = hidden("ratio"), hidden("lowest"), hidden("highest")


def new_weight(old: Column | None, bounds: Limits, *, trimmed: bool) -> pl.Expr:
    """For rows with a `RATIO` and, if they are trimmed, their group's `LOWEST` and `HIGHEST` weight."""
    ratio = pl.col(RATIO).clip(*bounds) if bounds.given else pl.col(RATIO)
    new = times(ratio, None if old is None else old.floats)
    if trimmed:
        new = pl.when(new > 0).then(new.clip(pl.col(LOWEST), pl.col(HIGHEST))).otherwise(new)
    return new.alias(result_name(0))


def weight_output(schema: Schema, alias: str, old: list[Column]) -> Output:
    if alias not in names_of(old):
        require_new(schema, [alias], "alias")
    return Output(alias, pl.col(result_name(0)))


@dataclass(frozen=True, kw_only=True)
class _Applying:
    old: Column | None
    margins: list[tuple[list[Column], pl.DataFrame]]
    bounds: Limits
    trimmed: bool
    unmatched: str

    def __call__(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        checks = [] if self.old is None else [rules.weights(self.old)]
        shifts = hidden_names("shift", len(self.margins))
        for shift, (by, table) in zip(shifts, self.margins, strict=True):
            rows = join_table(rows, by, table)
            if self.unmatched == "raise":
                checks.append(must_be_in_fit(by, pl.col(shift).is_not_null()))
        ratio = pl.sum_horizontal(shifts, ignore_nulls=False).clip(upper_bound=LARGEST_SHIFT).exp()
        unchanged = pl.lit(1.0) if self.old is None else self.old.floats
        new = new_weight(self.old, self.bounds, trimmed=self.trimmed).fill_null(unchanged)
        rows = rows.with_columns(ratio.alias(RATIO)).with_columns(new)
        if not checks:
            return rows
        return guard(rows, rules.as_schema(checks), derived=[result_name(0)])


def is_trimmed(fit: FitRecord) -> bool:
    return "lowest" in fit.table.columns and "lowest" not in fit.by


def applying_weights(fit: FitRecord, schema: Schema, *, suffix: str, unmatched: str) -> Transform:
    old = changed_columns(fit, schema, "weight")
    trimmed = is_trimmed(fit)
    margins = []
    for place, shift in enumerate(hidden_names("shift", len(fit.margins))):
        table = margin_table(fit, place)
        by = key_columns(fit, schema, place)
        values = [table["shift"].alias(shift)]
        if trimmed and place == 0:
            values += [table["lowest"].alias(LOWEST), table["highest"].alias(HIGHEST)]
        margins.append((by, stored_table(select(table, fit.margins[place]), by, frame_of(values))))
    low, high = fit.options["bounds"]
    compute = _Applying(
        old=old[0] if old else None,
        margins=margins,
        bounds=Limits(low, np.inf if high is None else high),
        trimmed=trimmed,
        unmatched=unmatched,
    )
    return Transform(
        inputs=[*old, *(key for by, _ in margins for key in by)],
        outputs=[weight_output(schema, fit.options["alias"] + suffix, old)],
        compute=compute,
        skips={"in groups that the fit lacks": pl.col(RATIO).is_null()} if unmatched == "keep" else {},
    )
