"""`--fail-above`: which scores break their limits, and whether noise could explain that."""

from collections.abc import Callable, Mapping
from typing import Any

import click
import polars as pl

from polars_calib import Isotonic
from polars_calib.cli import terminal
from polars_calib.frames import select
from polars_calib.key_text import describe
from polars_calib.text import listing

FAILED = 3
CONFIDENCE = 0.99  # stricter than usual, since a gate tests many groups, and does so every day
FEW_ROWS = 4  # of scores, beyond which the default confidence rises with their number
_CONTEXT = ("n", "n_missing", "base_rate", "mean_forecast", "brier", "log_loss", "calibration")
_NOISY = ("calibration", "calibration_index", "ece")
_NOISE_ADVICE = "Small groups fail by chance alone. To allow for that, use --fail-above calibration_lower=LIMIT."


def needs_intervals(limits: Mapping[str, float]) -> bool:
    return any(name.endswith(("_lower", "_upper", "_debiased", "_p_value")) for name in limits)


def unprinted_columns(measures: list[str], limits: Mapping[str, float]) -> list[str]:
    """The columns not to print if only the gate asked for intervals, since they would bury its answer."""
    shown = {*_CONTEXT, *limits}
    if "calibration_lower" in limits:
        shown.add("calibration_p_value")
    return [name for name in measures if name not in shown]


def require_columns(limits: Mapping[str, float], measures: list[str]) -> None:
    unknown = [name for name in limits if name not in measures]
    if unknown:
        raise click.UsageError(f"--fail-above cannot test {listing(unknown)}. The columns are {listing(measures, 40)}.")


def require_testable(limits: Mapping[str, float], measures: list[str], arguments: Mapping[str, Any]) -> None:
    require_columns(limits, measures)
    if "calibration_p_value" in limits:
        raise click.UsageError(
            "A fault makes calibration_p_value small, so --fail-above would pass the faulty groups. "
            "Use --fail-above calibration_lower=0."
        )
    if "calibration_lower" not in limits:
        return
    if isinstance(arguments.get("buckets"), Isotonic):
        raise click.UsageError("Isotonic buckets give no calibration_lower. Leave --buckets out.")
    if arguments.get("cluster") and arguments["rule"] == "log":
        raise click.UsageError("With --cluster, only the Brier score has a calibration_lower. Leave --rule out.")
    if isinstance(arguments["forecast"], Mapping) and not (arguments["per_class"] or arguments["top_label"]):
        raise click.UsageError("A summed multiclass score has no calibration_lower. Add --per-class or --top-label.")


def passes(
    table: pl.DataFrame,
    labels: list[str],
    limits: Mapping[str, float],
    with_intervals: Callable[[], pl.DataFrame] | None = None,
) -> bool:
    """Name each breach on stderr. `with_intervals` may read the rows again, so it waits for a breach that needs it."""
    if table.is_empty():
        for name in limits:
            terminal.complain(f"Failed: there are no rows, so {name} is unknown.")
        return not limits
    breaches = {name: _breaches(table, name, limit) for name, limit in limits.items()}
    keys = select(table, labels)
    for name, rows in breaches.items():
        by_chance = pl.Series([False] * table.height)
        if with_intervals and name in _NOISY and rows["value"].is_not_null().any():
            by_chance = with_intervals().select(_within_noise(name, limits[name])).to_series()
        _report(rows.with_columns(by_chance=by_chance.gather(rows["row"])), keys, name, limits[name])
    return all(rows.is_empty() for rows in breaches.values())


def passes_test(table: pl.DataFrame, labels: list[str], limits: Mapping[str, float], confidence: float) -> bool:
    """A limit of 0 allows no fault, so the calibration test counts too. It finds those that sparse buckets hide."""
    if limits.get("calibration_lower") != 0:
        return True
    level = ((1 - confidence) / 2) ** 2  # squared, since a small group's p-value is only rough this far out
    is_not_named_yet = pl.col("calibration_lower") == 0
    rows = table.select("calibration_lower", "calibration_p_value").with_row_index("row")
    failed = rows.filter(is_not_named_yet, pl.col("calibration_p_value") < level).sort("calibration_p_value", "row")
    keys = select(table, labels)
    failures = [
        f"calibration_p_value is {p_value:.3g}, below {level:.3g}, in {describe(keys, [row])}."
        for row, _, p_value in failed.head(terminal.MOST_ROWS).iter_rows()
    ]
    _complain_of(failures, failed.height)
    return failed.is_empty()


def confidence_for(scores: int) -> float:
    """Bonferroni's bound."""
    return 1 - (1 - CONFIDENCE) * FEW_ROWS / max(scores, FEW_ROWS)


def allowing_for_many(
    table: pl.DataFrame, limits: Mapping[str, float], scored_at: Callable[[float], pl.DataFrame]
) -> pl.DataFrame:
    """Among many scores, some lower end is over its limit by chance. It then gives way to a stricter one."""
    breached = [name for name in limits if name.endswith("_lower") and _breaches(table, name, limits[name]).height]
    if table.height <= FEW_ROWS or not breached:
        return table
    confidence = confidence_for(table.height)
    print(f"To allow for {table.height:,} scores, the gate judges {listing(breached)} at {confidence:.8g} confidence.")
    return table.with_columns(scored_at(confidence).select(breached))


def segments_pass(
    findings: pl.DataFrame,
    labels: list[str],
    limits: Mapping[str, float],
    *,
    far_off: pl.DataFrame,
    scores: pl.DataFrame,
) -> bool:
    unscored = scores.filter(pl.col("brier").is_null())["forecast"]
    for name in unscored:
        terminal.complain(f"Failed: no row has a forecast {name!r}, an outcome and a weight, so nothing was searched.")
    for row in far_off.iter_rows(named=True):
        where = ", ".join(f"{name}={row[name]!r}" for name in labels if row[name] is not None)
        terminal.complain(f"Failed: observed over expected is {row['ratio']:.3g}, surely past the limit, for {where}.")
    within_limits = findings.is_empty() or passes(findings, labels, limits)
    return within_limits and unscored.is_empty() and far_off.is_empty()


def _breaches(table: pl.DataFrame, name: str, limit: float) -> pl.DataFrame:
    value = pl.col(name).cast(pl.Float64).fill_nan(None)
    if name == "calibration_lower":  # one row has no interval, and proves no fault unless it was certain and wrong
        one_row = pl.col("uncertainty_lower").is_null() & pl.col("calibration_p_value").is_not_null()
        value = pl.when(one_row, pl.col("calibration").is_finite()).then(0.0).otherwise(value)
    rows = table.select(value=value).with_row_index("row").filter(~(pl.col("value") <= limit).fill_null(False))
    return rows.sort("value", descending=True, nulls_last=True, maintain_order=True)


def _within_noise(name: str, limit: float) -> pl.Expr:
    lower = pl.col("calibration_lower")
    no_evidence = (lower.fill_null(0) == 0) & (pl.col("calibration_p_value") > 1 - CONFIDENCE)
    if name == "ece":
        return no_evidence
    return (lower * pl.col(name) / pl.col("calibration") <= limit).fill_null(no_evidence)


def _report(rows: pl.DataFrame, keys: pl.DataFrame, name: str, limit: float) -> None:
    failures = []
    for row, value, by_chance in rows.head(terminal.MOST_ROWS).iter_rows():
        found = "unknown" if value is None else f"{value:.6g}, above {limit:g},"
        remark = " That is within noise." if by_chance else ""
        failures.append(f"{name} is {found} in {describe(keys, [row])}.{remark}")
    _complain_of(failures, rows.height)
    if rows["by_chance"].any():
        terminal.complain(_NOISE_ADVICE)


def _complain_of(failures: list[str], count: int) -> None:
    for failure in failures:
        terminal.complain(f"Failed: {failure}")
    if count > len(failures):
        terminal.complain(f"Failed: {count - len(failures):,} more rows.")
