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
_OCCURRED = hidden("occurred")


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
        where: pl.Expr | None = None,
    ) -> "Observing":
        probabilities = forecasts.probabilities
        columns = {hidden(f"forecast {place}"): values for place, values in enumerate(probabilities)}
        streams: list[Stream] = []
        for place, forecast in enumerate(list(columns)):
            for event, copies in _outcomes(forecasts, place):
                stream = Stream(place, forecast, hidden(f"event {len(streams)}"))
                columns[stream.event] = event
                if copies is not None:
                    stream = stream._replace(copies=hidden(f"copies {len(streams)}"))
                    columns[str(stream.copies)] = copies
                streams.append(stream)
        if forecasts.weight is not None:
            columns[WEIGHT] = forecasts.weight.floats
        if joint_loss is not None:
            outcomes = [indicator(columns[stream.event]) for stream in streams]
            columns[JOINT_LOSS] = pl.sum_horizontal(map(joint_loss.of, probabilities, outcomes))
        steps = []
        if forecasts.labels is not None:
            steps.append({_OCCURRED: pl.when(forecasts.complete).then(forecasts.occurred)})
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
        )

    def _optional(self, name: str | None) -> pl.Expr | None:
        if name is None or name not in self.selection.columns:
            return None
        return pl.col(name)


def _outcomes(forecasts: Forecasts, place: int) -> list[tuple[pl.Expr, pl.Expr | None]]:
    """For each of this forecaster's streams, whether the event happened and how many times."""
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
