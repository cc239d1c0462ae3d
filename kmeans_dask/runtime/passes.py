"""The interface of a pass: a value that says what to work out from every row."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Lease, Load, Need
from kmeans_dask.runtime.steps import Steps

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

    device: Device
    n_rows: int = 0
    #: The part's fair share of the memory for states.
    state_bytes: int = 0
    rows_come_from: RowOrigin = "cache"
    #: Gives so many bytes for a state, if there is room.
    lease: Callable[[int], Lease | None] = lambda _: None
    #: A cache from one read to the next, by a `StateKey`'s name. Take an entry out while it is in
    #: use, so that a pass that fails leaves nothing half-updated, and hold a lease for its size.
    states: dict[str, Any] = field(default_factory=dict)
    #: Emptied for each chunk.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    #: The current chunk as it came, and the steps that it then went through.
    origin: tuple[Chunk, Steps] | None = None
    #: The current chunk on its way here, by the number of steps that it had been through.
    trail: dict[int, Chunk] = field(default_factory=dict)

    def compact(self, chunk: Chunk) -> tuple[Array, Steps]:
        """The current chunk's rows in the best form to keep, and the steps that restore them."""
        earlier, steps = self.origin or (chunk, ())
        is_smaller = earlier.rows.itemsize < chunk.rows.itemsize
        if not is_smaller or not all(step.is_quick for step in steps):
            return chunk.rows, ()
        return _same_rows(earlier, chunk), steps

    def looking_back(self, chunk: Chunk, depth: int) -> Array:
        """The current chunk's rows after so many steps. See `Pass.looks_back_to`."""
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


class Pass(ABC, Generic[Partial, Result]):
    #: Whether the executor remembers its result, by `key`, for as long as the input is open.
    reusable = False
    #: If it also needs its rows as they were after fewer steps, how many.
    looks_back_to: int | None = None

    @abstractmethod
    def start(self, workspace: Workspace) -> Accumulator[Partial]: ...

    @abstractmethod
    def merge(self, a: Partial, b: Partial) -> Partial:
        """It must be exact, because the chunks and their grouping vary. It changes neither."""

    @abstractmethod
    def finish(self, partial: Partial) -> Result: ...

    @abstractmethod
    def need(self, load: Load) -> Need:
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


class ChunkPass(Pass[Partial, Result]):
    """A pass that carries nothing from one chunk to the next."""

    @abstractmethod
    def compute(self, chunk: Chunk, workspace: Workspace) -> Partial: ...

    def start(self, workspace: Workspace) -> Accumulator[Partial]:
        return _Merging(self, workspace)


class _Merging(Accumulator[Partial]):
    def __init__(self, pass_: ChunkPass[Partial, Any], workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        self._total: Partial | None = None

    def add(self, chunk: Chunk) -> None:
        partial = self._pass.compute(chunk, self._workspace)
        self._total = partial if self._total is None else self._pass.merge(self._total, partial)

    def result(self) -> Partial:
        assert self._total is not None
        return self._total
