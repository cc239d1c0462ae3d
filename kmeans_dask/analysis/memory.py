"""The memory and the scans of a whole job, as far as they are known before any row is read.

Each stage states its own memory estimate beside its code. Stages follow one another, so the largest
counts. A run and its `--dry-run` use the same estimate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kmeans_dask.backends.reference.arrays import working_dtype
from kmeans_dask.engine.config import current_backend, spill
from kmeans_dask.engine.memory import (
    CachePolicy,
    MemoryEstimate,
    MemoryPlan,
    Workload,
    plan_cache,
    plan_memory,
    room_for_rows,
)
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.spill import spill_space
from kmeans_dask.estimators.base import model_of, open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.estimators.kernel import KernelKMeans
from kmeans_dask.io.source import Source
from kmeans_dask.model.model import is_describable
from kmeans_dask.solvers.assignment import USUAL_LIMBS, centres_memory, model_bytes
from kmeans_dask.solvers.lloyd import medians_memory
from kmeans_dask.solvers.sample_sizes import input_rows, minibatch_rows, score_rows
from kmeans_dask.solvers.sampling import all_count_once, draw_memory, rows_bytes, sample_bytes
from kmeans_dask.solvers.training import held_rows

#: A reported coordinate is held as a Python number in two lists, and as text in three forms.
_BYTES_PER_REPORTED_VALUE = 130
#: A cluster's other figures and its drift take this much, in the same five forms.
_BYTES_PER_REPORTED_CLUSTER = 3000
#: The sample for scores is held as float64 features, and twice more while it is plotted or matched.
_COPIES_OF_SAMPLE = 3
#: More centres are of no use as text, and would make metrics.json far larger than the model.
_MOST_LISTED_CENTRES = 20_000
#: The centres of sparse rows are dense, and as text would be larger than the input.
_MOST_LISTED_OF_SPARSE = 2**20


def lists_centres(k: int, rows: Source) -> bool:
    """Return whether metrics.json lists the centres of `k` clusters of these rows."""
    is_too_wide = rows.is_sparse and k * rows.n_features > _MOST_LISTED_OF_SPARSE
    return k <= _MOST_LISTED_CENTRES and not is_too_wide


@dataclass(frozen=True)
class JobWorkload:
    """The sizes from which a job's memory is estimated: its rows, clusters and features.

    A job is a fit and then `assess` or, for an estimator that is fitted already, `assess` alone.
    """

    points: Points
    k: int
    width: int  #: The number of features after the transforms.
    has_transforms: bool
    fits: bool
    estimator: Clusterer

    @classmethod
    def of(cls, estimator: Clusterer, points: Points) -> "JobWorkload":
        if estimator.__sklearn_is_fitted__():
            model = model_of(estimator)
            return cls(
                points, model.n_clusters, model.width, bool(model.transforms), False, estimator
            )
        features, fit_settings = plan_of(estimator, points)
        width = features.likely_width(points.n_rows, points.n_features)
        has_transforms = features.depends_on_data or bool(features.fixed_transforms)
        return cls(points, fit_settings.k, width, has_transforms, True, estimator)

    @property
    def looks_back(self) -> bool:
        """Whether describing the clusters needs the rows as they were before the transforms."""
        estimator = self.estimator
        features = plan_of(estimator, self.points).features if self.fits else model_of(estimator)
        return not features.keeps_means and is_describable(self.points.source, self.k)

    @property
    def has_kernel(self) -> bool:
        return isinstance(self.estimator, KernelKMeans)

    @property
    def sample_size(self) -> int | None:
        """The rows that the centres are found on, or None unless that is a sample."""
        return plan_of(self.estimator, self.points).fit_settings.sample_size if self.fits else None

    @property
    def partitioned_sample_bytes(self) -> int:
        """The bytes of a sample that is too large for one process, and so lies in the caches."""
        size = self.sample_size or 0
        is_held = held_rows(size, self.k, self.width) == size
        return 0 if is_held else sample_bytes(size, self.feature_workload(1), is_scored=True)

    @property
    def most_iterations(self) -> int:
        fit_settings = plan_of(self.estimator, self.points).fit_settings if self.fits else None
        return fit_settings.n_init * fit_settings.max_iter if fit_settings else 0

    def feature_workload(self, threads: int) -> Workload:
        rows = self.points.source
        itemsize = 8 if self.has_transforms else working_dtype(rows.dtype).itemsize
        return Workload.of(self.points.dataset, self.width, itemsize, threads)

    def estimate_memory(self, threads: int, with_init: bool = True) -> MemoryEstimate:
        """Return the memory of the job's largest stage, plus what is held from stage to stage.

        If `with_init` is False, the search for initial centres is left out. That gives the memory
        that the job needs once iterations begin.
        """
        points, k, d = self.points, self.k, self.points.n_features
        rows, n_scored = points.source, min(score_rows(k, d), points.n_rows)
        stored = Workload.of(points.dataset, d, working_dtype(rows.dtype).itemsize, threads)
        workload = self.feature_workload(threads)
        scored_bytes = max(
            rows_bytes(n_scored, each) for each in (stored._replace(itemsize=8), workload)
        )
        # A cluster's centre and its mean, where they are listed.
        n_values = d * (lists_centres(k, rows) + is_describable(rows, k))
        reported = k * (n_values * _BYTES_PER_REPORTED_VALUE + _BYTES_PER_REPORTED_CLUSTER)
        stages = [
            draw_memory(n_scored, stored, is_capped=all_count_once(points.dataset)),
            centres_memory(k, workload, USUAL_LIMBS),
            MemoryEstimate(_COPIES_OF_SAMPLE * scored_bytes, "The sample for scores"),
            MemoryEstimate(
                reported, f"Reporting {k:,} centres of {d:,} features", "ask for fewer clusters"
            ),
            *(self._fitting_memory(stored, workload) if self.fits else ()),
        ]
        if self.fits and with_init:
            stages.append(
                plan_of(self.estimator, points).fit_settings.init_memory(points.n_rows, workload)
            )
        # The model, the one before it and the sample for scores stay from stage to stage.
        held = 2 * model_bytes(k, self.width) + sample_bytes(n_scored, stored)
        if self.has_kernel:
            n_inputs = min(input_rows(k, d), points.n_rows)
            stages.append(draw_memory(n_inputs, stored, all_count_once(points.dataset)))
            held += sample_bytes(n_inputs, stored)
        return max(stages).plus(held)

    def _fitting_memory(self, stored: Workload, workload: Workload) -> list[MemoryEstimate]:
        features, fit_settings = plan_of(self.estimator, self.points)
        estimates = features.memory_estimates(
            self.points.n_rows, stored
        ) + fit_settings.memory_estimates(self.points.n_rows, workload)
        if fit_settings.batch_size:
            size = min(
                minibatch_rows(self.k, self.width, fit_settings.batch_size), self.points.n_rows
            )
            estimates.append(draw_memory(size, workload, all_count_once(self.points.dataset)))
        if features.metric.norm == "absolute":
            estimates.append(medians_memory(self.k, workload))
        return estimates


def reserve_memory(estimator: Clusterer, points: Points) -> None:
    """Reserve the memory that `assess` needs and, for an unfitted estimator, that of its fit.

    Raise `MemoryLimitError`, before any row is read, if that work cannot fit.
    """
    work, threads = JobWorkload.of(estimator, points), points.workload.threads
    with points.executor.stage():
        points.executor.require(work.estimate_memory(threads))
    points.executor.require(work.estimate_memory(threads, with_init=False))


#: A default fit and its assessment take four scans besides the iterations. A saved model takes two.
_READS_OF_A_FIT, _READS_OF_A_MODEL = 4, 2


@dataclass(frozen=True)
class Projection:
    """The result of `project_memory`.

    Attributes
    ----------
    least : int
        The bytes that each process needs without caches.
    most : int
        The bytes of each process when its caches are as full as the job makes them.
    cached : int
        The bytes of rows that are kept in memory, over all processes.
    spilled : int
        The bytes of rows that are kept on disk, over all processes.
    least_reads : float
        How often the input is read if the fit takes one iteration.
    most_reads : float
        How often it is read with as many iterations as the settings allow. Iterations on a sample
        that is in memory read nothing. Other initialisations and metrics than the defaults take a
        few more scans.

    Examples
    --------
    >>> from kmeans_dask import KMeans, open_points, project_memory
    >>> found = project_memory(KMeans(2), open_points([[0.0], [1.0]]), threads=1, limit=2**30)
    >>> found.least <= found.most <= 2**30
    True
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
    """Project the memory and the scans of a fit and of `assess`, without reading any rows.

    Parameters
    ----------
    estimator : estimator
        A clustering estimator. If it is fitted, only `assess` is projected.
    points : Points
        The input.
    threads : int
        The threads of each process.
    limit : int or None
        The memory limit of each process, in bytes. None means this machine's memory.
    processes : int, default=1
        The number of processes. All are taken to spill to this machine's disk.

    Returns
    -------
    Projection

    Raises
    ------
    MemoryLimitError
        If the work cannot fit in the limit.

    Examples
    --------
    >>> from kmeans_dask import KMeans, open_points, project_memory, write_example
    >>> _ = write_example("blobs", "blobs.zarr", rows=1000)
    >>> project_memory(KMeans(8), open_points("blobs.zarr"), threads=2, limit=2**31).most_reads
    1.0
    """
    points = open_for_fit(estimator, points)
    dataset = points.dataset
    work = JobWorkload.of(estimator, points)
    plan = plan_memory(dataset, threads, limit)
    at_init = plan.reserving(work.estimate_memory(threads))
    later = plan.reserving(work.estimate_memory(threads, with_init=False))
    feature_row_bytes = work.feature_workload(threads).row_bytes if work.has_transforms else None
    cache_policy = plan_cache(
        dataset, later.cache, processes, points.in_memory, feature_row_bytes, work.looks_back
    )
    kept = _kept(work, cache_policy, processes)
    most = _most_bytes(work, cache_policy, kept.cached, at_init, later, threads, processes)
    least_reads, most_reads = _reads(work, cache_policy, kept, processes * at_init.cache)
    return Projection(at_init.least, most, kept.cached, kept.spilled, least_reads, most_reads)


class _Kept(NamedTuple):
    """The bytes of input that stay in memory (`cached`) and on disk (`spilled`) between scans."""

    cached: int
    spilled: int
    reread: float  #: The fraction of the input that is neither cached nor spilled.
    has_sample: bool  #: Whether the fit iterates on a sample for which there is room.


def _kept(work: JobWorkload, cache_policy: CachePolicy, processes: int) -> _Kept:
    points, cache = work.points, cache_policy.cache_bytes
    beside_sample = processes * cache - work.partitioned_sample_bytes
    stored = 0 if points.in_memory else points.nbytes
    spilled = _spilled_bytes(points, processes) if cache_policy.form == "none" else 0
    unspilled = stored * (1 - spilled / _stored_bytes(points))
    if cache_policy.form == "features":
        cached = cache_policy.all_rows_bytes
    else:
        cached = int(min(unspilled, processes * room_for_rows(cache)))
    if cache_policy.form == "none":  # Then the rows give way to the sample.
        cached = max(0, min(cached, beside_sample))
    has_sample = bool(work.sample_size) and cached <= beside_sample
    return _Kept(cached, spilled, max(0, unspilled - cached) / points.nbytes, has_sample)


def _most_bytes(
    work: JobWorkload,
    cache_policy: CachePolicy,
    cached: int,
    at_init: MemoryPlan,
    later: MemoryPlan,
    threads: int,
    processes: int,
) -> int:
    """Return the peak bytes of each process, during the initialisation or after it.

    `cached` is the bytes of rows in memory, over all processes. `at_init` and `later` are the
    memory plans during the search for initial centres, and after it.
    """
    points = work.points
    own_cached = cached / processes
    backend = current_backend(points.source)
    bounded_rows = (work.sample_size or points.n_rows / processes) if work.fits else 0
    bounds = bounded_rows * backend.most_accumulator_bytes_per_row(work.k, work.width)
    own_sample = work.partitioned_sample_bytes / processes
    most = max(
        at_init.least + min(own_cached + own_sample, at_init.cache),
        later.least + min(own_cached + own_sample + bounds, later.cache),
    )
    n_blocks = math.prod(map(len, points.block_sizes))
    if cache_policy.form == "features" and n_blocks <= threads * processes:
        # Every block is decoded before the cache fills, which then takes the room that this freed.
        most = max(at_init.least, most - min(own_cached, later.working))
    return int(most)


def _reads(
    work: JobWorkload, cache_policy: CachePolicy, kept: _Kept, cache_at_init: int
) -> tuple[float, float]:
    """Return the fewest and the most times that the input is read.

    `cache_at_init` is what the search for initial centres leaves of all the processes' caches.
    """
    is_stored, reread = not work.points.in_memory, kept.reread
    keeps_only_features = cache_policy.form == "features" and not cache_policy.keeps_both
    whole = 2 if work.looks_back and keeps_only_features and is_stored else 1
    further = (_READS_OF_A_FIT if work.fits else _READS_OF_A_MODEL) - 1
    if work.sample_size:  # Without room for the sample, its final inertia takes a scan too.
        fewest_scans, most_scans = 0, 0 if kept.has_sample else work.most_iterations + 1
    else:
        fewest_scans, most_scans = int(work.fits), work.most_iterations
    # Rows that make room for the search are read again in its scan, and in the one after it.
    is_evicted = is_stored and kept.cached > room_for_rows(cache_at_init)
    evicted = (1 - reread) * (1 - room_for_rows(cache_at_init) / kept.cached) if is_evicted else 0
    return (
        whole + reread * (further + fewest_scans),
        whole + reread * (further + most_scans) + 2 * evicted,
    )


def _stored_bytes(points: Points) -> int:
    sources = points.dataset.sources.values()
    return points.n_rows * sum(source.row_bytes(source.dtype.itemsize) for source in sources)


def _spilled_bytes(points: Points, processes: int) -> int:
    if points.source.lies_ready or not (allowed := spill()).is_allowed:
        return 0
    room = spill_space(allowed, processes)
    if room.warning:
        points.listener.warning(room.warning)
    return min(_stored_bytes(points), room.n_bytes)
