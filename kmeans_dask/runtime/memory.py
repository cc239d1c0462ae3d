"""How memory is shared between the work in hand and caches."""

import ctypes
import math
import platform
import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

from dask.utils import format_bytes

from kmeans_dask.data.cgroups import available_memory
from kmeans_dask.data.dataset import Dataset, auto_chunk_rows
from kmeans_dask.errors import MemoryLimitError
from kmeans_dask.exact.arrays import ceil_div

#: Python with NumPy, Numba, Dask and Zarr loaded.
_BASELINE = 300 * 2**20
#: A Dask worker spills at 70% of its limit and pauses at 80%. The gap allows for fragmentation.
_USABLE, _SPILLS = 0.6, 0.7
#: Past this share of the limit, memory is worth more than reading ahead is.
_MOST_FOR_READING = 0.15
#: Needs are estimates, so work is refused unless the limit leaves a tenth more.
_MARGIN = 1.1
#: What a process caches when nobody has set a limit.
_DEFAULT_CACHE = 2**30
#: Bounds save more per byte than rows do, so this much is theirs even under a tight limit.
_FOR_BOUNDS = 2**25
#: The Python objects that describe a chunk, its block, its cache entry and its bounds.
_BYTES_PER_CHUNK = 2000


class Load(NamedTuple):
    """What one process works on."""

    n_features: int
    itemsize: int
    threads: int


class Need(NamedTuple):
    """Memory that some work takes in a process, with the words for a refusal."""

    n_bytes: int
    purpose: str = "This work"
    remedy: str = "use fewer threads"

    def plus(self, n_bytes: int) -> "Need":
        return self._replace(n_bytes=self.n_bytes + n_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes in each process."""

    limit: int
    working: int  #: For reading, over all threads.
    cache: int
    reserved: int = 0  #: For the largest need so far.
    reads_ahead: bool = True  #: Whether a thread reads the next block while it works on one.

    @property
    def least(self) -> int:
        return _BASELINE + self.working + self.reserved

    def require(self, extra: int, purpose: str, mend: str) -> None:
        """Raise unless there is room for `extra`, besides reading. `mend` is the remedy."""
        needed = int(_MARGIN * (_BASELINE + self.working + extra))
        if needed > self.limit:
            raise MemoryLimitError(
                f"{purpose} needs about {format_bytes(needed)} in each process, "
                f"but the memory limit is {format_bytes(self.limit)}. Raise the limit, or {mend}."
            )

    def reserving(self, need: Need) -> "MemoryPlan":
        """The plan in which caches leave room for this need too."""
        self.require(*need)
        plan = replace(self, reserved=max(self.reserved, need.n_bytes))
        return replace(plan, cache=max(0, min(self.cache, int(_SPILLS * self.limit) - plan.least)))


def plan_memory(dataset: Dataset, threads: int, limit: int | None) -> MemoryPlan:
    """Without a limit, the machine's or the cgroup's holds, and the cache stays modest."""
    modest_cache = math.inf
    if not limit:
        limit = available_memory()
        # The bounds of an input that is in memory already may be as large as it is.
        resident = dataset.nbytes if dataset.rows.in_memory else 0
        modest_cache = min(max(_DEFAULT_CACHE, resident), limit // 4)
    # This comes first, because listing the blocks takes memory too.
    n_chunks = ceil_div(dataset.rows.n_rows, dataset.chunk_rows)
    bookkeeping = 0
    if dataset.chunk_rows < auto_chunk_rows(dataset.rows):
        bookkeeping = n_chunks * _BYTES_PER_CHUNK
        purpose = f"Working in {n_chunks:,} chunks"
        MemoryPlan(limit, 0, 0).require(bookkeeping, purpose, "raise chunk_rows")
    working = bookkeeping + threads * _reading_bytes(dataset, reads_ahead=True)
    reads_ahead = working <= _MOST_FOR_READING * limit
    if not reads_ahead:
        working = bookkeeping + threads * _reading_bytes(dataset, reads_ahead=False)
    spare = int(_USABLE * limit) - _BASELINE - working
    cache = int(min(max(spare, _FOR_BOUNDS), modest_cache))
    plan = MemoryPlan(limit, working, cache, reads_ahead=reads_ahead)
    return plan.reserving(Need(0, "Reading this input", "store it in smaller chunks"))


def _reading_bytes(dataset: Dataset, reads_ahead: bool) -> int:
    """A thread holds a block, perhaps the next and that one's stored form too, and a chunk."""
    rows, sizes = dataset.rows, dataset.block_sizes()
    n_blocks = 2 if reads_ahead and math.prod(map(len, sizes)) > 1 else 1
    stored = [source for source in dataset.sources.values() if not source.in_memory]
    row_bytes = sum((n_blocks + source.decodes) * source.bytes_read_per_row for source in stored)
    # Two copies of the rows in float64, and six numbers for each.
    chunk = min(dataset.chunk_rows, rows.n_rows) * 8 * (2 * rows.n_features + 6)
    return chunk + math.prod(map(max, sizes)) * row_bytes


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, where it would count twice."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def room_for_rows(cache: int) -> int:
    return max(0, cache - max(cache // 4, _FOR_BOUNDS))


class Lease:
    """A share of this process's cache, which all running fits draw on. It ends when dropped."""

    _lock = threading.RLock()
    _leased = 0

    def __init__(self, size: int) -> None:
        self.size = size
        Lease._leased += size

    @classmethod
    def total(cls) -> int:
        return cls._leased

    @classmethod
    def take(cls, size: int, ceiling: float) -> "Lease | None":
        with cls._lock:
            return cls(size) if size == 0 or cls._leased + size <= ceiling else None

    def __del__(self) -> None:
        with self._lock:
            type(self)._leased -= self.size
