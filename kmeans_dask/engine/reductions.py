"""The interface of a pass: a value that says what to work out from every row.

How often an input was read, and what was kept to spare that.

A read: one trip through the parts, for one pass or several.

Which passes share a read, and which need none because their result is known.
"""

import threading
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import Chunk, Reader, RowRange, Transforms, begins_with, digests
from kmeans_dask.engine.memory import CachePolicy, MemoryEstimate, Reservation, Workload

Partial = TypeVar("Partial")
Result = TypeVar("Result")
T = TypeVar("T")
#: Where a part's features come from on each read: a cache that holds them ready, rows in memory or
#: uncompressed on this machine's disk, or the input itself.
RowOrigin = Literal["cache", "near", "far"]


@dataclass(frozen=True)
class StateKey:
    """Names what passes keep in the parts. That is freed once the caller drops the key."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(eq=False)
class Workspace:
    """What passes may use while they work on one part."""

    backend: Backend
    n_rows: int = 0
    #: The part's fair share of the memory for states.
    state_bytes: int = 0
    rows_come_from: RowOrigin = "cache"
    #: Gives so many bytes for a state, if there is room.
    reserve: Callable[[int], Reservation | None] = lambda _: None
    #: A cache from one read to the next, by a `StateKey`'s name. Take an entry out while it is in
    #: use, so that a pass that fails leaves nothing half-updated, and hold a lease for its size.
    states: dict[str, Any] = field(default_factory=dict)
    #: Emptied for each chunk.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    #: The current chunk as it came, and the steps that it then went through.
    origin: tuple[Chunk, Transforms] | None = None
    #: The current chunk on its way here, by the number of steps that it had been through.
    trail: dict[int, Chunk] = field(default_factory=dict)

    def compact(self, chunk: Chunk) -> tuple[Array, Transforms]:
        """The current chunk's rows in the best form to keep, and the steps that restore them."""
        earlier, transforms = self.origin or (chunk, ())
        is_smaller = earlier.rows.itemsize < chunk.rows.itemsize
        if not is_smaller or not all(transform.is_quick for transform in transforms):
            return chunk.rows, ()
        return _same_rows(earlier, chunk), transforms

    def looking_back(self, chunk: Chunk, depth: int) -> Array:
        """The current chunk's rows after so many steps. See `Reduction.looks_back_to`."""
        return _same_rows(self.trail[depth], chunk)

    def once(self, key: Hashable, work_out: Callable[[], T]) -> T:
        """A value of the current chunk that the passes of one read share, such as its labels."""
        if key not in self.shared:
            self.shared[key] = work_out()
        return self.shared[key]


def _same_rows(earlier: Chunk, chunk: Chunk) -> Array:
    if len(earlier.rows) == len(chunk.rows):
        return earlier.rows
    return earlier.rows[np.searchsorted(earlier.places, chunk.places)]


class Accumulator(ABC, Generic[Partial]):
    """A pass at work on one part. It gets one chunk or more, always in the same order."""

    #: False if its state gives the result. It then gets no chunks, and the part may read none.
    needs_rows = True

    @abstractmethod
    def add(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def result(self) -> Partial: ...


class Reduction(ABC, Generic[Partial, Result]):
    #: Whether the executor remembers its result, by `key`, for as long as the input is open.
    reusable = False
    #: If it also needs its rows as they were after fewer steps, how many.
    looks_back_to: int | None = None

    @abstractmethod
    def start(self, workspace: Workspace) -> Accumulator[Partial]: ...

    @abstractmethod
    def merge(self, a: Partial, b: Partial) -> Partial:
        """It must be exact, because the chunks and their grouping vary. It changes neither."""

    def finish(self, partial: Partial) -> Result:
        """Return the result from the partial result of all rows. By default the two are equal."""
        return cast(Result, partial)

    @abstractmethod
    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        """The memory of a process that runs it, besides the chunks in hand."""

    @property
    def series(self) -> str | None:
        """The name of a live state, if the passes that share it have results that differ little.

        Only the change from one to the next then travels, and `minus` must be given.
        """
        return None

    def minus(self, new: Partial, old: Partial) -> Partial:
        """What must be merged with `old` to give `new`. It should pickle small if they are near."""
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Equal for passes that give equal results."""
        return self


class ChunkReduction(Reduction[Partial, Result]):
    """A pass that carries nothing from one chunk to the next."""

    @abstractmethod
    def compute(self, chunk: Chunk, workspace: Workspace) -> Partial: ...

    def start(self, workspace: Workspace) -> Accumulator[Partial]:
        return _Merging(self, workspace)


class _Merging(Accumulator[Partial]):
    def __init__(self, reduction: ChunkReduction[Partial, Any], workspace: Workspace) -> None:
        self._reduction = reduction
        self._workspace = workspace
        self._total: Partial | None = None

    def add(self, chunk: Chunk) -> None:
        partial = self._reduction.compute(chunk, self._workspace)
        self._total = (
            partial if self._total is None else self._reduction.merge(self._total, partial)
        )

    def result(self) -> Partial:
        assert self._total is not None
        return self._total


class Traffic(NamedTuple):
    """What was read and kept, over all processes, as from `Points.traffic`.

    `rows_read` counts those from the input itself. In memory, `cached_bytes` hold whole chunks, and
    `state_bytes` bounds and border rows. Those two and `spilled_bytes` are the most at any time.
    """

    rows_read: int = 0
    bytes_read_from_spill: int = 0
    cached_bytes: int = 0
    state_bytes: int = 0
    spilled_bytes: int = 0


def together(*of_parts: Traffic) -> Traffic:
    return Traffic(*map(sum, zip(*of_parts, strict=True)))


def in_turn(earlier: Traffic, later: Traffic) -> Traffic:
    """Of two reads. Of what is kept, the most at any time counts."""
    return Traffic(
        earlier.rows_read + later.rows_read,
        earlier.bytes_read_from_spill + later.bytes_read_from_spill,
        max(earlier.cached_bytes, later.cached_bytes),
        max(earlier.state_bytes, later.state_bytes),
        max(earlier.spilled_bytes, later.spilled_bytes),
    )


class Extent(NamedTuple):
    """Names a part by its rows."""

    block: int
    start: int
    n_rows: int

    @classmethod
    def of(cls, spans: list[RowRange]) -> "Extent":
        return cls(spans[0].block, spans[0].start, sum(span.n_rows for span in spans))


class ScanResult(NamedTuple):
    """Of one read, over some parts."""

    partials: list[Any]  #: By pass.
    checksums: dict[Extent, int]  #: Of each part's rows. Their sum is the same for any parts.
    traffic: Traffic
    hold_all_rows: bool  #: Whether the parts could serve a like read from memory and disk.
    complaints: frozenset[str]


@dataclass(frozen=True)
class Scan:
    """Passes that are fused: they all work on a chunk while it is in hand."""

    reductions: tuple[Reduction[Any, Any], ...]
    transforms: Transforms
    depths: tuple[int, ...]  #: For each pass, how many of the steps its rows go through.
    live_states: frozenset[str]
    cache_policy: CachePolicy
    blocks_ahead: int

    @property
    def series(self) -> str | None:
        return self.reductions[0].series if len(self.reductions) == 1 else None

    @property
    def least_depth(self) -> int:
        """Rows that were kept after more steps than this cannot serve."""
        earlier = (reduction.looks_back_to for reduction in self.reductions)
        return min([*self.depths, *(depth for depth in earlier if depth is not None)])

    def merge(self, a: ScanResult | None, b: ScanResult | None) -> ScanResult | None:
        """None stands for a part that lacked something, so that the read must be made again."""
        if a is None or b is None:
            return None
        pairs = zip(self.reductions, a.partials, b.partials, strict=True)
        return ScanResult(
            [reduction.merge(x, y) for reduction, x, y in pairs],
            a.checksums | b.checksums,
            together(a.traffic, b.traffic),
            a.hold_all_rows and b.hold_all_rows,
            a.complaints | b.complaints,
        )


class Feeder:
    """Takes chunks through a read's steps, and gives each pass the form that it asked for."""

    def __init__(self, reader: Reader, read: Scan, workspace: Workspace) -> None:
        self.read = read
        self.chain = digests(read.transforms)
        self.accumulators = [reduction.start(workspace) for reduction in read.reductions]
        self._reader = reader
        self._workspace = workspace
        self._by_depth: dict[int, list[Accumulator[Any]]] = defaultdict(list)
        for depth, accumulator in zip(read.depths, self.accumulators, strict=True):
            if accumulator.needs_rows:
                self._by_depth[depth].append(accumulator)
        self._looked_back_to = {reduction.looks_back_to for reduction in read.reductions}
        self.needs_rows = bool(self._by_depth)

    def feed(self, chunk: Chunk, depth: int, has_passed: bool) -> Iterator[Chunk]:
        """`chunk` has been through `depth` steps. Yields it after the last one.

        `has_passed` says that the steps have found an image for each of these rows before.
        """
        return self._onward(chunk, depth, (chunk, ()), has_passed)

    def _onward(
        self, chunk: Chunk, depth: int, origin: tuple[Chunk, Transforms], has_passed: bool
    ) -> Iterator[Chunk]:
        self._workspace.origin = origin
        if depth in self._looked_back_to:
            self._workspace.trail[depth] = chunk
        for accumulator in self._by_depth[depth]:
            accumulator.add(chunk)
        self._workspace.shared.clear()
        self._workspace.origin = None
        if depth == len(self.chain):
            yield chunk
            return
        (first, transforms), transform = origin, self.read.transforms[depth]
        for piece in self._reader.apply(transform, chunk, has_passed):
            yield from self._onward(piece, depth + 1, (first, (*transforms, transform)), has_passed)


#: A job needs five results at a time. The bound keeps a long series of fits from piling them up.
_MOST_KNOWN = 16


class Query(NamedTuple):
    """A pass over the rows after some steps."""

    reduction: Reduction[Any, Any]
    transforms: Transforms

    @property
    def key(self) -> Hashable:
        return type(self.reduction), self.reduction.key, digests(self.transforms)


class ScanPlan:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: dict[Hashable, Query] = {}
        self._known: dict[Hashable, Any] = {}  #: Partial results, the least recently used first.
        self.rescans = self.keep_inputs = False

    def declare(self, queries: list[Query], rescans: bool, keep_inputs: bool) -> None:
        """Record what later stages want. `Points.plan` describes the arguments."""
        with self._lock:
            self._expected |= {q.key: q for q in queries if q.key not in self._known}
            self.rescans |= rescans
            self.keep_inputs |= keep_inputs

    def results(self, wanted: list[Query], read: Callable[[list[Query]], list[Any]]) -> list[Any]:
        """The partial results of passes with the same steps. `read` is called at most once."""
        longest = max((query.transforms for query in wanted), key=len)
        with self._lock:
            found = {e.key: self._known.pop(e.key) for e in wanted if e.key in self._known}
            entries = [entry for entry in wanted if entry.key not in found]
            for entry in entries:
                self._expected.pop(entry.key, None)
            joining = self._take_expected(longest) if entries else []
        if entries:
            fused = [*entries, *joining]
            found |= zip((entry.key for entry in fused), read(fused), strict=True)
        with self._lock:
            for entry in [*(entry for entry in wanted if entry.reduction.reusable), *joining]:
                self._known[entry.key] = found[entry.key]
            for key in list(self._known)[:-_MOST_KNOWN]:
                del self._known[key]
        return [found[entry.key] for entry in wanted]

    def _take_expected(self, transforms: Transforms) -> list[Query]:
        """Those whose rows this read makes anyway. Further steps might fail where these do not."""
        chain = digests(transforms)
        keys = [
            key for key, e in self._expected.items() if begins_with(chain, digests(e.transforms))
        ]
        return [self._expected.pop(key) for key in keys]
