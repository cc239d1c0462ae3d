"""Agreement with known labels, from a table of counts that adds over chunks."""

import math
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.data.cgroups import return_freed_memory
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace

#: So many pairs take 21 MB.
_MOST_PAIRS = 2**20
#: Merging so many takes over 10 MB, which the allocator would otherwise keep for each thread.
_MANY_PAIRS = 2**17
#: Three numbers, in a table and in the three copies through which it is merged.
_BYTES_PER_PAIR = 100
#: Classes that a cluster usually meets.
_CLASSES_PER_CLUSTER = 4
#: The number of classes is not known in advance, so the plan cannot set room aside for many. One
#: thread merges at a time, and the copies then fit in what the plan leaves free.
_MERGING = threading.Lock()


class Contingency(NamedTuple):
    """The number of rows for each pair of a cluster and a known label that has any."""

    clusters: Array
    classes: Array
    counts: Array


@dataclass(frozen=True, eq=False)
class Agreement(ChunkPass[Contingency, dict[str, float]]):
    """The adjusted Rand index, and mutual information over the mean of the two entropies.

    Rows whose known label is NaN are left out. With none left, there are no scores.
    """

    assigner: Assigner

    def compute(self, chunk: Chunk, workspace: Workspace) -> Contingency:
        if chunk.reference is None:
            return Contingency(*np.empty((3, 0), np.int64))
        known = ~np.isnan(chunk.reference)
        labels = Labels(self.assigner).of(chunk, workspace)[known].astype(np.int64)
        classes, codes = np.unique(chunk.reference[known], return_inverse=True)
        cells, counts = np.unique(labels * len(classes) + codes, return_counts=True)
        clusters, places = np.divmod(cells, max(len(classes), 1))
        return _checked(Contingency(clusters.astype(np.int32), classes[places], counts))

    def merge(self, a: Contingency, b: Contingency) -> Contingency:
        with _MERGING:
            both = _added(a, b)
            if len(both.counts) > _MANY_PAIRS:
                return_freed_memory()
        return _checked(both)

    def finish(self, partial: Contingency) -> dict[str, float]:
        if not len(partial.counts):
            return {}
        cells = partial.counts.astype(np.int64).tolist()
        ours, theirs = (
            np.bincount(np.unique(groups, return_inverse=True)[1], cells).astype(np.int64).tolist()
            for groups in (partial.clusters, partial.classes)
        )
        both, in_ours, in_theirs, every = map(_pairs, (cells, ours, theirs, [sum(cells)]))
        most = every * (in_ours + in_theirs) - 2 * in_ours * in_theirs
        apart = _entropy(ours) + _entropy(theirs)
        return {
            "ari": 2 * (every * both - in_ours * in_theirs) / most if most else 1.0,
            "nmi": max(0.0, 2 - 2 * _entropy(cells) / apart) if apart else 1.0,
        }

    def need(self, load: Load) -> Need:
        n_pairs = _CLASSES_PER_CLUSTER * self.assigner.n_clusters
        return Need(load.threads * n_pairs * _BYTES_PER_PAIR)


def _added(a: Contingency, b: Contingency) -> Contingency:
    clusters, classes, counts = map(np.concatenate, zip(a, b, strict=True))
    order = np.lexsort((classes, clusters))
    for column in (clusters, classes, counts):
        column[:] = column[order]
    del order
    is_first = np.ones(len(counts), bool)
    is_first[1:] = (clusters[1:] != clusters[:-1]) | (classes[1:] != classes[:-1])
    counts = np.add.reduceat(counts, np.flatnonzero(is_first))
    return Contingency(clusters[is_first], classes[is_first], counts)


def _checked(pairs: Contingency) -> Contingency:
    if len(pairs.counts) > _MOST_PAIRS:
        raise DataError(
            f"The reference labels and the clusters form over {_MOST_PAIRS:,} different pairs. "
            "Name labels of classes as `reference`, and not ids or measurements."
        )
    return pairs


def _pairs(counts: list[int]) -> int:
    """Ordered pairs of rows that share a group."""
    return sum(count * (count - 1) for count in counts)


def _entropy(sizes: list[int]) -> float:
    total = sum(sizes)
    return -math.fsum(size / total * math.log(size / total) for size in sizes)
