"""Each fault in plain ratios, with the call that would fix it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from polars_calib.inputs.columns import Column
from polars_calib.reporting.classes import TOP_FORECASTS, most_biased
from polars_calib.reporting.conditions import condition_code
from polars_calib.reporting.drift import Change
from polars_calib.reporting.evidence import Cells, Evidence, buckets_of
from polars_calib.reporting.fixes import Fixes
from polars_calib.reporting.periods import Calendar, Periods
from polars_calib.reporting.wording import number, off_by, p_clause, percent
from polars_calib.streaming.passes import GROUP
from polars_calib.text import printable

BANDS = 12  # in which a fault of no simple shape is looked for


class Fault(NamedTuple):
    where: str
    what: str
    evidence: str
    fix: str
    when: str = ""  # follows `where`, and is never broken across lines


class Rates(NamedTuple):
    forecast: float
    observed: float

    @classmethod
    def of(cls, buckets: pl.DataFrame) -> "Rates":
        weight, expected, observed = buckets.select(pl.col("weight", "forecast_sum", "event_weight").sum()).row(0)
        return cls(expected / weight, observed / weight)

    def __str__(self) -> str:
        return f"{percent(self.forecast)} forecast, {percent(self.observed)} observed"


def sized(evidence: Evidence, cells: Cells, verdict: dict[str, Any]) -> dict[str, Any]:
    """A verdict with its `size` in plain ratios, the `rates` behind that, and whether the fix must take `any_shape`."""
    if not verdict["evident"]:
        return verdict | {"size": None}
    forecasts = evidence.scoring.forecasts
    forecaster, fault = verdict["forecaster"], verdict["fault"]
    subject = TOP_FORECASTS if forecasts.top_label else "forecasts"
    any_shape = fault == "miscalibrated" or (evidence.scoring.per_class and forecasts.labels is not None)
    if evidence.scoring.joint:
        forecaster, subject = most_biased(forecasts, cells, verdict[GROUP], forecaster)
        fault, any_shape = "too high or too low", subject != TOP_FORECASTS
    buckets = buckets_of(cells, verdict[GROUP], forecaster)
    parts = {name: Rates.of(part) for name, part in _telling_parts(fault, buckets, subject).items()}
    size = ", and ".join(f"{name} are {off_by(*rates)}" for name, rates in parts.items())
    return verdict | {"size": size, "rates": "; ".join(map(str, parts.values())), "any_shape": any_shape}


def _telling_parts(fault: str, buckets: pl.DataFrame, subject: str) -> dict[str, pl.DataFrame]:
    """The buckets in which a fault shows, by name. Forecasts that are too extreme may be right on average."""
    if fault == "miscalibrated":
        band = _worst_band(buckets)
        return {f"{subject} near {number(100 * Rates.of(band).forecast, 2)}%": band}
    is_high = pl.col("forecast_sum") > Rates.of(buckets).forecast * pl.col("weight")
    high, low = buckets.filter(is_high), buckets.filter(~is_high)
    if fault.startswith("too") or high.is_empty() or low.is_empty():
        return {subject: buckets}
    return {f"high {subject}": high, "low ones": low}


def _worst_band(buckets: pl.DataFrame) -> pl.DataFrame:
    weight, expected = pl.col("weight"), pl.col("forecast_sum")
    banded = buckets.with_columns(band=((weight.cum_sum() - weight / 2) / weight.sum() * BANDS).floor())
    error = ((pl.col("event_weight").sum() - expected.sum()) ** 2 / weight.sum()).over("band")
    return banded.filter(error == error.max())


def overall_fault(row: dict[str, Any], fixes: Fixes, where: str) -> Fault:
    """From a verdict and its `size`."""
    evidence = f"On average {row['rates']}"
    if row["by_test"]:
        evidence += f"; {p_clause(row['adjusted'])}"
    return Fault(where, row["size"], evidence + ".", fixes.overall(any_shape=row["any_shape"]))


def change_fault(change: Change, calendar: Calendar, periods: Periods, subject: str, fixes: Fixes) -> Fault:
    """On the side of the change that is further off."""
    before, after = off_by(1, change.before), off_by(1, change.after)
    where, what, other_side = "Since", f"{subject} are {after}", f"Until then they were {before}"
    if abs(change.before - 1) > abs(change.after - 1):
        where, what, other_side = "Before", f"{subject} were {before}", f"Since then they are {after}"
    evidence = f"{other_side}. For the change, {p_clause(change.p_value)}."
    fix = fixes.since(calendar, periods.starts[change.period])
    return Fault(where, what, evidence, fix, when=periods.labels[change.period])


def finding_fault(finding: dict[str, Any], features: Sequence[Column], subject: str, fixes: Fixes) -> Fault:
    """From a row of the search."""
    named = [feature for feature in features if finding[feature.name] is not None]
    rates = Rates(finding["mean_forecast"], finding["base_rate"])
    ends = " to ".join(number(finding[end]) for end in ("ratio_lower", "ratio_upper"))
    evidence = f"{finding['n']:,} forecasts: {rates}. Observed over expected is {number(finding['ratio'])} ({ends}); "
    evidence += f"{p_clause(finding['p_value'])}."
    what = f"{subject} are {off_by(1, finding['ratio'])}"
    if not named:
        return Fault("Across all segments", what, evidence, fixes.overall())
    where = ", ".join(printable(f"{feature.name} = {finding[feature.name]}") for feature in named)
    conditions = [condition_code(feature, finding[feature.name]) for feature in named]
    return Fault(f"Where {where}", what, evidence, fixes.in_segment(conditions, named))
