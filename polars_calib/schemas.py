"""The Pandera schemas that guard the methods' inputs, for use in your own pipeline.

`validate` checks a DataFrame at once, and a LazyFrame's values when it is collected.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.inputs import rules
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, as_list, find_numbers, names_of
from polars_calib.inputs.forecasts import Forecasts

if TYPE_CHECKING:
    from pandera.polars import DataFrameSchema

__all__ = ["class_probabilities", "forecasts", "targets"]

Names = str | Iterable[str]


def forecasts(
    forecast: Names | Mapping[Any, str],
    outcome: str,
    *,
    weight: str | None = None,
    trials: str | None = None,
    positive: Any = None,
) -> "DataFrameSchema":
    """The rules for the input of `score`, `buckets`, `compare` and `fit_recalibration`."""
    if not isinstance(forecast, Mapping):
        forecast = as_list(forecast)
    columns, labels = (forecast.values(), list(forecast)) if isinstance(forecast, Mapping) else (forecast, None)
    described = Forecasts(
        columns=_columns(columns),
        outcome=_column(outcome),
        labels=labels,
        weight=_optional(weight),
        trials=_optional(trials),
        positive=positive,
    )
    check_types = partial(
        Forecasts.find, forecast=forecast, outcome=outcome, weight=weight, trials=trials, positive=positive
    )
    return _schema(described.rules, described.inputs, check_types)


def class_probabilities(classes: Names, *, weight: str | None = None) -> "DataFrameSchema":
    """The rules for the input of `rake` and `fit_rake`."""
    described = Classes(_columns(classes), _optional(weight))
    check_types = partial(find_numbers, given=names_of(described.inputs), role="input")
    return _schema(described.rules, described.inputs, check_types)


def targets(classes: Names, *, by: Names | None = None) -> "DataFrameSchema":
    """The rules for a frame of targets: finite numbers of 0 or more, and one row for each key."""
    columns = _columns(classes)
    keys = _columns(by)
    check_types = partial(find_numbers, given=names_of(columns), role="target")
    found = [rules.target_values(column) for column in columns]
    return _schema(found, [*keys, *columns], check_types, unique=names_of(keys))


def _column(name: Any) -> Column:
    if not isinstance(name, str):
        raise InputError(f"A schema takes column names, not {name!r}. Add computed columns with `with_columns` first.")
    return Column(name, pl.Unknown(), name)


def _optional(name: str | None) -> Column | None:
    if name is None:
        return None
    return _column(name)


def _columns(names: Any) -> list[Column]:
    return [_column(name) for name in as_list(names)]


def _schema(
    found: Sequence[rules.Rule],
    columns: Sequence[Column],
    check_types: Callable[[Any], Any],
    unique: Sequence[str] = (),
) -> "DataFrameSchema":
    from polars_calib.inputs.validation import public_schema

    return public_schema(rules.as_schema(rules.one_by_one(found)), names_of(columns), check_types, unique)
