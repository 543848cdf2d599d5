"""What Dask can do beyond an executor: keep a result on its worker, and compute it again if that worker dies."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from polars_calib.partitions.parts import Part, Reply, on_worker
from polars_calib.partitions.tasks import TASKS_AHEAD, results_of
from polars_calib.streaming.sources import WorkerResults


@dataclass(frozen=True)
class DaskCluster:
    client: Any
    options: dict[str, Any]  # such as the workers or retries that the user chose

    @classmethod
    def behind(cls, executor: Executor) -> DaskCluster | None:
        """The cluster of a `Client.get_executor()`. Dask has no public way from an executor to its client."""
        module = sys.modules.get("distributed.cfexecutor")
        if module is None or not isinstance(executor, module.ClientExecutor):
            return None
        # A task that reads a file is not pure: with the same arguments, it may find other rows.
        return cls(executor._client, executor._kwargs | {"pure": False})

    @property
    def executor(self) -> Executor:
        return self.client.get_executor(**self.options)

    @property
    def threads(self) -> int:
        return sum(self.client.nthreads().values())

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(on_worker, task, *arguments, **self.options)

    def keep(self, tasks: Iterable[Callable[[], Reply[Any]]], first: Part) -> KeptReplies:
        return KeptReplies(self, [self.submit(task) for task in tasks], first)


@dataclass(frozen=True)
class KeptReplies(WorkerResults):
    """Dask holds each partition's reply for as long as its future lives, and runs later tasks where it is."""

    cluster: DaskCluster
    futures: Sequence[Any]
    first: Part

    def changed(self, change: Callable[[Any], Any]) -> KeptReplies:
        return KeptReplies(self.cluster, self._submit(self._shared(change), self.futures), self.first)

    def each[Result](self, job: Callable[[Any], Result]) -> Iterator[Result]:
        return self.first.verified(results_of(self._a_few_ahead(job)))

    def _a_few_ahead(self, job: Callable[[Any], Any]) -> Iterator[Any]:
        shared = self._shared(job)
        for start in range(0, len(self.futures), TASKS_AHEAD):
            yield from self._submit(shared, self.futures[start : start + TASKS_AHEAD])

    def _shared(self, job: Callable[[Any], Any]) -> Any:
        """As a task's result, a job leaves the client once. Scattered data would be lost with its worker."""
        return self.cluster.submit(_itself, job)

    def _submit(self, job: Any, futures: Sequence[Any]) -> list[Any]:
        return self.cluster.client.map(_on_reply, futures, job=job, **self.cluster.options)

    def close(self) -> None:
        self.cluster.client.cancel(self.futures)


def _itself(job: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return job


def _on_reply[Result](reply: Reply[Any], *, job: Callable[[Any], Result]) -> Reply[Result]:
    return Reply(on_worker(job, reply.result), reply.written)
