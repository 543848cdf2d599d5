"""Raking class probabilities, from the arguments to the solved shifts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import Schema, floats, hidden
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import (
    Column,
    IntoColumn,
    IntoColumns,
    find_numbers,
    find_optional_number,
    names_of,
    output_names,
    require_room,
)
from polars_calib.inputs.margins import Margin, Target, Targets, all_keys, class_targets
from polars_calib.inputs.options import require_between, require_tolerance, require_unmatched
from polars_calib.keys import describe
from polars_calib.raking.class_shifts import ClassShifts
from polars_calib.raking.class_totals import Agreement, fill_implied, shares_of
from polars_calib.raking.raked import Raked, row_checksum, share_columns
from polars_calib.raking.shifting import shift_schema, shifted
from polars_calib.solver import kernels
from polars_calib.solver.design import Design, Levels, align
from polars_calib.solver.rows import WEIGHT, Reading, hold
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.passes import Selection
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Fitted, FittedTransform, Transform
from polars_calib.text import listing

MOST_CLASSES = 20_000
MOST_STEPS = 100_000


@dataclass(frozen=True, kw_only=True)
class RakeOptions:
    """The keyword arguments of `Calib.rake`."""

    by: IntoColumns | None
    weight: IntoColumn | None
    classes: IntoColumns | None
    kind: str
    suffix: str
    unmatched: str
    floor: float
    steps: int | None
    tol: float
    reconcile: bool

    def __post_init__(self) -> None:
        require_unmatched(self.unmatched)
        require_between(self.floor, "floor", 0, 0.5)
        require_tolerance(self.tol)
        if self.steps is not None:
            require_between(self.steps, "steps", 1, MOST_STEPS, whole=True)


class Rake:
    """A checked request. The solver sees the classes that have targets, and all the others pooled as one more."""

    def __init__(self, source: Source, targets: Targets | Margin | Sequence[Margin], options: RakeOptions) -> None:
        self._source = source
        self._options = options
        weight = find_optional_number(source.schema, options.weight, "weight")
        self._targets = class_targets(source.schema, targets, options.by, options.kind)
        self._targeted = list(dict.fromkeys(name for target in self._targets for name in target.columns))
        self._by = all_keys(self._targets)
        columns = _class_columns(source.schema, options.classes, self._targeted)
        _require_apart(columns, self._by if weight is None else [*self._by, weight])
        self._classes = Classes(columns, weight, options.floor)
        self._outputs = output_names(source.schema, columns, options.suffix)
        for target in self._targets:
            self._check_target(target)

    def _check_target(self, target: Target) -> None:
        """As far as that is possible without the rows."""
        complete = self._complete(target)
        if target.kind == "ratios" and not complete:
            raise InputError('kind="ratios" needs a target for each of two or more classes. Use "shares" or "totals".')
        if target.kind != "totals" and not target.keys and isinstance(target.frame, pl.DataFrame):
            values = np.stack([floats(column) for column in target.frame])
            shares_of(target, values, np.ones(target.frame.height), pl.DataFrame(), complete=complete)

    def _complete(self, target: Target) -> bool:
        return len(target.columns) == len(self._classes.columns) > 1

    def fit(self) -> FitRecord:
        self._require_room_in_fit()
        return self._solve().record()

    def transform(self, on_fit: Callable[[FitRecord], object] | None = None) -> Any:
        if on_fit is not None:
            self._require_room_in_fit()

        def fit() -> Fitted:
            raked = self._solve()
            if on_fit is not None:
                on_fit(raked.record())
            return raked.fitted()

        classes = self._classes
        transform = FittedTransform(
            by=self._by,
            values=shift_schema(len(classes.columns)),
            joined=Transform(inputs=classes.inputs, outputs=self._outputs, compute=partial(shifted, classes)),
            checksum=row_checksum(classes, len(self._targeted)),
            targets=[target.frame for target in self._targets],
        )
        return self._source.fit_transform(transform, fit)

    def _require_room_in_fit(self) -> None:
        results = ["rows", "weight", "gap", *share_columns(self._targeted), *names_of(self._classes.columns)]
        if len(self._targets) > 1:
            if "margin" in results:
                raise InputError("The class column 'margin' is named like the column that numbers the margins.")
            results.append("margin")
        require_room(self._by, results)

    def _variables(self) -> dict[str, pl.Expr]:
        """The solver's classes, by the labels that messages give them."""
        targeted = len(self._targeted)
        floored = self._classes.floored
        variables = dict(zip(map(repr, self._targeted), floored[:targeted], strict=True))
        if self._classes.binary:
            variables[f"1 - {self._targeted[0]!r}"] = 1 - floored[0]
        elif len(floored) > targeted:
            variables[listing(names_of(self._classes.columns[targeted:]))] = pl.sum_horizontal(floored[targeted:])
        return variables

    def _reading(self, variables: Sequence[pl.Expr]) -> Reading:
        columns = {hidden(f"class {place}"): values for place, values in enumerate(variables)}
        if self._classes.weight is not None:
            columns[WEIGHT] = self._classes.weight.floats
        selection = Selection(by=self._by, inputs=self._classes.inputs, rules=self._classes.rules, columns=columns)
        return Reading(selection=selection, survey=kernels.add_columns)

    def _solve(self) -> Raked:
        options = self._options
        frames = [target.collect() for target in self._targets]
        variables = self._variables()
        labels = list(variables)
        with hold(self._source, self._reading(list(variables.values()))) as rows:
            design = Design(rows.keys, [names_of(target.by) for target in self._targets])
            weight = design.gather(rows.sums["weight"])
            matched, totals = self._totals(design, frames, len(labels), design.gather(rows.sums["rows"]), weight)
            shifts, after = np.zeros_like(totals), rows.sums["sums"]
            if weight.any():
                agreement = Agreement(self._targets, totals, weight, labels, options.reconcile)
                align(design, agreement.check, agreement.adjust)
                problem = ClassShifts(rows, design, totals, labels, options.tol)
                shifts, after = problem.run(None if options.steps is None else int(options.steps))
                shifts = problem.centred(shifts, weight)
        return Raked(
            classes=self._classes,
            by=self._by,
            targeted=len(self._targeted),
            design=design,
            rows=rows.sums["rows"],
            weight=rows.sums["weight"],
            before=rows.sums["sums"],
            after=after,
            matched=matched,
            totals=totals,
            shifts=shifts,
        )

    def _totals(
        self, design: Design, frames: list[pl.DataFrame], classes: int, count: Array, weight: Array
    ) -> tuple[Array, Array]:
        """Which levels have targets, and the sum that each class must reach in each, or NaN."""
        places = {name: place for place, name in enumerate(self._targeted)}
        matched = np.zeros(design.size, bool)
        shares = np.full((classes, design.size), np.nan)
        for target, frame, levels in zip(self._targets, frames, design.margins, strict=True):
            rows, values = levels.match(target, frame)
            matched[levels.span] = rows >= 0
            self._require_targets(levels, rows >= 0, count[levels.span])
            values[:, count[levels.span] == 0] = np.nan
            found = shares_of(target, values, weight[levels.span], levels.keys, complete=self._complete(target))
            shares[[places[name] for name in target.columns], levels.span] = found
        fill_implied(shares)
        return matched, np.where(weight > 0, shares * weight, np.nan)

    def _require_targets(self, levels: Levels, matched: Array, count: Array) -> None:
        lost = np.flatnonzero(~matched & (count > 0))
        if not len(lost):
            return
        problem = (
            f"There is no target for {describe(levels.keys, lost)} ({count[lost].sum():,.0f} rows). "
            "Keys must match exactly, in letter case and leading zeros too."
        )
        if not count[matched].any():
            raise InputError(f"{problem} No group at all has one, so check the keys of the targets.")
        if self._options.unmatched == "raise":
            raise InputError(f'{problem} Add the target, or pass `unmatched="keep"` to leave those rows unchanged.')


def _class_columns(schema: Schema, classes: IntoColumns | None, targeted: list[str]) -> list[Column]:
    """All class columns, those with targets first."""
    listed = {column.name: column for column in find_numbers(schema, classes, "class")}
    try:
        unlisted = find_numbers(schema, [name for name in targeted if name not in listed], "class")
    except InputError as error:
        raise InputError(f"{error} Whatever the targets name must be a class or a `by` key; drop the rest.") from None
    if unlisted and classes is not None:
        raise InputError(f"There are targets for {listing(sorted(names_of(unlisted)))}, which `classes` does not list.")
    listed |= {column.name: column for column in unlisted}
    if len(listed) > MOST_CLASSES:
        raise InputError(f"There are {len(listed):,} class columns, and the limit is {MOST_CLASSES:,}.")
    return [listed[name] for name in dict.fromkeys([*targeted, *listed])]


def _require_apart(classes: Sequence[Column], others: Sequence[Column]) -> None:
    sources = {column.source for column in others}
    both = [column.name for column in classes if column.source in sources]
    if both:
        raise InputError(f"{listing(sorted(both))} cannot be a class and also a key or the weight.")
