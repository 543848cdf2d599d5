"""The public `Partitions`: a table in parts, and the executor that reads them."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import CalibError, InputError
from polars_calib.frames import Frame, Schema
from polars_calib.inputs.columns import Column, IntoColumns, formulas_of, row_by_row
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.options import require_between
from polars_calib.partitions import splitting, whole_groups
from polars_calib.partitions.dask_cluster import DaskCluster
from polars_calib.partitions.parts import FittedStep, Part, Reply
from polars_calib.partitions.plan_paths import working_directory
from polars_calib.partitions.tasks import InPlace, run_tasks
from polars_calib.storage.access import DEFAULT_ACCESS, Access, cloud_of, is_remote
from polars_calib.storage.datasets import Dataset, require_same_schema
from polars_calib.storage.sinks import partition_keys, publishing_parts
from polars_calib.streaming.passes import Grouped, Pass, gather, merge
from polars_calib.streaming.sources import FinishPass, Kept, Result, Source, Step
from polars_calib.streaming.transforms import Fitted, FittedTransform, Transform

Job = Callable[[pl.LazyFrame], Result]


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
        self._client_directory: str | None = None  # set in the copy that a worker gets
        self._parts = [Part(plan.lazy()) for plan in plans]
        self.schema = require_same_schema({f"partition {number}": part.plan for number, part in enumerate(self._parts)})

    @classmethod
    def scan_parquet(
        cls, source: str | Path, *, executor: Executor, partition_rows: int | None = None, **options: Any
    ) -> "Partitions":
        """The files of a glob, folder or Delta table. Large files are split and small ones are combined.

        `options` go to Polars. `storage_options` and `credential_provider` also serve the listing and `sink_parquet`.
        """
        if {"n_rows", "row_index_name"} & set(options):
            raise InputError(
                "`n_rows` and `row_index_name` would apply to each file alone, so `Partitions` refuses them."
            )
        if partition_rows is not None:
            require_between(partition_rows, "partition_rows", 1, 2**32 - 1, whole=True)
        dataset = Dataset(source, **options)
        partitions = cls([dataset.scan()], executor=executor)
        partitions._source = source
        partitions._access = dataset.access
        if dataset.is_divisible:
            partitions._parts = partitions._parts_of(dataset, partition_rows)
        return partitions

    def _parts_of(self, dataset: Dataset, wanted: int | None) -> list[Part]:
        heights = dataset.heights()
        if wanted is None:
            rows = sum(heights.values())
            wanted = splitting.rows_per_partition(rows=rows, columns=len(self.schema), threads=self._threads)
        parts = []
        for files, offset, length in splitting.pieces_of(heights, int(wanted)):
            plan = dataset.scan_some(files)
            if offset or length is not None:
                plan = plan.slice(offset, length)
            parts.append(Part(plan, {file: dataset.alone[file] for file in files}))
        return parts

    def filter(self, condition: pl.Expr) -> "Partitions":
        """The rows for which a condition is true. It may look only at its own row, and must precede any transform."""
        if self._parts[0].steps:
            raise InputError("`Partitions` can be filtered only before a transform.")
        self._require_row_by_row([condition])
        result = copy.copy(self)
        result._parts = [replace(part, plan=part.plan.filter(condition)) for part in self._parts]
        return result

    def sink_parquet(self, directory: str | Path, *, partition_by: IntoColumns = (), overwrite: bool = False) -> None:
        """Write a folder of Parquet files, which appears whole or not at all. Every worker must be able to reach it.

        A folder that this package did not write is replaced only with `overwrite=True`.
        """
        keys = partition_keys(self.schema, partition_by)
        self._require_row_by_row(_expressions_of(keys))
        with publishing_parts(directory, keys, overwrite=overwrite, access=self._access_to(directory)) as writer:
            jobs = [partial(writer.write, number) for number in range(len(self._parts))]
            written = [file for files in self._map(jobs, writing=True) for file in files]
            writer.finish(written, self.schema)

    def _access_to(self, directory: str | Path) -> Access:
        """The options for one cloud mean nothing to another."""
        both_remote = is_remote(self._source) and is_remote(directory)
        if both_remote and cloud_of(str(self._source)) != cloud_of(str(directory)):
            return DEFAULT_ACCESS
        return self._access

    # What a job asks of its `Source`:

    def each(self, job: Job[Result], columns: Sequence[Column]) -> Iterator[Result]:
        self._require_row_by_row(_expressions_of(columns))
        return self._map(itertools.repeat(job))

    def keep(self, job: Job[Any], columns: Sequence[Column]) -> Kept | None:
        cluster = DaskCluster.behind(self.executor)
        if cluster is None:
            return None
        self._require_row_by_row(_expressions_of(columns))
        return cluster.keep(self._tasks(itertools.repeat(job)), self._parts[0])

    def gather(self, summing: Pass) -> Grouped[pl.DataFrame]:
        selection = summing.selection
        if summing.merger is None:
            [gathered] = self._on_whole_groups(summing, [partial(whole_groups.gather_whole, summing)])
            return gathered
        tables = self.each(partial(gather, selection, summing.collector), selection.read)
        return merge(selection.keys, summing.merger(), tables)

    def summary(
        self, summing: Pass, finish: FinishPass, schema: Schema, finish_plan: Step | None = None
    ) -> pl.DataFrame:
        if summing.merger is not None:
            return finish(self, self.gather(summing))
        keys = summing.selection.keys_shown_in(schema)
        shares = whole_groups.shares_of(summing, keys, self._threads)
        jobs = [partial(whole_groups.summarise_whole, share, finish) for share in shares]
        return whole_groups.in_order(self._on_whole_groups(summing, jobs), keys)

    def transform(self, transform: Transform) -> "Partitions":
        self._require_row_by_row(_expressions_of(transform.inputs))
        return self._with_step(transform, transform.schema(self.schema))

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], Fitted]) -> "Partitions":
        return self._with_step(FittedStep(transform, fit()), transform.joined.schema(self.schema))

    def _require_row_by_row(self, expressions: Iterable[pl.Expr]) -> None:
        complaint = "each partition would see only its own. Work out that part first, and pass it as a literal."
        for expression in expressions:
            checked = row_by_row(expression, complaint, self.schema)
            pl.LazyFrame(schema=dict(self.schema)).select(checked).collect_schema()

    def _with_step(self, step: Transform | FittedStep, schema: Schema) -> "Partitions":
        result = copy.copy(self)
        result._parts = [replace(part, steps=(*part.steps, step)) for part in self._parts]
        result.schema = schema
        return result

    # Tasks:

    @property
    def _threads(self) -> int:
        """How many tasks may run at once. Only Dask can say, and its workers may still be starting."""
        cluster = DaskCluster.behind(self.executor)
        return (cluster and cluster.threads) or os.cpu_count() or 1

    @property
    def _directory(self) -> str | None:
        return self._client_directory or working_directory()

    def _tasks(self, jobs: Iterable[Job[Result]]) -> Iterator[Callable[[], Reply[Result]]]:
        directory = self._directory
        return (partial(part.run, job, directory) for part, job in zip(self._parts, jobs, strict=False))

    def _map(self, jobs: Iterable[Job[Result]], *, writing: bool = False) -> Iterator[Result]:
        """Run one job on each partition."""
        return self._parts[0].verified(run_tasks(self._impure_executor, self._tasks(jobs), writing=writing))

    @property
    def _impure_executor(self) -> Executor:
        cluster = DaskCluster.behind(self.executor)
        return self.executor if cluster is None else cluster.executor

    def _on_whole_groups(self, summing: Pass, jobs: Sequence[Callable[[Source], Result]]) -> list[Result]:
        """Run jobs that each read all the partitions."""
        columns = summing.selection.read
        self._require_row_by_row(_expressions_of(columns))
        in_place = copy.copy(self)
        in_place.executor = InPlace()
        in_place._access = DEFAULT_ACCESS
        in_place._client_directory = self._directory
        try:
            return list(run_tasks(self._impure_executor, [partial(job, in_place) for job in jobs]))
        except CalibError as error:
            if error.fault is not None:  # the jobs overlap, so their counts of bad rows do not add up
                list(self.each(partial(whole_groups.check_rows, summing.selection), columns))
            raise


def _expressions_of(columns: Sequence[Column]) -> list[pl.Expr]:
    return [formula.argument for formula in formulas_of(columns).values()]
