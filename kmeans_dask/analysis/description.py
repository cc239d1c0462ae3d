"""Describing clusters: their means in the input's units, and names such as "high spend"."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.sums import ClusterSums, Moments
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.model.assigners import Assigner, Labels
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import centres_memory

#: A name stays readable with up to three columns. Each must differ from the mean of all the rows
#: by half a standard deviation, which is the usual bound for a medium effect.
_MOST_NAMED_COLUMNS, _LEAST_CONTRAST = 3, 0.5
#: Clusters with the same name are told apart by a difference of at least this many standard
#: deviations, which is the usual bound for a small effect. A smaller one may be noise.
_LEAST_DIFFERENCE = 0.2
#: A mean is "very" high or low only from this many standard deviations, as in the report's colours.
_LARGE_CONTRAST = 1.5
#: A category appears in a cluster's name only if most of the cluster's rows have it.
_LEAST_CATEGORY_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class SumInputs(ChunkReduction[ClusterSums, ClusterSums]):
    """Sums each cluster's rows as they are after only the first `looks_back_to` transforms.

    It gives the clusters' means where a transform, such as a logarithm, does not preserve means.
    """

    assigner: Assigner
    splitters: Array
    looks_back_to: int

    @property
    def key(self) -> Hashable:
        return self.assigner.digest, self.looks_back_to

    def compute(self, chunk: Chunk, workspace: Workspace) -> ClusterSums:
        rows = frozen(workspace.looking_back(chunk, self.looks_back_to))
        labels = Labels(self.assigner).of(chunk, workspace)
        sums = ClusterSums.zeros(self.assigner.n_clusters, self.splitters)
        workspace.backend.move_rows(sums, rows, chunk.weights, np.full_like(labels, -1), labels)
        return sums

    def merge(self, a: ClusterSums, b: ClusterSums) -> ClusterSums:
        return a.plus(b)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_limbs, n_columns = self.splitters.shape
        inputs = workload._replace(n_features=n_columns)
        return centres_memory(self.assigner.n_clusters, inputs, n_limbs)


def describe_columns(model: Model, moments: Moments) -> list[dict[str, Any]]:
    """Return `columns` for metrics.json: each input column's mean and standard deviation."""
    facts = moments.mean.tolist(), np.sqrt(moments.variance).tolist(), model.is_category.tolist()
    return [
        {"name": name, "mean": mean, "spread": deviation, "is_share": is_category}
        for name, mean, deviation, is_category in zip(model.column_names, *facts, strict=True)
    ]


def describe_clusters(
    model: Model, means: Array, weights: Array, moments: Moments
) -> list[dict[str, Any]]:
    """Return each cluster's `name` and `mean` for metrics.json.

    `means` are the clusters' means in the input's units, and `weights` their total weights.
    `moments` are the column statistics of all the rows. A cluster of weight zero is named "empty".
    """
    names = names_of(model, means, moments.mean, np.sqrt(moments.variance))
    return [
        {"name": name, "mean": mean.tolist()} if weight else {"name": "empty", "mean": None}
        for name, mean, weight in zip(names, means, weights, strict=True)
    ]


def names_of(model: Model, means: Array, overall: Array, deviations: Array) -> list[str]:
    """Name each cluster after the columns in which its mean differs most from the `overall` mean.

    A name lists its columns in the input's order, so that it changes little from run to run. If two
    clusters would get the same name, each name also says how they differ most.

    `deviations` has each column's standard deviation, in which the differences are measured.
    """
    columns = [f"column {name}" if name.isdecimal() else name for name in model.column_names]
    is_category, units = model.is_category, np.where(deviations > 0, deviations, np.inf)
    contrasts = (means - overall) / units
    is_minor = is_category & ((means < _LEAST_CATEGORY_FRACTION) | (contrasts < 0))
    strengths = np.where(is_minor, 0, np.abs(contrasts))
    strongest = np.argsort(-strengths, axis=1, kind="stable")[:, :_MOST_NAMED_COLUMNS]
    phrases: list[dict[int, str]] = []  # By column, with -1 for a phrase about no column.
    with_same_name = defaultdict(list)
    for cluster, top in enumerate(strongest):
        levels = np.where(is_category, "", np.where(contrasts[cluster] > 0, "high ", "low "))
        named = (j for j in sorted(top) if strengths[cluster, j] >= _LEAST_CONTRAST)
        phrases.append({j: f"{levels[j]}{columns[j]}" for j in named} or {-1: "near average"})
        with_same_name[tuple(phrases[-1].values())].append(cluster)
    for group in (group for group in with_same_name.values() if len(group) > 1):
        differences = contrasts[group] - contrasts[group].mean(axis=0)
        differences[:, [j for j in phrases[group[0]] if j >= 0 and is_category[j]]] = 0
        if model.has_kernel and np.abs(differences).max() < _LEAST_DIFFERENCE:
            # Clusters with one mean surround each other. A prototype is a real row of its cluster.
            radii = np.linalg.norm((model.prototypes[group] - means[group]) / units, axis=1)
            places = ["inner", *["middle"] * (len(group) - 2), "outer"]
            for i, place in zip(radii.argsort(), places, strict=True):
                phrases[group[i]][-1] = place
        for cluster, difference in zip(group, differences, strict=True):
            j, own = np.abs(difference).argmax(), phrases[cluster]
            if abs(difference[j]) < _LEAST_DIFFERENCE:
                continue
            is_farther = difference[j] * contrasts[cluster, j] > 0
            if j not in own:
                own[j] = f"{'higher' if difference[j] > 0 else 'lower'} {columns[j]}"
            elif is_farther == (strengths[cluster, j] >= _LARGE_CONTRAST):
                own[j] = f"{'very' if is_farther else 'fairly'} {own[j]}"
    return [", ".join(own.values()) for own in phrases]
