"""Checks of names, types and arguments: all that can be known without reading a row."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import polars as pl

from polars_calib.errors import InputError

Names = str | Sequence[str]
Schema = Mapping[str, pl.DataType]
TEXT = (pl.String, pl.Categorical, pl.Enum)


def literal(name: str) -> pl.Expr:
    """The column of exactly this name; `pl.col` would read `*` and `^...$` as patterns."""
    return pl.selectors.by_name(name).as_expr()


def frame_of(columns: Iterable[pl.Series], height: int = 0) -> pl.DataFrame:
    """A frame of these columns; `height` counts only if there are none."""
    named = {column.name: column for column in columns}
    if not named:
        return pl.DataFrame(schema={}, height=height)
    return pl.DataFrame(named if "" in named else list(named.values()))  # a list is faster, but renames ""


def nameless(column: pl.Series) -> pl.Series:
    """Most Series methods go through `pl.col(name)`, and fail on a name that looks like a pattern."""
    return column.alias("")


def select(frame: pl.DataFrame, columns: Iterable[str]) -> pl.DataFrame:
    """These columns, by their literal names."""
    columns = list(columns)
    return frame if columns == frame.columns else frame_of([frame.get_column(name) for name in columns], frame.height)


def listing(values: Iterable[Any], most: int = 5) -> str:
    shown = [repr(value) for value in values]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or break a page."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def names(value: Names | None, role: str, *, repeats: bool = False) -> list[str]:
    """One name or several, as a list."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    found: list[Any] = [] if value is None else list(value) if several else [value]
    if not all(isinstance(name, str) for name in found):
        raise InputError(f"`{role}` takes column names, not {value!r}. Add computed columns with `with_columns` first.")
    if not repeats and (repeated := [name for name, count in Counter(found).items() if count > 1]):
        raise InputError(f"`{role}` names {listing(repeated)} more than once.")
    return found


def dtype_of(schema: Schema, name: str, role: str, place: str = "the data") -> pl.DataType:
    if not isinstance(name, str):
        raise InputError(f"The {role} must be one column name, not {name!r}.")
    if name in schema:
        return schema[name]
    folded = {known.casefold(): known for known in schema}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.5)
    hint = f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"The columns are {listing(schema, 12)}."
    raise InputError(f"There is no {role} column {name!r} in {place}. {hint}")


def require_numbers(schema: Schema, columns: Iterable[str | None], role: str, place: str = "the data") -> None:
    for name in columns:
        if name is not None and not ((dtype := dtype_of(schema, name, role, place)).is_numeric() or dtype == pl.Null):
            raise InputError(f"The {role} column {name!r} in {place} must hold numbers, not {dtype}. Cast it first.")


def key_names(schema: Schema, by: Names | None, results: Collection[str] = (), role: str = "by") -> list[str]:
    """The group keys, once it is clear that they exist and leave room for the result's columns."""
    keys = names(by, role)
    for name in keys:
        dtype = dtype_of(schema, name, role)
        if dtype.is_nested() or dtype == pl.Object:
            raise InputError(f"The {role} column {name!r} has type {dtype}, which cannot be a key.")
        if name in results:
            raise InputError(f"The {role} column {name!r} is named like a result column. Rename it first.")
    return keys


def require_new(schema: Schema, outputs: Iterable[str], option: str) -> None:
    if taken := [name for name in outputs if name in schema]:
        raise InputError(f"The data already has {listing(taken)}. Choose another `{option}`, or drop the column.")


def output_names(schema: Schema, columns: Sequence[str], suffix: str) -> list[str]:
    """Where a transform writes: over its inputs or, with a suffix, beside them."""
    if not isinstance(suffix, str):
        raise InputError(f"`suffix` must be text, not {suffix!r}.")
    outputs = [name + suffix for name in columns]
    if suffix:
        require_new(schema, outputs, "suffix")
    return outputs


def require_choice(value: Any, option: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{option}` must be one of {listing(choices, 10)}, not {value!r}.")


def require_between(value: Any, option: str, low: float, high: float, *, whole: bool = False) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not low <= float(value) <= high
        or (whole and value % 1)
    ):
        raise InputError(
            f"`{option}` must be a {'whole ' * whole}number from {low:.12g} to {high:.12g}, not {value!r}."
        )
