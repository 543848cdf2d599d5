"""Commands that write the rows again, with new or changed columns."""

from collections.abc import Sequence
from typing import Any

import click
import polars as pl

from polars_calib import Calib, Fit, Margin, read_fit
from polars_calib.cli import options, paths, terminal
from polars_calib.cli.columns import require_column
from polars_calib.cli.forecasts import load_forecasts
from polars_calib.cli.reading import Input, TargetFile, schema_of
from polars_calib.cli.usage import Command
from polars_calib.cli.writing import RowsOutput, saving_fit

KINDS = ["shares", "totals", "ratios"]
METHODS = ["isotonic", "logistic", "beta", "temperature"]

rows_to_rows = options.together(
    options.source, click.argument("output", type=paths.ROWS_WRITTEN), options.partition_by, options.overwrite
)


def _take_output(given: dict[str, Any]) -> RowsOutput:
    """Remove the options that say where rows go, and give them as one object."""
    return RowsOutput(
        path=given.pop("output"),
        partition_by=given.pop("partition_by"),
        overwrite=given.pop("overwrite"),
        source=given["source"],
        scheduler=given["scheduler"],
    )


def _take_input(given: dict[str, Any]) -> Input:
    return Input(source=given.pop("source"), scheduler=given.pop("scheduler"), where=given.pop("where"))


def _names(fixed: Sequence[str], rows: Input) -> list[str]:
    """The spellings that a targets file should follow: those typed on the command line, then the data's."""
    typed = {name.casefold() for name in fixed}
    return [*fixed, *(name for name in rows.columns if name.casefold() not in typed)]


def _key_types(tables: Sequence[TargetFile], keys: Sequence[str]) -> dict[str, pl.DataType | None]:
    """A Parquet file of targets says what type its keys have. The others take the data's."""
    types: dict[str, pl.DataType | None] = dict.fromkeys(keys)
    for table in tables:
        types |= table.key_types(keys)
    return types


def _weight_column(given: dict[str, Any]) -> list[str]:
    return [] if given["weight"] is None else [given["weight"]]


@click.command(cls=Command)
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
    type=paths.READ,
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
    rows = _take_input(given)
    tables = [TargetFile(path, _names(by, rows)) for path in targets]
    in_tables = [name for table in tables for name in table.columns]
    class_columns = [*target, *classes, *(name for name in in_tables if name not in by)]
    data = rows.scan_to_rewrite(
        numbers=[*class_columns, *_weight_column(given)],
        keys=_key_types(tables, by),
        changed=[] if given["suffix"] else class_columns,
        output=output.path,
    )
    schema = schema_of(data)
    for name in class_columns:
        require_column(schema, name, "class")

    shared_keys = [name for name in by if name not in in_tables]
    margins = []
    for table in tables:
        own_keys = [name for name in by if name in table.columns]
        margins.append(Margin(table.read(by, schema), by=own_keys))
    fits: list[Fit] = []
    with terminal.progress(), saving_fit(save_fit) as fit_path:

        def keep(fit: Fit) -> None:
            fits.append(fit)
            if fit_path:
                fit.write_parquet(fit_path)

        raked = Calib(data).rake(margins or target, by=shared_keys, classes=classes or None, on_fit=keep, **given)
        output.write(raked)
    terminal.show_rake(fits[0])


@click.command(cls=Command)
@options.forecasts
@click.argument("output", type=paths.ROWS_WRITTEN, required=False)
@options.classes
@click.option("--method", type=click.Choice(METHODS), required=True)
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
    fitting = {name: value for name, value in given.items() if name not in ("partition_by", "overwrite")}
    data, arguments = load_forecasts(fitting, output=path, suffix=suffix)
    calib = Calib(data)
    with terminal.progress(), saving_fit(save_fit) as fit_path:
        fit = calib.fit_recalibration(**arguments)
        if fit_path:
            fit.write_parquet(fit_path)
        if output:
            output.write(calib.apply(fit, suffix=suffix))
    if fit.method == "isotonic":
        terminal.show(fit.diagnostics, fit.by)  # its table has a row for each step of the curve
    else:
        terminal.show(fit.table, fit.by)


@click.command(cls=Command)
@rows_to_rows
@click.option("--fit", "fit_path", required=True, metavar="FILE", type=paths.READ, help="A fit stored with --save-fit.")
@options.suffix
@options.unmatched
def apply(fit_path: str, **given: Any) -> None:
    """Apply a stored rake or recalibration.

    \b
    Example:
      polars-calib apply today.parquet out.parquet --fit fit.parquet
    """
    output = _take_output(given)
    fit = read_fit(fit_path)
    data = _take_input(given).scan_to_rewrite(
        numbers=fit.columns,
        keys={name: fit.table[name].dtype for name in fit.by},
        changed=[] if given["suffix"] else fit.columns,
        output=output.path,
    )
    with terminal.progress():
        output.write(Calib(data).apply(fit, **given))


@click.command(cls=Command)
@rows_to_rows
@click.option(
    "--margins",
    "--margin",
    "--targets",
    multiple=True,
    required=True,
    metavar="FILE",
    type=paths.READ,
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
    tables = [TargetFile(path, _names(["total"], rows)) for path in margins]
    for path, table in zip(margins, tables, strict=True):
        require_column(table.columns, "total", "target", path)
    keys = [name for table in tables for name in table.columns if name != "total"]
    data = rows.scan_to_rewrite(
        numbers=_weight_column(given), keys=_key_types(tables, keys), changed=[], output=output.path
    )
    frames = [table.read(keys, schema_of(data)) for table in tables]
    with terminal.progress():
        output.write(Calib(data).rake_weights(frames, **given))


COMMANDS = [rake, recalibrate, apply, weights]
