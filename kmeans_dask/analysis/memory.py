"""The memory and the scans of a whole job, as far as they are known before any row is read.

Each stage states its own memory estimate beside its code. Stages follow one another, so the largest
counts. A run and its `--dry-run` use the same estimate.
"""

import math
from dataclasses import dataclass

from kmeans_dask.backends.reference.arrays import working_dtype
from kmeans_dask.engine import config, spill
from kmeans_dask.engine.memory import MemoryEstimate, Workload, plan_cache, room_for_rows
from kmeans_dask.engine.points import Points
from kmeans_dask.estimators import base, opening
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.estimators.kernel import KernelKMeans
from kmeans_dask.io.source import Source
from kmeans_dask.model.model import is_describable
from kmeans_dask.solvers import assignment, lloyd, sample_sizes, training
from kmeans_dask.solvers.sampling import all_count_once, draw_memory, rows_bytes, sample_bytes

#: A reported coordinate is held as a Python number in two lists, and as text in three forms.
_BYTES_PER_REPORTED_VALUE = 170
#: A cluster's other figures and its drift take this much, in the same five forms.
_BYTES_PER_REPORTED_CLUSTER = 6000
#: The sample for scores is held as float64 features, and twice more while it is plotted or matched.
_COPIES_OF_SAMPLE = 3
#: A model holds its initial centres, its final centres, and those in the input's units.
_COPIES_IN_MODEL = 3
#: More centres are of no use as text, and would make metrics.json far larger than the model.
_MOST_LISTED_CENTRES = 20_000
#: The centres of sparse rows are dense, and as text would be larger than the input.
_MOST_LISTED_OF_SPARSE = 2**20
#: A default fit and its assessment take four scans besides the iterations. A saved model takes two.
_SCANS_OF_A_FIT, _SCANS_OF_A_MODEL = 4, 2


def lists_centres(k: int, rows: Source) -> bool:
    """Return whether metrics.json lists the centres of `k` clusters of these rows."""
    is_too_wide = rows.is_sparse and k * rows.n_features > _MOST_LISTED_OF_SPARSE
    return k <= _MOST_LISTED_CENTRES and not is_too_wide


class JobWorkload:
    """The sizes from which a job's memory is estimated: its rows, clusters, features and threads.

    A job is a fit and then `assess` or, for an estimator that is fitted already, `assess` alone.
    """

    def __init__(self, estimator: Clusterer, points: Points, threads: int) -> None:
        self.points, self.has_kernel = points, isinstance(estimator, KernelKMeans)
        self.fit = None if estimator.__sklearn_is_fitted__() else plan_of(estimator, points)
        self.sample_size = 0  #: That of the sample on which the centres are found, if there is one.
        if self.fit:
            features, settings = self.fit
            self.k, width = settings.k, features.likely_width(points.n_rows, points.n_features)
            self.has_transforms = features.depends_on_data or bool(features.fixed_transforms)
            keeps_means, self.sample_size = features.keeps_means, settings.sample_size or 0
        else:
            model = base.model_of(estimator)
            self.k, width = model.n_clusters, model.width
            self.has_transforms, keeps_means = bool(model.transforms), model.keeps_means
        #: Whether describing the clusters needs the rows as they were before the transforms.
        self.looks_back = not keeps_means and is_describable(points.source, self.k)
        itemsize = working_dtype(points.source.dtype).itemsize
        #: The rows before the transforms, and after them.
        self.stored = Workload.of(points.dataset, points.n_features, itemsize, threads)
        itemsize = 8 if self.has_transforms else itemsize
        self.transformed = Workload.of(points.dataset, width, itemsize, threads)

    def estimate_memory(self) -> tuple[MemoryEstimate, MemoryEstimate]:
        """Return the memory of the job's largest stage, plus what is held from stage to stage.

        The second estimate leaves out the search for initial centres. It is the memory that the job
        needs once iterations begin.
        """
        k, stored, transformed = self.k, self.stored, self.transformed
        rows, is_capped = self.points.source, all_count_once(self.points.dataset)
        n_rows, d, width = rows.n_rows, stored.n_features, transformed.n_features
        n_scored = min(sample_sizes.score_rows(k, d), n_rows)
        as_floats = stored._replace(itemsize=8)
        scored_bytes = max(rows_bytes(n_scored, as_floats), rows_bytes(n_scored, transformed))
        # A cluster's centre and its mean, where they are listed.
        n_values = d * (lists_centres(k, rows) + is_describable(rows, k))
        reported = k * (n_values * _BYTES_PER_REPORTED_VALUE + _BYTES_PER_REPORTED_CLUSTER)
        reporting = f"Reporting {k:,} centres of {d:,} features"
        stages = [
            draw_memory(n_scored, stored, is_capped),
            assignment.centres_memory(k, transformed, assignment.USUAL_LIMBS),
            MemoryEstimate(_COPIES_OF_SAMPLE * scored_bytes, "The sample for scores"),
            MemoryEstimate(reported, reporting, "ask for fewer clusters"),
        ]
        # The model, the one before it and the sample for scores stay from stage to stage.
        held = 2 * _COPIES_IN_MODEL * 8 * k * width + sample_bytes(n_scored, stored)
        if self.has_kernel:
            n_inputs = min(sample_sizes.input_rows(k, d), n_rows)
            stages.append(draw_memory(n_inputs, stored, is_capped))
            held += sample_bytes(n_inputs, stored)
        init = MemoryEstimate(0)
        if self.fit:
            features, settings = self.fit
            init = settings.initializer.estimate_memory(self.sample_size or n_rows, transformed)
            stages += features.memory_estimates(n_rows, stored)
            stages += settings.memory_estimates(n_rows, transformed)
            if settings.batch_size:
                size = sample_sizes.minibatch_rows(k, width, settings.batch_size)
                stages.append(draw_memory(min(size, n_rows), transformed, is_capped))
            if features.metric.norm == "absolute":
                stages.append(lloyd.medians_memory(k, transformed))
        return max(init, *stages).plus(held), max(stages).plus(held)

    def scans(self, has_room_for_sample: bool) -> tuple[int, int]:
        """Return the fewest and the most scans that the job takes after its first."""
        if not self.fit:
            return _SCANS_OF_A_MODEL - 1, _SCANS_OF_A_MODEL - 1
        further, (_, settings) = _SCANS_OF_A_FIT - 1, self.fit
        most = further + settings.n_init * settings.max_iter
        if self.sample_size:  # Without room for the sample, its final inertia takes a scan too.
            return further, further if has_room_for_sample else most + 1
        return further + 1, most


def reserve_memory(estimator: Clusterer, points: Points) -> None:
    """Reserve the memory that `assess` needs and, for an unfitted estimator, that of its fit.

    Raise `MemoryLimitError`, before any row is read, if that work cannot fit.
    """
    at_init, later = JobWorkload(estimator, points, points.workload.threads).estimate_memory()
    with points.executor.stage():
        points.executor.require(at_init)
    points.executor.require(later)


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
    points = opening.open_for_fit(estimator, points)
    work, is_stored = JobWorkload(estimator, points, threads), not points.in_memory
    # The memory plans during the search for initial centres, and after it.
    at_init, later = map(points.memory(threads, limit).reserving, work.estimate_memory())
    row_bytes = work.transformed.row_bytes if work.has_transforms else None
    policy = plan_cache(
        points.dataset, later.cache, processes, points.in_memory, row_bytes, work.looks_back
    )
    k, width, sample_size = work.k, work.transformed.n_features, work.sample_size

    # What stays in memory and on disk between scans, over all processes.
    is_held = training.held_rows(sample_size, k, width) == sample_size  # Else the caches have it.
    in_sample = 0 if is_held else sample_bytes(sample_size, work.transformed, is_scored=True)
    beside_sample = processes * later.cache - in_sample
    spilled, unspilled = _spill(points, processes, is_needed=policy.form == "none")
    cached = int(min(unspilled, processes * room_for_rows(later.cache)))
    if policy.form == "features":
        cached = policy.all_rows_bytes
    elif policy.form == "none":  # Then the rows give way to the sample.
        cached = max(0, min(cached, beside_sample))

    # The peak of each process, during the initialisation or after it.
    backend = config.current_backend(points.source)
    bounded_rows = (sample_size or points.n_rows / processes) if work.fit else 0
    bounds = bounded_rows * backend.most_accumulator_bytes_per_row(k, width)
    own = cached / processes + in_sample / processes
    most = at_init.least + min(own, at_init.cache)
    most = max(most, later.least + min(own + bounds, later.cache))
    if policy.form == "features" and math.prod(map(len, points.block_sizes)) <= threads * processes:
        # Every block is decoded before the cache fills, which then takes the room that this freed.
        most = max(at_init.least, most - min(cached / processes, later.working))

    # How often the input is read. Each later scan reads what is neither cached nor spilled.
    keeps_only_features = policy.form == "features" and not policy.keeps_both
    whole = 2 if work.looks_back and keeps_only_features and is_stored else 1
    reread = max(0, unspilled - cached) / points.nbytes
    least_reads, most_reads = (whole + reread * n for n in work.scans(cached <= beside_sample))
    if is_stored and cached > (room := room_for_rows(processes * at_init.cache)):
        # Rows that make room for the search are read again in its scan, and in the one after it.
        most_reads += 2 * (1 - reread) * (1 - room / cached)
    return Projection(at_init.least, int(most), cached, spilled, least_reads, most_reads)


def _spill(points: Points, processes: int, is_needed: bool) -> tuple[int, float]:
    """Return the bytes that spill to disk, and the decoded bytes of the stored rows that do not."""
    stored = 0 if points.in_memory else points.nbytes
    if not is_needed or points.source.lies_ready or not (allowed := config.spill()).is_allowed:
        return 0, stored
    room = spill.spill_space(allowed, processes)
    if room.warning:
        points.listener.warning(room.warning)
    sources = points.dataset.sources.values()
    on_disk = points.n_rows * sum(source.row_bytes(source.dtype.itemsize) for source in sources)
    spilled = min(on_disk, room.n_bytes)
    return spilled, stored * (1 - spilled / on_disk)
