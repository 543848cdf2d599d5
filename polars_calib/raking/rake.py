"""Raking class probabilities, from the arguments to the solved shifts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.execution.groups import describe
from polars_calib.execution.rows import Block, Reading
from polars_calib.execution.sources import Source
from polars_calib.fitting.fit import Fit
from polars_calib.fitting.matching import require_unmatched
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import (
    Names,
    Schema,
    key_names,
    listing,
    names,
    output_names,
    require_between,
    require_numbers,
)
from polars_calib.inputs.guards import floats
from polars_calib.raking import kernels
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.raking.class_totals import Agreement, fill_implied, shares_of
from polars_calib.raking.design import Design, align
from polars_calib.raking.margins import Margin, Target, Targets, class_targets
from polars_calib.raking.raked import Raked, share_columns
from polars_calib.raking.shifting import Shifting

MOST_CLASSES = 20_000
MOST_STEPS = 100_000


class Rake:
    """A checked request. The solver sees the classes that have targets, and all the others pooled as one more."""

    def __init__(
        self,
        schema: Schema,
        targets: Targets | Margin | Sequence[Margin],
        by: Names | None,
        weight: str | None,
        classes: Names | pl.Expr | None,
        kind: str,
        suffix: str,
        unmatched: str,
        floor: float,
        steps: int | None,
        tol: float,
        reconcile: bool,
    ) -> None:
        require_numbers(schema, [weight], "weight")
        self._targets = class_targets(schema, targets, by, kind)
        self._targeted = list(dict.fromkeys(name for target in self._targets for name in target.columns))
        self._by = list(dict.fromkeys(name for target in self._targets for name in target.by))
        self._classes = Classes(_class_columns(schema, classes, self._targeted, [*self._by, weight]), weight, floor)
        require_unmatched(unmatched)
        require_between(floor, "floor", 0, 0.5)
        require_between(tol, "tol", 1e-13, 0.5)
        if steps is not None:
            require_between(steps, "steps", 1, MOST_STEPS, whole=True)
        self.outputs = output_names(schema, self._classes.columns, suffix)
        self._schema, self._unmatched, self._tol, self._reconcile = schema, unmatched, tol, reconcile
        self._steps = None if steps is None else int(steps)
        self._check_targets()

    def _check_targets(self) -> None:
        for target in self._targets:
            if target.kind == "ratios" and not self._complete(target):
                raise InputError(
                    'kind="ratios" needs a target for each of two or more classes. Use "shares" or "totals".'
                )
            if target.kind != "totals" and not target.keys and isinstance(target.frame, pl.DataFrame):
                values = np.stack([floats(column) for column in target.frame])
                shares_of(target, values, np.ones(target.frame.height), pl.DataFrame(), complete=self._complete(target))

    def _complete(self, target: Target) -> bool:
        return len(target.columns) == len(self._classes.columns) > 1

    @cached_property
    def _labels(self) -> list[str]:
        rest = [name for name in self._classes.columns if name not in self._place]
        others = [f"1 - {self._targeted[0]!r}"] if len(self._classes.columns) == 1 else [listing(rest)] if rest else []
        return [repr(name) for name in self._targeted] + others

    @cached_property
    def _place(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._targeted)}

    def _solve(self, source: Source) -> Raked:
        frames = [target.collect() for target in self._targets]
        read = _Read(self._classes, len(self._targeted))
        reading = Reading(self._schema, self._by, self._classes.inputs, read, kernels.add_columns, len(self.outputs))
        with source.hold(reading) as rows:
            design = Design(rows.survey.keys, [target.by for target in self._targets])
            count, weight, before = (design.gather(rows.survey.sums[name]) for name in ("rows", "weight", "sums"))
            matched, totals = self._totals(design, frames, count, weight)
            shifts, after = np.zeros_like(totals), before
            if weight.any():
                agreement = Agreement(self._targets, totals, weight, self._labels, self._reconcile)
                align(design, agreement.check, agreement.adjust)
                problem = ClassShifts(rows, design, totals, self._labels, self._tol)
                shifts, by_cell = problem.run(self._steps)
                shifts, after = problem.centred(shifts, weight), design.gather(by_cell)
            pooled = len(self._labels) < len(self.outputs)  # then the blocks lack columns that must be written
            blocks = None if pooled else rows.blocks()
        sums = (count, weight, matched, totals, before, after, shifts)
        return Raked(self._classes, len(self._targeted), design, blocks, *sums)

    def _totals(self, design: Design, frames: list[pl.DataFrame], count: Array, weight: Array) -> tuple[Array, Array]:
        matched, shares = np.zeros(design.size, bool), np.full((len(self._labels), design.size), np.nan)
        for target, frame, levels in zip(self._targets, frames, design.margins, strict=True):
            rows, values = levels.match(target, frame)
            matched[levels.span] = rows >= 0
            if len(lost := np.flatnonzero((rows < 0) & (count[levels.span] > 0))) and self._unmatched == "raise":
                raise InputError(
                    f"There is no target for {describe(levels.keys, lost)} "
                    f"({count[levels.span][lost].sum():,.0f} rows). "
                    "Keys must match exactly, in letter case and leading zeros too. "
                    'Add the target, or pass `unmatched="keep"` to leave those rows unchanged.'
                )
            values[:, count[levels.span] == 0] = np.nan
            found = shares_of(target, values, weight[levels.span], levels.keys, complete=self._complete(target))
            shares[[self._place[name] for name in target.columns], levels.span] = found
        fill_implied(shares)
        return matched, np.where(weight > 0, shares * weight, np.nan)

    def transform(self, source: Source) -> Shifting:
        return self._solve(source).shifting(self._schema, self.outputs, self._tol)

    def fit(self, source: Source) -> tuple[Fit, Shifting]:
        """The fit, and the transform that checks it against the rows that it writes."""
        several = ["margin"] * (len(self._targets) > 1)
        key_names(self._schema, self._by, ["rows", "weight", "gap", *share_columns(self._targeted), *several])
        if set(several) & set(self._classes.columns):
            raise InputError("The class column 'margin' is named like the column that numbers the margins. Rename it.")
        raked = self._solve(source)
        return raked.fit(), raked.shifting(self._schema, self.outputs, self._tol)


def _class_columns(
    schema: Schema, classes: Names | pl.Expr | None, targeted: list[str], others: list[Any]
) -> list[str]:
    """All class columns, those with targets first."""
    if isinstance(classes, pl.Expr):
        try:
            classes = pl.LazyFrame(schema=dict(schema)).select(classes).collect_schema().names()
        except pl.exceptions.ColumnNotFoundError as error:
            raise InputError(f"`classes` names a column that the data lacks: {str(error).splitlines()[0]}") from error
    listed = targeted if classes is None else names(classes, "classes")
    require_numbers(schema, listed, "class")
    if len(listed) > MOST_CLASSES:
        raise InputError(f"There are {len(listed):,} class columns, and the limit is {MOST_CLASSES:,}.")
    if extra := set(targeted).difference(listed):
        raise InputError(f"There are targets for {listing(sorted(extra))}, which `classes` does not list.")
    if both := set(listed).intersection(others):
        raise InputError(f"{listing(sorted(both))} cannot be a class and also a key or the weight.")
    return list(dict.fromkeys([*targeted, *listed]))


@dataclass(frozen=True)
class _Read:
    classes: Classes
    targeted: int

    def __call__(self, batch: pl.DataFrame, cells: Array | None, _: set[Any]) -> Block:
        values, weight = self.classes.read(batch)
        if len(values) > self.targeted + 1:
            values = np.concatenate([values[: self.targeted], values[self.targeted :].sum(axis=0, keepdims=True)])
        return Block(values, weight, cells)
