"""From a row's forecasts and outcome to binary observations, as expressions."""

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
MATES = hidden("mates")

type _Outcomes = list[tuple[pl.Expr, pl.Expr | None]]  # for each stream, whether the event happened and how many times


class Stream(NamedTuple):
    """The columns of one forecaster's observations. One whose forecast or event is null counts as missing."""

    forecaster: int
    forecast: str
    event: str
    copies: str | None = None
    joint_loss: str | None = None
    log_forecast: str | None = None


@dataclass(frozen=True)
class Observing:
    """A selection, and the streams in it. A forecaster of counts has two: its non-events and its events."""

    selection: Selection
    streams: list[Stream]

    @classmethod
    def of(
        cls,
        forecasts: Forecasts,
        by: Sequence[Column],
        *,
        joint_loss: Loss | None = None,
        also_top_label: bool = False,
        mates: bool = False,
        where: pl.Expr | None = None,
    ) -> Observing:
        forecasters = _forecasters(forecasts, also_top_label)
        columns = {}
        streams: list[Stream] = []
        for place, (probability, outcomes) in enumerate(forecasters):
            for event, copies in outcomes:
                stream = Stream(place, hidden(f"forecast {place}"), hidden(f"event {len(streams)}"))
                columns[stream.forecast] = probability
                columns[stream.event] = event
                if copies is not None:
                    stream = stream._replace(copies=hidden(f"copies {len(streams)}"))
                    columns[str(stream.copies)] = copies
                streams.append(stream)
        if forecasts.weight is not None:
            columns[WEIGHT] = forecasts.weight.floats
        if mates:
            columns[MATES] = _mates(forecasts)
        if forecasts.labels is not None and not forecasts.top_label:
            streams = _with_class_columns(forecasts, streams, columns, joint_loss)
        steps = _steps(forecasts, with_top=forecasts.top_label or also_top_label)
        selection = Selection(
            by=by, inputs=forecasts.inputs, rules=forecasts.rules, steps=steps, where=where, columns=columns
        )
        return cls(selection, streams)

    def expressions(self, stream: Stream) -> Observations:
        return Observations(
            forecast=pl.col(stream.forecast),
            outcome=indicator(pl.col(stream.event)),
            weight=self._optional(WEIGHT),
            copies=self._optional(stream.copies),
            joint_loss=self._optional(stream.joint_loss),
            mates=self._optional(MATES),
            log_forecast=self._optional(stream.log_forecast),
        )

    def _optional(self, name: str | None) -> pl.Expr | None:
        if name is None or name not in self.selection.columns:
            return None
        return pl.col(name)


def _mates(forecasts: Forecasts) -> pl.Expr:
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
    forecasts: Forecasts, streams: list[Stream], columns: dict[str, pl.Expr], joint_loss: Loss | None
) -> list[Stream]:
    """Add to `columns` each forecast's loss over all its classes, and the exact logarithms of those from logits."""
    streams = list(streams)
    for number, model in enumerate(forecasts.models):
        losses = []
        for place, column in enumerate(model, number * len(model)):
            stream = streams[place]._replace(joint_loss=hidden(f"joint loss of {number}"))
            if column.log_source is not None:
                stream = stream._replace(log_forecast=hidden(f"log forecast {place}"))
                columns[str(stream.log_forecast)] = column.log
            streams[place] = stream
            if joint_loss is not None:
                log_forecast = columns.get(str(stream.log_forecast))
                losses.append(
                    joint_loss.exactly(columns[stream.forecast], indicator(columns[stream.event]), log_forecast)
                )
        if losses:
            columns[str(stream.joint_loss)] = pl.sum_horizontal(losses, ignore_nulls=False)
    return streams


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
