"""Charts of a `Fit`."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polars_calib.frames import floats, frame_of, select
from polars_calib.key_text import labels
from polars_calib.recalibration.curves import applying_curves
from polars_calib.reporting import style
from polars_calib.reporting.style import Spec, category, number
from polars_calib.storage.fits import FitRecord
from polars_calib.streaming.sources import Eager
from polars_calib.text import printable

MOST_CLASSES = 12
MOST_LEVELS = 30
MOST_CURVES = 10


def rake_chart(fit: FitRecord, pooled_shares: pl.DataFrame) -> Any:
    panels = [_shares(pooled_shares), _shifts(fit)]
    return style.chart({"hconcat": panels, "resolve": {"scale": {"color": "independent"}}})


def balance_chart(pooled_shares: pl.DataFrame) -> Any:
    """The levels that the weights moved most, in the order of their margins."""
    moved = (pl.col("target") - pl.col("before")).abs().rank("ordinal", descending=True)
    shares = pooled_shares.filter(moved <= MOST_LEVELS)
    title = "Shares of the weight, with ticks at the targets"
    if shares.height < pooled_shares.height:
        title += f" (the {MOST_LEVELS} of {pooled_shares.height:,} levels that moved most)"
    named = shares.select(pl.format("{}: {}", "margin", "level").alias("class"), "before", "after", "target")
    return style.chart(_bars(named, title, row_height=28))


def curve_chart(fit: FitRecord) -> Any:
    return style.chart(_curves(fit))


def _shares(shares: pl.DataFrame) -> Spec:
    title = "Shares over all groups, with ticks at the targets"
    if shares.height > MOST_CLASSES:
        title += f" (the {MOST_CLASSES} largest of {shares.height:,} classes)"
        shares = shares.top_k(MOST_CLASSES, by="target")
    return _bars(shares, title, row_height=44)


def _bars(shares: pl.DataFrame, title: str, *, row_height: int) -> Spec:
    y, x = category("class", title=None), {"title": "Share", "axis": {"format": "~p", "tickCount": 5}}
    colour = category(
        "variable", title=None, scale={"domain": ["before", "after"], "range": ["#b6c2cf", style.COLOURS[0]]}
    )
    bars = {
        "data": style.data(shares.unpivot(["before", "after"], index="class")),
        "mark": "bar",
        "encoding": {"y": y, "yOffset": category("variable"), "x": number("value", **x), "color": colour},
    }
    ticks = {
        "data": style.data(shares),
        "mark": {"type": "tick", "color": style.INK, "thickness": 2},
        "encoding": {"y": y, "x": number("target", **x)},
    }
    return {"title": title, "width": 280, "height": row_height * max(shares.height, 1), "layer": [bars, ticks]}


def _shifts(fit: FitRecord) -> Spec:
    levels = {"least": 0, "low": 0.25, "median": 0.5, "high": 0.75, "most": 1}
    rows = []
    for name in fit.columns[:MOST_CLASSES]:
        shifts = floats(fit.table[name])
        shifts = shifts[np.isfinite(shifts)]
        if len(shifts):
            quantiles = {key: float(np.quantile(shifts, level)) for key, level in levels.items()}
            rows.append({"class": printable(name), **quantiles})
    y, x = category("class", title=None), {"title": "Shift in log odds"}
    layers = [
        {
            "mark": {"type": "rule", "color": style.FAINT},
            "encoding": {"y": y, "x": number("least", **x), "x2": {"field": "most"}},
        },
        {
            "mark": {"type": "bar", "height": 14, "color": style.COLOURS[0]},
            "encoding": {"y": y, "x": number("low", **x), "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "tick", "color": style.INK, "size": 22, "thickness": 2},
            "encoding": {"y": y, "x": number("median", **x)},
        },
    ]
    title = "Finite shifts across groups: range, quartiles and median"
    return {"title": title, "data": {"values": rows}, "width": 280, "height": 44 * max(len(rows), 1), "layer": layers}


def _curves(fit: FitRecord) -> Spec:
    """For several classes, the curve of one class when the others share the rest equally."""
    largest = np.argsort(-floats(fit.diagnostics["weight"]))[:MOST_CURVES]
    keys = select(fit.diagnostics, fit.by)[np.sort(largest)]
    grid = np.linspace(0, 1, 201)
    if fit.method == "isotonic":
        grid *= min(1.25 * floats(fit.table["forecast"]).max(), 1) or 1
    group, p = np.repeat(np.arange(keys.height), len(grid)), np.tile(grid, keys.height)
    first, *others = fit.columns
    rows = frame_of([*keys[group], pl.Series(first, p), *(pl.Series(name, (1 - p) / len(others)) for name in others)])
    options = {name: value for name, value in fit.options.items() if name != "vector"}
    as_named = replace(fit, formulas={}, options=options)  # these rows hold the computed and unpacked columns already
    recalibrated = Eager(rows).transform(applying_curves(as_named, rows.schema, suffix="", unmatched="raise"))
    names = labels(keys)
    points = pl.DataFrame({"group": pl.Series(names).gather(group), "forecast": p, "recalibrated": recalibrated[first]})
    axis = {"format": "~p", "tickCount": 5}
    encoding = {
        "x": number("forecast", title="Forecast", axis=axis),
        "y": number("recalibrated", title="Recalibrated", axis=axis),
    }
    diagonal = {"values": [{"forecast": end, "recalibrated": end} for end in (0, float(grid[-1]))]}
    layers = [
        {
            "data": diagonal,
            "mark": {"type": "line", "color": style.FAINT, "strokeDash": [4, 4], "strokeWidth": 1},
            "encoding": encoding,
        },
        {"data": style.data(points), "mark": "line", "encoding": encoding | {"color": style.colour("group", names)}},
    ]
    title = f"{fit.method.capitalize()} recalibration"
    if keys.height < fit.diagnostics.height:
        title += f", for the {keys.height} largest of {fit.diagnostics.height:,} groups"
    return {"title": title, "width": 300, "height": 300, "layer": layers}
