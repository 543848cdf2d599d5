"""Calibrates row weights: rows collapse to cells, the solver runs on those, and each row takes its cell's ratio."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, sum_by, times
from polars_calib.errors import InfeasibleError, InputError
from polars_calib.execution.groups import describe
from polars_calib.execution.rows import CHANGED, Block, Reading
from polars_calib.execution.sources import Source
from polars_calib.execution.totals import Totals
from polars_calib.execution.transforms import Transform
from polars_calib.fitting.matching import Matcher
from polars_calib.inputs import guards, rules
from polars_calib.inputs.columns import Schema, require_between, require_new, require_numbers, select
from polars_calib.raking.balancing import Balancing, Curvature, agree
from polars_calib.raking.design import Design, Levels, Overlap, align
from polars_calib.raking.margins import Target, WeightTargets, weight_targets

Bounds = tuple[float | None, float | None]


class Weighting:
    """A checked request."""

    def __init__(
        self,
        schema: Schema,
        margins: WeightTargets | Sequence[WeightTargets],
        weight: str | None,
        bounds: Bounds | None,
        alias: str,
        tol: float,
    ) -> None:
        self.targets = weight_targets(schema, margins)
        require_numbers(schema, [weight], "weight")
        require_between(tol, "tol", 1e-13, 0.5)
        if not isinstance(alias, str):
            raise InputError(f"`alias` must be a column name, not {alias!r}.")
        require_new(schema, [alias] if alias != weight else [], "alias")
        self._schema, self._weight, self._bounds, self._alias, self._tol = schema, weight, _limits(bounds), alias, tol

    def transform(self, source: Source) -> "_Reweighting":
        frames = [target.collect() for target in self.targets]
        by = list(dict.fromkeys(name for target in self.targets for name in target.by))
        columns = [self._weight] if self._weight is not None else [] if by else list(self._schema)[:1]
        cells, sums, _ = source.survey(Reading(self._schema, by, columns, self._read))
        design = Design(cells, [target.by for target in self.targets])
        found = zip(self.targets, frames, design.margins, strict=True)
        totals = np.concatenate([_level_totals(*margin) for margin in found], axis=1)
        ratio = np.zeros(cells.height)
        if cells.height:
            align(design, partial(self._require_agreement, totals[0]), partial(_scale_later, totals[0]))
            ratio = _Ratios(design, totals, sums["weight"], self._bounds).run(self._tol)
        return _Reweighting(
            Matcher(cells, self._schema, None), self._weight, self._alias, ratio, sums["weight"], self._tol
        )

    def _read(self, batch: pl.DataFrame, cells: Array | None, _: set[Any]) -> Block:
        return Block(np.empty((0, batch.height)), _read_weight(batch, self._weight), cells)

    def _require_agreement(self, totals: Array, overlap: Overlap) -> None:
        first, second = overlap.totals(totals)
        if len(wrong := np.flatnonzero(~agree(first, second, np.add(*overlap.totals(np.ones(len(totals))))))):
            earlier, later = (self.targets[place].title for place in overlap.places)
            raise InputError(
                f"The margins disagree: {overlap.describe(wrong[0])}, {earlier} sums to {first[wrong[0]]:.10g} and "
                f"{later} to {second[wrong[0]]:.10g}. That is more than rounding. Scale them to the same population."
            )


def _scale_later(totals: Array, overlap: Overlap) -> bool:
    factor = divide(*overlap.totals(totals), 1)
    totals[overlap.margins[1].span] *= factor[overlap.sets[1]]
    return bool((np.abs(factor - 1) > 1e-14).any())


def _limits(bounds: Bounds | None) -> tuple[float, float]:
    if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
        raise InputError(f"`bounds` must be a pair (lowest, highest) of new weight / old weight, not {bounds!r}.")
    low, high = bounds or (None, None)
    low, high = 0 if low is None else low, np.inf if high is None else high
    require_between(low, "bounds", 0, 1e300)
    require_between(high, "bounds", max(low, 1e-300), np.inf)
    return low, high


def _read_weight(batch: pl.DataFrame, column: str | None) -> Array | None:
    return None if column is None else guards.read(batch, rules.weights(column))[0]


def _level_totals(target: Target, frame: pl.DataFrame, levels: Levels) -> Array:
    given = guards.read(frame, rules.target_values(target.columns))[0]
    rows, totals = levels.match(target, frame)
    if len(lost := np.flatnonzero(rows < 0)):
        raise InputError(f"There is no total for {describe(levels.keys, lost)}. Add one, or merge or drop those rows.")
    if len(absent := np.setdiff1d(np.flatnonzero(given), rows)):
        where = describe(select(frame, target.keys), absent)
        raise InfeasibleError(
            f"No row is in {where}, whose total is above 0. Merge it with another level, or set it to 0."
        )
    return totals


class _Ratios(Balancing):
    """Minimises the entropy distance to the old weights. A cell's ratio is exp(its shifts), cut off at the bounds."""

    advice = "Merge sparse levels, or widen `bounds` if there are any."

    def __init__(self, design: Design, totals: Array, weight: Array, bounds: tuple[float, float]) -> None:
        super().__init__(design, totals)
        self._weight, (self._low, self._high) = weight, bounds

    def run(self, tol: float) -> Array:
        weight, totals = self.design.gather(self._weight), self.totals[0]
        needed = np.where(totals > 0, divide(totals, weight, np.inf), np.where(weight > 0, 0, self._low))
        if len(empty := np.flatnonzero(needed == np.inf)):
            raise InfeasibleError(
                f"The rows of {self.design.describe(empty)} have no weight, but their total is above 0."
            )
        if len(outside := np.flatnonzero((needed < self._low * (1 - tol)) | (needed > self._high * (1 + tol)))):
            raise InfeasibleError(
                f"The weights of {self.design.describe(outside)} must "
                f"change by a factor of {needed[outside[0]]:.6g} on "
                f"average, which is outside `bounds` ({self._low:g}, {self._high:g}). {self.advice}"
            )
        return self._ratio(self.solve(self.start(self._weight[None]), tol).shifts)

    def _ratio(self, x: Array) -> Array:
        return np.clip(np.exp(np.minimum(self.design.spread(x[0]), 600)), self._low, self._high)

    def measure(self, x: Array, active: Array, *, curvature: bool) -> Sums:
        ratio = self._ratio(x)
        sums = (self._weight * ratio)[None]
        return {"sums": sums, "slope": sums * ((ratio > self._low) & (ratio < self._high))}

    def curvature(self, x: Array, sums: Sums) -> Curvature:
        diagonal = self.design.gather(sums["slope"])
        return Curvature(diagonal) if self.design.single else Curvature.of_contrasts(diagonal, np.eye(1), sums["slope"])

    def descends(self, x: Array, step: Array, reach: Array, promised: Array) -> Array:
        """Bounds put corners in the curvature, so here the function's rise above its tangent is worked out."""
        before, after = self._ratio(x), self._ratio(x + step)
        with np.errstate(all="ignore"):
            inside, beyond = np.log(after / before), self.design.spread(x[0] + step[0]) - np.log(after)
            clipped = (after == self._low) | (after == self._high)
            rise = before * (np.expm1(inside) - inside) + np.where(clipped, (after - before) * beyond, 0)
            rise = np.where(after == before, 0, self._weight * rise)
        return sum_by(self.cell_owner, rise, self.size) <= 0.9 * promised

    def reach(self, step: Array) -> Array:
        return self.by_problem(np.abs(self.design.spread(step[0])))

    def most(self, direction: Array, active: Array) -> Array:
        # No cell can outweigh a level that it is part of.
        ceiling = np.min([self.totals[0, m.span][m.of_cell] for m in self.design.margins], axis=0)
        if self._high < np.inf:
            ceiling = np.minimum(ceiling, self._weight * self._high)
        pull = np.where(np.isfinite(direction[0]) & (self._weight > 0), direction[0], 0)
        return pull * np.where(pull > 0, ceiling, self._weight * self._low)


class _Reweighting(Transform):
    def __init__(self, match: Matcher, weight: str | None, alias: str, ratio: Array, fitted: Array, tol: float) -> None:
        self.inputs, self.outputs = [*match.by, *([] if weight is None else [weight])], [alias]
        self._match, self._weight, self._ratio, self._fitted, self._tol = match, weight, ratio, fitted, tol

    def fill(self, batch: pl.DataFrame, out: Array, written: Totals | None) -> None:
        cells, weight = self._match(batch), _read_weight(batch, self._weight)
        cells = np.zeros(batch.height, np.int64) if cells is None else cells
        out[0] = times(self._ratio.take(cells), weight)
        if written is not None:
            written.add("weight", cells, weight, len(self._ratio))

    def verify(self, written: Totals) -> None:
        weight = written.result(len(self._ratio)).get("weight", 0)
        if (np.abs(weight - self._fitted) > max(self._tol / 2, 1e-11) * self._fitted).any():
            raise InputError(CHANGED)
