"""Runs the same passes on several machines, through any `concurrent.futures.Executor`."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame, on_executor
from polars_calib.execution.datasets import require_same_schema, scan_each, sink_parts
from polars_calib.execution.publishing import publishing_folder
from polars_calib.execution.rows import Kernel, Reading, Rows, sum_frame
from polars_calib.execution.sources import Source, now
from polars_calib.execution.totals import Totals
from polars_calib.execution.transforms import Transform, reporting_faults, transform_stream
from polars_calib.inputs.columns import key_names, literal

T = TypeVar("T")
log = logging.getLogger("polars_calib")
TASKS_AHEAD = 256


@dataclass(frozen=True)
class _Part:
    """One partition's plan, and the fitted transforms that follow it."""

    plan: pl.LazyFrame
    transforms: tuple[Transform, ...] = ()

    def build(self, written: list[Sums]) -> pl.LazyFrame:
        """The plan with its transforms, each of which leaves its sums in `written` when it has run."""
        plan = self.plan
        for transform in self.transforms:
            plan = transform_stream(
                plan,
                plan.collect_schema(),
                transform.outputs,
                partial(_same, transform),
                lambda _, sums: written.append(sums.result()),
            )
        return plan


def _same(transform: Transform) -> Transform:
    return transform


def _run(job: Callable[[Frame], T], part: _Part) -> T:
    return job(part.build([]))


def _sink(folder: str, partition_by: Sequence[str], numbered: tuple[int, _Part]) -> list[Sums]:
    number, part = numbered
    sink_parts(part.build(written := list[Sums]()), folder, partition_by, number)
    return written


def _tally(columns: Sequence[str], frame: Frame) -> tuple[pl.DataFrame, pl.Series]:
    names = {str(place): name for place, name in enumerate(dict.fromkeys(columns))}
    rows = frame.lazy().group_by(literal(name).alias(plain) for plain, name in names.items()).len().collect()
    return pl.DataFrame([rows[plain].alias(name) for plain, name in names.items()]), rows["len"]


class Partitions(Source):
    """LazyFrames with one schema that together make a table, and the executor that reads them.

    `.calib` has the same methods as on a frame. Summaries give a DataFrame. Transforms fit at once, and give
    `Partitions` whose `sink_parquet` writes the result.
    """

    calib: Any  # the namespace, which the package attaches

    def __init__(self, plans: Iterable[Frame], *, executor: Executor) -> None:
        plans = list(plans) if not isinstance(plans, Frame) else [plans]
        if not plans or not all(isinstance(plan, Frame) for plan in plans):
            raise InputError("`Partitions` needs a list of one or more LazyFrames.")
        if not callable(getattr(executor, "submit", None)):
            raise InputError("`executor` must be a concurrent.futures.Executor, such as `Client().get_executor()`.")
        self._parts, self.executor = [_Part(plan.lazy()) for plan in plans], executor
        self.schema = require_same_schema({f"partition {number}": part.plan for number, part in enumerate(self._parts)})
        self._input: str | None = None

    @classmethod
    def scan_parquet(cls, source: str | Path, *, executor: Executor, **options: Any) -> "Partitions":
        """One partition for each file of a glob or folder. Hive keys come from the paths; `options` go to Polars."""
        partitions = cls(scan_each(source, **options), executor=executor)
        partitions._input = str(source)
        return partitions

    @property
    def plans(self) -> list[pl.LazyFrame]:
        return [part.build([]) for part in self._parts]

    def sink_parquet(self, directory: str | Path, *, partition_by: str | Sequence[str] = ()) -> None:
        """Write a folder of Parquet files, which appears whole or not at all. Every worker must be able to reach it."""
        keys = key_names(self.schema, partition_by, role="partition_by")
        transforms = self._parts[0].transforms
        written = [Totals() for _ in transforms]
        with reporting_faults(), publishing_folder(directory, source=self._input) as folder:
            for sums in self._map(partial(_sink, folder, keys), enumerate(self._parts)):
                for totals, own in zip(written, sums, strict=True):
                    totals.merge_all(own)
            for transform, totals in zip(transforms, written, strict=True):
                transform.verify(totals)

    def _map(self, work: Callable[[Any], T], items: Iterable[Any], ahead: int = TASKS_AHEAD) -> Iterator[T]:
        with closing(on_executor(self.executor, work, items, ahead)) as results:
            for done, result in enumerate(results, 1):
                log.debug("partition %d of %d", done, len(self._parts))
                yield result

    def each(self, job: Callable[[Frame], T]) -> Iterator[T]:
        return self._map(partial(_run, job), self._parts)

    def tallies(self, columns: Sequence[str], rows: int) -> Iterator[tuple[pl.DataFrame, pl.Series | None]]:
        # A tally can be as long as its partition, so few may wait here.
        for frame, repeats in self._map(partial(_run, partial(_tally, columns)), self._parts, ahead=4):
            yield from (
                (frame.slice(start, rows), repeats.slice(start, rows)) for start in range(0, frame.height, rows)
            )

    @contextmanager
    def hold(self, reading: Reading) -> Iterator[Rows]:
        found = self.survey(reading)

        def run(kernel: Kernel, active: Array | None) -> Sums:
            totals = Totals()
            for sums in self.each(partial(sum_frame, reading, found.keys, kernel, active)):
                totals.merge_all(sums)
            return totals.result(found.keys.height)

        yield Rows(found, run)

    def transform(self, fit: Callable[[], Transform], outputs: Sequence[str]) -> "Partitions":
        transform, result = now(fit), copy.copy(self)
        result._parts = [_Part(part.plan, (*part.transforms, transform)) for part in self._parts]
        result.schema = {**self.schema, **dict.fromkeys(outputs, pl.Float64())}
        return result
