"""The line of Python that would fix a fault. Users' names and values enter it only as literals."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from polars_calib.inputs.columns import Column, formulas_of, names_of
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.reporting.conditions import clock_code, column_code, moment_code
from polars_calib.reporting.periods import TEXT_FORMATS, Calendar

MOST_VECTOR_SCALED = 50  # classes; more get a curve each only if a single class is at fault
LONGEST_FORECAST = 1000  # characters; a longer list of classes is not spelt out in every line
FLOOR = 1e-6


class Fixes:
    """For one model. Each line reads the rows from `df`, and leaves them corrected in `fixed`."""

    def __init__(self, forecasts: Forecasts, model: int) -> None:
        self._forecasts = forecasts
        self._columns = forecasts.models[model]

    def overall(self, *, any_shape: bool = False) -> str:
        return self._line([], [], any_shape=any_shape)

    def floored(self) -> str:
        return self._line([f"floor={FLOOR}"], [])

    def by_groups(self, keys: Sequence[Column], *, any_shape: bool) -> str:
        pool = [] if any_shape and self._forecasts.labels is None else ["pool=True"]
        return self._line([f"by={names_of(keys)!r}", *pool], keys, any_shape=any_shape)

    def in_segment(self, conditions: Sequence[str], features: Sequence[Column]) -> str:
        """A curve for the segment, and one for the other rows."""
        joined = conditions[0] if len(conditions) == 1 else "(" + " & ".join(conditions) + ")"
        return self._line([f"by={joined}.alias('is_in_segment')"], features)

    def since(self, calendar: Calendar, start: datetime | int) -> str:
        """A curve for the rows since a change, and one for those before."""
        return self._line([f"by=({_is_since(calendar, start)}).alias('is_since_change')"], [calendar.time])

    def _line(self, options: Sequence[str], keys: Sequence[Column], *, any_shape: bool = False) -> str:
        forecasts = self._forecasts
        is_spelt_out = len(self._forecast) <= LONGEST_FORECAST
        forecast = self._forecast if is_spelt_out else "forecast"
        arguments = [forecast, repr(forecasts.outcome.name), f"method={self._method(any_shape)!r}", *options]
        optional = {"weight": forecasts.weight, "trials": forecasts.trials}
        given = {name: column for name, column in optional.items() if column is not None}
        arguments += [f"{name}={column.name!r}" for name, column in given.items()]
        if forecasts.positive is not None:
            arguments.append(f"positive={_plain(forecasts.positive)!r}")
        line = f"fixed = df.calib.apply(df.calib.fit_recalibration({', '.join(arguments)}))"
        if not is_spelt_out:
            line += "  # first set forecast to this model, as you gave it to the report"
        computed = formulas_of([*self._columns, forecasts.outcome, *given.values(), *keys])
        if computed:  # an expression cannot be turned back into code
            line += f"  # first add your expressions to df as {list(computed)!r}"
        return line

    def _method(self, any_shape: bool) -> str:
        if self._forecasts.labels is None:
            return "isotonic" if any_shape else "logistic"
        return "vector" if any_shape or len(self._forecasts.labels) <= MOST_VECTOR_SCALED else "temperature"

    @property
    def _forecast(self) -> str:
        labels, origin = self._forecasts.labels, self._columns[0].origin
        if labels is None:
            return repr(self._columns[0].name)
        if origin is None:
            return repr(dict(zip(map(_plain, labels), names_of(self._columns), strict=True)))
        vector = origin.vector
        arguments = [repr(vector.column.name)]
        if vector.labels == list(range(len(labels))):
            arguments.append(f"range({len(labels)})")
        else:
            arguments.append(repr([_plain(label) for label in vector.labels]))
        if vector.logits:
            arguments.append("logits=True")
        return f"calib.Vector({', '.join(arguments)})"


def _plain(label: Any) -> Any:
    """A label whose `repr` needs no import."""
    if isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, str | int) else float(label)


def _is_since(calendar: Calendar, start: datetime | int) -> str:
    time, dtype = column_code(calendar.time.name), calendar.time.dtype
    if isinstance(start, int):
        return f"{time} >= {start}"
    is_midnight = start.time() == datetime.min.time()
    if calendar.is_text:  # read as the report reads it, since text with offsets or "NA" does not sort by time
        iso = f"{time}.cast(pl.String).str.strip_chars().str.to_uppercase().str.replace('T', ' ')"
        reading = f"{iso}.str.to_datetime(form, time_unit='us', strict=False).dt.replace_time_zone(None)"
        return f"pl.coalesce({reading} for form in {TEXT_FORMATS!r}) >= {moment_code(start)}"
    if is_midnight or dtype == pl.Date:
        return f"{time}.dt.date() >= pl.date({start.year}, {start.month}, {start.day})"
    return f"{clock_code(calendar.time)} >= {moment_code(start)}"
