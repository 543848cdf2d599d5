"""Commands that give a small table or a report."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import click
import polars as pl

from polars_calib import Calib, InputError
from polars_calib.cli import gate, options, paths, terminal
from polars_calib.cli.conditions import Condition
from polars_calib.cli.forecasts import load_forecasts
from polars_calib.cli.reading import Data, Input, has_rows_where, schema_of
from polars_calib.cli.targets import key_types, take_weight_margins
from polars_calib.cli.usage import Command
from polars_calib.cli.writing import write_summary
from polars_calib.frames import literal, select

SUMS_FOR_ROLLUP = ["weight", "event_weight", "forecast_sum", "brier_sum", "log_loss_sum", "n_missing", "group_n"]


def _moments(columns: Sequence[str], keys: Sequence[str]) -> list[str]:
    """The further sums that a bucket table keeps for intervals."""
    return [name for name in columns if name.startswith("moment_") and name not in keys]


_SCORED_AS_SEARCHED = ["forecast", "outcome", "weight", "trials", "positive"]


def _deliver(
    result: pl.DataFrame | pl.LazyFrame, output: str | None, *, labels: list[str], unprinted: Sequence[str] = ()
) -> pl.DataFrame:
    with terminal.progress():
        table = result.lazy().collect()
    if output:
        write_summary(table, output)
    else:
        printed = [name for name in table.columns if name not in unprinted]
        terminal.show(select(table, printed), labels)
    return table


@click.command(cls=Command)
@options.scoring
@options.cluster
@options.output
@options.fail_above("calibration_lower allows for noise.")
def score(output: str | None, fail_above: dict[str, float], **given: Any) -> None:
    """Score forecasts, and split the score into its parts.

    \b
    Example:
      polars-calib score games.csv --forecast p --outcome won --by season
    """
    data, arguments = load_forecasts(given)
    given_confidence = arguments.get("confidence")
    chooses_confidence = gate.needs_intervals(fail_above) and given_confidence is None
    if chooses_confidence:
        arguments["confidence"] = gate.CONFIDENCE
    with terminal.progress():  # a cluster does the work at once
        result = Calib(data).score(**arguments)
    labels = [*given["by"], "forecast"]
    measures = result.collect_schema().names()[len(labels) :]
    gate.require_testable(fail_above, measures, arguments)
    unprinted = gate.unprinted_columns(measures, fail_above) if chooses_confidence else []
    table = _deliver(result, output, labels=labels, unprinted=unprinted)

    def scored_again(confidence: float) -> pl.DataFrame:
        changed: dict[str, Any] = {**arguments, "confidence": confidence}
        with terminal.progress():
            return Calib(data).score(**changed).lazy().collect()

    @cache
    def with_intervals() -> pl.DataFrame:
        return table if "confidence" in arguments else scored_again(gate.CONFIDENCE)

    judged = gate.allowing_for_many(table, fail_above, scored_again) if chooses_confidence else table
    confidence = given_confidence or gate.confidence_for(table.height)
    is_within_limits = gate.passes(judged, labels, fail_above, with_intervals)
    passes_test = gate.passes_test(judged, labels, fail_above, confidence)
    if not (is_within_limits and passes_test):
        raise click.exceptions.Exit(gate.FAILED)


@click.command(cls=Command)
@options.scoring
@options.output
def buckets(output: str | None, **given: Any) -> None:
    """List each bucket's forecasts and observed rate.

    \b
    Example:
      polars-calib buckets games.csv --forecast p --outcome won -o day1.parquet
    """
    data, arguments = load_forecasts(given)
    with terminal.progress():
        result = Calib(data).buckets(**arguments)
    labels = [*given["by"], "forecast", "lower", "upper"]
    moments = _moments(result.collect_schema().names(), given["by"])
    _deliver(result, output, labels=labels, unprinted=[*SUMS_FOR_ROLLUP, "layout", *moments])


@click.command(cls=Command)
@options.source
@options.by
@click.option("--confidence", type=options.LEVEL, help="Add intervals. The tables need to be made with it too.")
@options.output
def rollup(
    source: str,
    scheduler: str | None,
    where: Condition | None,
    by: tuple[str, ...],
    confidence: float | None,
    output: str | None,
) -> None:
    """Score stored bucket tables as if they were their rows.

    \b
    Example:
      polars-calib rollup 'day*.parquet' --by season
    """
    rows = Input(source=source, scheduler=scheduler, where=where)
    moments = _moments(rows.columns, by) if confidence else []
    data = rows.scan(numbers=["lower", "upper", "n", "events", *SUMS_FOR_ROLLUP, *moments], keys=dict.fromkeys(by))
    with terminal.progress():
        result = Calib(data).rollup(by=by, confidence=confidence)
    _deliver(result, output, labels=[*by, "forecast"])


@click.command(cls=Command)
@options.forecasts
@click.option("--baseline", required=True, metavar="COLUMN", help="The forecaster to beat.")
@options.vector
@options.cluster
@options.rule
@click.option("--confidence", type=options.LEVEL, default=0.95, show_default=True)
@options.output
@options.fail_above("lower=0 fails if a challenger is surely worse.")
def compare(output: str | None, fail_above: dict[str, float], **given: Any) -> None:
    """Test whether forecasters beat a baseline.

    \b
    Example:
      polars-calib compare games.csv --forecast new --baseline old --outcome won
    """
    data, arguments = load_forecasts(given)
    forecasters = arguments.pop("forecast")
    with terminal.progress():
        result = Calib(data).compare(forecasters, **arguments)
    labels = [*given["by"], "forecast"]
    gate.require_columns(fail_above, result.collect_schema().names()[len(labels) :])
    if not gate.passes(_deliver(result, output, labels=labels), labels, fail_above):
        raise click.exceptions.Exit(gate.FAILED)


@click.command(cls=Command)
@options.searching
@options.output
@options.fail_above("No finding is a pass.")
@click.option(
    "--fail-off-by",
    type=float,
    metavar="RATIO",
    help="Exit with 3 if a segment's ratio is surely above this, such as 1.2, or surely below 1 over it.",
)
def segments(output: str | None, fail_above: dict[str, float], fail_off_by: float | None, **given: Any) -> None:
    """Search features and their pairs for forecasts that are off.

    \b
    Example:
      polars-calib segments log.parquet --forecast p --outcome click \\
        --feature country --feature device
    """
    if fail_off_by is not None and not fail_off_by >= 1:
        raise click.UsageError("--fail-off-by must be a number of 1 or more.")
    data, arguments = load_forecasts(given | {"by": []})
    del arguments["by"]
    with terminal.progress():
        result = Calib(data).segments(**arguments)
    labels = ["forecast", *given["features"]]
    gate.require_columns(fail_above, result.collect_schema().names()[len(labels) :])
    with terminal.progress():
        findings = result.lazy().collect()
    if output or findings.height:
        _deliver(findings, output, labels=labels)
    else:
        print("No segment's forecasts are evidently too high or too low.")
    if fail_above or fail_off_by is not None:
        far_off = findings.clear()
        if fail_off_by is not None:
            far_off = Calib(data).segments(**arguments, off_by=fail_off_by).lazy().collect()
        scored = {name: arguments[name] for name in _SCORED_AS_SEARCHED if name in arguments}
        scores = Calib(data).score(**scored).lazy().collect()  # without rows there are no findings either
        if not gate.segments_pass(findings, labels, fail_above, far_off=far_off, scores=scores):
            raise click.exceptions.Exit(gate.FAILED)


@click.command(cls=Command)
@options.source
@click.option(
    "--value",
    "--values",
    "values",
    multiple=True,
    required=True,
    metavar="COLUMN",
    help="Numbers give a mean, and text a share for each answer. Repeat for several.",
)
@click.option("--coded", is_flag=True, help="Numbers in the --value columns are codes of answers, so give shares.")
@options.by
@click.option("--weight", metavar="COLUMN", help="The weights or, with --margins, the design weights.")
@click.option("--strata", multiple=True, metavar="COLUMN", help="The strata in which the sample was drawn.")
@click.option("--cluster", multiple=True, metavar="COLUMN", help="The clusters that were drawn within each stratum.")
@options.margins
@click.option("--rake-by", multiple=True, metavar="COLUMN", help="Groups, such as waves, to rake on their own.")
@click.option("--whole-sample", is_flag=True, help="The rows that meet --where are the whole sample, not a subgroup.")
@click.option("--confidence", type=options.LEVEL, default=0.95, show_default=True)
@options.output
def estimate(source: str, scheduler: str | None, where: Condition | None, output: str | None, **given: Any) -> None:
    """Estimate means and shares from a survey, with standard errors.

    \b
    Example:
      polars-calib estimate poll.csv --value vote --by sex --margins age.csv
    """
    is_whole_sample = given.pop("whole_sample")
    if where and not is_whole_sample:
        _require_no_design(given)
    rows = Input(source=source, scheduler=scheduler, where=where)
    files = take_weight_margins(given, rows.columns)
    is_coded = given.pop("coded")
    types = {name: _type_of_value(rows, name, is_coded=is_coded) for name in given["values"] if name != given["weight"]}
    answers = {name: dtype for name, dtype in types.items() if dtype is not None}
    numbers = [name for name in [*given["values"], given["weight"]] if name not in (None, *answers)]
    keys = key_types(files, [*given["by"], *given["strata"], *given["cluster"], *given["rake_by"], *answers])
    data = rows.scan(numbers=numbers, keys=keys | {name: keys.get(name) or dtype for name, dtype in answers.items()})
    margins = [file.margin(schema_of(data)) for file in files]
    if is_coded:
        given["values"] = [_as_answers(data, name) for name in given["values"]]
    with terminal.progress() as warnings:
        result = Calib(data).estimate(**given, margins=margins or None)
    _deliver(result, output, labels=[*given["by"], "column"])
    terminal.show_lines(warnings)


def _as_answers(data: Data, name: str) -> pl.Expr:
    if schema_of(data).get(name, pl.Null()).is_float() and has_rows_where(data, literal(name).is_nan()):
        raise InputError(f"Column {name!r} has NaN, which is no answer. A missing value must be null, not NaN.")
    return literal(name).cast(pl.String)


def _type_of_value(rows: Input, name: str, *, is_coded: bool) -> pl.DataType | None:
    """How to read a CSV column whose answers get shares, or None for numbers that get a mean."""
    if rows.holds_truth_values(name):
        return pl.Boolean()
    if rows.holds_text(name):
        return pl.String()
    return pl.Int64() if is_coded else None


def _require_no_design(given: dict[str, Any]) -> None:
    """A subgroup would be weighted to the whole population, or lose the clusters that have none of its rows."""
    for name in ("margins", "strata", "cluster"):
        if given[name]:
            raise click.UsageError(
                f"--{name} describes the whole sample, but --where leaves rows out. To estimate for a subgroup, use "
                "--by instead. If the rows that are left are the whole sample, such as one wave, add --whole-sample."
            )


@click.command("rank-flips", cls=Command)
@options.source
@click.option("--before", multiple=True, required=True, metavar="COLUMN")
@click.option("--after", multiple=True, required=True, metavar="COLUMN")
@options.by
@click.option("--top", type=click.IntRange(1), help="Also count how many of this many highest rows were replaced.")
@options.output
def rank_flips(source: str, scheduler: str | None, where: Condition | None, output: str | None, **given: Any) -> None:
    """Count the pairs of rows that changed order.

    \b
    Example:
      polars-calib rank-flips raked.parquet --before p --after p_raked
    """
    rows = Input(source=source, scheduler=scheduler, where=where)
    data = rows.scan(numbers=[*given["before"], *given["after"]], keys=dict.fromkeys(given["by"]))
    with terminal.progress():
        result = Calib(data).rank_flips(**given)
    _deliver(result, output, labels=[*given["by"], "column"])


@click.command(cls=Command)
@options.scoring
@options.cluster
@click.option(
    "--output", "-o", "path", required=True, metavar="FILE", type=paths.WRITTEN, help="The HTML file to write."
)
@click.option("--time", metavar="COLUMN", help="Dates, times or integer periods, to show when a change began.")
@click.option("--every", metavar="LENGTH", help="The length of a period, such as 1d, 1w or 7.")
@click.option(
    "--feature", "features", multiple=True, metavar="COLUMN", help="Search it for faults. Repeat for several."
)
@click.option("--title", help="The report's heading.")
def report(**given: Any) -> None:
    """Write an HTML report that opens offline.

    \b
    Example:
      polars-calib report games.csv --forecast p --outcome won -o report.html
    """
    data, arguments = load_forecasts(given)
    with terminal.progress():
        Calib(data).report(**arguments)
    print(f"Wrote {terminal.cell(given['path'])}")


COMMANDS = [score, buckets, rollup, compare, segments, estimate, rank_flips, report]
