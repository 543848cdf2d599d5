"""A model's output as it comes, in one column. It becomes a column for each class here, so no job knows of it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Schema, hidden
from polars_calib.inputs.columns import Column, IntoColumn, Origin, find_column, find_columns, holds_numbers
from polars_calib.inputs.unpacking import LEAST, PREDICTED, SOUND, TOP, TOTAL, Unpacker, as_array
from polars_calib.text import listing

MOST_CLASSES = 20_000


@dataclass(frozen=True, eq=False)
class Vector:
    """One Array, List or Struct column that holds the probabilities of all classes, as a classifier gives them.

    Pass it wherever a forecast of several classes goes. The bare name of such a column means `Vector(name)`.

    Parameters
    ----------
    column
        The column's name, or an expression.
    labels
        The outcome label of each class, in order, such as a scikit-learn model's `classes_`. By default they are a
        Struct's field names, or else 0, 1, 2...
    logits
        Whether the values are logits, the raw scores that a softmax turns into probabilities.

    Raises
    ------
    InputError
        If `labels` is not a list of texts or numbers that all differ. The column is checked by the method that
        receives the Vector.

    Examples
    --------
    >>> rows = pl.DataFrame({"proba": [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]], "animal": ["cat", "fox"]})
    >>> forecast = calib.Vector("proba", ["cat", "dog", "fox"])
    >>> rows.calib.score(forecast, "animal", per_class=True).select("forecast", pl.col("brier").round(3))
    shape: (3, 2)
    ┌────────────┬───────┐
    │ forecast   ┆ brier │
    │ ---        ┆ ---   │
    │ str        ┆ f64   │
    ╞════════════╪═══════╡
    │ proba[cat] ┆ 0.05  │
    │ proba[dog] ┆ 0.2   │
    │ proba[fox] ┆ 0.25  │
    └────────────┴───────┘
    """

    column: IntoColumn
    labels: Iterable[Any] | None = None
    _: KW_ONLY
    logits: bool = False

    def __post_init__(self) -> None:
        if self.labels is None:
            return
        if isinstance(self.labels, str | Mapping | set) or not isinstance(self.labels, Iterable):
            raise InputError(f"A Vector's `labels` must be a list, in the order of its classes, not {self.labels!r}.")
        labels = [label.item() if isinstance(label, np.generic) else label for label in self.labels]
        if not all(isinstance(label, str | Real) for label in labels):
            raise InputError(f"A Vector's labels must be texts or numbers, not {listing(labels)}.")
        if len(set(map(str, labels))) < len(labels) or len(set(labels)) < len(labels):
            raise InputError(f"A Vector's labels must all differ, unlike {listing(labels)}.")
        object.__setattr__(self, "labels", labels)


@dataclass(frozen=True, kw_only=True)
class Packed:
    """A Vector that fits the data."""

    column: Column
    labels: list[Any]
    logits: bool
    fields: list[str] | None

    @classmethod
    def of(cls, column: Column, labels: Iterable[Any] | None, *, logits: bool) -> Packed:
        inner, default = _shape_of(column)
        if not all(map(holds_numbers, inner)):
            raise InputError(f"The Vector {column.name!r} must hold numbers, not {column.dtype}.")
        if labels is None and default is None:
            raise InputError(f"Pass the List column {column.name!r} as `Vector({column.name!r}, labels)`.")
        labels = list(default or [] if labels is None else labels)
        if default is not None and len(labels) != len(default):
            raise InputError(f"The Vector {column.name!r} has {len(default):,} classes, but {len(labels):,} labels.")
        if not 2 <= len(labels) <= MOST_CLASSES:
            raise InputError(
                f"The Vector {column.name!r} must have 2 to {MOST_CLASSES:,} classes, not {len(labels):,}."
            )
        fields = None
        if isinstance(column.dtype, pl.Struct):
            texts = [str(label) for label in labels]
            fields = _fields_for(texts, default or [], column.name)
        return cls(column=column, labels=labels, logits=logits, fields=fields)

    @property
    def stored(self) -> dict[str, Any]:
        """What a fit keeps, to find the classes again."""
        return {"column": self.column.name, "labels": self.labels, "logits": self.logits, "fields": self.fields}

    @classmethod
    def restored(cls, column: Column, stored: Mapping[str, Any]) -> Packed:
        """A Struct's fields are known by their names, whatever their order is now."""
        fields = stored["fields"]
        if fields is None or not isinstance(column.dtype, pl.Struct):
            return cls.of(column, stored["labels"], logits=stored["logits"])
        found = cls.of(column, fields, logits=stored["logits"])
        if found.fields != fields:
            raise InputError(f"The fit needs the fields {listing(fields)} in {column.name!r}, which is {column.dtype}.")
        return cls(column=column, labels=stored["labels"], logits=found.logits, fields=fields)

    def classes(self, names: Sequence[str] | None = None) -> list[Column]:
        """A column for each class. By default the class "cat" of "proba" is called "proba[cat]"."""
        unpacker = self._unpacker()
        names = names or [f"{self.column.name}[{label}]" for label in self.labels]
        sources = [unpacker.class_name(place) for place in range(unpacker.width)]
        origin = Origin(
            vector=self, unpacked=unpacker.classes(self.column.values), sound=unpacker.prefix + SOUND, sources=sources
        )
        logs = [unpacker.log_name(place) if self.logits else None for place in range(unpacker.width)]
        return [
            Column(name, unpacker.dtype, source, origin=origin, log_source=log)
            for name, source, log in zip(names, sources, logs, strict=True)
        ]

    def top(self) -> Column:
        """The largest probability alone. Its origin says which class has it."""
        unpacker = self._unpacker()
        origin = Origin(
            vector=self,
            unpacked=unpacker.summary(self.column.values),
            sound=unpacker.prefix + SOUND,
            sources=[],
            summary={
                name: Column(self.column.name, pl.Float64(), unpacker.prefix + name)
                for name in (LEAST, TOTAL, PREDICTED)
            },
        )
        return Column(self.column.name, unpacker.dtype, unpacker.prefix + TOP, origin=origin)

    def _unpacker(self) -> Unpacker:
        is_narrow = set(_shape_of(self.column)[0]) == {pl.Float32()} and not self.logits
        return Unpacker(
            name=self.column.name,
            prefix=hidden(f"{uuid.uuid4().hex[:8]} "),
            width=len(self.labels),
            dtype=pl.Float32() if is_narrow else pl.Float64(),
            logits=self.logits,
            is_array=isinstance(self.column.dtype, pl.Array),
            fields=self.fields,
        )

    def repacked(self, classes: Sequence[str]) -> tuple[pl.Expr, pl.DataType]:
        """These columns of probabilities in the shape that was read, and its type."""
        shape = self.column.dtype
        if isinstance(shape, pl.Struct):
            by_field = dict(zip(self.fields or [], classes, strict=True))
            names = [field.name for field in shape.fields]
            packed = pl.struct(pl.col(by_field[name]).alias(name) for name in names)
            dtype: pl.DataType = pl.Struct(dict.fromkeys(names, pl.Float64))
        elif isinstance(shape, pl.List):
            packed, dtype = as_array(classes).arr.to_list(), pl.List(pl.Float64)
        else:
            packed, dtype = as_array(classes), pl.Array(pl.Float64, len(classes))
        return pl.when(self.column.values.is_not_null()).then(packed), dtype


def _fields_for(labels: list[str], fields: list[str], name: str) -> list[str]:
    """Labels that are the field names go by name, and other labels by position. A mix would swap classes."""
    if set(labels) == set(fields):
        return labels
    folded = [field.casefold() for field in fields]
    if any(
        label.casefold() in folded and label.casefold() != field for label, field in zip(labels, folded, strict=True)
    ):
        raise InputError(
            f"The labels {listing(labels)} are partly the fields of {name!r}, {listing(fields)}, in another order. "
            "Spell them all as the fields are, or list them in the fields' order."
        )
    return fields


def _shape_of(column: Column) -> tuple[list[pl.DataType], list[Any] | None]:
    """The types of the values, and the default labels if the type shows how many classes there are."""
    dtype: Any = column.dtype
    if isinstance(dtype, pl.Struct):
        return [field.dtype for field in dtype.fields], [field.name for field in dtype.fields]  # type: ignore[misc]
    if isinstance(dtype, pl.Array):
        return [dtype.inner], list(range(dtype.size))  # type: ignore[list-item]
    if isinstance(dtype, pl.List):
        return [dtype.inner], None  # type: ignore[list-item]
    raise InputError(f"A Vector must be an Array, List or Struct column, but {column.name!r} is {dtype}.")


def find_packed(schema: Schema, argument: Any, role: str) -> list[Packed]:
    """The Vectors that one argument names: none if its columns are plain."""
    if isinstance(argument, Vector):
        return [Packed.of(find_column(schema, argument.column, role), argument.labels, logits=argument.logits)]
    columns = find_columns(schema, [argument], role)
    if not any(column.dtype.is_nested() for column in columns):
        return []
    return [Packed.of(column, None, logits=False) for column in columns]
