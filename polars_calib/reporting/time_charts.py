"""Charts of one model by period."""

import json
import math

import polars as pl

from polars_calib.reporting import style
from polars_calib.reporting.drift import Change
from polars_calib.reporting.style import Spec, number

LABEL_CHARACTERS = 46  # that fit along the axis
ALARM = "#9c1f31"
FARTHEST_INTERVAL = 3  # times the range of the estimates; a wider one is cut off, so that the others can be read


def ratio_chart(periods: pl.DataFrame, labels: list[str], colour: str, change: Change | None) -> Spec:
    y = _y(periods, "ratio", "Observed / expected", include=[0.95, 1.05])
    layers = [_rule({"y": {"datum": 1}}, style.FAINT), *_series(periods, "ratio", _x(labels), y, colour)]
    if change is not None:
        edge = change.period - 0.5
        levels = [
            {"period": -0.5, "end": edge, "ratio": change.before},
            {"period": edge, "end": len(labels) - 0.5, "ratio": change.after},
        ]
        encoding = {"x": _x(labels), "x2": {"field": "end"}, "y": number("ratio", **y)}
        layers.append({"data": {"values": levels}, "mark": {"type": "rule", "color": ALARM}, "encoding": encoding})
        layers.append(_rule({"x": {"datum": edge}}, ALARM))
    return {"width": 340, "height": 170, "layer": layers}


def score_chart(periods: pl.DataFrame, labels: list[str], colour: str, score_name: str) -> Spec:
    y = _y(periods, "score", f"{score_name.capitalize()} (lower is better)", include=[])
    return {"width": 340, "height": 170, "layer": _series(periods, "score", _x(labels), y, colour)}


def _x(labels: list[str]) -> Spec:
    """Periods stand side by side, so that a long pause does not squeeze them."""
    fitting = max(LABEL_CHARACTERS // (max(map(len, labels)) + 1), 1)
    step = math.ceil(len(labels) / fitting)
    axis = {
        "values": list(range(step // 2, len(labels), step)),
        "labelExpr": f"{json.dumps(labels)}[datum.value]",
        "labelFlush": False,
        "grid": False,
    }
    scale = {"domain": [-0.5, len(labels) - 0.5], "nice": False, "zero": False}
    return number("period", title=None, axis=axis, scale=scale)


def _y(periods: pl.DataFrame, name: str, title: str, include: list[float]) -> Spec:
    estimates = [*periods[name].drop_nulls(), *include] or [0]
    ends = [*estimates, *periods[f"{name}_lower"].drop_nulls(), *periods[f"{name}_upper"].drop_nulls()]
    reach = FARTHEST_INTERVAL * (max(estimates) - min(estimates)) or math.inf
    domain = [max(min(ends), min(estimates) - reach), min(max(ends), max(estimates) + reach)]
    scale = {"domain": domain, "nice": True, "zero": False, "clamp": True}
    return {"title": title, "scale": scale, "axis": {"tickCount": 5, "format": "~g", "minExtent": 38}}


def _rule(encoding: Spec, colour: str) -> Spec:
    mark = {"type": "rule", "color": colour, "strokeDash": [4, 3]}
    return {"data": {"values": [{}]}, "mark": mark, "encoding": encoding}


def _series(periods: pl.DataFrame, name: str, x: Spec, y: Spec, colour: str) -> list[Spec]:
    values = style.data(periods.select("period", name, f"{name}_lower", f"{name}_upper"))
    estimate = {"x": x, "y": number(name, **y)}
    interval = {"x": x, "y": number(f"{name}_lower", **y), "y2": {"field": f"{name}_upper"}}
    shared = {"color": colour, "aria": False}
    if periods.height > 60:  # a mark for each would be a smear, and make the file large
        marks = [({"type": "area", "opacity": 0.25}, interval), ({"type": "line", "strokeWidth": 1.2}, estimate)]
    else:
        marks = [
            ({"type": "rule", "opacity": 0.45, "strokeWidth": 1.5}, interval),
            ({"type": "circle", "size": 22, "opacity": 1}, estimate),
        ]
    return [{"data": values, "mark": mark | shared, "encoding": encoding} for mark, encoding in marks]
