"""Buckets that are cut from the sorted forecasts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from scipy.optimize import isotonic_regression

from polars_calib.arrays import Array, divide, run_starts
from polars_calib.inputs.options import require_between
from polars_calib.scoring.schemes.fixed import MOST_BUCKETS


@dataclass(frozen=True)
class Ties:
    """Runs of tied forecasts, in order within each group."""

    group: Array
    weight: Array
    event_weight: Array
    before: float  # the weight that the first group has before these runs
    group_weight: Array  # the whole weight of each group, by its number


class OrderedScheme(ABC):
    """Buckets that are cut from each group's sorted forecasts.

    The rows come in stretches. `_starts` is applied to each stretch, then once more to the buckets of all of them.
    """

    _recalibrates: ClassVar[bool] = False  # whether calibration is the whole gain from using the observed rates

    @abstractmethod
    def _starts(self, ties: Ties) -> Array:
        """The runs that start a bucket, which include the first of each group."""


@dataclass(frozen=True)
class Exact(OrderedScheme):
    """One bucket for each distinct forecast. It suits forecasters who use only a few values.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.2, 0.2, 0.201, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Exact())
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.2   ┆ 0.2   ┆ 2   ┆ 1      │
    │ 0.201 ┆ 0.201 ┆ 1   ┆ 0      │
    │ 0.9   ┆ 0.9   ┆ 1   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    def _starts(self, ties: Ties) -> Array:
        return np.arange(len(ties.group))


@dataclass(frozen=True)
class Quantile(OrderedScheme):
    """Buckets that each hold an equal share of a group's rows, or of its weight.

    Equal forecasts stay together, in the bucket where the middle of their weight falls.
    A bucket's `lower` and `upper` are its smallest and largest forecast.

    Parameters
    ----------
    n
        The number of buckets. Ties can leave fewer.

    Raises
    ------
    InputError
        If `n` is not a whole number from 1 to a billion.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.1, 0.2, 0.25, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Quantile(2))
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (2, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.1   ┆ 0.2   ┆ 2   ┆ 1      │
    │ 0.25  ┆ 0.9   ┆ 2   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    n: int = 10

    def __post_init__(self) -> None:
        require_between(self.n, "n", 1, MOST_BUCKETS, whole=True)
        object.__setattr__(self, "n", int(self.n))

    def _starts(self, ties: Ties) -> Array:
        total = ties.group_weight[ties.group]
        share = divide(ties.weight, total, 0)  # shares, so that a heavy group costs a light one no precision
        below = np.cumsum(share) - share
        first = run_starts(ties.group)
        offset = below[first]
        offset[0] -= ties.before / total[0] if total[0] else 0
        middle = below - np.repeat(offset, np.diff(first, append=len(share))) + share / 2
        return run_starts(ties.group, np.minimum((middle + 1e-10) * self.n, self.n - 1).astype(np.int64))


@dataclass(frozen=True)
class Isotonic(OrderedScheme):
    """Buckets that the data chooses, so that the observed rate rises from each bucket to the next.

    They are the blocks of the isotonic regression of the outcome on the forecast, which is known as the CORP approach.
    A bucket's `lower` and `upper` are its smallest and largest forecast.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.1, 0.4, 0.6, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Isotonic())
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.1   ┆ 0.1   ┆ 1   ┆ 0      │
    │ 0.4   ┆ 0.6   ┆ 2   ┆ 1      │
    │ 0.9   ┆ 0.9   ┆ 1   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    _recalibrates = True

    def _starts(self, ties: Ties) -> Array:
        first = run_starts(ties.group)
        weight, event_weight, group = ties.weight, ties.event_weight, ties.group
        used = None
        if not weight.all():  # runs without weight join the block before them
            used = np.flatnonzero(weight)
            weight, event_weight, group = weight[used], event_weight[used], group[used]
        if not len(weight):
            return first
        rate = event_weight / weight
        if len(first) > 1:
            rate += 2.0 * (group - group[0])  # lifting each group above the one before lets one call fit them all
        blocks = isotonic_regression(rate, weights=weight).blocks[:-1]
        # The lift's rounding can part blocks of equal rate, which would make the result depend on the groups' order.
        block_rate = np.add.reduceat(event_weight, blocks) / np.add.reduceat(weight, blocks)
        rises = block_rate[1:] > block_rate[:-1] * (1 + 1e-14)
        later_blocks = blocks[1:][rises & (group[blocks[1:]] == group[blocks[:-1]])]
        if used is not None:
            later_blocks = used[later_blocks]
        return np.sort(np.concatenate([first, later_blocks]))
