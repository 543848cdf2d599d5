"""Runs the same plans on several machines, through any `concurrent.futures.Executor`."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

import polars as pl

from polars_calib.errors import CalibError, InputError
from polars_calib.frames import Frame, Schema
from polars_calib.inputs.columns import Column, IntoColumns, formulas_of, row_by_row
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.guard import explaining_faults
from polars_calib.storage.access import DEFAULT_ACCESS, Access, cloud_of, is_remote
from polars_calib.storage.datasets import Dataset, naming_damage, require_same_schema
from polars_calib.storage.plan_paths import require_same_files, working_directory
from polars_calib.storage.sinks import partition_keys, publishing_parts
from polars_calib.streaming.passes import Grouped, Pass, log, merge
from polars_calib.streaming.sources import Result, Source
from polars_calib.streaming.transforms import Fitted, FittedTransform, Transform, Written

TASKS_AHEAD = 256
LONG_REPLIES_AHEAD = 4  # each may be as long as its partition, so few may wait here


class _FittedStep(NamedTuple):
    transform: FittedTransform
    fitted: Fitted


class _Reply(NamedTuple, Generic[Result]):
    result: Result
    written: dict[int, list[Written]]  # for the fitted step at each place, the sums of the rows that it wrote


@dataclass(frozen=True)
class _Part:
    """One partition's plan, and the transforms that follow it."""

    plan: pl.LazyFrame
    file: str | None = None
    steps: tuple[Transform | _FittedStep, ...] = ()

    def run(self, job: Callable[[pl.LazyFrame], Result], client_directory: str | None) -> _Reply[Result]:
        require_same_files(self.plan, client_directory)
        written: dict[int, list[Written]] = {}
        with naming_damage({self.file: self.plan} if self.file else {}):
            try:
                with explaining_faults():
                    return _Reply(job(self._transformed(written)), written)
            except CalibError as error:
                if error.fault is not None:  # Pandera's account does not pickle whole, and the client makes its own
                    error.__cause__ = None
                raise

    def _transformed(self, written: dict[int, list[Written]]) -> pl.LazyFrame:
        plan = self.plan
        for place, step in enumerate(self.steps):
            if isinstance(step, Transform):
                plan = step.tidied(step.computed(plan))
            else:
                table = step.transform.table(step.fitted)
                plan = step.transform.watched(plan, table, partial(written.__setitem__, place))
        return plan


class Partitions(Source):
    """LazyFrames with one schema that together make a table, and the executor that reads them.

    `.calib` has the same methods as on a frame. Summaries give a DataFrame. Transforms fit at once, and give
    `Partitions` whose `sink_parquet` writes the result.
    """

    calib: Any  # the namespace, which the package attaches

    def __init__(self, plans: Iterable[Frame], *, executor: Executor) -> None:
        refuse_foreign(plans, "`Partitions`")
        plans = [plans] if isinstance(plans, Frame) else list(plans)
        for plan in plans:
            refuse_foreign(plan, "`Partitions`")
        if not plans or not all(isinstance(plan, Frame) for plan in plans):
            raise InputError("`Partitions` needs a list of one or more LazyFrames.")
        if not callable(getattr(executor, "submit", None)):
            raise InputError("`executor` must be a concurrent.futures.Executor, such as `Client().get_executor()`.")
        self.executor = executor
        self._source: str | Path = ""
        self._access = DEFAULT_ACCESS
        self._parts = [_Part(plan.lazy()) for plan in plans]
        self.schema = require_same_schema({f"partition {number}": part.plan for number, part in enumerate(self._parts)})

    @classmethod
    def scan_parquet(cls, source: str | Path, *, executor: Executor, **options: Any) -> "Partitions":
        """One partition for each file of a glob, folder or Delta table. Hive keys come from the paths.

        `options` go to Polars. `storage_options` and `credential_provider` also serve the listing and `sink_parquet`.
        """
        if {"n_rows", "row_index_name"} & set(options):
            raise InputError(
                "`n_rows` and `row_index_name` would apply to each file alone, so `Partitions` refuses them."
            )
        dataset = Dataset(source, **options)
        plans = dataset.scan_each()
        partitions = cls(plans.values(), executor=executor)
        partitions._parts = [_Part(plan, file) for file, plan in plans.items()]
        partitions._source = source
        partitions._access = dataset.access
        return partitions

    def filter(self, condition: pl.Expr) -> "Partitions":
        """The rows for which a condition is true. It may look only at its own row, and must precede any transform."""
        if self._parts[0].steps:
            raise InputError("`Partitions` can be filtered only before a transform.")
        if not condition.meta.is_row_separable(schema=dict(self.schema)):
            raise InputError(
                "The condition looks at other rows, but each partition would see only its own. "
                "Work out that part first, and write its value into the condition."
            )
        result = copy.copy(self)
        result._parts = [replace(part, plan=part.plan.filter(condition)) for part in self._parts]
        return result

    def sink_parquet(self, directory: str | Path, *, partition_by: IntoColumns = (), overwrite: bool = False) -> None:
        """Write a folder of Parquet files, which appears whole or not at all. Every worker must be able to reach it.

        A folder that this package did not write is replaced only with `overwrite=True`.
        """
        keys = partition_keys(self.schema, partition_by)
        self._require_row_by_row(keys)
        with publishing_parts(directory, keys, overwrite=overwrite, access=self._access_to(directory)) as writer:
            jobs = [partial(writer.write, number) for number in range(len(self._parts))]
            replies = self._map(jobs, TASKS_AHEAD, writing=True)
            written = [file for files in replies for file in files]
            writer.finish(written, self.schema)

    def _access_to(self, directory: str | Path) -> Access:
        """The options for one cloud mean nothing to another."""
        both_remote = is_remote(self._source) and is_remote(directory)
        if both_remote and cloud_of(str(self._source)) != cloud_of(str(directory)):
            return DEFAULT_ACCESS
        return self._access

    def each(self, job: Callable[[pl.LazyFrame], Result], columns: Sequence[Column]) -> Iterator[Result]:
        self._require_row_by_row(columns)
        return self._map(itertools.repeat(job), TASKS_AHEAD)

    def gather(self, summing: Pass) -> Grouped[pl.DataFrame]:
        self._require_row_by_row([*summing.selection.by, *summing.selection.inputs])
        ahead = LONG_REPLIES_AHEAD if summing.long_replies else TASKS_AHEAD
        return merge(summing.selection.keys, summing.merger(), self._map(itertools.repeat(summing.on_worker), ahead))

    def transform(self, transform: Transform) -> "Partitions":
        self._require_row_by_row(transform.inputs)
        return self._with_step(transform, transform.schema(self.schema))

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], Fitted]) -> "Partitions":
        return self._with_step(_FittedStep(transform, fit()), transform.joined.schema(self.schema))

    def _require_row_by_row(self, columns: Sequence[Column]) -> None:
        complaint = "each partition would see only its own. Work out that part first, and pass it as a literal."
        for formula in formulas_of(columns).values():
            checked = row_by_row(formula.argument, complaint, self.schema)
            pl.LazyFrame(schema=dict(self.schema)).select(checked).collect_schema()

    def _with_step(self, step: Transform | _FittedStep, schema: Schema) -> "Partitions":
        result = copy.copy(self)
        result._parts = [replace(part, steps=(*part.steps, step)) for part in self._parts]
        result.schema = schema
        return result

    def _map(
        self, jobs: Iterable[Callable[[pl.LazyFrame], Result]], ahead: int, *, writing: bool = False
    ) -> Iterator[Result]:
        """Run one job on each partition, then check that the transforms met the rows that they were fitted to."""
        written: dict[int, Written] = {}
        directory = working_directory()
        tasks = (partial(part.run, job, directory) for part, job in zip(self._parts, jobs, strict=False))
        with closing(_submitted(self.executor, tasks, ahead, writing=writing)) as futures:
            for done, reply in enumerate(_results(futures), 1):
                log.debug("partition %d of %d", done, len(self._parts))
                for place, runs in reply.written.items():
                    written[place] = sum(runs, written.get(place, Written()))
                yield reply.result
        for place, sums in written.items():
            step = self._parts[0].steps[place]
            assert isinstance(step, _FittedStep)
            step.transform.verify(step.fitted, [sums])


def _submitted(
    executor: Executor, tasks: Iterable[Callable[[], Result]], ahead: int, *, writing: bool
) -> Generator[Future[Result], None, None]:
    """The tasks' futures in order, submitted only a little ahead."""
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(task))
            if len(pending) >= ahead:
                yield pending[0]  # it stays pending while the caller waits, who may be interrupted
                pending.popleft()
        while pending:
            yield pending[0]
            pending.popleft()
    finally:
        if writing:
            # Dask reports a cancelled task as done while it still runs, and it would write after the clean-up.
            wait([future for future in pending if not future.done()])
        else:
            for future in pending:
                future.cancel()


def _results(futures: Iterable[Future[Result]]) -> Iterator[Result]:
    """Each result until a partition has bad rows. The rest then run only to complete the count."""
    fault = None
    for future in futures:
        try:
            result = future.result()
        except CalibError as error:
            if error.fault is None:
                raise
            fault = error.fault if fault is None else fault + error.fault
            continue
        if fault is None:
            yield result
    if fault is not None:
        raise fault.exception()
