"""A share: the parts that one task works through on a Dask worker, with all of its threads.

Which worker has which parts. Moving a part costs its caches, so as few move as possible.

Reads on a Dask cluster whose workers may join, leave or die.
"""

import concurrent.futures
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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from distributed import get_worker
from distributed.protocol.pickle import dumps, loads

from kmeans_dask.backends.interface import Backend
from kmeans_dask.engine.chunks import Supplied
from kmeans_dask.engine.executor import Executor, Graph, map_reduce
from kmeans_dask.engine.memory import (
    MemoryEstimate,
    MemoryPlan,
    Reservation,
    plan_memory,
    room_for_rows,
)
from kmeans_dask.engine.partitions import Partition
from kmeans_dask.engine.reductions import Scan, ScanResult
from kmeans_dask.engine.spill import close_family
from kmeans_dask.engine.workers import POLL_SECONDS, Workers
from kmeans_dask.errors import ClusterUnavailableError, MemoryLimitError
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.source import StoredSource

#: By worker. Fits that run together share its threads, as the memory plan assumes.
_pools: weakref.WeakValueDictionary[str, ThreadPoolExecutor] = weakref.WeakValueDictionary()


class Order:
    """A read as it travels. It is pickled once, and the scheduler never opens it."""

    def __init__(self, read: Scan, number: int, base: int | None) -> None:
        self.pickled = dumps(read)
        self.number = number
        #: The number of the series' last read, if only the changes since then are wanted.
        self.base = base

    def open(self) -> Scan:
        return loads(self.pickled)


class Reply(NamedTuple):
    """Of some shares."""

    findings: ScanResult | None
    seconds: dict[str, float]  #: By worker.
    can_be_base: bool

    def plus(self, other: "Reply", read: Scan) -> "Reply":
        both = {w: s + self.seconds.get(w, 0) for w, s in other.seconds.items()}
        findings = read.merge(self.findings, other.findings)
        return Reply(findings, self.seconds | both, self.can_be_base and other.can_be_base)


def merge_replies(order: Order, *replies: Reply) -> Reply:
    read = order.open()
    return functools.reduce(lambda a, b: a.plus(b, read), replies)


class _Sent(NamedTuple):
    number: int
    partial: Any
    reservation: Reservation


class Share:
    """It lives in a future, so Dask runs tasks beside it and frees it with the client."""

    def __init__(self, parts: list[Partition], expected_bytes: int) -> None:
        self._parts = parts
        self._expected_bytes = expected_bytes
        self._sent: dict[str, _Sent] = {}  #: By series, its latest result.
        self._pool: ThreadPoolExecutor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self._parts, self._expected_bytes)

    def __sizeof__(self) -> int:
        """Dask asks once, while the caches are empty. The answer keeps tasks beside the share."""
        return self._expected_bytes

    def run(self, order: Order, supplied: Supplied | None) -> Reply:
        began, read, worker = time.perf_counter(), order.open(), get_worker()
        for name in set(self._sent) - read.live_states:
            self._sent.pop(name, None)
        last = self._sent.pop(read.series or "", None)
        if order.base is not None and (last is None or last.number != order.base):
            return Reply(None, {}, can_be_base=False)
        if read.cache_policy.may_spill:  # Only the task's own thread knows the worker's folder.
            self._parts[0].spill_folder.prepare()
        findings = self._run_parts(read, supplied, worker)
        is_kept = False
        if findings and read.series:
            [reduction], [partial] = read.reductions, findings.partials
            if last and order.base is not None:
                findings = findings._replace(partials=[reduction.minus(partial, last.partial)])
            reservation = (
                last.reservation
                if last
                else Reservation.take(sizeof(partial), read.cache_policy.cache_bytes)
            )
            if reservation:
                self._sent[read.series], is_kept = _Sent(order.number, partial, reservation), True
        return Reply(findings, {worker.address: time.perf_counter() - began}, is_kept)

    def _run_parts(self, read: Scan, supplied: Supplied | None, worker: Any) -> ScanResult | None:
        def run(part: Partition) -> ScanResult | None:
            return part.run(read, supplied)

        if len(self._parts) == 1 or worker.state.nthreads == 1:
            return functools.reduce(read.merge, map(run, self._parts))
        unstarted = ThreadPoolExecutor(worker.state.nthreads, "kmeans-dask")
        self._pool = _pools.setdefault(worker.address, unstarted)
        return functools.reduce(read.merge, self._pool.map(run, self._parts))


#: Passes over which a worker must be slow. One pass's times depend on what it had to read again.
_FEWEST_PASSES = 3
#: The share of a pass's time that a new placement must promise to save. Less is within the noise.
_LEAST_SAVING = 0.15
#: Below this many seconds lost in all, a fit is too short for its placement to matter.
_LEAST_SECONDS_LOST = 0.5

Homes = dict[str, tuple[int, ...]]


class Placement:
    def __init__(self, sizes: list[int]) -> None:
        """`sizes` are the parts' rows."""
        self._sizes = sizes
        self._homes: Homes = {}
        self._threads: dict[str, int] = {}
        #: By worker, the speed of one thread beside the average one's, as far as it is known.
        self._paces: dict[str, float] = {}
        #: Since parts last moved. The pass after that fills the caches, and says what a move costs.
        self._passes = 0
        self._filling_seconds = 0.0
        self._seconds: Counter[str] = Counter()

    def homes(self, threads: dict[str, int]) -> Homes:
        """Each worker's parts, for workers with so many threads."""
        if threads != self._threads:
            self._threads = threads
            self._adopt(self._apportioned(self._paces))
        return self._homes

    def _adopt(self, homes: Homes) -> None:
        self._homes, self._passes, self._seconds = homes, 0, Counter()

    def _rows(self, parts: tuple[int, ...]) -> int:
        return sum(self._sizes[part] for part in parts)

    def _apportioned(self, paces: dict[str, float]) -> Homes:
        speeds = {worker: n * paces.get(worker, 1) for worker, n in self._threads.items()}
        rows_per_speed = sum(self._sizes) / sum(speeds.values())
        homes: dict[str, list[int]] = {worker: [] for worker in speeds}
        rows, homeless = dict.fromkeys(speeds, 0), set(range(len(self._sizes)))
        for worker, speed in speeds.items():
            for part in self._homes.get(worker, ()):
                if rows[worker] + self._sizes[part] / 2 <= rows_per_speed * speed:
                    homes[worker].append(part)
                    rows[worker] += self._sizes[part]
                    homeless.remove(part)
        # Each goes to the worker that would be done with it first.
        usual = sum(self._sizes) / len(self._sizes)
        queue = [((rows[worker] + usual) / speed, worker) for worker, speed in speeds.items()]
        heapq.heapify(queue)
        for part in sorted(homeless):
            _, worker = queue[0]
            homes[worker].append(part)
            rows[worker] += self._sizes[part]
            heapq.heapreplace(queue, ((rows[worker] + usual) / speeds[worker], worker))
        return {worker: tuple(sorted(parts)) for worker, parts in homes.items() if parts}

    def observe(self, seconds: dict[str, float]) -> None:
        """Take in each worker's time for a pass. One that stays slow gives up parts."""
        if seconds.keys() != self._homes.keys():
            return
        self._passes += 1
        if self._passes == 1:
            self._filling_seconds = max(seconds.values())
            return
        self._seconds.update(seconds)
        if self._passes > _FEWEST_PASSES:
            self._relieve_slow_workers()

    def _relieve_slow_workers(self) -> None:
        longest = max(self._seconds.values())
        lost = longest - sum(self._seconds.values()) / len(self._seconds)
        if lost < max(_LEAST_SECONDS_LOST, _LEAST_SAVING * longest):
            return
        speeds = {w: self._rows(parts) / self._seconds[w] for w, parts in self._homes.items()}
        usual = sum(speeds.values()) / sum(self._threads[worker] for worker in speeds)
        paces = self._paces | {w: speed / self._threads[w] / usual for w, speed in speeds.items()}
        homes = self._apportioned(paces)
        expected = max(
            self._rows(parts) / (usual * paces.get(w, 1) * self._threads[w])
            for w, parts in homes.items()
        )
        arriving = (set(parts) - set(self._homes.get(w, ())) for w, parts in homes.items())
        usual_parts = len(self._sizes) / len(homes)
        moving_seconds = self._filling_seconds * max(map(len, arriving)) / usual_parts
        # As with renting and buying: move once the waiting has cost as much as the move will.
        if longest - expected > max(_LEAST_SAVING * longest, moving_seconds):
            self._paces = paces
            self._adopt(homes)


#: Attempts at one read. Dask lets a task kill its worker as often, by default.
_MOST_ATTEMPTS = 4
#: Idle for so long, workers will not take up a lost worker's tasks by themselves. It spans a few
#: of their reports.
_STRANDED_SECONDS = 2.0
#: A read is part of each task while the scheduler can send them all in a few milliseconds. A larger
#: one is a task of its own, which workers fetch from each other.
_MOST_BYTES_IN_TASKS, _MOST_BYTES_IN_ONE = 2**22, 2**16
#: Dask runs a task where least has to be fetched, so a share must outweigh a read.
_LEAST_SHARE_BYTES = 2**24


class _StrandedError(Exception):
    """A read has come to a halt, and must be placed again."""


class _Place(NamedTuple):
    """Of a share."""

    worker: str
    parts: tuple[int, ...]


class _Base(NamedTuple):
    """A series' latest result, to which the shares can add their changes."""

    number: int
    shares: dict[_Place, Any]
    partial: Any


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


def _release(futures: list[Any]) -> None:
    for future in futures:
        future.release()


class ClusterExecutor(Executor):
    """A pass over a store is one task for each worker.

    The caller's own array reaches tasks as their arguments, so there each part has a task.
    """

    #: A cluster can then double without a new division, and a slow worker can give up a quarter.
    _movable_parts = 4

    def __init__(self, dataset: Dataset, backend: Backend, client: Any) -> None:
        self._client = client
        self._workers = Workers(client)
        self._ready = self._threads = self._workers.ready()
        super().__init__(dataset, backend, self._workers.resources(self._threads))
        for source in dataset.sources.values():
            if isinstance(source, StoredSource):
                self.check(source.probe, f"cannot read {source.name}")
        self._placement = Placement([part.n_rows for part in self.parts])
        self._homes: Homes = {}
        self._shares: dict[_Place, Any] = {}
        self._numbers = itertools.count()
        self._bases: dict[str, _Base] = {}
        self._n_unfinished = 0
        self._held: list[Any] = []
        #: Results that are done with. The client sends at most one batch of messages in 10 ms, so
        #: releasing them before the next pass is submitted would delay that.
        self._spent: list[Any] = []
        tasks = self._supply.tasks(self.parts) if self._supply.blocks else []
        self._supplied: list[Any] = tasks
        self._graph = self._supply.graph
        if tasks and self._holds_supply:
            graph = self._graph | {task.key: task for task in tasks}
            self._supplied = self._held = self._submit(graph, [task.key for task in tasks])
            self._graph = {}

    def check(self, probe: Callable[[], None], failure: str) -> None:
        with self._lock:
            self._workers.check(probe, failure)

    def _execute(self, read: Scan, with_supply: bool) -> ScanResult | None:
        self._n_unfinished += 1
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(_StrandedError):
                findings = self._attempt(read, with_supply)
                if findings is None and read.series and with_supply:  # A share had lost its base.
                    findings = self._attempt(read, with_supply, may_use_base=False)
                self._n_unfinished -= 1
                return findings
        raise self._unavailable()

    def _call(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        for _ in range(_MOST_ATTEMPTS):
            name, homes = f"kmeans-call-{uuid.uuid4().hex}", set(self._workers.ready())
            # As a partial, or Dask would look for keys inside the item.
            calls = (functools.partial(function, item) for item in items)
            graph = {(name, i): Task((name, i), call) for i, call in enumerate(calls)}
            futures = self._submit(graph, list(graph))
            try:
                with contextlib.suppress(_StrandedError):
                    return self._gather(futures, homes)
            finally:
                _release(futures)
        raise self._unavailable()

    def _unavailable(self) -> ClusterUnavailableError:
        return ClusterUnavailableError(
            f"The workers of {self._workers.address} died or stalled {_MOST_ATTEMPTS} times in one "
            "pass. Read their logs: they may have run out of memory."
        )

    def _attempt(
        self, read: Scan, with_supply: bool, may_use_base: bool = True
    ) -> ScanResult | None:
        with self._lock:
            # Until their successors have arrived, the old shares keep the parts that stay alive.
            outgoing, shares = self._shares, self._place()
            placement, base = self._placement, self._take_base(read, shares)
        base = base if may_use_base else None
        # A worker that has just joined may have changed the plan.
        read = replace(
            read,
            cache_policy=self.cache_policy(read.transforms),
            blocks_ahead=self.memory.blocks_ahead,
        )
        order = Order(read, next(self._numbers), base.number if base else None)
        reply = self._send(order, shares, with_supply)
        del outgoing
        if (findings := reply.findings) is None:
            return None
        if base:
            total = read.reductions[0].merge(base.partial, findings.partials[0])
            findings = findings._replace(partials=[total])
        with self._lock:
            if read.series and reply.can_be_base:
                self._bases[read.series] = _Base(order.number, shares, findings.partials[0])
            if not self._supply.blocks:
                placement.observe(reply.seconds)
        return findings

    def _take_base(self, read: Scan, shares: dict[_Place, Any]) -> _Base | None:
        self._bases = {
            series: base
            for series, base in self._bases.items()
            if series in read.live_states and base.shares is shares
        }
        return self._bases.pop(read.series or "", None)

    def _send(self, order: Order, shares: dict[_Place, Any], with_supply: bool) -> Reply:
        graph = dict(self._graph) if with_supply else {}
        shared: Any = order
        size = len(order.pickled)
        if size > _MOST_BYTES_IN_ONE and size * len(shares) > _MOST_BYTES_IN_TASKS:
            key = f"kmeans-read-{uuid.uuid4().hex}"
            graph[key], shared = Task(key, _same, order), TaskRef(key)
        supplied = [self._supply_for(place) if with_supply else None for place in shares]
        functions = Share.run, merge_replies
        keys = map_reduce(graph, functions, shared, list(shares.values()), supplied)
        homes = {place.worker for place in shares}
        futures = self._submit(graph, keys)
        with self._lock:
            spent, self._spent = self._spent, []
        _release(spent)
        try:
            replies = self._gather(futures, homes)
        except BaseException:
            _release(futures)  # This also ends a fetch that is still waiting.
            raise
        with self._lock:
            self._spent += futures
        return merge_replies(order, *replies)

    def _supply_for(self, place: _Place) -> Any:
        return self._supplied[place.parts[0]] if self._supplied else {}

    def _place(self) -> dict[_Place, Any]:
        """Each share's future. It is the same dictionary for as long as no part moves."""
        if (ready := self._workers.ready()) != self._ready:
            self._plan_for(ready)
        homes = self._placement.homes(self._threads)
        if homes is not self._homes:
            places = [_Place(worker, parts) for worker, parts in homes.items()]
            if self._supply.blocks:
                places = [_Place(worker, (part,)) for worker, parts in places for part in parts]
            with self._workers.connected():
                shares = {p: self._shares.get(p) or self._submit_share(p) for p in places}
            self._homes, self._shares = homes, shares
        return self._shares

    def _plan_for(self, ready: dict[str, int]) -> None:
        """Workers have come or gone. One with too little memory gets no share."""
        fitting = {worker: n for worker, n in ready.items() if self._has_room({worker: n})}
        threads = fitting or ready
        self._plan_from(self._plan(threads))
        self.resources = self._workers.resources(threads)
        self._ready, self._threads = ready, threads
        if self._supply.blocks or len(self.parts) >= 2 * self.resources.threads:
            return
        # New parts start with empty caches, so they must be many more.
        if len(runs := self._divide()) >= 2 * len(self.parts):
            self.parts, self._shares = self._parts_of(runs), {}
            self._placement = Placement([part.n_rows for part in self.parts])

    def _plan(self, threads: dict[str, int]) -> MemoryPlan:
        resources = self._workers.resources(threads)
        plan = plan_memory(self.dataset, resources.threads_each, resources.memory_limit)
        plan.require(*MemoryEstimate(self.memory.reserved))
        return plan

    def _has_room(self, worker: dict[str, int]) -> bool:
        with contextlib.suppress(MemoryLimitError):
            return worker.items() <= self._threads.items() or bool(self._plan(worker))
        return False

    def _submit_share(self, place: _Place) -> Any:
        parts = [self.parts[number] for number in place.parts]
        room = self.resources.processes * room_for_rows(self.memory.cache)
        cached_bytes = min(self.dataset.nbytes, room) * len(parts) // len(self.parts)
        least_bytes = 1 if self._supply.blocks else _LEAST_SHARE_BYTES
        share = Share(parts, 0 if self._is_in_memory else max(cached_bytes, least_bytes))
        where = {"workers": [place.worker], "allow_other_workers": True}
        return self._client.submit(_same, share, key=f"kmeans-share-{uuid.uuid4().hex}", **where)

    def _submit(self, graph: Graph, keys: list[Any]) -> list[Any]:
        with self._workers.connected(), warnings.catch_warnings():
            # Dask advises scattering, but scattered data is lost for good with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.get(graph, keys, sync=False)

    def _gather(self, futures: list[Any], homes: set[str]) -> list[Any]:
        watch = _Watch(self._workers, homes)
        fetch = functools.partial(self._client.gather, futures, asynchronous=True)
        fetching = self._workers.begin(fetch)
        while not concurrent.futures.wait([fetching], POLL_SECONDS).done:
            with self._lock:
                one_left = watch.look()
            if one_left:  # The scheduler would go on asking it for results for half a minute.
                fetching = self._workers.begin(fetch)
        with self._workers.connected():
            return fetching.result()

    def close(self) -> None:
        # Dask frees the shares a little later, and lets a task that has begun run to its end.
        if self.traffic.spilled_bytes or self._n_unfinished:
            self._workers.tell(close_family, self._spill.name.family)
        super().close()
        _release([*self._spent, *self._shares.values(), *self._held])
        self._homes, self._shares, self._bases, self._held, self._spent = {}, {}, {}, [], []
