"""Restates any forecast as yes-or-no forecasts: one for each column, each class, or the top label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from polars_calib.frames import hidden, indicator
from polars_calib.inputs.columns import Column, each_as_floats
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.inputs.rules import clipped
from polars_calib.inputs.unpacking import PREDICTED
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.terms import Observations
from polars_calib.streaming.passes import Selection

WEIGHT = hidden("weight")
OTHER_TRIALS = hidden("other trials")

type _Outcomes = list[tuple[pl.Expr, pl.Expr | None]]  # whether the event happened, and in how many trials


class BinaryColumns(NamedTuple):
    """The names of one yes-or-no forecast's columns. A row whose forecast or event is null counts as missing."""

    forecaster: int
    forecast: str
    event: str
    trials: str | None = None
    all_class_loss: str | None = None
    log_forecast: str | None = None


@dataclass(frozen=True)
class BinaryForecasts:
    """With `trials`, a forecaster has two `binaries`: one for the events in each row, and one for the non-events."""

    selection: Selection
    binaries: list[BinaryColumns]

    @classmethod
    def of(
        cls,
        forecasts: Forecasts,
        by: Sequence[Column],
        *,
        all_class_loss: Loss | None = None,
        also_top_label: bool = False,
        other_trials: bool = False,
        where: pl.Expr | None = None,
    ) -> BinaryForecasts:
        forecasters = _forecasters(forecasts, also_top_label)
        columns = {}
        binaries: list[BinaryColumns] = []
        for place, (probability, outcomes) in enumerate(forecasters):
            for event, trials in outcomes:
                binary = BinaryColumns(place, hidden(f"forecast {place}"), hidden(f"event {len(binaries)}"))
                columns[binary.forecast] = probability
                columns[binary.event] = event
                if trials is not None:
                    binary = binary._replace(trials=hidden(f"trials {len(binaries)}"))
                    columns[str(binary.trials)] = trials
                binaries.append(binary)
        if forecasts.weight is not None:
            columns[WEIGHT] = forecasts.weight.floats
        if other_trials:
            columns[OTHER_TRIALS] = _other_trials(forecasts)
        if forecasts.labels is not None and not forecasts.top_label:
            binaries = _with_class_columns(forecasts, binaries, columns, all_class_loss)
        steps = _steps(forecasts, with_top=forecasts.top_label or also_top_label)
        selection = Selection(
            by=by, inputs=forecasts.inputs, rules=forecasts.rules, steps=steps, where=where, columns=columns
        )
        return cls(selection, binaries)

    def expressions(self, binary: BinaryColumns) -> Observations:
        return Observations(
            forecast=pl.col(binary.forecast),
            outcome=indicator(pl.col(binary.event)),
            weight=self._optional(WEIGHT),
            trials=self._optional(binary.trials),
            all_class_loss=self._optional(binary.all_class_loss),
            other_trials=self._optional(OTHER_TRIALS),
            log_forecast=self._optional(binary.log_forecast),
        )

    def _optional(self, name: str | None) -> pl.Expr | None:
        if name is None or name not in self.selection.columns:
            return None
        return pl.col(name)


def _other_trials(forecasts: Forecasts) -> pl.Expr:
    """How many other trials share a trial's row, or -1 if the row has both events and non-events."""
    assert forecasts.trials is not None
    events, trials = forecasts.outcome.floats, forecasts.trials.floats
    return pl.when(events.is_between(0, trials, closed="none")).then(-1.0).otherwise(trials - 1).fill_null(0.0)


def _occurred(model: int) -> str:
    """The place of the class that occurred, or null if the row lacks that or this forecast."""
    return hidden(f"occurred for {model}")


def _top(model: int) -> str:
    return hidden(f"top of {model}")


def _steps(forecasts: Forecasts, *, with_top: bool) -> list[dict[str, pl.Expr]]:
    if forecasts.labels is None:
        return []
    step: dict[str, pl.Expr] = {}
    for place, model in enumerate(forecasts.models):
        step[_occurred(place)] = pl.when(forecasts.complete(model)).then(forecasts.occurred)
        if with_top:
            step[_top(place)] = pl.max_horizontal(each_as_floats(model))
    return [step]


def _with_class_columns(
    forecasts: Forecasts, binaries: list[BinaryColumns], columns: dict[str, pl.Expr], all_class_loss: Loss | None
) -> list[BinaryColumns]:
    """Add to `columns` each forecast's loss over all its classes, and the exact logarithms of those from logits."""
    binaries = list(binaries)
    for number, model in enumerate(forecasts.models):
        losses = []
        for place, column in enumerate(model, number * len(model)):
            binary = binaries[place]._replace(all_class_loss=hidden(f"all-class loss of {number}"))
            if column.log_source is not None:
                binary = binary._replace(log_forecast=hidden(f"log forecast {place}"))
                columns[str(binary.log_forecast)] = column.log
            binaries[place] = binary
            if all_class_loss is not None:
                log_forecast = columns.get(str(binary.log_forecast))
                losses.append(
                    all_class_loss.exactly(columns[binary.forecast], indicator(columns[binary.event]), log_forecast)
                )
        if losses:
            columns[str(binary.all_class_loss)] = pl.sum_horizontal(losses, ignore_nulls=False)
    return binaries


def _forecasters(forecasts: Forecasts, also_top_label: bool) -> list[tuple[pl.Expr, _Outcomes]]:
    found = []
    if not forecasts.top_label:
        found += [(p, _outcomes(forecasts, place)) for place, p in enumerate(forecasts.probabilities)]
    if forecasts.top_label or also_top_label:
        found += [_top_label(model, place) for place, model in enumerate(forecasts.models)]
    return found


def _top_label(model: list[Column], number: int) -> tuple[pl.Expr, _Outcomes]:
    """The largest probability, and whether its class happened. Of tied classes, the first is the one predicted."""
    top, origin = pl.col(_top(number)), model[0].origin
    if origin is not None and origin.summary:
        predicted = origin.summary[PREDICTED].values
    else:
        predicted = pl.min_horizontal(pl.when(column.floats == top).then(place) for place, column in enumerate(model))
    return clipped(top), [(pl.col(_occurred(number)) == predicted, None)]


def _outcomes(forecasts: Forecasts, place: int) -> _Outcomes:
    if forecasts.labels is not None:
        model, label = divmod(place, len(forecasts.labels))
        return [(pl.col(_occurred(model)) == label, None)]
    if forecasts.trials is None:
        return [(forecasts.event, None)]
    events = forecasts.outcome.floats
    others = forecasts.trials.floats - events
    known = others.is_not_null() & forecasts.columns[place].values.is_not_null()
    # A missing row counts once, among the non-events.
    return [
        (pl.when(known).then(False), pl.when(known).then(others).otherwise(1.0)),
        (pl.when(known).then(True), pl.when(known).then(events).otherwise(0.0)),
    ]
