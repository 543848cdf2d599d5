"""A fit for other column names."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import frame_of
from polars_calib.inputs.columns import Formula
from polars_calib.raking.solved import share_columns
from polars_calib.recalibration.curves import parameter_names
from polars_calib.storage.fits import FitRecord, changed_names, status_name
from polars_calib.text import listing, no_such_column, repeated
from polars_calib.weights.shares import LEVEL_COLUMNS


def renamed_fit(fit: FitRecord, mapping: Mapping[str, str]) -> FitRecord:
    names = _new_names(fit, mapping)
    keys = {name: names[name] for name in fit.by}
    classes = _new_classes(fit, names)
    old, new = fit.columns, [classes[name] for name in fit.columns]
    parameters, diagnostics = {}, {}
    if fit.method == "rake":
        parameters = classes
        diagnostics = dict(zip(share_columns(old), share_columns(new), strict=True))
        _require_distinct([*keys.values(), *new])
        _require_distinct([*keys.values(), *diagnostics.values()])
        diagnostics[status_name(keys)] = status_name(keys.values())
    elif fit.method == "weights":
        _require_distinct([*keys.values(), *LEVEL_COLUMNS])
    else:
        parameters = dict(zip(parameter_names(fit.method, old), parameter_names(fit.method, new), strict=True))
    return replace(
        fit,
        columns=new,
        margins=[[keys[name] for name in margin] for margin in fit.margins],
        table=_renamed_frame(fit.table, parameters | keys),
        diagnostics=_renamed_frame(fit.diagnostics, diagnostics | keys),
        options=_renamed_options(fit.options, names=names, classes=classes, parameters=parameters),
        formulas={names[name]: _renamed_formula(name, formula, names) for name, formula in fit.formulas.items()},
    )


def _new_names(fit: FitRecord, mapping: Mapping[str, str]) -> dict[str, str]:
    """For each column that the fit reads or writes."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in [*mapping, *mapping.values()]):
        raise InputError(f"`rename` takes a mapping from old column names to new ones, not {mapping!r}.")
    known = [*changed_names(fit), *fit.by]
    if fit.method == "weights":
        known.append(fit.options["alias"])
    for name in mapping:
        if name not in known:
            raise InputError(no_such_column(known, name, "input", "the fit"))
    names = {name: mapping.get(name, name) for name in known}
    _require_distinct(names.values())
    return names


def _new_classes(fit: FitRecord, names: Mapping[str, str]) -> dict[str, str]:
    """A Vector's classes follow its column, if they are named after it."""
    vector = fit.options.get("vector")
    if vector is None:
        return {name: names[name] for name in fit.columns}
    column = vector["column"]
    derived = {f"{column}[{label}]": f"{names[column]}[{label}]" for label in vector["labels"]}
    return {name: derived.get(name, name) for name in fit.columns}


def _require_distinct(names: Iterable[str]) -> None:
    clashing = repeated(names)
    if clashing:
        raise InputError(f"The renamed fit would have two columns called {listing(clashing)}. Choose another name.")


def _renamed_frame(frame: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    columns = [column.alias(names.get(column.name, column.name)) for column in frame]
    _require_distinct(column.name for column in columns)
    return frame_of(columns, frame.height)


def _renamed_options(
    options: Mapping[str, Any], *, names: Mapping[str, str], classes: Mapping[str, str], parameters: Mapping[str, str]
) -> dict[str, Any]:
    renamed = dict(options)
    if "alias" in options:
        renamed["alias"] = names[options["alias"]]
        renamed["by"] = [names[name] for name in options["by"]]
    if isinstance(options.get("keep_order"), str):
        renamed["keep_order"] = classes[options["keep_order"]]
    if "overall" in options:
        renamed["overall"] = {parameters.get(name, name): value for name, value in options["overall"].items()}
    if "vector" in options:
        vector = options["vector"]
        renamed["vector"] = vector | {
            "column": names[vector["column"]],
            "names": [classes[name] for name in vector["names"]],
        }
    return renamed


def _renamed_formula(name: str, formula: Formula, names: Mapping[str, str]) -> Formula:
    """An expression's result can take another name, but what it reads cannot."""
    read = [*formula.argument.meta.root_names(), *([name] if formula.shadows else [])]
    stuck = [column for column in dict.fromkeys(read) if names.get(column, column) != column]
    if stuck:
        raise InputError(
            f"The fit computes {name!r} from an expression, in which {listing(stuck)} cannot be renamed. "
            "Add that column with `with_columns`, and fit again."
        )
    if names[name] == name:
        return formula
    return replace(formula, argument=formula.argument.name.map(lambda output: names.get(output, output)))
