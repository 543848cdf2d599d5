"""Charts of a score table: its parts, and calibration against classification."""

import polars as pl

from polars_calib.reporting import style
from polars_calib.reporting.style import Spec, category, number

PARTS = {
    "classification": ("Classification", "#9fb3c8"),
    "removable": ("Calibration", "#d0485a"),
    "unsplit": ("Calibration and noise", "#e8a5ae"),
    "noise": ("Noise", "#dde3e9"),
    "within_bucket": ("Within buckets", "#4a5866"),
}
_TICKS = {"tickCount": 4, "format": "~g"}


def parts_chart(scores: pl.DataFrame) -> Spec:
    absent = "removable" if scores["unsplit"].sum() else "unsplit"
    parts = [name for name in PARTS if name != absent or scores[name].sum()]
    titles = {name: PARTS[name][0] for name in parts}
    bars = scores.unpivot(parts, index="forecast").with_columns(pl.col("variable").replace(titles))
    bars = bars.with_row_index("place")
    scale = {"domain": list(titles.values()), "range": [PARTS[name][1] for name in parts]}
    encoding = {
        "y": category(
            "forecast", title=None, axis={"labelLimit": 110, "ticks": False, "domain": False, "labelPadding": 6}
        ),
        "x": number("value", title="Score (lower is better)", axis=_TICKS),
        "color": category("variable", scale=scale, title=None, legend={"columns": 2}),
        "order": number("place"),
    }
    layers = [
        {"data": style.data(bars), "mark": {"type": "bar", "height": {"band": 0.65}}, "encoding": encoding},
        _base_rate(scores, "x"),
    ]
    return {"width": 270, "height": max(32 * scores.height, 56), "layer": layers}


def _base_rate(scores: pl.DataFrame, channel: str) -> Spec:
    return {
        "data": style.data(scores.select(value="uncertainty").head(1)),
        "mark": {"type": "rule", "color": style.INK, "strokeDash": [4, 3]},
        "encoding": {channel: number("value")},
    }


def tradeoff_chart(scores: pl.DataFrame, colours: dict[str, str]) -> Spec:
    names = scores["forecast"].to_list()
    colour = style.colour("forecast", names)
    colour["scale"]["range"] = [colours[name] for name in names]
    x, title = "removable", "Calibration beyond noise"
    if scores["unsplit"].sum():
        x, title = "calibration", "Calibration, with noise"
    encoding = {
        "x": number(x, title=title, axis=_TICKS, scale={"padding": 10}),
        "y": number(
            "classification",
            title="Classification (lower is better informed)",
            axis=_TICKS,
            scale={"zero": False, "padding": 16},
        ),
        "color": colour,
    }
    points = style.data(scores.select("forecast", x, "classification"))
    layers = [
        {"data": points, "mark": {"type": "circle", "size": 120, "opacity": 0.9}, "encoding": encoding},
        _base_rate(scores, "y"),
    ]
    return {"width": 280, "height": 240, "layer": layers}
