"""Executors, which cut an input into partitions and run scans over them.

`Executor` holds what is the same everywhere: the partitions, the scan plan and the memory plan.
`ThreadExecutor` runs the partitions in this process, and cluster.py runs them on Dask workers.
"""

import collections
import contextlib
import functools
import itertools
import math
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import dask.local
import dask.threaded
from dask.task_spec import Task

from kmeans_dask import events, progress, settings
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import ceil_div, working_dtype
from kmeans_dask.engine import cache, config, memory, reductions, spill
from kmeans_dask.engine.chunks import Blocks, Reader, RowRange, Transforms, row_ranges, width_after
from kmeans_dask.engine.memory import CachePolicy, MemoryEstimate, MemoryPlan, Reservation, Workload
from kmeans_dask.engine.reductions import Query, Result, Scan, ScanResult, Traffic
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.resources import return_freed_memory
from kmeans_dask.io.source import BlockSizes, RowSizes, SuppliedSource, regions

Graph = dict[Any, Any]
Scheduler = Callable[..., Any]  #: The `get` function of a local Dask scheduler.
#: A partition this large hides the cost of its own sums, and is still cheap to read again.
_PARTITION_BYTES = 2**28
#: A partition of a Dask array that is computed in each scan is smaller, because all of its blocks
#: are in memory while its task runs.
_STREAMED_PARTITION_BYTES = 2**25
#: Beyond this number, the partitions of a stored input grow in size instead, because each has sums
#: of its own to keep and to merge.
_MOST_PARTITIONS = 512
#: How many results one task merges. More would lengthen each level of the tree of merges, and fewer
#: would add tasks.
_FAN_IN = 8
#: After work below this fraction of the memory limit, freed memory fits in the plan's margin, so it
#: need not be returned to the operating system.
_LARGE_FRACTION = 1 / 20
#: How many items `Executor.map` submits at once for each thread, so that uneven items even out.
_ITEMS_PER_THREAD = 4


class Partition(config.WorkerLocal):
    """Consecutive chunks that one thread works through, with their cache and solver state."""

    def __init__(
        self, name: str, reader: Reader, ranges: list[RowRange], spill_folder: spill.SpillFolder
    ) -> None:
        self.reader = reader
        self.ranges = ranges
        self.n_rows = sum(row_range.n_rows for row_range in ranges)
        self.spill_folder = spill_folder
        self.cache = cache.ChunkCache(reader, ranges, spill_folder)
        self._states: dict[str, Any] = {}
        self._state_reservations = weakref.WeakValueDictionary[int, Reservation]()
        super().__init__(spill_folder.executor_id, name, reader, ranges, spill_folder)

    def run(self, scan: Scan, inputs: Blocks | None) -> ScanResult | None:
        """Give every chunk to the scan's reductions, and return their partial results.

        `inputs` are this partition's blocks of the NumPy or Dask arrays that the user passed, and
        are empty for an input in files. None means to use only cached chunks. The result is then
        None if a chunk is not cached.
        """
        self.trim(scan.cache_policy.cache_bytes)
        scan.drop_unused(self._states)
        reserve = functools.partial(self._reserve_state, scan.cache_policy)
        workspace = reductions.Workspace(self.reader.backend, self.n_rows, reserve, self._states)
        accumulators = [query.reduction.start(workspace) for query in scan.queries]
        pairs = zip(scan.queries, accumulators, strict=True)
        # Each accumulator that takes chunks, with the number of transforms that they need first.
        takers = [(len(query.transforms), own) for query, own in pairs if own.needs_rows]
        reads: collections.Counter[str] = collections.Counter()
        try:
            for lineage in self.cache.chunks(scan, inputs, reads) if takers else ():
                workspace.lineage, depth = lineage, max(lineage)
                for wanted_depth, accumulator in takers:
                    if wanted_depth == depth:
                        accumulator.add(lineage[depth])
                workspace.shared.clear()
                if depth == len(scan.transforms):
                    scan.task.advance(len(lineage[depth].rows))
                workspace.lineage = lineage = {}  # Free this chunk before the next one is read.
        except cache.CacheMissError:
            return None
        partials = [accumulator.result() for accumulator in accumulators]
        checksums = {self.name: sum(dict(self.cache.checksums).values())}
        held = (reference() for reference in self._state_reservations.valuerefs())
        state = sum(reservation.size for reservation in held if reservation)
        cached, spilled = self.cache.memory_bytes, self.cache.disk.n_bytes
        traffic = Traffic(**reads, cached_bytes=cached, state_bytes=state, spilled_bytes=spilled)
        is_cached = self.cache.can_serve(scan)
        return ScanResult(partials, checksums, traffic, is_cached, self.spill_folder.warning, {})

    def _reserve_state(self, policy: CachePolicy, n_bytes: int) -> Reservation | None:
        """Reserve `n_bytes` for data that a solver keeps between scans, or return None if no room.

        If memory cannot hold all the rows anyway, cached rows are evicted to make room, because the
        solver's data saves more time than they do.
        """
        if policy.form == "none" and n_bytes <= policy.cache_bytes:
            for partition in Partition.instances(self.executor_id):
                partition.cache.evict(policy.cache_bytes - n_bytes)
        if reservation := Reservation.take(n_bytes, policy.cache_bytes):
            self._state_reservations[id(reservation)] = reservation
        return reservation

    def trim(self, cache_bytes: int) -> None:
        """Drop chunks, and then solver state, until this process's caches fit in `cache_bytes`."""
        self.cache.evict(cache_bytes)
        if not cache_bytes or Reservation.total > cache_bytes:
            self._states.clear()

    def close(self) -> None:
        """Free the partition's memory, and cancel any scan that is still running on it."""
        self.cache.is_closed = True
        self.trim(0)


def drop_caches() -> None:
    """Free every in-memory chunk cache and all solver state in this process."""
    for partition in Partition.instances():
        partition.trim(0)


def _divide(ranges: list[RowRange], count: int, row_sizes: RowSizes | None) -> list[list[RowRange]]:
    """Divide row ranges into at most `count` consecutive groups of about equal bytes.

    `row_sizes` gives the rows' bytes if they vary, and is otherwise None. With at least two blocks
    per group, no block is split between groups, since each of them would have to read it.
    """

    def size_of(row_range: RowRange) -> int:
        if row_sizes is None:
            return row_range.n_rows
        start, stop = row_sizes.bytes_before([row_range.in_table.start, row_range.in_table.stop])
        return math.ceil(stop - start)

    by_block = ranges[-1].block + 1 >= 2 * count
    grouped = itertools.groupby(ranges, lambda rows: rows.block if by_block else rows)
    units = [list(unit) for _, unit in grouped]
    edges = [0, *itertools.accumulate(sum(map(size_of, unit)) for unit in units)]
    groups: dict[int, list[RowRange]] = {}
    # Each unit joins the group in which its middle byte falls.
    for unit, (start, stop) in zip(units, itertools.pairwise(edges), strict=True):
        groups.setdefault((start + stop) * count // (2 * edges[-1]), []).extend(unit)
    return list(groups.values())


class InputBlocks(NamedTuple):
    """The blocks of arrays that the caller passed in, such as NumPy or Dask arrays.

    Tasks get these blocks as arguments. A stored input has none, since each worker reads its own.
    """

    graph: Graph  #: The Dask graph that computes the blocks. It is empty for arrays in memory.
    blocks: dict[str, list[Any]]  #: By role, each block's values or a reference into the graph.

    @classmethod
    def of(cls, dataset: Dataset, sizes: BlockSizes | None = None) -> "InputBlocks":
        """Cut the dataset's NumPy or Dask arrays into blocks. Arrays in files are left out.

        `sizes` are the blocks' lengths along each dimension. The default is `dataset.read_sizes()`.
        """
        inputs = cls({}, {})
        for role, source in dataset.sources.items():
            if isinstance(source, SuppliedSource):
                graph, inputs.blocks[role] = source.supply(sizes or dataset.read_sizes())
                inputs.graph.update(graph)
        return inputs

    def tasks(self, partitions: list[Partition]) -> Graph:
        """Return one task for each partition, which collects that partition's blocks."""
        name, tasks = f"kmeans-input-{uuid.uuid4().hex}", Graph()
        for i, partition in enumerate(partitions):
            numbers = range(partition.ranges[0].block, partition.ranges[-1].block + 1)
            values = (blocks[number] for number in numbers for blocks in self.blocks.values())
            tasks[name, i] = Task((name, i), _collect_blocks, numbers, list(self.blocks), *values)
        return tasks


def _collect_blocks(numbers: range, roles: list[str], *values: Any) -> Blocks:
    """Return the blocks of these numbers. `values` has each block's array for each role in turn."""
    arrays = iter(values)
    return {number: {role: next(arrays) for role in roles} for number in numbers if roles}


def run_partitions(
    scan: Scan, partitions: list[Partition], inputs: Iterable[Any], pool: ThreadPoolExecutor | None
) -> ScanResult | None:
    """Scan partitions on the threads of `pool`, or else on this one, and merge their results.

    `inputs` has the argument of `Partition.run` for each partition. Each thread merges as it
    finishes, so that no single thread has all the results to merge.
    """
    if scan.cache_policy.may_spill:  # Only a task's own thread knows its worker's folder.
        partitions[0].spill_folder.prepare()
    finished: collections.deque[ScanResult | None] = collections.deque()

    def run_and_merge(partition: Partition, blocks: Blocks | None) -> None:
        result = partition.run(scan, blocks)
        while True:
            try:
                other = finished.pop()
            except IndexError:
                return finished.append(result)
            result = scan.merge(other, result)

    list((pool.map if pool and len(partitions) > 1 else map)(run_and_merge, partitions, inputs))
    return scan.merge(*finished)


def map_reduce(
    graph: Graph, run: Callable[..., Any], merge: Callable[..., Any], calls: list[tuple[Any, ...]]
) -> list[Any]:
    """Add a scan's tasks to a Dask graph, and return the keys of the few results left to merge.

    Each of `calls` gives a task `run(owner, scan, inputs)`. The owner is a partition or a worker's
    partitions, and the scans are copies of one. A tree of `merge(scan, *results)` tasks follows.
    Any argument may be a future or a reference into the graph.
    """
    token, scans = uuid.uuid4().hex, [scan for _, scan, _ in calls]
    tasks = [Task((f"kmeans-map-{token}", i), run, *call) for i, call in enumerate(calls)]
    while True:
        graph.update((task.key, task) for task in tasks)
        if len(tasks) <= _FAN_IN:
            return [task.key for task in tasks]
        name, below = f"kmeans-merge{len(tasks)}-{token}", [task.ref() for task in tasks]
        starts = range(0, len(below), _FAN_IN)
        tasks = [Task((name, i), merge, scans[i], *below[i : i + _FAN_IN]) for i in starts]
        scans = scans[::_FAN_IN]


class Resources(NamedTuple):
    """The processes, threads and memory that an executor runs on."""

    processes: int
    threads: int  #: The total over all processes.
    memory_limit: int | None  #: The bytes of each process.

    @property
    def threads_each(self) -> int:
        return ceil_div(self.threads, self.processes)

    def plan(self, dataset: Dataset) -> MemoryPlan:
        """Return each process's plan for reading the dataset, or raise `MemoryLimitError`."""
        return memory.plan_memory(dataset, self.threads_each, self.memory_limit)


class Executor(ABC):
    """Runs scans over one input, and owns its partitions and its memory plan.

    Call `close` to free the caches. Several threads may use it at once.
    """

    #: Whether tasks run in the caller's process, so that they can write into the caller's arrays.
    shares_memory = False
    #: Whether a partition stays in one process from scan to scan, so that caching is of use.
    keeps_partitions = True
    #: The fewest partitions per thread. More than one lets work move between processes.
    _partitions_per_thread = 1

    def __init__(self, dataset: Dataset, backend: Backend, resources: Resources) -> None:
        self.dataset = dataset
        self.backend = backend
        self.resources = resources
        #: The memory plan before any estimate is reserved. `memory` is the plan after that.
        self._base_plan = self.memory = resources.plan(dataset)
        #: By thread id, the largest estimate in its `stage`. The key None is for all other work.
        self._reserved: dict[int | None, int] = {None: 0}
        self.traffic = Traffic()
        self.scan_plan = reductions.ScanPlan()
        self._warning: str | None = None  #: The one warning about spilling that was given.
        self._first_checksums: dict[str, int] = {}
        self._state_keys: weakref.WeakSet[uuid.UUID] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._inputs = InputBlocks.of(dataset)
        self._spill_folder = spill.SpillFolder(uuid.uuid4().hex, config.spill())
        self._all_rows_cached = False
        #: Whether the input is a Dask array too large to hold, which each scan computes again.
        self._streams_inputs = bool(self._inputs.graph) and dataset.nbytes > self._cacheable_bytes
        is_supplied = isinstance(dataset.rows, SuppliedSource)
        self._input_in_memory = is_supplied and not self._streams_inputs
        self.partitions = self._new_partitions()

    @property
    def _cacheable_bytes(self) -> int:
        """How much of the input the caches of all processes have room for."""
        room = self.resources.processes * memory.room_for_rows(self.memory.cache)
        return min(self.dataset.nbytes, room)

    def _new_partitions(self) -> list[Partition]:
        """Cut the input into partitions for the current number of threads."""
        dataset, threads = self.dataset, self.resources.threads
        blocks = regions(dataset.read_sizes())
        size = _STREAMED_PARTITION_BYTES if self._streams_inputs else _PARTITION_BYTES
        per_thread = ceil_div(dataset.nbytes, size * threads)
        if not self._inputs.blocks:
            # With under two blocks each, partitions would share blocks, and read them twice.
            fewest = min(self._partitions_per_thread, len(blocks) // (2 * threads))
            per_thread = max(min(per_thread, _MOST_PARTITIONS // threads), fewest, 1)
        ranges, reader = list(row_ranges(blocks, dataset.chunk_rows)), Reader(dataset, self.backend)
        groups = _divide(ranges, threads * per_thread, dataset.rows.row_sizes)
        return [Partition(uuid.uuid4().hex, reader, group, self._spill_folder) for group in groups]

    def close(self) -> None:
        """Free the caches in memory and on disk, and cancel running scans."""
        for partition in self.partitions:
            partition.close()
        self._spill_folder.close()

    @abstractmethod
    def _execute(self, scan: Scan, with_inputs: bool) -> ScanResult | None:
        """Run a scan on every partition, and merge the results.

        With `with_inputs=False`, tasks get no blocks of the user's Dask array, so Dask need not
        compute it. The result is then None if any chunk is not cached.
        """

    @abstractmethod
    def _call(self, function: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        """Return `function` of each item. Each call is a task of its own, which may run twice."""

    def check(self, probe: Callable[[], None], failure: str) -> None:  # noqa: B027
        """Call `probe` on every Dask worker, now and when one joins, to check that it succeeds.

        If it raises, so does this, with `failure` (such as "cannot read X") in the message. Without
        a cluster, nothing is called.
        """

    def map(self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Yield `function` of each item, computed on the workers a few items at a time."""
        items = iter(items)
        while batch := list(itertools.islice(items, _ITEMS_PER_THREAD * self.resources.threads)):
            yield from self._call(function, batch)

    # Scans

    def partials(self, queries: list[Query], listener: events.Listener) -> list[Any]:
        """Return each query's result over all the rows, merged but before `Reduction.finish`.

        This takes one scan, or none if every result is remembered from an earlier scan. `listener`
        receives any warning about spilling to disk.
        """
        results, fused = self.scan_plan.fuse(queries)
        if fused:
            results |= zip((query.key for query in fused), self._scan(fused, listener), strict=True)
        self.scan_plan.remember(queries, results)
        return [results[query.key] for query in queries]

    def _scan(self, queries: list[Query], listener: events.Listener) -> list[Any]:
        """Return each query's partial result from one scan, and add its reads to `self.traffic`.

        Raise `MemoryLimitError` if the queries do not fit in memory together. `listener` gets at
        most one warning about spilling in the executor's life.
        """
        estimates = [q.reduction.estimate_memory(self.workload(q.transforms)) for q in queries]
        total = max(estimates)._replace(n_bytes=sum(estimate.n_bytes for estimate in estimates))
        self.require(total)
        with self._lock:
            states = frozenset(key.hex for key in self._state_keys)
        transforms = max((query.transforms for query in queries), key=len)
        with progress.track("Scanning", self.dataset.rows.n_rows) as task:
            scan = Scan(tuple(queries), transforms, states, self.cache_policy(transforms), task)
            # A Dask array need not be computed if the partitions have cached all of its rows.
            may_skip_inputs = self._streams_inputs and self._all_rows_cached
            from_caches = self._execute(scan, with_inputs=False) if may_skip_inputs else None
            result = from_caches or self._execute(scan, with_inputs=True)
        assert result is not None
        traffic = result.traffic
        if self._streams_inputs and not from_caches:  # Dask computed even the unused blocks.
            traffic = traffic._replace(rows_read=self.dataset.rows.n_rows)
        with self._lock:
            self._check_unchanged(result.checksums)
            self._all_rows_cached = result.all_rows_cached and self.keeps_partitions
            self.traffic = reductions.accumulate_traffic(self.traffic, traffic)
            earlier_warning, self._warning = self._warning, self._warning or result.warning
        if result.warning and not earlier_warning:
            listener.warning(result.warning)
        self._return_freed_memory(total.n_bytes)
        return result.partials

    def _check_unchanged(self, checksums: dict[str, int]) -> None:
        """Raise `DataError` if the input differs from what the first scan read.

        `checksums` holds the latest scan's checksum of each partition, by its name. Each cache also
        checks its own chunks, but that misses a partition that moved to another worker.
        """
        first = self._first_checksums = self._first_checksums or checksums
        if sum(checksums.values()) != sum(first.values()):
            changed = [p for p in self.partitions if first.get(p.name) != checksums.get(p.name)]
            changed = changed or self.partitions
            raise changed[0].reader.changed_error(changed[0].ranges[0], changed[-1].ranges[-1])

    def new_state_key(self) -> uuid.UUID:
        """Return a new key, under whose `hex` a solver keeps data in the partitions between scans.

        Once the key is garbage collected, the next scan frees that data.
        """
        with self._lock:
            self._state_keys.add(key := uuid.uuid4())
        return key

    # Memory

    def require(self, estimate: MemoryEstimate) -> None:
        """Reserve memory in each process, by shrinking the caches, or raise `MemoryLimitError`.

        Reservations do not add up: the largest one counts. It lasts until this thread leaves its
        `with executor.stage()` block or, outside such a block, as long as the executor.
        """
        with self._lock:
            self._base_plan.require(estimate)
            owner = threading.get_ident() if threading.get_ident() in self._reserved else None
            self._reserved[owner] = max(self._reserved[owner], estimate.n_bytes)
            self._replan(self._base_plan)
        self._return_freed_memory(estimate.n_bytes)

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """Free the memory that this thread reserves inside the `with` block when the block ends."""
        with self._lock:
            self._reserved[threading.get_ident()] = 0
        try:
            yield
        finally:
            with self._lock:
                n_bytes = self._reserved.pop(threading.get_ident())
                self._replan(self._base_plan)
            self._return_freed_memory(n_bytes)

    def set_cache(self, n_bytes: int) -> None:
        """Override the planned size of each process's cache."""
        with self._lock:
            self._replan(replace(self._base_plan, cache=n_bytes))

    def _replan(self, base: MemoryPlan) -> None:
        """Set `self.memory` to the plan `base` with room for the largest current reservation.

        `base` is a plan without reservations, and is kept for later calls. Cached data is dropped
        if the cache has become smaller. Raise `MemoryLimitError` if the reservation does not fit.
        """
        # Once all rows are cached, no reader is open, so the readers' buffers are free for caches.
        idle = self._all_rows_cached * self.dataset.rows.reader_bytes * self.resources.threads_each
        cache_before = self.memory.cache
        self.memory = base.releasing(idle).reserving(MemoryEstimate(max(self._reserved.values())))
        self._base_plan = base
        if self.memory.cache < cache_before:
            for partition in self.partitions:
                partition.trim(self.memory.cache)

    def _return_freed_memory(self, n_bytes: int) -> None:
        """Give the memory that this process has freed back to the operating system, if worthwhile.

        It is worthwhile if `n_bytes`, the memory estimate of some work, is over 5% of the limit.
        """
        if n_bytes > _LARGE_FRACTION * self.memory.limit:
            return_freed_memory()

    def workload(self, transforms: Transforms) -> Workload:
        """Return the workload of each process, for the rows after these transforms."""
        rows = self.dataset.rows
        itemsize = 8 if transforms else working_dtype(rows.dtype).itemsize
        width = width_after(transforms, rows.n_features)
        return Workload.of(self.dataset, width, itemsize, self.resources.threads_each)

    def cache_policy(self, transforms: Transforms) -> CachePolicy:
        """Return what the caches keep during a scan of the rows after these transforms."""
        row_bytes = self.workload(transforms).row_bytes if transforms else None
        room, processes, plan = self.memory.cache, self.resources.processes, self.scan_plan
        is_held, keep_raw = self._input_in_memory, plan.keep_inputs
        policy = memory.plan_cache(self.dataset, room, processes, is_held, row_bytes, keep_raw)
        will_be_used = plan.rescans and self.keeps_partitions
        is_quicker = not is_held and not self.dataset.rows.lies_ready
        may_spill = self._spill_folder.settings.is_allowed and will_be_used and is_quicker
        return policy._replace(may_spill=may_spill, blocks_ahead=self.memory.blocks_ahead)


class ThreadExecutor(Executor):
    """An executor that runs on threads of this process, or on a local Dask scheduler."""

    def __init__(
        self, dataset: Dataset, backend: Backend, threads: int, get: Scheduler | None = None
    ) -> None:
        """Start the executor. `get` is the scheduler that Dask is configured to use, if any."""
        super().__init__(dataset, backend, Resources(1, threads, config.memory_limit()))
        self._pool = settings.thread_pool(threads)
        self.shares_memory = get in (None, dask.threaded.get)
        # Another scheduler may send each task to a new process, where nothing would be kept.
        self.keeps_partitions = self.shares_memory or get is dask.local.get_sync
        if get is None or self.shares_memory:
            on_pool = functools.partial(dask.threaded.get, pool=self._pool)
            get = on_pool if threads > 1 else dask.local.get_sync
        self._get = get
        tasks = self._inputs.tasks(self.partitions)
        if self._inputs.graph and not self._streams_inputs:
            #: Each partition's input blocks. If those are streamed, the task that collects them.
            self._partition_inputs = list(get(self._inputs.graph | tasks, list(tasks)))
        else:
            self._partition_inputs = [t if self._streams_inputs else t() for t in tasks.values()]

    def _execute(self, scan: Scan, with_inputs: bool) -> ScanResult | None:
        inputs = self._partition_inputs if with_inputs else itertools.repeat(None)
        computes_inputs = self._streams_inputs and with_inputs
        if self.shares_memory and not computes_inputs:
            pool = self._pool if self.resources.threads > 1 else None
            return run_partitions(scan, self.partitions, inputs, pool)
        graph = dict(self._inputs.graph) if computes_inputs else {}
        calls = list(zip(self.partitions, itertools.repeat(scan), inputs))
        return scan.merge(*self._get(graph, map_reduce(graph, Partition.run, Scan.merge, calls)))

    def _call(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return list((map if len(items) == 1 else self._pool.map)(function, items))

    def close(self) -> None:
        super().close()
        self._pool.shutdown(wait=False, cancel_futures=True)
