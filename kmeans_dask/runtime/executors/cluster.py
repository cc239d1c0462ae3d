"""Reads on a Dask cluster whose workers may join, leave or die."""

import concurrent.futures
import contextlib
import functools
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from dask.task_spec import Task, TaskRef

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.source import StoredSource
from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import ClusterUnavailableError
from kmeans_dask.runtime.executors.base import Executor
from kmeans_dask.runtime.executors.graphs import Graph, map_reduce, merge_all
from kmeans_dask.runtime.executors.workers import POLL_SECONDS, Workers
from kmeans_dask.runtime.parts import Findings, Read

#: Attempts at one read. Dask lets a task kill its worker as often, by default.
_MOST_ATTEMPTS = 4
#: Idle for so long, workers will not take up a lost worker's tasks by themselves. It spans a few
#: of their reports.
_STRANDED_SECONDS = 2.0


class _StrandedError(Exception):
    """A read has come to a halt, and must be placed again."""


class _Placed(NamedTuple):
    worker: str
    future: Any


class _Watch:
    """Dask makes up for most lost workers by itself. This tells when it will not."""

    def __init__(self, workers: Workers, homes: set[str]) -> None:
        self._workers = workers
        self._homes = homes
        self._present = set(homes)
        self._n_removed = workers.n_removed
        self._last_busy = time.monotonic()

    def look(self) -> bool:
        """Raises `_StrandedError`, or says whether a worker has left since the last look."""
        workers, before = self._workers, self._present
        self._present = set(workers.present())
        # Transfers from a silent worker never end, so the read needs new keys.
        if workers.n_removed > self._n_removed:
            raise _StrandedError
        if not workers.are_idle():
            self._last_busy = time.monotonic()
        # Dask never gives a task that waits for a dead worker to one that joins or resumes later.
        has_lost_a_home = not self._homes <= self._present
        patience = _STRANDED_SECONDS if has_lost_a_home else workers.patience
        if time.monotonic() - self._last_busy > patience:
            raise _StrandedError
        workers.check_newcomers()
        return not before <= self._present


def _same(value: Any) -> Any:
    return value


class ClusterExecutor(Executor):
    """Each part lives in a future, so Dask runs tasks beside it and frees it with the client."""

    def __init__(self, dataset: Dataset, device: Device, client: Any) -> None:
        self._client = client
        self._workers = Workers(client)
        super().__init__(dataset, device, self._workers.resources())
        for source in dataset.sources.values():
            if isinstance(source, StoredSource):
                self.check(source.probe, f"cannot read {source.name}")
        self._placed: dict[int, _Placed] = {}
        self._held: list[Any] = []
        tasks = self._supply.tasks(self.parts)
        self._supplied: list[Any] = tasks
        self._graph = self._supply.graph
        if not self._supply.blocks:
            self._supplied = [task() for task in tasks]
        elif self._holds_supply:
            graph = self._graph | {task.key: task for task in tasks}
            self._supplied = self._held = self._submit(graph, [task.key for task in tasks])
            self._graph = {}

    def check(self, probe: Callable[[], None], failure: str) -> None:
        with self._lock:
            self._workers.check(probe, failure)

    def _execute(self, read: Read) -> Findings:
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(_StrandedError):
                return self._attempt(read)
        raise ClusterUnavailableError(
            f"The workers of {self._workers.address} died or stalled {_MOST_ATTEMPTS} times in one "
            "pass. Read their logs: they may have run out of memory."
        )

    def _attempt(self, read: Read) -> Findings:
        graph = dict(self._graph)
        shared: Any = read
        if len(self.parts) > self.resources.processes:
            key = f"kmeans-read-{uuid.uuid4().hex}"  # Its own task reaches each worker only once.
            graph[key], shared = Task(key, _same, read), TaskRef(key)
        with self._lock:
            parts = self._place()
        keys = map_reduce(graph, shared, parts, self._supplied)
        return merge_all(read, *self._gather(self._submit(graph, keys)))

    def _place(self) -> list[Any]:
        """Give each worker its share, moving as few parts as possible."""
        threads = self._workers.ready()
        parts_per_thread = len(self.parts) / sum(threads.values())
        load, homeless = Counter[str](), []
        for i in range(len(self.parts)):
            home = self._placed[i].worker if i in self._placed else ""
            if load[home] < parts_per_thread * threads.get(home, 0):
                load[home] += 1
            else:
                homeless.append(i)
        with self._workers.connected():
            for i in homeless:
                home = min(threads, key=lambda worker: (load[worker] + 1) / threads[worker])
                load[home] += 1
                key = f"kmeans-part-{uuid.uuid4().hex}"
                where = {"workers": [home], "allow_other_workers": True}
                future = self._client.submit(_same, self.parts[i], key=key, **where)
                self._placed[i] = _Placed(home, future)
        return [self._placed[i].future for i in range(len(self.parts))]

    def _submit(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with self._workers.connected(), warnings.catch_warnings():
            # Dask advises scattering, but scattered data is lost for good with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.get(graph, keys, sync=False)

    def _gather(self, futures: list[Any]) -> list[Any]:
        watch = _Watch(self._workers, {placed.worker for placed in self._placed.values()})
        fetch = functools.partial(self._client.gather, futures, asynchronous=True)
        fetching = self._workers.begin(fetch)
        try:
            while not concurrent.futures.wait([fetching], POLL_SECONDS).done:
                with self._lock:
                    one_left = watch.look()
                if one_left:  # The scheduler would go on asking it for results for half a minute.
                    fetching = self._workers.begin(fetch)
            with self._workers.connected():
                return fetching.result()
        finally:
            for future in futures:  # This also ends a fetch that is still waiting.
                future.release()

    def close(self) -> None:
        super().close()
        for future in [*(placed.future for placed in self._placed.values()), *self._held]:
            future.release()
        self._placed, self._held = {}, []
