"""A name for each cluster, such as "high spend, low visits, region=north".

What each cluster is: its mean over all the rows in the input's units, and a name from that.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.sums import ClusterSums
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import View
from kmeans_dask.engine.reductions import ChunkReduction, Reduction, Workspace
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import Assigner, Labels
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.statistics import CollectStatistics, profile, splitters

#: A name has up to so many columns, each at least so many standard deviations from the whole.
_MOST_TRAITS, _LEAST_CONTRAST = 3, 0.5
#: A category names a cluster only if it holds this share of it.
_LEAST_SHARE = 0.5


def names_of(model: Model, means: Array, overall: Array, spreads: Array) -> list[str]:
    """Columns stand in the input's order, so that a name changes little from night to night."""
    columns = [f"column {name}" if name.isdecimal() else name for name in model.column_names]
    is_share = model.is_category
    contrasts = (means - overall) / np.where(spreads > 0, spreads, np.inf)
    is_mute = is_share & ((means < _LEAST_SHARE) | (contrasts < 0))
    strengths = np.where(is_mute, 0, np.abs(contrasts))
    traits: list[list[str]] = []
    for cluster, own in enumerate(np.argsort(-strengths, axis=1, kind="stable")[:, :_MOST_TRAITS]):
        levels = np.where(is_share, "", np.where(contrasts[cluster] > 0, "high ", "low "))
        marked = (j for j in sorted(own) if strengths[cluster, j] >= _LEAST_CONTRAST)
        traits.append([f"{levels[j]}{columns[j]}" for j in marked] or ["near average"])
    for namesakes in _namesakes(traits):
        differences = contrasts[namesakes] - contrasts[namesakes].mean(axis=0)
        for cluster, difference in zip(namesakes, differences, strict=True):
            j = np.abs(difference).argmax()
            traits[cluster].append(f"{'higher' if difference[j] > 0 else 'lower'} {columns[j]}")
    return list(map(", ".join, traits))


def _namesakes(traits: list[list[str]]) -> list[list[int]]:
    groups = defaultdict(list)
    for cluster, own in enumerate(traits):
        groups[tuple(own)].append(cluster)
    return [group for group in groups.values() if len(group) > 1]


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
    """Make it before a read that can take the columns' profile, and then run its `reductions`."""

    def __init__(self, view: View, model: Model) -> None:
        self._view = view
        self._model = model
        self._is_wanted = is_describable(view.dataset.rows, model.n_clusters)
        if self._is_wanted:
            view.encoded.expect(CollectStatistics.of(view))

    def reductions(self) -> list[Reduction[Any, Any]]:
        """Empty where the means of the features can be taken back through the steps."""
        if not self._is_wanted or all(
            transform.keeps_means for transform in self._model.unit_transforms
        ):
            return []
        encoded = self._view.encoded
        return [SumInputs(self._model.assigner, splitters(encoded), len(encoded.transforms))]

    def of(self, weights: Array, feature_means: Array, found: list[Any]) -> Described:
        """`found` holds the results of `reductions`."""
        model = self._model
        overall: dict[str, Any] = {}
        if model.categories:
            overall["centre_names"] = list(model.column_names)
        if not self._is_wanted:
            return Described(overall, [{}] * model.n_clusters)
        if found:
            means = self._view.backend.means(found[0], model.places)
        else:
            means = model.in_input_units(feature_means)
        moments = profile(self._view.encoded).weighted
        spreads = np.sqrt(moments.variance)
        facts = moments.mean.tolist(), spreads.tolist(), model.is_category.tolist()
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
class SumInputs(ChunkReduction[ClusterSums, ClusterSums]):
    """Each cluster's rows as they were before the steps that change their units."""

    assigner: Assigner
    splitters: Array
    looks_back_to: int

    def compute(self, chunk: Chunk, workspace: Workspace) -> ClusterSums:
        rows = frozen(workspace.looking_back(chunk, self.looks_back_to))
        labels = Labels(self.assigner).of(chunk, workspace)
        sums = ClusterSums.zeros(self.assigner.n_clusters, self.splitters)
        workspace.backend.move_rows(sums, rows, chunk.weights, np.full_like(labels, -1), labels)
        return sums

    def merge(self, a: ClusterSums, b: ClusterSums) -> ClusterSums:
        return a.plus(b)

    def finish(self, partial: ClusterSums) -> ClusterSums:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        n_limbs, n_columns = self.splitters.shape
        inputs = load._replace(n_features=n_columns)
        return centres_memory(self.assigner.n_clusters, inputs, n_limbs)
