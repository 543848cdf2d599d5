"""The Pandera schemas that guard the methods' inputs, for use in your own pipeline.

`validate` checks a DataFrame at once, and a LazyFrame's values when it is collected.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl
lazy from pandera.polars import DataFrameSchema

from polars_calib.errors import InputError
from polars_calib.inputs import rules
from polars_calib.inputs.classes import Classes
from polars_calib.inputs.columns import Column, as_list, find_numbers, names_of
from polars_calib.inputs.forecasts import Forecasts
lazy from polars_calib.inputs.validation import public_schema

__all__ = ["class_probabilities", "forecasts", "targets"]

type Names = str | Iterable[str]


def forecasts(
    forecast: Names | Mapping[Any, str],
    outcome: str,
    *,
    weight: str | None = None,
    trials: str | None = None,
    positive: Any = None,
) -> DataFrameSchema:
    """Make a Pandera schema for the input of `score`, `buckets`, `compare` and `fit_recalibration`.

    Parameters
    ----------
    forecast
        The name of a column of probabilities, a list of such names, or a mapping from outcome label to name.
    outcome, weight, trials, positive
        As for `score`, but columns must be given by name.

    Returns
    -------
    DataFrameSchema
        Its `validate` gives back the frame, or raises Pandera's `SchemaError`. It checks a LazyFrame's names and types
        at once, and its values at `collect`.

    Raises
    ------
    InputError
        If a column is given as anything but a name.

    Examples
    --------
    >>> schema = calib.schemas.forecasts("p", "won")
    >>> schema.validate(pl.DataFrame({"p": [0.7, 0.35], "won": [1, 0]}))
    shape: (2, 2)
    ┌──────┬─────┐
    │ p    ┆ won │
    │ ---  ┆ --- │
    │ f64  ┆ i64 │
    ╞══════╪═════╡
    │ 0.7  ┆ 1   │
    │ 0.35 ┆ 0   │
    └──────┴─────┘
    >>> schema.validate(pl.DataFrame({"p": [70, 35], "won": [1, 0]}))
    Traceback (most recent call last):
    pandera.errors.SchemaError: ...'p' must hold probabilities from 0 to 1...
    """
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


def class_probabilities(classes: Names, *, weight: str | None = None) -> DataFrameSchema:
    """Make a Pandera schema for the input of `rake` and `fit_rake`.

    Parameters
    ----------
    classes
        The names of the columns of probabilities. If there are several, each row must sum to 1, up to rounding.
    weight
        The name of a column of weights from 0 to 1e270.

    Returns
    -------
    DataFrameSchema
        It validates as the schema of `forecasts` does.

    Raises
    ------
    InputError
        If a column is given as anything but a name.

    Examples
    --------
    >>> schema = calib.schemas.class_probabilities(["yes", "no"])
    >>> schema.validate(pl.DataFrame({"yes": [0.2], "no": [0.8]}))
    shape: (1, 2)
    ┌─────┬─────┐
    │ yes ┆ no  │
    │ --- ┆ --- │
    │ f64 ┆ f64 │
    ╞═════╪═════╡
    │ 0.2 ┆ 0.8 │
    └─────┴─────┘
    >>> schema.validate(pl.DataFrame({"yes": [0.2], "no": [0.5]}))
    Traceback (most recent call last):
    pandera.errors.SchemaError: ...'yes', 'no' must sum to 1 in each row...
    """
    described = Classes(_columns(classes), _optional(weight))
    check_types = partial(find_numbers, given=names_of(described.inputs), role="input")
    return _schema(described.rules, described.inputs, check_types)


def targets(classes: Names, *, by: Names | None = None) -> DataFrameSchema:
    """Make a Pandera schema for a frame of targets.

    Parameters
    ----------
    classes
        The names of the columns of targets, which must hold finite numbers of 0 or more.
    by
        The names of the key columns. No two rows may have the same keys.

    Returns
    -------
    DataFrameSchema
        It validates as the schema of `forecasts` does.

    Raises
    ------
    InputError
        If a column is given as anything but a name.

    Examples
    --------
    >>> schema = calib.schemas.targets("votes", by="county")
    >>> schema.validate(pl.DataFrame({"county": ["a", "b"], "votes": [120, 80]}))
    shape: (2, 2)
    ┌────────┬───────┐
    │ county ┆ votes │
    │ ---    ┆ ---   │
    │ str    ┆ i64   │
    ╞════════╪═══════╡
    │ a      ┆ 120   │
    │ b      ┆ 80    │
    └────────┴───────┘
    >>> schema.validate(pl.DataFrame({"county": ["a", "a"], "votes": [120, 80]}))
    Traceback (most recent call last):
    pandera.errors.SchemaError: ...not unique...
    """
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
) -> DataFrameSchema:
    names = names_of(columns)
    check = partial(_check_types, names, check_types)
    return public_schema(rules.as_schema(rules.one_by_one(found)), names, check, unique)


def _check_types(names: Sequence[str], check_types: Callable[[Any], Any], schema: Any) -> None:
    for name in names:
        if name in schema and schema[name].is_nested():
            raise InputError(
                f"A schema checks columns of single values, but {name!r} is {schema[name]}. Give each class a column, "
                "or leave the checks to the method that takes the Vector."
            )
    check_types(schema)
