"""Catches a misspelt `positive`, which would make every row a non-event."""

from functools import partial

import polars as pl

from polars_calib.inputs.columns import with_computed
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.streaming.sources import Source


def require_known_positive(source: Source, forecasts: Forecasts) -> None:
    """After a pass that found no event, look whether `positive` is misspelt."""
    if forecasts.positive is not None:
        labels = source.each(partial(_labels_in, forecasts), [forecasts.outcome])
        forecasts.check_positive(set().union(*labels))


def _labels_in(forecasts: Forecasts, rows: pl.LazyFrame) -> set[object]:
    return forecasts.labels_in(with_computed(rows, [forecasts.outcome]))
