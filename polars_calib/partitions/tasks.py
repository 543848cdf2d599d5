"""Submits tasks to an executor, and takes their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from functools import partial
from typing import Any

from polars_calib.errors import CalibError
from polars_calib.logs import logger
from polars_calib.partitions.parts import on_worker

TASKS_AHEAD = 256


class InPlace(Executor):
    """Runs each task at once, in the thread that submits it."""

    def submit[Result](self, task: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        future: Future[Result] = Future()
        try:
            future.set_result(task(*arguments, **options))
        except CalibError as error:  # bad rows are counted in the other partitions too
            future.set_exception(error)
        return future


def run_tasks[Result](
    executor: Executor, tasks: Iterable[Callable[[], Result]], *, writing: bool = False
) -> Iterator[Result]:
    with closing(_submitted(executor, tasks, writing=writing)) as futures:
        yield from results_of(futures)


def _submitted[Result](
    executor: Executor, tasks: Iterable[Callable[[], Result]], *, writing: bool
) -> Generator[Future[Result]]:
    """The tasks' futures in order, submitted only a little ahead."""
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(partial(on_worker, task)))
            if len(pending) >= TASKS_AHEAD:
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


def results_of[Result](futures: Iterable[Future[Result]]) -> Iterator[Result]:
    """Each result until a partition has bad rows. The rest then run only to complete the count."""
    fault = None
    for done, future in enumerate(futures, 1):
        try:
            result = future.result()
        except CalibError as error:
            if error.fault is None:
                raise
            fault = error.fault if fault is None else fault + error.fault
            continue
        logger.debug("partition %d done", done)
        if fault is None:
            yield result
    if fault is not None:
        raise fault.exception()
