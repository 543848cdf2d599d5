"""From the options that name forecasts and outcomes to the rows and arguments of a method."""

from collections.abc import Mapping
from typing import Any

import click
import polars as pl

from polars_calib import Vector
from polars_calib.cli.columns import require_column
from polars_calib.cli.reading import Data, Input, schema_of

_NUMBER_OPTIONS = ["weight", "trials", "baseline"]


def load_forecasts(
    options: Mapping[str, Any], *, output: str | None = None, suffix: str = ""
) -> tuple[Data, dict[str, Any]]:
    """The input, and the other options as keyword arguments. `output` is where a transform writes the rows."""
    arguments = {name: value for name, value in options.items() if value is not None}
    forecasters = list(arguments["forecast"])
    classes = arguments.pop("labels", {})
    if bool(forecasters) == bool(classes):
        raise click.UsageError("Name the probabilities with --forecast or, for a multiclass forecast, --class.")
    if classes and (arguments["vector_labels"] or arguments["logits"]):
        raise click.UsageError(
            "--label and --logits describe the column of --forecast, so they do not go with --class."
        )
    probabilities = [*forecasters, *classes.values()]

    rows = Input(
        source=arguments.pop("source"), scheduler=arguments.pop("scheduler", None), where=arguments.pop("where", None)
    )
    numbers = probabilities + [arguments[name] for name in _NUMBER_OPTIONS if name in arguments]
    features = arguments.get("features", [])
    keys: dict[str, pl.DataType | None] = dict.fromkeys([*arguments["by"], *arguments.get("cluster", []), *features])
    if "time" in arguments:
        keys[arguments["time"]] = None
    outcome = arguments["outcome"]
    labels = list(classes)
    if "positive" in arguments:
        labels.append(arguments["positive"])
    if all(map(_is_number, labels)) and not rows.holds_text(outcome):
        numbers.append(outcome)
    else:
        keys[outcome] = pl.String()

    if output is None:
        data = rows.scan(numbers=numbers, keys=keys, features=features)
    else:
        changed = [] if suffix else probabilities
        data = rows.scan_to_rewrite(numbers=numbers, keys=keys, changed=changed, output=output)

    schema = schema_of(data)
    require_column(schema, outcome, "outcome")
    outcome_type = schema[outcome]
    arguments["forecast"] = forecasters
    if classes:
        arguments["forecast"] = {_label(text, outcome_type): column for text, column in classes.items()}
        if len(arguments["forecast"]) < len(classes):
            raise click.UsageError("--class names one label twice, in different spellings.")
    _describe_vectors(arguments, outcome_type)
    if "positive" in arguments:
        arguments["positive"] = _label(arguments["positive"], outcome_type)
    return data, arguments


def _describe_vectors(arguments: dict[str, Any], outcome_type: pl.DataType) -> None:
    labels = [_label(text, outcome_type) for text in arguments.pop("vector_labels")]
    logits = arguments.pop("logits")
    if labels or logits:
        arguments["forecast"] = [Vector(name, labels or None, logits=logits) for name in arguments["forecast"]]
        if "baseline" in arguments:
            arguments["baseline"] = Vector(arguments["baseline"], labels or None, logits=logits)


def _is_number(text: str) -> bool:
    digits = text.removeprefix("-").replace(".", "", 1)
    return digits.isdecimal()


def _label(text: str, outcome_type: pl.DataType) -> str | float:
    """A label from the command line, as a value of the outcome column."""
    is_boolean = outcome_type == pl.Boolean
    if is_boolean and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not _is_number(text) or not (is_boolean or outcome_type.is_numeric()):
        return text
    if "." in text:
        return float(text)
    return int(text)
