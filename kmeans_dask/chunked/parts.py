"""A part is a run of chunks that one task handles, with whatever it keeps between passes.

All that it keeps is a cache. A part that is copied, spilled or recomputed starts empty.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.chunked.chunks import Chunk, Reader, Span, Step
from kmeans_dask.chunked.memory import Lease, room_for_rows
from kmeans_dask.numerics.arrays import Array, frozen
from kmeans_dask.storage.source import Region, region_shape

Steps = tuple[Step, ...]
#: By block, the values that came through the graph.
Supplied = dict[int, dict[str, Array]]


class _Kept(NamedTuple):
    steps: tuple[str, ...]
    chunks: list[Chunk]
    lease: Lease


class Part:
    def __init__(self, reader: Reader, spans: list[Span], cache: int, expected: int) -> None:
        self.reader, self.spans, self.cache, self.expected = reader, spans, cache, expected
        self.n_rows = sum(span.stop - span.start for span in spans)
        self.memo: dict[str, Any] = {}  #: For algorithms. They lease what they put here.
        self._kept: dict[int, _Kept] = {}
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.reader, self.spans, self.cache, self.expected)

    def __sizeof__(self) -> int:
        """Dask asks once, while the cache is empty. The answer keeps tasks beside their part."""
        return self.expected

    def close(self) -> None:
        """Free the caches, and stop a task that is still running."""
        self._closed = True
        self._kept.clear()
        self.memo.clear()

    def chunks(self, steps: Steps, supplied: Supplied) -> Iterator[Chunk]:
        tokens = tuple(step.token for step in steps)
        self._kept = {n: k for n, k in self._kept.items() if k.steps == tokens[: len(k.steps)]}
        absent = {span.block: span.region for span in self.spans if span.number not in self._kept}
        blocks = self._read_ahead(absent, supplied)
        for number, spans in itertools.groupby(self.spans, lambda span: span.block):
            block = next(blocks) if number in absent else {}
            for span in spans:
                if self._closed:
                    raise CancelledError
                kept = self._kept.get(span.number)
                if kept and kept.steps == tokens:
                    yield from kept.chunks
                elif kept:
                    del self._kept[span.number]
                    yield from self._keep(kept.chunks, steps[len(kept.steps) :], tokens)
                else:
                    chunk = self.reader.decode(span, block)
                    # A view of an input that is in memory anyway costs nothing to keep.
                    view = not self.expected and np.may_share_memory(chunk.rows, block["rows"])
                    yield from self._keep([chunk], steps, tokens, free=view and not steps)

    def _keep(
        self, chunks: list[Chunk], steps: Steps, tokens: tuple[str, ...], free: bool = False
    ) -> Iterator[Chunk]:
        """Transform a span's chunks, and keep the result if there is room."""
        first = chunks[0]
        width, size = first.rows.shape[1], first.rows.itemsize
        for step in steps:
            width, size = step.width(width), 8
        selected = first.kept is not None or width > first.rows.shape[1]
        extras = 8 * (bool(len(first.weights)) + selected)
        needed = sum(len(chunk.rows) for chunk in chunks) * (width * size + extras)
        lease = Lease.take(0 if free else needed, room_for_rows(self.cache))
        results = (new for chunk in chunks for new in self.reader.transform(chunk, steps))
        if lease is None:
            return results
        # A view would keep its whole block alive.
        kept = [c if free or steps else replace(c, rows=frozen(c.rows.copy())) for c in results]
        self._kept[first.span.number] = _Kept(tokens, kept, lease)
        return iter(kept)

    def _read_ahead(
        self, blocks: dict[int, Region], supplied: Supplied
    ) -> Iterator[dict[str, Array]]:
        """Read each block while the one before it is being worked on."""
        requests = [(region, supplied.get(block, {})) for block, region in blocks.items()]
        if len(requests) == 1 or "rows" in requests[0][1]:
            yield from itertools.starmap(self.reader.read, requests)
            return
        with ThreadPoolExecutor(1, "kmeans-dask-read") as pool:
            coming = pool.submit(self.reader.read, *requests[0])
            for request in requests[1:]:
                block = coming.result()
                coming = pool.submit(self.reader.read, *request)
                yield block
            yield coming.result()


@dataclass(frozen=True)
class Visit:
    """A part as one pass sees it."""

    part: Part
    steps: Steps
    supplied: Supplied

    def __iter__(self) -> Iterator[Chunk]:
        return self.part.chunks(self.steps, self.supplied)

    def whole_blocks(self, chunk_rows: int) -> Iterator[tuple[Region, Iterator[Chunk]]]:
        """The blocks that begin in this part, each with all of its chunks."""
        last, reader = self.part.spans[-1], self.part.reader
        led = {span.block for span in self.part.spans if span.start == 0}

        def remainder() -> Iterator[Chunk]:
            rows = math.prod(region_shape(last.region))
            if last.stop < rows and last.block in led:
                block = reader.read(last.region, self.supplied.get(last.block, {}))
                for start in range(last.stop, rows, chunk_rows):
                    span = last._replace(start=start, stop=min(start + chunk_rows, rows))
                    yield from reader.transform(reader.decode(span, block), self.steps)

        chunks = (c for c in itertools.chain(self, remainder()) if c.span.block in led)
        return itertools.groupby(chunks, lambda chunk: chunk.span.region)


def visit(work: tuple[Callable[[Visit], Any], Steps], part: Part, supplied: Supplied) -> Any:
    return work[0](Visit(part, work[1], supplied))


def divide(spans: list[Span], count: int) -> list[list[Span]]:
    """Up to `count` runs of about equal rows. A block is shared only if blocks are few."""
    by_block = spans[-1].block + 1 >= 2 * count
    total = sum(span.stop - span.start for span in spans)
    runs: dict[int, list[Span]] = {}
    before = run = 0
    for span in spans:
        if span.start == 0 or not by_block:
            rows = math.prod(region_shape(span.region)) if by_block else span.stop - span.start
            run = (2 * before + rows) * count // (2 * total)
        runs.setdefault(run, []).append(span)
        before += span.stop - span.start
    return list(runs.values())
