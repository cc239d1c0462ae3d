"""A read: one trip through the parts, for one pass or several."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kmeans_dask.runtime.chunks import Chunk, Span
from kmeans_dask.runtime.memory import Keeping
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace
from kmeans_dask.runtime.reading import Reader
from kmeans_dask.runtime.steps import Steps, digests
from kmeans_dask.runtime.traffic import Traffic, together


class Extent(NamedTuple):
    """Names a part by its rows."""

    block: int
    start: int
    n_rows: int

    @classmethod
    def of(cls, spans: list[Span]) -> "Extent":
        return cls(spans[0].block, spans[0].start, sum(span.n_rows for span in spans))


class Findings(NamedTuple):
    """Of one read, over some parts."""

    partials: list[Any]  #: By pass.
    checksums: dict[Extent, int]  #: Of each part's rows. Their sum is the same for any parts.
    traffic: Traffic
    hold_all_rows: bool  #: Whether the parts could serve a like read from memory and disk.
    complaints: frozenset[str]


@dataclass(frozen=True)
class Read:
    """Passes that are fused: they all work on a chunk while it is in hand."""

    passes: tuple[Pass[Any, Any], ...]
    steps: Steps
    depths: tuple[int, ...]  #: For each pass, how many of the steps its rows go through.
    live_states: frozenset[str]
    keeping: Keeping
    blocks_ahead: int

    @property
    def series(self) -> str | None:
        return self.passes[0].series if len(self.passes) == 1 else None

    @property
    def least_depth(self) -> int:
        """Rows that were kept after more steps than this cannot serve."""
        earlier = (pass_.looks_back_to for pass_ in self.passes)
        return min([*self.depths, *(depth for depth in earlier if depth is not None)])

    def merge(self, a: Findings | None, b: Findings | None) -> Findings | None:
        """None stands for a part that lacked something, so that the read must be made again."""
        if a is None or b is None:
            return None
        pairs = zip(self.passes, a.partials, b.partials, strict=True)
        return Findings(
            [pass_.merge(x, y) for pass_, x, y in pairs],
            a.checksums | b.checksums,
            together(a.traffic, b.traffic),
            a.hold_all_rows and b.hold_all_rows,
            a.complaints | b.complaints,
        )


class Feeder:
    """Takes chunks through a read's steps, and gives each pass the form that it asked for."""

    def __init__(self, reader: Reader, read: Read, workspace: Workspace) -> None:
        self.read = read
        self.chain = digests(read.steps)
        self.accumulators = [pass_.start(workspace) for pass_ in read.passes]
        self._reader = reader
        self._workspace = workspace
        self._by_depth: dict[int, list[Accumulator[Any]]] = defaultdict(list)
        for depth, accumulator in zip(read.depths, self.accumulators, strict=True):
            if accumulator.needs_rows:
                self._by_depth[depth].append(accumulator)
        self._looked_back_to = {pass_.looks_back_to for pass_ in read.passes}
        self.needs_rows = bool(self._by_depth)

    def feed(self, chunk: Chunk, depth: int, has_passed: bool) -> Iterator[Chunk]:
        """`chunk` has been through `depth` steps. Yields it after the last one.

        `has_passed` says that the steps have found an image for each of these rows before.
        """
        return self._onward(chunk, depth, (chunk, ()), has_passed)

    def _onward(
        self, chunk: Chunk, depth: int, origin: tuple[Chunk, Steps], has_passed: bool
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
        (first, steps), step = origin, self.read.steps[depth]
        for piece in self._reader.apply(step, chunk, has_passed):
            yield from self._onward(piece, depth + 1, (first, (*steps, step)), has_passed)
