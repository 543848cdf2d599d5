"""The rules as Pandera schemas. Nothing imports this module until it is needed."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError

from polars_calib.inputs.columns import listing
from polars_calib.inputs.rules import Rule


class Schema(pa.DataFrameSchema):
    """A schema that checks a LazyFrame's values as they stream by; Pandera alone checks only its names."""

    @classmethod
    def get_backend(cls, *args: Any, **options: Any) -> Any:
        return pa.DataFrameSchema.get_backend(*args, **options)  # Pandera looks it up by the exact class

    def validate(self, check_obj: Any, *args: Any, **options: Any) -> Any:
        def validate_values(frame: pl.DataFrame) -> pl.DataFrame:
            with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
                return pa.DataFrameSchema.validate(self, frame, *args, **options)

        if not isinstance(check_obj, pl.LazyFrame):
            return validate_values(check_obj)
        schema = validate_values(pl.DataFrame(schema=check_obj.collect_schema())).schema
        # Uniqueness spans batches. Only targets ask for it, and they are small.
        return check_obj.map_batches(validate_values, schema=schema, streamable=not self.unique)


def _run(rule: Rule, data: pa.PolarsData) -> pl.LazyFrame:
    return data.lazyframe.select(valid=pl.all_horizontal(rule.expressions()))


def _types(check: Callable[[Any], Any], data: pa.PolarsData) -> bool:
    check(data.lazyframe.collect_schema())  # Pandera reports what this raises
    return True


def schema_of(rules: Sequence[Rule], types: Callable[[Any], Any] | None = None, unique: Sequence[str] = ()) -> Schema:
    """`types` raises if a frame's names or types are wrong."""
    named = [*unique, *(name for rule in rules for name in rule.columns)]
    columns = {
        name: pa.Column(nullable=True) for name in named if not re.fullmatch(r"\^.*\$|\*", name)
    }  # Pandera's patterns
    claims = [f"{listing(rule.columns)} must {rule.must}" for rule in rules]
    checks = [pa.Check(partial(_run, r), name=claim, error=claim) for r, claim in zip(rules, claims, strict=True)]
    first = [pa.Check(partial(_types, types), name="names and types")] if types else []
    return Schema(columns, checks=first + checks, unique=list(unique) or None)


def explain(rule: Rule, rows: pl.DataFrame) -> Exception | None:
    """Pandera's own account of rows that break a rule."""
    try:
        schema_of([rule]).validate(rows)
    except (SchemaError, pl.exceptions.PolarsError) as error:  # Pandera reads some column names as patterns
        return error
    return None
