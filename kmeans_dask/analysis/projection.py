"""The memory of a whole job: a fit, the matching of its clusters, and its assessment.

Each stage states its own need beside its code. Stages follow one another, so the largest counts.
"""

from dataclasses import dataclass

from kmeans_dask.algorithms.medians import medians_need
from kmeans_dask.algorithms.minibatch import round_rows
from kmeans_dask.algorithms.outcomes import USUAL_LIMBS, centres_need, model_bytes
from kmeans_dask.algorithms.sampling import all_count_once, draw_need, sample_bytes
from kmeans_dask.algorithms.summary import summary_rows
from kmeans_dask.analysis.sample import score_rows
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.exact.arrays import working_dtype
from kmeans_dask.runtime.memory import Load, Need, plan_memory, room_for_rows
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.settings import current_device

#: A coordinate of a centre, as a Python number in two lists and as text in three forms.
_BYTES_PER_REPORTED_VALUE = 130
#: The other figures of a cluster, and its drift, in the same forms.
_BYTES_PER_REPORTED_CLUSTER = 3000
#: The sample for scores in float64: as features, and twice more while it is projected or matched.
_COPIES_OF_SAMPLE = 3


@dataclass(frozen=True)
class Projection:
    """Bytes in each process."""

    least: int
    most: int  #: With the caches as full as this job makes them.


def project_memory(
    estimator: Clusterer, points: Points, *, threads: int, limit: int | None
) -> Projection:
    """For fitting the estimator, unless it is fitted, and then `assess`. It reads no rows.

    It raises `MemoryLimitError` if that cannot fit in the limit.
    """
    work = Workload.of(estimator, points)
    plan = plan_memory(points.dataset, threads, limit).reserving(work.need(threads))
    rows = min(points.n_rows * work.width * work.itemsize, room_for_rows(plan.cache))
    rows = 0 if points.in_memory and not work.has_steps else rows
    bounded_rows = max(points.n_rows, work.summary_rows) if work.fits else 0
    bounds = bounded_rows * current_device().most_tally_bytes_per_row(work.k, work.width)
    return Projection(plan.least, plan.least + min(rows + bounds, plan.cache))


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
        width = features.kernel.most_features(points.n_rows) if features.kernel else None
        has_steps = features.depends_on_data or bool(features.distance.fixed_steps)
        return cls(points, fitting.start.k, width or points.n_features, has_steps, True, estimator)

    @property
    def itemsize(self) -> int:
        return 8 if self.has_steps else working_dtype(self.points.source.dtype).itemsize

    @property
    def summary_rows(self) -> int:
        return min(summary_rows(self.k, self.width), self.points.n_rows)

    def need(self, threads: int) -> Need:
        points, k, d = self.points, self.k, self.points.n_features
        stored = Load(d, working_dtype(points.source.dtype).itemsize, threads)
        load = Load(self.width, self.itemsize, threads)
        n_scored = min(score_rows(k, d), points.n_rows)
        reported = k * (d * _BYTES_PER_REPORTED_VALUE + _BYTES_PER_REPORTED_CLUSTER)
        stages = [
            draw_need(n_scored, stored, is_capped=all_count_once(points.dataset)),
            centres_need(k, load, USUAL_LIMBS),
            Need(_COPIES_OF_SAMPLE * 8 * n_scored * max(d, self.width), "The sample for scores"),
            Need(reported, f"Reporting {k:,} centres of {d:,} features", "ask for fewer clusters"),
            *(self._fitting_needs(stored, load) if self.fits else ()),
        ]
        # The model, the one before it and the sample for scores stay from stage to stage.
        held = 2 * model_bytes(k, self.width) + sample_bytes(n_scored, stored)
        return max(stages).plus(held)

    def _fitting_needs(self, stored: Load, load: Load) -> list[Need]:
        features, fitting = plan_of(self.estimator, self.points)
        needs = [
            fitting.start.need(self.points.n_rows, load),
            *features.needs(self.points.n_rows, stored),
        ]
        if fitting.batch_size:
            size = min(round_rows(self.k, self.width, fitting.batch_size), self.points.n_rows)
            needs.append(draw_need(size, load, all_count_once(self.points.dataset)))
        if features.distance.metric.norm == "absolute":
            needs.append(medians_need(self.k, load))
        return needs
