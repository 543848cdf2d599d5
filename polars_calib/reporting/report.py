"""Puts the report together, from three scans at most: the buckets, the periods and the search."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.inputs.columns import Column, names_of
from polars_calib.reporting import style
from polars_calib.reporting.classes import TOP_FORECASTS, has_classes, model_of
from polars_calib.reporting.document import Report
from polars_calib.reporting.evidence import Evidence, near_the_buckets
from polars_calib.reporting.faults import (
    ForecastFault,
    change_fault,
    finding_fault,
    infinite_fault,
    is_exception,
    overall_fault,
    sized,
    without_repeated_fixes,
)
from polars_calib.reporting.figures import Figure, class_figures, overall_figure
from polars_calib.reporting.fixes import Fixes
from polars_calib.reporting.page import render
from polars_calib.reporting.period_pass import PeriodPass
from polars_calib.reporting.periods import Calendar
from polars_calib.reporting.score_charts import parts_chart, tradeoff_chart
from polars_calib.reporting.segment_table import segment_table
from polars_calib.reporting.time_charts import ratio_chart, score_chart
from polars_calib.reporting.timeline import Timeline
from polars_calib.reporting.verdicts import verdicts
from polars_calib.reporting.wording import short_name
from polars_calib.scoring.scores import Scoring
from polars_calib.scoring.segments import Search
from polars_calib.streaming.sources import Source
from polars_calib.text import printable

# These keep the page readable, and its file small.
MOST_BYTES = 3_000_000
MOST_MODELS = (12, 6, 3, 1)  # with charts and lists of faults; the first that lets the page fit
MOST_TABLE_ROWS = 100
MOST_MULTICLASS_MODELS = 4
MOST_BARS = 20
MOST_FINDINGS = 8  # for each model
MOST_FAULTY_CLASSES = 3


def build_report(
    source: Source,
    scoring: Scoring,
    calendar: Calendar | None,
    features: list[Column],
    *,
    merge_buckets: bool,
    title: str,
) -> Report:
    if scoring.confidence is None:
        raise InputError("A report needs a `confidence` level, such as 0.95.")
    search = None
    if features:
        search = Search(
            forecasts=scoring.forecasts,
            features=features,
            cluster=scoring.cluster,
            confidence=scoring.confidence,
            limit=MOST_FINDINGS,
        )
    job = partial(_render, scoring, calendar, search, merge_buckets=merge_buckets, title=title)
    return near_the_buckets(source, scoring, job)


def _render(
    scoring: Scoring,
    calendar: Calendar | None,
    search: Search | None,
    source: Source,
    *,
    merge_buckets: bool,
    title: str,
) -> Report:
    evidence = Evidence(source, scoring, merge_buckets=merge_buckets)
    sections = _Sections(source, evidence, calendar, search)
    for most_models in MOST_MODELS:
        page = render(title=title, **sections.content(most_models))
        if len(page.encode()) < MOST_BYTES:
            break
    return Report(page)


@dataclass(frozen=True)
class _Sections:
    """A *model* is a forecast column or a whole multiclass forecast, and is known by its place in the call."""

    source: Source
    evidence: Evidence
    calendar: Calendar | None
    search: Search | None

    @property
    def _error_rate(self) -> float:
        assert self._scoring.confidence is not None
        return 1 - self._scoring.confidence

    def content(self, most_models: int) -> dict[str, Any]:
        if not self._models:
            raise InputError("There is nothing to report: no row has a forecast, an outcome and a weight above 0.")
        scoring, ranked = self._scoring, self._ranked
        colours = {name: style.colour_of(place) for name, place in ranked.select("forecast", "forecaster").rows()}
        finite = ranked.filter(pl.col("score").is_finite()).head(MOST_BARS)
        drawn = self._models[:most_models]
        if has_classes(scoring):
            drawn = drawn[:MOST_MULTICLASS_MODELS]
        comparison = self._comparison() if len(self._models) > 1 else None
        unscored = [model for model in range(len(scoring.forecasts.models)) if model not in self._models]
        return {
            "scoring": scoring,
            "has_classes": has_classes(scoring),
            "rare": self.evidence.rare,
            "score_name": self._score_name,
            "clusters": self._clusters,
            "by_class": self._is_by_class,
            "fullest": self._fullest,
            "same_rows": self._have_same_rows(comparison),
            "unscored": [self._named(model) for model in unscored],
            "forecasters": ranked.to_dicts(),
            "listed": [self._sized(row) for row in ranked.head(MOST_TABLE_ROWS).to_dicts()],
            "most_rows": MOST_TABLE_ROWS,
            "colours": colours,
            "time": self._time(most_models) if self.calendar else None,
            "search": self._searched() if self.search else None,
            "models": [self._with_faults(model) for model in self._models],
            "most_models": most_models,
            "comparison": comparison,
            "parts": finite.height and style.svg(parts_chart(finite)),
            "tradeoff": finite.height > 1 and style.svg(tradeoff_chart(finite, colours)),
            "reliability": self._reliability(drawn),
            "undrawn": len(self._models) - len(drawn),
            "segments": segment_table(self.evidence, self._error_rate) if scoring.by else None,
        }

    @property
    def _scoring(self) -> Scoring:
        return self.evidence.scoring

    @property
    def _score_name(self) -> str:
        return "Brier score" if self._scoring.rule == "brier" else "log loss"

    @cached_property
    def _ranked(self) -> pl.DataFrame:
        """The overall verdicts, best score first."""
        overall = verdicts(self.evidence, self.evidence.overall, self._error_rate)
        models = pl.Series([model_of(self._scoring, place) for place in overall["forecaster"]], dtype=pl.Int64)
        return overall.with_columns(model=models).sort("score", nulls_last=True, maintain_order=True)

    @cached_property
    def _models(self) -> list[int]:
        """Those that have a score, best first."""
        if not self.evidence.groups.keys.height:
            return []
        totals = self._ranked.drop_nulls("score").group_by("model").agg(pl.col("score").sum())
        return totals.sort("score", "model")["model"].to_list()

    @property
    def _is_by_class(self) -> bool:
        """Whether the rows of the score table are classes, which are no rivals."""
        return self._scoring.per_class and has_classes(self._scoring)

    @cached_property
    def _clusters(self) -> int | None:
        return self.evidence.clusters(self.evidence.overall)

    @cached_property
    def _fullest(self) -> dict[str, Any]:
        """The verdict of the forecaster with the most rows."""
        return max(self._ranked.drop_nulls("score").to_dicts(), key=lambda row: row["n"])

    def _have_same_rows(self, comparison: dict[str, Any] | None) -> bool:
        """Equal counts are not enough: the rows must be shared too."""
        return comparison is None or all(row["n"] == self._fullest["n"] for row in comparison["rows"])

    def _sized(self, verdict: dict[str, Any]) -> dict[str, Any]:
        return sized(self.evidence, self.evidence.overall, verdict)

    @property
    def _can_search(self) -> bool:
        units = self._fullest["n"] if self._clusters is None else self._clusters
        return self.search is not None and units > 1

    def _named(self, model: int) -> dict[str, Any]:
        forecasts = self._scoring.forecasts
        names = forecasts.model_names if has_classes(self._scoring) else forecasts.names
        return {"name": short_name(names[model]), "colour": style.colour_of(model)}

    @cached_property
    def _period_pass(self) -> PeriodPass:
        return PeriodPass(source=self.source, scoring=self._scoring, calendar=self.calendar, baseline=self._models[0])

    @cached_property
    def _timelines(self) -> dict[int, Timeline]:
        return {model: Timeline.of(self._period_pass, model) for model in self._models}

    @cached_property
    def _findings(self) -> pl.DataFrame:
        assert self.search is not None
        return self.search.run_now(self.source)

    def _findings_of(self, model: int) -> list[dict[str, Any]]:
        forecasts = self._scoring.forecasts
        name = replace(forecasts, top_label=forecasts.labels is not None).names[model]
        return self._findings.filter(self._findings["forecast"] == name).to_dicts()

    def _searched(self) -> dict[str, Any]:
        assert self.search is not None
        names = names_of(self.search.features)
        findings = self._findings.to_dicts() if self._can_search else []
        return {
            "features": [printable(name) for name in names],
            "ran": self._can_search,
            "found": any(row[name] is not None for row in findings for name in names),
            "limit": MOST_FINDINGS,
        }

    def _with_faults(self, model: int) -> dict[str, Any]:
        fixes = Fixes(self._scoring.forecasts, model)
        own = self._ranked.filter(model=model)
        evident = own.filter("evident").sort("calibration_lower", descending=True, nulls_last=True)
        worst = [self._sized(row) for row in evident.head(MOST_FAULTY_CLASSES).to_dicts()]
        is_infinite = own["score"].is_infinite().any()
        faults = [infinite_fault(fixes)] if is_infinite else []
        for row in worst:
            where = f"For {row['forecast']}" if self._is_by_class else "Overall"
            faults.append(overall_fault(row, fixes, where))
        local, exceptions = self._local_faults(model, fixes, is_off_overall=bool(worst))
        kinds = {row["fault"] for row in worst}
        verdict = "miscalibrated" if len(kinds) > 1 else next(iter(kinds), None)
        return self._named(model) | {
            "verdict": verdict,
            "is_infinite": is_infinite,
            "is_tested": own["adjusted"].is_not_null().any(),
            "faults": without_repeated_fixes(faults + local),
            "exceptions": exceptions,
        }

    def _local_faults(
        self, model: int, fixes: Fixes, *, is_off_overall: bool
    ) -> tuple[list[ForecastFault], list[ForecastFault]]:
        """The faults of a period or a segment, and the exceptions to them."""
        subject = "forecasts" if self._scoring.forecasts.labels is None else TOP_FORECASTS
        faults, exceptions = [], []
        if self.calendar is not None and (change := self._timelines[model].change):
            faults.append(change_fault(change, self.calendar, self._period_pass.periods, subject, fixes))
        if self.search is not None and self._can_search:
            for finding in self._findings_of(model):
                is_shared = all(finding[name] is None for name in names_of(self.search.features))
                described = finding_fault(finding, self.search.features, subject, fixes)
                if is_exception(finding) and not is_shared:
                    exceptions.append(described)
                elif not (is_shared and is_off_overall):  # that would say it twice
                    faults.append(described)
        return faults, exceptions

    def _time(self, most_models: int) -> dict[str, Any]:
        assert self.calendar is not None
        timelines = self._timelines
        dated = [model for model in self._models if timelines[model].periods.height]
        if not dated:
            raise InputError(f"The time column {self.calendar.time.name!r} is null in every row that was scored.")
        drawn = sorted(dated, key=lambda model: not timelines[model].evident)[:most_models]
        return {
            "length": self._period_pass.periods.length,
            "zone": self.calendar.zone,
            "is_text": self.calendar.is_text,
            "prefix": self.calendar.prefix,
            "rows": [self._time_row(model) for model in drawn],
            "undrawn": len(dated) - len(drawn),
            "undated": max(timeline.undated for timeline in timelines.values()),
            "tested": any(timeline.likeliest for timeline in timelines.values()),
            "changed": any(timeline.evident for timeline in timelines.values()),
            "lacks_intervals": any(timeline.lacks_intervals for timeline in timelines.values()),
        }

    def _time_row(self, model: int) -> dict[str, Any]:
        timeline, labels, colour = self._timelines[model], self._period_pass.periods.labels, style.colour_of(model)
        return self._named(model) | {
            "change": timeline.change,
            "likeliest": timeline.likeliest,
            "labels": labels,
            "ratio": style.svg(ratio_chart(timeline.periods, labels, colour, timeline.change)),
            "score": style.svg(score_chart(timeline.periods, labels, colour, self._score_name)),
        }

    def _comparison(self) -> dict[str, Any]:
        # The best was picked from the scores, so any pair could have been the one tested.
        level = self._error_rate / math.comb(len(self._models), 2)
        difference, baseline = pl.col("difference"), pl.col(f"baseline_{self._scoring.loss.column}")
        side = pl.when(difference > 0).then(pl.lit("worse")).otherwise(pl.lit("better"))
        untested = pl.when(pl.col("p_value").fill_nan(None).is_null()).then(pl.lit("not tested"))
        table = self._period_pass.differences().with_columns(
            difference_lower="lower",
            difference_upper="upper",
            relative=pl.when(baseline > 0).then(100 * difference / baseline).fill_nan(None),
            verdict=untested.when(pl.col("p_value") < level).then(side).otherwise(pl.lit("within noise")),
        )
        rows = table.filter(pl.col("model").is_in(self._models)).sort("difference", nulls_last=True).to_dicts()
        return {
            "baseline": self._named(self._models[0])["name"],
            "rows": [row | self._named(row["model"]) for row in rows],
        }

    def _reliability(self, models: list[int]) -> list[tuple[str, list[Figure]]]:
        """Headings, and the diagrams under each."""
        if has_classes(self._scoring):
            return [(self._named(model)["name"], class_figures(self.evidence, model)) for model in models]
        return [("", [overall_figure(self.evidence, model, self._named(model)["name"], model) for model in models])]
