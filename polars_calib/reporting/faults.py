"""Each fault in plain ratios, with the call that would fix it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from polars_calib.inputs.columns import Column
from polars_calib.reporting.classes import TOP_FORECASTS, most_biased
from polars_calib.reporting.conditions import condition_code
from polars_calib.reporting.drift import Change
from polars_calib.reporting.evidence import Evidence, GroupedSums, buckets_of
from polars_calib.reporting.fixes import Fixes
from polars_calib.reporting.periods import Calendar, Periods
from polars_calib.reporting.wording import number, off_by, p_clause, percent
from polars_calib.streaming.passes import GROUP
from polars_calib.text import counted, printable

BANDS = 12  # in which a fault of no simple shape is looked for


class ForecastFault(NamedTuple):
    where: str
    what: str
    evidence: str
    fix: str  # empty if there is no line to show
    when: str = ""  # follows `where`, and is never broken across lines


class Rates(NamedTuple):
    forecast: float
    observed: float

    @classmethod
    def of(cls, buckets: pl.DataFrame) -> Rates:
        weight, expected, observed = buckets.select(pl.col("weight", "forecast_sum", "event_weight").sum()).row(0)
        return cls(expected / weight, observed / weight)

    def __str__(self) -> str:
        return f"{percent(self.forecast)} forecast, {percent(self.observed)} observed"


def sized(evidence: Evidence, bucket_sums: GroupedSums, verdict: dict[str, Any]) -> dict[str, Any]:
    """A verdict with its `size` in plain ratios, the `rates` behind that, and whether the fix must take `any_shape`."""
    if not verdict["evident"]:
        return verdict | {"size": None}
    forecasts = evidence.scoring.forecasts
    forecaster, fault = verdict["forecaster"], verdict["fault"]
    subject = TOP_FORECASTS if forecasts.top_label else "forecasts"
    if evidence.scoring.sums_classes:
        forecaster, subject = most_biased(forecasts, bucket_sums, verdict[GROUP], forecaster)
    buckets = buckets_of(bucket_sums, verdict[GROUP], forecaster)
    if evidence.scoring.sums_classes:
        telling, any_shape = {subject: buckets}, subject != TOP_FORECASTS
    else:
        fault = _borne_out(fault, buckets)
        telling = _telling_parts(fault, buckets, subject)
        any_shape = fault == "miscalibrated" or (evidence.scoring.per_class and forecasts.labels is not None)
    parts = {name: Rates.of(part) for name, part in telling.items()}
    size = ", and ".join(f"{name} are {off_by(*rates)}" for name, rates in parts.items())
    figures = "; ".join(f"{rates} for the {name}" if len(parts) > 1 else str(rates) for name, rates in parts.items())
    return verdict | {"fault": fault, "size": size, "rates": figures, "any_shape": any_shape}


def _halves(buckets: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The buckets above the mean forecast, and the others."""
    is_high = pl.col("forecast_sum") > Rates.of(buckets).forecast * pl.col("weight")
    return buckets.filter(is_high), buckets.filter(~is_high)


def _borne_out(fault: str, buckets: pl.DataFrame) -> str:
    """The test's name for a fault, unless the figures that would stand beside it say otherwise."""
    if not fault.endswith("confident"):
        return fault
    halves = [Rates.of(half) for half in _halves(buckets) if half.height]
    are_too_high = [half.forecast > half.observed for half in halves]
    if all(are_too_high):
        return "too high"
    if not any(are_too_high):
        return "too low"
    shown = "overconfident" if are_too_high[0] else "underconfident"
    return fault if fault == shown else "miscalibrated"


def _telling_parts(fault: str, buckets: pl.DataFrame, subject: str) -> dict[str, pl.DataFrame]:
    """The buckets in which a fault shows, by name. Forecasts that are too extreme may be right on average."""
    if fault == "miscalibrated":
        band = _worst_band(buckets)
        return {f"{subject} near {number(100 * Rates.of(band).forecast, 2)}%": band}
    if fault.startswith("too"):
        return {subject: buckets}
    high, low = _halves(buckets)
    return {f"high {subject}": high, "low ones": low}


def _worst_band(buckets: pl.DataFrame) -> pl.DataFrame:
    weight, expected = pl.col("weight"), pl.col("forecast_sum")
    banded = buckets.with_columns(band=((weight.cum_sum() - weight / 2) / weight.sum() * BANDS).floor())
    error = ((pl.col("event_weight").sum() - expected.sum()) ** 2 / weight.sum()).over("band")
    return banded.filter(error == error.max())


def overall_fault(row: dict[str, Any], fixes: Fixes, where: str) -> ForecastFault:
    """From a verdict and its `size`."""
    evidence = f"On average {row['rates']}"
    if row["by_test"]:
        evidence += f"; {p_clause(row['adjusted'])}"
    return ForecastFault(where, row["size"], evidence + ".", fixes.overall(any_shape=row["any_shape"]))


def infinite_fault(fixes: Fixes) -> ForecastFault:
    evidence = "At least one outcome had a forecast of exactly 0. A floor keeps forecasts away from 0 and 1."
    return ForecastFault("Overall", "something that was given no chance happened", evidence, fixes.floored())


def _distance_from_one(ratio: float) -> float:
    """Half is as far off as double."""
    return abs(math.log(ratio)) if ratio > 0 else math.inf


def change_fault(change: Change, calendar: Calendar, periods: Periods, subject: str, fixes: Fixes) -> ForecastFault:
    """Led by the side of the change that is further off. It always says how things stand now."""
    before, after = off_by(1, change.before), off_by(1, change.after)
    evidence = f"For the change, {p_clause(change.p_value)}."
    if _distance_from_one(change.before) > _distance_from_one(change.after):
        side, what = "Before", f"{subject} were {before}; since then they are {after}"
    else:
        side, what = "Since", f"{subject} are {after}"
        evidence = f"Until then they were {before}. {evidence}"
    where = f"{side} {calendar.prefix}".rstrip()
    fix = fixes.since(calendar, periods.starts[change.period])
    return ForecastFault(where, what, evidence, fix, when=periods.labels[change.period])


def is_exception(finding: dict[str, Any]) -> bool:
    """Whether a row of the search is a part of another finding that shows no fault itself."""
    lower, upper = finding["ratio_lower"], finding["ratio_upper"]
    return lower is not None and upper is not None and lower <= 1 <= upper


def without_repeated_fixes(faults: Sequence[ForecastFault]) -> list[ForecastFault]:
    """One call corrects all classes, so only the last of the faults that share it shows it."""
    last = {fault.fix: place for place, fault in enumerate(faults)}
    return [fault if last[fault.fix] == place else fault._replace(fix="") for place, fault in enumerate(faults)]


def finding_fault(finding: dict[str, Any], features: Sequence[Column], subject: str, fixes: Fixes) -> ForecastFault:
    """From a row of the search."""
    named = [feature for feature in features if finding[feature.name] is not None]
    rates = Rates(finding["mean_forecast"], finding["base_rate"])
    ends = " to ".join(number(finding[end]) for end in ("ratio_lower", "ratio_upper"))
    figures = f"{counted(finding['n'], 'forecast')}: {rates}. "
    figures += f"Observed over expected is {number(finding['ratio'])} ({ends})"
    evidence = f"{figures}; {p_clause(finding['p_value'])}."
    what = f"{subject} are {off_by(1, finding['ratio'])}"
    if not named:
        return ForecastFault("Across all segments", what, evidence, fixes.overall())
    where = ", ".join(printable(f"{feature.name} = {finding[feature.name]}") for feature in named)
    if is_exception(finding):  # a small p-value beside "within noise" would read as a fault
        return ForecastFault(f"Where {where}", f"{subject} are within noise", f"{figures}.", fix="")
    conditions = [condition_code(feature, finding[feature.name]) for feature in named]
    return ForecastFault(f"Where {where}", what, evidence, fixes.in_segment(conditions, named))
