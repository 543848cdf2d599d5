"""Commands that write the rows again, with new or changed columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click
import polars as pl

from polars_calib.cli import files, options, terminal
from polars_calib.execution.partitions import Partitions
from polars_calib.execution.sources import Local, Source, now
from polars_calib.fitting.curves import PARAMETERS
from polars_calib.fitting.fit import Fit, read_fit
from polars_calib.inputs.columns import dtype_of
from polars_calib.namespace import Calib
from polars_calib.raking.margins import KINDS, Margin
from polars_calib.raking.rake import Rake

rows_to_rows = options.together(options.source, click.argument("output"), options.partition_by)


def _save(fit: Fit, path: str | None) -> None:
    if path:
        fit.write_parquet(path)


def _names(fixed: Sequence[str], rows: files.Input) -> list[str]:
    """The spellings that a targets file should follow: those typed on the command line, then the data's."""
    typed = {name.casefold() for name in fixed}
    return [*fixed, *(name for name in rows.columns if name.casefold() not in typed)]


def _key_types(tables: Sequence[files.TargetFile], keys: Sequence[str]) -> dict[str, pl.DataType | None]:
    return dict.fromkeys(keys) | {name: dtype for table in tables for name, dtype in table.key_types(keys).items()}


@click.command()
@rows_to_rows
@click.option(
    "--target",
    multiple=True,
    metavar="CLASS=VALUE",
    callback=options.named_numbers,
    help="One class's target. Repeat for several.",
)
@click.option(
    "--targets",
    multiple=True,
    metavar="FILE",
    help="Keys and targets. Repeat for several margins, each by the --by keys that it has.",
)
@options.by
@options.weight
@click.option("--classes", multiple=True, metavar="COLUMN", help="Each class column, if only some have a target.")
@click.option("--kind", type=click.Choice(KINDS), default="shares", show_default=True)
@options.suffix
@options.unmatched
@click.option("--floor", type=click.FloatRange(0, 0.5), default=0.0, help="Lift probabilities to this value first.")
@click.option("--steps", type=click.IntRange(1), help="Run exactly this many plain IPF steps.")
@options.tol
@click.option("--reconcile", is_flag=True, help="Shift later margins to agree with the first.")
@options.save_fit
def rake(
    source: str,
    scheduler: str | None,
    output: str,
    partition_by: Sequence[str],
    target: dict[str, float],
    targets: Sequence[str],
    by: Sequence[str],
    classes: Sequence[str],
    save_fit: str | None,
    **given: Any,
) -> None:
    """Shift class probabilities until they meet known totals.

    \b
    Example:
      polars-calib rake in.parquet out.parquet --targets county.csv --by county
    """
    if bool(target) == bool(targets):
        raise click.UsageError("Give the targets with either --target or --targets.")
    files.check_rows_output(output, partition_by, scheduler)
    options.require_apart(save_fit, source, output, *targets)
    given_rows = files.Input(source, scheduler)
    tables = [files.TargetFile(path, _names(by, given_rows)) for path in targets]
    named = [*target, *classes, *(name for table in tables for name in table.columns if name not in by)]
    data = given_rows.scan([*named, given["weight"]], _key_types(tables, by), output)
    rows: Source = data if isinstance(data, Partitions) else Local(data)
    for name in named:
        dtype_of(rows.schema, name, "class")
    shared = [name for name in by if not any(name in table.columns for table in tables)]
    margins = [Margin(table.read(by, rows.schema), [name for name in by if name in table.columns]) for table in tables]
    request = Rake(rows.schema, margins or target, by=shared, classes=classes or None, **given)
    with terminal.progress():
        fit, shifting = now(partial(request.fit, rows))
        files.write_rows(
            rows.transform(lambda: shifting, request.outputs),
            output,
            partition_by,
            source,
            partial(_save, fit, save_fit),
        )
    terminal.show_rake(fit)


@click.command()
@options.forecasts
@click.argument("output", required=False)
@options.classes
@click.option("--method", type=click.Choice(list(PARAMETERS)), required=True)
@options.save_fit
@options.suffix
@options.partition_by
def recalibrate(
    output: str | None, save_fit: str | None, suffix: str, partition_by: Sequence[str], **given: Any
) -> None:
    """Learn a recalibration from outcomes, and store or apply it.

    \b
    Example:
      polars-calib recalibrate past.parquet --forecast p --outcome won \\
        --method isotonic --save-fit fit.parquet
    """
    if not (output or save_fit):
        raise click.UsageError("Give an OUTPUT for the recalibrated rows, --save-fit, or both.")
    if output:
        files.check_rows_output(output, partition_by, given["scheduler"])
    options.require_apart(save_fit, given["source"], output)
    data, arguments = options.load_forecasts(given, output)
    calib: Calib[Any] = Calib(data)
    with terminal.progress():
        fit = calib.fit_recalibration(**arguments)
        if output:
            files.write_rows(
                calib.apply(fit, suffix=suffix), output, partition_by, given["source"], partial(_save, fit, save_fit)
            )
        else:
            _save(fit, save_fit)
    terminal.show(fit.diagnostics if fit.method == "isotonic" else fit.table, fit.by)


@click.command()
@rows_to_rows
@click.option("--fit", "fit_path", required=True, metavar="FILE", help="A fit stored with --save-fit.")
@options.suffix
@options.unmatched
def apply(
    source: str, scheduler: str | None, output: str, partition_by: Sequence[str], fit_path: str, **given: Any
) -> None:
    """Apply a stored rake or recalibration.

    \b
    Example:
      polars-calib apply today.parquet out.parquet --fit fit.parquet
    """
    files.check_rows_output(output, partition_by, scheduler)
    options.require_apart(fit_path, output)
    fit = read_fit(fit_path)
    data: Any = files.Input(source, scheduler).scan(
        fit.columns, {name: fit.table[name].dtype for name in fit.by}, output
    )
    with terminal.progress():
        files.write_rows(Calib(data).apply(fit, **given), output, partition_by, source)


@click.command()
@rows_to_rows
@click.option(
    "--margins",
    "--margin",
    "--targets",
    multiple=True,
    required=True,
    metavar="FILE",
    help="Keys and a `total` column. Repeat for several margins.",
)
@click.option("--weight", metavar="COLUMN", help="Design weights to start from.")
@click.option("--bounds", type=(float, float), metavar="LOW HIGH", help="Limits on new weight / old weight.")
@click.option("--alias", default="calibrated_weight", show_default=True, help="The new column's name.")
@options.tol
def weights(
    source: str, scheduler: str | None, output: str, partition_by: Sequence[str], margins: Sequence[str], **given: Any
) -> None:
    """Calibrate row weights to population totals.

    \b
    Example:
      polars-calib weights poll.csv out.csv --margins age.csv --margins sex.csv
    """
    files.check_rows_output(output, partition_by, scheduler)
    given_rows = files.Input(source, scheduler)
    tables = [files.TargetFile(path, _names(["total"], given_rows)) for path in margins]
    for path, table in zip(margins, tables, strict=True):
        dtype_of(dict.fromkeys(table.columns, pl.Null()), "total", "target", path)
    keys = [name for table in tables for name in table.columns if name != "total"]
    data: Any = given_rows.scan([given["weight"]], _key_types(tables, keys), output)
    frames = [table.read(keys, files.schema_of(data)) for table in tables]
    with terminal.progress():
        files.write_rows(Calib(data).rake_weights(frames, **given), output, partition_by, source)
