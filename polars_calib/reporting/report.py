"""The HTML report."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.execution.groups import labels, sort_order
from polars_calib.execution.publishing import publishing
from polars_calib.inputs.columns import printable, select
from polars_calib.reporting import style
from polars_calib.reporting.evidence import Evidence
from polars_calib.reporting.reliability import diagram
from polars_calib.reporting.score_charts import parts_chart, tradeoff_chart
from polars_calib.scoring.counting import Counted
from polars_calib.scoring.uncertainty import cox_test

MOST_SEGMENTS = 30
MOST_DIAGRAMS = 12
SEGMENT_DIAGRAMS = 6


def write_report(evidence: Evidence, path: str | Path, title: str) -> None:
    scoring = evidence.scoring
    if scoring.confidence is None:
        raise InputError("A report needs a `confidence` level, such as 0.95.")
    overall = _judged(evidence, evidence.overall, 1 - scoring.confidence)
    names = overall["forecast"].to_list()
    ranked = overall.sort("score", nulls_last=True, maintain_order=True)
    counting, finite = scoring.counting, ranked.filter(pl.col("score").is_finite())
    drawn = [
        (name, cells)
        for name, cells in zip(counting.forecasts.columns, evidence.overall.cells, strict=True)
        if cells.sums["w"].any()
    ]
    drawn.sort(key=lambda pair: 0 if counting.joint else ranked["forecast"].index_of(printable(pair[0])) or 0)
    if not drawn:
        raise InputError("There is nothing to report: no row has a forecast, an outcome and a weight above 0.")
    diagrams = [
        (name, style.svg(diagram(evidence, {("", name): cells}, evidence.rare, legend=False)))
        for name, cells in drawn[:MOST_DIAGRAMS]
    ]
    page = _template().render(
        title=title,
        counting=counting,
        layout=scoring.layout,
        confidence=scoring.confidence,
        rare=evidence.rare,
        score_name="Brier score" if scoring.layout.rule == "brier" else "log loss",
        forecasters=ranked.to_dicts(),
        colours={name: style.COLOURS[place % len(style.COLOURS)] for place, name in enumerate(names)},
        parts=finite.height and style.svg(parts_chart(finite)),
        tradeoff=finite.height and style.svg(tradeoff_chart(finite, names)),
        diagrams=diagrams,
        undrawn=len(drawn) - len(diagrams),
        segments=_segments(evidence, 1 - scoring.confidence) if counting.by else None,
    )
    with publishing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _judged(evidence: Evidence, counted: Counted, alpha: float) -> pl.DataFrame:
    """The score table without its keys, and with each row's group number and verdict."""
    scoring, order = evidence.scoring, sort_order(counted.keys)
    scores, loss = scoring.scores(counted), scoring.loss.column
    scores = select(scores, scores.columns[counted.keys.width :])
    faults: Any = "miscalibrated"
    if not scoring.counting.joint:
        tests = [cox_test(part) for part in scoring.parts(counted).values()]
        level, slope = (np.column_stack([test[side][order] for test in tests]).ravel() for side in (0, 1))
        by_level, by_slope = (
            np.where(level > 0, "too low", "too high"),
            np.where(slope < 0, "overconfident", "underconfident"),
        )
        faults = np.where(np.abs(slope) >= np.abs(level), by_slope, by_level)
    adjusted = _benjamini_hochberg(scores["calibration_p_value"].to_numpy())
    return scores.rename({loss + end: "score" + end for end in ("", "_lower", "_upper")}).with_columns(
        forecast=pl.Series([printable(name) for name in scores["forecast"]], dtype=pl.String),
        group=np.repeat(order, scores.height // max(len(order), 1)),
        adjusted=pl.Series(adjusted, nan_to_null=True),
        evident=adjusted < alpha,
        fault=pl.lit(faults),
        size=pl.coalesce("calibration_debiased", "calibration"),
    )


def _benjamini_hochberg(p_values: Array) -> Array:
    """Adjusted p-values that hold the expected share of false alarms, among all alarms, to the level."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    scaled = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    adjusted = p_values.copy()
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def _segments(evidence: Evidence, alpha: float) -> dict[str, Any]:
    """Those with evidence first, by the least that their error can be; then the others, by how near they come to it."""
    judged = _judged(evidence, evidence.groups, alpha).filter(pl.col("score").is_not_null())
    worst = judged.sort(
        pl.when("evident").then(-pl.col("calibration_lower").fill_null(0)), "calibration_p_value", nulls_last=True
    ).head(MOST_SEGMENTS)
    rows = worst.with_columns(
        label=pl.Series(labels(evidence.keys[worst["group"].to_numpy()]), dtype=pl.String)
    ).to_dicts()
    columns = dict(zip(evidence.scoring.counting.forecasts.columns, evidence.groups.cells, strict=True))
    for row in (row for row in rows[:SEGMENT_DIAGRAMS] if row["evident"]):
        own = [name for name in columns if evidence.scoring.counting.joint or printable(name) == row["forecast"]][
            :MOST_DIAGRAMS
        ]
        panels = {("", name): columns[name].take(np.flatnonzero(columns[name].group == row["group"])) for name in own}
        row["diagram"] = style.svg(diagram(evidence, panels, evidence.rare, legend=len(own) > 1))
    flagged = judged.filter("evident")["group"].n_unique()
    return {"rows": rows, "tested": judged.height, "groups": judged["group"].n_unique(), "flagged": flagged}


def _template() -> Any:
    jinja = style.library("jinja2")
    environment = jinja.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja.StrictUndefined
    )
    environment.filters |= {"number": _number, "percent": _percent, "p_value": _p_value, "count": "{:,}".format}
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def _number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isinf(value):
        return "\u2013" if value is None else "\u221e" if value > 0 else "\u2212\u221e"
    if abs(value) < 1e-14:
        return "0"
    text = (
        f"{value:.{digits - 1}e}"
        if abs(value) < 1e-7
        else f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    )
    return text.replace("-", "\u2212")


def _percent(value: float | None) -> str:
    return _number(None) if value is None else _number(100 * value, 3 if abs(value) < 0.99 else 5) + "%"


def _p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else _number(value, 2)
