"""A part is a run of chunks that one task handles, with whatever it keeps between reads.

All that it keeps is a cache. A part that is copied, spilled or recomputed starts empty. Several
reads may work on one part at a time: entries are only ever taken or replaced whole.
"""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.source import Region, region_shape
from kmeans_dask.exact.arrays import frozen
from kmeans_dask.runtime.chunks import Chunk, Span
from kmeans_dask.runtime.memory import Lease, room_for_rows
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace
from kmeans_dask.runtime.reading import Block, Reader
from kmeans_dask.runtime.steps import Steps, begins_with, digests, width_after

#: By block, the values that come as a task's arguments.
Supplied = dict[int, Block]


@dataclass(frozen=True)
class Read:
    """Passes that are fused: they all work on a chunk while it is in hand."""

    passes: tuple[Pass[Any, Any], ...]
    steps: Steps
    depths: tuple[int, ...]  #: For each pass, how many of the steps its rows go through.
    live_states: frozenset[str]
    cache_bytes: int
    reads_ahead: bool

    def merge(self, a: "Findings", b: "Findings") -> "Findings":
        pairs = zip(self.passes, a.partials, b.partials, strict=True)
        return Findings([pass_.merge(x, y) for pass_, x, y in pairs], a.checksums + b.checksums)


class Findings(NamedTuple):
    """Of one read, over a run of parts."""

    partials: list[Any]  #: By pass.
    checksums: list[int]  #: By part, of the rows that it worked on.


class _Cached(NamedTuple):
    """A span's rows after some steps."""

    steps: tuple[str, ...]
    chunks: list[Chunk]
    lease: Lease


#: Those of this process.
_PARTS: "weakref.WeakSet[Part]" = weakref.WeakSet()


def drop_caches() -> None:
    for part in list(_PARTS):
        part.trim(0)


class Part:
    def __init__(self, reader: Reader, spans: list[Span], expected_bytes: int) -> None:
        self.reader = reader
        self.spans = spans
        self.n_rows = sum(span.n_rows for span in spans)
        #: What its cached rows should come to, or 0 if the input stays in memory anyway.
        self._expected_bytes = expected_bytes
        self._states: dict[str, Any] = {}
        self._cached: dict[int, _Cached] = {}
        self._checksums: list[int | None] = [None] * len(spans)
        self._closed = False
        _PARTS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.reader, self.spans, self._expected_bytes)

    def __sizeof__(self) -> int:
        """Dask asks once, while the cache is empty. The answer keeps tasks beside their part."""
        return self._expected_bytes

    def close(self) -> None:
        """Free the caches, and stop a task that is still running."""
        self._closed = True
        self.trim(0)

    def trim(self, cache_bytes: int) -> None:
        """Give up rows, and then states, until this process's caches fit in so many bytes."""
        for number in list(self._cached):
            if cache_bytes and Lease.total() <= cache_bytes:
                return
            self._cached.pop(number, None)
        if not cache_bytes or Lease.total() > cache_bytes:
            self._states.clear()

    def run(self, read: Read, supplied: Supplied) -> Findings:
        self.trim(read.cache_bytes)
        for key in set(self._states) - read.live_states:
            self._states.pop(key, None)
        workspace = Workspace(self.reader.device, self.n_rows, read.cache_bytes, self._states)
        feeder = _Feeder(self.reader, read, workspace)
        usable = self._usable_for(digests(read.steps[: min(read.depths)]))
        wanted = {span.block: span.region for n, span in enumerate(self.spans) if n not in usable}
        blocks = self._blocks(wanted, supplied, read.reads_ahead)
        block: Block = {}
        in_hand = None
        for number, span in enumerate(self.spans):
            if self._closed:
                raise CancelledError
            if number in usable:
                self._work_on(number, *usable.pop(number), feeder)
                continue
            if in_hand != span.block:
                block.clear()  # Free it before the next one comes.
                block, in_hand = next(blocks), span.block
            self._decode_and_work_on(number, block, feeder)
        partials = [accumulator.result() for accumulator in feeder.accumulators]
        return Findings(partials, [hash(tuple(self._checksums))])

    def _decode_and_work_on(self, number: int, block: Block, feeder: "_Feeder") -> None:
        chunk = self.reader.decode(self.spans[number], block)
        checksum = self.reader.checksum(chunk)
        # Labels, bounds and running sums hold only for the very rows that they came from.
        if self._checksums[number] not in (None, checksum):
            raise self.reader.changed(chunk.span, chunk.span)
        self._checksums[number] = checksum
        is_free = not self._expected_bytes and np.may_share_memory(chunk.rows, block["rows"])
        self._work_on(number, [chunk], 0, feeder, is_free)

    def _usable_for(self, chain: tuple[str, ...]) -> dict[int, tuple[list[Chunk], int]]:
        """By span, cached chunks that are on their way through those steps, and how far."""
        return {
            number: (cached.chunks, len(cached.steps))
            for number, cached in dict(self._cached).items()
            if begins_with(chain, cached.steps)
        }

    def _work_on(
        self, number: int, chunks: list[Chunk], depth: int, feeder: "_Feeder", is_free: bool = False
    ) -> None:
        """Feed a span's chunks to the passes, and cache their last form if there is room."""
        steps, lease = feeder.read.steps[depth:], None
        if not self._holds(number, feeder.chain):
            self._cached.pop(number, None)
            n_bytes = 0 if is_free and not steps else _bytes_after(steps, chunks)
            lease = Lease.take(n_bytes, room_for_rows(feeder.read.cache_bytes))
        kept = []
        for chunk in chunks:
            for last_form in feeder.feed(chunk, depth):
                if lease:
                    kept.append(last_form if steps or is_free else _detached(last_form))
        if lease:
            self._cached[number] = _Cached(feeder.chain, kept, lease)

    def _holds(self, number: int, chain: tuple[str, ...]) -> bool:
        """Whether the span is cached after those steps, or after more: that is the dearer form."""
        cached = self._cached.get(number)
        return cached is not None and begins_with(cached.steps, chain)

    def _blocks(
        self, blocks: dict[int, Region], supplied: Supplied, ahead: bool
    ) -> Iterator[Block]:
        """With `ahead`, each block is read while the one before it is being worked on."""
        requests = [(region, supplied.get(block, {})) for block, region in blocks.items()]
        if not ahead or len(requests) == 1 or any("rows" in block for block in supplied.values()):
            yield from itertools.starmap(self.reader.read, requests)
            return
        with ThreadPoolExecutor(1, "kmeans-dask-read") as pool:
            coming = pool.submit(self.reader.read, *requests[0])
            for request in requests[1:]:
                block = coming.result()
                coming = pool.submit(self.reader.read, *request)
                yield block
            yield coming.result()


class _Feeder:
    """Takes chunks through a read's steps, and gives each pass the form that it asked for."""

    def __init__(self, reader: Reader, read: Read, workspace: Workspace) -> None:
        self.read = read
        self.chain = digests(read.steps)
        self.accumulators = [pass_.start(workspace) for pass_ in read.passes]
        self._reader = reader
        self._workspace = workspace
        self._by_depth: dict[int, list[Accumulator[Any]]] = defaultdict(list)
        for depth, accumulator in zip(read.depths, self.accumulators, strict=True):
            self._by_depth[depth].append(accumulator)

    def feed(self, chunk: Chunk, depth: int) -> Iterator[Chunk]:
        """`chunk` has been through `depth` steps. Yields it after the last one."""
        for accumulator in self._by_depth[depth]:
            accumulator.add(chunk)
        self._workspace.shared.clear()
        if depth == len(self.chain):
            yield chunk
            return
        for piece in self._reader.apply(self.read.steps[depth], chunk):
            yield from self.feed(piece, depth + 1)


def _bytes_after(steps: Steps, chunks: list[Chunk]) -> int:
    first = chunks[0]
    width = width_after(steps, first.rows.shape[1])
    has_places = first.kept is not None or width > first.rows.shape[1]
    numbers = bool(len(first.weights)) + has_places + (first.reference is not None)
    row_bytes = width * (8 if steps else first.rows.itemsize) + 8 * numbers
    return sum(len(chunk.rows) for chunk in chunks) * row_bytes


def _detached(chunk: Chunk) -> Chunk:
    """A view would keep its whole block alive."""
    return replace(chunk, rows=frozen(chunk.rows.copy()))


def divide(spans: list[Span], count: int) -> list[list[Span]]:
    """Up to `count` runs of about equal rows. A block is shared only if blocks are few."""
    by_block = spans[-1].block + 1 >= 2 * count
    total = sum(span.n_rows for span in spans)
    runs: dict[int, list[Span]] = {}
    before = run = 0
    for span in spans:
        if span.start == 0 or not by_block:
            n_rows = math.prod(region_shape(span.region)) if by_block else span.n_rows
            twice_the_middle = 2 * before + n_rows
            run = twice_the_middle * count // (2 * total)
        runs.setdefault(run, []).append(span)
        before += span.n_rows
    return list(runs.values())
