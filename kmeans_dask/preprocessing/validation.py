"""The one score by which the adaptive kernel compares clusterings of a sample.

Candidates are fitted to the graph of landmarks, so on that graph they look better than k-means even
in pure noise. They are scored on a nearest-neighbour graph of rows, to which none was fitted.

The constants were fitted together, on the development sets that docs/kernels.md describes.
"""

from typing import Any

import numpy as np
import scipy.sparse

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.solvers.sampling import Sample

#: Of 7, 10, 15 and 30 neighbours, 15 gave the cuts that best told shapes from overlapping blobs.
_NEIGHBOURS = 15
#: A link of the typical local length keeps e⁻³ of its strength. With a weaker decay, a thinly
#: populated cluster beside a dense one is not detected.
_SHARPNESS = 3
#: The steps of a random walk. Walks of 16 steps mistook chance gaps in a thin arm for borders.
_WALK_STEPS = 64
#: Random walks take time and memory for each cluster, so they tell at most this many apart.
MAX_WALKED_CLUSTERS = 16
#: The cost of small clusters. At a third of this, groups of outliers took clusters. At 2.5 times
#: this, true clusters of 1% of the rows were lost.
_SMALL_CLUSTER_COST = 0.005
#: The weight of the chance that two rows share a cluster. At 6, outliers and the tails of blobs
#: were split off. At 10, rare clusters were lost.
_BALANCE = 8


def neighbour_matrix(values: Array, neighbours: Array, n_columns: int) -> Any:
    """Return a CSR matrix that has `values[i, j]` in row i and column `neighbours[i, j]`."""
    starts = np.arange(0, values.size + 1, values.shape[1])
    shape = (len(values), n_columns)
    return scipy.sparse.csr_array((values.ravel(), neighbours.ravel(), starts), shape)


class ValidationGraph:
    """A nearest-neighbour graph of distinct sampled rows, on which clusterings are scored.

    `cells` is the number of each row's nearest landmark.
    """

    def __init__(self, sample: Sample, cells: Array, backend: Backend) -> None:
        rows, tiny = sample.rows, np.finfo(float).tiny
        index = backend.centre_index(rows.astype(np.float64))
        found = index.nearest_few(rows, min(_NEIGHBOURS + 1, len(rows)))
        neighbours, costs = (values[:, 1:] for values in found)  # The nearest is the row itself.
        # Local scaling (Zelnik-Manor and Perona, 2004) treats regions of any density alike. Where
        # rows are sparser than usual, links are weakened, so that noise does not join clusters.
        scale = np.sqrt(costs.mean(axis=1))
        typical = np.maximum(scale[:, None] * scale[neighbours], tiny)
        usual = np.median(typical)
        affinities = (
            backend.decay(_SHARPNESS * costs / typical) * usual / np.maximum(typical, usual)
        )
        # A link has the smaller of its two rows' weights, so a repeated row counts for more only
        # where its neighbours are repeated too.
        self._weights = sample.weights / sample.weights.max()
        strengths = np.minimum(self._weights[:, None], self._weights[neighbours]) * affinities
        self._neighbours, self._cut_strengths = neighbours, strengths * affinities
        links = neighbour_matrix(strengths, neighbours, len(rows))
        links += links.T
        self._degrees = np.maximum(links.sum(axis=1), tiny)
        self._transitions = (scipy.sparse.diags_array(1 / self._degrees) @ links).astype(np.float32)
        #: The borders between landmarks follow no gaps, so this is what a cut costs by chance.
        self._chance_cut = self._cut(cells)

    def score(self, labels: Array, k: int, handicap: float = 1) -> float:
        """Return the score of labels from 0 to k - 1. Lower is better.

        It is a geometric mean of two measures of separation. The cut is low if empty gaps separate
        the clusters. The escape probability counts twice, and is also low for long clusters that
        meet at a point. Unequal sizes raise the score, since a few rows are easy to cut off.

        `handicap` multiplies both measures, for labels that could follow chance gaps in the rows.
        """
        fractions = np.bincount(labels, self._weights, k) / self._weights.sum()
        # Scattered rows have weak links, so as a cluster they count as smaller than compact ones.
        sizes = np.sqrt(fractions * np.bincount(labels, self._degrees, k) / self._degrees.sum())
        # Sorting gives the same clusters the same bits under any numbering.
        fractions, sizes = np.sort([fractions, sizes])
        # The term is 0 for equal sizes. It decides between clusterings that cut no links at all.
        smallness = -(k - 1) * np.log(k * np.maximum(sizes, 1e-9)).mean()
        floor = _SMALL_CLUSTER_COST * self._chance_cut**2 * max(smallness, 0)
        cut, escape = handicap * np.array([self._cut(labels), self._escape(labels, k)]) + floor
        return float(np.cbrt(cut * escape**2) * np.exp(_BALANCE * np.square(fractions).sum()))

    def _cut(self, labels: Array) -> float:
        """Return the fraction of link strength between clusters, with short links stressed."""
        is_cut = labels[:, None] != labels[self._neighbours]
        return self._cut_strengths[is_cut].sum() / (self._cut_strengths.sum() or 1)

    def _escape(self, labels: Array, k: int) -> float:
        """Return the chance that a long random walk ends in another cluster, as a mean of all k."""
        # Past the limit, clusters share columns. Few of those that share one are neighbours.
        columns = labels % MAX_WALKED_CLUSTERS
        ends_in = np.eye(min(k, MAX_WALKED_CLUSTERS), dtype=np.float32)[columns]
        for _ in range(_WALK_STEPS):
            ends_in = self._transitions @ ends_in
        ends_in[np.arange(len(labels)), columns] = 0
        leaves = np.bincount(labels, self._degrees * ends_in.sum(axis=1), k)
        volumes = np.bincount(labels, self._degrees, k)
        return np.divide(leaves, volumes, out=np.ones(k), where=volumes > 0).mean()
