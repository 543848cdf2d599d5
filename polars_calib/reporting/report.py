"""The HTML report."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.keys import labels, sort_ranks
from polars_calib.reporting import style
from polars_calib.reporting.evidence import Cells, Evidence, buckets_of
from polars_calib.reporting.reliability import diagram
from polars_calib.reporting.score_charts import parts_chart, tradeoff_chart
from polars_calib.scoring.scores import Scoring
from polars_calib.storage.publishing import publishing
from polars_calib.streaming.passes import GROUP
from polars_calib.text import printable

MOST_SEGMENTS = 30
MOST_DIAGRAMS = 12
SEGMENT_DIAGRAMS = 6
STRICTNESS = 10  # the far tail of the calibration term is heavier than its interval assumes


def write_report(evidence: Evidence, path: str | Path, title: str) -> None:
    scoring = evidence.scoring
    if scoring.confidence is None:
        raise InputError("A report needs a `confidence` level, such as 0.95.")
    alpha = 1 - scoring.confidence
    overall = _judged(evidence, evidence.overall, alpha)
    names = overall["forecast"].to_list()
    ranked = overall.sort("score", nulls_last=True, maintain_order=True)
    finite = ranked.filter(pl.col("score").is_finite())
    drawn = _drawn(evidence, ranked)
    if not drawn:
        raise InputError("There is nothing to report: no row has a forecast, an outcome and a weight above 0.")
    diagrams = [
        (name, style.svg(diagram(evidence, {("", name): buckets}, evidence.rare, legend=False)))
        for name, buckets in drawn[:MOST_DIAGRAMS]
    ]
    page = _template().render(
        title=title,
        scoring=scoring,
        rare=evidence.rare,
        score_name="Brier score" if scoring.rule == "brier" else "log loss",
        forecasters=ranked.to_dicts(),
        colours={name: style.COLOURS[place % len(style.COLOURS)] for place, name in enumerate(names)},
        parts=finite.height and style.svg(parts_chart(finite)),
        tradeoff=finite.height and style.svg(tradeoff_chart(finite, names)),
        diagrams=diagrams,
        undrawn=len(drawn) - len(diagrams),
        segments=_segments(evidence, alpha) if scoring.by else None,
    )
    with publishing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _drawn(evidence: Evidence, ranked: pl.DataFrame) -> list[tuple[str, pl.DataFrame]]:
    """The names and buckets of the forecasters, best first, or of a multiclass forecast's classes."""
    names = evidence.scoring.forecasts.names
    places = range(len(names)) if evidence.scoring.joint else ranked["forecaster"]
    found = [(names[place], buckets_of(evidence.overall, 0, place)) for place in places]
    return [(name, buckets) for name, buckets in found if buckets.height]


def _judged(evidence: Evidence, counted: Cells, alpha: float) -> pl.DataFrame:
    """The scores with group and forecaster numbers, and each row's verdict."""
    scoring = evidence.scoring
    keys = counted.keys
    scores = evidence.scores(counted)
    forecasters = len(scoring.forecasts.models) if scoring.joint else len(scoring.forecasts.names)
    faults: Any = "miscalibrated"
    if not scoring.joint:
        test = evidence.test(counted)
        by_level = np.where(test.level > 0, "too low", "too high")
        by_slope = np.where(test.slope < 0, "overconfident", "underconfident")
        faults = np.where(np.abs(test.slope) >= np.abs(test.level), by_slope, by_level)
    adjusted = _adjusted(scores["calibration_p_value"].to_numpy())
    renamed = scores.rename({scoring.loss.column + end: "score" + end for end in ("", "_lower", "_upper")})
    judged = renamed.with_columns(
        forecast=pl.Series([printable(name) for name in scores["forecast"]], dtype=pl.String),
        forecaster=pl.int_range(pl.len()) % forecasters,
        adjusted=pl.Series(adjusted, nan_to_null=True),
        evident=(adjusted < alpha) | _miscalibrated_in_any_shape(scoring, counted, alpha),
        fault=np.where(adjusted < alpha, faults, "miscalibrated"),
    )
    return _with_calibration_split(judged)[np.argsort(sort_ranks(keys)[scores[GROUP].to_numpy()], kind="stable")]


def _with_calibration_split(judged: pl.DataFrame) -> pl.DataFrame:
    """Split the calibration term into what recalibration can remove, noise, and what cannot be told apart."""
    calibration, debiased = pl.col("calibration"), pl.col("calibration_debiased")
    split = judged.with_columns(
        removable=pl.when("evident").then(debiased.clip(0)).fill_null(0.0),
        unsplit=pl.when(pl.col("evident") & debiased.is_null()).then(calibration).otherwise(0.0),
    )
    return split.with_columns(noise=calibration - pl.col("removable") - pl.col("unsplit"))


def _miscalibrated_in_any_shape(scoring: Scoring, counted: Cells, alpha: float) -> Array:
    """The test sees only a bias or a wrong slope. This sees any fault, if it stands out among so many rows."""
    keys, cells = counted
    tests = keys.height * len(scoring.forecasts.names)
    strict = replace(scoring, confidence=1 - alpha / STRICTNESS / max(tests, 1))
    scores = strict.scores(cells.lazy(), groups=keys.height, rows=cells.height)
    return scores["calibration_lower"].to_numpy() > 0


def _adjusted(p_values: Array) -> Array:
    """P-values that hold the expected share of false alarms, among all alarms, to the level."""
    from scipy.stats import false_discovery_control

    adjusted = p_values.copy()
    tested = np.isfinite(p_values)
    adjusted[tested] = false_discovery_control(p_values[tested])
    return adjusted


def _segments(evidence: Evidence, alpha: float) -> dict[str, Any]:
    """Those with evidence first, by the least that their error can be; then the others, by how near they come to it."""
    judged = _judged(evidence, evidence.groups, alpha).filter(pl.col("score").is_not_null())
    sure_size = pl.when("evident").then(-pl.col("calibration_lower").fill_null(0))
    worst = judged.sort(sure_size, "calibration_p_value", nulls_last=True, maintain_order=True).head(MOST_SEGMENTS)
    captions = labels(evidence.groups.keys[worst[GROUP].to_numpy()])
    rows = worst.with_columns(label=pl.Series(captions, dtype=pl.String)).to_dicts()
    for row in rows[:SEGMENT_DIAGRAMS]:
        if row["evident"]:
            row["diagram"] = _segment_diagram(evidence, row[GROUP], row["forecaster"])
    flagged = judged.filter("evident")[GROUP].n_unique()
    return {"rows": rows, "tested": judged.height, "groups": judged[GROUP].n_unique(), "flagged": flagged}


def _segment_diagram(evidence: Evidence, group: int, forecaster: int) -> str:
    names = evidence.scoring.forecasts.names
    classes = evidence.scoring.decomposition.classes
    places = range(forecaster * classes, (forecaster + 1) * classes)[:MOST_DIAGRAMS] if classes else [forecaster]
    panels = {("", names[place]): buckets_of(evidence.groups, group, place) for place in places}
    return style.svg(diagram(evidence, panels, evidence.rare, legend=len(panels) > 1))


def _template() -> Any:
    jinja = style.library("jinja2")
    environment = jinja.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja.StrictUndefined
    )
    environment.filters |= {"number": _number, "percent": _percent, "p_value": _p_value, "count": "{:,}".format}
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def _number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "\u2013"
    if math.isinf(value):
        text = str(value).replace("inf", "\u221e")
    elif abs(value) < 1e-14:
        text = "0"
    elif abs(value) < 1e-7:
        text = f"{value:.{digits - 1}e}"
    else:
        decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
        text = f"{value:,.{decimals}f}"
    return text.replace("-", "\u2212")


def _percent(value: float | None) -> str:
    return _number(None) if value is None else _number(100 * value, 3 if abs(value) < 0.99 else 5) + "%"


def _p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else _number(value, 2)
