"""A feature's values as codes for the scan, and then as levels and the ranges of them that are tried.

A number's code is its bits, which sort as it does. Dropping low bits merges neighbours, on any scale. So the scan
needs no cut points in advance: it drops bits until few codes are left, and those are then joined into ranges.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import own_categories
from polars_calib.inputs.columns import Column

MOST_CODES = 256
MOST_VALUES = 1000  # of a text
MOST_UNCUT = 32  # numbers, such as hours or days of a month
RANGES = 10
NULL = "(null)"

type Span = tuple[int, int]  # from a level up to, but not including, another


def is_ordered(feature: Column) -> bool:
    return feature.dtype.is_numeric() or feature.dtype.is_temporal()


def coded(feature: Column) -> pl.Expr:
    if not is_ordered(feature):
        text = feature.values.bin.encode("hex") if feature.dtype == pl.Binary else feature.values.cast(pl.String)
        return text.cast(own_categories())
    number = (feature.values.to_physical() if feature.dtype.is_temporal() else feature.values).cast(pl.Float64)
    size = number.abs().reinterpret(dtype=pl.Int64)
    return pl.when(number < 0).then(-size).when(number.is_not_nan()).then(size)


def most_values(codes: pl.Series) -> int:
    """How many distinct codes there are, or a few more. Categories are numbered from 0, which spares counting."""
    if isinstance(codes.dtype, pl.Categorical):
        highest: Any = codes.to_physical().max() or 0
        if highest < MOST_VALUES / 10:
            return int(highest) + 1
    return codes.n_unique()


def bits_to_drop(codes: pl.Series) -> int:
    """The fewest that leave no more than `MOST_CODES`."""
    values = codes.drop_nulls().to_numpy()
    at_least = _bits_for(np.unique(values[:: max(len(values) // 5000, 1)]))  # a sample spares sorting them all
    return at_least + _bits_for(pl.Series(values >> at_least).unique().sort().to_numpy())


def _bits_for(ordered: Array) -> int:
    return next(bits for bits in range(64) if np.count_nonzero(np.diff(ordered >> bits)) < MOST_CODES)


def require_few_values(feature: Column, values: int, rows: float = math.inf) -> None:
    """An id makes each segment too small to show anything."""
    if not is_ordered(feature) and values > max(min(MOST_VALUES, rows / 2), MOST_VALUES / 10):
        raise InputError(
            f"The feature {feature.name!r} has too many values to search, {values:,} or more. It may have up to "
            f"{MOST_VALUES:,}, and must be no id. Leave it out, merge its rare values or, if it spells dates or "
            "numbers, parse them."
        )


@dataclass(frozen=True, kw_only=True)
class FeatureLevels:
    """A feature's levels, in order and with any null last, and its *spans*: each level, and some runs of them."""

    codes: pl.Series  # that occur
    of_code: Array  # the level of each
    spans: list[Span]
    labels: list[str]
    cut: int = 0  # how many of the first levels are numbers among which a span's ends are only rough

    @classmethod
    def of(cls, feature: Column, counts: pl.DataFrame, dropped_bits: int, *, alone: bool) -> FeatureLevels:
        """`counts` has the codes and their rows. A feature that is not `alone` but in a pair has fewer runs."""
        codes, rows = counts.sort(counts.columns[0], nulls_last=True)
        known = len(codes) - codes.null_count()
        of_code, cut = np.arange(len(codes)), 0
        if not is_ordered(feature):
            require_few_values(feature, len(codes), float(rows.sum()))
            spans = [(level, level + 1) for level in range(known)]
            labels = codes.cast(pl.String).to_list()[:known]
        else:
            starts = _even_starts(rows.to_numpy()[:known])
            values = codes.drop_nulls().to_numpy() << dropped_bits
            if known > MOST_UNCUT:
                of_code = np.append(np.searchsorted(starts, np.arange(known), side="right") - 1, len(starts))[
                    : len(codes)
                ]
                values, cut, starts = values[starts], len(starts), np.arange(len(starts))
            every_end = alone or len(values) <= RANGES
            spans = _spans(len(values), range(len(values)) if every_end else starts.tolist())
            texts = _as_text(feature, values)
            labels = [_range_label(texts, *span) if cut else _run_label(texts, *span) for span in spans]
            cut = cut if every_end else len(values)
        if codes.has_nulls():
            of_null = int(of_code[-1])
            spans = [*spans, (of_null, of_null + 1)]
            labels = [*labels, NULL]
        return cls(codes=codes, of_code=of_code, spans=spans, labels=labels, cut=cut)

    @property
    def count(self) -> int:
        return int(self.of_code.max(initial=-1)) + 1

    def of_rows(self, codes: pl.Series) -> Array:
        if not isinstance(codes.dtype, pl.Categorical):
            return codes.replace_strict(self.codes, pl.Series(self.of_code, dtype=pl.Int32)).to_numpy()
        return np.concatenate([self._of_category[_category_numbers(chunk)] for chunk in codes.get_chunks()])

    @cached_property
    def _of_category(self) -> Array:
        numbers = _category_numbers(self.codes)
        levels = np.zeros(numbers.max() + 2, np.int16)
        levels[numbers] = self.of_code
        return levels

    @cached_property
    def has_runs(self) -> bool:
        return len(self.spans) > self.count

    @cached_property
    def members(self) -> Any:
        """A sparse matrix of spans by levels."""
        levels = np.concatenate([np.arange(*span) for span in self.spans])
        starts = np.cumsum([0, *(end - start for start, end in self.spans)])
        return csr_array((np.ones(len(levels)), levels, starts), (len(self.spans), self.count))

    @cached_property
    def shares(self) -> Array:
        """Of the allowed false findings, for each span. The many runs get no more than the single levels."""
        is_run = np.array([end - start > 1 for start, end in self.spans])
        return np.asarray(1 / np.bincount(is_run)[is_run * 1] / (1 + is_run.any()))

    def borders(self, span: Span) -> list[Span]:
        """The levels on both sides of its ends, within which a fault's true end may lie."""
        ends = [end for end in span if 0 < end < self.cut]
        return [(level, level + 1) for end in ends for level in (end - 1, end) if (level, level + 1) != span]


def _category_numbers(codes: pl.Series) -> Array:
    """With -1 for null."""
    numbers = codes.to_physical()
    if numbers.has_nulls():
        numbers = numbers.cast(pl.Int32).fill_null(-1)
    return numbers.to_numpy()


def _even_starts(rows: Array) -> Array:
    """The first codes of up to `RANGES` ranges with about as many rows each."""
    middles = np.cumsum(rows) - rows / 2
    ranges = np.floor(RANGES * middles / max(rows.sum(), 1))
    return np.flatnonzero(np.diff(ranges, prepend=-1))


def _spans(levels: int, starts: Iterable[int]) -> list[Span]:
    ends = [*starts, levels]
    runs = [(start, end) for start, end in itertools.combinations(ends, 2) if 1 < end - start < levels]
    return [*((level, level + 1) for level in range(levels)), *runs]


def _as_text(feature: Column, codes: Array) -> list[str]:
    numbers = np.copysign(np.abs(codes).view(np.float64), codes)
    if feature.dtype.is_float() or feature.dtype.is_decimal():
        narrow = feature.dtype in (pl.Float32, pl.Float16)
        return [f"{number:.{7 if narrow else 15}g}" for number in numbers]
    whole = [math.ceil(number) for number in numbers]
    if feature.dtype.is_temporal():
        return [str(value) for value in pl.Series(whole, dtype=pl.Int64).cast(feature.dtype)]
    return [str(number) for number in whole]


def _run_label(values: list[str], start: int, end: int) -> str:
    return values[start] if end - start == 1 else f"{values[start]} to {values[end - 1]}"


def _range_label(starts: list[str], start: int, end: int) -> str:
    if end == len(starts):
        return f">= {starts[start]}"
    return f"< {starts[end]}" if start == 0 else f"[{starts[start]}, {starts[end]})"
