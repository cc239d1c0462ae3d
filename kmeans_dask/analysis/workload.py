"""What a whole job needs: a fit, the matching of its clusters, and its assessment.

Each stage states its own need beside its code. Stages follow one another, so the largest counts.
"""

from dataclasses import dataclass

from kmeans_dask.algorithms.medians import medians_need
from kmeans_dask.algorithms.minibatch import round_rows
from kmeans_dask.algorithms.needs import USUAL_LIMBS, centres_need, model_bytes
from kmeans_dask.algorithms.sampling import all_count_once, draw_need, rows_bytes, sample_bytes
from kmeans_dask.algorithms.summary import summary_rows
from kmeans_dask.analysis.description import is_describable
from kmeans_dask.analysis.input_scores import input_rows
from kmeans_dask.analysis.sample import score_rows
from kmeans_dask.data.source import Source
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.estimators.kernel_kmeans import KernelKMeans
from kmeans_dask.exact.arrays import working_dtype
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.points import Points

#: A coordinate of a centre, as a Python number in two lists and as text in three forms.
_BYTES_PER_REPORTED_VALUE = 130
#: The other figures of a cluster, and its drift, in the same forms.
_BYTES_PER_REPORTED_CLUSTER = 3000
#: The sample for scores in float64: as features, and twice more while it is projected or matched.
_COPIES_OF_SAMPLE = 3
#: More centres are of no use as text, and would make metrics.json far larger than the model.
_MOST_LISTED_CENTRES = 20_000
#: The centres of sparse rows are dense, and as text would be larger than the input.
_MOST_LISTED_OF_SPARSE = 2**20


def lists_centres(k: int, rows: Source) -> bool:
    is_too_wide = rows.is_sparse and k * rows.n_features > _MOST_LISTED_OF_SPARSE
    return k <= _MOST_LISTED_CENTRES and not is_too_wide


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
    def summary_rows(self) -> int:
        return min(summary_rows(self.k, self.width), self.points.n_rows)

    @property
    def most_iterations(self) -> int:
        fitting = plan_of(self.estimator, self.points).fitting if self.fits else None
        return fitting.n_init * fitting.max_iter if fitting else 0

    def feature_load(self, threads: int) -> Load:
        rows = self.points.source
        itemsize = 8 if self.has_steps else working_dtype(rows.dtype).itemsize
        return Load.of(self.points.dataset, self.width, itemsize, threads)

    def need(self, threads: int, with_start: bool = True) -> Need:
        points, k, d = self.points, self.k, self.points.n_features
        rows, n_scored = points.source, min(score_rows(k, d), points.n_rows)
        stored = Load.of(points.dataset, d, working_dtype(rows.dtype).itemsize, threads)
        load = self.feature_load(threads)
        scored_bytes = max(
            rows_bytes(n_scored, each) for each in (stored._replace(itemsize=8), load)
        )
        # A cluster's centre and its mean, where they are listed.
        n_values = d * (lists_centres(k, rows) + is_describable(rows, k))
        reported = k * (n_values * _BYTES_PER_REPORTED_VALUE + _BYTES_PER_REPORTED_CLUSTER)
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
