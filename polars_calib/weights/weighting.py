"""Calibrates row weights: rows collapse to cells, the solver runs on those, and each row takes its cell's ratio."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, divide, sum_by, times
from polars_calib.errors import InfeasibleError, InputError
from polars_calib.frames import floats, hidden, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import Column, names_of, require_new
from polars_calib.inputs.margins import Target, all_keys
from polars_calib.inputs.options import require_between, require_tolerance
from polars_calib.keys import describe
from polars_calib.solver.balancing import agree
from polars_calib.solver.design import Design, Levels, Overlap, align
from polars_calib.solver.rows import WEIGHT, require_finite_weight
from polars_calib.streaming.cell_sums import Summing
from polars_calib.streaming.passes import GROUP, Selection
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Fitted, FittedTransform, Transform, result_name
from polars_calib.weights.ratios import Ratios

Bounds = tuple[float | None, float | None]
_RATIO = hidden("ratio")


def limits(bounds: Bounds | None) -> tuple[float, float]:
    if bounds is None:
        return 0, np.inf
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"`bounds` must be a pair (lowest, highest) of new weight / old weight, not {bounds!r}.")
    low = 0 if bounds[0] is None else bounds[0]
    high = np.inf if bounds[1] is None else bounds[1]
    require_between(low, "bounds", 0, 1e300)
    require_between(high, "bounds", max(low, 1e-300), np.inf)
    return low, high


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """A checked request."""

    source: Source
    targets: list[Target]
    weight: Column | None
    alias: str
    bounds: tuple[float, float] = (0, np.inf)
    tol: float = 1e-9

    def __post_init__(self) -> None:
        require_tolerance(self.tol)
        if not isinstance(self.alias, str):
            raise InputError(f"`alias` must be a column name, not {self.alias!r}.")
        if self.alias not in names_of(self._inputs):
            require_new(self.source.schema, [self.alias], "alias")

    @property
    def _inputs(self) -> list[Column]:
        return [] if self.weight is None else [self.weight]

    def transform(self) -> Any:
        old_weight = None if self.weight is None else self.weight.floats
        transform = FittedTransform(
            by=all_keys(self.targets),
            values={_RATIO: pl.Float64()},
            joined=Transform(inputs=self._inputs, outputs=[self.alias], compute=partial(_reweighted, old_weight)),
            checksum=pl.col(result_name(0)),
            targets=[target.frame for target in self.targets],
        )
        return self.source.fit_transform(transform, self._fit)

    def _fit(self) -> Fitted:
        frames = [target.collect() for target in self.targets]
        cells, rows, weight = self._cell_sums()
        design = Design(cells, [target.keys for target in self.targets])
        margins = zip(self.targets, frames, design.margins, strict=True)
        totals = np.concatenate([_level_totals(*margin) for margin in margins], axis=1)
        ratio = np.zeros(cells.height)
        if cells.height:
            align(design, partial(self._require_agreement, totals[0]), partial(_scale_later, totals[0]))
            ratio = Ratios(design, totals, weight, self.bounds).run(self.tol)
        return Fitted(keys=cells, values=[pl.Series(_RATIO, ratio)], rows=rows, checksum=weight * ratio)

    def _cell_sums(self) -> tuple[pl.DataFrame, Array, Array]:
        """The cells' keys, rows and old weight."""
        terms = {"rows": None, "weight": pl.col(WEIGHT)}
        step = {WEIGHT: pl.lit(1.0) if self.weight is None else self.weight.floats}
        checks = [rules.weights(column) for column in self._inputs]
        selection = Selection(
            by=all_keys(self.targets), inputs=self._inputs, rules=checks, steps=[step], columns={WEIGHT: pl.col(WEIGHT)}
        )
        keys, table = self.source.gather(Summing.by_group(terms).as_pass(selection))
        rows, weight = (sum_by(table[GROUP].to_numpy(), floats(table[name]), keys.height) for name in terms)
        require_finite_weight(weight)
        return keys, rows, weight

    def _require_agreement(self, totals: Array, overlap: Overlap) -> None:
        first, second = overlap.totals(totals)
        published = np.add(*overlap.totals(np.ones(len(totals))))
        wrong = np.flatnonzero(~agree(first, second, published))
        if len(wrong):
            earlier, later = (self.targets[place].title for place in overlap.places)
            raise InputError(
                f"The margins disagree: {overlap.describe(wrong[0])}, {earlier} sums to {first[wrong[0]]:.10g} and "
                f"{later} to {second[wrong[0]]:.10g}. That is more than rounding. Scale them to the same population."
            )


def _reweighted(old_weight: pl.Expr | None, rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.with_columns(times(pl.col(_RATIO), old_weight).alias(result_name(0)))


def _scale_later(totals: Array, overlap: Overlap) -> bool:
    factor = divide(*overlap.totals(totals), 1)
    totals[overlap.margins[1].span] *= factor[overlap.sets[1]]
    return bool((np.abs(factor - 1) > 1e-14).any())


def _level_totals(target: Target, frame: pl.DataFrame, levels: Levels) -> Array:
    keys = select(frame, target.keys)
    given = target.values(frame, keys)[0]
    rows, totals = levels.match(target, frame)
    lost = np.flatnonzero(rows < 0)
    if len(lost):
        raise InputError(f"There is no total for {describe(levels.keys, lost)}. Add one, or merge or drop those rows.")
    absent = np.setdiff1d(np.flatnonzero(given), rows)
    if len(absent):
        raise InfeasibleError(
            f"No row is in {describe(keys, absent)}, whose total is above 0. "
            "Merge it with another level, or set it to 0."
        )
    return totals
