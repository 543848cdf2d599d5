"""What all charts share. They are Vega-Lite specifications, given to Altair or drawn as SVG."""

import importlib
from typing import Any

import polars as pl

from polars_calib.text import printable

type Spec = dict[str, Any]
COLOURS = ["#1f6fb2", "#d9661f", "#2a9d75", "#b0508f", "#7a62c4", "#b8921a", "#4fb0d8", "#8a5a44", "#d0485a", "#6b7785"]
INK, FAINT, GRID = "#26313d", "#8793a1", "#e8ecf0"
_CONFIG = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "gridColor": GRID,
        "domainColor": FAINT,
        "tickColor": FAINT,
        "labelColor": INK,
        "titleColor": INK,
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
    },
    "legend": {"orient": "top", "title": None, "labelFontSize": 12, "labelColor": INK, "labelLimit": 200},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelColor": INK, "labelLimit": 280},
    "title": {"anchor": "start", "fontSize": 12, "fontWeight": "normal", "color": INK},
}


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'Charts and reports need {name}. Install polars-calib with its "plot" extra: polars-calib[plot].'
        ) from error


def styled(spec: Spec) -> Spec:
    return {**spec, "config": _CONFIG}


def chart(spec: Spec) -> Any:
    return library("altair").Chart.from_dict(styled(spec))


def svg(spec: Spec) -> str:
    return library("vl_convert").vegalite_to_svg(styled(spec), allowed_base_urls=[])


def data(frame: pl.DataFrame) -> Spec:
    finite = frame.with_columns(pl.when(pl.selectors.float().is_finite()).then(pl.selectors.float()))
    return {"values": finite.to_dicts()}


def number(field: str, **options: Any) -> Spec:
    return {"field": field, "type": "quantitative", **options}


def category(field: str, **options: Any) -> Spec:
    return {"field": field, "type": "nominal", "sort": None, **options}


def colour_of(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def colour(field: str, names: list[str]) -> Spec:
    shown = {"columns": 3, "symbolOpacity": 1} if len(names) > 1 else None
    return category(
        field, scale={"domain": [printable(name) for name in names], "range": COLOURS}, legend=shown, title=None
    )
