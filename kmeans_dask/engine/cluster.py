"""Scans on a Dask cluster whose workers may join, leave, slow down or die.

`Placement` assigns the partitions to workers. A worker's partitions live there as one Dask future,
and each scan is one task beside that future. A scan that stalls is placed and submitted again.

Results use delta encoding where a reduction allows it: a worker keeps its last result, and sends
only the change from that. If a worker has lost its last result, the scan is repeated in full.
"""

import contextlib
import functools
import heapq
import itertools
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from distributed import get_worker
from distributed.protocol.pickle import dumps, loads

from kmeans_dask import progress
from kmeans_dask.backends.interface import Backend
from kmeans_dask.engine import chunks, config
from kmeans_dask.engine.executor import Executor, Graph, Partition, map_reduce, run_partitions
from kmeans_dask.engine.memory import MemoryEstimate, MemoryPlan, Reservation
from kmeans_dask.engine.reductions import Result, Scan, ScanResult
from kmeans_dask.engine.workers import POLL_SECONDS, WorkerLostError, Workers, release_all
from kmeans_dask.errors import ClusterUnavailableError, MemoryLimitError
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.source import StoredSource

#: How often one scan is tried. By default, Dask lets a task kill its worker as often.
_MOST_ATTEMPTS = 4
#: Workers that are idle for this long will not take over a lost worker's tasks by themselves. The
#: time covers a few of their heartbeats.
_STALLED_SECONDS = 2.0
#: A payload is copied into each task while the scheduler can send all copies in a few milliseconds.
#: One that exceeds both limits is a task of its own, whose result workers fetch from each other.
_MOST_BYTES_IN_ALL_TASKS, _MOST_BYTES_IN_ONE_TASK = 2**22, 2**16
#: How many workers each one sends a large payload to. Two keep its link's load at twice the least.
_FAN_OUT = 2
#: Dask runs a task where it has to fetch the fewest bytes, so a worker's partitions must report a
#: larger size than a payload does.
_LEAST_REPORTED_BYTES = 2**24
#: A worker must be slow in this many scans before it loses partitions. The time of a single scan
#: depends on how much had to be read again.
_FEWEST_SLOW_SCANS = 3
#: The fraction of a scan's time that a new placement must promise to save. Less may be noise.
_LEAST_SAVING = 0.15
#: If slow workers have cost fewer seconds than this in all, the placement does not matter yet.
_LEAST_SECONDS_LOST = 0.5
#: An adaptive cluster is asked for a thread for each so many seconds of work, which is about what a
#: worker takes to start. It is asked for at most twice its threads, so that it grows step by step.
_SECONDS_TO_PAY_FOR_A_THREAD = 5.0
#: More threads are of no use once each has less work in a scan, since a round trip then dominates.
_LEAST_TASK_SECONDS = 0.05

#: The thread pool of each worker. Fits that run together share it, as the memory plan assumes.
_pools: weakref.WeakValueDictionary[str, ThreadPoolExecutor] = weakref.WeakValueDictionary()


#: A function that returns a scan from its pickle. So a scan is pickled once for all its tasks, and
#: the scheduler never unpickles it.
Payload = Callable[[], Scan]


def merge_results(payload: Payload, *results: ScanResult | None) -> ScanResult | None:
    """Merge the results that several workers returned for one payload."""
    return payload().merge(*results)


def _reporting_worker() -> Any:
    """Return this task's worker, whose heartbeats now carry its progress at no further cost."""
    worker = get_worker()
    worker.metrics[progress.METRIC] = progress.counts
    return worker


def _run_call(function: Callable[[Any], Result], item: Any) -> Result:
    _reporting_worker()
    return function(item)


class _DeltaBase(NamedTuple):
    """The partial result of an earlier scan, kept so that only the change from it need be sent.

    A worker subtracts it from its next result, and the client adds its own copy back.
    """

    scan_number: int
    partial: Any
    reservation: Reservation | None = None  #: On a worker, the room that it takes in the cache.


class WorkerPartitions:
    """The partitions that one task works through on a Dask worker, with all the worker's threads.

    The object is the value of a future. So Dask runs tasks beside it, and frees it with the client.
    """

    def __init__(self, partitions: list[Partition], reported_bytes: int) -> None:
        self._partitions = partitions
        self._reported_bytes = reported_bytes
        self._delta_bases: dict[str, _DeltaBase] = {}
        self._pool: ThreadPoolExecutor | None = None  #: This reference keeps the pool alive.

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPartitions, (self._partitions, self._reported_bytes)

    def __sizeof__(self) -> int:
        """Return the expected size of the full caches, which makes Dask keep tasks beside them.

        Dask asks only once, while the caches are still empty.
        """
        return self._reported_bytes

    def run(self, payload: Payload, inputs: chunks.Blocks | None) -> ScanResult | None:
        """Run the payload's scan on these partitions, and return their merged result.

        `inputs` are the blocks of the NumPy or Dask arrays that the user passed, or None to use
        only cached chunks. If the scan has a `base_number`, the result holds only the change from
        this worker's result for the earlier scan of that number.

        Return None if the scan must be sent again: either `inputs` is None and a chunk is not
        cached, or this worker no longer has that earlier result.
        """
        began, scan, worker = time.perf_counter(), payload(), _reporting_worker()
        scan.drop_unused(self._delta_bases)
        base = self._delta_bases.pop(scan.delta_key or "", None)
        if scan.base_number not in (None, base and base.scan_number):
            return None
        if len(self._partitions) > 1 and worker.state.nthreads > 1:
            unstarted = ThreadPoolExecutor(worker.state.nthreads, "kmeans-dask")
            self._pool = _pools.setdefault(worker.address, unstarted)
        result = run_partitions(scan, self._partitions, itertools.repeat(inputs), self._pool)
        if result and scan.delta_key:
            [query], [partial], room = scan.queries, result.partials, scan.cache_policy.cache_bytes
            if base and scan.base_number is not None:
                result = result._replace(partials=[query.reduction.minus(partial, base.partial)])
            if claim := base.reservation if base else Reservation.take(sizeof(partial), room):
                self._delta_bases[scan.delta_key] = _DeltaBase(scan.number, partial, claim)
                result = result._replace(is_delta_base=True)
        seconds = time.perf_counter() - began
        return result and result._replace(worker_seconds={worker.address: seconds})


#: The numbers of each worker's partitions, by the worker's address.
Assignment = dict[str, tuple[int, ...]]


class Placement:
    """Assigns partitions to workers, in proportion to their threads and their measured speed.

    A partition that moves loses its caches, so as few as possible are moved.
    """

    def __init__(self, sizes: list[int]) -> None:
        """Start without any worker. `sizes` are the numbers of rows in the partitions."""
        self._sizes = sizes
        self._threads: dict[str, int] = {}
        #: The speed of each worker's threads relative to the average thread, where it is known.
        self._paces: dict[str, float] = {}
        self._adopt({})

    def assign(self, threads: dict[str, int]) -> Assignment:
        """Return the numbers of each worker's partitions, by the worker's address.

        `threads` maps each worker's address to its number of threads. If it differs from the last
        call's, the partitions are balanced again.
        """
        if threads != self._threads:
            self._threads = threads
            self._adopt(self._balanced(self._paces))
        return self._assignment

    def _adopt(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._n_scans = 0  #: The scans since partitions last moved.
        #: The time of the first of those scans. It fills the caches, so it shows what a move costs.
        self._filling_seconds = 0.0
        self._seconds: Counter[str] = Counter()  #: Each worker's total time in the other scans.

    def _rows(self, numbers: tuple[int, ...]) -> int:
        return sum(self._sizes[number] for number in numbers)

    def _balanced(self, paces: dict[str, float]) -> Assignment:
        """Return an assignment of partitions with which all workers should finish together.

        `paces` maps a worker's address to the speed of its threads, relative to the average thread.
        The default is 1. Partitions stay on their present worker where possible.
        """
        speeds = {worker: n * paces.get(worker, 1) for worker, n in self._threads.items()}
        rows_per_speed = sum(self._sizes) / sum(speeds.values())
        assigned: dict[str, list[int]] = {worker: [] for worker in speeds}
        rows = dict.fromkeys(speeds, 0)
        # Each worker keeps its present partitions, up to its fair number of rows.
        for worker, speed in speeds.items():
            for number in self._assignment.get(worker, ()):
                if rows[worker] + self._sizes[number] / 2 <= rows_per_speed * speed:
                    assigned[worker].append(number)
                    rows[worker] += self._sizes[number]
        # Each other partition goes to the worker that would finish it first. The queue is a heap.
        mean_size = sum(self._sizes) / len(self._sizes)
        queue = sorted(((rows[w] + mean_size) / speed, w) for w, speed in speeds.items())
        for number in sorted(set(range(len(self._sizes))).difference(*assigned.values())):
            _, worker = queue[0]
            assigned[worker].append(number)
            rows[worker] += self._sizes[number]
            heapq.heapreplace(queue, ((rows[worker] + mean_size) / speeds[worker], worker))
        return {worker: tuple(sorted(numbers)) for worker, numbers in assigned.items() if numbers}

    def observe(self, seconds: dict[str, float]) -> None:
        """Record each worker's time for one scan. A worker that stays slow loses partitions."""
        if seconds.keys() != self._assignment.keys():
            return
        self._n_scans += 1
        if self._n_scans == 1:
            self._filling_seconds = max(seconds.values())
            return
        self._seconds.update(seconds)
        if self._n_scans > _FEWEST_SLOW_SCANS:
            self._rebalance()

    def _rebalance(self) -> None:
        """Move partitions from slow workers to fast ones, if that saves more than it costs."""
        current, longest = self._assignment, max(self._seconds.values())
        lost = longest - sum(self._seconds.values()) / len(self._seconds)
        if lost < max(_LEAST_SECONDS_LOST, _LEAST_SAVING * longest):
            return
        speeds = {w: self._rows(numbers) / self._seconds[w] for w, numbers in current.items()}
        mean = sum(speeds.values()) / sum(self._threads[worker] for worker in speeds)
        paces = self._paces | {w: speed / self._threads[w] / mean for w, speed in speeds.items()}
        proposed = self._balanced(paces)
        new_speeds = {w: mean * paces.get(w, 1) * self._threads[w] for w in proposed}
        expected = max(self._rows(numbers) / new_speeds[w] for w, numbers in proposed.items())
        arriving = (set(numbers) - set(current.get(w, ())) for w, numbers in proposed.items())
        mean_count = len(self._sizes) / len(proposed)
        moving_seconds = self._filling_seconds * max(map(len, arriving)) / mean_count
        # The ski-rental rule: move once the waiting has cost as much as the move will.
        if longest - expected > max(_LEAST_SAVING * longest, moving_seconds):
            self._paces = paces
            self._adopt(proposed)


#: The future of each `WorkerPartitions`, by its worker's address and its partitions' numbers.
_Placed = dict[tuple[str, tuple[int, ...]], Any]


def _identity(value: Any, *_: Any) -> Any:
    return value


def _broadcast(graph: Graph, payload: Payload, owners: list[Any], is_tree: bool) -> list[Any]:
    """Add tasks that bring a large payload to the `owners`, and return a reference for each.

    With `is_tree`, each owner is on another worker, and passes the payload on to a few more. A task
    runs beside its owner because it takes that as an argument. Otherwise one worker serves all.
    """
    name, copies = f"kmeans-scan-{uuid.uuid4().hex}", list[Any]()
    for i, owner in enumerate(owners if is_tree else owners[:1]):
        source = copies[(i - 1) // _FAN_OUT] if i else payload
        graph[name, i] = Task((name, i), _identity, source, owner)
        copies.append(TaskRef((name, i)))
    return copies if is_tree else copies * len(owners)


class ClusterExecutor(Executor):
    """An executor that runs on the workers of a Dask cluster.

    For an input in files, a scan is one task for each worker, which reads its own blocks. For a
    NumPy or Dask array, the blocks are the tasks' arguments, so a scan is one task for each
    partition.
    """

    #: With four, a cluster can double without new partitions, and a slow worker can lose a quarter.
    _partitions_per_thread = 4

    def __init__(self, dataset: Dataset, backend: Backend, client: Any) -> None:
        self._client = client
        self._workers = Workers(client)
        #: The threads of each running worker, and of each one that has enough memory to be used.
        self._ready = self._usable = self._workers.ready()
        super().__init__(dataset, backend, self._workers.resources(self._usable))
        for source in dataset.sources.values():
            if isinstance(source, StoredSource):
                self.check(source.probe, f"cannot read {source.name}")
        self._placement = Placement([partition.n_rows for partition in self.partitions])
        self._placed: _Placed = {}
        self._delta_bases: dict[str, _DeltaBase] = {}
        self._n_unfinished = 0
        #: The futures of finished scans. The client sends at most one batch of messages in 10 ms,
        #: so releasing them before the next scan is submitted would delay that scan.
        self._finished: list[Any] = []
        self._silent = self._workers.silent
        self._thread_seconds = 0.0  #: The work of all the scans so far.
        self._submit_inputs()

    def _submit_inputs(self) -> None:
        """Set `_inputs_of`: by partition, a future of its blocks, or a task if they stream."""
        tasks = self._inputs.tasks(self.partitions) if self._inputs.blocks else {}
        self._inputs_of = dict(enumerate(tasks.values()))
        if tasks and not self._streams_inputs:
            self._inputs_of = dict(enumerate(self._submit(self._inputs.graph | tasks, list(tasks))))

    def check(self, probe: Callable[[], None], failure: str) -> None:
        with self._lock:
            self._workers.check(probe, failure)

    def _execute(self, scan: Scan, with_inputs: bool) -> ScanResult | None:
        self._n_unfinished += 1
        result = self._with_retries(self._try_scan, scan, with_inputs)
        self._n_unfinished -= 1  # After an error, tasks may still be running, which `close` stops.
        return result

    def _call(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return self._with_retries(self._try_calls, function, items)

    def _with_retries(self, attempt: Callable[..., Result], *arguments: Any) -> Result:
        """Return `attempt(*arguments)`, and try again whenever the loss of a worker stalls it.

        After four attempts, raise `ClusterUnavailableError`.
        """
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(WorkerLostError):
                return attempt(*arguments)
        raise ClusterUnavailableError(
            f"The workers of {self._workers.address} died or stalled {_MOST_ATTEMPTS} times in one "
            "scan of the data. Read their logs: they may have run out of memory."
        )

    def _try_calls(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        name, workers = f"kmeans-call-{uuid.uuid4().hex}", set(self._workers.ready())
        # Each item is wrapped in a partial, or Dask would look for keys inside it.
        calls = (functools.partial(_run_call, function, item) for item in items)
        graph = {(name, i): Task((name, i), call) for i, call in enumerate(calls)}
        futures = self._submit(graph, list(graph))
        try:
            return self._gather(futures, workers)
        finally:
            release_all(futures)

    def _try_scan(self, scan: Scan, with_inputs: bool) -> ScanResult | None:
        """Place the partitions on the workers, run the scan, and return its merged result.

        If workers send only the change from an earlier result, that result is added back here. With
        `with_inputs=False`, tasks get no blocks of the user's arrays, and the result is None unless
        the workers' caches can serve the scan. Raise `WorkerLostError` if it stalls.
        """
        with self._lock:
            # Partitions that stay on their worker must stay alive until their new futures exist.
            _outgoing, placed = self._placed, self._place()
            scan.drop_unused(self._delta_bases)
            placement, base = self._placement, self._delta_bases.pop(scan.delta_key or "", None)
        # A worker that has just joined may have changed the memory plan.
        policy, earlier = self.cache_policy(scan.transforms), base.scan_number if base else None
        scan = replace(scan, cache_policy=policy, number=uuid.uuid4().int, base_number=earlier)
        result = self._send(scan, placed, with_inputs)
        if result is None:
            # A worker lost its delta base. The client's was removed above, so the retry is in full.
            return self._try_scan(scan, with_inputs) if base and with_inputs else None
        if base:
            total = scan.queries[0].reduction.merge(base.partial, result.partials[0])
            result = result._replace(partials=[total])
        with self._lock:
            if scan.delta_key and result.is_delta_base and placed is self._placed:
                self._delta_bases[scan.delta_key] = _DeltaBase(scan.number, result.partials[0])
            if not self._inputs.blocks:
                placement.observe(result.worker_seconds)
        return result

    def _send(self, scan: Scan, placed: _Placed, with_inputs: bool) -> ScanResult | None:
        """Submit one task for each group of partitions, wait, and return the merged result.

        `placed` holds the future of each group's `WorkerPartitions`. `with_inputs` says whether the
        tasks get the blocks of the user's arrays. The result is None if a task lacked a chunk, or
        the earlier result from which it was to send only the change.
        """
        graph = dict(self._inputs.graph) if with_inputs and self._streams_inputs else {}
        payload = functools.partial(loads, pickled := dumps(scan))
        size, owners = len(pickled), list(placed.values())
        copies: list[Any] = [payload] * len(owners)
        if size > _MOST_BYTES_IN_ONE_TASK and size * len(owners) > _MOST_BYTES_IN_ALL_TASKS:
            copies = _broadcast(graph, payload, owners, is_tree=not self._inputs.blocks)
        inputs = [self._inputs_of.get(own[0], {}) if with_inputs else None for _, own in placed]
        calls = list(zip(owners, copies, inputs, strict=True))
        futures = self._submit(graph, map_reduce(graph, WorkerPartitions.run, merge_results, calls))
        with self._lock:
            release_all(self._finished)
        try:
            results = self._gather(futures, {worker for worker, _ in placed})
        except BaseException:
            release_all(futures)  # This also ends a fetch that is still waiting.
            raise
        self._finished.extend(futures)
        return merge_results(payload, *results)

    def _place(self) -> _Placed:
        """Send partitions to the workers that should have them now, and return their futures."""
        if (ready := self._workers.ready()) != self._ready:
            self._adapt_to(ready)
        if self._workers.silent - self._silent:  # Dask would wait for what that worker holds.
            self._placed = {}
            self._submit_inputs()
        self._silent = self._workers.silent
        locations = list(self._placement.assign(self._usable).items())
        if self._inputs.blocks:
            locations = [(worker, (number,)) for worker, own in locations for number in own]
        if locations != list(self._placed):
            with self._workers.connected():
                placed = {at: self._placed.get(at) or self._deliver(*at) for at in locations}
            self._placed, self._delta_bases = placed, {}
        return self._placed

    def _adapt_to(self, ready: dict[str, int]) -> None:
        """Update the memory plan, and perhaps the partitions, after workers joined or left.

        `ready` maps each running worker's address to its number of threads. A worker with too
        little memory is not used. If no worker has enough, raise `MemoryLimitError`.
        """
        usable = {worker: n for worker, n in ready.items() if self._has_room(worker, n)} or ready
        self._replan(self._plan_for(usable))
        self.resources = self._workers.resources(usable)
        self._ready, self._usable = ready, usable
        are_few = not self._inputs.blocks and len(self.partitions) < 2 * self.resources.threads
        # New partitions start with empty caches, so they pay off only if there are many more.
        if are_few and len(partitions := self._new_partitions()) >= 2 * len(self.partitions):
            self.partitions, self._placed = partitions, {}
            self._placement = Placement([partition.n_rows for partition in partitions])

    def _plan_for(self, threads: dict[str, int]) -> MemoryPlan:
        """Return the memory plan for these workers. `threads` maps addresses to thread counts.

        Raise `MemoryLimitError` if the lowest of their limits is too small for reading the input
        and for the work that has already reserved memory.
        """
        plan = self._workers.resources(threads).plan(self.dataset)
        plan.require(MemoryEstimate(self.memory.reserved))
        return plan

    def _has_room(self, worker: str, threads: int) -> bool:
        with contextlib.suppress(MemoryLimitError):
            return self._usable.get(worker) == threads or bool(self._plan_for({worker: threads}))
        return False

    def _deliver(self, worker: str, numbers: tuple[int, ...]) -> Any:
        """Send partitions to their worker, and return the future of their `WorkerPartitions`."""
        partitions = [self.partitions[number] for number in numbers]
        cached_bytes = self._cacheable_bytes * len(partitions) // len(self.partitions)
        least_bytes = 1 if self._inputs.blocks else _LEAST_REPORTED_BYTES
        # If the cluster holds the whole input, tasks should run beside its blocks instead.
        reported_bytes = 0 if self._input_in_memory else max(cached_bytes, least_bytes)
        held, key = WorkerPartitions(partitions, reported_bytes), uuid.uuid4().hex
        where = {"workers": [worker], "allow_other_workers": not self._workers.silent}
        return self._client.submit(_identity, held, key=f"kmeans-partitions-{key}", **where)

    def _submit(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with self._workers.connected(), warnings.catch_warnings():
            # Dask advises scattering, but scattered data is lost for good with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            allowed = list(self._workers.present()) if self._workers.silent else None
            return self._client.get(graph, keys, sync=False, workers=allowed)

    def _gather(self, futures: list[Any], expected: set[str]) -> list[Any]:
        """Wait for the futures, and return their results.

        `expected` holds the addresses of the workers that should run them. Dask makes up for most
        lost workers by itself. Where it will not, because a worker has gone silent or all workers
        stay idle, raise `WorkerLostError`.
        """
        workers, present = self._workers, expected
        silent = workers.silent
        began = last_busy = time.monotonic()
        fetching = workers.begin(self._client.gather, futures)
        while not wait([fetching], POLL_SECONDS).done:
            with self._lock:
                before, present = present, set(workers.present())
                if not workers.are_idle():
                    last_busy = time.monotonic()
                # Dask never gives a task that waits for a dead worker to one that joins or resumes.
                patience = workers.patience if expected <= present else _STALLED_SECONDS
                # Transfers from a silent worker never end, so the tasks need new keys.
                if workers.silent - silent or time.monotonic() - last_busy > patience:
                    raise WorkerLostError
                workers.check_newcomers()
                self._ask_for_threads(time.monotonic() - began)
            if before - present:  # The fetch would go on asking a lost worker for half a minute.
                fetching = workers.begin(self._client.gather, futures)
        with workers.connected():
            results = fetching.result()
        with self._lock:
            self._thread_seconds += self._ask_for_threads(time.monotonic() - began)
        return results

    def _ask_for_threads(self, seconds: float) -> float:
        """Ask an adaptive cluster for the threads that the work so far would have paid for.

        `seconds` is how long the current scan has taken. Return that as seconds of one thread.
        """
        work = seconds * self.resources.threads
        n_chunks = sum(len(partition.ranges) for partition in self.partitions)
        paid_for = (self._thread_seconds + work) / _SECONDS_TO_PAY_FOR_A_THREAD
        n_threads = min(paid_for, work / _LEAST_TASK_SECONDS, n_chunks, 2 * self.resources.threads)
        with self._workers.connected():
            self._workers.demand.raise_to(int(n_threads))
        return work

    def close(self) -> None:
        # Dask frees the partitions a little later, and lets a running task run to its end. So tell
        # the workers directly, if they may have spill files or running tasks.
        if self.traffic.spilled_bytes or self._n_unfinished:
            self._workers.tell(config.close_worker_locals, self._spill_folder.executor_id)
        super().close()
        self._workers.demand.release()
        held_inputs = [] if self._streams_inputs else list(self._inputs_of.values())
        release_all([*self._finished, *self._placed.values(), *held_inputs])
        self._finished, self._placed, self._inputs_of, self._delta_bases = [], {}, {}, {}
