"""Cuts a time column into periods.

The pass sums by the finest period that could be wanted. The default length is chosen from those sums, at no extra scan.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import TEXT, Schema, hidden
from polars_calib.inputs.columns import Column, IntoColumn, find_column
from polars_calib.text import MISSING_SPELLINGS, listing, printable

type Every = str | int | timedelta

MOST_PERIODS = 400
MOST_DEFAULT_PERIODS = 60
_LENGTHS = {"1h": "hour", "6h": "6 hours", "1d": "day", "1w": "week", "1mo": "month", "1q": "quarter", "1y": "year"}
_DURATION = re.compile(r"(0*[1-9]\d{0,5}(mo|[yqw]))|(0*[1-9]\d{0,8}(ms|[dhms]))+")
TEXT_FORMATS = ["%F", "%F %T%.f", "%F %R", "%F %T%.f%#z", "%F %R%#z"]


class Periods(NamedTuple):
    """Those that have rows, in order."""

    starts: list[Any]
    labels: list[str]
    length: str  # in words
    of_group: Array  # the period of each group of the pass, or -1 if it has no time


@dataclass(frozen=True)
class Calendar:
    time: Column
    every: str | int | None

    @classmethod
    def find(cls, schema: Schema, time: IntoColumn | None, every: Every | None) -> Calendar | None:
        if time is None:
            if every is not None:
                raise InputError("`every` is the length of a period, so it needs `time`.")
            return None
        column = find_column(schema, time, "time")
        if column.dtype.is_integer():
            return cls(column, None if every is None else _count(every))
        if not isinstance(column.dtype, pl.Date | pl.Datetime) and not isinstance(column.dtype, TEXT):
            raise InputError(
                f"The time column {column.name!r} must hold dates, datetimes or integers, not {column.dtype}. "
                "Cast it first."
            )
        return cls(column, None if every is None else _duration(every))

    @property
    def zone(self) -> str | None:
        return getattr(self.time.dtype, "time_zone", None)

    @property
    def is_text(self) -> bool:
        return isinstance(self.time.dtype, TEXT)

    @property
    def prefix(self) -> str:
        """Goes before a period's label in a sentence, where a bare integer would mean nothing."""
        return f"{printable(self.time.name)} = " if self.time.dtype.is_integer() else ""

    @property
    def key(self) -> Column:
        """The start of each row's finest period."""
        values = self.time.values
        if self.time.formula is not None and self.time.computed is not None:
            values = self.time.formula.argument
        name = hidden("period")
        if self.time.dtype.is_integer():
            start = _truncated(values.cast(pl.Int64), self.every or 1)
            return replace(self.time, name=name, dtype=pl.Int64(), source=name, computed=start.alias(name))
        start = _truncated(self._on_the_clock(values), self.every or "1h")
        return replace(self.time, name=name, dtype=pl.Datetime("us"), source=name, computed=start.alias(name))

    def _on_the_clock(self, values: pl.Expr) -> pl.Expr:
        """Local time, in which a day starts at midnight whatever the season."""
        if isinstance(self.time.dtype, TEXT):
            parse = partial(_parsed, self.time.name)
            return values.cast(pl.String).map_batches(parse, pl.Datetime("us"), is_elementwise=True)
        if self.zone is not None:
            values = values.dt.replace_time_zone(None)
        return values.cast(pl.Datetime("us"))

    def periods(self, finest: pl.Series) -> Periods:
        """From the values of `key`."""
        every = self.every or next(length for length in _lengths(finest) if _is_readable(finest, length))
        start = _truncated(finest, every)
        starts = start.drop_nulls().unique().sort()
        if len(starts) > MOST_PERIODS:
            raise InputError(
                f"`every={every!r}` cuts {self.time.name!r} into {len(starts):,} periods, and a report shows at most "
                f"{MOST_PERIODS}. Choose longer periods, or leave `every` out."
            )
        place = (start.rank("dense").cast(pl.Int64) - 1).fill_null(-1)
        return Periods(starts.to_list(), _labels(starts, every), self._in_words(every), place.to_numpy())

    def _in_words(self, every: str | int) -> str:
        if isinstance(every, str):
            return _LENGTHS.get(every, f"period of {every}")
        return printable(self.time.name) + ("" if every == 1 else f", in steps of {every:,}")


def _count(every: Every) -> int:
    text = str(every).removesuffix("i")
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise InputError(f"For a time column of integers, `every` must be a whole number above 0, not {every!r}.")
    return int(text)


def _duration(every: Every) -> str:
    if isinstance(every, timedelta) and every >= timedelta(seconds=1) and not every.microseconds:
        parts = {"d": every.days, "h": every.seconds // 3600, "m": every.seconds // 60 % 60, "s": every.seconds % 60}
        return "".join(f"{count}{unit}" for unit, count in parts.items() if count)
    if not isinstance(every, str) or not _DURATION.fullmatch(every):
        raise InputError(f'`every` must be a length of time, such as "6h", "1d", "1w" or "1mo", not {every!r}.')
    return every


def _truncated(times: Any, every: str | int) -> Any:
    if isinstance(every, int):
        return times // every * every
    return times.dt.truncate(every)


def _parsed(name: str, text: pl.Series) -> pl.Series:
    """Each cell is read alone, since a format that was guessed from the first could differ from batch to batch."""
    cell = pl.col("text").str.strip_chars().str.to_uppercase()
    iso = pl.when(cell.str.contains(r"^\d{4}-")).then(cell.str.replace("T", " ", literal=True))
    readings = [iso.str.to_datetime(form, time_unit="us", strict=False) for form in TEXT_FORMATS]
    in_utc = pl.coalesce(reading.dt.replace_time_zone(None) for reading in readings)
    cells = text.to_frame("text").with_columns(time=in_utc, is_given=~cell.is_in(MISSING_SPELLINGS))
    unread = text.filter((cells["time"].is_null() & cells["is_given"]).fill_null(False))
    if len(unread):
        raise InputError(
            f"The time column {name!r} has {listing(unread.head(3))}. Write times as 2024-11-05 or 2024-11-05 18:30:00."
        )
    return cells["time"]


def _lengths(finest: pl.Series) -> Iterator[str | int]:
    """Ever longer ones."""
    if finest.dtype.is_integer():
        yield from (step * 10**power for power in itertools.count() for step in (1, 2, 5))
    if not _are_whole_days(finest):
        yield from ("1h", "6h")
    yield from ("1d", "1w", "1mo", "1q", "1y")
    yield from (f"{10**power}y" for power in itertools.count(1))


def _is_readable(finest: pl.Series, every: str | int) -> bool:
    return _truncated(finest, every).drop_nulls().n_unique() <= MOST_DEFAULT_PERIODS


def _are_whole_days(times: pl.Series) -> bool:
    return (times == times.dt.truncate("1d")).all()


def _labels(starts: pl.Series, every: str | int) -> list[str]:
    if isinstance(every, int):
        return [str(start) for start in starts]
    form = "%F %T"
    if every.endswith("y"):
        form = "%Y"
    elif every.endswith("q"):
        return [f"{year} Q{quarter}" for year, quarter in zip(starts.dt.year(), starts.dt.quarter(), strict=True)]
    elif every.endswith("mo"):
        form = "%Y-%m"
    elif _are_whole_days(starts):
        form = "%F"
    elif not starts.dt.second().sum():
        form = "%F %R"
    return starts.dt.strftime(form).to_list()
