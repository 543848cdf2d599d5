"""The report's reliability diagrams."""

from typing import NamedTuple

import polars as pl

from polars_calib.reporting import style
from polars_calib.reporting.classes import places_by_caption, worst_classes
from polars_calib.reporting.evidence import Evidence, buckets_of
from polars_calib.reporting.faults import Rates
from polars_calib.reporting.reliability import MOST_CLASSES, diagram

LONGEST_MARK_NAME = 30  # every mark of a diagram repeats it


class Figure(NamedTuple):
    caption: str
    note: str
    svg: str


def reliability_figure(evidence: Evidence, buckets: pl.DataFrame, caption: str, note: str, colour: int) -> Figure:
    spec = diagram(
        evidence, {("", caption[:LONGEST_MARK_NAME]): buckets}, evidence.rare, colour=style.colour_of(colour)
    )
    return Figure(caption, note, style.svg(spec))


def overall_figure(evidence: Evidence, forecaster: int, caption: str, model: int) -> Figure:
    buckets = buckets_of(evidence.overall, 0, forecaster)
    return reliability_figure(evidence, buckets, caption, str(Rates.of(buckets)), model)


def class_figures(evidence: Evidence, model: int) -> list[Figure]:
    scoring = evidence.scoring
    worst = worst_classes(scoring.forecasts, evidence.overall.result, MOST_CLASSES + (not scoring.sums_classes), model)
    places = places_by_caption(scoring, model, worst)
    return [overall_figure(evidence, place, caption, model) for caption, place in places.items()]
