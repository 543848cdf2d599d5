"""Reliability diagrams."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array, sum_by
from polars_calib.errors import InputError
from polars_calib.frames import floats
from polars_calib.key_text import labels
from polars_calib.keys import sort_order
from polars_calib.reporting import style
from polars_calib.reporting.classes import (
    class_of,
    has_classes,
    places_by_caption,
    top_label_of,
    worst_classes,
)
from polars_calib.reporting.evidence import Evidence, buckets_of, near_the_buckets
from polars_calib.reporting.style import Spec, category, number
from polars_calib.scoring.schemes.fixed import Graded
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming.passes import GROUP
from polars_calib.streaming.sources import Source
from polars_calib.text import printable

MOST_PANELS = 24
MOST_CLASSES = 5
MOST_POINTS = 120
MOST_TICKS = 5
FARTHEST = 1e-9  # from 0 and 1, on log-odds axes
BARS = 25
ZOOMS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # among many classes, none may ever be likely


type Panels = dict[tuple[str, str], pl.DataFrame]  # buckets, by the panel's caption and the name in the legend


def reliability_chart(source: Source, scoring: Scoring, *, merge_buckets: bool, log_odds: bool | None) -> Any:
    draw = partial(_chart_spec, scoring=scoring, merge_buckets=merge_buckets, log_odds=log_odds)
    return style.chart(near_the_buckets(source, scoring, draw))


def _chart_spec(source: Source, *, scoring: Scoring, merge_buckets: bool, log_odds: bool | None) -> Spec:
    evidence = Evidence(source, scoring, merge_buckets=merge_buckets, with_overall=False)
    by_class = has_classes(evidence.scoring) and not evidence.scoring.by
    panels, titles = _class_panels(evidence) if by_class else _group_panels(evidence)
    if log_odds is None:
        log_odds = evidence.rare
    spec = diagram(evidence, panels, log_odds, facets=by_class or bool(evidence.scoring.by))
    if titles:
        spec["title"] = ". ".join(titles)
    return spec


def _group_panels(evidence: Evidence) -> tuple[Panels, list[str]]:
    keys, bucket_sums = evidence.groups
    rows = sum_by(bucket_sums[GROUP].to_numpy(), floats(bucket_sums["n"]), keys.height)
    order = sort_order(keys)
    shown = order[np.sort(np.argsort(-rows[order], kind="stable")[:MOST_PANELS])]
    lines = _lines(evidence)
    panels = {
        (label, name): buckets_of(evidence.groups, group, forecaster)
        for group, label in zip(shown, labels(keys[shown]), strict=True)
        for name, forecaster in lines.items()
    }
    titles = [f"The {len(shown)} largest of {len(order):,} groups"] if len(shown) < len(order) else []
    if evidence.scoring.sums_classes:
        titles.append("Top label")
    elif len(lines) < len(evidence.scoring.forecasts.names):
        titles.append("The classes with the largest errors")
    return panels, titles


def _lines(evidence: Evidence) -> dict[str, int]:
    """The forecasters to draw in each group's panel, by name."""
    forecasts = evidence.scoring.forecasts
    if evidence.scoring.sums_classes:
        return {name: top_label_of(forecasts, model) for model, name in enumerate(forecasts.model_names)}
    names = forecasts.names
    places: Sequence[int] = range(len(names))
    if has_classes(evidence.scoring):
        models = range(len(forecasts.models))
        worst = worst_classes(forecasts, evidence.groups.result, max(MOST_CLASSES // len(models), 1))
        places = [class_of(forecasts, model, label) for model in models for label in sorted(worst)]
    return {names[place]: place for place in places}


def _class_panels(evidence: Evidence) -> tuple[Panels, list[str]]:
    """The top label and the worst classes, with a line for each model."""
    forecasts, sums_classes = evidence.scoring.forecasts, evidence.scoring.sums_classes
    worst = worst_classes(forecasts, evidence.groups.result, MOST_CLASSES if sums_classes else MOST_PANELS)
    panels: Panels = {}
    for model, name in enumerate(forecasts.model_names):
        places = places_by_caption(evidence.scoring, model, worst)
        panels |= {(caption, name): buckets_of(evidence.groups, 0, place) for caption, place in places.items()}
    classes = len(forecasts.models[0])
    return panels, [f"The {len(worst)} worst of {classes:,} classes"] if len(worst) < classes else []


def diagram(
    evidence: Evidence, panels: Panels, log_odds: bool, *, facets: bool = False, colour: str | None = None
) -> Spec:
    """Observed rates against forecasts, above where the forecasts fall. With a `colour`, there is no legend."""
    panels = {key: buckets for key, buckets in panels.items() if buckets.height}
    if not panels:
        raise InputError("There is nothing to draw: no row has a forecast, an outcome and a weight above 0.")
    points = {key: _points(buckets, evidence) for key, buckets in panels.items()}
    # On log-odds axes, each bar should hold the same number of buckets.
    bar_width = np.log(2) if isinstance(evidence.scoring.scheme, Graded) else 0.5
    axis = _Axis(pl.concat(points.values()), log_odds, bar_width, zoom=evidence.scoring.forecasts.labels is not None)
    marks = [
        frame.with_columns(group=pl.lit(group), forecaster=pl.lit(printable(name)))
        for (group, name), buckets in panels.items()
        for frame in (axis.place(points[group, name]), axis.bars(buckets))
    ]
    names = list(dict.fromkeys(name for _, name in panels))
    colours = style.colour("forecaster", names) if colour is None else {"value": colour}
    size = 220 if facets else 280
    panel = {"width": size, "height": size, "layer": _layers(axis, colours)}
    values = style.data(pl.concat(marks, how="diagonal"))
    if not facets:
        return {"data": values, **panel}
    order = list(dict.fromkeys(group for group, _ in panels))
    return {
        "data": values,
        "facet": category("group", title=None, sort=order),
        "columns": 3,
        "spec": panel,
        "resolve": {"axis": {"x": "independent"}},
    }


def _points(buckets: pl.DataFrame, evidence: Evidence) -> pl.DataFrame:
    """Buckets that the user chose are drawn as they are. Otherwise neighbours merge until each point can be read."""
    most = MOST_POINTS
    if evidence.merge_buckets:
        events, rows = buckets.select(pl.col("events", "n").sum()).row(0)
        most = int(np.clip(np.sqrt(min(events, rows - events)) / 1.5, 3, 16))
    if buckets.height <= most:
        return evidence.points(buckets)
    # Halfway between equal weight and equal width, so that the tails keep points of their own.
    size = pl.col("weight")
    if evidence.scoring.forecasts.labels is not None:
        # On plain axes, the many buckets of nearly certain forecasts are all one spot.
        forecast = (pl.col("forecast_sum") / size).clip(FARTHEST, 1 - FARTHEST)
        size = size * forecast * (1 - forecast)
    share = size.sqrt() / size.sqrt().sum()
    return evidence.points(buckets, ((share.cum_sum() - share / 2) * most).floor())


class _Axis:
    """The scale that both axes share: probabilities, or their log odds labelled as probabilities."""

    def __init__(self, points: pl.DataFrame, log_odds: bool, bar_width: float, *, zoom: bool) -> None:
        self._log_odds = log_odds
        self._bar_width = bar_width
        self.ends = (0.0, 1.0)
        if log_odds:
            values = np.concatenate([points["forecast"], points["observed"]])
            inner = np.clip(values[(values > 0) & (values < 1)], FARTHEST, 1 - FARTHEST)
            odds = np.log(inner / (1 - inner)) if len(inner) else np.zeros(1)
            self.ends = (float(odds.min() - 0.8), float(odds.max() + 0.8))
        elif zoom:
            highest = points.select(pl.max_horizontal("forecast", "observed").max()).item()
            self.ends = (0.0, min(end for end in ZOOMS if end >= 1.2 * highest or end == 1))

    def position(self, p: Array) -> Array:
        if self._log_odds:
            with np.errstate(divide="ignore"):
                p = np.log(p) - np.log1p(-np.minimum(p, 1))
        return np.clip(p, *self.ends)

    def place(self, points: pl.DataFrame) -> pl.DataFrame:
        names = {"x": "forecast", "y": "observed", "y_low": "low", "y_high": "high"}
        return points.with_columns(**{to: self.position(points[name].to_numpy()) for to, name in names.items()})

    def bars(self, buckets: pl.DataFrame) -> pl.DataFrame:
        start, span = self.ends[0], self.ends[1] - self.ends[0]
        width = self._bar_width if self._log_odds and span < 25 else span / BARS
        lower, upper, weights = (floats(buckets[name]) for name in ("lower", "upper", "weight"))
        middle = floats(buckets["forecast_sum"]) / weights
        if (upper - lower).max() < 0.07:
            middle = (lower + upper) / 2  # the edges of narrow buckets, unlike their means, fall evenly among the bars
        middle = self.position(middle)
        bar = np.floor(np.minimum(middle, self.ends[1] - 1e-6) / width + 1e-9)
        edges, place = np.unique(bar * width, return_inverse=True)
        weight = np.bincount(place, weights)
        left, right = np.clip(edges, *self.ends), np.clip(edges + width, *self.ends)
        return pl.DataFrame({"left": left, "right": right, "top": start + 0.14 * span * weight / weight.max()})

    def encoding(self, field: str, title: str) -> Spec:
        axis: Spec = {"format": ".1~%", "tickCount": 5}
        if self._log_odds:
            axis = {
                "values": self._ticks(),
                "labelExpr": "format(1 / (1 + exp(-datum.value)), '.6~p')",
                "labelOverlap": True,
            }
        return number(field, title=title, axis=axis, scale={"domain": list(self.ends), "nice": False, "zero": False})

    def _ticks(self) -> Sequence[float]:
        span = self.ends[1] - self.ends[0]
        steps = [1]
        if span < 4.5:
            steps = [1, 2, 5]
        elif span < 7:
            steps = [1, 3]
        small = np.array([step * 10.0**-power for power in range(1, 13) for step in steps])
        odds = np.log(small / (1 - small))
        ticks = np.unique(np.concatenate([odds, [0], -odds]))
        ticks = ticks[(ticks >= self.ends[0]) & (ticks <= self.ends[1])]
        if span >= 7 and len(ticks) > MOST_TICKS:  # such labels are long; every so many are kept, counted from 50%
            places = np.arange(len(ticks)) - np.abs(ticks).argmin()
            ticks = ticks[places % math.ceil(len(ticks) / MOST_TICKS) == 0]
        return ticks.tolist()


def _layers(axis: _Axis, colour: Spec) -> list[Spec]:
    def at(x: str, y: str, **more: Any) -> Spec:
        return {"x": axis.encoding(x, "Forecast"), "y": axis.encoding(y, "Observed rate"), **more}

    low, high = axis.ends
    points, bars = ([{"filter": f"isValid(datum.{field})"}] for field in ("x", "left"))
    tooltip = [
        {"field": "forecaster", "type": "nominal"},
        number("n", format=","),
        *(number(n, format=".3p") for n in ("forecast", "observed", "low", "high")),
    ]
    diagonal = {"x": {"datum": low}, "y": {"datum": low}, "x2": {"datum": high}, "y2": {"datum": high}}
    return [
        {
            "transform": bars,
            "mark": {"type": "rect", "opacity": 0.22},
            "encoding": at("left", "top", x2={"field": "right"}, y2={"datum": low}, color=colour),
        },
        {
            "transform": [{"aggregate": [{"op": "count", "as": "marks"}]}],
            "mark": {"type": "rule", "color": style.FAINT, "strokeDash": [4, 4]},
            "encoding": diagonal,
        },
        {
            "transform": points,
            "mark": {"type": "rule", "opacity": 0.6, "strokeWidth": 1.5},
            "encoding": at("x", "y_low", y2={"field": "y_high"}, color=colour),
        },
        {"transform": points, "mark": {"type": "line", "strokeWidth": 1.5}, "encoding": at("x", "y", color=colour)},
        {
            "transform": points,
            "mark": {"type": "circle", "size": 36, "opacity": 1},
            "encoding": at("x", "y", color=colour, tooltip=tooltip),
        },
    ]
