"""Reductions, and the scans that compute them.

A reduction says what to compute from all the rows: how to accumulate chunks into a partial result,
how to merge two partial results, and how to finish the merged one. Most reductions subclass
`ChunkReduction`. A scan is one trip through the rows, and computes several reductions at once.
"""

import functools
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from kmeans_dask.backends import Array, Backend
from kmeans_dask.engine.chunks import Chunk, Digests, Lineage, Transforms, begins_with, digests
from kmeans_dask.engine.memory import CachePolicy, MemoryEstimate, Reservation, Workload
from kmeans_dask.progress import Task

Partial = TypeVar("Partial")
Result = TypeVar("Result")
#: How many partial results a `ScanPlan` remembers. A job needs up to nine, and the bound keeps
#: a long series of fits from piling them up.
_MOST_REMEMBERED = 16


@dataclass(eq=False)
class Workspace:
    """What reductions may use while they work on one partition: the backend, and memory."""

    backend: Backend
    n_rows: int = 0  #: The rows in the partition.
    #: Reserves bytes for an entry of `states`, or returns None if there is no room.
    reserve: Callable[[int], Reservation | None] = lambda _: None
    #: Solver state that is kept from one scan to the next, by the `hex` of a state key. It is a
    #: cache, so an entry may be gone. Remove an entry while it is in use, so that a failed scan
    #: leaves nothing half-updated, and keep a reservation for its size inside it.
    states: dict[str, Any] = field(default_factory=dict)
    #: Values of the current chunk that reductions share through `once`.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    #: What reductions keep from one chunk to the next in this scan, such as open readers.
    lasting: dict[Hashable, Any] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=dict)  #: The current chunk, and its earlier forms.

    def looking_back(self, chunk: Chunk, depth: int) -> Array:
        """Return the current chunk's rows as they were after the first `depth` transforms.

        Rows that a later transform dropped are left out, so the result lines up with `chunk.rows`.
        The reduction must set its attribute `looks_back_to` to `depth`, or that form may be
        missing.
        """
        earlier = self.lineage[depth]
        if len(earlier.rows) == len(chunk.rows):
            return earlier.rows
        return earlier.rows[np.searchsorted(earlier.positions, chunk.positions)]

    def once(self, key: Hashable, work_out: Callable[[], Result]) -> Result:
        """Return `work_out()`, computing it only once for the current chunk and this `key`.

        The reductions of a scan use this to share a value, such as the chunk's labels.
        """
        if key not in self.shared:
            self.shared[key] = work_out()
        return self.shared[key]


class Accumulator(NamedTuple, Generic[Partial]):
    """One reduction at work on one partition: two functions that share its running state.

    It gets at least one chunk, and gets the chunks in the same order in every scan.
    """

    add: Callable[[Chunk], None]  #: Includes the rows of one chunk.
    result: Callable[[], Partial]  #: Returns the partial result. It is called once, at the end.
    #: False if kept state already gives the result. The accumulator then gets no chunks, and the
    #: partition reads none unless another accumulator needs them.
    needs_rows: bool = True


class Reduction(ABC, Generic[Partial, Result]):
    """A description of something to compute from all the rows. It is pickled to reach workers."""

    #: Whether the executor remembers the result, under `key`, for as long as the input is open.
    reusable = False
    #: If set, the reduction also needs its rows after only this many of their transforms.
    looks_back_to: int | None = None
    #: If set, each Dask worker keeps its last result under this name, and sends only the change
    #: from it, which `minus` must compute. Use the `hex` of a state key if successive reductions
    #: with that key have similar results, as Lloyd's iterations do.
    delta_key: str | None = None

    @abstractmethod
    def start(self, workspace: Workspace) -> Accumulator[Partial]:
        """Return a new accumulator for one partition."""

    def merge(self, a: Partial, b: Partial) -> Partial:
        """Combine two partial results, and change neither. By default they are added.

        The merge must be exact, because the chunks, their grouping and the order of merges vary.
        """
        return operator.add(a, b)

    def finish(self, partial: Partial) -> Result:
        """Return the result from the partial result of all rows. By default the two are equal."""
        return cast(Result, partial)

    @abstractmethod
    def estimate_memory(self, workload: Workload, /) -> MemoryEstimate:
        """Return the memory that the reduction takes in each process, besides its chunks."""

    def minus(self, new: Partial, old: Partial) -> Partial:
        """Return the difference of two partial results: merged with `old`, it gives `new`.

        A worker sends it in place of `new`, so its pickle should be small. Only a reduction with a
        `delta_key` needs this method.
        """
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """A value that is equal for reductions of one class that give equal results."""
        return self


class ChunkReduction(Reduction[Partial, Result]):
    """A reduction that computes each chunk's partial result alone, and merges those."""

    @abstractmethod
    def compute(self, chunk: Chunk, workspace: Workspace) -> Partial:
        """Return the partial result of one chunk."""

    def start(self, workspace: Workspace) -> Accumulator[Partial]:
        total: list[Partial] = []  # It has one item, once there has been a chunk.

        def add(chunk: Chunk) -> None:
            partial = self.compute(chunk, workspace)
            total.append(self.merge(total.pop(), partial) if total else partial)

        return Accumulator(add, total.pop)


class Traffic(NamedTuple):
    """How much of an input was read and cached, over all processes. `Points.traffic` returns it.

    Attributes
    ----------
    rows_read : int
        Rows read from the input itself. A row counts each time that it is read, so
        ``rows_read / points.n_rows`` is the number of times that the whole input was read.
    bytes_read_from_spill : int
        Bytes read back from spill files on the workers' disks.
    cached_bytes : int
        The most bytes of whole chunks that were cached in memory at any time.
    state_bytes : int
        The most bytes of solver state (distance bounds and large samples) in memory at any time.
    spilled_bytes : int
        The most bytes in spill files at any time.

    Examples
    --------
    A fit scans the rows several times, but reads the file only once:

    >>> import numpy as np
    >>> from kmeans_dask import KMeans, open_points
    >>> np.save("rows.npy", [[0.0], [1.0], [10.0], [11.0]])
    >>> with open_points("rows.npy") as points:
    ...     model = KMeans(2, init=[[0.0], [1.0]]).fit(points)
    ...     traffic = points.traffic()
    >>> traffic.rows_read, traffic.cached_bytes
    (4, 32)
    """

    rows_read: int = 0
    bytes_read_from_spill: int = 0
    cached_bytes: int = 0
    state_bytes: int = 0
    spilled_bytes: int = 0


def accumulate_traffic(earlier: Traffic, later: Traffic) -> Traffic:
    """Return the traffic of two successive scans: reads add up, and cache sizes give their peak."""
    rows_read = earlier.rows_read + later.rows_read
    from_spill = earlier.bytes_read_from_spill + later.bytes_read_from_spill
    return Traffic(rows_read, from_spill, *map(max, earlier[2:], later[2:]))


class Query(NamedTuple):
    """A reduction, and the transforms that the rows go through before it sees them."""

    reduction: Reduction[Any, Any]
    transforms: Transforms

    @property
    def key(self) -> Hashable:
        """A value that is equal for queries that give equal results."""
        return type(self.reduction), self.reduction.key, digests(self.transforms)


class ScanResult(NamedTuple):
    """What one scan found in some of the partitions."""

    partials: list[Any]  #: The partial result of each query.
    #: The checksum of each partition's rows, by its name. Their sum over the whole input does not
    #: depend on how it is partitioned.
    checksums: dict[str, int]
    traffic: Traffic
    all_rows_cached: bool  #: Whether memory and disk could serve the same scan again.
    warning: str | None  #: A message for the user about spilling.
    worker_seconds: dict[str, float]  #: On a cluster, the time that each worker took.
    #: On a cluster, whether every worker kept its result, so that the next can be a delta from it.
    is_delta_base: bool = False


@dataclass(frozen=True)
class Scan:
    """One trip through all the rows, in which several queries see each chunk while it is loaded."""

    queries: tuple[Query, ...]
    #: The longest of the queries' transforms. Those of every other query are a prefix of them.
    transforms: Transforms
    live_states: frozenset[str]  #: The `hex` of each state key in use. Other state is freed.
    cache_policy: CachePolicy
    task: Task  #: It counts the rows that are done.
    number: int = 0  #: On a cluster, it identifies this attempt at the scan.
    #: The number of an earlier scan, if workers are to send only the change from its result.
    base_number: int | None = None

    @property
    def delta_key(self) -> str | None:
        """The name under which workers keep their last result, to send only the change from it.

        It is None, and whole results are sent, unless the scan's only query has such a name.
        """
        return self.queries[0].reduction.delta_key if len(self.queries) == 1 else None

    @functools.cached_property
    def common_digests(self) -> Digests:
        """The digests of the leading transforms that all the scan's queries have in common.

        Cached rows can serve this scan only if they went through a prefix of these transforms.
        """
        depths = [len(query.transforms) for query in self.queries]
        earlier = (query.reduction.looks_back_to for query in self.queries)
        return digests(self.transforms[: min(depths + [d for d in earlier if d is not None])])

    def drop_unused(self, states: dict[str, Any]) -> None:
        """Remove each entry of `states` whose state key is no longer in use."""
        for name in set(states) - self.live_states:
            states.pop(name, None)

    def merge(self, *results: ScanResult | None) -> ScanResult | None:
        """Merge the results of different partitions.

        Return None if any is None, which means that the scan must be repeated. That happens if a
        partition could neither find nor read a chunk, or if a worker lost the earlier result from
        which it was to send only the change.
        """
        return functools.reduce(lambda a, b: a and b and self._merge_two(a, b), results)

    def _merge_two(self, a: ScanResult, b: ScanResult) -> ScanResult:
        pairs = zip(self.queries, a.partials, b.partials, strict=True)
        partials = [query.reduction.merge(x, y) for query, x, y in pairs]
        checksums, seconds = a.checksums | b.checksums, a.worker_seconds | b.worker_seconds
        traffic, warning = Traffic(*map(operator.add, a.traffic, b.traffic)), a.warning or b.warning
        is_cached = a.all_rows_cached and b.all_rows_cached
        is_delta_base = a.is_delta_base and b.is_delta_base
        return ScanResult(partials, checksums, traffic, is_cached, warning, seconds, is_delta_base)


class ScanPlan:
    """Decides which queries share a scan, and remembers results so that some queries need none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._declared: dict[Hashable, Query] = {}  #: Queries that a later stage will ask for.
        self._remembered: dict[Hashable, Any] = {}  #: Partial results, least recently used first.
        self.rescans = self.keep_inputs = False

    def declare(self, queries: list[Query], rescans: bool, keep_inputs: bool) -> None:
        """Record queries that will be asked for later, so that an earlier scan can compute them.

        `rescans` says that the rows will be scanned several times, so they may spill to disk.
        `keep_inputs` asks the cache to keep the untransformed rows too. Once set, both stay set.
        """
        with self._lock:
            self._declared |= {q.key: q for q in queries if q.key not in self._remembered}
            self.rescans |= rescans
            self.keep_inputs |= keep_inputs

    def fuse(self, wanted: list[Query]) -> tuple[dict[Hashable, Any], list[Query]]:
        """Return the known results of the `wanted` queries by key, and the queries to scan for.

        The list is empty if every result is known. Otherwise it also gets each query from `declare`
        whose rows the scan computes anyway. A query with further transforms waits, because those
        might fail where the scan's own do not. What is returned is removed from the plan, so call
        `remember` afterwards.
        """
        chain = digests(max((query.transforms for query in wanted), key=len))
        with self._lock:
            remembered, declared = self._remembered, self._declared
            results = {q.key: remembered.pop(q.key) for q in wanted if q.key in remembered}
            fused = [query for query in wanted if query.key not in results]
            for query in fused:
                declared.pop(query.key, None)
            for key, query in list(declared.items()) if fused else ():
                if begins_with(chain, digests(query.transforms)):
                    fused.append(declared.pop(key))
        return results, fused

    def remember(self, wanted: list[Query], results: dict[Hashable, Any]) -> None:
        """Keep partial results, so that asking for them later takes no scan.

        `results` is indexed by `Query.key`. `wanted` are the queries that were just asked for:
        their results are kept only if their reductions are `reusable`. All other results are kept.
        Beyond 16 results, the least recently used are dropped.
        """
        used_up = {query.key for query in wanted if not query.reduction.reusable}
        with self._lock:
            self._remembered |= {key: r for key, r in results.items() if key not in used_up}
            self._remembered = dict(list(self._remembered.items())[-_MOST_REMEMBERED:])
