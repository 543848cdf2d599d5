"""A segment of the search as the code of a Polars condition."""

import math
import re
from datetime import date, datetime, time

import polars as pl

from polars_calib.frames import TEXT, is_pattern
from polars_calib.inputs.columns import Column
from polars_calib.scoring.segments.features import NULL, is_ordered

_DURATION = re.compile(r"(?:(-?\d+) days?, )?(\d+):(\d+):(\d+)(?:\.(\d+))?")


def column_code(name: str) -> str:
    if is_pattern(name):
        return f"pl.selectors.by_name({name!r}).as_expr()"
    return f"pl.col({name!r})"


def clock_code(column: Column) -> str:
    """A Datetime column in its local time, which `moment_code` can be compared with."""
    has_zone = getattr(column.dtype, "time_zone", None) is not None
    return column_code(column.name) + (".dt.replace_time_zone(None)" if has_zone else "")


def moment_code(moment: datetime) -> str:
    parts = [*moment.timetuple()[:6], *([moment.microsecond] if moment.microsecond else [])]
    return f"pl.datetime({', '.join(map(str, parts))})"


def condition_code(feature: Column, label: str) -> str:
    """True in the rows that a finding's label stands for."""
    values, dtype = clock_code(feature), feature.dtype
    if label == NULL:
        return f"{values}{'.fill_nan(None)' if dtype.is_float() else ''}.is_null()"
    if dtype == pl.Binary:
        values += ".bin.encode('hex')"
    elif not is_ordered(feature) and not isinstance(dtype, TEXT):
        values += ".cast(pl.String)"
    if not is_ordered(feature):
        return f"{values}.eq({label!r})"

    if label.startswith(">= "):
        return f"{values}.ge({_value_code(dtype, label[3:])})"
    if label.startswith("< "):
        return f"{values}.lt({_value_code(dtype, label[2:])})"
    if label.startswith("["):
        ends = re.split(r"(?<=\d|f), ", label[1:-1])  # a duration has a comma of its own, after "days"
        return f"{values}.is_between({', '.join(_value_code(dtype, end) for end in ends)}, closed='left')"
    if dtype.is_float() or dtype.is_decimal():  # the label is rounded
        values += f".cast(pl.Float64).round_sig_figs({7 if dtype in (pl.Float32, pl.Float16) else 15})"
    ends = [_value_code(dtype, end) for end in label.split(" to ")]
    return f"{values}.{'eq' if len(ends) == 1 else 'is_between'}({', '.join(ends)})"


def _value_code(dtype: pl.DataType, text: str) -> str:
    if dtype.is_integer():
        return str(int(text))
    if dtype.is_numeric():
        return repr(float(text)) if math.isfinite(float(text)) else f"float({text!r})"
    if dtype == pl.Date:
        day = date.fromisoformat(text)
        return f"pl.date({day.year}, {day.month}, {day.day})"
    if dtype == pl.Time:
        clock = time.fromisoformat(text)
        return f"pl.time({clock.hour}, {clock.minute}, {clock.second}, {clock.microsecond})"
    if duration := _DURATION.fullmatch(text):
        parts = zip(("days", "hours", "minutes", "seconds", "microseconds"), duration.groups("0"), strict=True)
        return f"pl.duration({', '.join(f'{unit}={int(count)}' for unit, count in parts)})"
    return moment_code(datetime.fromisoformat(text))
