"""Commands that write the rows again, with new or changed columns."""

from collections.abc import Sequence
from typing import Any

import click
import polars as pl

from polars_calib import Calib, Fit, Margin, read_fit
from polars_calib.cli import files, options, terminal
from polars_calib.inputs.columns import dtype_of
from polars_calib.inputs.margins import KINDS
from polars_calib.recalibration.curves import PARAMETERS

rows_to_rows = options.together(options.source, click.argument("output"), options.partition_by, options.overwrite)


def _take_output(given: dict[str, Any]) -> files.RowsOutput:
    """Remove the options that say where rows go, and give them as one object."""
    return files.RowsOutput(
        path=given.pop("output"),
        partition_by=given.pop("partition_by"),
        overwrite=given.pop("overwrite"),
        source=given["source"],
        scheduler=given["scheduler"],
    )


def _take_input(given: dict[str, Any]) -> files.Input:
    return files.Input(given.pop("source"), given.pop("scheduler"))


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
    output = _take_output(given)
    options.require_apart(save_fit, output.source, output.path, *targets)
    rows = _take_input(given)
    tables = [files.TargetFile(path, _names(by, rows)) for path in targets]
    named = [*target, *classes, *(name for table in tables for name in table.columns if name not in by)]
    data: Any = rows.scan([*named, given["weight"]], _key_types(tables, by), output.path)
    schema = files.schema_of(data)
    for name in named:
        dtype_of(schema, name, "class")
    shared = [name for name in by if not any(name in table.columns for table in tables)]
    margins = [Margin(table.read(by, schema), [name for name in by if name in table.columns]) for table in tables]
    fits: list[Fit] = []
    with terminal.progress(), files.saving_fit(save_fit) as fit_path:

        def keep(fit: Fit) -> None:
            fits.append(fit)
            if fit_path:
                fit.write_parquet(fit_path)

        output.write(Calib(data).rake(margins or target, by=shared, classes=classes or None, on_fit=keep, **given))
    terminal.show_rake(fits[0])


@click.command()
@options.forecasts
@click.argument("output", required=False)
@options.classes
@click.option("--method", type=click.Choice(list(PARAMETERS)), required=True)
@options.save_fit
@options.suffix
@options.partition_by
@options.overwrite
def recalibrate(save_fit: str | None, suffix: str, **given: Any) -> None:
    """Learn a recalibration from outcomes, and store or apply it.

    \b
    Example:
      polars-calib recalibrate past.parquet --forecast p --outcome won \\
        --method isotonic --save-fit fit.parquet
    """
    path = given["output"]
    if not (path or save_fit):
        raise click.UsageError("Give an OUTPUT for the recalibrated rows, --save-fit, or both.")
    output = _take_output(given) if path else None
    options.require_apart(save_fit, given["source"], path)
    fitting = {name: value for name, value in given.items() if name not in ("partition_by", "overwrite")}
    data, arguments = options.load_forecasts(fitting, path)
    calib: Calib[Any] = Calib(data)
    with terminal.progress(), files.saving_fit(save_fit) as fit_path:
        fit = calib.fit_recalibration(**arguments)
        if fit_path:
            fit.write_parquet(fit_path)
        if output:
            output.write(calib.apply(fit, suffix=suffix))
    terminal.show(fit.diagnostics if fit.method == "isotonic" else fit.table, fit.by)


@click.command()
@rows_to_rows
@click.option("--fit", "fit_path", required=True, metavar="FILE", help="A fit stored with --save-fit.")
@options.suffix
@options.unmatched
def apply(fit_path: str, **given: Any) -> None:
    """Apply a stored rake or recalibration.

    \b
    Example:
      polars-calib apply today.parquet out.parquet --fit fit.parquet
    """
    output = _take_output(given)
    options.require_apart(fit_path, output.path)
    fit = read_fit(fit_path)
    data: Any = _take_input(given).scan(fit.columns, {name: fit.table[name].dtype for name in fit.by}, output.path)
    with terminal.progress():
        output.write(Calib(data).apply(fit, **given))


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
def weights(margins: Sequence[str], **given: Any) -> None:
    """Calibrate row weights to population totals.

    \b
    Example:
      polars-calib weights poll.csv out.csv --margins age.csv --margins sex.csv
    """
    output = _take_output(given)
    rows = _take_input(given)
    tables = [files.TargetFile(path, _names(["total"], rows)) for path in margins]
    for path, table in zip(margins, tables, strict=True):
        dtype_of(dict.fromkeys(table.columns, pl.Null()), "total", "target", path)
    keys = [name for table in tables for name in table.columns if name != "total"]
    data: Any = rows.scan([given["weight"]], _key_types(tables, keys), output.path)
    frames = [table.read(keys, files.schema_of(data)) for table in tables]
    with terminal.progress():
        output.write(Calib(data).rake_weights(frames, **given))
