"""Runs a job's passes and transforms on each partition, through an executor."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from polars_calib.errors import CalibError, InputError
from polars_calib.frames import Schema
from polars_calib.inputs.columns import Column, formulas_of, row_by_row
from polars_calib.streaming.fitted_transforms import FittedTransform, ValuesByCell
from polars_calib.streaming.passes import Grouped, Pass, merge, run_pass
from polars_calib.streaming.sources import FinishPass, Source, Step, WorkerResults
from polars_calib.streaming.transforms import Transform
from polars_calib.text import without_polars_context
lazy from polars_calib.partitions import whole_groups
lazy from polars_calib.partitions.dask_cluster import DaskCluster
lazy from polars_calib.partitions.parts import FittedStep, Part, Reply
lazy from polars_calib.partitions.plan_paths import working_directory
lazy from polars_calib.partitions.tasks import InPlace, run_tasks

type Job[Result] = Callable[[pl.LazyFrame], Result]


@dataclass(frozen=True, kw_only=True)
class Partitioned(Source):
    """The `Source` behind the public `Partitions`."""

    parts: Sequence[Part]
    schema: Schema
    executor: Executor
    for_user: Callable[[Partitioned], Any] | None = None  # turns the result of a transform into `Partitions`
    client_directory: str | None = None  # set in the copy that a worker gets

    def each[Result](self, job: Job[Result], columns: Sequence[Column]) -> Iterator[Result]:
        self.require_row_by_row(expressions_of(columns))
        return self.map(itertools.repeat(job))

    def keep(self, job: Job[Any], columns: Sequence[Column]) -> WorkerResults | None:
        cluster = DaskCluster.behind(self.executor)
        if cluster is None:
            return None
        self.require_row_by_row(expressions_of(columns))
        return cluster.keep(self._tasks(itertools.repeat(job)), self.parts[0])

    def in_one_place[Result](self, job: Callable[[Source], Result]) -> Result:
        [result] = self._each_on_all([job])
        return result

    def run_pass(self, pass_: Pass) -> Grouped[pl.DataFrame]:
        selection = pass_.selection
        if pass_.merger is None:
            [gathered] = self._on_whole_groups(pass_, [partial(whole_groups.run_on_whole, pass_)])
            return gathered
        tables = self.each(partial(run_pass, selection, pass_.collector), selection.read)
        return merge(selection.keys, pass_.merger(), tables)

    def summary(self, pass_: Pass, finish: FinishPass, schema: Schema, finish_plan: Step | None = None) -> pl.DataFrame:
        if pass_.merger is not None:
            return finish(self, self.run_pass(pass_))
        keys = pass_.selection.separable_keys(schema)
        portions = whole_groups.portions_of(pass_, keys, self.threads)
        jobs = [partial(whole_groups.summarise_whole, portion, finish) for portion in portions]
        return whole_groups.in_order(self._on_whole_groups(pass_, jobs), keys)

    def transform(self, transform: Transform) -> Any:
        self.require_row_by_row(expressions_of(transform.inputs))
        return self._with_step(transform, transform.schema(self.schema))

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], ValuesByCell]) -> Any:
        return self._with_step(FittedStep(transform, fit()), transform.joined.schema(self.schema))

    def require_row_by_row(self, expressions: Iterable[pl.Expr]) -> None:
        complaint = "each partition would see only its own. Work out that part first, and pass it as a literal."
        for expression in expressions:
            checked = row_by_row(expression, complaint, self.schema)
            try:
                pl.LazyFrame(schema=dict(self.schema)).select(checked).collect_schema()
            except InputError as error:
                raise InputError(without_polars_context(str(error))) from None

    def _with_step(self, step: Transform | FittedStep, schema: Schema) -> Any:
        parts = [replace(part, steps=(*part.steps, step)) for part in self.parts]
        transformed = replace(self, parts=parts, schema=schema, for_user=None)
        return transformed if self.for_user is None else self.for_user(transformed)

    # Tasks:

    @property
    def threads(self) -> int:
        """How many tasks may run at once. Only Dask can say, and its workers may still be starting."""
        cluster = DaskCluster.behind(self.executor)
        return (cluster and cluster.threads) or os.cpu_count() or 1

    @property
    def _directory(self) -> str | None:
        return self.client_directory or working_directory()

    def _tasks[Result](self, jobs: Iterable[Job[Result]]) -> Iterator[Callable[[], Reply[Result]]]:
        directory = self._directory
        return (partial(part.run, job, directory) for part, job in zip(self.parts, jobs, strict=False))

    def map[Result](self, jobs: Iterable[Job[Result]], *, writing: bool = False) -> Iterator[Result]:
        """Run one job on each partition."""
        return self.parts[0].verified(run_tasks(self._impure_executor, self._tasks(jobs), writing=writing))

    @property
    def _impure_executor(self) -> Executor:
        cluster = DaskCluster.behind(self.executor)
        return self.executor if cluster is None else cluster.executor

    def _each_on_all[Result](self, jobs: Sequence[Callable[[Source], Result]]) -> list[Result]:
        """Run jobs that each read all the partitions."""
        in_place = replace(self, executor=InPlace(), for_user=None, client_directory=self._directory)
        return list(run_tasks(self._impure_executor, [partial(job, in_place) for job in jobs]))

    def _on_whole_groups[Result](self, pass_: Pass, jobs: Sequence[Callable[[Source], Result]]) -> list[Result]:
        """The same for jobs that share a pass, whose bad rows are counted once."""
        columns = pass_.selection.read
        self.require_row_by_row(expressions_of(columns))
        try:
            return self._each_on_all(jobs)
        except CalibError as error:
            if error.fault is not None:  # the jobs overlap, so their counts of bad rows do not add up
                list(self.each(partial(whole_groups.check_rows, pass_.selection), columns))
            raise


def expressions_of(columns: Sequence[Column]) -> list[pl.Expr]:
    return [formula.argument for formula in formulas_of(columns).values()]
