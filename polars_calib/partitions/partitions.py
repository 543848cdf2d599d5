"""The public `Partitions`: a table in parts, and the executor that reads them."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import CalibError, InputError
from polars_calib.frames import Frame, Schema
from polars_calib.inputs.columns import Column, IntoColumns, find_column, formulas_of, row_by_row
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.options import require_between
from polars_calib.storage.access import DEFAULT_ACCESS, Access, cloud_of, is_remote
from polars_calib.storage.datasets import Dataset, require_same_schema
from polars_calib.storage.sinks import partition_keys, publishing_parts
from polars_calib.streaming.passes import Grouped, Pass, gather, merge
from polars_calib.streaming.sources import FinishPass, Kept, Source, Step
from polars_calib.streaming.transforms import Fitted, FittedTransform, Transform
lazy from polars_calib.partitions import splitting, whole_groups
lazy from polars_calib.partitions.dask_cluster import DaskCluster
lazy from polars_calib.partitions.parts import FittedStep, Part, Reply
lazy from polars_calib.partitions.plan_paths import working_directory
lazy from polars_calib.partitions.tasks import InPlace, run_tasks

type Job[Result] = Callable[[pl.LazyFrame], Result]


class Partitions(Source):
    """A table that is cut into parts, so that several threads or machines can work on it.

    `.calib` has the same methods as on a frame. A summary, such as `score`, runs at once and gives a DataFrame. A
    transform, such as `rake`, fits at once and gives new `Partitions`, whose `sink_parquet` writes the rows.
    A group may span several parts. To start from files, use `Partitions.scan_parquet`.

    Parameters
    ----------
    plans
        One LazyFrame or DataFrame for each part. All must have the same columns and types.
    executor
        What runs the tasks: any `concurrent.futures.Executor`, such as Dask's `Client().get_executor()`.

    Raises
    ------
    InputError
        If there are no frames, their schemas differ, or `executor` is not an executor.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> monday = pl.LazyFrame({"p": [0.2, 0.9], "won": [0, 1]})
    >>> tuesday = pl.LazyFrame({"p": [0.6, 0.7], "won": [0, 1]})
    >>> with ThreadPoolExecutor(2) as executor:
    ...     scores = calib.Partitions([monday, tuesday], executor=executor).calib.score("p", "won")
    >>> scores.select("n", pl.col("brier").round(3))
    shape: (1, 2)
    ┌─────┬───────┐
    │ n   ┆ brier │
    │ --- ┆ ---   │
    │ i64 ┆ f64   │
    ╞═════╪═══════╡
    │ 4   ┆ 0.125 │
    └─────┴───────┘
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
    ) -> Partitions:
        """Make partitions from Parquet files. Large files are split, and small ones are combined.

        Parameters
        ----------
        source
            A file, folder, glob or Delta table, on a disk or in an object store. Every worker must be able to read it.
        executor
            As for `Partitions`.
        partition_rows
            About how many rows a partition should have. By default it suits the table and the number of threads.
        **options
            Passed to `polars.scan_parquet`. `storage_options` and `credential_provider` are also used to list the
            files, and by `sink_parquet`.

        Returns
        -------
        Partitions
            The table. Only the files' metadata has been read so far.

        Raises
        ------
        InputError
            If no file is found, a file is damaged or has another schema, or `options` has `n_rows` or
            `row_index_name`, which would apply to each file alone.

        Examples
        --------
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> pl.DataFrame({"p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]}).write_parquet("games.parquet")
        >>> with ThreadPoolExecutor(2) as executor:
        ...     games = calib.Partitions.scan_parquet("games.parquet", executor=executor, partition_rows=2)
        ...     scores = games.calib.score("p", "won")
        >>> scores.select("n", pl.col("brier").round(3))
        shape: (1, 2)
        ┌─────┬───────┐
        │ n   ┆ brier │
        │ --- ┆ ---   │
        │ i64 ┆ f64   │
        ╞═════╪═══════╡
        │ 4   ┆ 0.125 │
        └─────┴───────┘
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
        version_of = cache(dataset.version_of)
        for files, offset, length in splitting.pieces_of(heights, int(wanted)):
            part = Part(dataset.scan_some(files), {file: dataset.alone[file] for file in files})
            if offset or length is not None:
                part = replace(part, plan=part.plan.slice(offset, length), version=version_of(files[0]))
            parts.append(part)
        return parts

    def filter(self, condition: pl.Expr) -> Partitions:
        """Keep the rows for which a condition is true.

        Parameters
        ----------
        condition
            A Boolean expression that looks only at its own row.

        Returns
        -------
        Partitions
            The rows that are kept. None is read yet.

        Raises
        ------
        InputError
            If the condition names an unknown column or looks at other rows, as `mean` and `rank` do, or a transform
            has already been called.

        Examples
        --------
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> games = pl.LazyFrame({"season": [1, 1, 2, 2], "p": [0.2, 0.9, 0.6, 0.7], "won": [0, 1, 0, 1]})
        >>> with ThreadPoolExecutor(2) as executor:
        ...     latest = calib.Partitions([games], executor=executor).filter(pl.col("season") == 2)
        ...     scores = latest.calib.score("p", "won")
        >>> scores.select("n", pl.col("brier").round(3))
        shape: (1, 2)
        ┌─────┬───────┐
        │ n   ┆ brier │
        │ --- ┆ ---   │
        │ i64 ┆ f64   │
        ╞═════╪═══════╡
        │ 2   ┆ 0.225 │
        └─────┴───────┘
        """
        if self._parts[0].steps:
            raise InputError("`Partitions` can be filtered only before a transform.")
        find_column(self.schema, condition, "condition")
        self._require_row_by_row([condition])
        result = copy.copy(self)
        result._parts = [replace(part, plan=part.plan.filter(condition)) for part in self._parts]
        return result

    def sink_parquet(self, directory: str | Path, *, partition_by: IntoColumns = (), overwrite: bool = False) -> None:
        """Write the rows now, as a folder of Parquet files. If the job fails, an old folder stays as it was.

        Parameters
        ----------
        directory
            The folder, which every worker must be able to reach. On a disk it appears whole or not at all. In an
            object store it must be empty, and the files are deleted if the job fails.
        partition_by
            Key columns. Each of their values gets a subfolder, such as `county=01001`.
        overwrite
            Replace a folder that this package did not write, or one of which the job updates only some Hive folders.
            All that is in it is lost.

        Raises
        ------
        InputError
            If the folder holds other files and `overwrite` is false, a worker cannot reach it, or a row is invalid
            for an earlier transform.

        Examples
        --------
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> parts = [pl.LazyFrame({"p": [0.2]}), pl.LazyFrame({"p": [0.5]})]
        >>> with ThreadPoolExecutor(2) as executor:
        ...     calib.Partitions(parts, executor=executor).calib.rake({"p": 0.65}).sink_parquet("raked")
        >>> pl.read_parquet("raked").select(pl.col("p").round(2))
        shape: (2, 1)
        ┌─────┐
        │ p   │
        │ --- │
        │ f64 │
        ╞═════╡
        │ 0.5 │
        │ 0.8 │
        └─────┘
        """
        keys = partition_keys(self.schema, partition_by)
        self._require_row_by_row(_expressions_of(keys))
        inputs, access = [part.plan for part in self._parts], self._access_to(directory)
        with publishing_parts(directory, keys, inputs=inputs, overwrite=overwrite, access=access) as writer:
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

    def each[Result](self, job: Job[Result], columns: Sequence[Column]) -> Iterator[Result]:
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

    def transform(self, transform: Transform) -> Partitions:
        self._require_row_by_row(_expressions_of(transform.inputs))
        return self._with_step(transform, transform.schema(self.schema))

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], Fitted]) -> Partitions:
        return self._with_step(FittedStep(transform, fit()), transform.joined.schema(self.schema))

    def _require_row_by_row(self, expressions: Iterable[pl.Expr]) -> None:
        complaint = "each partition would see only its own. Work out that part first, and pass it as a literal."
        for expression in expressions:
            checked = row_by_row(expression, complaint, self.schema)
            pl.LazyFrame(schema=dict(self.schema)).select(checked).collect_schema()

    def _with_step(self, step: Transform | FittedStep, schema: Schema) -> Partitions:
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

    def _tasks[Result](self, jobs: Iterable[Job[Result]]) -> Iterator[Callable[[], Reply[Result]]]:
        directory = self._directory
        return (partial(part.run, job, directory) for part, job in zip(self._parts, jobs, strict=False))

    def _map[Result](self, jobs: Iterable[Job[Result]], *, writing: bool = False) -> Iterator[Result]:
        """Run one job on each partition."""
        return self._parts[0].verified(run_tasks(self._impure_executor, self._tasks(jobs), writing=writing))

    @property
    def _impure_executor(self) -> Executor:
        cluster = DaskCluster.behind(self.executor)
        return self.executor if cluster is None else cluster.executor

    def _on_whole_groups[Result](self, summing: Pass, jobs: Sequence[Callable[[Source], Result]]) -> list[Result]:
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
