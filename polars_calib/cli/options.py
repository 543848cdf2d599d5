"""Options that several commands share, and how their text becomes arguments."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from polars_calib import InputError
from polars_calib.cli import files
from polars_calib.inputs.columns import dtype_of
from polars_calib.scoring import schemes

SCHEMES = {name.lower(): scheme for name, scheme in schemes.SCHEMES.items()}


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _scheme(_: click.Context, __: click.Parameter, text: str | None) -> schemes.Scheme | None:
    if text is None:
        return None
    name, _colon, rest = text.partition(":")
    try:
        scheme = SCHEMES[name.lower().replace("-", "").replace("_", "")]
        numbers = [float(part) for part in rest.split(",")] if rest else []
        return scheme(numbers) if scheme is schemes.Edges else scheme(*numbers)
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    except (KeyError, TypeError, ValueError) as error:
        raise click.BadParameter(f"{text!r} is none of {_SCHEME_FORMS}.") from error


def _pairs(texts: Sequence[str], split: Callable[[str, str], tuple[str, str, str]]) -> dict[str, str]:
    parts = [split(text, "=") for text in texts]
    if not all(name and value for name, _, value in parts):
        raise click.BadParameter("write each as NAME=VALUE.")
    if len({name for name, *_ in parts}) < len(parts):
        raise click.BadParameter("a name is given twice.")
    return {name: value for name, _, value in parts}


def named_numbers(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, float]:
    try:
        pairs = _pairs(texts, str.rpartition).items()
        numbers = {name.strip(): float(value.strip().replace("%", "e-2")) for name, value in pairs}
        if not any(map(math.isnan, numbers.values())):
            return numbers
    except ValueError:
        pass
    raise click.BadParameter("each value must be a number, such as 0.25 or 25%.")


def _summary_path(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
    if path is not None and not files.format_of(path):
        raise click.BadParameter("the file's name must end in .parquet, .csv or .json.")
    return path


def require_apart(path: str | None, *others: str | None) -> None:
    """Refuse to write a fit or a report over a file that holds something else."""
    if path is not None and any(
        other is not None and Path(other).resolve() == Path(path).resolve() for other in others
    ):
        raise click.UsageError(f"{path} is named twice, and one of its uses would destroy the other.")


_SCHEME_FORMS = "nearest:0.01, uniform:10, edges:0,0.5,1, logodds:0.25, quantile:10, exact or isotonic"
LEVEL = click.FloatRange(0.01, 1, max_open=True)

source = together(
    click.argument("source", metavar="INPUT"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
)
by = click.option("--by", multiple=True, metavar="COLUMN", help="A group key. Repeat for several.")
weight = click.option("--weight", metavar="COLUMN", help="Row weights.")
rule = click.option("--rule", type=click.Choice(["brier", "log"]), default="brier", show_default=True)
tol = click.option(
    "--tol",
    type=click.FloatRange(1e-13, 0.5),
    default=1e-9,
    show_default=True,
    help="Largest relative gap to a target.",
)
output = click.option(
    "--output",
    "-o",
    metavar="FILE",
    callback=_summary_path,
    help="A .parquet, .csv or .json file. Without it, a table is printed.",
)
partition_by = click.option(
    "--partition-by", multiple=True, metavar="COLUMN", help="Write OUTPUT as Hive folders of this key."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an OUTPUT folder that another tool wrote.")
suffix = click.option("--suffix", default="", help="Write the results beside their columns instead of over them.")
save_fit = click.option("--save-fit", metavar="FILE", help="Store the fit, for `apply`.")
unmatched = click.option(
    "--unmatched",
    type=click.Choice(["raise", "keep"]),
    default="raise",
    show_default=True,
    help="What to do with groups that have no target or fit.",
)
forecasts = together(
    source,
    click.option(
        "--forecast",
        "--forecasts",
        multiple=True,
        metavar="COLUMN",
        help="Probabilities. Repeat for several forecasters.",
    ),
    click.option("--outcome", required=True, metavar="COLUMN", help="What happened: 0 or 1, or TRUE or FALSE."),
    click.option("--positive", metavar="LABEL", help="The outcome label that is the event."),
    by,
    weight,
)
classes = click.option(
    "--class",
    "labels",
    multiple=True,
    metavar="LABEL=COLUMN",
    callback=lambda _, __, texts: _pairs(texts, str.rpartition),
    help="Instead of --forecast: one class of a multiclass forecast.",
)
scoring = together(
    forecasts,
    classes,
    click.option("--per-class", is_flag=True, help="Score each class against the rest."),
    click.option("--trials", metavar="COLUMN", help="Counts, of which the outcome is the number of events."),
    click.option("--buckets", metavar="SCHEME", callback=_scheme, help=f"One of {_SCHEME_FORMS}."),
    rule,
    click.option("--confidence", type=LEVEL, help="The level of the intervals, such as 0.95."),
)


def load_forecasts(options: dict[str, Any], output: str | None = None) -> tuple[files.Data, dict[str, Any]]:
    """The input, and the options as keyword arguments of a scoring method."""
    options = {name: value for name, value in options.items() if value is not None}
    source, scheduler = options.pop("source"), options.pop("scheduler", None)
    forecast, labels, outcome = list(options["forecast"]), options.pop("labels", {}), options["outcome"]
    if bool(forecast) == bool(labels):
        raise click.UsageError("Name the probabilities with --forecast or, for a multiclass forecast, --class.")
    named = [*labels, *([options["positive"]] if "positive" in options else [])]
    as_text = not all(_is_number(label) for label in named)
    numbers = [
        *forecast,
        *labels.values(),
        None if as_text else outcome,
        *map(options.get, ["weight", "trials", "baseline"]),
    ]
    keys: dict[str, pl.DataType | None] = dict.fromkeys([*options["by"], *options.get("cluster", [])])
    data = files.Input(source, scheduler).scan(numbers, keys | ({outcome: pl.String()} if as_text else {}), output)
    dtype = dtype_of(files.schema_of(data), outcome, "outcome")
    options["forecast"] = forecast or {_label(label, dtype): column for label, column in labels.items()}
    if "positive" in options:
        options["positive"] = _label(options["positive"], dtype)
    return data, options


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdecimal()


def _label(text: str, dtype: pl.DataType) -> Any:
    if dtype == pl.Boolean and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return float(text) if (dtype.is_numeric() or dtype == pl.Boolean) and _is_number(text) else text
