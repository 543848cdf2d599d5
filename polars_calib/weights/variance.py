"""The linearised variance of domain means, from sums by record.

A *record* is the rows that share a domain, a stratum, a cluster and a cell of the margins. Row i adds z = w u to the
error of its domain's mean, where u = (y - mean) / (the domain's weight). The variance is how much the clusters' sums
of z vary within their strata. Without clusters each row is one, and sums of squares stand in for them.

Raking removes what the margins explain, so u gives way to its residual from a regression on their levels, weighted
by the design weights. That is what `calibrate` and `postStratify` do in R's survey.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from polars_calib.arrays import Array, sum_by

MOST_COEFFICIENTS = 4_000_000  # at a time
RIDGE = 1e-11  # each margin's levels add up to the same constant, which would make the regression singular
NO_VARIANCE = 1e-13  # so little, of what there was before the raking, is the rounding of the sums


@dataclass(frozen=True)
class Numbering:
    of_record: Array
    count: int

    def sum(self, by_record: Array) -> Array:
        return sum_by(self.of_record, by_record, self.count)


@dataclass(frozen=True)
class Deviations:
    """Sums of each record's rows that have a value, where d is the design weight."""

    first: Array  # of d u
    cross: Array  # of d^2 u
    second: Array  # of d^2 u^2


@dataclass(frozen=True, kw_only=True)
class SampleDesign:
    domains: Numbering
    strata: Numbering
    clusters: Numbering | None
    rows: Array  # by record, as are the next three
    weight: Array
    squared_weight: Array
    ratio: Array  # of the raked weight to the design weight
    levels: list[Array]  # each record's level in each margin, numbered on from margin to margin

    @cached_property
    def units(self) -> Array:
        """The number of clusters in each stratum."""
        if self.clusters is None:
            return self.strata.sum(self.rows)
        return np.bincount(self._stratum_of_cluster, minlength=self.strata.count)

    @cached_property
    def _stratum_of_cluster(self) -> Array:
        assert self.clusters is not None
        strata = np.zeros(self.clusters.count, np.intp)
        strata[self.clusters.of_record] = self.strata.of_record
        return strata

    @cached_property
    def _factor(self) -> Array:
        return self.units / (self.units - 1)

    def degrees_of_freedom(self, count: Array) -> Array:
        """Clusters less strata, as far as each domain reaches them. `count` is each record's rows that matter."""
        if self.clusters is None:
            in_stratum = self._by_domain(self.strata, count).tocoo()
        else:
            in_cluster = self._by_domain(self.clusters, count).tocoo()
            places = (self._stratum_of_cluster[in_cluster.row], in_cluster.col)
            in_stratum = _matrix(np.sign(in_cluster.data), places, (self.strata.count, self.domains.count)).tocoo()
        free = np.minimum(in_stratum.data, self.units[in_stratum.row] - 1)
        reached = sum_by(in_stratum.col, in_stratum.data, self.domains.count)
        return np.minimum(sum_by(in_stratum.col, free, self.domains.count), reached - 1)

    def variance(self, u: Deviations) -> Array:
        """For each domain, Q(z, z), where Q is the covariance of two sums over the clusters."""
        z = self.ratio * u.first
        in_strata = self._by_domain(self.strata, z)
        if self.clusters is None:
            squares = self.domains.sum(self._record_factor * u.second)
        else:
            in_clusters = self._by_domain(self.clusters, z)
            squares = in_clusters.power(2).T @ self._factor[self._stratum_of_cluster]
        variance = squares - in_strata.power(2).T @ (self._factor / self.units)
        if self.levels:
            variance += self._change_by_raking(u, in_strata)
        return np.where(variance > NO_VARIANCE * squares, variance, 0)

    def _change_by_raking(self, u: Deviations, in_strata: Any) -> Array:
        """With x the levels' weighted indicators and b the coefficients, Q(z - x b, z - x b) - Q(z, z)."""
        if self.clusters is None:
            products = self._indicators.T @ self._by_domain(self._records, self._record_factor * u.cross)
        else:
            products = self._scaled_clusters.T @ self._by_domain(self.clusters, self.ratio * u.first)
        covariance = (products - self._scaled_strata.T @ in_strata).tocsc()
        explained = (self._indicators.T @ self._by_domain(self._records, u.first)).tocsc()
        change = np.empty(self.domains.count)
        step = max(MOST_COEFFICIENTS // explained.shape[0], 1)
        for start in range(0, self.domains.count, step):
            some = slice(start, start + step)
            b = self._regression.solve(explained[:, some].toarray())
            change[some] = (b * (self._times_covariance_of_levels(b) - 2 * covariance[:, some].toarray())).sum(axis=0)
        return change

    def _times_covariance_of_levels(self, b: Array) -> Array:
        return self._products_of_levels @ b - self._scaled_strata.T @ (self._in(self.strata) @ b)

    @cached_property
    def _products_of_levels(self) -> Any:
        if self.clusters is None:
            return self._indicators.T @ (self._indicators * (self._record_factor * self.squared_weight)[:, None])
        return self._scaled_clusters.T @ self._in(self.clusters)

    @cached_property
    def _regression(self) -> Any:
        gram = self._indicators.T @ (self._indicators * self.weight[:, None])
        diagonal = gram.diagonal()
        return splu((gram + sparse.diags_array(np.where(diagonal > 0, RIDGE * diagonal, 1))).tocsc())

    @cached_property
    def _indicators(self) -> Any:
        """Records by levels."""
        levels = np.concatenate(self.levels)
        records = np.tile(self._records.of_record, len(self.levels))
        return _matrix(np.ones(len(levels)), (records, levels), (len(self.rows), levels.max() + 1))

    def _in(self, units: Numbering) -> Any:
        """The raked weight of each level in each cluster or stratum."""
        places = (units.of_record, self._records.of_record)
        return _matrix(self.ratio * self.weight, places, (units.count, len(self.rows))) @ self._indicators

    @cached_property
    def _scaled_clusters(self) -> Any:
        assert self.clusters is not None
        return self._in(self.clusters) * self._factor[self._stratum_of_cluster, None]

    @cached_property
    def _scaled_strata(self) -> Any:
        return self._in(self.strata) * (self._factor / self.units)[:, None]

    @cached_property
    def _record_factor(self) -> Array:
        return self._factor[self.strata.of_record] * self.ratio**2

    @cached_property
    def _records(self) -> Numbering:
        return Numbering(np.arange(len(self.rows)), len(self.rows))

    def _by_domain(self, units: Numbering, by_record: Array) -> Any:
        return _matrix(by_record, (units.of_record, self.domains.of_record), (units.count, self.domains.count))


def _matrix(values: Array, places: tuple[Array, Array], shape: tuple[int, int]) -> Any:
    """Values at the same place are added up."""
    return sparse.csr_array((values, places), shape)
