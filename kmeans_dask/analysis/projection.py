"""The memory that a whole job will use and the reads that it will make, known before any read."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kmeans_dask.analysis.workload import Workload
from kmeans_dask.estimators.base import open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.runtime.memory import Keeping, MemoryPlan, plan_keeping, plan_memory, room_for_rows
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.settings import current_device, spill
from kmeans_dask.runtime.spill_folders import room_for

#: Of a default fit and its assessment, besides the iterations; and of a fitted model's assessment.
_READS_OF_A_FIT, _READS_OF_A_MODEL = 4, 2


@dataclass(frozen=True)
class Projection:
    """What `project_memory` found.

    `least` and `most` are bytes in each process: without caches, and with them as full as the job
    makes them. `cached` and `spilled` are the bytes of rows in memory and on disk, over all
    processes. `least_reads` and `most_reads` say how often the input is read: with one iteration,
    and with as many as the settings allow. Other starts and metrics take a few more passes.
    """

    least: int
    most: int
    cached: int
    spilled: int
    least_reads: float
    most_reads: float


def project_memory(
    estimator: Clusterer, points: Points, *, threads: int, limit: int | None, processes: int = 1
) -> Projection:
    """The memory and the reads of fitting the estimator, unless it is fitted, and then `assess`.

    It reads no rows, and raises `MemoryLimitError` if the work cannot fit in the limit. `threads`
    and `limit` are those of each process, and all are taken to spill to this machine's disk.
    """
    points = open_for_fit(estimator, points)
    dataset = points.dataset
    work = Workload.of(estimator, points)
    plan = plan_memory(dataset, threads, limit)
    at_start = plan.reserving(work.need(threads))
    later = plan.reserving(work.need(threads, with_start=False))
    feature_row_bytes = work.feature_load(threads).row_bytes if work.has_steps else None
    keeping = plan_keeping(
        dataset, later.cache, processes, points.in_memory, feature_row_bytes, work.looks_back
    )
    kept = _kept(points, keeping, processes)
    most = _most_bytes(work, keeping, kept.cached, at_start, later, threads, processes)
    least_reads, most_reads = _reads(work, keeping, kept.reread)
    return Projection(at_start.least, most, kept.cached, kept.spilled, least_reads, most_reads)


class _Kept(NamedTuple):
    cached: int
    spilled: int
    reread: float  #: The share of the input that neither of those holds.


def _kept(points: Points, keeping: Keeping, processes: int) -> _Kept:
    stored = 0 if points.in_memory else points.nbytes
    spilled = _spilled_bytes(points, processes) if keeping.form == "none" else 0
    unspilled = stored * (1 - spilled / _stored_bytes(points))
    if keeping.form == "features":
        cached = keeping.all_rows_bytes
    else:
        cached = int(min(unspilled, processes * room_for_rows(keeping.cache_bytes)))
    return _Kept(cached, spilled, max(0, unspilled - cached) / points.nbytes)


def _most_bytes(
    work: Workload,
    keeping: Keeping,
    cached: int,
    at_start: MemoryPlan,
    later: MemoryPlan,
    threads: int,
    processes: int,
) -> int:
    """In each process: while the start is sought, or after that."""
    points = work.points
    own_cached = cached / processes
    device = current_device(points.source.is_sparse)
    bounded_rows = max(points.n_rows / processes, work.summary_rows) if work.fits else 0
    bounds = bounded_rows * device.most_tally_bytes_per_row(work.k, work.width)
    # Border rows take whatever room there is.
    states = later.cache if work.fits and keeping.form != "features" else bounds
    most = max(
        at_start.least + min(own_cached, at_start.cache),
        later.least + min(own_cached + states, later.cache),
    )
    n_blocks = math.prod(map(len, points.block_sizes))
    if keeping.form == "features" and n_blocks <= threads * processes:
        # Every block is decoded before the cache fills, which then takes the room that this freed.
        most = max(at_start.least, most - min(own_cached, later.working))
    return int(most)


def _reads(work: Workload, keeping: Keeping, reread: float) -> tuple[float, float]:
    """The fewest and the most."""
    keeps_only_features = keeping.form == "features" and not keeping.keeps_both
    reads_to_look_back = work.looks_back and keeps_only_features and not work.points.in_memory
    whole = 2 if reads_to_look_back else 1
    further = (_READS_OF_A_FIT if work.fits else _READS_OF_A_MODEL) - 1
    fewest_iterations = 1 if work.fits else 0
    return (
        whole + reread * (further + fewest_iterations),
        whole + reread * (further + work.most_iterations),
    )


def _stored_bytes(points: Points) -> int:
    sources = points.dataset.sources.values()
    return points.n_rows * sum(source.row_bytes(source.dtype.itemsize) for source in sources)


def _spilled_bytes(points: Points, processes: int) -> int:
    if points.source.lies_ready or not (allowed := spill()).is_allowed:
        return 0
    room = room_for(allowed, processes)
    if room.complaint:
        points.listener.warning(room.complaint)
    return min(_stored_bytes(points), room.n_bytes)
