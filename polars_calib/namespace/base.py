"""What the namespace's methods share."""

from collections.abc import Callable
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.fit import Fit, as_fit
from polars_calib.inputs.columns import IntoColumn
from polars_calib.inputs.forecasts import Forecast, Forecasts
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.lengths import lists_as_vectors
from polars_calib.streaming.sources import Eager, Lazy, Source
lazy from polars_calib.partitions.partitions import Partitions, source_of


class Namespace[FrameT: (pl.DataFrame, pl.LazyFrame)]:
    """Holds the frame, and offers it to the jobs as a `Source` of rows."""

    def __init__(self, frame: FrameT) -> None:
        if not isinstance(frame, pl.DataFrame | pl.LazyFrame | Partitions):
            refuse_foreign(frame, "`Calib`")
            raise InputError(f"`Calib` takes a Polars DataFrame or LazyFrame, not {type(frame).__name__}.")
        self._frame: FrameT = frame

    @property
    def _source(self) -> Source:
        if isinstance(self._frame, Partitions):
            return source_of(self._frame)
        if isinstance(self._frame, pl.DataFrame):
            return Eager(self._frame)
        return Lazy(self._frame)


def find_forecasts(
    source: Source,
    forecast: Forecast,
    outcome: IntoColumn,
    *,
    weight: IntoColumn | None,
    trials: IntoColumn | None,
    positive: Any,
    top_label: bool = False,
) -> Forecasts:
    """The columns that these arguments name, with their types checked."""
    forecast = lists_as_vectors(source, forecast, "forecast")
    return Forecasts.find(
        source.schema, forecast, outcome, weight=weight, trials=trials, positive=positive, top_label=top_label
    )


def as_record_callback(on_fit: Callable[[Fit], object] | None) -> Callable[[FitRecord], object] | None:
    """The jobs call back with a `FitRecord`, and the user's function expects a `Fit`."""
    if on_fit is None:
        return None
    return lambda record: on_fit(as_fit(record))
