"""Frame operations that take column names literally. Polars reads `*` and `^...$` as patterns."""

import uuid
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from polars_calib.arrays import Array

Frame = pl.DataFrame | pl.LazyFrame
type Schema = Mapping[str, pl.DataType]
TEXT = (pl.String, pl.Categorical, pl.Enum)
HIDDEN = "polars-calib::"  # starts the name of each column that a plan needs only on its way
FEW_ROWS = 30_000  # below this, the streaming engine takes longer to start than to work


def is_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def literal(name: str) -> pl.Expr:
    """The column of exactly this name."""
    if is_pattern(name):
        return each([name])
    return pl.col(name)


def each(names: Iterable[str]) -> pl.Expr:
    """These columns as one expression. Polars works it out for each, and pairs up those of two such expressions.

    For a thousand classes, that is ten times as fast to build as an expression for each.
    """
    return pl.selectors.by_name(list(names)).as_expr()


def renamed(columns: pl.Expr, old: Iterable[str], new: Iterable[str]) -> pl.Expr:
    return columns.name.map(dict(zip(old, new, strict=True)).__getitem__)


def hidden(name: str) -> str:
    return HIDDEN + name


def hidden_names(role: str, count: int) -> list[str]:
    return [f"{HIDDEN}{role} {place}" for place in range(count)]


def frame_of(columns: Iterable[pl.Series], height: int = 0) -> pl.DataFrame:
    """A frame of these columns. A later one replaces its namesake, and `height` counts only if there are none."""
    named = {column.name: column for column in columns}
    if not named:
        return pl.DataFrame(np.empty((height, 0)))
    if "" in named:  # a list is faster, but renames this column
        return pl.DataFrame(named)
    return pl.DataFrame(list(named.values()))


def select(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    return frame_of([frame.get_column(name) for name in names], frame.height)


def nameless(column: pl.Series) -> pl.Series:
    """Most Series methods go through `pl.col(name)`, and fail on a name that looks like a pattern."""
    return column.alias("")


def floats(column: pl.Series) -> Array:
    """The values as Float64, with NaN for null."""
    if column.dtype != pl.Float64:
        column = nameless(column).cast(pl.Float64)
    return column.to_numpy()


def own_categories() -> pl.Categorical:
    """A type that shares its categories with no other, so that their numbers start at 0."""
    return pl.Categorical(hidden(uuid.uuid4().hex))


def indicator(condition: pl.Expr, dtype: type[pl.DataType] = pl.Float64) -> pl.Expr:
    """1, 0 or null. To choose between constants is faster than a cast."""
    return pl.when(condition).then(pl.lit(1, dtype)).when(~condition).then(pl.lit(0, dtype))


def one_or_zero(condition: pl.Expr) -> pl.Expr:
    """An `indicator` that is 0 for null, which is faster still."""
    return pl.when(condition).then(1.0).otherwise(0.0)


def file_scans(frame: Frame) -> set[str]:
    """The lines of a plan that scan files. Each names the first of its files."""
    if isinstance(frame, pl.DataFrame):
        return set()
    steps = frame.explain(optimized=False).splitlines()
    return {step.strip() for step in steps if " SCAN [" in step and "PYTHON" not in step}


def has_rows(rows: pl.LazyFrame) -> bool:
    return not rows.head(1).collect(engine="streaming").is_empty()


def collect(plan: pl.LazyFrame, height: float) -> pl.DataFrame:
    """Run a plan with the engine that suits an input of about this height."""
    if height < FEW_ROWS:
        return plan.collect(engine="in-memory")
    return plan.collect(engine="streaming")
