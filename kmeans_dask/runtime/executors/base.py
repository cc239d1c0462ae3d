"""The interface of an executor, and what all share: parts, fusing and the memory plan."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.source import SuppliedSource, regions
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import ceil_div, working_dtype
from kmeans_dask.runtime.agenda import Agenda, Entry
from kmeans_dask.runtime.chunks import spans_of
from kmeans_dask.runtime.executors.graphs import Supply
from kmeans_dask.runtime.memory import Load, Need, plan_memory, return_freed_memory, room_for_rows
from kmeans_dask.runtime.parts import Findings, Part, Read, divide
from kmeans_dask.runtime.passes import Pass, StateKey
from kmeans_dask.runtime.reading import Reader
from kmeans_dask.runtime.steps import Steps, width_after

#: A task this large hides Dask's few milliseconds, and is still cheap to repeat.
_PART_BYTES = 2**28
#: A Dask array's blocks are all in memory while their task runs.
_STREAMED_PART_BYTES = 2**25
#: Past this many, parts of a store grow instead: every task costs the scheduler time in every pass.
_ENOUGH_PARTS = 512
#: Below this share of the limit, memory that was freed fits in the plan's margin.
_LARGE_SHARE = 1 / 20


class Resources(NamedTuple):
    processes: int
    threads: int  #: In all.
    memory_limit: int | None  #: Of each process.

    @property
    def threads_each(self) -> int:
        return ceil_div(self.threads, self.processes)


class Executor(ABC):
    """It lives in a `with` block. Several threads may use it at once."""

    #: Whether a task can write to the caller's arrays.
    shares_memory = False

    def __init__(self, dataset: Dataset, device: Device, resources: Resources) -> None:
        self.dataset = dataset
        self.device = device
        self.resources = resources
        self.memory = plan_memory(dataset, resources.threads_each, resources.memory_limit)
        self._agenda = Agenda()
        self._checksums: list[int] = []
        self._states: weakref.WeakSet[StateKey] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._supply = Supply.of(dataset)
        room = resources.processes * room_for_rows(self.memory.cache)
        #: Whether a Dask array is computed once and held, and not computed again for each read.
        self._holds_supply = not self._supply.graph or dataset.nbytes <= room
        is_resident = self._holds_supply and isinstance(dataset.rows, SuppliedSource)
        self._cached_bytes = 0 if is_resident else min(dataset.nbytes, room)
        self.parts = self._divide(is_resident)

    def _divide(self, is_resident: bool) -> list[Part]:
        dataset, threads = self.dataset, self.resources.threads
        part_bytes = _PART_BYTES if self._holds_supply else _STREAMED_PART_BYTES
        per_thread = ceil_div(dataset.nbytes, part_bytes * threads)
        if not self._supply.blocks:
            per_thread = min(per_thread, max(1, _ENOUGH_PARTS // threads))
        blocks = enumerate(regions(dataset.block_sizes()))
        spans = [span for block in blocks for span in spans_of(*block, dataset.chunk_rows)]
        runs = divide(spans, threads * per_thread)
        expected_bytes = 0 if is_resident else max(1, self._cached_bytes // len(runs))
        return [Part(Reader(dataset, self.device), run, expected_bytes) for run in runs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for part in self.parts:
            part.close()

    @abstractmethod
    def _execute(self, read: Read) -> Findings:
        """Run the read on every part, and merge the partial results."""

    @abstractmethod
    def check(self, probe: Callable[[], None], failure: str) -> None:
        """Raise, with `failure` in the message, unless `probe` passes in every other process."""

    def run(self, passes: Sequence[Pass[Any, Any]], steps: Steps) -> list[Any]:
        """The passes' results on the rows after `steps`, from one read at most."""
        partials = self._agenda.results([Entry(pass_, steps) for pass_ in passes], self._read)
        return [pass_.finish(partial) for pass_, partial in zip(passes, partials, strict=True)]

    def expect(self, pass_: Pass[Any, Any], steps: Steps) -> None:
        """This pass will be run later, so let it join the next read that suits it."""
        self._agenda.expect(Entry(pass_, steps))

    def _read(self, entries: list[Entry]) -> list[Any]:
        needs = [entry.pass_.need(self.load(entry.steps)) for entry in entries]
        need = max(needs)._replace(n_bytes=sum(need.n_bytes for need in needs))
        self.require(need)
        with self._lock:
            live_states = frozenset(key.name for key in self._states)
        read = Read(
            passes=tuple(entry.pass_ for entry in entries),
            steps=max((entry.steps for entry in entries), key=len),
            depths=tuple(len(entry.steps) for entry in entries),
            live_states=live_states,
            cache_bytes=self.memory.cache,
            reads_ahead=self.memory.reads_ahead,
        )
        findings = self._execute(read)
        self._confirm(findings.checksums)
        self._settle(need)
        return findings.partials

    def _settle(self, need: Need) -> None:
        """Around work that is large beside the limit."""
        if need.n_bytes > _LARGE_SHARE * self.memory.limit:
            return_freed_memory()

    def _confirm(self, checksums: list[int]) -> None:
        """A part checks its own rows. This covers one that has been made anew on another worker."""
        self._checksums = self._checksums or checksums
        for part, first, latest in zip(self.parts, self._checksums, checksums, strict=True):
            if latest != first:
                raise part.reader.changed(part.spans[0], part.spans[-1])

    def new_state_key(self) -> StateKey:
        with self._lock:
            self._states.add(key := StateKey())
        return key

    def require(self, need: Need) -> None:
        """Make room for this in each process, at the cost of the caches, or raise."""
        with self._lock:
            before, self.memory = self.memory, self.memory.reserving(need)
        for part in self.parts if self.memory.cache < before.cache else ():
            part.trim(self.memory.cache)
        self._settle(need)

    def load(self, steps: Steps) -> Load:
        rows = self.dataset.rows
        itemsize = 8 if steps else working_dtype(rows.dtype).itemsize
        return Load(width_after(steps, rows.n_features), itemsize, self.resources.threads_each)

    def spare_bytes(self, steps: Steps) -> int:
        """The cache that the rows after `steps` leave to passes, over all processes."""
        rows, processes = self.dataset.rows, self.resources.processes
        mapped_bytes = rows.n_rows * width_after(steps, rows.n_features) * 8
        room = processes * room_for_rows(self.memory.cache)
        taken = min(mapped_bytes if steps else self._cached_bytes, room)
        return processes * self.memory.cache - taken
