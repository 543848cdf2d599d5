"""What charts and reports are drawn from: bucket sums by group, and over all groups."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from polars_calib.execution.sources import Source, now
from polars_calib.inputs.columns import Names, frame_of
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.scoring.counting import Counted
from polars_calib.scoring.schemes import FixedScheme, LogOdds, Nearest, Scheme
from polars_calib.scoring.tables import Scoring
from polars_calib.scoring.terms import Cells


class Evidence:
    def __init__(
        self,
        source: Source,
        forecasts: Forecasts,
        by: Names | None,
        buckets: Scheme | None,
        rule: str,
        per_class: bool,
        confidence: float | None,
    ) -> None:
        request = partial(Scoring, source.schema, forecasts, rule=rule, per_class=per_class)
        self._source, self.chosen = source, buckets is None
        request(by=by, buckets=Nearest() if buckets is None else buckets, confidence=confidence).score_schema()
        if buckets is None:
            glance = self._count(request(by=None, buckets=Nearest(), confidence=None))
            buckets = LogOdds() if any(map(_mostly_extreme, glance.cells)) else Nearest()
        self.scoring = request(by=by, buckets=buckets, confidence=confidence)
        self._ungrouped = request(by=None, buckets=buckets, confidence=confidence)
        self.groups = self._count(self.scoring)

    def _count(self, scoring: Scoring) -> Counted:
        return now(partial(scoring.counting.run, self._source))

    @cached_property
    def overall(self) -> Counted:
        if not self.scoring.counting.by:
            return self.groups
        if not isinstance(self.scoring.counting.scheme, FixedScheme):
            return self._count(self._ungrouped)
        cells = [replace(cells, group=np.zeros_like(cells.group)).pool_equal() for cells in self.groups.cells]
        return Counted(frame_of([], 1), cells, [missing.sum(keepdims=True) for missing in self.groups.missing], set())

    @property
    def rare(self) -> bool:
        """Whether the forecasts need log-odds axes to be seen."""
        return isinstance(self.scoring.counting.scheme, LogOdds) or any(map(_mostly_extreme, self.groups.cells))

    @property
    def keys(self) -> pl.DataFrame:
        return self.groups.keys


def _mostly_extreme(cells: Cells) -> bool:
    """Whether most forecasts that are not simply 0 or 1 crowd into the few 1% buckets at one end."""
    weight, forecast = cells.sums["w"], cells.sums["wp"]
    unsure = (forecast > 0) & (forecast < weight)
    ends = (forecast < 0.035 * weight, forecast > 0.965 * weight)
    return bool(max(weight[unsure & end].sum() for end in ends) > 0.75 * weight[unsure].sum())
