"""How memory is shared between the work in hand and caches."""

import threading
from dataclasses import dataclass

from dask.utils import format_bytes

from kmeans_dask.errors import MemoryLimitError

#: Python with NumPy, Numba, Dask and Zarr loaded.
_BASELINE = 300 * 2**20
#: A Dask worker spills at 70% of its limit and pauses at 80%. The gap allows for fragmentation.
_USABLE, _SPILLS = 0.6, 0.7
#: What a process caches when nobody has set a limit.
_DEFAULT_CACHE = 2**30
#: Bounds save more per byte than rows do, so this much is theirs even under a tight limit.
_FOR_BOUNDS = 2**25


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


def plan_memory(limit: int | None, working: int, resident: int = 0) -> MemoryPlan:
    """`resident` is the size of an input that is in memory already: its bounds may match it."""
    if limit:
        spare, utmost = (int(share * limit) - _BASELINE - working for share in (_USABLE, _SPILLS))
        return MemoryPlan(limit, working, max(0, spare, min(_FOR_BOUNDS, utmost)))
    import psutil

    machine = psutil.virtual_memory().total
    return MemoryPlan(machine, working, min(max(_DEFAULT_CACHE, resident), machine // 4))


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
