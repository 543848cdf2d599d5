"""Options that several commands share, and how their text becomes arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import click
import polars as pl

from polars_calib import Edges, Exact, Graded, InputError, Isotonic, LogOdds, Nearest, Quantile, Uniform
from polars_calib.cli import paths
from polars_calib.cli.conditions import Condition
from polars_calib.cli.formats import format_of

KINDS = ["shares", "totals", "ratios"]
SCHEMES: dict[str, Any] = {
    scheme.__name__.lower(): scheme for scheme in (Graded, Nearest, Uniform, Edges, LogOdds, Quantile, Exact, Isotonic)
}


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _scheme(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    name, _colon, settings = text.partition(":")
    name = name.lower().replace("-", "").replace("_", "")
    try:
        scheme = SCHEMES[name]
        numbers = [float(part) for part in settings.split(",")] if settings else []
        if scheme is Edges:
            return scheme(numbers)
        return scheme(*numbers)
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    except (KeyError, TypeError, ValueError) as error:
        raise click.BadParameter(f"{text!r} is none of {_SCHEME_FORMS}.") from error


def _pairs(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, _equals, value = text.rpartition("=")
        if not name or not value:
            raise click.BadParameter("write each as NAME=VALUE.")
        if name in pairs:
            raise click.BadParameter("a name is given twice.")
        pairs[name] = value
    return pairs


def _renamings(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    """A name alone stands for itself."""
    return _pairs(context, parameter, [text if "=" in text else f"{text}={text}" for text in texts])


def named_numbers(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, float]:
    pairs = _pairs(context, parameter, texts)
    numbers = {name.strip(): _number(value) for name, value in pairs.items()}
    if len(numbers) < len(pairs):
        raise click.BadParameter("a name is given twice.")
    return numbers


def _number(text: str) -> float:
    complaint = "each value must be a number, such as 0.25 or 25%."
    try:
        number = float(text.strip().replace("%", "e-2"))
    except ValueError:
        raise click.BadParameter(complaint) from None
    if math.isnan(number):
        raise click.BadParameter(complaint)
    return number


def _condition(_: click.Context, __: click.Parameter, text: str | None) -> Condition | None:
    if text is None:
        return None
    try:
        return Condition.parse(text)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise click.BadParameter(f"{text!r} is not a SQL condition: {cause}") from error


def _summary_path(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
    if path is not None and not format_of(path):
        raise click.BadParameter("the file's name must end in .parquet, .csv or .json.")
    return path


_SCHEME_FORMS = "graded, nearest:0.01, uniform:10, edges:0,0.5,1, logodds:0.25, quantile:10, exact or isotonic"
LEVEL = click.FloatRange(0.01, 1, max_open=True)

source = together(
    click.argument("source", metavar="INPUT", type=paths.ROWS_READ),
    click.option(
        "--where",
        metavar="CONDITION",
        callback=_condition,
        help='Use only the rows that meet a SQL condition, such as "won != 0.5".',
    ),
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
    type=paths.WRITTEN,
    callback=_summary_path,
    help="A .parquet, .csv or .json file. Without it, a table is printed.",
)
partition_by = click.option(
    "--partition-by", multiple=True, metavar="COLUMN", help="Write OUTPUT as Hive folders of this key."
)
overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an OUTPUT folder that another tool wrote, or the INPUT in spite of --where.",
)
suffix = click.option("--suffix", default="", help="Write the results beside their columns instead of over them.")
save_fit = click.option("--save-fit", metavar="FILE", type=paths.WRITTEN, help="Store the fit, for `apply`.")


def _gap(name: str, what: str) -> Callable[[Any], Any]:
    choices = click.Choice(["raise", "keep"])
    return click.option(name, type=choices, default="raise", show_default=True, help=f"What to do with {what}.")


missing = _gap("--missing", "rows without a prediction, and empty targets")
skipping = together(
    _gap("--unmatched", "groups that have no target or fit"),
    missing,
    _gap("--unreachable", "targets that cannot be met"),
)
key = click.option(
    "--key",
    multiple=True,
    metavar="COLUMN=THEIRS",
    callback=_pairs,
    help="Like --by, for a key that the targets call by another name.",
)
columns = click.option(
    "--columns",
    "--column",
    multiple=True,
    metavar="[OURS=]THEIRS",
    callback=_renamings,
    help="A column or label of the targets to use, and what for. Repeat for several. The rest is ignored.",
)
class_targets = together(
    click.option(
        "--target",
        multiple=True,
        metavar="CLASS=VALUE",
        callback=named_numbers,
        help="One class's target. Repeat for several.",
    ),
    click.option(
        "--targets",
        multiple=True,
        metavar="FILE",
        type=paths.READ,
        help="Keys and targets. Repeat for several margins, each by the --by keys that it has.",
    ),
    by,
    key,
    columns,
    click.option(
        "--long", nargs=2, metavar="LABELS VALUES", help="The two columns of targets that have a row for each class."
    ),
)
margins = together(
    click.option(
        "--margins",
        "--margin",
        "--targets",
        multiple=True,
        metavar="FILE",
        type=paths.READ,
        help="Keys and a `total` column. Repeat for several margins.",
    ),
    click.option(
        "--columns",
        "--column",
        multiple=True,
        metavar="[total=]THEIRS",
        help="Another name of the totals. That file's keys are then the columns that the data has too.",
    ),
    click.option("--key", multiple=True, metavar="COLUMN=THEIRS", callback=_pairs, help="A margin's name for a key."),
    click.option("--kind", type=click.Choice(KINDS), default="totals", show_default=True),
    click.option(
        "--missing",
        type=click.Choice(["raise", "ignore"]),
        default="raise",
        show_default=True,
        help="What to do with rows whose key is empty.",
    ),
)
_forecasts = together(
    source,
    click.option(
        "--forecast",
        "--forecasts",
        multiple=True,
        metavar="COLUMN",
        help="Probabilities, or an Array, List or Struct of them. Repeat for several forecasters.",
    ),
    click.option("--outcome", required=True, metavar="COLUMN", help="What happened: 0 or 1, or TRUE or FALSE."),
    click.option("--positive", metavar="LABEL", help="The outcome label that is the event."),
)
forecasts = together(_forecasts, by, weight)
vector = together(
    click.option(
        "--label",
        "vector_labels",
        multiple=True,
        metavar="LABEL",
        help="For an Array, List or Struct column: each class's label, in order. By default its fields, or 0, 1, 2...",
    ),
    click.option("--logits", is_flag=True, help="That column holds logits, not probabilities."),
)
trials = click.option("--trials", metavar="COLUMN", help="Counts, of which the outcome is the number of events.")
classes = click.option(
    "--class",
    "labels",
    multiple=True,
    metavar="LABEL=COLUMN",
    callback=_pairs,
    help="Instead of --forecast: one class of a multiclass forecast.",
)
cluster = click.option(
    "--cluster", multiple=True, metavar="COLUMN", help="Ties dependent rows together, such as a game's updates."
)
scoring = together(
    forecasts,
    classes,
    vector,
    click.option("--per-class", is_flag=True, help="Score each class against the rest."),
    click.option("--top-label", is_flag=True, help="Score the likeliest class against whether it happened."),
    trials,
    click.option("--buckets", metavar="SCHEME", callback=_scheme, help=f"One of {_SCHEME_FORMS}."),
    rule,
    click.option("--confidence", type=LEVEL, help="The level of the intervals, such as 0.95."),
)
searching = together(
    _forecasts,
    click.option(
        "--feature",
        "--features",
        "features",
        multiple=True,
        required=True,
        metavar="COLUMN",
        help="Repeat for several.",
    ),
    weight,
    classes,
    vector,
    trials,
    cluster,
    click.option("--depth", type=click.IntRange(1, 2), default=2, show_default=True, help="1 leaves out the pairs."),
    click.option("--confidence", type=LEVEL, default=0.95, show_default=True, help="For the whole search."),
    click.option(
        "--limit", type=click.IntRange(1), default=30, show_default=True, help="Findings for each forecaster."
    ),
)


def fail_above(example: str) -> Callable[[Any], Any]:
    return click.option(
        "--fail-above",
        multiple=True,
        metavar="NAME=LIMIT",
        callback=named_numbers,
        help=f"Exit with 3 if this column is above the limit, or null, in any row. {example}",
    )
