"""The columns that hold forecasts and outcomes, what they must hold, and what each row observes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import TEXT, Schema, each
from polars_calib.inputs import rules
from polars_calib.inputs.columns import (
    Column,
    IntoColumn,
    IntoColumns,
    find_column,
    find_columns,
    find_optional_number,
    names_of,
    require_numbers,
)
from polars_calib.inputs.models import arguments_of, find_models, summed_name
from polars_calib.inputs.vectors import Vector
from polars_calib.text import listing

type Multiclass = Mapping[Any, IntoColumn] | Vector
type Forecast = IntoColumns | Multiclass | Iterable[IntoColumn | Multiclass]
LABELS_SHOWN = 5
TOP_LABEL = "top_label"


@dataclass(frozen=True, kw_only=True)
class Forecasts:
    columns: list[Column]  # several multiclass forecasts follow each other
    outcome: Column
    labels: list[Any] | None = None  # of a multiclass forecast: the outcome label of each of its columns
    weight: Column | None = None
    trials: Column | None = None
    positive: Any = None
    top_label: bool = False  # whether a multiclass forecast is scored by its largest probability alone

    def __post_init__(self) -> None:
        if not self.columns or (self.labels is not None and len(self.labels) < 2):
            raise InputError("`forecast` needs a column, or a mapping of two or more outcome labels to columns.")
        if sum(option is not None for option in (self.labels, self.trials, self.positive)) > 1:
            raise InputError("A multiclass mapping, `trials=` and `positive=` each say what the outcome is. Use one.")
        if self.top_label and self.labels is None:
            raise InputError("`top_label=True` needs a multiclass forecast, with a column for each outcome label.")

    @classmethod
    def find(
        cls,
        schema: Schema,
        forecast: Forecast,
        outcome: IntoColumn,
        *,
        weight: IntoColumn | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
        top_label: bool = False,
    ) -> Forecasts:
        forecast = arguments_of(forecast)
        models = find_models(schema, forecast, find_column(schema, outcome, "outcome"), top_only=top_label)
        labels, found = models or (None, find_columns(schema, forecast, "forecast"))
        plain = cls.of_columns(schema, found, outcome, labels=labels, weight=weight, trials=trials, positive=positive)
        return replace(plain, top_label=top_label)

    @classmethod
    def of_columns(
        cls,
        schema: Schema,
        columns: list[Column],
        outcome: IntoColumn,
        *,
        labels: list[Any] | None = None,
        weight: IntoColumn | None = None,
        trials: IntoColumn | None = None,
        positive: Any = None,
    ) -> Forecasts:
        for column in columns:
            require_numbers({column.name: column.dtype}, "forecast")
        found = cls(
            columns=columns,
            outcome=find_column(schema, outcome, "outcome"),
            labels=labels,
            weight=find_optional_number(schema, weight, "weight"),
            trials=find_optional_number(schema, trials, "trials"),
            positive=positive,
        )
        found._check_outcome_type()
        return found

    def _check_outcome_type(self) -> None:
        name, dtype = self.outcome.name, self.outcome.dtype
        if dtype == pl.Null:
            return
        numeric = dtype.is_numeric() or dtype == pl.Boolean
        if not numeric and not (isinstance(dtype, TEXT) and self._named_labels):
            raise InputError(
                f"The outcome column {name!r} must be Boolean or hold 0 and 1, not {dtype}. "
                "For text labels, name the event with `positive=`."
            )
        label_types = (Real, Decimal, np.bool_) if numeric else str
        for label in self._named_labels:
            if not isinstance(label, label_types):
                raise InputError(f"The label {label!r} cannot occur in {name!r}, which has type {dtype}.")
        if isinstance(dtype, pl.Enum) and self.positive is not None and self.positive not in dtype.categories:
            raise self._misspelt(dtype.categories)

    @property
    def _named_labels(self) -> list[Any]:
        if self.positive is not None:
            return [self.positive]
        return self.labels or []

    @property
    def names(self) -> list[str]:
        """Of the forecasters or classes that are scored."""
        if not self.top_label:
            return names_of(self.columns)
        if len(self.models) == 1 and self.columns[0].origin is None:
            return [TOP_LABEL]
        return self.model_names

    @cached_property
    def models(self) -> list[list[Column]]:
        """The columns of each forecast."""
        origin = self.columns[0].origin
        width = 1 if self.labels is None or (origin and origin.summary) else len(self.labels)
        return [self.columns[start : start + width] for start in range(0, len(self.columns), width)]

    @property
    def model_names(self) -> list[str]:
        return [model[0].name if len(model) == 1 else summed_name(names_of(model)) for model in self.models]

    def dtype_of(self, forecaster: int) -> pl.DataType:
        """A top label, which comes first or after all classes, has the type of its forecast's first."""
        if self.top_label or forecaster >= len(self.columns):
            return self.models[forecaster % len(self.columns)][0].dtype
        return self.columns[forecaster].dtype

    @property
    def inputs(self) -> list[Column]:
        optional = [column for column in (self.weight, self.trials) if column is not None]
        return [*self.columns, self.outcome, *optional]

    @property
    def rules(self) -> list[rules.Rule]:
        found = [rules.probabilities(self.columns, nullable=True)]
        if self.labels is not None:
            found = [rule for model in self.models for rule in rules.distributions(model, nullable=True)]
            found.append(rules.known_label(self.outcome, self.labels, self.occurred))
        elif self.trials is not None:
            found.append(rules.counts(self.outcome))
            found.append(rules.counts(self.trials))
            found.append(rules.events_within_trials(self.outcome, self.trials))
        elif self.positive is None:
            if self.outcome.dtype != pl.Boolean:
                found.append(rules.binary_outcome(self.outcome))
        elif not isinstance(self.positive, str):
            found.append(rules.any_label(self.outcome))
        if self.weight is not None:
            found.append(rules.weights(self.weight))
        return found

    @property
    def probabilities(self) -> list[pl.Expr]:
        return [rules.clipped(column.floats) for column in self.columns]

    def complete(self, model: list[Column]) -> pl.Expr:
        """Whether a row has all of that forecast, and its outcome."""
        return (
            pl.all_horizontal(each(column.source for column in model).is_not_null()) & self.outcome.values.is_not_null()
        )

    @property
    def event(self) -> pl.Expr:
        """Whether a binary forecast's event happened."""
        if self.positive is not None:
            return self._outcome_labels == _comparable(self.positive)
        if self.outcome.dtype == pl.Boolean:
            return self.outcome.values
        return self.outcome.floats == 1

    @property
    def occurred(self) -> pl.Expr:
        """The place of the class that occurred among a multiclass forecast's columns."""
        labels = [_comparable(label) for label in self._named_labels]
        places = list(range(len(labels)))
        return self._outcome_labels.replace_strict(labels, places, default=None, return_dtype=pl.Int32)

    @property
    def _outcome_labels(self) -> pl.Expr:
        if isinstance(self._named_labels[0], str):
            return self.outcome.values.cast(pl.String)
        return self.outcome.floats

    def labels_in(self, rows: pl.LazyFrame) -> set[Any]:
        """A few of the outcome's labels, with `positive` if it occurs."""
        labels = rows.select(label=self._outcome_labels).drop_nulls().unique()
        first = labels.sort(pl.col("label") != _comparable(self.positive), "label").head(LABELS_SHOWN)
        return set(first.collect(engine="streaming")["label"])

    def check_positive(self, seen: set[Any]) -> None:
        """Refuse a `positive` that never occurs among several labels: most likely it is misspelt."""
        if _comparable(self.positive) not in seen and len(seen) >= 2:
            raise self._misspelt(seen)

    def _misspelt(self, labels: Iterable[Any]) -> InputError:
        return InputError(
            f"`positive={self.positive!r}` never occurs in {self.outcome.name!r}, which holds "
            f"{listing(sorted(labels))}. Check its spelling. If there really are no events, pass a Boolean outcome."
        )


def _comparable(label: Any) -> str | float:
    if isinstance(label, str):
        return label
    return float(label)
