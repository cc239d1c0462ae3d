"""A read as a Dask graph: one task for each part or share, and a tree of merges.

The interface of an executor, and what all share: parts, fusing and the memory plan.

Reads in this process: on threads of our own, or on a local scheduler that Dask was given.
"""

import collections
import contextlib
import functools
import itertools
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import dask.local
import dask.threaded
from dask.task_spec import Task

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import ceil_div, working_dtype
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import (
    Reader,
    RowRange,
    Supplied,
    Transforms,
    divide,
    spans_of,
    width_after,
)
from kmeans_dask.engine.memory import (
    CachePolicy,
    MemoryEstimate,
    MemoryPlan,
    Workload,
    plan_cache,
    plan_memory,
    room_for_rows,
)
from kmeans_dask.engine.partitions import Partition
from kmeans_dask.engine.reductions import (
    Extent,
    Query,
    Scan,
    ScanPlan,
    ScanResult,
    StateKey,
    Traffic,
    in_turn,
)
from kmeans_dask.engine.spill import Name, SpillFolder
from kmeans_dask.events import Listener
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.resources import return_freed_memory
from kmeans_dask.io.source import BlockSizes, SuppliedSource, regions

Graph = dict[Any, Any]
#: Results that one task merges. More would lengthen each level, and fewer would add tasks.
_FAN_IN = 8


class Supply(NamedTuple):
    """The caller's arrays."""

    graph: Graph
    blocks: dict[str, list[Any]]  #: By role, each block's values or its place in the graph.

    @classmethod
    def of(cls, dataset: Dataset, sizes: BlockSizes | None = None) -> "Supply":
        supply = cls({}, {})
        for role, source in dataset.sources.items():
            if isinstance(source, SuppliedSource):
                graph, supply.blocks[role] = source.supply(sizes or dataset.read_sizes())
                supply.graph.update(graph)
        return supply

    def tasks(self, parts: list[Partition]) -> list[Task]:
        """For each part, one that collects its blocks."""
        name, tasks = f"kmeans-input-{uuid.uuid4().hex}", []
        for i, part in enumerate(parts):
            blocks = range(part.spans[0].block, part.spans[-1].block + 1)
            places = [(block, role) for role in self.blocks for block in blocks]
            values = (self.blocks[role][block] for block, role in places)
            tasks.append(Task((name, i), _collect, places, *values))
        return tasks


def _collect(places: list[tuple[int, str]], *values: Any) -> Supplied:
    supplied: Supplied = {}
    for (block, role), value in zip(places, values, strict=True):
        supplied.setdefault(block, {})[role] = value
    return supplied


def merge_all(read: Scan, *findings: ScanResult | None) -> ScanResult | None:
    return functools.reduce(read.merge, findings)


def map_reduce(
    graph: Graph,
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    read: Any,
    owners: list[Any],
    supplied: list[Any],
) -> list[Any]:
    """Add a read's tasks to `graph`. Returns the keys of the few results that are left to merge.

    The functions are `run(owner, read, supplied)` and `merge(read, *results)`. The arguments after
    them are values, or whatever stands for them in a task.
    """
    (run, merge), token = functions, uuid.uuid4().hex
    tasks = [
        Task((f"kmeans-map-{token}", i), run, owner, read, blocks)
        for i, (owner, blocks) in enumerate(zip(owners, supplied, strict=True))
    ]
    while True:
        graph.update((task.key, task) for task in tasks)
        if len(tasks) <= _FAN_IN:
            return [task.key for task in tasks]
        name = f"kmeans-merge{len(tasks)}-{token}"
        below = [task.ref() for task in tasks]
        starts = range(0, len(below), _FAN_IN)
        tasks = [Task((name, i), merge, read, *below[i : i + _FAN_IN]) for i in starts]


#: A part this large hides the cost of its own sums, and is still cheap to read again.
_PART_BYTES = 2**28
#: A Dask array's blocks are all in memory while their task runs.
_STREAMED_PART_BYTES = 2**25
#: Past this many, parts of a store grow instead: each has sums of its own to keep and to merge.
_ENOUGH_PARTS = 512
#: Below this share of the limit, memory that was freed fits in the plan's margin.
_LARGE_SHARE = 1 / 20
#: Items for each thread in one wave of `map`, so that uneven ones even out.
_WAVE = 4
Result = TypeVar("Result")


class Resources(NamedTuple):
    processes: int
    threads: int  #: In all.
    memory_limit: int | None  #: Of each process.

    @property
    def threads_each(self) -> int:
        return ceil_div(self.threads, self.processes)


class Executor(ABC):
    """It lives in a `with` block. Several threads may use it at once."""

    #: Whether a task can write to the caller's arrays.
    shares_memory = False
    #: Whether a part stays in one process from read to read.
    keeps_parts = True
    #: The parts that each thread should have at least, if they can move between processes.
    _movable_parts = 1

    def __init__(self, dataset: Dataset, backend: Backend, resources: Resources) -> None:
        self.dataset = dataset
        self.backend = backend
        self.resources = resources
        #: Before any room is made for passes, and after.
        self._base_plan = plan_memory(dataset, resources.threads_each, resources.memory_limit)
        self.memory = self._base_plan
        #: The largest needs: under None those that last, and those of each thread's stage.
        self._reserved: dict[int | None, int] = {None: 0}
        self.traffic = Traffic()
        #: What the parts had to say about spilling, for the user.
        self.complaint: str | None = None
        self.scan_plan = ScanPlan()
        self._checksums: dict[Extent, int] = {}
        self._states: weakref.WeakSet[StateKey] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._supply = Supply.of(dataset)
        self._spill = SpillFolder(Name.new(uuid.uuid4().hex), config.spill())
        self._parts_hold_all_rows = False
        room = resources.processes * room_for_rows(self.memory.cache)
        #: Whether a Dask array is computed once and held, and not computed again for each read.
        self._holds_supply = not self._supply.graph or dataset.nbytes <= room
        self._is_in_memory = self._holds_supply and isinstance(dataset.rows, SuppliedSource)
        self.parts = self._parts_of(self._divide())

    def _divide(self) -> list[list[RowRange]]:
        dataset, threads = self.dataset, self.resources.threads
        blocks = regions(dataset.read_sizes())
        part_bytes = _PART_BYTES if self._holds_supply else _STREAMED_PART_BYTES
        per_thread = ceil_div(dataset.nbytes, part_bytes * threads)
        if not self._supply.blocks:
            # With under two blocks each, parts would share blocks, and read them twice.
            movable = min(self._movable_parts, len(blocks) // (2 * threads))
            per_thread = max(min(per_thread, _ENOUGH_PARTS // threads), movable, 1)
        spans = [s for block in enumerate(blocks) for s in spans_of(*block, dataset.chunk_rows)]
        return divide(spans, threads * per_thread, dataset.rows.row_sizes)

    def _parts_of(self, runs: list[list[RowRange]]) -> list[Partition]:
        reader, family = Reader(self.dataset, self.backend), self._spill.name.family
        return [
            Partition(Name.new(family), reader, run, self._spill, self._is_in_memory)
            for run in runs
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for part in self.parts:
            part.close()
        self._spill.close()

    @abstractmethod
    def _execute(self, read: Scan, with_supply: bool) -> ScanResult | None:
        """Run the read on every part, and merge the results. None if it needs the supply."""

    @abstractmethod
    def _call(self, function: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        """Each in a task of its own, which may run twice."""

    def map(self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Work that needs no read, on the workers. Only a few items are in hand at a time."""
        items = iter(items)
        while wave := list(itertools.islice(items, _WAVE * self.resources.threads)):
            yield from self._call(function, wave)

    @abstractmethod
    def check(self, probe: Callable[[], None], failure: str) -> None:
        """Raise, with `failure` in the message, unless `probe` passes in every other process."""

    def partials(self, queries: list[Query], listener: Listener) -> list[Any]:
        """Return each query's partial result over all the rows, from one scan at most."""
        had_complaint = self.complaint
        partials = self.scan_plan.results(queries, self._read)
        if self.complaint and not had_complaint:
            listener.warning(self.complaint)
        return partials

    def _read(self, entries: list[Query]) -> list[Any]:
        estimates = [
            entry.reduction.estimate_memory(self.load(entry.transforms)) for entry in entries
        ]
        estimate = max(estimates)._replace(n_bytes=sum(estimate.n_bytes for estimate in estimates))
        self.require(estimate)
        with self._lock:
            live_states = frozenset(key.name for key in self._states)
        transforms = max((entry.transforms for entry in entries), key=len)
        read = Scan(
            reductions=tuple(entry.reduction for entry in entries),
            transforms=transforms,
            depths=tuple(len(entry.transforms) for entry in entries),
            live_states=live_states,
            cache_policy=self.cache_policy(transforms),
            blocks_ahead=self.memory.blocks_ahead,
        )
        # A Dask array need not be computed for parts that have kept its rows.
        may_spare_supply = self._parts_hold_all_rows and not self._holds_supply
        findings = self._execute(read, with_supply=False) if may_spare_supply else None
        if findings is None:
            findings = self._execute(read, with_supply=True)
            assert findings is not None
            if not self._holds_supply:  # Dask has computed every block, wanted or not.
                traffic = findings.traffic._replace(rows_read=self.dataset.rows.n_rows)
                findings = findings._replace(traffic=traffic)
        self._take_in(findings)
        self._settle(estimate)
        return findings.partials

    def _take_in(self, findings: ScanResult) -> None:
        with self._lock:
            self._confirm(findings.checksums)
            self._parts_hold_all_rows = findings.hold_all_rows and self.keeps_parts
            self.traffic = in_turn(self.traffic, findings.traffic)
            self.complaint = self.complaint or min(findings.complaints, default=None)

    def _settle(self, estimate: MemoryEstimate) -> None:
        """Around work that is large beside the limit."""
        if estimate.n_bytes > _LARGE_SHARE * self.memory.limit:
            return_freed_memory()

    def _confirm(self, checksums: dict[Extent, int]) -> None:
        """A part checks its own rows. This covers one that has been made anew on another worker."""
        earlier = self._checksums = self._checksums or checksums
        if sum(checksums.values()) != sum(earlier.values()):
            suspects = [p for p in self.parts if earlier.get(p.extent) != checksums.get(p.extent)]
            suspects = suspects or self.parts
            raise suspects[0].reader.changed(suspects[0].spans[0], suspects[-1].spans[-1])

    def new_state_key(self) -> StateKey:
        with self._lock:
            self._states.add(key := StateKey())
        return key

    def require(self, estimate: MemoryEstimate) -> None:
        """Make room for this in each process, at the cost of the caches, or raise."""
        with self._lock:
            self._base_plan.require(*estimate)
            owner = threading.get_ident() if threading.get_ident() in self._reserved else None
            self._reserved[owner] = max(self._reserved[owner], estimate.n_bytes)
            self._plan_from(self._base_plan)
        self._settle(estimate)

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """The room that this thread requires inside the block goes back to the caches after it."""
        with self._lock:
            self._reserved[threading.get_ident()] = 0
        try:
            yield
        finally:
            with self._lock:
                n_bytes = self._reserved.pop(threading.get_ident())
                self._plan_from(self._base_plan)
            self._settle(MemoryEstimate(n_bytes))

    def set_cache(self, n_bytes: int) -> None:
        with self._lock:
            self._plan_from(replace(self._base_plan, cache=n_bytes))

    def _plan_from(self, base: MemoryPlan) -> None:
        # Once the parts have all their rows, no reader is open.
        idle = self._parts_hold_all_rows * self.dataset.rows.reader_bytes
        plan = base.releasing(idle * self.resources.threads_each)
        before, self.memory = (
            self.memory,
            plan.reserving(MemoryEstimate(max(self._reserved.values()))),
        )
        self._base_plan = base
        for part in self.parts if self.memory.cache < before.cache else ():
            part.trim(self.memory.cache)

    def load(self, transforms: Transforms) -> Workload:
        rows = self.dataset.rows
        itemsize = 8 if transforms else working_dtype(rows.dtype).itemsize
        width = width_after(transforms, rows.n_features)
        return Workload.of(self.dataset, width, itemsize, self.resources.threads_each)

    def cache_policy(self, transforms: Transforms) -> CachePolicy:
        """What the parts keep from a read of the rows after `transforms`."""
        dataset = self.dataset
        cache_policy = plan_cache(
            dataset,
            self.memory.cache,
            self.resources.processes,
            self._is_in_memory,
            self.load(transforms).row_bytes if transforms else None,
            self.scan_plan.keep_inputs,
        )
        is_worth_it = self.scan_plan.rescans and self.keeps_parts and not self._is_in_memory
        may_spill = is_worth_it and self._spill.settings.is_allowed and not dataset.rows.lies_ready
        return cache_policy._replace(may_spill=may_spill)


def _run_and_merge(
    read: Scan, finished: collections.deque[ScanResult | None], part: Partition, supplied: Any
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
        self,
        dataset: Dataset,
        backend: Backend,
        threads: int,
        get: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(dataset, backend, Resources(1, threads, config.memory_limit()))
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

    def _execute(self, read: Scan, with_supply: bool) -> ScanResult | None:
        supplied = self._supplied if with_supply else [None] * len(self.parts)
        if (self._graph and with_supply) or not self.shares_memory:
            graph = dict(self._graph) if with_supply else {}
            keys = map_reduce(graph, (Partition.run, merge_all), read, self.parts, supplied)
            return merge_all(read, *self._get(graph, keys))
        if len(self.parts) == 1 or self.resources.threads == 1:
            partials = map(Partition.run, self.parts, [read] * len(self.parts), supplied)
            return functools.reduce(read.merge, partials)
        finished: collections.deque[ScanResult | None] = collections.deque()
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
