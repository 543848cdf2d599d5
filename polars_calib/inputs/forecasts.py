"""Which columns hold forecasts and outcomes, and how a batch of them is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.inputs import guards, rules
from polars_calib.inputs.columns import TEXT, Names, Schema, dtype_of, listing, nameless, names, require_numbers

Forecast = Names | Mapping[Any, str]


class Observations(NamedTuple):
    """One forecaster's usable rows. An optional array is None where it would be constant."""

    p: Array
    y: Array
    group: Array | None = None
    weight: Array | None = None
    copies: Array | None = None  # how many trials each row stands for
    joint_loss: Array | None = None  # a multiclass row's loss over all its classes

    def take(self, rows: Array | slice) -> "Observations":
        return Observations(*(None if array is None else array[rows] for array in self))  # type: ignore[arg-type]

    @property
    def mass(self) -> Array | None:
        """Weight times copies."""
        if self.weight is None or self.copies is None:
            return self.copies if self.weight is None else self.weight
        return self.weight * self.copies


@dataclass(frozen=True)
class Forecasts:
    columns: list[str]
    outcome: str
    labels: dict[Any, str] | None = None  # multiclass: outcome label to column
    weight: str | None = None
    trials: str | None = None
    positive: Any = None
    skip_weightless: bool = False  # whether rows of weight 0 are left out like missing ones

    @classmethod
    def named(
        cls, forecast: Forecast, outcome: str, weight: str | None, trials: str | None, positive: Any
    ) -> "Forecasts":
        labels = dict(forecast) if isinstance(forecast, Mapping) else None
        columns = names(list(labels.values()) if labels is not None else forecast, "forecast")  # type: ignore[arg-type]
        if len(columns) < (1 if labels is None else 2):
            raise InputError("`forecast` needs a column, or a mapping of two or more outcome labels to columns.")
        if (labels is not None) + (trials is not None) + (positive is not None) > 1:
            raise InputError("A multiclass mapping, `trials=` and `positive=` each say what the outcome is. Use one.")
        return cls(columns, outcome, labels, weight, trials, positive)

    def check(self, schema: Schema) -> "Forecasts":
        require_numbers(schema, self.columns, "forecast")
        require_numbers(schema, [self.weight], "weight")
        require_numbers(schema, [self.trials], "trials")
        dtype = dtype_of(schema, self.outcome, "outcome")
        numeric = dtype.is_numeric() or dtype == pl.Boolean
        if dtype == pl.Null:
            return self
        if not numeric and not (isinstance(dtype, TEXT) and self._wanted):
            raise InputError(
                f"The outcome column {self.outcome!r} must be Boolean or hold 0 and 1, not {dtype}. "
                "For text labels, name the event with `positive=`."
            )
        for label in self._wanted:
            if not isinstance(label, (Real, Decimal, np.bool_) if numeric else str):
                raise InputError(f"The label {label!r} cannot occur in {self.outcome!r}, which has type {dtype}.")
        if isinstance(dtype, pl.Enum) and self.positive is not None and self.positive not in dtype.categories:
            self.check_labels(set(dtype.categories), least=0)
        return self

    @property
    def _wanted(self) -> list[Any]:
        return list(self.labels or ([] if self.positive is None else [self.positive]))

    @property
    def inputs(self) -> list[str]:
        return [*self.columns, self.outcome, *(name for name in (self.weight, self.trials) if name is not None)]

    @cached_property
    def rules(self) -> dict[str, rules.Rule]:
        found = {"forecast": rules.probabilities(self.columns, nullable=True)}
        if self.labels:
            found["sum"] = rules.sum_to_one(self.columns, nullable=True)
            found["label"] = rules.known_label(self.outcome, self.labels)
        elif self.trials is not None:
            found["outcome"] = rules.counts(self.outcome)
            found["trials"] = rules.counts(self.trials)
            found["events"] = rules.events_within_trials(self.outcome, self.trials)
        elif self.positive is None:
            found["outcome"] = rules.binary_outcome(self.outcome)
        elif not isinstance(self.positive, str):
            found["outcome"] = rules.any_label(self.outcome)
        if self.weight is not None:
            found["weight"] = rules.weights(self.weight)
        return found

    def read(self, batch: pl.DataFrame, seen: set[Any]) -> "Batch":
        """Check a batch and return its arrays. `seen` gathers the labels that `check_labels` needs."""
        p = guards.read(batch, self.rules["forecast"])
        if self.labels:
            guards.check(batch, self.rules["sum"], p)
        y, trials = self._outcomes(batch, seen)
        weight = None if self.weight is None else guards.read(batch, self.rules["weight"])[0]
        needs = [self.columns] if self.labels else [[name] for name in self.columns]
        missing = [
            _missing(batch, [*columns, self.outcome, *([] if self.trials is None else [self.trials])])
            for columns in needs
        ]
        if self.skip_weightless and weight is not None and not weight.all():
            missing = [(weight == 0) | (False if rows is None else rows) for rows in missing]
        return Batch(p, y, weight, trials, missing * len(self.columns) if self.labels else missing)

    def _outcomes(self, batch: pl.DataFrame, seen: set[Any]) -> tuple[Array, Array | None]:
        outcome = nameless(batch.get_column(self.outcome))
        if self.trials is not None:
            events, trials = guards.read(batch, self.rules["outcome"]), guards.read(batch, self.rules["trials"])
            guards.check(batch, self.rules["events"], np.concatenate([trials, events]))
            return events, trials[0]
        if not self._wanted:
            if outcome.dtype == pl.Boolean:
                return (outcome.fill_null(False) if outcome.has_nulls() else outcome).to_numpy()[None], None
            return guards.read(batch, self.rules["outcome"]) == 1, None
        outcome = outcome.cast(pl.String if isinstance(self._wanted[0], str) else pl.Float64)
        if self.labels:
            guards.check_labels(batch, self.rules["label"], outcome)
        elif "outcome" in self.rules:
            guards.read(batch, self.rules["outcome"])
        labels = [label if isinstance(label, str) else float(label) for label in self._wanted]
        y = np.stack([outcome.eq_missing(label).to_numpy() for label in labels])
        if self.positive is not None and self.positive not in seen:
            seen.update([self.positive] if y.any() else outcome.drop_nulls().unique().head(5) if len(seen) < 5 else [])
        return y, None

    def check_labels(self, seen: set[Any], least: int = 2) -> None:
        """Refuse a `positive` that never occurs among several labels: most likely it is misspelt."""
        if self.positive is not None and self.positive not in seen and len(seen) >= least:
            raise InputError(
                f"`positive={self.positive!r}` never occurs in {self.outcome!r}, which holds {listing(sorted(seen))}. "
                "Check its spelling. If there really are no events, pass a Boolean outcome."
            )


def _missing(batch: pl.DataFrame, columns: Sequence[str]) -> Array | None:
    series = [batch.get_column(name) for name in columns]
    return guards.nulls(series) if any(column.has_nulls() for column in series) else None


class Batch(NamedTuple):
    p: Array  # one row for each forecast column
    y: Array  # one row, or one for each class; event counts where there are trials
    weight: Array | None
    trials: Array | None
    missing: list[Array | None]  # for each forecast column, the rows to leave out

    def observations(self, group: Array | None, joint_loss: Array | None = None) -> Iterator[Observations]:
        for p, y, missing in zip(self.p, np.broadcast_to(self.y, self.p.shape), self.missing, strict=True):
            rows = Observations(p, y, group, self.weight, self.trials, joint_loss)
            rows = rows if missing is None else rows.take(~missing)
            yield rows if rows.copies is None else _split(rows, rows.copies)


def _split(rows: Observations, trials: Array) -> Observations:
    """Each counted row as two: its non-events and its events."""
    count = np.concatenate([trials - rows.y, rows.y])
    used = np.flatnonzero(count)
    return rows.take(used % max(len(trials), 1))._replace(y=used >= len(trials), copies=count[used])
