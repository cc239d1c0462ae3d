"""How memory is shared between the work in hand and caches."""

import math
import threading
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import psutil
from dask.utils import format_bytes

from kmeans_dask.backends.reference.arrays import ceil_div
from kmeans_dask.engine.chunks import spans_of
from kmeans_dask.errors import MemoryLimitError
from kmeans_dask.io.dataset import Dataset, auto_chunk_rows
from kmeans_dask.io.resources import available_memory
from kmeans_dask.io.source import BlockSizes, RowSizes, Source, regions

#: Python with NumPy, Numba, Dask and Zarr loaded.
_BASELINE = 300 * 2**20
#: A Dask worker spills at 70% of its limit and pauses at 80%. The gap allows for fragmentation.
_USABLE, _SPILLS = 0.6, 0.7
#: Past this share of the limit, memory is worth more than reading ahead is.
_MOST_FOR_READING = 0.15
#: Needs are estimates, so work is refused unless the limit leaves a tenth more.
_MARGIN = 1.1
#: When nobody has set a limit, caches leave the rest of the free memory to other programs.
_DEFAULT_SHARE = 1 / 2
#: An object store answers in up to 0.1 s, in which a thread works through about this many bytes.
_BYTES_IN_FLIGHT = 2**25
#: Each is a thread, and Zarr asks for a block's chunks together besides.
_MOST_BLOCKS_AHEAD = 8
#: Bounds save more per byte than rows do, so this much is theirs even under a tight limit.
_FOR_BOUNDS = 2**25
#: The Python objects that describe a chunk, its block, its cache entry and its bounds.
_BYTES_PER_CHUNK = 2000


class Workload(NamedTuple):
    """What one process works on."""

    n_features: int
    itemsize: int
    threads: int
    sparse_row_bytes: int | None = None  #: On average, if the rows are sparse.
    row_sizes: RowSizes | None = None
    has_weights: bool = False

    @classmethod
    def of(cls, dataset: Dataset, n_features: int, itemsize: int, threads: int) -> "Workload":
        rows, weighted = dataset.rows, "weights" in dataset.sources
        return cls(n_features, itemsize, threads, rows.sparse_row_bytes, rows.row_sizes, weighted)

    @property
    def row_bytes(self) -> int:
        return self.sparse_row_bytes or self.n_features * self.itemsize


class MemoryEstimate(NamedTuple):
    """Memory that some work takes in a process, with the words for a refusal."""

    n_bytes: int
    purpose: str = "This work"
    remedy: str = "use fewer threads"

    def plus(self, n_bytes: int) -> "MemoryEstimate":
        return self._replace(n_bytes=self.n_bytes + n_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes in each process."""

    limit: int
    working: int  #: For reading, over all threads.
    cache: int
    reserved: int = 0  #: For the largest need so far.
    blocks_ahead: int = 0  #: Those that are being read while a thread works on one.

    @property
    def least(self) -> int:
        return _BASELINE + self.working + self.reserved

    @property
    def spare(self) -> int:
        """The most that `require` grants."""
        return int(self.limit / _MARGIN) - _BASELINE - self.working

    def require(self, extra: int, purpose: str, remedy: str) -> None:
        """Raise unless there is room for `extra`, besides reading."""
        needed = int(_MARGIN * (_BASELINE + self.working + extra))
        if needed > self.limit:
            raise MemoryLimitError(
                f"{purpose} needs about {format_bytes(needed)} in each process, "
                f"but the memory limit is {format_bytes(self.limit)}. Raise the limit, or {remedy}."
            )

    def releasing(self, n_bytes: int) -> "MemoryPlan":
        """The plan in which caches get so much of what was for reading."""
        working = self.working - n_bytes
        spare = int(_USABLE * self.limit) - _BASELINE - working
        cache = max(self.cache, min(self.cache + n_bytes, spare))
        return replace(self, working=working, cache=cache)

    def reserving(self, estimate: MemoryEstimate) -> "MemoryPlan":
        """The plan in which caches leave room for this need too."""
        self.require(*estimate)
        plan = replace(self, reserved=max(self.reserved, estimate.n_bytes))
        return replace(plan, cache=max(0, min(self.cache, int(_SPILLS * self.limit) - plan.least)))


#: The form in which all the rows fit in memory: after the steps, before them, or in neither.
Form = Literal["features", "stored", "none"]


class CachePolicy(NamedTuple):
    """What the parts keep from a read."""

    form: Form
    cache_bytes: int  #: In each process.
    state_bytes_per_row: float
    may_spill: bool = False
    #: Whether the stored rows stay beside the features, for a later pass that looks back.
    keeps_both: bool = False
    all_rows_bytes: int = 0  #: What keeping every row in that form takes, over all processes.


def plan_cache(
    dataset: Dataset,
    cache: int,
    processes: int,
    is_in_memory: bool,
    feature_row_bytes: int | None,
    looks_back: bool,
) -> CachePolicy:
    """`feature_row_bytes` is None without steps. `looks_back` asks for the rows before them too."""
    # What caching every row would add, before the steps and after them.
    stored_bytes = feature_bytes = 0 if is_in_memory else dataset.nbytes
    if feature_row_bytes is not None:
        feature_bytes = dataset.bytes_as(feature_row_bytes)
    wants_both = looks_back and feature_row_bytes is not None
    room = processes * room_for_rows(cache)
    form: Form
    keeps_both = wants_both and 0 < stored_bytes <= room - feature_bytes
    if feature_bytes <= room:
        form, taken = "features", feature_bytes + keeps_both * stored_bytes
    elif stored_bytes <= room:
        form, taken = "stored", stored_bytes
    else:
        form, taken = "none", 0
    state_bytes_per_row = (processes * cache - taken) / dataset.rows.n_rows
    return CachePolicy(
        form, cache, state_bytes_per_row, keeps_both=keeps_both, all_rows_bytes=taken
    )


def plan_memory(dataset: Dataset, threads: int, limit: int | None) -> MemoryPlan:
    """Without a limit, the machine's or the cgroup's holds, and the cache stays modest."""
    modest_cache = math.inf
    if not limit:
        limit = available_memory()
        resident = dataset.nbytes if dataset.rows.in_memory else 0
        free = min(psutil.virtual_memory().available, limit - resident)
        modest_cache = max(_FOR_BOUNDS, _DEFAULT_SHARE * free)
    # These checks come first, because listing the blocks takes memory too.
    if resident_bytes := dataset.rows.resident_bytes:
        purpose, remedy = "Loading this matrix whole", "store it as CSR in chunks, in Zarr or .h5ad"
        MemoryPlan(limit, 0, 0).require(resident_bytes, purpose, remedy)
    n_chunks = ceil_div(dataset.rows.n_rows, dataset.chunk_rows)
    bookkeeping = 0
    if dataset.chunk_rows < auto_chunk_rows(dataset.rows):
        bookkeeping = n_chunks * _BYTES_PER_CHUNK
        purpose = f"Working in {n_chunks:,} chunks"
        MemoryPlan(limit, 0, 0).require(bookkeeping, purpose, "raise chunk_rows")
    sizes = dataset.read_sizes()
    chunk_bytes = _chunk_bytes(dataset, sizes)
    for ahead in range(_useful_blocks_ahead(dataset, sizes), -1, -1):
        each_thread = chunk_bytes + _reading_bytes(dataset, sizes, ahead)
        working = bookkeeping + resident_bytes + threads * each_thread
        if working <= _MOST_FOR_READING * limit:
            break
    spare = int(_USABLE * limit) - _BASELINE - working
    cache = int(min(max(spare, _FOR_BOUNDS), modest_cache))
    plan = MemoryPlan(limit, working, cache, blocks_ahead=ahead)
    return plan.reserving(MemoryEstimate(0, "Reading this input", "store it in smaller chunks"))


def _useful_blocks_ahead(dataset: Dataset, sizes: BlockSizes) -> int:
    others = math.prod(map(len, sizes)) - 1
    sources = dataset.sources.values()
    if not any(s.is_remote for s in sources) or any(s.reads_in_order for s in sources):
        return min(1, others)
    block_bytes = _block_bytes(dataset.rows, sizes)
    return min(ceil_div(_BYTES_IN_FLIGHT, block_bytes), _MOST_BLOCKS_AHEAD, others)


def _block_bytes(source: Source, sizes: BlockSizes) -> int:
    """The bytes of the largest block. Dask computes its own blocks whole, however they are cut."""
    if source.row_sizes:
        return source.row_sizes.largest_block(source.own_blocks() or sizes[0])
    return math.prod(map(max, sizes)) * source.bytes_read_per_row


def _chunk_bytes(dataset: Dataset, sizes: BlockSizes) -> int:
    """Work on a chunk takes two copies of its rows in float64, and six numbers for each row."""
    rows, n_rows = dataset.rows, min(dataset.chunk_rows, dataset.rows.n_rows)
    if rows.row_sizes is None:
        return n_rows * (2 * rows.row_bytes(8) + 6 * 8)
    spans = (s for block in enumerate(regions(sizes)) for s in spans_of(*block, dataset.chunk_rows))
    return 2 * rows.row_sizes.largest_block([span.n_rows for span in spans]) + n_rows * 6 * 8


def _reading_bytes(dataset: Dataset, sizes: BlockSizes, ahead: int) -> int:
    """A thread holds a block, those ahead of it, and each of those as stored too."""
    in_flight = max(1, ahead)
    return sum(
        source.reader_bytes + (1 + ahead + in_flight * source.decodes) * _block_bytes(source, sizes)
        for source in dataset.sources.values()
        if not source.in_memory
    )


def room_for_rows(cache: int) -> int:
    return max(0, cache - max(cache // 4, _FOR_BOUNDS))


class Reservation:
    """A share of this process's cache, which all running fits draw on. It ends when dropped."""

    _lock = threading.RLock()
    _leased = 0

    def __init__(self, size: int) -> None:
        self.size = size
        Reservation._leased += size

    @classmethod
    def total(cls) -> int:
        return cls._leased

    @classmethod
    def take(cls, size: int, ceiling: float) -> "Reservation | None":
        with cls._lock:
            return cls(size) if size == 0 or cls._leased + size <= ceiling else None

    def __del__(self) -> None:
        with self._lock:
            type(self)._leased -= self.size
