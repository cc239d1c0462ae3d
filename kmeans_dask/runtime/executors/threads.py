"""Reads in this process: on threads of our own, or on a local scheduler that Dask was given."""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.local
import dask.threaded

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.devices.interface import Device
from kmeans_dask.runtime import surroundings
from kmeans_dask.runtime.executors.base import Executor, Resources
from kmeans_dask.runtime.executors.graphs import map_reduce, merge_all
from kmeans_dask.runtime.parts import Part
from kmeans_dask.runtime.reads import Findings, Read


def _run_and_merge(
    read: Read, finished: collections.deque[Findings | None], part: Part, supplied: Any
) -> None:
    """Threads merge as they finish, so that no one thread has every part's result to merge."""
    findings = part.run(read, supplied)
    while True:
        try:
            other = finished.pop()
        except IndexError:
            return finished.append(findings)
        findings = read.merge(other, findings)


class ThreadExecutor(Executor):
    def __init__(
        self, dataset: Dataset, device: Device, threads: int, get: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(dataset, device, Resources(1, threads, surroundings.memory_limit()))
        self._pool = ThreadPoolExecutor(threads, "kmeans-dask")
        self.shares_memory = get in (None, dask.threaded.get)
        # Another scheduler may send each task to a new process, where nothing would be kept.
        self.keeps_parts = self.shares_memory or get is dask.local.get_sync
        own_threads = functools.partial(dask.threaded.get, pool=self._pool)
        own_threads = own_threads if threads > 1 else functools.partial(dask.local.get_sync)
        self._get = own_threads if get is None or self.shares_memory else get
        tasks = self._supply.tasks(self.parts)
        self._supplied: list[Any] = tasks
        self._graph = self._supply.graph
        if not self._graph:
            self._supplied = [task() for task in tasks]
        elif self._holds_supply:
            graph = self._graph | {task.key: task for task in tasks}
            self._supplied = list(self._get(graph, [task.key for task in tasks]))
            self._graph = {}

    def _execute(self, read: Read, with_supply: bool) -> Findings | None:
        supplied = self._supplied if with_supply else [None] * len(self.parts)
        if (self._graph and with_supply) or not self.shares_memory:
            graph = dict(self._graph) if with_supply else {}
            keys = map_reduce(graph, (Part.run, merge_all), read, self.parts, supplied)
            return merge_all(read, *self._get(graph, keys))
        if len(self.parts) == 1 or self.resources.threads == 1:
            partials = map(Part.run, self.parts, [read] * len(self.parts), supplied)
            return functools.reduce(read.merge, partials)
        finished: collections.deque[Findings | None] = collections.deque()
        run = functools.partial(_run_and_merge, read, finished)
        list(self._pool.map(run, self.parts, supplied))
        return functools.reduce(read.merge, finished)

    def _call(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return list((map if len(items) == 1 else self._pool.map)(function, items))

    def check(self, probe: Callable[[], None], failure: str) -> None:
        """There is no other process."""

    def close(self) -> None:
        super().close()
        self._pool.shutdown(wait=False, cancel_futures=True)
