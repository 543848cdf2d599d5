"""Pandera schemas of the input rules, for use in your own pipeline.

`validate` checks a DataFrame at once, and a LazyFrame's values when it is collected.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Names, names, require_numbers
from polars_calib.inputs.forecasts import Forecast, Forecasts
from polars_calib.inputs.rules import Rule, target_values

if TYPE_CHECKING:
    from pandera.polars import DataFrameSchema

__all__ = ["class_probabilities", "forecasts", "targets"]


def forecasts(
    forecast: Forecast, outcome: str, *, weight: str | None = None, trials: str | None = None, positive: Any = None
) -> "DataFrameSchema":
    """The rules for the input of `score`, `buckets`, `compare` and `fit_recalibration`."""
    columns = Forecasts.named(forecast, outcome, weight, trials, positive)
    return _schema(columns.rules.values(), columns.check)


def class_probabilities(classes: Names, *, weight: str | None = None) -> "DataFrameSchema":
    """The rules for the input of `rake` and `fit_rake`."""
    columns = Classes(names(classes, "classes"), weight)
    return _schema(columns.rules.values(), partial(require_numbers, columns=columns.inputs, role="input"))


def targets(classes: Names, *, by: Names | None = None) -> "DataFrameSchema":
    """The rules for a frame of targets: finite numbers of 0 or more, and one row for each key."""
    columns = names(classes, "classes")
    return _schema([target_values(columns)], partial(require_numbers, columns=columns, role="target"), names(by, "by"))


def _schema(rules: Iterable[Rule], types: Callable[[Any], Any], unique: Sequence[str] = ()) -> "DataFrameSchema":
    from polars_calib.inputs.validation import schema_of  # Pandera takes a second to import

    return schema_of(list(rules), types, unique)
