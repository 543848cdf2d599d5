"""Applies fitted shifts to rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InfeasibleError, InputError
from polars_calib.execution.rows import CHANGED, Block
from polars_calib.execution.totals import Totals
from polars_calib.execution.transforms import Transform
from polars_calib.fitting.fit import Fit
from polars_calib.fitting.matching import Matcher
from polars_calib.inputs import guards
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Schema, listing, output_names, require_numbers, select
from polars_calib.raking import kernels


class MarginShifts(NamedTuple):
    keys: pl.DataFrame
    shifts: Array  # class columns by levels, in log odds if there is one column; NaN leaves a level unchanged


@dataclass(frozen=True)
class Promise:
    """What the rows must add up to if they are the ones that were fitted."""

    rows: float
    columns: int  # how many of the first class columns have targets
    sums: list[Array]  # for each margin, those columns by levels
    tol: float
    blocks: list[Block] | None  # the rows as the fit read them, which spares a DataFrame a second reading
    levels: list[Array]  # for each margin, the level of each cell


class Shifting(Transform):
    def __init__(
        self,
        schema: Schema,
        classes: Classes,
        margins: Sequence[MarginShifts],
        outputs: Sequence[str],
        unmatched: str | None,
        promise: Promise | None = None,
    ) -> None:
        self._classes, self._promise = classes, promise
        self._matchers = [Matcher(margin.keys, schema, unmatched) for margin in margins]
        self.inputs = [*(name for matcher in self._matchers for name in matcher.by), *classes.inputs]
        self.outputs = outputs
        # A last, idle level serves the rows whose group is not in the fit.
        self._idle = [np.append(np.isnan(margin.shifts[0]), True) for margin in margins]
        self._shifts = [np.pad(np.where(np.isnan(m.shifts), 0, m.shifts), ((0, 0), (0, 1))) for m in margins]
        self._factors = kernels.Factors.of(self._shifts[0]) if len(outputs) > 1 else None
        self._may_idle = all(unmatched == "keep" or idle[:-1].any() for idle in self._idle)

    @classmethod
    def of(cls, fit: Fit, schema: Schema, suffix: str, unmatched: str) -> "Shifting":
        require_numbers(schema, fit.columns, "class")
        margins = []
        for place, by in enumerate(fit.margins):
            part = fit.table if len(fit.margins) == 1 else fit.table.filter(fit.table["margin"] == place)
            margins.append(
                MarginShifts(select(part, by), np.stack([guards.floats(part[name]) for name in fit.columns]))
            )
        return cls(
            schema, Classes(fit.columns, floor=fit.floor), margins, output_names(schema, fit.columns, suffix), unmatched
        )

    def fill_part(self, frame: pl.DataFrame, rows: slice, out: Array) -> None:
        if self._promise is None or self._promise.blocks is None:
            return super().fill_part(frame, rows, out)
        values, weight, cells = self._promise.blocks[rows.start // (rows.stop - rows.start)]
        levels = [of_cell if cells is None else of_cell.take(cells) for of_cell in self._promise.levels]
        self._shift(values, levels, out)
        self._restore(frame, rows, out, weight, levels)

    def fill(self, batch: pl.DataFrame, out: Array, written: Totals | None) -> None:
        values, weight = self._classes.read(batch)
        matched = [matcher(batch) for matcher in self._matchers]
        levels = [np.zeros(1, np.int64) if rows is None else rows for rows in matched]
        self._shift(values, levels, out)
        self._restore(batch, slice(None), out, weight, levels)
        if written is not None and self._promise is not None:
            written.merge("rows", np.array([batch.height]))
            checked = out[: self._promise.columns]
            for place, (rows, idle) in enumerate(zip(matched, self._idle, strict=True)):
                cells = rows if rows is None or rows.min(initial=0) >= 0 else rows % len(idle)
                written.add(str(place), cells, checked if weight is None else checked * weight, len(idle))

    def _shift(self, values: Array, levels: list[Array], out: Array) -> None:
        with np.errstate(invalid="ignore"):
            if self._factors is None:
                kernels.shift_odds(values[0], self._row_shifts(levels)[0], out[0])
            elif len(levels) == 1:
                out /= kernels.unnormalised(Block(values, None, levels[0]), self._factors, out)[1]
            else:
                out /= kernels.unnormalised(
                    Block(values, None, None), kernels.Factors.of(self._row_shifts(levels)), out
                )[1]

    def _row_shifts(self, levels: list[Array]) -> Array:
        first, *others = (shifts.take(rows, axis=1) for shifts, rows in zip(self._shifts, levels, strict=True))
        return sum(others, first)

    def _restore(self, frame: pl.DataFrame, part: slice, out: Array, weight: Array | None, levels: list[Array]) -> None:
        """Put back the rows that no shift applies to, and refuse those that the shifts rule out."""
        stranded = np.isnan(out[0])
        if not self._may_idle and not stranded.any():
            return
        batch, idle = frame[part], np.ones(len(stranded), bool)
        for flags, rows in zip(self._idle, levels, strict=True):
            idle &= flags.take(rows)
        if len(lost := np.flatnonzero(stranded if weight is None else stranded & (weight > 0))):
            claim = f"Each row of {listing(self._classes.columns)} must allow a class whose target is above 0"
            examples = select(batch, dict.fromkeys(self.inputs))[lost[: guards.EXAMPLES]].to_dicts()
            raise guards.BadRows(
                guards.Fault(claim, "Fit with `floor=` to lift zeros.", len(lost), examples, InfeasibleError)
            )
        if len(kept := np.flatnonzero(idle | stranded)):
            out[:, kept] = guards.read(batch[kept], self._classes.rules["classes"])

    def verify(self, written: Totals) -> None:
        if (promise := self._promise) is None:
            return
        sums = written.result(max(len(idle) for idle in self._idle))
        if sums.get("rows", np.zeros(1))[0] != promise.rows:
            raise InputError(CHANGED)
        for place, expected in enumerate(promise.sums if promise.rows else []):
            gaps = np.abs(sums[str(place)][:, : expected.shape[1]] - expected)
            if (gaps > max(promise.tol / 2, 1e-11) * expected).any():
                raise InputError(CHANGED)
