"""What charts and reports are drawn from: bucket sums by group, and over all groups."""

from dataclasses import replace
from functools import cached_property

import polars as pl

from polars_calib.frames import collect, frame_of
from polars_calib.scoring.schemes import FixedScheme, LogOdds
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.passes import GROUP, Grouped
from polars_calib.streaming.sources import Source

EXTREME = 0.035  # forecasts this near 0 or 1 crowd together on a plain axis
MOSTLY = 0.75

Cells = Grouped[pl.DataFrame]


class Evidence:
    def __init__(self, source: Source, scoring: Scoring, *, merge_buckets: bool) -> None:
        self._source = source
        self.merge_buckets = merge_buckets  # until each point of a diagram can be read
        _ = scoring.schema  # refuses keys that are named like results, before any row is read
        self.scoring = scoring
        self.groups = self._count(scoring)

    def _count(self, scoring: Scoring) -> Cells:
        counted = self._source.gather(scoring.counting.as_pass(self._source))
        cells = scoring.counting.finish(self._source, counted).sort("lower", "upper")
        return Grouped(counted.keys, collect(cells, counted.result.height))

    @cached_property
    def overall(self) -> Cells:
        if not self.scoring.by:
            return self.groups
        if not isinstance(self.scoring.scheme, FixedScheme):
            return self._count(replace(self.scoring, by=[]))
        pooled = self.groups.result.group_by("forecaster", "lower", "upper").sum()
        return Grouped(frame_of([], 1), pooled.with_columns(pl.col(GROUP) * 0).sort("lower", "upper"))

    @cached_property
    def rare(self) -> bool:
        """Whether the forecasts need log-odds axes to be seen."""
        return isinstance(self.scoring.scheme, LogOdds) or _mostly_extreme(self.groups.result)


def buckets_of(cells: Cells, group: int, forecaster: int) -> pl.DataFrame:
    """Those that have weight, in order."""
    return cells.result.filter(pl.col(GROUP) == group, pl.col("forecaster") == forecaster, pl.col("weight") > 0)


def _mostly_extreme(cells: pl.DataFrame) -> bool:
    """Whether most of any forecaster's forecasts that are not simply 0 or 1 crowd at one end."""
    weight = pl.col("weight")
    forecast = pl.col("forecast_sum") / weight
    unsure = cells.filter(weight > 0, forecast > 0, forecast < 1)
    ends = [weight.filter(forecast < EXTREME).sum(), weight.filter(forecast > 1 - EXTREME).sum()]
    return unsure.group_by("forecaster").agg(crowded=pl.max_horizontal(ends) > MOSTLY * weight.sum())["crowded"].any()
