"""Buckets with fixed edges."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import polars as pl

from polars_calib.errors import InputError
from polars_calib.inputs.options import require_between

MOST_BUCKETS = 10**9


class FixedScheme(ABC):
    """Buckets whose edges are known before the data is seen, so tables made with them can be added up.

    Users only construct a scheme. Its methods have private names, but are called from all of the scoring code.
    """

    _recalibrates: ClassVar[bool] = False

    @property
    @abstractmethod
    def _size(self) -> int:
        """How many buckets there are."""

    @abstractmethod
    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        """The bucket of `p * nudge`, as an Int32 from 0 to `_size - 1`."""

    @abstractmethod
    def _edge(self, index: pl.Expr) -> pl.Expr:
        """Each bucket's lower edge; 1 for the index after the last."""

    def _label(self, index: pl.Expr) -> pl.Expr:
        """The probability that stands for each bucket."""
        return self._edge(index)


def nudge_for(dtype: pl.DataType) -> float:
    """A factor that lifts a float over an edge if the decimal that it stands for lies on that edge."""
    if dtype == pl.Float16:
        return 1 + 2.0**-11
    if dtype == pl.Float32:
        return 1 + 2.0**-24
    return 1 + 1e-12


def _whole_part(position: pl.Expr) -> pl.Expr:
    return position.cast(pl.Int32, wrap_numerical=True)  # twice as fast as a cast that checks the range


def _rounded(position: pl.Expr) -> pl.Expr:
    """Floats from 2^52 on are whole numbers, which stand in their last bits. That is faster still than a cast.

    An exact half would go to the even side, but the nudge has lifted it.
    """
    return _whole_part((position + 2.0**52).reinterpret(dtype=pl.Int64))


def _at_most(index: pl.Expr, last: int) -> pl.Expr:
    return pl.when(index > last).then(last).otherwise(index)


@dataclass(frozen=True)
class Nearest(FixedScheme):
    """Buckets of the forecasts that round to the same multiple of `step`. Halves round up.

    Parameters
    ----------
    step
        The width of a bucket.

    Raises
    ------
    InputError
        If `step` is not a number from 1e-9 to 1.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.18, 0.22, 0.25, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Nearest(0.1))
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.15  ┆ 0.25  ┆ 2   ┆ 1      │
    │ 0.25  ┆ 0.35  ┆ 1   ┆ 0      │
    │ 0.85  ┆ 0.95  ┆ 1   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    step: float = 0.01

    def __post_init__(self) -> None:
        require_between(self.step, "step", 1 / MOST_BUCKETS, 1)
        object.__setattr__(self, "step", float(self.step))

    @property
    def _size(self) -> int:
        return math.floor(1 / self.step + 0.5 + 1e-9) + 1

    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        index = _rounded(p * (nudge / self.step))
        if nudge / self.step + 0.5 >= self._size:
            return _at_most(index, self._size - 1)
        return index

    def _edge(self, index: pl.Expr) -> pl.Expr:
        return ((index - 0.5) * self.step).round(14).clip(0, 1)

    def _label(self, index: pl.Expr) -> pl.Expr:
        return (index * self.step).round(14).clip(0, 1)


def _quarter_octave(x: pl.Expr) -> pl.Expr:
    """A float's exponent and its next two bits. They rise like its logarithm, at a fifth of the cost."""
    return (x.reinterpret(dtype=pl.Int64) // 2**50).cast(pl.Int16, wrap_numerical=True)


def _quarter_octave_start(number: int) -> float:
    octave, quarter = divmod(number, 4)
    return (1 + quarter / 4) * 2.0 ** (octave - 1023)


@dataclass(frozen=True)
class Graded(FixedScheme):
    """The default buckets: one for each whole percent, and finer ones near 0 and 1, so that they suit rare events too.

    They are those of `Nearest(0.01)`, but within 4% of 0 and 1 they are cut again, four times each time that the
    distance to the end halves. Down to 1e-7, no bucket spans more than 0.25 in log odds.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.001, 0.004, 0.499, 0.501], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Graded())
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌────────┬────────┬─────┬────────┐
    │ lower  ┆ upper  ┆ n   ┆ events │
    │ ---    ┆ ---    ┆ --- ┆ ---    │
    │ f64    ┆ f64    ┆ i64 ┆ i64    │
    ╞════════╪════════╪═════╪════════╡
    │ 0.001  ┆ 0.0012 ┆ 1   ┆ 0      │
    │ 0.0039 ┆ 0.0049 ┆ 1   ┆ 1      │
    │ 0.495  ┆ 0.505  ┆ 2   ┆ 1      │
    └────────┴────────┴─────┴────────┘
    """

    _coarse: ClassVar[Nearest] = Nearest(0.01)
    _CUTS: ClassVar[range] = range(3998, 4074)  # the quarter octaves that start from 8.9e-8 to 0.039

    @property
    def _size(self) -> int:
        return self._coarse._size + 2 * len(self._CUTS)

    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        """The number of edges below: the coarse ones, the cuts near 0, and the cuts near 1."""
        to_one = (1 - 1e-15) - p  # a forecast on an edge goes up
        cuts_below = self._last_cut(p) - self._last_cut(to_one) + len(self._CUTS)
        return self._coarse._index(p, nudge) + cuts_below

    def _last_cut(self, distance: pl.Expr) -> pl.Expr:
        at_least = pl.max_horizontal(_quarter_octave(distance), self._CUTS[0] - 1)  # five times as fast as `clip`
        return pl.min_horizontal(at_least, self._CUTS[-1])

    def _edge(self, index: pl.Expr) -> pl.Expr:
        return self._as_edges()._edge(index)

    @classmethod
    @cache
    def _as_edges(cls) -> Edges:
        coarse = pl.select(cls._coarse._edge(pl.int_range(cls._coarse._size + 1))).to_series()
        cuts = [_quarter_octave_start(number) for number in cls._CUTS]
        return Edges(sorted([*coarse, *cuts, *(1 - cut for cut in cuts)]))


@dataclass(frozen=True)
class Uniform(FixedScheme):
    """Buckets of equal width. A forecast on an edge goes into the bucket above it, and 1 into the last.

    Parameters
    ----------
    n
        The number of buckets.

    Raises
    ------
    InputError
        If `n` is not a whole number from 1 to a billion.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.1, 0.2, 0.25, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Uniform(4))
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.0   ┆ 0.25  ┆ 2   ┆ 1      │
    │ 0.25  ┆ 0.5   ┆ 1   ┆ 0      │
    │ 0.75  ┆ 1.0   ┆ 1   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    n: int = 10

    def __post_init__(self) -> None:
        require_between(self.n, "n", 1, MOST_BUCKETS, whole=True)
        object.__setattr__(self, "n", int(self.n))

    @property
    def _size(self) -> int:
        return self.n

    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        return _at_most(_whole_part(p * (nudge * self.n)), self.n - 1)

    def _edge(self, index: pl.Expr) -> pl.Expr:
        # Polars divides by a constant as it multiplies by the inverse, which would make 3 / 10 differ from 0.3.
        return (index / self.n).round(15)


@dataclass(frozen=True)
class Edges(FixedScheme):
    """Buckets between edges that you choose. A forecast on an edge goes into the bucket above it, and 1 into the last.

    Parameters
    ----------
    edges
        Rising numbers, of which the first is 0 and the last is 1.

    Raises
    ------
    InputError
        If the edges do not rise strictly from 0 to 1.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.01, 0.05, 0.3, 0.9], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.Edges([0, 0.05, 0.5, 1]))
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌───────┬───────┬─────┬────────┐
    │ lower ┆ upper ┆ n   ┆ events │
    │ ---   ┆ ---   ┆ --- ┆ ---    │
    │ f64   ┆ f64   ┆ i64 ┆ i64    │
    ╞═══════╪═══════╪═════╪════════╡
    │ 0.0   ┆ 0.05  ┆ 1   ┆ 0      │
    │ 0.05  ┆ 0.5   ┆ 2   ┆ 1      │
    │ 0.5   ┆ 1.0   ┆ 1   ┆ 1      │
    └───────┴───────┴─────┴────────┘
    """

    edges: Sequence[float]

    def __post_init__(self) -> None:
        try:
            edges = tuple(float(edge) for edge in self.edges)
        except TypeError, ValueError:
            edges = ()
        if edges[:1] != (0,) or edges[-1] != 1 or not all(a < b for a, b in itertools.pairwise(edges)):
            raise InputError(f"`edges` must start at 0, rise strictly and end at 1, not {self.edges!r}.")
        object.__setattr__(self, "edges", edges)

    @property
    def _size(self) -> int:
        return len(self.edges) - 1

    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        inner = pl.Series(self.edges[1:-1], dtype=pl.Float64)
        return (p * nudge).bin_intervals(inner, labels=False).cast(pl.Int32)

    def _edge(self, index: pl.Expr) -> pl.Expr:
        return index.replace_strict(range(len(self.edges)), self.edges, default=None, return_dtype=pl.Float64)


@dataclass(frozen=True)
class LogOdds(FixedScheme):
    """Buckets of equal width in log odds, log(p / (1 - p)), which get ever narrower toward 0 and 1.

    One edge lies at 0.5. Forecasts of exactly 0 and 1 have buckets of their own.

    Parameters
    ----------
    step
        The width of a bucket in log odds.

    Raises
    ------
    InputError
        If `step` is not a number from 1e-6 to 100.

    Examples
    --------
    >>> games = pl.DataFrame({"p": [0.001, 0.01, 0.55, 0.7], "won": [0, 1, 0, 1]})
    >>> table = games.calib.buckets("p", "won", buckets=calib.LogOdds(1))
    >>> table.select(pl.col("lower", "upper").round(4), "n", "events")
    shape: (3, 4)
    ┌────────┬────────┬─────┬────────┐
    │ lower  ┆ upper  ┆ n   ┆ events │
    │ ---    ┆ ---    ┆ --- ┆ ---    │
    │ f64    ┆ f64    ┆ i64 ┆ i64    │
    ╞════════╪════════╪═════╪════════╡
    │ 0.0009 ┆ 0.0025 ┆ 1   ┆ 0      │
    │ 0.0067 ┆ 0.018  ┆ 1   ┆ 1      │
    │ 0.5    ┆ 0.7311 ┆ 2   ┆ 1      │
    └────────┴────────┴─────┴────────┘
    """

    step: float = 0.25

    def __post_init__(self) -> None:
        require_between(self.step, "step", 1e-6, 100)
        object.__setattr__(self, "step", float(self.step))

    @property
    def _even(self) -> int:
        return math.ceil(745 / self.step) + 2  # no positive float has log odds below -745

    @property
    def _size(self) -> int:
        return self._even + math.ceil(37 / self.step) + 2  # and none under 1 has log odds above 37

    def _index(self, p: pl.Expr, nudge: float) -> pl.Expr:
        steps = (p * nudge / (1 - p)).log() / self.step + self._even
        return _whole_part(steps.clip(0, self._size - 1))

    def _edge(self, index: pl.Expr) -> pl.Expr:
        log_odds = (index - self._even) * self.step
        smaller_odds = (-log_odds.abs()).exp()
        smaller = smaller_odds / (1 + smaller_odds)
        return pl.when(index >= self._size - 1).then(1.0).when(log_odds > 0).then(1 - smaller).otherwise(smaller)
