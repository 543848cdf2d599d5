"""Where rows come from. A job asks its `Source` for passes and transforms, and never learns how they run."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from polars_calib.arrays import Array
from polars_calib.frames import Frame, Schema, collect, frame_of
from polars_calib.inputs.columns import Column
from polars_calib.logs import logger
from polars_calib.streaming import spool
from polars_calib.streaming.deferred import Query, planned_afresh, showing_scans
from polars_calib.streaming.fitted_transforms import FittedTransform, ValuesByCell
from polars_calib.streaming.lazy_passes import run_pass_lazily, summarise
from polars_calib.streaming.passes import ROW, Collector, Grouped, Pass, Selection, numbered, run_pass
from polars_calib.streaming.transforms import Transform, result_name

type Finish = Callable[[Grouped[pl.DataFrame]], pl.DataFrame]  # from a table with group numbers to a result with keys
type FinishPass = Callable[[Source, Grouped[pl.DataFrame]], pl.DataFrame]  # the same, which may read the rows again
type Step = Callable[[pl.LazyFrame], pl.LazyFrame]


class WorkerResults(ABC):
    """One result for each partition, which stays on its worker."""

    @abstractmethod
    def each[Result](self, job: Callable[[Any], Result]) -> Iterator[Result]:
        """Run a job on each result, where that result is."""

    @abstractmethod
    def changed(self, change: Callable[[Any], Any]) -> WorkerResults:
        """Keep what this makes of each result."""

    @abstractmethod
    def close(self) -> None: ...


class Source(ABC):
    schema: Schema

    @property
    def memory(self) -> float:
        """How many bytes of rows a job may keep before it spools them."""
        return spool.MEMORY_BYTES

    @abstractmethod
    def each[Result](self, job: Callable[[pl.LazyFrame], Result], columns: Sequence[Column]) -> Iterator[Result]:
        """Run a job that reads these columns on each partition, where that partition is."""

    def keep(self, job: Callable[[pl.LazyFrame], Any], columns: Sequence[Column]) -> WorkerResults | None:
        """The same, where the results stay on the workers. None if that is not possible."""
        return None

    def in_one_place[Result](self, job: Callable[[Source], Result]) -> Result:
        """Run a whole job on one machine that reads all the rows, so that only its result travels."""
        return job(self)

    @abstractmethod
    def run_pass(self, pass_: Pass) -> Grouped[pl.DataFrame]:
        """Run a pass now."""

    def summary(self, pass_: Pass, finish: FinishPass, schema: Schema, finish_plan: Step | None = None) -> Any:
        """A small result of one pass. `finish_plan` is `finish` for a single group, if that is only expressions."""
        return finish(self, self.run_pass(pass_))

    def summary_of_rows(self, selection: Selection, finish: Finish, schema: Schema) -> Any:
        """A small result that needs all the selected rows at once, in order."""
        parts = self.each(partial(_selected, selection), selection.read)
        return finish(numbered(selection.keys, pl.concat(parts)))

    def add_up(self, selection: Selection, collector: Callable[[], Collector[Any]]) -> Any:
        """Run a pass without groups now, whose collector's results add up with `+`."""
        parts = self.each(partial(run_pass, selection, collector), selection.inputs)
        return reduce(operator.add, (part.result for part in parts))

    def summary_of_parts[Result](
        self,
        selection: Selection,
        collector: Callable[[], Collector[Result]],
        finish: Callable[[Result], pl.DataFrame],
        schema: Schema,
    ) -> Any:
        """A small result of such a pass."""
        return finish(self.add_up(selection, collector))

    @abstractmethod
    def transform(self, transform: Transform) -> Any:
        """The same kind of frame, with the transform's columns."""

    @abstractmethod
    def fit_transform(self, transform: FittedTransform, fit: Callable[[], ValuesByCell]) -> Any:
        """The same, with what `fit` finds in these rows."""


def _selected(selection: Selection, rows: pl.LazyFrame) -> pl.DataFrame:
    return selection.plan(rows, coded=False).collect(engine="streaming")


class Local(Source):
    """A frame on this machine."""

    def __init__(self, frame: Frame, height: float) -> None:
        self.rows = frame.lazy()
        self.height = height
        self.schema = dict(frame.collect_schema())

    def each[Result](self, job: Callable[[pl.LazyFrame], Result], columns: Sequence[Column]) -> Iterator[Result]:
        yield job(self.rows)

    def feed[Result](self, selection: Selection, collector: Callable[[], Collector[Result]]) -> Grouped[Result]:
        """Hand the selected rows to a collector now."""
        return run_pass(selection, collector, self.rows, self.height)

    def run_pass(self, pass_: Pass) -> Grouped[pl.DataFrame]:
        if pass_.aggregate is None or not pass_.aggregate_is_faster:
            return self.feed(pass_.selection, pass_.collector)
        return _one_group(collect(pass_.aggregate(self.rows), self.height))


def _one_group(table: pl.DataFrame) -> Grouped[pl.DataFrame]:
    return Grouped(frame_of([], 1), table)


class Eager(Local):
    """A DataFrame, whose results are computed at once."""

    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__(frame, frame.height)
        self._frame = frame
        self._cells: Array | None = None  # while a transform is fitted, each row's group

    @property
    def memory(self) -> float:
        return math.inf

    def transform(self, transform: Transform) -> pl.DataFrame:
        values = [output.values.alias(result_name(place)) for place, output in enumerate(transform.outputs)]
        results = collect(transform.computed(self.rows).select(values), self.height)
        outputs = [result.alias(output.name) for result, output in zip(results, transform.outputs, strict=True)]
        return frame_of([*self._frame, *outputs])

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], ValuesByCell]) -> pl.DataFrame:
        if not transform.by:
            return self.transform(transform.using(transform.table(fit())))
        # The fit numbers the keys anyway. To remember those numbers costs far less than a join on the keys.
        self._cells = np.empty(self._frame.height, np.uint32)
        return self.transform(transform.using_cells(fit(), self._cells))

    def feed[Result](self, selection: Selection, collector: Callable[[], Collector[Result]]) -> Grouped[Result]:
        cells = self._cells
        if cells is None:
            return super().feed(selection, collector)
        indexed = replace(selection, columns={**selection.columns, ROW: pl.col(ROW)})
        return run_pass(indexed, lambda: _Remembering(collector(), cells), self.rows, self.height)


@dataclass(frozen=True)
class _Remembering[Result]:
    """A collector that also notes each row's group."""

    collector: Collector[Result]
    cells: Array

    def add(self, batch: pl.DataFrame, groups: Array | None, n_groups: int) -> None:
        self.cells[_as_index(batch[ROW].to_numpy())] = groups
        self.collector.add(batch, groups, n_groups)

    def result(self, n_groups: int) -> Result:
        return self.collector.result(n_groups)


def _as_index(rows: Array) -> slice | Array:
    """A slice is faster. Row numbers follow each other, unless short batches were combined."""
    if (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return rows.astype(np.intp)


class Lazy(Local):
    """A LazyFrame, whose results are its own plan with more steps."""

    def __init__(self, frame: pl.LazyFrame) -> None:
        super().__init__(frame, math.inf)

    def summary(self, pass_: Pass, finish: FinishPass, schema: Schema, finish_plan: Step | None = None) -> pl.LazyFrame:
        if pass_.aggregate is None:
            return run_pass_lazily(pass_.selection, pass_.collector, self.rows, partial(finish, self), schema)
        table = pass_.aggregate(self.rows)
        if finish_plan is not None:
            return finish_plan(table)
        return table.map_batches(lambda sums: finish(self, _one_group(sums)), schema=dict(schema))

    def summary_of_rows(self, selection: Selection, finish: Finish, schema: Schema) -> pl.LazyFrame:
        selected = selection.plan(self.rows, coded=False)
        return summarise(selection, selected, lambda rows: finish(numbered(selection.keys, rows)), schema)

    def summary_of_parts[Result](
        self,
        selection: Selection,
        collector: Callable[[], Collector[Result]],
        finish: Callable[[Result], pl.DataFrame],
        schema: Schema,
    ) -> pl.LazyFrame:
        return run_pass_lazily(selection, collector, self.rows, lambda whole: finish(whole.result), schema)

    def transform(self, transform: Transform) -> pl.LazyFrame:
        return transform.tidied(transform.computed(self.rows))

    def fit_transform(self, transform: FittedTransform, fit: Callable[[], ValuesByCell]) -> pl.LazyFrame:
        def fit_then_write() -> ValuesByCell:
            fitted = fit()
            logger.info("writing")
            return fitted

        def build() -> pl.LazyFrame:
            fitted = partial(Query.being_planned().result_of, fit_then_write)
            table = pl.defer(lambda: transform.table(fitted()), schema=dict(transform.table_schema))
            table = showing_scans(table, [target.frame for target in transform.targets], self.rows)
            return transform.watched(self.rows, table, lambda runs: transform.verify(fitted(), runs))

        return planned_afresh(build)
