"""Raking class probabilities, from the arguments to the solved parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InfeasibleError, InputError
from polars_calib.frames import floats, hidden
from polars_calib.inputs.class_margins import class_columns, class_targets
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, find_optional_number, names_of, require_room
from polars_calib.inputs.margins import Margin, Targets, TargetTable, all_keys
from polars_calib.raking.all_orders import SLOPE
from polars_calib.raking.choosing import method_for
from polars_calib.raking.class_totals import Agreement, TargetSums
from polars_calib.raking.matching import MatchedTargets, Matching, Status
from polars_calib.raking.methods import RakeMethod, RakeSolution, SolverInput
from polars_calib.raking.options import KEEP_UNREACHABLE, RakeOptions
from polars_calib.raking.solved import SolvedRake, row_checksum, share_columns
from polars_calib.solver.balancing import OutOfReach
from polars_calib.solver.holding import hold
from polars_calib.solver.layout import MarginLayout, align
from polars_calib.solver.reading import MISSING, WEIGHT, Reading
from polars_calib.solver.rows import Rows
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.fitted_transforms import FittedTransform, ValuesByCell
from polars_calib.streaming.lengths import lists_as_vectors
from polars_calib.streaming.passes import Selection
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Transform, outputs_for
from polars_calib.text import listing


class Rake:
    """A checked request. The options choose its `RakeMethod`, unless `method` names another."""

    def __init__(
        self,
        source: Source,
        targets: Targets | Margin | Sequence[Margin],
        options: RakeOptions,
        *,
        method: type[RakeMethod] | None = None,
    ) -> None:
        self._source = source
        self._options = options
        weight = find_optional_number(source.schema, options.weight, "weight")
        self._targets = class_targets(
            source.schema, targets, options.by, options.kind, nullable=options.missing == "keep"
        )
        self._targeted = list(dict.fromkeys(name for target in self._targets for name in target.columns))
        self._by = all_keys(self._targets)
        columns = class_columns(source.schema, lists_as_vectors(source, options.classes, "class"), self._targeted)
        _require_apart(columns, self._by if weight is None else [*self._by, weight])
        self._classes = Classes(columns, weight, options.floor, nullable=options.missing == "keep")
        self._outputs = outputs_for(source.schema, columns, options.suffix)
        self._method = self._chosen_method() if method is None else method(self._classes)
        self._method.check(self._targets)
        for target in self._targets:
            self._check_target(target)

    def _chosen_method(self) -> RakeMethod:
        if self._options.keeps_order and len(self._targets) > 1:
            raise InputError(
                "`keep_order` cannot be combined with several margins. Each would move the rows of the other's groups "
                "by different amounts."
            )
        untargeted = len(self._classes.columns) - len(self._targeted)
        return method_for(self._classes, self._options.keep_order, untargeted=untargeted)

    def _check_target(self, target: TargetTable) -> None:
        """As far as that is possible without the rows."""
        complete = self._classes.are_all_in(target.columns)
        if target.kind == "ratios" and not complete:
            lacking = [name for name in names_of(self._classes.columns) if name not in target.columns]
            detail = f", but there is none for {listing(lacking)}" if lacking else ""
            raise InputError(
                f'kind="ratios" needs a target for each of two or more classes{detail}. Use "shares" or "totals".'
            )
        if target.kind != "totals" and not target.keys and isinstance(target.frame, pl.DataFrame):
            values = np.stack([floats(column) for column in target.frame])
            summed = TargetSums(target, values, np.ones(target.frame.height), complete=complete)
            wrong = summed.wrong & (summed.total > 0)
            if wrong.any():
                raise InputError(summed.complaint(pl.DataFrame(), wrong))

    def fit(self) -> FitRecord:
        self._require_room_in_fit()
        return self._solve().record()

    def transform(self, on_fit: Callable[[FitRecord], object] | None = None) -> Any:
        if on_fit is not None:
            self._require_room_in_fit()

        def fit() -> ValuesByCell:
            solved = self._solve()
            if on_fit is not None:
                on_fit(solved.record())
            return solved.fitted()

        transform = FittedTransform(
            by=self._by,
            values=self._method.schema,
            joined=Transform(inputs=self._classes.inputs, outputs=self._outputs, compute=self._method.results),
            checksum=row_checksum(self._classes, len(self._targeted)),
            targets=self._targets,
        )
        return self._source.fit_transform(transform, fit)

    def _require_room_in_fit(self) -> None:
        classes = names_of(self._classes.columns)
        results = ["rows", "weight", "gap", *share_columns(self._targeted), *self._method.parameters]
        if self._classes.nullable:
            results.append("n_missing")
        if self._options.keep_order is True and SLOPE in classes:
            raise InputError(f"The class column {SLOPE!r} is named like a column of the fit. Rename it first.")
        if len(self._targets) > 1:
            if "margin" in results:
                raise InputError("The class column 'margin' is named like the column that numbers the margins.")
            results.append("margin")
        require_room(self._by, results)

    def _reading(self) -> Reading:
        classes = self._classes
        columns = {hidden(f"class {place}"): column.floats for place, column in enumerate(self._method.columns_read)}
        if classes.weight is not None:
            columns[WEIGHT] = classes.weight.floats
        if classes.nullable:
            columns[MISSING] = classes.is_missing
        selection = Selection(by=self._by, inputs=classes.inputs, rules=classes.rules, columns=columns)
        return Reading(selection=selection, add_first_sums=self._method.add_first_sums, prepare=self._method.prepare)

    def _solve(self) -> SolvedRake:
        frames = [target.collect() for target in self._targets]
        with hold(self._source, self._reading(), again=not self._method.one_pass) as rows:
            layout = MarginLayout(rows.keys, [names_of(target.by) for target in self._targets])
            matching = Matching(method=self._method, options=self._options, layout=layout, sums=rows.sums)
            matched = matching.match(self._targets, frames)
            solution = self._solve_within_reach(rows, layout, matched)
        if solution.totals is not None:
            matched = replace(matched, totals=solution.totals)
        solved = SolvedRake(
            method=self._method,
            keep_order=self._options.keep_order if self._options.keeps_order else False,
            by=self._by,
            targeted=len(self._targeted),
            layout=layout,
            sums=rows.sums,
            matched=matched,
            solution=solution,
        )
        solved.log_skipped()
        return solved

    def _solve_within_reach(self, rows: Rows, layout: MarginLayout, matched: MatchedTargets) -> RakeSolution:
        """Each attempt names all the groups that it has proved to be out of reach, so few attempts are needed."""
        options = self._options
        steps = None if options.steps is None else int(options.steps)
        inputs = SolverInput(rows=rows, layout=layout, totals=matched.totals, tol=options.tol, steps=steps)
        if (matched.status == Status.RAKED).any():
            agreement = Agreement(self._targets, matched.totals, inputs.weight, self._method.labels, options.reconcile)
            align(layout, agreement.check, agreement.adjust)
        while (matched.status == Status.RAKED).any():
            try:
                return self._method.solve(inputs)
            except OutOfReach as error:
                if options.unreachable == "raise":
                    raise InfeasibleError(f"{error} {KEEP_UNREACHABLE}") from None
                matched.give_up(error.levels)
        return RakeSolution(
            np.zeros((len(self._method.parameters), layout.n_levels)), after=self._method.before(rows.sums)
        )


def _require_apart(classes: Sequence[Column], others: Sequence[Column]) -> None:
    sources = {column.source for column in others}
    both = [column.name for column in classes if column.source in sources]
    if both:
        raise InputError(f"{listing(sorted(both))} cannot be a class and also a key or the weight.")
