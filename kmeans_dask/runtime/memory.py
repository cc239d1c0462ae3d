"""How memory is shared between the work in hand and caches."""

import math
import threading
from dataclasses import dataclass
from typing import NamedTuple

from dask.utils import format_bytes

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.errors import MemoryLimitError

#: Python with NumPy, Numba, Dask and Zarr loaded.
_BASELINE = 300 * 2**20
#: A Dask worker spills at 70% of its limit and pauses at 80%. The gap allows for fragmentation.
_USABLE, _SPILLS = 0.6, 0.7
#: What a process caches when nobody has set a limit.
_DEFAULT_CACHE = 2**30
#: Bounds save more per byte than rows do, so this much is theirs even under a tight limit.
_FOR_BOUNDS = 2**25


class Need(NamedTuple):
    """Memory that some work takes, with the words for a refusal."""

    n_bytes: int
    purpose: str = "This work"
    remedy: str = "use fewer threads"

    def times(self, count: int) -> "Need":
        return self._replace(n_bytes=count * self.n_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes in each process."""

    limit: int
    working: int  #: Blocks being read and partial results, over all threads.
    cache: int

    @property
    def least(self) -> int:
        return _BASELINE + self.working

    def require(self, extra: int, purpose: str, mend: str) -> None:
        if self.least + extra > self.limit:
            raise MemoryLimitError(
                f"{purpose} needs about {format_bytes(self.least + extra)} in each process, "
                f"but the memory limit is {format_bytes(self.limit)}. Raise the limit, or {mend}."
            )


def plan_memory(dataset: Dataset, threads: int, limit: int | None) -> MemoryPlan:
    working = threads * _reading_bytes(dataset)
    if limit:
        spare, utmost = (int(share * limit) - _BASELINE - working for share in (_USABLE, _SPILLS))
        return MemoryPlan(limit, working, max(0, spare, min(_FOR_BOUNDS, utmost)))
    import psutil

    machine = psutil.virtual_memory().total
    # The bounds of an input that is in memory already may be as large as it is.
    resident = dataset.nbytes if dataset.rows.in_memory else 0
    return MemoryPlan(machine, working, min(max(_DEFAULT_CACHE, resident), machine // 4))


def _reading_bytes(dataset: Dataset) -> int:
    """A thread has the block in hand and the next one, compressed and not, and one chunk."""
    rows, sizes = dataset.rows, dataset.block_sizes()
    block = math.prod(map(max, sizes)) * rows.n_features * rows.dtype.itemsize
    # Two copies of the rows in float64, and six numbers for each.
    chunk = min(dataset.chunk_rows, rows.n_rows) * 8 * (2 * rows.n_features + 6)
    return chunk + (0 if rows.in_memory else 4 * block)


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
    def take(cls, size: int, ceiling: float) -> "Lease | None":
        with cls._lock:
            return cls(size) if size == 0 or cls._leased + size <= ceiling else None

    def __del__(self) -> None:
        with self._lock:
            type(self)._leased -= self.size
