"""Where rows come from. The maths asks a `Source` for passes and never learns how they run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import polars as pl

from polars_calib.execution import spool
from polars_calib.execution.batches import Frame, batches
from polars_calib.execution.rows import Reading, Rows, Survey, merge_surveys, sum_spool, survey
from polars_calib.execution.transforms import Transform, fitting_stream, reporting_faults, transform_frame
from polars_calib.inputs.columns import Schema

T = TypeVar("T")


class Source(ABC):
    schema: Schema

    @property
    def memory(self) -> float:
        """How many bytes of rows a method may keep before it spools them."""
        return spool.MEMORY_BYTES

    @abstractmethod
    def each(self, job: Callable[[Frame], T]) -> Iterator[T]:
        """Run a job on each partition, where that partition is."""

    @abstractmethod
    def tallies(self, columns: Sequence[str], rows: int) -> Iterator[tuple[pl.DataFrame, pl.Series | None]]:
        """Bring these columns here, as batches of rows with, optionally, how often each row occurs."""

    @abstractmethod
    def hold(self, reading: Reading) -> AbstractContextManager[Rows]:
        """Survey the rows, and keep them at hand for more passes."""

    @abstractmethod
    def transform(self, fit: Callable[[], Transform], outputs: Sequence[str]) -> Any:
        """The same kind of frame, with the transform's columns."""

    def survey(self, reading: Reading) -> Survey:
        """One pass that finds the cells and their sums."""
        return merge_surveys(reading, self.each(partial(survey, reading)))

    def summary(self, compute: Callable[[], pl.DataFrame], schema: Schema) -> Any:
        """A small result: computed now, or by a LazyFrame when it is collected."""
        return now(compute)


def now(compute: Callable[[], T]) -> T:
    with reporting_faults():
        return compute()


class Local(Source):
    """A frame on this machine."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.schema = dict(frame.collect_schema())

    @property
    def memory(self) -> float:
        return math.inf if isinstance(self.frame, pl.DataFrame) else super().memory

    def each(self, job: Callable[[Frame], T]) -> Iterator[T]:
        yield job(self.frame)

    def survey(self, reading: Reading) -> Survey:
        return survey(reading, self.frame)

    def tallies(self, columns: Sequence[str], rows: int) -> Iterator[tuple[pl.DataFrame, pl.Series | None]]:
        return ((batch, None) for batch in batches(self.frame, columns, rows))

    @contextmanager
    def hold(self, reading: Reading) -> Iterator[Rows]:
        with closing(spool.Spool(self.memory)) as kept:
            found = survey(reading, self.frame, kept)
            yield Rows(found, partial(sum_spool, kept, found.keys.height), kept)

    def transform(self, fit: Callable[[], Transform], outputs: Sequence[str]) -> Frame:
        if isinstance(self.frame, pl.LazyFrame):
            return fitting_stream(self.frame, outputs, fit)
        with reporting_faults():
            return transform_frame(self.frame, fit())

    def summary(self, compute: Callable[[], pl.DataFrame], schema: Schema) -> Frame:
        if isinstance(self.frame, pl.DataFrame):
            return now(compute)
        # Errors keep their type through `map_batches`, and no later filter or slice is pushed into it.
        return pl.LazyFrame({"start": [0]}).map_batches(lambda _: now(compute), schema=dict(schema))
