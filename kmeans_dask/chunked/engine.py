"""The map-reduce: one task per part, and a tree of merges."""

import contextlib
import functools
import sys
import uuid
from collections.abc import Callable
from typing import Any

from dask.base import get_scheduler
from dask.task_spec import Task, TaskRef

from kmeans_dask.chunked.backend import Backend, Graph, StrandedError
from kmeans_dask.chunked.chunks import Reader, cut
from kmeans_dask.chunked.memory import MemoryPlan, plan_memory, room_for_rows
from kmeans_dask.chunked.ordered import Merge
from kmeans_dask.chunked.parts import Part, Steps, Supplied, Visit, divide, visit
from kmeans_dask.errors import WorkerError
from kmeans_dask.numerics.arrays import working_dtype
from kmeans_dask.storage.source import BlockSizes, StoredSource
from kmeans_dask.storage.supplied import MemorySource, SuppliedSource

#: A task this large hides Dask's few milliseconds, and is still cheap to repeat.
_PART_BYTES = 2**28
#: A Dask array's blocks are all in memory while their task runs.
_STREAMED_PART_BYTES = 2**25
#: Past this many, parts of a store grow instead: every task costs the scheduler time in every pass.
_ENOUGH_PARTS = 512
_FAN_IN = 8
_MOST_PLACEMENTS = 4


def current_backend() -> Backend:
    get = get_scheduler()
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        from kmeans_dask.chunked.cluster import ClusterBackend

        return ClusterBackend(client)
    return Backend(get)


def data_bytes(reader: Reader) -> int:
    """The decoded size of the input."""
    rows = reader.sources["rows"]
    row_bytes = rows.n_features * working_dtype(rows.dtype).itemsize
    return rows.n_rows * (row_bytes + 8 * (len(reader.sources) - 1))


def memory_for(
    reader: Reader, sizes: BlockSizes, chunk_rows: int, threads: int, limit: int | None
) -> MemoryPlan:
    """Each thread has the block in hand and the next one, compressed and not, and one chunk."""
    rows = reader.sources["rows"]
    in_memory, block = isinstance(rows, MemorySource), rows.n_features * rows.dtype.itemsize
    for side in sizes:
        block *= side[0] if isinstance(rows, StoredSource) else max(side)
    chunk = min(chunk_rows, rows.n_rows) * 8 * (2 * rows.n_features + 6)
    working = threads * (chunk + (0 if in_memory else 4 * block))
    return plan_memory(limit, working, data_bytes(reader) if in_memory else 0)


def supplies(reader: Reader, sizes: BlockSizes) -> tuple[Graph, dict[str, list[Any]]]:
    """The graph of the input arrays, and by role what stands for each block in it."""
    graph: Graph = {}
    blocks = {}
    for role, source in reader.sources.items():
        if isinstance(source, SuppliedSource):
            tasks, blocks[role] = source.supply(sizes)
            graph.update(tasks)
    return graph, blocks


def _collect(labels: list[tuple[int, str]], *values: Any) -> Supplied:
    supplied: Supplied = {}
    for (block, role), value in zip(labels, values, strict=True):
        supplied.setdefault(block, {})[role] = value
    return supplied


def _merge_all(merge: Merge, *values: Any) -> Any:
    return functools.reduce(merge, values)


def _share(work: Any) -> Any:
    return work


class Engine:
    """An input, cut into parts and placed on a backend."""

    def __init__(
        self, reader: Reader, sizes: BlockSizes, chunk_rows: int, backend: Backend
    ) -> None:
        self.backend = backend
        threads = -(-backend.threads // backend.processes)
        self.memory = memory_for(reader, sizes, chunk_rows, threads, backend.memory_limit)
        self.memory.require(0, "Reading this input", "store it in smaller chunks")
        for source in reader.sources.values():
            if isinstance(source, StoredSource):
                backend.check(source.probe, f"cannot read {source.name}")

        rows, total = reader.sources["rows"], data_bytes(reader)
        room = room_for_rows(self.memory.cache) * backend.processes
        self._graph, blocks = supplies(reader, sizes)
        held = not self._graph or total <= room
        part_bytes = _PART_BYTES if held else _STREAMED_PART_BYTES
        each = -(-total // (part_bytes * backend.threads))
        if not blocks:
            each = min(each, max(1, _ENOUGH_PARTS // backend.threads))
        count = backend.threads * each
        runs = divide(cut(sizes, chunk_rows), count)
        resident = held and isinstance(rows, SuppliedSource)
        expected = 0 if resident else max(1, min(total, room) // len(runs))
        self.parts = [Part(reader, run, self.memory.cache, expected) for run in runs]
        self.cached_bytes = expected * len(runs)

        name = f"kmeans-input-{uuid.uuid4().hex}"
        tasks = []
        for i, run in enumerate(runs):
            labels = [(b, role) for b in range(run[0].block, run[-1].block + 1) for role in blocks]
            tasks.append(Task((name, i), _collect, labels, *(blocks[r][b] for b, r in labels)))
        if not blocks or (backend.shares_memory and not self._graph):
            self._supplied = [task() for task in tasks]
        elif held:
            self._supplied, self._graph = backend.hold(self._graph, tasks), {}
        else:
            self._supplied = tasks

    def run(self, function: Callable[[Visit], Any], merge: Merge, steps: Steps) -> Any:
        for _ in range(_MOST_PLACEMENTS):
            with contextlib.suppress(StrandedError):
                return self._run_once(function, merge, steps)
        raise WorkerError(
            f"Every worker died, {_MOST_PLACEMENTS} times in one pass. Read their logs: they may "
            "have run out of memory."
        )

    def _run_once(self, function: Callable[[Visit], Any], merge: Merge, steps: Steps) -> Any:
        token, graph = uuid.uuid4().hex, dict(self._graph)
        work: Any = (function, steps)
        if not self.backend.shares_memory and len(self.parts) > self.backend.processes:
            key = f"kmeans-centres-{token}"  # A task of its own reaches each worker only once.
            graph[key], work = Task(key, _share, work), TaskRef(key)
        arguments = zip(self.backend.place(self.parts), self._supplied, strict=True)
        name = f"kmeans-map-{token}"
        tasks = [Task((name, i), visit, work, *pair) for i, pair in enumerate(arguments)]
        while len(tasks) > _FAN_IN:
            graph.update((task.key, task) for task in tasks)
            name, below = f"kmeans-merge{len(tasks)}-{token}", [task.ref() for task in tasks]
            starts = range(0, len(below), _FAN_IN)
            tasks = [Task((name, i), _merge_all, merge, *below[i : i + _FAN_IN]) for i in starts]
        return _merge_all(merge, *self.backend.compute(graph, tasks))

    def close(self) -> None:
        for part in self.parts:
            part.close()
        self.backend.close()
