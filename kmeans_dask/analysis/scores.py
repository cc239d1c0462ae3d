"""Scores over every row. They start from the clusters' means, which a fit's last read leaves."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.needs import centres_need
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Costs, Labels, OwnDistances
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace

#: Pairs of clusters that are compared at once: 8 MB.
_MOST_PAIRS, _FEWEST_AT_ONCE = 2**20, 16
#: Pairs × features: a few seconds. Past this, Davies-Bouldin is a mean over some of the clusters.
_MOST_WORK, _FEWEST_SCORED = 2**35, 256


class Spreads(NamedTuple):
    """Weighted totals. The first two are in the model's own metric, and the others Euclidean."""

    inertia: ExactSum
    distances: ExactSum  #: By cluster, to its centre.
    squares_about_means: ExactSum
    distances_to_means: ExactSum  #: By cluster.


@dataclass(frozen=True, eq=False)
class SumSpreads(ChunkPass[Spreads, Spreads]):
    assigner: Assigner
    means: Array

    def compute(self, chunk: Chunk, workspace: Workspace) -> Spreads:
        device, k = workspace.device, self.assigner.n_clusters
        labels = Labels(self.assigner).of(chunk, workspace)
        distances = OwnDistances(self.assigner).of(chunk, workspace)
        squares = device.own_costs(chunk.rows, self.means, labels)
        return Spreads(
            device.total(chunk.weighted(Costs(self.assigner).of(chunk, workspace))),
            device.totals_by_label(chunk.weighted(distances), labels, k),
            device.total(chunk.weighted(squares)),
            device.totals_by_label(chunk.weighted(np.sqrt(squares)), labels, k),
        )

    def merge(self, a: Spreads, b: Spreads) -> Spreads:
        return Spreads(*(ours + theirs for ours, theirs in zip(a, b, strict=True)))

    def finish(self, partial: Spreads) -> Spreads:
        return partial

    def need(self, load: Load) -> Need:
        return centres_need(self.assigner.n_clusters, load)


def separation(
    within: float, distances: Array, means: Array, weights: Array, n_rows: int, device: Device
) -> dict[str, float | None]:
    """Calinski-Harabasz and Davies-Bouldin.

    `within` totals the rows' squared distances to their means, and `distances` each cluster's.
    """
    used = weights > 0
    k, means, weights = int(used.sum()), means[used], weights[used]
    if not 1 < k < n_rows:
        return {"calinski_harabasz": None, "davies_bouldin": None}
    middle = np.average(means, axis=0, weights=weights)
    between = (weights * device.costs(means, middle[None])[:, 0]).sum()
    variance_ratio = float(between * (n_rows - k) / (within * (k - 1))) if within else None
    radii = distances[used] / weights
    worst, step = [], max(_FEWEST_AT_ONCE, _MOST_PAIRS // k)
    stride = min(ceil_div(k * means.size, _MOST_WORK), ceil_div(k, _FEWEST_SCORED))
    scored = np.arange(0, k, stride)
    for start in range(0, len(scored), step):
        here = scored[start : start + step]
        gaps = np.sqrt(device.costs(means, means[here]).T)
        ratios = (radii[here, None] + radii) / np.where(gaps > 0, gaps, np.inf)
        worst.append(ratios.max(axis=1))
    return {
        "calinski_harabasz": variance_ratio,
        "davies_bouldin": float(np.concatenate(worst).mean()),
    }
