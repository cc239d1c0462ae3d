"""`Points`: an input, seen through zero or more fitted steps."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

from kmeans_dask.chunked import ordered
from kmeans_dask.chunked.backend import Backend
from kmeans_dask.chunked.chunks import Chunk, Reader, Step, auto_chunk_rows
from kmeans_dask.chunked.engine import Engine, current_backend, data_bytes, memory_for
from kmeans_dask.chunked.memory import MemoryPlan, room_for_rows
from kmeans_dask.chunked.parts import Steps, Visit
from kmeans_dask.chunked.preview import preview
from kmeans_dask.errors import SettingError
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.grids import GridSource
from kmeans_dask.storage.inventory import fingerprint_files
from kmeans_dask.storage.source import StoredSource
from kmeans_dask.storage.stores import location_of
from kmeans_dask.storage.supplied import MemorySource

T = TypeVar("T")


class _Session:
    """What all views of one input share."""

    def __init__(self, backend: Backend | None) -> None:
        self.backend, self.users = backend, 0
        self.engine: Engine | None = None
        self.facts: dict[Any, Any] = {}


class Points:
    """Rows to cluster, from `open_points`.

    Inside a `with` block, decoded chunks are kept from one pass or fit to the next, as far as
    memory allows. Leaving the block frees them.
    """

    def __init__(
        self, reader: Reader, chunk_rows: int | None = None, backend: Backend | None = None
    ) -> None:
        self.reader, self.source = reader, reader.sources["rows"]
        self.shape, self.n_rows = self.source.shape, self.source.n_rows
        self.n_features, self.feature_names = self.source.n_features, self.source.feature_names
        self.chunk_rows = chunk_rows or auto_chunk_rows(self.n_rows, self.n_features)
        self.block_sizes = self.source.block_sizes(self.chunk_rows)
        self.in_memory = isinstance(self.source, MemorySource)
        self.steps: Steps = ()
        self._session = _Session(backend)

    def __enter__(self) -> Self:
        self._session.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        session = self._session
        session.users -= 1
        if session.users == 0:
            if session.engine:
                session.engine.close()
            session.engine, session.facts = None, {}

    @property
    def engine(self) -> Engine:
        session = self._session
        if session.engine is None:
            backend = session.backend or current_backend()
            session.engine = Engine(self.reader, self.block_sizes, self.chunk_rows, backend)
        return session.engine

    @property
    def nbytes(self) -> int:
        return data_bytes(self.reader)

    @property
    def spare_bytes(self) -> int:
        """The cache that the rows leave to algorithms, over all processes."""
        cache, processes = self.engine.memory.cache, self.engine.backend.processes
        rows = self.n_rows * self.n_features * 8 if self.steps else self.engine.cached_bytes
        return processes * cache - min(rows, processes * room_for_rows(cache))

    def memory(self, threads: int, limit: int | None) -> MemoryPlan:
        """What a process with so many threads and such a limit would use."""
        return memory_for(self.reader, self.block_sizes, self.chunk_rows, threads, limit)

    def fingerprint(self, content: bool = False) -> str:
        """A digest that changes when the stored files do. Only `content` reads them."""
        stored = [s for s in self.reader.sources.values() if isinstance(s, StoredSource)]
        if len(stored) < len(self.reader.sources):
            raise SettingError("Only stored input has a fingerprint.")
        places = [place for source in stored for place in source.locations()]
        if isinstance(self.source, GridSource):  # Labels carry a copy of the coordinates.
            places += filter(None, map(location_of, self.source.coordinates().values()))
        return fingerprint_files(places, content, self.feature_names)

    def preview(self) -> Array:
        """A few thousand stored rows from across the input, NaN and all."""
        if not isinstance(self.source, StoredSource):
            raise SettingError("Only stored input has a preview.")
        return preview(self.source, self.block_sizes)

    def check_workers(self, output: str) -> None:
        """Raise unless every worker has our versions, reads the input and writes to a folder."""
        from kmeans_dask.storage.outputs import prove_writable

        with self:
            probe = functools.partial(prove_writable, output)
            self.engine.backend.check(probe, f"cannot write to {output}")

    def through(self, *steps: Step) -> "Points":
        view = copy.copy(self)
        view.steps = (*self.steps, *steps)
        for step in steps:
            view.n_features = step.width(view.n_features)
        return view

    @property
    def raw(self) -> "Points":
        """The same rows, before any step."""
        view = copy.copy(self)
        view.steps, view.n_features = (), self.source.n_features
        return view

    def remember(self, find: Callable[["Points"], T]) -> T:
        """`find(self)`, worked out once while these points are open."""
        key, facts = (find, *(step.token for step in self.steps)), self._session.facts
        if key not in facts:
            facts[key] = find(self)
        return facts[key]

    def by_part(self, function: Callable[[Visit], T], merge: Callable[[T, T], T]) -> T:
        """One pass. Parts vary with the machine, so `merge` must be exactly associative."""
        with self:
            return self.engine.run(function, merge, self.steps)

    def map_reduce(self, function: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """One pass, merged in an order that depends on the chunks alone."""
        grow = functools.partial(ordered.grow, function, merge)
        return ordered.finish(merge, self.by_part(grow, functools.partial(ordered.join, merge)))


def add_each(a: Any, b: Any) -> Any:
    """Merge tuples of numbers, arrays or lists by adding them item by item."""
    return tuple(x + y for x, y in zip(a, b, strict=True))
