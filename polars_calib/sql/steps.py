"""Named values, laid out as a chain of WITH clauses so that each is worked out once a row."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polars_calib.arrays import Array
from polars_calib.sql.spelling import as_double, number

# PostgreSQL and SQLite would paste each step into the next, which grows exponentially. Neither does so past an offset.
_FENCE = f"LIMIT {10**18} OFFSET 0"
_NAME = re.compile(r"\b[a-z_]+_\d+\b")


class Constants(NamedTuple):
    """A small table of doubles, whose rows are numbered from 0 in the column `place`."""

    name: str
    source: str  # the same rows as they were written, with any other columns
    columns: list[str]


@dataclass(frozen=True, kw_only=True)
class _Value:
    formula: str
    step: int
    needs: frozenset[str] = frozenset()
    join: str = ""


class Steps:
    """A value lands in the first step that has all it needs, and is passed on for as long as it is needed."""

    def __init__(self, prefix: str, rows: str) -> None:
        self.rows = rows  # the user's table, as FROM names it
        self._prefix = prefix  # of the WITH clauses, none of which may hide the user's table
        self._tables: list[str] = []
        self._values: dict[str, _Value] = {}

    def read(self, role: str, formula: str) -> str:
        """Name a value of the user's table. Only these formulas may hold the user's names."""
        return self._add(role, _Value(formula=formula, step=0))

    def let(self, role: str, formula: str) -> str:
        """Name a formula of other named values."""
        needs = frozenset(_NAME.findall(formula))
        step = 1 + max((self._values[name].step for name in needs), default=0)
        return self._add(role, _Value(formula=formula, step=step, needs=needs))

    def look_up(self, role: str, table: Constants, place: str, columns: Sequence[str] | None = None) -> list[str]:
        """Name the values in one row of the table. They are null if it has no such row."""
        alias = f"found{len(self._values)}"
        join = f"LEFT JOIN {table.name} AS {alias} ON {alias}.place = {place}"
        step = self._values[place].step + 1
        return [
            self._add(role, _Value(formula=f"{alias}.{column}", step=step, needs=frozenset([place]), join=join))
            for column in columns or table.columns
        ]

    def _add(self, role: str, value: _Value) -> str:
        name = f"{role}_{len(self._values)}"
        self._values[name] = value
        return name

    def table(self, role: str, query: str, columns: Iterable[str]) -> str:
        name = f"{self._prefix}{role}{len(self._tables)}"
        self._tables.append(f"{name} ({', '.join(columns)}) AS MATERIALIZED (\n  {query}\n)")
        return name

    def constants(self, values: Array, others: Mapping[str, Sequence[str]] | None = None) -> Constants:
        """`values` are columns by rows. The `others` are spelt already, and only the table's `source` has them."""
        doubles = {f"c{place}": list(map(number, column)) for place, column in enumerate(values.tolist())}
        cells = {"place": list(map(str, range(values.shape[1]))), **(others or {}), **doubles}
        rows = [", ".join(row) for row in zip(*cells.values(), strict=True)] or [", ".join(["NULL"] * len(cells))]
        source = self.table("values", "VALUES\n  (" + "),\n  (".join(rows) + ")", cells)
        typed = ", ".join(["CAST(place AS INTEGER)", *(as_double(f"min({name})") for name in doubles)])
        # SQLite misjudges the size of a long VALUES, and then scans it for each row. Grouping resets its estimate.
        name = self.table("fit", f"SELECT {typed} FROM {source} GROUP BY place", ["place", *doubles])
        return Constants(name, source, list(doubles))

    @property
    def inputs(self) -> dict[str, str]:
        """The formulas of what was `read`, by name."""
        return {name: value.formula for name, value in self._values.items() if value.step == 0}

    def written(self, wanted: Iterable[str], start: str, *, distinct: bool) -> tuple[str, str]:
        """The WITH clauses that read from `start`, and the name of the last, which has the wanted values."""
        names = set(wanted)
        last = max(self._values[name].step for name in names)
        clauses = []
        is_joined = distinct
        for step in range(last, -1, -1):
            values = {name: value for name, value in self._values.items() if name in names}
            new = {name: value for name, value in values.items() if value.step == step}
            passed = [name for name in values if name not in new]
            items = [f"{value.formula} AS {name}" for name, value in new.items()]
            if passed:
                items.insert(0, ", ".join(passed))
            joins = dict.fromkeys(value.join for value in new.values() if value.join)
            source = "\n  ".join([f"{self._prefix}step{step - 1}" if step else start, *joins])
            if is_joined:
                source += f"\n  {self._no_rows(len(values))}"
            is_joined = bool(joins)
            select = "SELECT DISTINCT" if distinct and not step else "SELECT"
            listed = ",\n    ".join(items)
            clauses.append(f"{self._prefix}step{step} AS (\n  {select}\n    {listed}\n  FROM {source}\n  {_FENCE}\n)")
            names = set(passed).union(*(value.needs for value in new.values()))
        return "WITH " + ",\n".join([*self._tables, *reversed(clauses)]), f"{self._prefix}step{last}"

    def _no_rows(self, width: int) -> str:
        """SQLite 3.40 expects fewer rows of each step, until it joins without an index. This reminds it of the size."""
        return f"UNION ALL SELECT {', '.join(['NULL'] * width)} FROM {self.rows} WHERE FALSE"
