"""What each cluster is: its mean over all the rows in the input's units, and a name from that."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.algorithms.profile import Profiling, profile, splitters
from kmeans_dask.analysis.naming import names_of
from kmeans_dask.data.source import Source
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.model import Model
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Pass, Workspace
from kmeans_dask.runtime.view import View

#: More columns without names are an embedding's, and say nothing one by one.
_MOST_UNNAMED = 64
#: Means that are reported: some 20 MB of text.
_MOST_VALUES = 2**20


class Described(NamedTuple):
    """Keys for metrics.json."""

    overall: dict[str, Any]
    clusters: list[dict[str, Any]]


def is_describable(rows: Source, k: int) -> bool:
    has_meaning = bool(rows.feature_names) or rows.n_features <= _MOST_UNNAMED
    return has_meaning and k * rows.n_features <= _MOST_VALUES


class Description:
    """Make it before a read that can take the columns' profile, and then run its `passes`."""

    def __init__(self, view: View, model: Model) -> None:
        self._view = view
        self._model = model
        self._is_wanted = is_describable(view.dataset.rows, model.n_clusters)
        if self._is_wanted:
            view.encoded.expect(Profiling.of(view))

    def passes(self) -> list[Pass[Any, Any]]:
        """Empty where the means of the features can be taken back through the steps."""
        if not self._is_wanted or all(step.keeps_means for step in self._model.transforms):
            return []
        encoded = self._view.encoded
        return [SumInputs(self._model.assigner, splitters(encoded), len(encoded.steps))]

    def of(self, weights: Array, feature_means: Array, found: list[Any]) -> Described:
        """`found` holds the results of `passes`."""
        model = self._model
        overall: dict[str, Any] = {}
        if model.categories:
            overall["centre_names"] = list(model.column_names)
        if not self._is_wanted:
            return Described(overall, [{}] * model.n_clusters)
        if found:
            means = self._view.device.means(found[0], model.places)
        else:
            means = model.in_input_units(feature_means)
        moments = profile(self._view.encoded).weighted
        spreads = np.sqrt(moments.variance)
        facts = moments.mean.tolist(), spreads.tolist(), model.are_shares.tolist()
        overall["columns"] = [
            {"name": name, "mean": mean, "spread": spread, "is_share": is_share}
            for name, mean, spread, is_share in zip(model.column_names, *facts, strict=True)
        ]
        names = names_of(model, means, moments.mean, spreads)
        clusters = [
            {"name": name, "mean": own.tolist()} if weight else {"name": "empty", "mean": None}
            for name, own, weight in zip(names, means, weights, strict=True)
        ]
        return Described(overall, clusters)


@dataclass(frozen=True, eq=False)
class SumInputs(ChunkPass[ClusterSums, ClusterSums]):
    """Each cluster's rows as they were before the steps that change their units."""

    assigner: Assigner
    splitters: Array
    looks_back_to: int

    def compute(self, chunk: Chunk, workspace: Workspace) -> ClusterSums:
        rows = frozen(workspace.looking_back(chunk, self.looks_back_to))
        labels = Labels(self.assigner).of(chunk, workspace)
        sums = ClusterSums.zeros(self.assigner.n_clusters, self.splitters)
        workspace.device.move_rows(sums, rows, chunk.weights, np.full_like(labels, -1), labels)
        return sums

    def merge(self, a: ClusterSums, b: ClusterSums) -> ClusterSums:
        return a.plus(b)

    def finish(self, partial: ClusterSums) -> ClusterSums:
        return partial

    def need(self, load: Load) -> Need:
        n_limbs, n_columns = self.splitters.shape
        inputs = load._replace(n_features=n_columns)
        return centres_need(self.assigner.n_clusters, inputs, n_limbs)
