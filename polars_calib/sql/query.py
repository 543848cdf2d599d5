"""The whole SELECT: a fit's results beside the table's other columns."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from polars_calib.errors import InputError
from polars_calib.inputs.columns import as_list
from polars_calib.sql.curves import recalibration
from polars_calib.sql.groups import ROWS, Groups, column
from polars_calib.sql.rakes import rake
from polars_calib.sql.reading import Results
from polars_calib.sql.spelling import identifier, joined
from polars_calib.sql.steps import Steps
from polars_calib.sql.weights import weights
from polars_calib.storage.fits import FitRecord, changed_names
from polars_calib.text import listing, repeated


class _Output(NamedTuple):
    formula: str
    needs: list[str]  # the named values in it


def fit_as_sql(fit: FitRecord, table: str | Sequence[str], *, suffix: str, columns: Iterable[str] | None) -> str:
    if not isinstance(suffix, str):
        raise InputError(f"`suffix` must be text, not {suffix!r}.")
    parts: list[Any] = list(table) if isinstance(table, tuple | list) and table else [table]
    quoted = ".".join(map(identifier, parts))
    kept = None if columns is None else as_list(columns)
    _require_stored_columns(fit, kept or [])
    _require_distinct(dict.fromkeys([*changed_names(fit), *fit.by]))

    steps = Steps(prefix="fit_" if parts[-1].lower().startswith("calib_") else "calib_", rows=f"{quoted} AS {ROWS}")
    groups = Groups(steps)
    transform = {"rake": rake, "weights": weights}.get(fit.method, recalibration)
    outputs = _outputs(steps, fit, transform(steps, groups, fit), suffix)
    rows = "\n  ".join([steps.rows, *groups.joins])
    if kept is None:
        return _beside_all(steps, rows, outputs, replacing=not suffix and set(outputs) <= set(changed_names(fit)))

    taken = [name for name in outputs if name in kept and (suffix or name not in changed_names(fit))]
    if taken:
        raise InputError(f"`columns` already has {listing(taken)}. Choose another `suffix`, or leave the column out.")
    return _beside_listed(steps, rows, outputs, kept)


def _require_stored_columns(fit: FitRecord, columns: list[str]) -> None:
    computed = [name for name, formula in fit.formulas.items() if formula.shadows or name not in columns]
    if computed:
        raise InputError(
            f"The fit computed {listing(computed)} from an expression, which cannot become SQL. Give the expression "
            "an `alias` of its own, add a column of that name to the table or a view, and list it in `columns`."
        )


def _require_distinct(names: Iterable[str]) -> None:
    clashing = repeated(name.lower() for name in names)
    if clashing:
        raise InputError(f"Several columns are called {listing(clashing)}, as SQL may ignore case. Rename one.")


def _outputs(steps: Steps, fit: FitRecord, results: Results, suffix: str) -> dict[str, _Output]:
    accepted = steps.let("accepted", joined("AND", results.conditions))
    values = [steps.let("result", f"CASE WHEN {accepted} THEN {value} END") for value in results.values]
    vector = fit.options.get("vector")
    if vector is None:
        names = [fit.options["alias"]] if fit.method == "weights" else fit.columns
        return {name + suffix: _Output(f"results.{value}", [value]) for name, value in zip(names, values, strict=True)}
    by_name = dict(zip(fit.columns, values, strict=True))
    classes = [f"results.{by_name[name]}" for name in vector["names"]]
    packed = f"ARRAY[{', '.join(classes)}]"
    if vector["fields"] is not None:
        fields = [f"{identifier(name)} := {value}" for name, value in zip(vector["fields"], classes, strict=True)]
        packed = f"struct_pack({', '.join(fields)})"
    return {vector["column"] + suffix: _Output(f"CASE WHEN results.{accepted} THEN {packed} END", [accepted, *values])}


def _beside_listed(steps: Steps, rows: str, outputs: dict[str, _Output], columns: list[str]) -> str:
    """One scan, in which the other columns go through each step."""
    _require_distinct([*columns, *(name for name in outputs if name not in columns)])
    passed = {name: steps.read("column", column(name)) for name in columns}
    selected = {name: _Output(f"results.{value}", [value]) for name, value in passed.items()} | outputs
    clauses, last = steps.written(_needs(selected), rows, distinct=False)
    return f"{clauses}\n{_select(_named(selected))}\nFROM {last} AS results"


def _beside_all(steps: Steps, rows: str, outputs: dict[str, _Output], *, replacing: bool) -> str:
    """Plain SQL cannot drop a step's values from a `*`. So the steps take the distinct inputs, and are joined back.

    Nor can it drop a column that a result replaces. That result then comes both first and last, since some drivers
    take the first column of a name and others the last.
    """
    inputs = steps.inputs
    clauses, last = steps.written([*inputs, *_needs(outputs)], rows, distinct=True)
    items = [*(_named(outputs) if replacing else []), f"{ROWS}.*", *_named(outputs)]
    same_inputs = joined("AND", [f"results.{name} = {formula}" for name, formula in inputs.items()])
    query = f"{clauses}\n{_select(items)}\nFROM {rows}\n  LEFT JOIN {last} AS results ON {same_inputs}"
    return query if replacing else query + _requiring_new(steps.rows, outputs)


def _requiring_new(table: str, outputs: Iterable[str]) -> str:
    """If the table has one of these names already, it is ambiguous here, and the database refuses the query."""
    names = [identifier(name) for name in outputs]
    ones = ", ".join(f"1 AS {name}" for name in names)
    never = joined("AND", [f"{name} = 0" for name in names])
    return f"\nWHERE NOT EXISTS (SELECT 1 FROM (SELECT {ones}) AS must_be_new CROSS JOIN {table} WHERE {never})"


def _needs(outputs: dict[str, _Output]) -> list[str]:
    return [name for output in outputs.values() for name in output.needs]


def _named(outputs: dict[str, _Output]) -> list[str]:
    return [f"{output.formula} AS {identifier(name)}" for name, output in outputs.items()]


def _select(items: list[str]) -> str:
    return "SELECT\n  " + ",\n  ".join(items)
