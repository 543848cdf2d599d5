"""Runs the same passes on several machines, through any `concurrent.futures.Executor`."""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from polars_calib.arrays import Array, Sums
from polars_calib.errors import InputError
from polars_calib.execution.batches import Frame, on_executor
from polars_calib.execution.datasets import list_files, require_same_schema, scan_each, sink_parts
from polars_calib.execution.publishing import publishing_folder
from polars_calib.execution.rows import CHANGED, Kernel, Reading, Rows, sum_frame
from polars_calib.execution.sources import Source, now
from polars_calib.execution.totals import Totals
from polars_calib.execution.transforms import Transform, as_plan, reporting_faults, transform_batches
from polars_calib.inputs.columns import key_names, literal

T = TypeVar("T")
log = logging.getLogger("polars_calib")
TASKS_AHEAD = 256


@dataclass(frozen=True)
class _Part:
    """One partition's plan, and the fitted transforms that follow it."""

    plan: pl.LazyFrame
    transforms: tuple[Transform, ...] = ()

    def build(self, written: Sequence[Totals]) -> pl.LazyFrame:
        """The plan with its transforms, each of which adds up what it writes."""
        plan = self.plan
        for transform, totals in zip(self.transforms, written, strict=True):
            plan = as_plan(partial(transform_batches, plan, transform, written=totals), plan, transform.outputs)
        return plan


def _run(task: tuple[Callable[[Frame], T], _Part]) -> tuple[T, list[Sums]]:
    job, part = task
    result = job(part.build(written := [Totals() for _ in part.transforms]))
    return result, [totals.result() for totals in written]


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
        self._files: list[str] = []

    @classmethod
    def scan_parquet(cls, source: str | Path, *, executor: Executor, **options: Any) -> "Partitions":
        """One partition for each file of a glob or folder. Hive keys come from the paths; `options` go to Polars."""
        if {"n_rows", "row_index_name"} & set(options):
            raise InputError(
                "`n_rows` and `row_index_name` would apply to each file alone, so `Partitions` refuses them."
            )
        partitions = cls(scan_each(source, **options), executor=executor)
        partitions._files = list_files(source)
        return partitions

    def sink_parquet(self, directory: str | Path, *, partition_by: str | Sequence[str] = ()) -> None:
        """Write a folder of Parquet files, which appears whole or not at all. Every worker must be able to reach it."""
        keys = key_names(self.schema, partition_by, role="partition_by")
        with reporting_faults(), publishing_folder(directory, self._files) as folder:
            list(self._map(partial(sink_parts, folder, keys, number) for number in range(len(self._parts))))

    def _map(self, jobs: Iterable[Callable[[Frame], T]], ahead: int = TASKS_AHEAD) -> Iterator[T]:
        """Run one job on each partition, then check that the transforms met the rows that they were fitted to."""
        written = {transform: Totals() for transform in self._parts[0].transforms}
        with closing(on_executor(self.executor, _run, zip(jobs, self._parts, strict=False), ahead)) as results:
            for done, (result, sums) in enumerate(results, 1):
                log.debug("partition %d of %d", done, len(self._parts))
                for totals, own in zip(written.values(), sums, strict=True):
                    totals.merge_all(own)
                yield result
        for transform, totals in written.items():
            transform.verify(totals)

    def each(self, job: Callable[[Frame], T]) -> Iterator[T]:
        return self._map(itertools.repeat(job))

    def tallies(self, columns: Sequence[str], rows: int) -> Iterator[tuple[pl.DataFrame, pl.Series | None]]:
        # A tally can be as long as its partition, so few may wait here.
        for frame, repeats in self._map(itertools.repeat(partial(_tally, columns)), ahead=4):
            yield from (
                (frame.slice(start, rows), repeats.slice(start, rows)) for start in range(0, frame.height, rows)
            )

    @contextmanager
    def hold(self, reading: Reading) -> Iterator[Rows]:
        found, checksums = self.survey(reading), list[float]()

        def run(kernel: Kernel, active: Array | None) -> Sums:
            totals = Totals()
            for sums in self.each(partial(sum_frame, reading, found.keys, kernel, active)):
                totals.merge_all(sums)
            # Each pass reads the source again. If it keeps changing, no solver can converge, and that is the cause.
            sums = totals.result(found.keys.height)
            checksums.append(sums.pop("checksum", np.zeros(1)).sum())
            if not math.isclose(checksums[0], checksums[-1], rel_tol=1e-10):
                raise InputError(CHANGED)
            return sums

        yield Rows(found, run)

    def transform(self, fit: Callable[[], Transform], outputs: Sequence[str]) -> "Partitions":
        transform, result = now(fit), copy.copy(self)
        result._parts = [_Part(part.plan, (*part.transforms, transform)) for part in self._parts]
        result.schema = {**self.schema, **dict.fromkeys(outputs, pl.Float64())}
        return result
