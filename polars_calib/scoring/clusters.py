"""Sums by cluster, and the sandwich variances that come from them.

With `cluster=`, the bucket sums are split into parts: one row for each cluster that a bucket holds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from polars_calib.arrays import Array, compacted, divide, sum_by
from polars_calib.frames import collect, hidden
from polars_calib.inputs.columns import Column
from polars_calib.intervals import t_quantile
from polars_calib.scoring.bucket_arrays import BucketArrays
from polars_calib.streaming.passes import GROUP

CLUSTER = "cluster"
BUCKET_KEYS = [GROUP, "forecaster", "lower", "upper"]
_SUMS = ["weight", "event_weight", "forecast_sum", "loss_sum", "slope_score", "w2"]


def cluster_keys(columns: Sequence[Column]) -> list[Column]:
    """Clusters are known by their place, so that their names can be any."""
    return [replace(key, name=hidden(f"cluster {place}")) for place, key in enumerate(columns)]


def pooled(split_sums: pl.LazyFrame) -> pl.DataFrame:
    """Split sums with their clusters added up."""
    return collect(split_sums.drop(CLUSTER).group_by(BUCKET_KEYS).sum().sort(BUCKET_KEYS), 0)


class Clusters:
    """The clusters of several estimates, each of which is a weighted mean over parts.

    A *unit* is one cluster's part in one estimate. An estimate with fewer than two has NaN for its variance.
    """

    @np.errstate(all="ignore")
    def __init__(self, estimate: Array, cluster: Array, weight: Array, estimates: int) -> None:
        self.unit = compacted(estimate * (cluster.max(initial=0) + 1) + cluster)
        self._estimates = estimates
        self.owner = np.zeros(self.unit.max(initial=-1) + 1, np.int64)  # each unit's estimate
        self.owner[self.unit] = estimate
        self.unit_weight = self.by_unit(weight)
        self.weight = self.total(self.unit_weight)
        self.count = np.bincount(self.owner, minlength=estimates)
        self._share = self.unit_weight / self.weight[self.owner]
        self.size = 1 / self.total(self._share**2)  # how many equal clusters would tell as much (Kish)
        carrying = 1 / self.size**2 / self.total(self._share**4)  # how many carry the variance (Satterthwaite)
        self.freedom = np.where(self.count > 1, np.maximum(carrying - 1, 1), np.nan)

    def by_unit(self, of_parts: Array) -> Array:
        return sum_by(self.unit, of_parts, len(self.owner))

    def total(self, of_units: Array) -> Array:
        return sum_by(self.owner, of_units, self._estimates)

    def residuals(self, of_parts: Array) -> Array:
        """Each unit's sum beyond its share of the total, scaled so that their squares add up to the total's variance.

        A large cluster pulls the mean toward itself. The scale undoes that exactly if each cluster's mean is equally
        noisy. For G equal clusters it is the usual G / (G - 1).
        """
        sums = self.by_unit(of_parts)
        centred = sums - self._share * self.total(sums)[self.owner]
        kept = 1 - 2 * self._share + 1 / self.size[self.owner]
        return centred / np.sqrt(np.maximum(kept, 1e-12))

    def variance(self, of_parts: Array) -> Array:
        """Of the sum of these values over the sum of the weights."""
        squares = self.total((self.residuals(of_parts) / self.weight[self.owner]) ** 2)
        return np.where(self.count > 1, squares, np.nan)

    def quantile(self, confidence: float) -> Array:
        """Student's t, which takes the place of z."""
        distinct, place = np.unique(self.freedom, return_inverse=True)
        return t_quantile(confidence, distinct)[place]


class ClusterSums:
    """Split sums as arrays, beside the sums of their buckets. `split[name]` is a column."""

    def __init__(self, split_sums: pl.LazyFrame, sums: BucketArrays) -> None:
        places = sums.table.lazy().select(BUCKET_KEYS).with_row_index("bucket")
        weighty = split_sums.select(*BUCKET_KEYS, CLUSTER, *_SUMS).filter(pl.col("weight") > 0)
        table = collect(weighty.join(places, on=BUCKET_KEYS).select("bucket", CLUSTER, *_SUMS), 0)
        self._columns = {column.name: column.to_numpy() for column in table}
        self.sums = sums
        self.bucket = self["bucket"].astype(np.int64)
        self.owner = sums.owner[self.bucket]

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def total(self, of_parts: Array) -> Array:
        """For each forecaster in each group."""
        return sum_by(self.owner, of_parts, len(self.sums.weight))

    @cached_property
    def of_forecasters(self) -> Clusters:
        return Clusters(self.owner, self[CLUSTER], self["weight"], len(self.sums.weight))

    @cached_property
    def of_buckets(self) -> Clusters:
        return Clusters(self.bucket, self[CLUSTER], self["weight"], self.sums.table.height)

    @cached_property
    def of_groups(self) -> Clusters:
        """For the sum over a multiclass forecast's classes, each of which has the weight of all rows."""
        weight = self["weight"] / self.sums.forecasters
        return Clusters(self.sums[GROUP][self.bucket], self[CLUSTER], weight, self.sums.groups)

    def size(self, rows: Array) -> Array:
        """How many independent rows would measure each base rate as well (Korn and Graubard), at most `rows`."""
        clusters = self.of_forecasters
        rate = self.sums.total("event_weight") / self.sums.weight
        own = rate * (1 - rate) / clusters.variance(self["event_weight"])
        # One outcome alone cannot show whether it is repeated within the clusters.
        return np.minimum(np.where((rate > 0) & (rate < 1), own, clusters.size), rows)

    def bucket_size(self, rows: Array) -> Array:
        """The same for each bucket. A few clusters can agree by chance, so all buckets' correlation counts too."""
        sums, clusters = self.sums, self.of_buckets
        rate = divide(sums["event_weight"], sums["weight"], 0).clip(0, 1)
        spread = rate * (1 - rate)
        variance = clusters.variance(self["event_weight"])
        if_independent = 1 / rows
        if_repeated = np.maximum(1 / clusters.size, if_independent)

        def total(values: Array) -> Array:
            return sums.total(np.where(clusters.count > 1, values * sums["weight"] ** 2, 0))

        excess = total(variance - spread * if_independent)
        most_excess = total(spread * (if_repeated - if_independent))
        correlation = divide(excess, most_excess, 1).clip(0, 1)[sums.owner]
        shared = if_independent + correlation * (if_repeated - if_independent)
        return 1 / np.fmax(shared, divide(variance, spread))
