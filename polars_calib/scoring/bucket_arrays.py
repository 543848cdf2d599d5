"""The buckets of a table as arrays, for the arithmetic of intervals and tests."""

from functools import cached_property

import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.intervals import effective_size
from polars_calib.streaming.passes import GROUP


class BucketArrays:
    """`sums[name]` is a column. Totals have a value for each forecaster in each group, in that order."""

    def __init__(self, buckets: pl.DataFrame, groups: int, forecasters: int) -> None:
        self.table = buckets.filter(pl.col("n") > 0, pl.col("forecaster") < forecasters)
        self._columns = {column.name: column.to_numpy() for column in self.table}
        self.groups = groups
        self.forecasters = forecasters
        self.owner = self[GROUP] * forecasters + self["forecaster"]  # each bucket's place in the totals

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def total(self, values: Array | str) -> Array:
        if isinstance(values, str):
            values = self[values]
        return sum_by(self.owner, values, self.groups * self.forecasters)

    def by_class(self, totals: Array) -> Array:
        """Totals as groups by forecasters."""
        return totals.reshape(self.groups, self.forecasters)

    @cached_property
    def weight(self) -> Array:
        return self.total("weight")

    @cached_property
    def size(self) -> Array:
        return effective_size(self.weight, self.total("w2"), power=4)  # for the calibration test
