"""The memory and the reads of a whole job: a fit, the matching of its clusters, and its assessment.

Each stage states its own need beside its code. Stages follow one another, so the largest counts.
"""

import math
from dataclasses import dataclass

from kmeans_dask.algorithms.medians import medians_need
from kmeans_dask.algorithms.minibatch import round_rows
from kmeans_dask.algorithms.needs import USUAL_LIMBS, centres_need, model_bytes
from kmeans_dask.algorithms.sampling import all_count_once, draw_need, sample_bytes
from kmeans_dask.algorithms.summary import summary_rows
from kmeans_dask.analysis.description import is_describable
from kmeans_dask.analysis.input_scores import input_rows
from kmeans_dask.analysis.sample import score_rows
from kmeans_dask.data.source import Source
from kmeans_dask.estimators.base import model_of, open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.estimators.kernel_kmeans import KernelKMeans
from kmeans_dask.exact.arrays import working_dtype
from kmeans_dask.runtime.memory import Load, Need, plan_keeping, plan_memory, room_for_rows
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.settings import current_device, spill
from kmeans_dask.runtime.spill_folders import room_for

#: A coordinate of a centre, as a Python number in two lists and as text in three forms.
_BYTES_PER_REPORTED_VALUE = 130
#: The other figures of a cluster, and its drift, in the same forms.
_BYTES_PER_REPORTED_CLUSTER = 3000
#: The sample for scores in float64: as features, and twice more while it is projected or matched.
_COPIES_OF_SAMPLE = 3
#: Of a default fit and its assessment, besides the iterations; and of a fitted model's assessment.
_READS_OF_A_FIT, _READS_OF_A_MODEL = 4, 2
#: More centres are of no use as text, and would make metrics.json far larger than the model.
_MOST_LISTED_CENTRES = 20_000
#: The centres of sparse rows are dense, and as text would be larger than the input.
_MOST_LISTED_OF_SPARSE = 2**20


def lists_centres(k: int, rows: Source) -> bool:
    is_too_wide = rows.is_sparse and k * rows.n_features > _MOST_LISTED_OF_SPARSE
    return k <= _MOST_LISTED_CENTRES and not is_too_wide


@dataclass(frozen=True)
class Projection:
    least: int  #: Bytes in each process.
    most: int  #: With the caches as full as this job makes them.
    cached: int  #: Bytes of whole chunks in memory, over all processes.
    spilled: int  #: And on their disks.
    #: How often the input is read: with one iteration that needs it, and with as many as the
    #: settings allow. Other starts and metrics take a few more passes.
    least_reads: float
    most_reads: float


def project_memory(
    estimator: Clusterer, points: Points, *, threads: int, limit: int | None, processes: int = 1
) -> Projection:
    """For fitting the estimator, unless it is fitted, and then `assess`. It reads no rows.

    It raises `MemoryLimitError` if that cannot fit in the limit. `threads` and `limit` are those of
    each process, and all are taken to spill to this machine's disk.
    """
    points = open_for_fit(estimator, points)
    work, dataset = Workload.of(estimator, points), points.dataset
    plan = plan_memory(dataset, threads, limit)
    at_start = plan.reserving(work.need(threads))
    later = plan.reserving(work.need(threads, with_start=False))
    stored = 0 if points.in_memory else dataset.nbytes
    features = (
        dataset.bytes_as(points.source.sparse_row_bytes or 8 * work.width)
        if work.has_steps
        else stored
    )
    keeping = plan_keeping(dataset, later.cache, processes, features, stored, work.looks_back)
    form, features = keeping.form, features + keeping.keeps_both * stored
    spilled = _spilled_bytes(points, processes) if form == "none" else 0
    unspilled = stored * (1 - spilled / _stored_bytes(points))
    room = processes * room_for_rows(later.cache)
    cached = features if form == "features" else int(min(unspilled, room))
    reread = max(0, unspilled - cached) / dataset.nbytes
    device = current_device(points.source.is_sparse)
    bounded_rows = max(points.n_rows / processes, work.summary_rows) if work.fits else 0
    bounds = bounded_rows * device.most_tally_bytes_per_row(work.k, work.width)
    # Border rows take whatever room there is.
    states = later.cache if work.fits and form != "features" else bounds
    most = max(
        at_start.least + min(cached / processes, at_start.cache),
        later.least + min(cached / processes + states, later.cache),
    )
    if form == "features" and math.prod(map(len, points.block_sizes)) <= threads * processes:
        # Every block is decoded before the cache fills, which then takes the room that this freed.
        most = max(at_start.least, most - min(cached / processes, later.working))
    passes = _READS_OF_A_FIT if work.fits else _READS_OF_A_MODEL
    whole = 1 + (work.looks_back and form == "features" and bool(stored) and not keeping.keeps_both)
    least_reads = whole + reread * (passes - 1 + work.fits)
    most_reads = whole + reread * (passes - 1 + work.most_iterations)
    return Projection(at_start.least, int(most), cached, spilled, least_reads, most_reads)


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


@dataclass(frozen=True)
class Workload:
    points: Points
    k: int
    width: int  #: Of the features.
    has_steps: bool
    fits: bool
    estimator: Clusterer

    @classmethod
    def of(cls, estimator: Clusterer, points: Points) -> "Workload":
        if estimator.__sklearn_is_fitted__():
            model = model_of(estimator)
            return cls(points, model.n_clusters, model.width, bool(model.steps), False, estimator)
        features, fitting = plan_of(estimator, points)
        width = features.likely_width(points.n_rows, points.n_features)
        has_steps = features.depends_on_data or bool(features.distance.fixed_steps)
        return cls(points, fitting.start.k, width, has_steps, True, estimator)

    @property
    def looks_back(self) -> bool:
        """Whether describing the clusters needs the rows as they were before the steps."""
        if self.fits:
            keeps_means = plan_of(self.estimator, self.points).features.keeps_means
        else:
            keeps_means = all(step.keeps_means for step in model_of(self.estimator).transforms)
        return not keeps_means and is_describable(self.points.source, self.k)

    @property
    def has_kernel(self) -> bool:
        return isinstance(self.estimator, KernelKMeans)

    @property
    def itemsize(self) -> int:
        return 8 if self.has_steps else working_dtype(self.points.source.dtype).itemsize

    @property
    def summary_rows(self) -> int:
        return min(summary_rows(self.k, self.width), self.points.n_rows)

    @property
    def most_iterations(self) -> int:
        fitting = plan_of(self.estimator, self.points).fitting if self.fits else None
        return fitting.n_init * fitting.max_iter if fitting else 0

    def need(self, threads: int, with_start: bool = True) -> Need:
        points, k, d = self.points, self.k, self.points.n_features
        rows, n_scored = points.source, min(score_rows(k, d), points.n_rows)
        stored = Load(d, working_dtype(rows.dtype).itemsize, threads, rows.sparse_row_bytes)
        load = Load(self.width, self.itemsize, threads, rows.sparse_row_bytes)
        scored_bytes = n_scored * max(rows.row_bytes(8), load.row_bytes)
        reported = k * (
            (lists_centres(k, rows) + is_describable(rows, k)) * d * _BYTES_PER_REPORTED_VALUE
            + _BYTES_PER_REPORTED_CLUSTER
        )
        stages = [
            draw_need(n_scored, stored, is_capped=all_count_once(points.dataset)),
            centres_need(k, load, USUAL_LIMBS),
            Need(_COPIES_OF_SAMPLE * scored_bytes, "The sample for scores"),
            Need(reported, f"Reporting {k:,} centres of {d:,} features", "ask for fewer clusters"),
            *(self._fitting_needs(stored, load) if self.fits else ()),
        ]
        if self.fits and with_start:
            stages.append(plan_of(self.estimator, points).fitting.start_need(points.n_rows, load))
        # The model, the one before it and the sample for scores stay from stage to stage.
        held = 2 * model_bytes(k, self.width) + sample_bytes(n_scored, stored)
        if self.has_kernel:
            n_inputs = min(input_rows(k, d), points.n_rows)
            stages.append(draw_need(n_inputs, stored, all_count_once(points.dataset)))
            held += sample_bytes(n_inputs, stored)
        return max(stages).plus(held)

    def _fitting_needs(self, stored: Load, load: Load) -> list[Need]:
        features, fitting = plan_of(self.estimator, self.points)
        needs = features.needs(self.points.n_rows, stored) + fitting.needs(self.points.n_rows, load)
        if fitting.batch_size:
            size = min(round_rows(self.k, self.width, fitting.batch_size), self.points.n_rows)
            needs.append(draw_need(size, load, all_count_once(self.points.dataset)))
        if features.distance.metric.norm == "absolute":
            needs.append(medians_need(self.k, load))
        return needs
