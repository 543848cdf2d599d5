"""Commands that write the rows again, with new or changed columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_calib import Calib, Fit, Vector
from polars_calib.cli import fits, options, paths, terminal
from polars_calib.cli.columns import require_column
from polars_calib.cli.forecasts import load_forecasts
from polars_calib.cli.lost_zeros import require_zeros_kept
from polars_calib.cli.reading import Data, Input, schema_of
from polars_calib.cli.targets import TargetLayout, key_types, take_weight_margins
from polars_calib.cli.usage import Command
from polars_calib.cli.writing import RowsOutput, saving_fit
from polars_calib.storage.fits import changed_names

ALL_CLASSES = "*"
MOST_LISTED = 20_000
METHODS = ["isotonic", "logistic", "beta", "temperature", "vector"]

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


def _weight_column(given: dict[str, Any]) -> list[str]:
    return [] if given.get("weight") is None else [given["weight"]]


class _KeptFit:
    """An `on_fit` that keeps the fit for the summary, and stores it if there is a path."""

    fit: Fit

    def __init__(self, path: str | Path | None) -> None:
        self._path = path

    def __call__(self, fit: Fit) -> None:
        self.fit = fit
        if self._path:
            fit.write_parquet(self._path)


@contextmanager
def _keeping_fit(save_fit: str | None) -> Iterator[_KeptFit]:
    with saving_fit(save_fit) as fit_path:
        yield _KeptFit(fit_path)


def _take_classes(given: dict[str, Any], rows: Input) -> list[str]:
    """Make `classes` an argument. If it is one nested column, give the labels that it may have."""
    names, labels, logits = given["classes"], given.pop("vector_labels"), given.pop("logits")
    shape = rows.dtype_of(names[0]) if len(names) == 1 else None
    if shape is None or not shape.is_nested():
        if labels or logits:
            raise click.UsageError("--label and --logits need --classes to name one Array, List or Struct column.")
        given["classes"] = names or None
        return []
    given["classes"] = Vector(names[0], labels or None, logits=logits)
    if labels:
        return list(labels)
    if isinstance(shape, pl.Struct):
        return [field.name for field in shape.fields]
    return [str(place) for place in range(shape.size if isinstance(shape, pl.Array) else MOST_LISTED)]


def _take_rake(given: dict[str, Any], output: RowsOutput) -> tuple[Data, dict[str, Any]]:
    """Remove the options that say what to read, and give the rows and the arguments `targets` and `by`."""
    target, files, by, renamed = (given.pop(name) for name in ("target", "targets", "by", "key"))
    columns, long = given.pop("columns"), given.pop("long")
    if bool(target) == bool(files):
        raise click.UsageError("Give the targets with either --target or --targets.")
    if target and (renamed or columns or long):
        raise click.UsageError("--key, --columns and --long say how to read --targets, so they need that option.")
    rows = _take_input(given)
    keys = {name: name for name in by} | renamed
    classes = given.get("classes", ())
    labels = _take_classes(given, rows) if "classes" in given else []
    margins = TargetLayout(keys=keys, columns=columns, long=long, in_data=[*labels, *rows.columns]).open(files)
    class_columns = list(classes)
    if not labels:
        class_columns += [*target, *(name for margin in margins for name in margin.columns)]
    data = rows.scan_to_rewrite(
        numbers=[*class_columns, *_weight_column(given)],
        keys=key_types(margins, keys),
        changed=[] if given["suffix"] else class_columns,
        output=output.path,
    )
    schema = schema_of(data)
    for name in class_columns:
        require_column(schema, name, "class")
    shared_keys = [name for name in keys if not any(name in margin.keys for margin in margins)]
    targets = [margin.margin(schema) for margin in margins]
    if given["unmatched"] == "keep":
        for margin, read in zip(margins, targets, strict=True):
            assert isinstance(read.targets, pl.DataFrame)
            for ours, theirs in margin.keys.items():
                require_zeros_kept(data, read.targets[theirs].alias(ours))
    return data, {"targets": targets or target, "by": shared_keys}


@click.command(cls=Command)
@rows_to_rows
@options.class_targets
@options.weight
@click.option(
    "--classes",
    multiple=True,
    metavar="COLUMN",
    help="All the class columns, if only some have a target. Or one Array, List or Struct column.",
)
@options.vector
@click.option("--kind", type=click.Choice(options.KINDS), default="shares", show_default=True)
@options.suffix
@click.option(
    "--keep-order",
    is_flag=False,
    flag_value=ALL_CLASSES,
    metavar="[CLASS]",
    help="Keep the rows' order on this class within each group or, without a name, on every class.",
)
@options.skipping
@click.option("--floor", type=click.FloatRange(0, 0.5), default=0.0, help="Lift probabilities to this value first.")
@click.option("--steps", type=click.IntRange(1), help="Run exactly this many plain IPF steps.")
@options.tol
@click.option("--reconcile", is_flag=True, help="Shift later margins to agree with the first.")
@options.save_fit
def rake(save_fit: str | None, keep_order: str | None, **given: Any) -> None:
    """Shift class probabilities until they meet known totals.

    \b
    Example:
      polars-calib rake in.parquet out.parquet --targets county.csv --by county
    """
    output = _take_output(given)
    data, arguments = _take_rake(given, output)
    given["keep_order"] = keep_order == ALL_CLASSES or keep_order or False
    with terminal.progress() as warnings, _keeping_fit(save_fit) as kept:
        output.write(Calib(data).rake(**arguments, **given, on_fit=kept))
    terminal.show_rake(kept.fit)
    terminal.show_lines(warnings)


@click.command("exact-posterior", cls=Command)
@rows_to_rows
@options.class_targets
@options.suffix
@options.skipping
def exact_posterior(**given: Any) -> None:
    """Condition each row's probability on its group's exact number of events.

    \b
    Example:
      polars-calib exact-posterior in.parquet out.parquet \\
        --targets votes.csv --by block
    """
    output = _take_output(given)
    data, arguments = _take_rake(given, output)
    with terminal.progress() as warnings:
        output.write(Calib(data).exact_posterior(**arguments, **given))
    terminal.show_lines(warnings)


@click.command(cls=Command)
@options.source
@click.argument("output", type=paths.ROWS_WRITTEN, required=False)
@click.option(
    "--prior",
    multiple=True,
    required=True,
    metavar="CLASS=SHARE",
    callback=options.named_numbers,
    help="A class's share in the training data. Repeat for each.",
)
@click.option(
    "--classes", multiple=True, metavar="COLUMN", help="An Array, List or Struct column that holds the classes."
)
@options.vector
@options.by
@options.weight
@options.missing
@options.save_fit
@options.suffix
@options.partition_by
@options.overwrite
def shares(prior: dict[str, float], save_fit: str | None, suffix: str, **given: Any) -> None:
    """Estimate the classes' shares after a change in their balance.

    With an OUTPUT, the probabilities are also moved to those shares.

    \b
    Example:
      polars-calib shares today.parquet --prior cat=0.5 --prior dog=0.5
    """
    path = given["output"]
    output = _take_output(given) if path else None
    rows = _take_input(given)
    named = list(given["classes"]) or list(prior)
    _take_classes(given, rows)
    numbers, keys = [*named, *_weight_column(given)], dict.fromkeys(given["by"])
    if path:
        data = rows.scan_to_rewrite(numbers=numbers, keys=keys, changed=[] if suffix else named, output=path)
    else:
        data = rows.scan(numbers=numbers, keys=keys)
    fitting = {name: given[name] for name in ("by", "weight", "missing")}
    with terminal.progress() as warnings, _keeping_fit(save_fit) as kept:
        kept(Calib(data).fit_shares(given["classes"] or named, prior=prior, **fitting))
        skipped = list(warnings)
        if output:
            output.write(Calib(data).apply(kept.fit, suffix=suffix, missing=given["missing"]))
    terminal.show(kept.fit.shares().drop("target").rename({"before": "mean", "after": "share"}), ["group", "class"])
    terminal.show_lines(skipped)


@click.command(cls=Command)
@options.forecasts
@click.argument("output", type=paths.ROWS_WRITTEN, required=False)
@options.classes
@options.vector
@options.trials
@click.option("--method", type=click.Choice(METHODS), required=True)
@click.option("--floor", type=click.FloatRange(0, 0.5), default=0.0, help="Keep the results this far from 0 and 1.")
@click.option("--pool", is_flag=True, help="Pull small groups toward the overall curve, which new groups then get.")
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
@fits.rename
@options.skipping
def apply(fit_path: str, suffix: str, rename: tuple[str, ...], **given: Any) -> None:
    """Apply a stored rake, weighting or recalibration.

    \b
    Example:
      polars-calib apply today.parquet out.parquet --fit fit.parquet
    """
    output = _take_output(given)
    fit = fits.load_fit(fit_path, rename)
    data = _take_input(given).scan_to_rewrite(
        numbers=changed_names(fit),
        keys={name: fit.table[name].dtype for name in fit.by},
        changed=[] if suffix or fit.method == "weights" else fit.columns,
        output=output.path,
    )
    if given["unmatched"] == "keep" or fit.method not in ("rake", "weights"):  # a pooled curve takes any group
        for name in fit.by:
            require_zeros_kept(data, fit.table[name])
    with terminal.progress():
        skipped = Calib(data).count_skipped(fit, **given)  # first, since the output may replace the input
        output.write(Calib(data).apply(fit, suffix=suffix, **given))
    terminal.show_skipped(skipped)


@click.command(cls=Command)
@rows_to_rows
@options.margins
@options.by
@click.option("--weight", metavar="COLUMN", help="Design weights to start from.")
@click.option("--bounds", type=(float, float), metavar="LOW HIGH", help="Limits on new weight / old weight.")
@click.option("--trim", type=(float, float), metavar="LOW HIGH", help="Limits on a weight / its group's mean weight.")
@click.option("--alias", default="calibrated_weight", show_default=True, help="The new column's name.")
@options.tol
@options.save_fit
def weights(save_fit: str | None, **given: Any) -> None:
    """Calibrate row weights to population totals, and print the balance.

    \b
    Example:
      polars-calib weights poll.csv out.csv --margins age.csv --margins sex.csv
    """
    if not given["margins"]:
        raise click.UsageError("Missing option '--margins'.")
    output = _take_output(given)
    rows = _take_input(given)
    files = take_weight_margins(given, rows.columns)
    data = rows.scan_to_rewrite(
        numbers=_weight_column(given), keys=key_types(files, given["by"]), changed=[], output=output.path
    )
    margins = [file.margin(schema_of(data)) for file in files]
    with terminal.progress(), _keeping_fit(save_fit) as kept:
        output.write(Calib(data).rake_weights(margins, **given, on_fit=kept))
    terminal.show_weights(kept.fit)


COMMANDS = [rake, exact_posterior, shares, recalibrate, apply, weights]
