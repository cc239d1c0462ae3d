"""What the estimators with a tree or with offsets share."""

from dataclasses import replace

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.plan import DISTANCES, FeaturePlan
from kmeans_dask.model.model import Model


class StructuredClusterer(Clusterer):
    """Its labels depend on more than its centres."""

    metric: defaults.Metric

    def _feature_plan(self, n_features: int) -> FeaturePlan:
        names = [name for name, distance in DISTANCES.items() if distance.metric.norm == "squared"]
        distance = DISTANCES[checks.one_of("metric", self.metric, names)]
        return replace(super()._feature_plan(n_features), distance=distance)

    def _model_from(self, centres: Array, names: tuple[str, ...] | None) -> Model:
        raise SettingError(
            f"Centres alone make no {type(self).__name__}. Fit it, or use KMeans.from_centers."
        )
