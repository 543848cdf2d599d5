"""From a batch of one Array, List or Struct column to a column for each class, and back.

A narrow Array of probabilities takes `arr.get`. For the rest, one transposed copy in NumPy is faster.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.errors import InputError
from polars_calib.frames import each, frame_of, nameless, select

SOUND, TOP, LEAST, TOTAL, PREDICTED = "sound", "top", "least", "total", "predicted"
CACHED_VALUES = 1 << 15
MOST_PLANNED_WIDTH = 12
LEAST_TELLING_ROWS = 5  # that differ, before logits can be told from probabilities
FIRST_LOOK = 64  # rows


@dataclass(frozen=True, kw_only=True)
class Unpacker:
    """A null row is null in every class. A row that lacks only some of its numbers is not *sound*."""

    name: str  # of the column that it reads
    prefix: str  # of the columns that it makes
    width: int
    dtype: pl.DataType  # of the classes
    logits: bool
    is_array: bool
    fields: list[str] | None  # of a Struct, in the order of the classes

    def class_name(self, place: int) -> str:
        return f"{self.prefix}class {place}"

    def log_name(self, place: int) -> str:
        """The logarithm of a probability that came from logits, which stays finite where that becomes 0."""
        return f"{self.prefix}log {place}"

    def classes(self, vectors: pl.Expr) -> pl.Expr:
        if self.is_array and not self.logits and self.width <= MOST_PLANNED_WIDTH:
            return self._elements(vectors)
        types = {self.class_name(place): self.dtype for place in range(self.width)}
        if self.logits:
            types |= {self.log_name(place): pl.Float64() for place in range(self.width)}
        struct = pl.Struct(types | {self.prefix + SOUND: pl.Boolean()})
        return vectors.map_batches(self._classes, return_dtype=struct, is_elementwise=True)

    def _elements(self, arrays: pl.Expr) -> pl.Expr:
        values = [arrays.arr.get(place).cast(self.dtype).alias(self.class_name(place)) for place in range(self.width)]
        is_sound = arrays.is_null() | pl.all_horizontal(value.is_not_null() for value in values)
        return pl.struct(*values, is_sound.alias(self.prefix + SOUND))

    def summary(self, vectors: pl.Expr) -> pl.Expr:
        """All that the top label and the rules need, which for many classes is far less."""
        types = {TOP: self.dtype, LEAST: pl.Float64(), TOTAL: pl.Float64(), PREDICTED: pl.Int64(), SOUND: pl.Boolean()}
        struct = pl.Struct({self.prefix + name: dtype for name, dtype in types.items()})
        return vectors.map_batches(self._summary, return_dtype=struct, is_elementwise=True)

    @np.errstate(all="ignore")
    def _classes(self, vectors: pl.Series) -> pl.Series:
        rows, present, has_gaps = self._checked_matrix(vectors)
        values = np.empty(rows.shape[::-1], np.float64 if self.logits else rows.dtype)
        for part in self._parts(len(rows)):
            values[:, part] = rows[part].T
        places = range(self.width)
        named = {}
        if self.logits:
            logs = _below_top(values, values.max(axis=0))
            values = np.exp(logs)
            total = values.sum(axis=0)
            values /= total
            logs -= np.log(total)
            named = dict(zip(map(self.log_name, places), logs, strict=True))
        is_number = np.ones(len(rows), bool)
        if self.logits or has_gaps:  # a NaN probability breaks a rule of its own
            is_number = ~np.isnan(values.max(axis=0))
        named = dict(zip(map(self.class_name, places), values, strict=True)) | named
        return self._struct(named, is_number=is_number, present=present)

    @np.errstate(all="ignore")
    def _summary(self, vectors: pl.Series) -> pl.Series:
        rows, present, _ = self._checked_matrix(vectors)
        predicted, least, total = np.empty(len(rows), np.int64), np.zeros(len(rows)), np.empty(len(rows))
        ones = np.ones(self.width, np.float64 if self.logits else rows.dtype)
        for part in self._parts(len(rows)):
            values = rows[part]
            predicted[part] = values.argmax(axis=1)
            if self.logits:
                top = np.take_along_axis(values, predicted[part, None], axis=1)
                values = np.exp(_below_top(values.astype(np.float64), top))
            elif not values.min() >= 0:
                least[part] = values.min(axis=1)
            total[part] = np.dot(values, ones)
        top = rows[np.arange(len(rows)), predicted]
        if self.logits:
            top, total = 1 / total, total / total
        named = {TOP: top, LEAST: least, TOTAL: total, PREDICTED: predicted}
        return self._struct(
            {self.prefix + name: named[name] for name in named}, is_number=~np.isnan(total), present=present
        )

    def _require_no_probabilities(self, rows: Array, present: Array) -> None:
        """No rule can say this, since any one row of logits may look like probabilities by chance."""

        def are_probabilities(values: Array) -> bool:
            return bool((values >= 0).all() and (np.abs(values.sum(axis=1) - 1) < 1e-3).all())

        if not are_probabilities(rows[np.flatnonzero(present)[:FIRST_LOOK]]):
            return
        known = rows[present]
        if are_probabilities(known) and len(np.unique(known.max(axis=1))) >= LEAST_TELLING_ROWS:
            raise InputError(
                f"Column {self.name!r} is read as logits, but its rows are probabilities: they lie from 0 to 1 and sum "
                "to 1. If a fit that reads logits has been applied already, do not apply it again."
            )

    def _parts(self, height: int) -> list[slice]:
        """Runs of rows that fit the processor's cache."""
        step = max(CACHED_VALUES // self.width, 64)
        return [slice(start, start + step) for start in range(0, height, step)]

    def _checked_matrix(self, vectors: pl.Series) -> tuple[Array, Array, bool]:
        rows, present, has_gaps = self._matrix(vectors)
        if self.logits:
            self._require_no_probabilities(rows, present)
        return rows, present, has_gaps

    def _matrix(self, vectors: pl.Series) -> tuple[Array, Array, bool]:
        """Rows by classes, which rows are not null, and whether a null or a wrong length left NaN in any."""
        vectors = nameless(vectors)
        inner = pl.Float32 if self.dtype == pl.Float32 else pl.Float64
        if self.fields is not None:
            columns = select(vectors.struct.unnest(), self.fields)
            present = np.any([column.is_not_null().to_numpy() for column in map(nameless, columns)], axis=0)
            return columns.cast(inner).to_numpy(), present, any(column.has_nulls() for column in columns)
        present = vectors.is_not_null().to_numpy() if vectors.has_nulls() else np.ones(len(vectors), bool)
        if isinstance(vectors.dtype, pl.List):
            fits = (vectors.list.len() == self.width).fill_null(False)
            if not fits.all():
                vectors = _null_unless(fits.to_numpy(), vectors)
        arrays = vectors.cast(pl.Array(inner, self.width))
        return arrays.to_numpy(), present, arrays.has_nulls() or arrays.arr.explode().has_nulls()

    def _struct(self, named: dict[str, Array], *, is_number: Array, present: Array) -> pl.Series:
        columns = frame_of(pl.Series(name, values) for name, values in named.items())
        usable = is_number & present
        if not usable.all():
            columns = frame_of(_null_unless(usable, column) for column in columns)
        return columns.hstack([pl.Series(self.prefix + SOUND, is_number | ~present)]).to_struct()


def as_array(classes: Sequence[str]) -> pl.Expr:
    """These Float64 columns as one Array. For many classes, this is several times as fast as `concat_list`."""
    dtype = pl.Array(pl.Float64, len(classes))
    return pl.struct(each(classes)).map_batches(_side_by_side, return_dtype=dtype, is_elementwise=True)


def _side_by_side(structs: pl.Series) -> pl.Series:
    rows = np.stack([column.to_numpy() for column in structs.struct.unnest()], axis=1)
    return pl.Series(rows.ravel()).reshape(rows.shape)


def _null_unless(kept: Array, column: pl.Series) -> pl.Series:
    return column.zip_with(pl.Series(kept), column.clear(1))


def _below_top(logits: Array, top: Array) -> Array:
    """The logits less the largest of their row. Infinite ones share all; a row of minus infinity alone is NaN."""
    if (top == np.inf).any():
        return np.where((logits == np.inf) & (top == np.inf), 0, logits - top)
    return np.subtract(logits, top, out=logits)
