"""The public `Partitions`: a table in parts, and the executor that reads them."""

import copy
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from polars_calib.errors import InputError
from polars_calib.frames import Frame, Schema, has_rows
from polars_calib.inputs.columns import IntoColumn, IntoColumns, find_column
from polars_calib.inputs.foreign import refuse_foreign
from polars_calib.inputs.options import require_between
from polars_calib.storage.access import DEFAULT_ACCESS, Access, cloud_of, is_remote
from polars_calib.storage.datasets import Dataset, require_same_schema
from polars_calib.storage.sinks import partition_keys, publishing_parts
lazy from polars_calib.partitions import splitting
lazy from polars_calib.partitions.parts import Part
lazy from polars_calib.partitions.source import Partitioned, expressions_of


class Partitions:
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
        self._path: str | Path = ""
        self._access = DEFAULT_ACCESS
        parts = [Part(plan.lazy()) for plan in plans]
        schema = require_same_schema({f"partition {number}": part.plan for number, part in enumerate(parts)})
        self._source = Partitioned(parts=parts, schema=schema, executor=executor)

    @property
    def schema(self) -> Schema:
        """The names and types of the columns."""
        return self._source.schema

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
        partitions._path = source
        partitions._access = dataset.access
        if not dataset.is_divisible:
            return partitions
        return partitions._with(replace(partitions._source, parts=partitions._parts_of(dataset, partition_rows)))

    def _parts_of(self, dataset: Dataset, wanted: int | None) -> list[Part]:
        heights = dataset.heights()
        if wanted is None:
            rows, columns = sum(heights.values()), len(self._source.schema)
            wanted = splitting.rows_per_partition(rows=rows, columns=columns, threads=self._source.threads)
        parts = []
        version_of = cache(dataset.version_of)
        for files, offset, length in splitting.pieces_of(heights, int(wanted)):
            part = Part(dataset.scan_some(files), {file: dataset.alone[file] for file in files})
            if offset or length is not None:
                part = replace(part, plan=part.plan.slice(offset, length), version=version_of(files[0]))
            parts.append(part)
        return parts

    def filter(self, condition: IntoColumn) -> Partitions:
        """Keep the rows for which a condition is true.

        Parameters
        ----------
        condition
            The name of a Boolean column, or a Boolean expression that looks only at its own row.

        Returns
        -------
        Partitions
            The rows that are kept. None is read yet.

        Raises
        ------
        InputError
            If the condition is not Boolean, names an unknown column or looks at other rows, as `mean` and `rank` do,
            or a transform has already been called.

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
        source = self._source
        if source.parts[0].steps:
            raise InputError("`Partitions` can be filtered only before a transform.")
        column = find_column(source.schema, condition, "condition")
        if column.dtype != pl.Boolean:
            raise InputError(f"The condition {column.name!r} must be Boolean, not {column.dtype}.")
        if isinstance(condition, str):
            condition = column.values
        source.require_row_by_row([condition])
        parts = [replace(part, plan=part.plan.filter(condition)) for part in source.parts]
        return self._with(replace(source, parts=parts))

    def is_empty(self) -> bool:
        """Find out whether the table has no rows. Each partition is read as far as its first row.

        Returns
        -------
        bool
            True if no partition has a row.

        Raises
        ------
        InputError
            If a file is damaged, or a worker cannot reach it.

        Examples
        --------
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor(2) as executor:
        ...     games = calib.Partitions([pl.LazyFrame({"season": [1, 2]})], executor=executor)
        ...     games.filter(pl.col("season") == 3).is_empty()
        True
        """
        unchanged = [replace(part, steps=()) for part in self._source.parts]  # a transform keeps the rows
        answers = list(replace(self._source, parts=unchanged).each(has_rows, []))
        return not any(answers)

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
            Replace a folder that this package did not write, or one to which the job writes only some Hive folders.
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
        source = self._source
        keys = partition_keys(source.schema, partition_by)
        source.require_row_by_row(expressions_of(keys))
        inputs, access = [part.plan for part in source.parts], self._access_to(directory)
        with publishing_parts(directory, keys, inputs=inputs, overwrite=overwrite, access=access) as writer:
            jobs = [partial(writer.write, number) for number in range(len(source.parts))]
            written = [file for files in source.map(jobs, writing=True) for file in files]
            writer.finish(written, source.schema)

    def _access_to(self, directory: str | Path) -> Access:
        """The options for one cloud mean nothing to another."""
        both_remote = is_remote(self._path) and is_remote(directory)
        if both_remote and cloud_of(str(self._path)) != cloud_of(str(directory)):
            return DEFAULT_ACCESS
        return self._access

    def _with(self, source: Partitioned) -> Partitions:
        result = copy.copy(self)
        result._source = source
        return result


def source_of(partitions: Partitions) -> Partitioned:
    """The `Source` for a job. Its transforms give `Partitions` again."""
    return replace(partitions._source, for_user=partitions._with)
