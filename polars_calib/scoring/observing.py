"""From a row's forecasts and outcome to binary observations, as expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from polars_calib.frames import hidden, indicator
from polars_calib.inputs.columns import Column
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.scoring.losses import Loss
from polars_calib.scoring.terms import Observations
from polars_calib.streaming.passes import Selection

WEIGHT = hidden("weight")
JOINT_LOSS = hidden("joint loss")
MATES = hidden("mates")
_OCCURRED, _TOP = hidden("occurred"), hidden("top")

_Outcomes = list[tuple[pl.Expr, pl.Expr | None]]  # for each stream, whether the event happened and how many times


class Stream(NamedTuple):
    """The columns of one forecaster's observations. One whose forecast or event is null counts as missing."""

    forecaster: int
    forecast: str
    event: str
    copies: str | None = None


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
    ) -> "Observing":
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
        if joint_loss is not None:
            happened = [indicator(columns[stream.event]) for stream in streams]
            columns[JOINT_LOSS] = pl.sum_horizontal(map(joint_loss.of, forecasts.probabilities, happened))
        steps: list[dict[str, pl.Expr]] = []
        if forecasts.labels is not None:
            steps.append({_OCCURRED: pl.when(forecasts.complete).then(forecasts.occurred)})
        if forecasts.top_label or also_top_label:
            steps.append({_TOP: pl.max_horizontal(forecasts.probabilities)})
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
            joint_loss=self._optional(JOINT_LOSS),
            mates=self._optional(MATES),
        )

    def _optional(self, name: str | None) -> pl.Expr | None:
        if name is None or name not in self.selection.columns:
            return None
        return pl.col(name)


def _mates(forecasts: Forecasts) -> pl.Expr:
    assert forecasts.trials is not None
    events, trials = forecasts.outcome.floats, forecasts.trials.floats
    return pl.when(events.is_between(0, trials, closed="none")).then(-1.0).otherwise(trials - 1).fill_null(0.0)


def _forecasters(forecasts: Forecasts, also_top_label: bool) -> list[tuple[pl.Expr, _Outcomes]]:
    if forecasts.top_label:
        return [_top_label(forecasts)]
    found = [(p, _outcomes(forecasts, place)) for place, p in enumerate(forecasts.probabilities)]
    if also_top_label:
        found.append(_top_label(forecasts))
    return found


def _top_label(forecasts: Forecasts) -> tuple[pl.Expr, _Outcomes]:
    """The largest probability, and whether its class happened. Of tied classes, the first is the one predicted."""
    top = pl.col(_TOP)
    predicted = pl.min_horizontal(pl.when(p == top).then(place) for place, p in enumerate(forecasts.probabilities))
    return top, [(pl.col(_OCCURRED) == predicted, None)]


def _outcomes(forecasts: Forecasts, place: int) -> _Outcomes:
    if forecasts.labels is not None:
        return [(pl.col(_OCCURRED) == place, None)]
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
