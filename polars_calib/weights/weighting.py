"""Calibrates row weights: rows collapse to cells, the solver runs on those, and each row takes its cell's ratio."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import hidden
from polars_calib.inputs import rules
from polars_calib.inputs.columns import find_keys, find_optional_number, names_of, require_room
from polars_calib.inputs.margins import all_keys
from polars_calib.inputs.weight_margins import WeightTargets, weight_targets
from polars_calib.solver.holding import hold
from polars_calib.solver.reading import Reading
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.fitted_transforms import FittedTransform, ValuesByCell
from polars_calib.streaming.passes import Selection
from polars_calib.streaming.sources import Source
from polars_calib.streaming.transforms import Transform, result_name
from polars_calib.weights.applying import HIGHEST, LOWEST, RATIO, new_weight, weight_output
from polars_calib.weights.options import WeightOptions
from polars_calib.weights.population import Population
from polars_calib.weights.ratios import ratio_of
from polars_calib.weights.shares import DIAGNOSTICS, LEVEL_COLUMNS
from polars_calib.weights.solved import SolvedWeights
from polars_calib.weights.solving import USE_TRIM, OldWeights, WeightSolver, add_old_weights


class Weighting:
    """A checked request."""

    def __init__(
        self, source: Source, margins: WeightTargets | Sequence[WeightTargets], options: WeightOptions
    ) -> None:
        self._source = source
        self._options = options
        self._groups = find_keys(source.schema, options.by)
        self.targets = weight_targets(source.schema, margins, self._groups, options.kind)
        self._keys = all_keys(self.targets)
        self._weight = find_optional_number(source.schema, options.weight, "weight")
        self._inputs = [] if self._weight is None else [self._weight]
        keeps_its_size = all(target.kind != "totals" for target in self.targets)
        if options.bounds.given and self._weight is None and keeps_its_size:
            raise InputError(USE_TRIM)

    def fit(self) -> FitRecord:
        self._require_room_in_fit()
        with self._solved() as solved:
            return solved.record()

    def transform(self, on_fit: Callable[[FitRecord], object] | None = None) -> Any:
        if on_fit is not None:
            self._require_room_in_fit()
        trimmed = self._options.trim.given
        new = new_weight(self._weight, self._options.bounds, trimmed=trimmed)
        output = weight_output(self._source.schema, self._options.alias, self._inputs)
        transform = FittedTransform(
            by=self._keys,
            values=dict.fromkeys([RATIO, LOWEST, HIGHEST] if trimmed else [RATIO], pl.Float64()),
            joined=Transform(inputs=self._inputs, outputs=[output], compute=partial(_with, new)),
            checksum=pl.col(result_name(0)),
            targets=self.targets,
        )
        return self._source.fit_transform(transform, partial(self._fitted, on_fit))

    def _require_room_in_fit(self) -> None:
        require_room(self._groups, DIAGNOSTICS)
        require_room(self._keys, LEVEL_COLUMNS)

    def _fitted(self, on_fit: Callable[[FitRecord], object] | None) -> ValuesByCell:
        with self._solved() as solved:
            record = None if on_fit is None else solved.record()
            population = solved.solver.population
            values = [pl.Series(RATIO, ratio_of(population.layout.sum_by_cell(solved.shifts)))]
            if self._options.trim.given:
                lowest, highest = solved.solver.trim_limits[:, population.groups.of_cell]
                values += [pl.Series(LOWEST, lowest), pl.Series(HIGHEST, highest)]
            checksum = solved.new_sums["reached"]
            fitted = ValuesByCell(keys=population.layout.cells, values=values, rows=solved.rows, checksum=checksum)
        if on_fit is not None and record is not None:
            on_fit(record)  # only now, since NumPy has one thread while the rows are held
        return fitted

    @contextmanager
    def _solved(self) -> Iterator[SolvedWeights]:
        options = self._options
        margins = [(target, target.collect()) for target in self.targets]
        row_by_row = options.trim.given and self._weight is not None  # a cell's rows then reach a limit one by one
        with hold(self._source, self._reading(), again=row_by_row) as rows:
            old_weights = OldWeights.of(rows, row_by_row=row_by_row)
            population = Population.of(
                rows.keys,
                old_weights.weight,
                margins,
                by=names_of(self._groups),
                ignore_nulls=options.missing == "ignore",
            )
            solver = WeightSolver(
                old_weights=old_weights,
                population=population,
                bounds=options.bounds,
                trim=options.trim,
                tol=options.tol,
            )
            if options.bounds.given and self._weight is None:
                solver.require_bounds_are_meant()
            yield SolvedWeights(
                solver=solver,
                shifts=solver.solve(),
                rows=rows.sums["rows"],
                keys=self._keys,
                old=self._inputs,
                alias=options.alias,
            )

    def _reading(self) -> Reading:
        columns = {hidden("old weight"): column.floats for column in self._inputs}
        if not columns and not self._keys:  # a frame without columns has no rows to count
            columns = {hidden("old weight"): pl.repeat(1.0, pl.len())}
        checks = [rules.weights(column) for column in self._inputs]
        selection = Selection(by=self._keys, inputs=self._inputs, rules=checks, columns=columns)
        return Reading(selection=selection, add_first_sums=add_old_weights)


def _with(column: pl.Expr, rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.with_columns(column)
