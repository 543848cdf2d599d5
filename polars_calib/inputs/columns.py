"""From the names, expressions and selectors that users pass to columns, without reading a row."""

import math
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema, each, hidden, literal
from polars_calib.text import listing, no_such_column, repeated
lazy from polars_calib.inputs.vectors import Packed

IntoColumn = str | pl.Expr  # no `type` alias, which `isinstance` refuses
type IntoColumns = IntoColumn | Iterable[IntoColumn]


@dataclass(frozen=True, eq=False)
class Formula:
    """How a column was computed, so that a fit can compute it again for other rows."""

    argument: pl.Expr
    shadows: bool  # whether the data had another column of the same name


@dataclass(frozen=True, eq=False)
class Column:
    """A column of the data, or one that is computed from it."""

    name: str  # what results and messages call it
    dtype: pl.DataType
    source: str  # what the plan calls it
    computed: pl.Expr | None = None  # adds it to the plan, perhaps with others
    formula: Formula | None = None
    origin: Origin | None = None
    log_source: str | None = None  # a more exact logarithm than that of its values

    @property
    def values(self) -> pl.Expr:
        return literal(self.source)

    @property
    def floats(self) -> pl.Expr:
        if self.dtype == pl.Float64:
            return self.values
        return self.values.cast(pl.Float64)

    @property
    def log(self) -> pl.Expr:
        """Of a probability."""
        if self.log_source is None:
            return pl.when(self.floats < 0).then(-math.inf).otherwise(self.floats.log())
        return pl.col(self.log_source)

    def same_as(self, other: Column) -> bool:
        if self.computed is None or other.computed is None:
            return self.source == other.source
        return self.name == other.name and self.computed.meta.undo_aliases().meta.eq(other.computed.meta.undo_aliases())


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin:
    """The Vector from which some columns are unpacked."""

    vector: Packed
    unpacked: pl.Expr  # a struct of those columns
    sound: str  # the column that says whether a row has a number for each class
    sources: list[str]  # of its classes, in its own order
    summary: Mapping[str, Column] = field(default_factory=dict)  # what stands for the classes if they are not unpacked


def origins_of(columns: Iterable[Column]) -> list[Origin]:
    return list(dict.fromkeys(column.origin for column in columns if column.origin is not None))


def each_as_floats(columns: Sequence[Column]) -> pl.Expr:
    values = each(column.source for column in columns)
    if all(column.dtype == pl.Float64 for column in columns):
        return values
    return values.cast(pl.Float64)


def with_computed(rows: pl.LazyFrame, columns: Sequence[Column]) -> pl.LazyFrame:
    origins = origins_of(columns)
    given = [*columns, *(origin.vector.column for origin in origins)]
    computed = {id(column.computed): column.computed for column in given if column.computed is not None}
    if computed:
        rows = rows.with_columns(computed.values())
    for origin in origins:
        rows = rows.with_columns(origin.unpacked.alias(hidden("unpacked"))).unnest(hidden("unpacked"))
    return rows


def row_by_row(expression: pl.Expr, complaint: str, schema: Schema | None = None) -> pl.Expr:
    """The same expression, which raises when it is planned if a row's value depends on other rows."""

    def check(resolved: pl.Expr, _: pl.DataType) -> pl.Expr:
        # Polars needs the types of some expressions' columns. Numbers are the best guess, but only a guess.
        guessed = dict.fromkeys(resolved.meta.root_names(), pl.Float64())
        with suppress(pl.exceptions.PolarsError):
            if not resolved.meta.is_row_separable(schema=dict(schema or guessed)):
                raise InputError(f"The expression {resolved} looks at other rows, but {complaint}")
        return resolved

    return expression.pipe_with_dtype(check)


def names_of(columns: Iterable[Column]) -> list[str]:
    return [column.name for column in columns]


def schema_of(columns: Iterable[Column]) -> dict[str, pl.DataType]:
    return {column.name: column.dtype for column in columns}


def as_list(given: Any) -> list[Any]:
    """None, one argument or several, as a list."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, IntoColumn):
        return list(given)
    return [given]


def find_columns(schema: Schema, given: IntoColumns | None, role: str, *, repeats: bool = False) -> list[Column]:
    found = [column for argument in as_list(given) for column in _expand(schema, argument, role)]
    if not repeats:
        require_each_once(found, role)
    return found


def require_each_once(columns: Iterable[Column], role: str) -> None:
    names = repeated(names_of(columns))
    if names:
        raise InputError(f"`{role}` names {listing(names)} more than once. Give an expression its own `alias`.")


def find_column(schema: Schema, given: IntoColumn, role: str) -> Column:
    found = _expand(schema, given, role)
    if len(found) > 1:
        raise InputError(f"The {role} must be one column, but {given} gives {listing(names_of(found))}.")
    return found[0]


def _expand(schema: Schema, argument: Any, role: str) -> list[Column]:
    if isinstance(argument, str):
        return [Column(argument, dtype_of(schema, argument, role), argument)]
    if not isinstance(argument, pl.Expr):
        raise InputError(f"`{role}` takes a column name or an expression, not {argument!r}.")
    try:
        outputs = pl.LazyFrame(schema=dict(schema)).select(argument).collect_schema()
    except pl.exceptions.PolarsError as error:
        raise InputError(f"`{role}` does not fit the data: {str(error).splitlines()[0]}") from error
    if not outputs:
        raise InputError(f"`{role}` selects no column: {argument}. The columns are {listing(schema, 12)}.")
    if argument.meta.is_column_selection():
        return [Column(name, dtype, name) for name, dtype in outputs.items()]
    # A name of its own lets it stand beside the column that it is named after.
    prefix = hidden(f"{uuid.uuid4().hex[:8]} ")
    computed = argument.name.prefix(prefix)
    return [
        Column(name, dtype, prefix + name, computed, Formula(argument, shadows=name in schema))
        for name, dtype in outputs.items()
    ]


def formulas_of(columns: Iterable[Column]) -> dict[str, Formula]:
    given = [column if column.origin is None else column.origin.vector.column for column in columns]
    return {column.name: column.formula for column in given if column.formula is not None}


def find_again(schema: Schema, names: Iterable[str], formulas: Mapping[str, Formula], role: str) -> list[Column]:
    """A fit's columns in other data. One that was computed is computed again, unless the data has gained it."""
    found = []
    for name in names:
        argument: IntoColumn = name
        if name in formulas and (formulas[name].shadows or name not in schema):
            argument = formulas[name].argument
        found += [column for column in _expand(schema, argument, role) if column.name == name]
    return found


def dtype_of(schema: Schema, name: str, role: str, place: str = "the data") -> pl.DataType:
    if name in schema:
        return schema[name]
    raise InputError(no_such_column(schema, name, role, place))


def holds_numbers(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Null


def require_numbers(columns: Schema, role: str, place: str = "the data") -> None:
    for name, dtype in columns.items():
        if not holds_numbers(dtype):
            raise InputError(f"The {role} column {name!r} in {place} must hold numbers, not {dtype}. Cast it first.")


def find_numbers(schema: Schema, given: IntoColumns | None, role: str, *, repeats: bool = False) -> list[Column]:
    found = find_columns(schema, given, role, repeats=repeats)
    require_numbers(schema_of(found), role)
    return found


def find_optional_number(schema: Schema, given: IntoColumn | None, role: str) -> Column | None:
    if given is None:
        return None
    column = find_column(schema, given, role)
    require_numbers(schema_of([column]), role)
    return column


def find_keys(schema: Schema, given: IntoColumns | None, role: str = "by") -> list[Column]:
    keys = find_columns(schema, given, role)
    for key in keys:
        if key.dtype.is_nested() or key.dtype == pl.Object:
            raise InputError(f"The {role} column {key.name!r} has type {key.dtype}, which cannot be a key.")
    return keys


def require_room(keys: Iterable[Column], results: Collection[str], role: str = "by") -> None:
    """Keys stand beside the result's columns, so their names must differ."""
    for key in keys:
        if key.name in results:
            raise InputError(f"The {role} column {key.name!r} is named like a result column. Rename it first.")


def require_new(schema: Schema, outputs: Iterable[str], option: str) -> None:
    taken = [name for name in outputs if name in schema]
    if taken:
        raise InputError(f"The data already has {listing(taken)}. Choose another `{option}`, or drop the column.")
