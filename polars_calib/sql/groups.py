"""Finds each row's group by equalities alone, which every database can hash or index."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import TEXT, nameless
from polars_calib.sql.arithmetic import LARGEST
from polars_calib.sql.spelling import as_double, identifier, joined, number, text
from polars_calib.sql.steps import Steps

ROWS = "given"  # what the query calls the user's table
_PLAIN, _NULL, _NAN, _BELOW, _ABOVE = "01234"  # only plain keys are compared by value


def column(name: str) -> str:
    """Qualified, or SQLite would take a column that is missing for a text."""
    return f"{ROWS}.{identifier(name)}"


class _Comparison(NamedTuple):
    value: str  # of a row
    literals: list[str]  # what it is in each group
    is_text: bool = False


class Group(NamedTuple):
    found: str  # whether the fit has it
    parameters: list[str]


@dataclass
class Groups:
    steps: Steps
    joins: list[str] = field(default_factory=list)  # that follow the user's table

    def find(self, keys: pl.DataFrame, parameters: Array) -> Group:
        """`parameters` has a column for each row of `keys`."""
        compared = [part for key in keys for part in _comparisons(key)]
        cells = {f"k{place}": part.literals for place, part in enumerate(compared)}
        table = self.steps.constants(parameters, cells)
        formula = "0" if parameters.shape[1] else "-1"
        if compared and keys.height:
            index = self._index(table.source, dict(zip(cells, compared, strict=True)))
            # With ours on the left, SQLite ignores the column's collation.
            equal = [f"{index}.{name} = {part.value}" for name, part in zip(cells, compared, strict=True)]
            self.joins.append(f"LEFT JOIN {index} ON {joined('AND', equal)}")
            formula = f"COALESCE({index}.place, -1)"
        place = self.steps.read("place", formula)
        return Group(f"{place} >= 0", self.steps.look_up("fitted", table, place))

    def _index(self, source: str, compared: dict[str, _Comparison]) -> str:
        """Keys that the database cannot tell apart are left out, since they would repeat rows."""
        keys = []
        for name, part in compared.items():
            # DuckDB compares by the column's collation, so our keys take it from a query without rows.
            collated = f"COALESCE((SELECT {part.value} FROM {self.steps.rows} WHERE FALSE), {name})"
            keys.append(f"{collated} AS {name}" if part.is_text else name)
        listed = ", ".join(compared)
        rows = f"(SELECT place, {', '.join(keys)} FROM {source}) AS spelt"
        query = f"SELECT min(place), {listed} FROM {rows} GROUP BY {listed} HAVING count(*) = 1"
        return self.steps.table("keys", query, ["place", *compared])


def _comparisons(key: pl.Series) -> list[_Comparison]:
    value, literals, is_text = _spelt(key)
    kinds = [_PLAIN if literal != "NULL" else _NULL for literal in literals]
    kind = f"CASE WHEN {column(key.name)} IS NULL THEN {_NULL} ELSE {_PLAIN} END"
    if key.dtype.is_float():
        kinds = list(map(_kind_of_float, key))
        kind = (
            f"CASE WHEN {value} IS NULL THEN {_NULL} WHEN {value} BETWEEN -{LARGEST} AND {LARGEST} THEN {_PLAIN} "
            f"WHEN lower(CAST({value} AS TEXT)) LIKE '%nan' THEN {_NAN} "
            f"WHEN {value} < 0 THEN {_BELOW} ELSE {_ABOVE} END"
        )
    if set(kinds) == {_PLAIN}:
        return [_Comparison(value, literals, is_text)]
    if _PLAIN not in kinds:
        return [_Comparison(kind, kinds)]
    # PostgreSQL cannot hash IS NOT DISTINCT FROM. So any plain key stands in, and the kind tells the two apart.
    filler = literals[kinds.index(_PLAIN)]
    filled = [filler if literal == "NULL" else literal for literal in literals]
    filled_value = f"CASE WHEN {kind} = {_PLAIN} THEN {value} ELSE {filler} END"
    return [_Comparison(filled_value, filled, is_text), _Comparison(kind, kinds)]


def _kind_of_float(value: float | None) -> str:
    if value is None:
        return _NULL
    if math.isnan(value):
        return _NAN
    return {-math.inf: _BELOW, math.inf: _ABOVE}.get(value, _PLAIN)


def _spelt(key: pl.Series) -> _Comparison:
    """Keys that are not plain are spelt NULL."""
    value, dtype, values = column(key.name), key.dtype, nameless(key)
    if isinstance(dtype, TEXT):
        return _texts(value, values)
    if dtype.is_float():
        literals = [number(each) if _kind_of_float(each) == _PLAIN else "NULL" for each in values]
        return _Comparison(as_double(value), literals)
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return _Comparison(value, values.cast(pl.String).fill_null("NULL").to_list())
    if isinstance(dtype, pl.Date | pl.Datetime | pl.Time):
        return _moments(value, values)
    raise InputError(f"The key {key.name!r} is {dtype}, which databases do not share. Cast it, and fit again.")


def _each(values: pl.Series, spell: Callable[[Any], str]) -> list[str]:
    return ["NULL" if value is None else spell(value) for value in values]


def _texts(value: str, keys: pl.Series) -> _Comparison:
    value = f"CAST({value} AS TEXT)"  # it may be an enum
    if keys.cast(pl.String).str.contains("\0", literal=True).any():  # which no statement can hold
        encoded = f"CASE WHEN {value} IS NOT NULL THEN hex({value}) END"
        return _Comparison(encoded, _each(keys, lambda key: text(key.encode().hex().upper())))
    return _Comparison(value, _each(keys, text), is_text=True)


def _moments(value: str, keys: pl.Series) -> _Comparison:
    dtype = keys.dtype
    if dtype == pl.Date:
        return _Comparison(value, _typed(keys.dt.to_string("%F"), "DATE"))
    if dtype == pl.Time:
        return _printed(value, keys.dt.to_string("%T%.9f"))
    name, zone = "TIMESTAMP", ""
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        name, zone, keys = "TIMESTAMPTZ", "+00:00", keys.dt.convert_time_zone("UTC")
    if not zone and (keys.dt.nanosecond() % 1000 != 0).any():  # the shared types would round them
        return _printed(value, keys.dt.to_string("%F %T%.9f"))
    texts = keys.dt.to_string(f"%F %T%.6f{zone}").str.replace(".000000", "", literal=True)
    return _Comparison(value, _typed(texts, name))


def _printed(value: str, texts: pl.Series) -> _Comparison:
    """As text, less the trailing zeros, of which databases print more or fewer."""
    return _Comparison(f"rtrim(CAST({value} AS TEXT), '0.:')", _each(texts.str.strip_chars_end("0.:"), text))


def _typed(texts: pl.Series, name: str) -> list[str]:
    """SQLite keeps dates as text, and a CAST there would leave only the year. COALESCE converts in the others alone."""
    return _each(texts, lambda key: f"COALESCE(CAST(NULL AS {name}), {text(key)})")
