"""What charts and reports are drawn from: bucket sums by group, and over all groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import polars as pl

from polars_calib.frames import collect, frame_of
from polars_calib.scoring.bucket_pass import BucketPass
from polars_calib.scoring.bucket_table import with_intervals
from polars_calib.scoring.calibration_test import CalibrationTest, calibration_test
from polars_calib.scoring.clustered_test import clustered_test
from polars_calib.scoring.clusters import BUCKET_KEYS, CLUSTER, ClusterSums, pooled
from polars_calib.scoring.decomposition import rate
from polars_calib.scoring.sampling import Sampling, sampled_sums
from polars_calib.scoring.schemes.fixed import FixedScheme, LogOdds
from polars_calib.scoring.schemes.ordered import Exact
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.passes import GROUP, Grouped, apart_from_total, with_total
from polars_calib.streaming.sources import Source

EXTREME = 0.035  # forecasts this near 0 or 1 crowd together on a plain axis
MOSTLY = 0.75
_PARTS = "parts"  # a bucket's sums by cluster, as a list

type GroupedSums = Grouped[pl.DataFrame]


class Evidence:
    """`groups` and `overall` are bucket sums, split by cluster if there are any. The methods allow for that."""

    def __init__(self, source: Source, scoring: Scoring, *, merge_buckets: bool, with_overall: bool = True) -> None:
        self.merge_buckets = merge_buckets  # until each point of a diagram can be read
        _ = scoring.schema  # refuses keys that are named like results, before any row is read
        self.scoring = scoring
        self._cut_overall: GroupedSums | None = None
        bucket_pass = replace(scoring.bucket_pass, also_top_label=scoring.sums_classes)
        pass_ = bucket_pass.as_pass(source)
        # Buckets that are cut from each group's own rows do not add up, so all the rows are cut once more.
        if with_overall and scoring.by and not self._buckets_add_up:
            counted, total = apart_from_total(source.run_pass(with_total(pass_)))
            self._cut_overall = _bucket_sums(source, bucket_pass, total)
        else:
            counted = source.run_pass(pass_)
        self.groups = _bucket_sums(source, bucket_pass, counted)

    @property
    def _buckets_add_up(self) -> bool:
        return self.scoring.clustered or isinstance(self.scoring.scheme, FixedScheme)

    @cached_property
    def overall(self) -> GroupedSums:
        if not self.scoring.by:
            return self.groups
        if not self._buckets_add_up:
            assert self._cut_overall is not None
            return self._cut_overall
        summed = self.groups.result.group_by("forecaster", "lower", "upper", *[CLUSTER] * self.scoring.clustered).sum()
        return Grouped(frame_of([], 1), summed.with_columns(pl.col(GROUP) * 0).sort("lower", "upper"))

    @cached_property
    def rare(self) -> bool:
        """Whether the forecasts need log-odds axes to be seen."""
        if isinstance(self.scoring.scheme, LogOdds):
            return True
        # Most classes are unlikely in every row, but it is the likely ones that matter.
        return self.scoring.forecasts.labels is None and _mostly_extreme(unsplit(self.groups))

    def scores(self, bucket_sums: GroupedSums, confidence: float | None = None) -> pl.DataFrame:
        """The `score` table with group numbers for keys, at another level if one is given."""
        scoring = self.scoring if confidence is None else replace(self.scoring, confidence=confidence)
        return scoring.scores(
            bucket_sums.result.lazy(), groups=bucket_sums.keys.height, height=bucket_sums.result.height
        )

    def test(self, bucket_sums: GroupedSums) -> CalibrationTest:
        """The level, slope and p-value of each forecast column in each group, in that order."""
        sums = sampled_sums(unsplit(bucket_sums), bucket_sums.keys.height, len(self.scoring.forecasts.names))
        if self.scoring.clustered:
            return clustered_test(ClusterSums(bucket_sums.result.lazy(), sums), Sampling(sums))
        return calibration_test(sums, Sampling(sums))

    def points(self, buckets: pl.DataFrame, point: pl.Expr | None = None) -> pl.DataFrame:
        """`forecast`, `observed`, `n`, `low` and `high` of `buckets_of`, merged where `point` is the same."""
        place = (pl.int_range(pl.len()) if point is None else point).cast(pl.Float64)
        placed = buckets.with_columns(lower=place, upper=place, group=0, forecaster=0)
        merged = placed.drop(_PARTS, strict=False).group_by(BUCKET_KEYS, maintain_order=True).sum()
        weight = pl.col("weight")
        points = merged.with_columns(
            forecast=rate(pl.col("forecast_sum"), weight), observed=rate(pl.col("event_weight"), weight)
        )
        if self.scoring.confidence is None:
            return points.select("forecast", "observed", "n", low="observed", high="observed")
        split = None
        if self.scoring.clustered:
            split = placed.select(*BUCKET_KEYS, _PARTS).explode(_PARTS).unnest(_PARTS)
        points = with_intervals(points, self.scoring.confidence, groups=1, forecasters=1, split=split)
        return points.select("forecast", "observed", "n", low="observed_lower", high="observed_upper")

    def clusters(self, bucket_sums: GroupedSums, group: int = 0) -> int | None:
        """How many clusters of this group have weight, or None if rows count as independent."""
        if not self.scoring.clustered:
            return None
        return bucket_sums.result.filter(pl.col(GROUP) == group, pl.col("weight") > 0)[CLUSTER].n_unique()


def near_the_buckets[Drawn](source: Source, scoring: Scoring, draw: Callable[[Source], Drawn]) -> Drawn:
    """`Exact` buckets may be as many as the rows. On a cluster, the drawing then goes to them."""
    if isinstance(scoring.scheme, Exact):
        return source.in_one_place(draw)
    return draw(source)


def _bucket_sums(source: Source, bucket_pass: BucketPass, counted: Grouped[pl.DataFrame]) -> GroupedSums:
    bucket_sums = bucket_pass.finish(source, counted).sort("lower", "upper")
    return Grouped(bucket_pass.keys(counted), collect(bucket_sums, counted.result.height))


def unsplit(bucket_sums: GroupedSums) -> pl.DataFrame:
    """The bucket sums with a row for each bucket, with or without clusters."""
    return pooled(bucket_sums.result.lazy()) if CLUSTER in bucket_sums.result.schema else bucket_sums.result


def buckets_of(bucket_sums: GroupedSums, group: int, forecaster: int) -> pl.DataFrame:
    """Those that have weight, in order, a row each."""
    own = bucket_sums.result.filter(pl.col(GROUP) == group, pl.col("forecaster") == forecaster)
    if CLUSTER in own.schema:
        sums = [name for name in own.columns if name not in (*BUCKET_KEYS, CLUSTER)]
        parts = pl.struct(CLUSTER, *sums).alias(_PARTS)
        own = own.group_by(BUCKET_KEYS, maintain_order=True).agg(pl.col(sums).sum(), parts)
    return own.filter(pl.col("weight") > 0)


def _mostly_extreme(bucket_sums: pl.DataFrame) -> bool:
    """Whether most of any forecaster's forecasts that are not simply 0 or 1 crowd at one end."""
    weight = pl.col("weight")
    forecast = pl.col("forecast_sum") / weight
    unsure = bucket_sums.filter(weight > 0, forecast > 0, forecast < 1)
    ends = [weight.filter(forecast < EXTREME).sum(), weight.filter(forecast > 1 - EXTREME).sum()]
    return unsure.group_by("forecaster").agg(crowded=pl.max_horizontal(ends) > MOSTLY * weight.sum())["crowded"].any()
