"""Agreement with known labels, from a table of counts that adds over chunks."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace

#: Rows for each (cluster, known label).
Contingency = Counter[tuple[int, float]]
#: As Python's objects, so many take about 200 MB.
_MOST_PAIRS = 2**20
#: A key of two numbers and its count, in a table and in the one that it merges into.
_BYTES_PER_PAIR = 400
#: Classes that a cluster usually meets.
_CLASSES_PER_CLUSTER = 4


@dataclass(frozen=True, eq=False)
class Agreement(ChunkPass[Contingency, dict[str, float]]):
    """The adjusted Rand index, and mutual information over the mean of the two entropies.

    Rows whose known label is NaN are left out. With none left, there are no scores.
    """

    assigner: Assigner

    def compute(self, chunk: Chunk, workspace: Workspace) -> Contingency:
        if chunk.reference is None:
            return Counter()
        known = ~np.isnan(chunk.reference)
        labels = Labels(self.assigner).of(chunk, workspace)[known].astype(np.int64)
        classes, codes = np.unique(chunk.reference[known], return_inverse=True)
        cells, counts = np.unique(labels * len(classes) + codes, return_counts=True)
        clusters, places = np.divmod(cells, max(len(classes), 1))
        keys = zip(clusters.tolist(), classes[places].tolist(), strict=True)
        return _checked(Counter(dict(zip(keys, counts.tolist(), strict=True))))

    def merge(self, a: Contingency, b: Contingency) -> Contingency:
        return _checked(a + b)

    def finish(self, partial: Contingency) -> dict[str, float]:
        if not partial:
            return {}
        ours, theirs = Counter[int](), Counter[float]()
        for (cluster, known), count in partial.items():
            ours[cluster] += count
            theirs[known] += count
        both, in_ours, in_theirs = (_pairs(t.values()) for t in (partial, ours, theirs))
        every = _pairs([partial.total()])
        most = every * (in_ours + in_theirs) - 2 * in_ours * in_theirs
        apart = _entropy(ours.values()) + _entropy(theirs.values())
        return {
            "ari": 2 * (every * both - in_ours * in_theirs) / most if most else 1.0,
            "nmi": max(0.0, 2 - 2 * _entropy(partial.values()) / apart) if apart else 1.0,
        }

    def need(self, load: Load) -> Need:
        n_pairs = _CLASSES_PER_CLUSTER * self.assigner.n_clusters
        return Need(load.threads * n_pairs * _BYTES_PER_PAIR)


def _checked(pairs: Contingency) -> Contingency:
    if len(pairs) > _MOST_PAIRS:
        raise DataError(
            f"The reference labels and the clusters form over {_MOST_PAIRS:,} different pairs. "
            "Name labels of classes as `reference`, and not ids or measurements."
        )
    return pairs


def _pairs(counts: Iterable[int]) -> int:
    """Ordered pairs of rows that share a group."""
    return sum(count * (count - 1) for count in counts)


def _entropy(counts: Iterable[int]) -> float:
    sizes = list(counts)
    total = sum(sizes)
    return -math.fsum(size / total * math.log(size / total) for size in sizes)
