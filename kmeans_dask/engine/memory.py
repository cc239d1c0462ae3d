"""The memory plan: how a process's limit is divided between reading, computing and caching.

    limit >= baseline (the loaded libraries)
           + working  (the blocks and chunks that the threads have in hand)
           + reserved (the largest `MemoryEstimate` of any stage)
           + cache    (chunks and solver state, which are dropped when room is needed)

Work for which the first three terms do not fit is refused before it starts.
"""

import math
import threading
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import psutil
from dask.utils import format_bytes

from kmeans_dask.backends.reference.arrays import ceil_div
from kmeans_dask.engine.chunks import row_ranges
from kmeans_dask.errors import MemoryLimitError
from kmeans_dask.io.dataset import Dataset, auto_chunk_rows
from kmeans_dask.io.source import BlockSizes, RowSizes, Source, regions
from kmeans_dask.machine import available_memory

#: The bytes of a Python process with NumPy, Numba, Dask and Zarr loaded.
_BASELINE = 300 * 2**20
#: A Dask worker spills at 70% of its limit and pauses at 80%. The plan normally fills only 60%,
#: which allows for fragmentation.
_USABLE_FRACTION, _DASK_SPILL_FRACTION = 0.6, 0.7
#: Reading ahead may use this fraction of the limit. Beyond it, the memory is worth more as cache.
_READING_FRACTION = 0.15
#: Estimates can be too low, so work is refused unless the limit is 10% above its estimate.
_MARGIN = 1.1
#: Without a limit, the cache takes this fraction of the free memory. Other programs get the rest.
_DEFAULT_CACHE_FRACTION = 1 / 2
#: An object store answers in up to 0.1 s, in which a thread works through about this many bytes.
_BYTES_IN_FLIGHT = 2**25
#: Each block that is read ahead takes a thread, and Zarr also requests its chunks concurrently.
_MOST_BLOCKS_AHEAD = 8
#: Solver state, such as distance bounds, saves more time per byte than cached rows do. So it gets
#: this many bytes even under a tight limit.
_LEAST_STATE_BYTES = 2**25
#: The Python objects that describe a chunk, its block, its cache entry and its distance bounds.
_BYTES_PER_CHUNK = 2000


class Workload(NamedTuple):
    """The size of the rows and the number of threads in one process, for estimates of memory."""

    n_features: int
    itemsize: int
    threads: int
    mean_row_bytes: int | None = None  #: Set only if rows vary in size.
    row_sizes: RowSizes | None = None  #: The distribution of the rows' bytes, if they vary.
    has_weights: bool = False

    @classmethod
    def of(cls, dataset: Dataset, n_features: int, itemsize: int, threads: int) -> "Workload":
        """Return the workload of a process that scans the dataset on this many threads.

        `n_features` and `itemsize` are the number of columns and the bytes per value after the
        transforms.
        """
        rows, has_weights = dataset.rows, "weights" in dataset.sources
        mean_bytes = rows.row_bytes(itemsize) if rows.row_sizes else None
        return cls(n_features, itemsize, threads, mean_bytes, rows.row_sizes, has_weights)

    @property
    def row_bytes(self) -> int:
        """The bytes of an average row."""
        return self.mean_row_bytes or self.n_features * self.itemsize


class MemoryEstimate(NamedTuple):
    """The bytes that some work takes in each process, with text for an out-of-memory error."""

    n_bytes: int
    purpose: str = "This work"  #: The subject of the error message "... needs about 3 GiB".
    remedy: str = "use fewer threads"  #: The end of the advice "Raise the limit, or ...".

    def plus(self, n_bytes: int) -> "MemoryEstimate":
        """Return the same estimate with `n_bytes` more."""
        return self._replace(n_bytes=self.n_bytes + n_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """The division of one process's memory limit, in bytes."""

    limit: int
    working: int = 0  #: For the blocks and chunks that all the threads have in hand.
    cache: int = 0  #: For cached chunks and solver state.
    reserved: int = 0  #: For the largest estimate so far.
    blocks_ahead: int = 0  #: How many blocks each thread reads ahead of the one it works on.

    @property
    def least(self) -> int:
        """The bytes that the process takes when its caches are empty."""
        return _BASELINE + self.working + self.reserved

    @property
    def spare(self) -> int:
        """The most bytes that work may take, besides reading, within the memory limit."""
        return int(self.limit / _MARGIN) - _BASELINE - self.working

    def require(self, estimate: MemoryEstimate) -> None:
        """Raise `MemoryLimitError` unless the estimate fits beside the memory for reading."""
        needed = int(_MARGIN * (_BASELINE + self.working + estimate.n_bytes))
        if needed > self.limit:
            raise MemoryLimitError(
                f"{estimate.purpose} needs about {format_bytes(needed)} in each process, "
                f"but the memory limit is {format_bytes(self.limit)}. "
                f"Raise the limit, or {estimate.remedy}."
            )

    def releasing(self, n_bytes: int) -> "MemoryPlan":
        """Return a plan with `n_bytes` less for reading, and up to that much more for the cache.

        The cache grows only while the plan stays within 60% of the limit.
        """
        working = self.working - n_bytes
        spare = int(_USABLE_FRACTION * self.limit) - _BASELINE - working
        cache = max(self.cache, min(self.cache + n_bytes, spare))
        return replace(self, working=working, cache=cache)

    def reserving(self, estimate: MemoryEstimate) -> "MemoryPlan":
        """Return a plan whose cache leaves room for the estimate, or raise `MemoryLimitError`."""
        self.require(estimate)
        plan = replace(self, reserved=max(self.reserved, estimate.n_bytes))
        left = int(_DASK_SPILL_FRACTION * self.limit) - plan.least
        return replace(plan, cache=max(0, min(self.cache, left)))


def plan_memory(dataset: Dataset, threads: int, limit: int | None) -> MemoryPlan:
    """Return the plan of a process that reads the dataset, or raise `MemoryLimitError`.

    Without a `limit`, that of the machine or its cgroup applies, and the cache takes only a part of
    the memory that is free now.
    """
    most_cache = math.inf
    if not limit:
        limit = available_memory()
        input_bytes = dataset.nbytes if dataset.rows.in_memory else 0
        free = min(psutil.virtual_memory().available, limit - input_bytes)
        most_cache = max(_LEAST_STATE_BYTES, _DEFAULT_CACHE_FRACTION * free)
    # These two checks come first, because listing the blocks takes memory too.
    if loaded_bytes := dataset.rows.resident_bytes:
        purpose, remedy = "Loading this matrix whole", "store it as CSR in chunks, in Zarr or .h5ad"
        MemoryPlan(limit).require(MemoryEstimate(loaded_bytes, purpose, remedy))
    bookkeeping = 0
    if dataset.chunk_rows < auto_chunk_rows(dataset.rows):
        n_chunks = ceil_div(dataset.rows.n_rows, dataset.chunk_rows)
        bookkeeping, purpose = n_chunks * _BYTES_PER_CHUNK, f"Working in {n_chunks:,} chunks"
        MemoryPlan(limit).require(MemoryEstimate(bookkeeping, purpose, "raise chunk_rows"))
    sizes = dataset.read_sizes()
    chunk_bytes = _chunk_bytes(dataset, sizes)
    for ahead in range(_useful_blocks_ahead(dataset, sizes), -1, -1):
        each_thread = chunk_bytes + _reading_bytes(dataset, sizes, ahead)
        working = bookkeeping + loaded_bytes + threads * each_thread
        if working <= _READING_FRACTION * limit:
            break
    spare = int(_USABLE_FRACTION * limit) - _BASELINE - working
    cache = int(min(max(spare, _LEAST_STATE_BYTES), most_cache))
    plan = MemoryPlan(limit, working, cache, blocks_ahead=ahead)
    return plan.reserving(MemoryEstimate(0, "Reading this input", "store it in smaller chunks"))


def _useful_blocks_ahead(dataset: Dataset, sizes: BlockSizes) -> int:
    """Return how many blocks each thread should read ahead, if memory allows.

    That is at most one for a local input or a format that is read in order, and up to eight to hide
    the latency of a remote store.
    """
    other_blocks = math.prod(map(len, sizes)) - 1
    sources = dataset.sources.values()
    if not any(s.is_remote for s in sources) or any(s.reads_in_order for s in sources):
        return min(1, other_blocks)
    block_bytes = _block_bytes(dataset.rows, sizes)
    return min(ceil_div(_BYTES_IN_FLIGHT, block_bytes), _MOST_BLOCKS_AHEAD, other_blocks)


def _block_bytes(source: Source, sizes: BlockSizes) -> int:
    """Return the bytes of the largest block, when the source is cut into blocks of `sizes`.

    For a Dask array whose rows vary in size, its own chunks count instead, because Dask computes
    each of those whole.
    """
    if source.row_sizes:
        return source.row_sizes.largest_block(source.own_blocks() or sizes[0])
    return math.prod(map(max, sizes)) * source.bytes_read_per_row


def _chunk_bytes(dataset: Dataset, sizes: BlockSizes) -> int:
    """Estimate the bytes that a thread needs to work on the largest chunk.

    That is two float64 copies of it, and six numbers for each row. `sizes` are the lengths of the
    blocks from which chunks are cut.
    """
    rows, n_rows = dataset.rows, min(dataset.chunk_rows, dataset.rows.n_rows)
    if rows.row_sizes is None:
        return n_rows * (2 * rows.row_bytes(8) + 6 * 8)
    lengths = [row_range.n_rows for row_range in row_ranges(regions(sizes), dataset.chunk_rows)]
    return 2 * rows.row_sizes.largest_block(lengths) + n_rows * 6 * 8


def _reading_bytes(dataset: Dataset, sizes: BlockSizes, ahead: int) -> int:
    """Return the bytes that one thread needs for reading blocks of `sizes`.

    They cover its reader's buffers, its current block, the `ahead` blocks that it reads early, and
    the compressed form of each block that is being read.
    """
    in_flight, read = max(1, ahead), [s for s in dataset.sources.values() if not s.in_memory]
    blocks = ((1 + ahead + in_flight * s.decodes) * _block_bytes(s, sizes) for s in read)
    return sum(blocks) + sum(source.reader_bytes for source in read)


class CachePolicy(NamedTuple):
    """What each `ChunkCache` keeps during a scan."""

    #: The form in which all the rows fit in memory: transformed ("features"), as they are read
    #: ("stored"), or in neither ("none").
    form: Literal["features", "stored", "none"]
    cache_bytes: int  #: The limit on each process's cached chunks and solver state together.
    state_bytes_per_row: float  #: What the cached rows leave for solver state.
    #: Whether the untransformed rows stay beside the transformed ones, for a later reduction.
    keeps_both: bool
    all_rows_bytes: int  #: The bytes of all the rows in that form, over all processes.
    #: Whether the input stays in memory anyway, so that views of it take no room in the cache.
    input_in_memory: bool
    may_spill: bool = False
    blocks_ahead: int = 0  #: How many blocks each thread reads ahead, of those that are not cached.


def plan_cache(
    dataset: Dataset,
    cache: int,
    processes: int,
    is_in_memory: bool,
    feature_row_bytes: int | None,
    looks_back: bool,
) -> CachePolicy:
    """Choose whether rows are cached in memory after their transforms, before them, or not at all.

    Each of the `processes` has `cache` bytes. `is_in_memory` says that the input stays in memory
    anyway. `feature_row_bytes` is the size of a transformed row, or None without transforms.
    `looks_back` asks to keep the untransformed rows too, if both forms fit.
    """
    # The memory that caching every row would add, before the transforms and after them.
    stored_bytes = feature_bytes = 0 if is_in_memory else dataset.nbytes
    if feature_row_bytes is not None:
        feature_bytes = dataset.bytes_as(feature_row_bytes)
    wants_both = looks_back and feature_row_bytes is not None
    room = processes * room_for_rows(cache)
    keeps_both = wants_both and 0 < stored_bytes <= room - feature_bytes
    form: Literal["features", "stored", "none"]
    if feature_bytes <= room:
        form, taken = "features", feature_bytes + keeps_both * stored_bytes
    elif stored_bytes <= room:
        form, taken = "stored", stored_bytes
    else:
        form, taken = "none", 0
    state_bytes_per_row = (processes * cache - taken) / dataset.rows.n_rows
    return CachePolicy(form, cache, state_bytes_per_row, keeps_both, taken, is_in_memory)


def room_for_rows(cache: int) -> int:
    """Return how many bytes rows may fill in a cache of `cache` bytes.

    The rest, a quarter or 32 MiB if that is more, is for what solvers keep between iterations.
    """
    return max(0, cache - max(cache // 4, _LEAST_STATE_BYTES))


class Reservation:
    """A claim on bytes of this process's cache, which all running fits share.

    Keep the reservation beside the cached value. The claim ends when the reservation is garbage
    collected.
    """

    _lock = threading.RLock()
    total = 0  #: The bytes that are reserved in this process.

    def __init__(self, size: int) -> None:
        self.size = size
        Reservation.total += size

    @classmethod
    def take(cls, size: int, ceiling: float) -> "Reservation | None":
        """Reserve `size` bytes, or return None if the process's total would exceed `ceiling`."""
        with cls._lock:
            return cls(size) if size == 0 or cls.total + size <= ceiling else None

    def __del__(self) -> None:
        with self._lock:
            type(self).total -= self.size
