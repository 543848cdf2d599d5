"""One forecaster's sums for all the segments of one feature or one pair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csr_array

from polars_calib.arrays import Array, Sums, compacted, divide
from polars_calib.scoring.segments.features import FeatureLevels
from polars_calib.scoring.segments.tallying import Axes

BANDS = 241  # of a tenth in log odds


def cell_numbers(axes: Sequence[FeatureLevels], levels: Sequence[Array], height: int) -> Array:
    """Each row's cell, from its level on each axis."""
    cells = np.zeros(height, np.intp)
    for axis, of_rows in zip(axes, levels, strict=True):
        cells *= axis.count
        cells += of_rows
    return cells


@dataclass(frozen=True)
class Records:
    levels: list[Array]  # of each feature
    sums: Sums
    clusters: Array | None
    sampled_share: float

    @cached_property
    def bands(self) -> Array:
        """Of forecasts that are nearly alike."""
        p = divide(self.sums["expected"], self.sums["weight"], 0.5).clip(1e-6, 1 - 1e-6)
        return (10 * np.log(p / (1 - p)) + BANDS // 2).clip(0, BANDS - 1).astype(np.intp)


@dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    """A *cell* is a combination of levels, and a *segment* one of spans. Without axes, the one segment is all rows."""

    axes: Axes
    levels: list[FeatureLevels]  # of those axes
    records: Records
    cell_sums: Sums
    share: float  # of the allowed false findings

    @cached_property
    def sums(self) -> Sums:
        return {name: self._of_segments(by_cell) for name, by_cell in self.cell_sums.items()}

    @cached_property
    def log_shares(self) -> Array:
        """Each segment's part of the table's share. Empty segments are no tests, so theirs goes to the others."""
        shares = reduce(np.multiply.outer, [each.shares for each in self.levels], np.ones(1)).ravel()
        return np.log(shares * self.share / max(shares[self.sums["n"] > 0].sum(), 1e-300))

    def spans(self, segment: int) -> list[int]:
        """Its place among the spans of each axis."""
        return list(map(int, np.unravel_index(segment, [len(each.spans) for each in self.levels]))) if self.axes else []

    def record_sums(self, values: Array | None, rows: Array | slice = slice(None)) -> Array:
        """By segment, the sum of values that belong to these records. None counts them."""
        return self._of_segments(np.bincount(self._cell_of(rows), values, self._cells).astype(float))

    @cached_property
    def sampled(self) -> Sums:
        """The records' number, and the sums of their expected events and of the squares of those."""
        expected = self.records.sums["expected"]
        return {
            "n": self.record_sums(None),
            "first": self.record_sums(expected),
            "second": self.record_sums(expected**2),
        }

    def cluster_products(self, first: Array, second: Array) -> Array:
        """By segment, the sum over the clusters of the product of two sums of their records' values."""
        shape = (int(self._units.max(initial=0)) + 1, self._cells)
        one, other = (
            csr_array((values, (self._units, self._cell_of(slice(None)))), shape) for values in (first, second)
        )
        return np.asarray(((self._members @ (one.T @ other)) * self._members).sum(axis=1))

    @cached_property
    def _units(self) -> Array:
        """Each record's cluster, split by the levels that no segment joins. That keeps the products sparse."""
        units = self.records.clusters
        assert units is not None
        for axis, levels in zip(self.axes, self.levels, strict=True):
            if not levels.has_runs:
                units = compacted(units * levels.count + self.records.levels[axis])
        return units

    @property
    def _cells(self) -> int:
        return math.prod(each.count for each in self.levels)

    def _cell_of(self, rows: Array | slice) -> Array:
        height = len(self.records.levels[0] if isinstance(rows, slice) else rows)
        return cell_numbers(self.levels, [self.records.levels[axis][rows] for axis in self.axes], height)

    @cached_property
    def _members(self) -> Any:
        """A sparse matrix of segments by cells."""
        return reduce(
            lambda left, right: sparse.kron(left, right, "csr"),
            [each.members for each in self.levels],
            sparse.eye_array(1, format="csr"),
        )

    def _of_segments(self, by_cell: Array) -> Array:
        sums = by_cell.reshape([each.count for each in self.levels])
        for each in self.levels:  # one axis at a time, which then goes last
            sums = (each.members @ sums if each.has_runs else sums).T
        return np.ravel(sums)
