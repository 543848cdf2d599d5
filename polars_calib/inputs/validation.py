"""The Pandera schemas that hold the rules. Nothing imports this module until it is needed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError

from polars_calib.frames import is_pattern
from polars_calib.inputs.faults import uncounted_error
from polars_calib.inputs.guard import VALID, behind_guard, valid_rows
from polars_calib.inputs.rules import Rule
from polars_calib.polars_threads import spare_thread


class _OwnCheck(pa.Check):
    """A rule or the check of types, as opposed to a check that the user added."""

    @classmethod
    def get_backend(cls, check_obj: Any) -> Any:
        return pa.Check.get_backend(check_obj)  # Pandera looks it up by the exact class


class RuleCheck(_OwnCheck):
    """A check whose expression a plan can evaluate too."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(partial(_evaluate, rule), name=rule.claim, error=rule.claim)
        self.rule = rule


def _evaluate(rule: Rule, data: pa.PolarsData) -> pl.LazyFrame:
    return data.lazyframe.select(valid=rule.holds.fill_null(True))


class Schema(pa.DataFrameSchema):
    """A schema that checks a LazyFrame's values as they stream by. Pandera alone checks only its names."""

    @classmethod
    def get_backend(cls, *args: Any, **options: Any) -> Any:
        return pa.DataFrameSchema.get_backend(*args, **options)  # Pandera looks it up by the exact class

    @property
    def rules(self) -> list[Rule]:
        return [check.rule for check in self.checks if isinstance(check, RuleCheck)]

    def validate(
        self,
        check_obj: Any,
        head: int | None = None,
        tail: int | None = None,
        sample: int | None = None,
        random_state: int | None = None,
        lazy: bool = False,
        inplace: bool = False,
    ) -> Any:
        """Check a DataFrame now, or a LazyFrame when it is collected.

        A report of all failures (`lazy=True`), a subset of the rows, unique keys and checks of your own may each need
        the whole frame, so with them a LazyFrame is held in memory.
        """
        validate = partial(
            self._validate_values, head=head, tail=tail, sample=sample, random_state=random_state, lazy=lazy
        )
        if not isinstance(check_obj, pl.LazyFrame):
            return validate(check_obj, inplace=inplace)
        schema = self._validate_values(pl.DataFrame(schema=check_obj.collect_schema()), lazy=lazy).schema
        row_by_row = self._has_only_rules and all(size is None for size in (head, tail, sample))
        streams = row_by_row and not lazy
        checked = check_obj.map_batches(
            partial(_marked_valid, self._validate_batch if streams else validate),
            schema={**schema, VALID: pl.Boolean},
            streamable=streams,
            predicate_pushdown=row_by_row,
        )
        judged = [column.source for rule in self.rules for column in rule.columns]
        return behind_guard(checked, [*judged, *(name for name in self.columns if name in schema)])

    @property
    def _has_only_rules(self) -> bool:
        """Whether a batch that keeps the rules would pass Pandera unchanged."""
        if not all(isinstance(check, _OwnCheck) for check in self.checks):
            return False
        return self == Schema(_any_values(self.columns), checks=self.checks)

    def _validate_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Pandera runs queries, which a callback seldom may. So it sees only bad batches."""
        if not self.rules or valid_rows(batch, self).all():
            return batch
        with spare_thread() as may_query:
            if may_query:
                return self._validate_values(batch)
        raise SchemaError(self, batch, str(uncounted_error(batch, self.rules)))  # type: ignore[no-untyped-call]

    def _validate_values(self, frame: pl.DataFrame, **options: Any) -> pl.DataFrame:
        with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
            return super().validate(frame, **options)


def _marked_valid(validate: Callable[[pl.DataFrame], pl.DataFrame], batch: pl.DataFrame) -> pl.DataFrame:
    return validate(batch).with_columns(pl.lit(True).alias(VALID))


def schema_of(rules: Sequence[Rule]) -> Schema:
    return Schema(checks=[RuleCheck(rule) for rule in rules])


def public_schema(
    schema: Schema, names: Sequence[str], check_types: Callable[[Any], Any], unique: Sequence[str] = ()
) -> Schema:
    """The schema, with the checks of names and types that a method makes at the call. `check_types` raises."""
    types = _OwnCheck(partial(_types_fit, check_types), name="names and types")
    return Schema(_any_values(names), checks=[types, *schema.checks], unique=list(unique) or None)


def _any_values(names: Iterable[str]) -> dict[str, pa.Column]:
    return {name: pa.Column(nullable=True) for name in names if not is_pattern(name)}


def _types_fit(check_types: Callable[[Any], Any], data: pa.PolarsData) -> bool:
    check_types(data.lazyframe.collect_schema())  # Pandera reports what this raises
    return True


def explain(rule: Rule, rows: pl.DataFrame) -> Exception | None:
    """Pandera's own account of rows that break a rule."""
    try:
        schema_of([rule]).validate(rows)
    except (SchemaError, pl.exceptions.PolarsError) as error:  # Pandera reads some column names as patterns
        return error
    return None
