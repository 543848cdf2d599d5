"""One partition as a worker sees it: its plan, the transforms that follow, and the reply that goes back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from polars_calib.errors import CalibError
from polars_calib.inputs.guard import explaining_faults
from polars_calib.partitions.allocator import reusing_memory
from polars_calib.partitions.plan_paths import require_same_files
from polars_calib.storage.datasets import naming_damage
from polars_calib.storage.versions import Version
from polars_calib.streaming.fitted_transforms import FittedTransform, ValuesByCell, Written
from polars_calib.streaming.transforms import Transform


class FittedStep(NamedTuple):
    transform: FittedTransform
    fitted: ValuesByCell


class Reply[Result](NamedTuple):
    result: Result
    written: dict[int, list[Written]]  # for the fitted step at each place, the sums of the rows that it wrote


@dataclass(frozen=True)
class Part:
    plan: pl.LazyFrame
    files: Mapping[str, pl.LazyFrame] = field(default_factory=dict)  # each alone, so that a damaged one can be named
    version: Version | None = None  # of the file, if other partitions have some of its rows
    steps: tuple[Transform | FittedStep, ...] = ()

    def run[Result](self, job: Callable[[pl.LazyFrame], Result], client_directory: str | None) -> Reply[Result]:
        require_same_files(self.plan, client_directory)
        written: dict[int, list[Written]] = {}
        unchanged = nullcontext() if self.version is None else self.version.required()
        with unchanged, naming_damage(self.files), explaining_faults():
            return Reply(job(self._transformed(written)), written)

    def _transformed(self, written: dict[int, list[Written]]) -> pl.LazyFrame:
        plan = self.plan
        for place, step in enumerate(self.steps):
            if isinstance(step, Transform):
                plan = step.tidied(step.computed(plan))
            else:
                table = step.transform.table(step.fitted)
                plan = step.transform.watched(plan, table, partial(written.__setitem__, place))
        return plan

    def verified[Result](self, replies: Iterable[Reply[Result]]) -> Iterator[Result]:
        """The results of all partitions. After the last, check that the steps met the rows that they were fitted to."""
        written: dict[int, Written] = {}
        for reply in replies:
            for place, runs in reply.written.items():
                written[place] = sum(runs, written.get(place, Written()))
            yield reply.result
        for place, sums in written.items():
            step = self.steps[place]
            assert isinstance(step, FittedStep)
            step.transform.verify(step.fitted, [sums])


def on_worker[Result](task: Callable[..., Result], *arguments: Any) -> Result:
    """Run a task whose error must travel. Pandera's account does not pickle whole, and the client makes its own."""
    try:
        with reusing_memory():
            return task(*arguments)
    except CalibError as error:
        if error.fault is not None:
            error.__cause__ = error.__context__ = None
        raise
