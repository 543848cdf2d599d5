"""Targets as users give them: mappings and frames, checked against the data's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, floats, select
from polars_calib.inputs import rules
from polars_calib.inputs.columns import (
    Column,
    IntoColumns,
    dtype_of,
    names_of,
)
from polars_calib.inputs.faults import find_fault
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.guard import valid_rows
from polars_calib.inputs.published import TargetColumns
from polars_calib.key_text import describe
from polars_calib.keys import distinct
from polars_calib.text import listing

type Targets = Mapping[Any, float] | Frame
KINDS = ["shares", "totals", "ratios"]


@dataclass(frozen=True, eq=False)
class Margin:
    """One table of targets, and how to read it.

    Use it for a table whose names or layout differ from the data's, or to give `rake` several tables at once. It
    serves `rake_weights` too. The table is checked by the method that receives it.

    Parameters
    ----------
    targets
        A frame, or a mapping from class column to number.
    by
        The key columns. If the table has other names for them, a mapping from the data's names to the table's.
    kind
        "shares", "totals" or "ratios", as for `rake`. By default it is the `kind` that the method was given.
    columns
        The columns that hold targets, or a mapping from the data's class columns to them. The table's other columns
        are then ignored. For weights, it names the one column of totals.
    long
        For a table with a row for each class, the names of its column of labels and its column of values. `columns`
        then names labels.

    Raises
    ------
    InputError
        If `targets` is another library's frame, such as a pandas DataFrame.

    Examples
    --------
    >>> voters = pl.DataFrame({"county": ["a", "a", "b"], "p": [0.2, 0.5, 0.5]})
    >>> results = pl.DataFrame({"GEOID": ["a", "b"], "turnout": [0.65, 0.4]})
    >>> margin = calib.Margin(results, by={"county": "GEOID"}, columns={"p": "turnout"})
    >>> voters.calib.rake(margin).with_columns(pl.col("p").round(2))
    shape: (3, 2)
    ┌────────┬─────┐
    │ county ┆ p   │
    │ ---    ┆ --- │
    │ str    ┆ f64 │
    ╞════════╪═════╡
    │ a      ┆ 0.5 │
    │ a      ┆ 0.8 │
    │ b      ┆ 0.4 │
    └────────┴─────┘
    """

    targets: Targets
    by: IntoColumns | Mapping[str, str] | None = None
    kind: str | None = None
    _: KW_ONLY
    columns: TargetColumns | None = None
    long: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        refuse_foreign(self.targets, "A margin")


@dataclass(frozen=True, kw_only=True)
class TargetTable:
    """A margin whose names and types fit the data."""

    frame: Frame
    by: list[Column]  # the keys that define its groups
    keys: list[str]  # those of them that the frame has
    columns: list[str]
    kind: str
    checked: bool = False  # whether its values are known to be valid, and its keys unique
    nullable: bool = False  # whether a null is no target, rather than an error
    advice_for_nulls: str = ""
    advice_for_repeats: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.frame, pl.DataFrame) and not self.checked:
            self._require_unique(self.frame)

    @property
    def title(self) -> str:
        if not self.by:
            return "the overall margin"
        return f"the margin by {listing(names_of(self.by))}"

    def collect(self) -> pl.DataFrame:
        if isinstance(self.frame, pl.DataFrame):
            return self.frame
        frame = self.frame.collect(engine="streaming")
        self._require_unique(frame)
        return frame

    def _require_unique(self, frame: pl.DataFrame) -> None:
        if frame.height < 2:
            return
        if not self.keys:
            raise InputError(
                f"The targets have {frame.height:,} rows but no key column. Name their keys with `by`."
                f"{self.advice_for_repeats}"
            )
        keys, groups = distinct(select(frame, self.keys))
        if keys.height < frame.height:
            repeated = describe(keys, np.flatnonzero(np.bincount(groups) > 1))
            raise InputError(
                f"The targets have duplicate rows for {repeated}. Keep one for each, or name the other keys in `by`."
                f"{self.advice_for_repeats}"
            )

    def values(self, rows: pl.DataFrame, keys: pl.DataFrame) -> Array:
        """The checked values of these rows of the frame, as columns by rows. `keys` names the rows in a message."""
        if not self.checked:
            columns = [Column(name, rows.get_column(name).dtype, name) for name in self.columns]
            schema = rules.as_schema([rules.target_values(column, nullable=self.nullable) for column in columns])
            valid = valid_rows(rows, schema).to_numpy()
            fault = None if valid.all() else find_fault(rows.lazy(), schema.rules)
            if fault is not None:
                advice = f"Fix the targets for {describe(keys, np.flatnonzero(~valid))}."
                if None in fault.examples:
                    advice += self.advice_for_nulls
                raise replace(fault, advice=advice).exception()
        return np.stack([floats(rows.get_column(name)) for name in self.columns])


def all_keys(targets: Iterable[TargetTable]) -> list[Column]:
    return each_once([key for target in targets for key in target.by])


def each_once(keys: Sequence[Column]) -> list[Column]:
    named: dict[str, Column] = {}
    for key in keys:
        if not key.same_as(named.setdefault(key.name, key)):
            raise InputError(f"Two different keys are both called {key.name!r}. Give an expression its own `alias`.")
    return list(named.values())


def keys_in(table: Schema, by: Sequence[Column], margin: Margin) -> dict[str, str]:
    """From the data's name of each key that the table has to the table's name."""
    renamed = dict(margin.by) if isinstance(margin.by, Mapping) else {}
    for name in renamed.values():
        dtype_of(table, str(name), "key", "the targets")
    keys = {name: renamed.get(name, name) for name in names_of(by)}
    return {ours: theirs for ours, theirs in keys.items() if theirs in table}


def checked_numbers(values: Mapping[Any, Any], what: str) -> Array:
    for name, value in values.items():
        if not isinstance(value, Real | Decimal) or not 0 <= float(value) < np.inf:
            raise InputError(f"The {what} must be finite numbers of 0 or more, but {name!r} has {value!r}.")
    return np.array([float(value) for value in values.values()])
