"""A solved rake, and what is made from it: the table for its own rows, a fit to keep, and a line for the log."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums, divide, times
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, formulas_of, names_of
from polars_calib.logs import logger
from polars_calib.raking.matching import MatchedTargets, Status
from polars_calib.raking.methods import RakeMethod, RakeSolution
from polars_calib.solver.layout import MarginLayout
from polars_calib.storage.fits import FitRecord, status_name, vector_option
from polars_calib.streaming.fitted_transforms import ValuesByCell
from polars_calib.streaming.transforms import result_name
from polars_calib.text import counted

CHECKED_CLASSES = 8  # each result depends on all classes, so a few of them show any change
_REASONS = {
    Status.NO_TARGET: "for want of a target",
    Status.NO_WEIGHT: "for want of weight",
    Status.UNREACHABLE: "as out of reach",
}


def share_columns(targeted: Sequence[str]) -> list[str]:
    return [f"{name}_{stage}" for name in targeted for stage in ("before", "after", "target")]


def _checksum_factors(targeted: int) -> Array:
    return np.arange(1.0, min(targeted, CHECKED_CLASSES) + 1)  # unequal, since the results always sum to 1


def row_checksum(classes: Classes, targeted: int) -> pl.Expr:
    terms = [pl.col(result_name(place)) * factor for place, factor in enumerate(_checksum_factors(targeted))]
    weight = None if classes.weight is None else classes.weight.floats
    checksum = times(pl.sum_horizontal(terms), weight)
    if classes.nullable:
        return pl.when(~classes.is_missing).then(checksum)
    return checksum


@dataclass(frozen=True, kw_only=True)
class SolvedRake:
    method: RakeMethod
    keep_order: bool | str
    by: list[Column]
    targeted: int  # how many of the first class columns have targets
    layout: MarginLayout
    sums: Sums  # of the first pass, by cell
    matched: MatchedTargets
    solution: RakeSolution

    @property
    def _raked(self) -> Array:
        return np.asarray(self.matched.status == Status.RAKED)

    @property
    def _idle(self) -> Array:
        """The cells that no margin moves."""
        return np.asarray(self.layout.sum_by_cell(self._raked) == 0)

    @np.errstate(invalid="ignore")
    def fitted(self) -> ValuesByCell:
        """For the `FittedTransform`."""
        parameters = self.layout.sum_by_cell(np.where(self._raked, self.solution.parameters, 0))
        factors = _checksum_factors(self.targeted)
        after = self.solution.after[: len(factors)]
        checksum = np.einsum("j,jn->n", factors, after)  # `dot` would wake NumPy's threads
        return ValuesByCell(
            keys=self.layout.cells,
            values=self.method.table(np.where(self._idle, np.nan, parameters)),
            rows=self.sums["rows"] + self.sums["missing"],
            checksum=np.where(self._idle, np.nan, checksum),
        )

    def log_skipped(self) -> None:
        rows = self.layout.sum_by_level(self.sums["rows"])
        parts = []
        for status, reason in _REASONS.items():
            skipped = rows[(self.matched.status == status) & (rows > 0)]
            if len(skipped):
                parts.append(f"{counted(len(skipped), 'group')} with {counted(int(skipped.sum()), 'row')} {reason}")
        if self.sums["missing"].any():
            parts.append(f"{counted(int(self.sums['missing'].sum()), 'row')} without a prediction")
        sentences = []
        if parts:
            opening = "Left unchanged" if self.layout.single else "Left out of a margin"
            sentences.append(f"{opening}: {'; '.join(parts)}.")
        incomplete = np.count_nonzero(self.matched.incomplete & self._raked)
        if incomplete:
            sentences.append(f"Raked without their null targets: {counted(int(incomplete), 'group')}.")
        if sentences:
            logger.warning("%s", " ".join(sentences))

    def record(self) -> FitRecord:
        classes = self.method.classes
        parameters = np.where(self._raked, self.solution.parameters, np.nan)
        return FitRecord(
            method="rake",
            columns=names_of(classes.columns),
            margins=[levels.keys.columns for levels in self.layout.margins],
            table=self.layout.table(dict(zip(self.method.parameters, parameters, strict=True)), self.matched.listed),
            diagnostics=self.layout.table(self._diagnostics()),
            floor=classes.floor,
            options=vector_option(classes.columns)
            | ({} if self.keep_order is False else {"keep_order": self.keep_order}),
            formulas=formulas_of([*classes.columns, *self.by]),
        )

    def _diagnostics(self) -> dict[str, Array | pl.Series]:
        sum_by_level, totals = self.layout.sum_by_level, self.matched.totals
        before = self.method.before(self.sums)
        after = sum_by_level(np.where(self._idle, before, self.solution.after))
        weight = sum_by_level(self.sums["weight"])
        shares = divide(np.stack([sum_by_level(before), after, totals], axis=1)[: self.targeted], weight)
        names = share_columns(names_of(self.method.classes.columns[: self.targeted]))
        gaps = np.where(totals > 0, divide(np.abs(after - totals), totals, 0), 0)
        diagnostics: dict[str, Array | pl.Series] = {
            "rows": sum_by_level(self.sums["rows"]).astype(np.int64),
            "weight": weight,
            **dict(zip(names, shares.reshape(len(names), -1), strict=True)),
            "gap": gaps.max(axis=0),
            status_name(names_of(self.by)): pl.Series([status.text for status in Status]).gather(self.matched.status),
        }
        if self.method.classes.nullable:
            diagnostics["n_missing"] = sum_by_level(self.sums["missing"]).astype(np.int64)
        return diagnostics
