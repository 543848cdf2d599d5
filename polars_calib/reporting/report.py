"""Puts the report together, from three scans at most: the buckets, the ledger and the search."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.inputs.columns import Column, names_of
from polars_calib.reporting import style
from polars_calib.reporting.classes import TOP_FORECASTS, has_classes, model_of
from polars_calib.reporting.document import Report
from polars_calib.reporting.evidence import Evidence
from polars_calib.reporting.faults import Fault, change_fault, finding_fault, overall_fault, sized
from polars_calib.reporting.figures import Figure, class_figures, overall_figure
from polars_calib.reporting.fixes import Fixes
from polars_calib.reporting.ledger import Ledger
from polars_calib.reporting.page import render
from polars_calib.reporting.periods import Calendar
from polars_calib.reporting.score_charts import parts_chart, tradeoff_chart
from polars_calib.reporting.segment_table import segment_table
from polars_calib.reporting.time_charts import ratio_chart, score_chart
from polars_calib.reporting.timeline import Timeline
from polars_calib.reporting.verdicts import verdicts
from polars_calib.scoring.scores import Scoring
from polars_calib.scoring.segments import Search
from polars_calib.streaming.sources import Source
from polars_calib.text import printable

# These keep the page readable, and its file small.
MOST_MODELS = 12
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
    evidence = Evidence(source, scoring, merge_buckets=merge_buckets)
    sections = _Sections(source, evidence, calendar, search, confidence=scoring.confidence)
    return Report(render(title=title, **sections.content()))


@dataclass(frozen=True)
class _Sections:
    """A *model* is a forecast column or a whole multiclass forecast, and is known by its place in the call."""

    source: Source
    evidence: Evidence
    calendar: Calendar | None
    search: Search | None
    confidence: float

    def content(self) -> dict[str, Any]:
        if not self._models:
            raise InputError("There is nothing to report: no row has a forecast, an outcome and a weight above 0.")
        scoring, ranked = self._scoring, self._ranked
        colours = {name: style.colour_of(place) for name, place in ranked.select("forecast", "forecaster").rows()}
        finite = ranked.filter(pl.col("score").is_finite()).head(MOST_BARS)
        drawn = self._models[: MOST_MULTICLASS_MODELS if has_classes(scoring) else MOST_MODELS]
        return {
            "scoring": scoring,
            "has_classes": has_classes(scoring),
            "rare": self.evidence.rare,
            "score_name": self._score_name,
            "clusters": self.evidence.clusters(self.evidence.overall),
            "forecasters": ranked.to_dicts(),
            "colours": colours,
            "time": self._time() if self.calendar else None,
            "search": self._searched() if self.search else None,
            "models": [self._with_faults(model) for model in self._models],
            "most_models": MOST_MODELS,
            "comparison": self._comparison() if len(self._models) > 1 else None,
            "parts": finite.height and style.svg(parts_chart(finite)),
            "tradeoff": finite.height > 1 and style.svg(tradeoff_chart(finite, colours)),
            "reliability": self._reliability(drawn),
            "undrawn": len(self._models) - len(drawn),
            "segments": segment_table(self.evidence, 1 - self.confidence) if scoring.by else None,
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
        overall = verdicts(self.evidence, self.evidence.overall, 1 - self.confidence)
        models = pl.Series([model_of(self._scoring, place) for place in overall["forecaster"]], dtype=pl.Int64)
        return overall.with_columns(model=models).sort("score", nulls_last=True, maintain_order=True)

    @cached_property
    def _models(self) -> list[int]:
        """Those that have a score, best first."""
        totals = self._ranked.drop_nulls("score").group_by("model").agg(pl.col("score").sum())
        return totals.sort("score", "model")["model"].to_list()

    def _named(self, model: int) -> dict[str, Any]:
        forecasts = self._scoring.forecasts
        names = forecasts.model_names if has_classes(self._scoring) else forecasts.names
        return {"name": printable(names[model]), "colour": style.colour_of(model)}

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(source=self.source, scoring=self._scoring, calendar=self.calendar, baseline=self._models[0])

    @cached_property
    def _timelines(self) -> dict[int, Timeline]:
        return {model: Timeline.of(self._ledger, model) for model in self._models}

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
        found = any(row[name] is not None for row in self._findings.to_dicts() for name in names)
        return {"features": [printable(name) for name in names], "found": found, "limit": MOST_FINDINGS}

    def _with_faults(self, model: int) -> dict[str, Any]:
        fixes = Fixes(self._scoring.forecasts, model)
        evident = self._ranked.filter("evident", model=model).sort(
            "calibration_lower", descending=True, nulls_last=True
        )
        faults = []
        for row in evident.head(MOST_FAULTY_CLASSES).to_dicts():
            where = f"For {row['forecast']}" if self._scoring.per_class and has_classes(self._scoring) else "Overall"
            faults.append(overall_fault(sized(self.evidence, self.evidence.overall, row), fixes, where))
        verdict = evident["fault"][0] if evident["fault"].n_unique() == 1 else "miscalibrated"
        faults += self._local_faults(model, fixes, is_off_overall=bool(faults))
        return self._named(model) | {"verdict": verdict if evident.height else None, "faults": faults}

    def _local_faults(self, model: int, fixes: Fixes, *, is_off_overall: bool) -> list[Fault]:
        subject = "forecasts" if self._scoring.forecasts.labels is None else TOP_FORECASTS
        faults = []
        if self.calendar is not None and (change := self._timelines[model].change):
            faults.append(change_fault(change, self.calendar, self._ledger.periods, subject, fixes))
        if self.search is not None:
            for finding in self._findings_of(model):
                is_shared = all(finding[name] is None for name in names_of(self.search.features))
                if not (is_shared and is_off_overall):  # that would say it twice
                    faults.append(finding_fault(finding, self.search.features, subject, fixes))
        return faults

    def _time(self) -> dict[str, Any]:
        assert self.calendar is not None
        timelines = self._timelines
        dated = [model for model in self._models if timelines[model].periods.height]
        if not dated:
            raise InputError(f"The time column {self.calendar.time.name!r} is null in every row that was scored.")
        drawn = sorted(dated, key=lambda model: not timelines[model].evident)[:MOST_MODELS]
        return {
            "length": self._ledger.periods.length,
            "zone": self.calendar.zone,
            "rows": [self._time_row(model) for model in drawn],
            "undrawn": len(dated) - len(drawn),
            "undated": max(timeline.undated for timeline in timelines.values()),
            "tested": any(timeline.likeliest for timeline in timelines.values()),
            "changed": any(timeline.evident for timeline in timelines.values()),
            "lacks_intervals": any(timeline.lacks_intervals for timeline in timelines.values()),
        }

    def _time_row(self, model: int) -> dict[str, Any]:
        timeline, labels, colour = self._timelines[model], self._ledger.periods.labels, style.colour_of(model)
        return self._named(model) | {
            "change": timeline.change,
            "likeliest": timeline.likeliest,
            "labels": labels,
            "ratio": style.svg(ratio_chart(timeline.periods, labels, colour, timeline.change)),
            "score": style.svg(score_chart(timeline.periods, labels, colour, self._score_name)),
        }

    def _comparison(self) -> dict[str, Any]:
        # The best was picked from the scores, so any pair could have been the one tested.
        level = (1 - self.confidence) / math.comb(len(self._models), 2)
        difference, baseline = pl.col("difference"), pl.col(f"baseline_{self._scoring.loss.column}")
        side = pl.when(difference > 0).then(pl.lit("worse")).otherwise(pl.lit("better"))
        untested = pl.when(pl.col("p_value").is_null()).then(pl.lit("not tested"))
        table = self._ledger.differences().with_columns(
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
