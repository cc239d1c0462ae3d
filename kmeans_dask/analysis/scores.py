"""Scores of a clustering.

A score over all the rows is a mergeable statistic: a reduction whose partial results, from chunks
or from whole files, add up to the exact result. To add one, write a `Statistic` whose `finish`
returns its entries for metrics.json, and list it in `SCORES`. The silhouette has no such form, so
it is computed on a sample.
"""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends import Array, Backend, ceil_div, frozen
from kmeans_dask.backends.reference.sums import ClusterSums, ExactSum
from kmeans_dask.engine.chunks import Chunk, apply_transforms, digest_of
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Partial, Reduction, Result, Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.io.resources import return_freed_memory, slices
from kmeans_dask.model import assigners
from kmeans_dask.model.assigners import Assigner, Costs, Labels, Metric, NearestCentre
from kmeans_dask.model.model import Model
from kmeans_dask.solvers import assignment, sample_sizes, sampling, statistics
from kmeans_dask.solvers.sampling import LowestByGroup, RowsByGroup, Sample

#: Entries of `scores` in metrics.json. Under "clusters" there may be entries for each cluster.
Scores = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Statistic(Reduction[Partial, Result]):
    """A reduction of labelled rows that depends only on the model's assigner.

    An incremental run stores its partial result for each file, so that must consist of arrays,
    numbers and records of those.
    """

    assigner: Assigner

    @property
    def key(self) -> Hashable:
        return self.assigner.digest

    def renumbered(self, partial: Partial, first_row: int) -> Partial:
        """Return a file's partial result with its row numbers, if any, counted from `first_row`."""
        return partial


class Distances(NamedTuple):
    """The weighted totals of the rows' distances to their clusters' centres, or to their means."""

    cost: ExactSum  #: The total cost of all rows. Measured from the centres, it is the inertia.
    by_cluster: ExactSum  #: Each cluster's total of the distances, not squared.


@dataclass(frozen=True, eq=False)
class SumDistances(Statistic[Distances, Distances], ChunkReduction[Distances, Distances]):
    """Sums the rows' distances to their centres in the model's metric.

    With `means`, it sums the Euclidean distances to those instead.
    """

    means: Array | None = None
    reusable = True

    @property
    def key(self) -> Hashable:
        return self.assigner.digest, digest_of(self.means)

    def compute(self, chunk: Chunk, workspace: Workspace) -> Distances:
        backend, labels = workspace.backend, Labels(self.assigner).of(chunk, workspace)
        if self.means is None:
            costs = Costs(self.assigner).of(chunk, workspace)
            distances = assigners.OwnDistances(self.assigner).of(chunk, workspace)
        else:
            costs = backend.own_costs(chunk.rows, self.means, labels)
            distances = np.sqrt(costs)
        k, cost = self.assigner.n_clusters, backend.total(chunk.weighted(costs))
        return Distances(cost, backend.totals_by_label(chunk.weighted(distances), labels, k))

    def merge(self, a: Distances, b: Distances) -> Distances:
        return Distances(a.cost + b.cost, a.by_cluster + b.by_cluster)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        estimate = assignment.centres_memory(self.assigner.n_clusters, workload)
        # An assessment runs two of these in one scan, and they share the centres and the labels.
        return estimate if self.means is None else MemoryEstimate(0)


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
        return assignment.centres_memory(self.assigner.n_clusters, inputs, n_limbs)


#: This many rows of each cluster are enough for a reader to give the cluster a title.
_TYPICAL_ROWS = 3


class TypicalRows(Statistic[RowsByGroup, list[Array]], LowestByGroup[list[Array]]):
    """Finds the numbers of the rows that are nearest to each cluster's centre."""

    def __init__(self, assigner: Assigner) -> None:
        super().__init__(assigner)
        self.quotas = np.full(assigner.n_clusters, _TYPICAL_ROWS)

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        labels = Labels(self.assigner).of(chunk, workspace)
        return np.arange(len(labels)), labels, Costs(self.assigner).of(chunk, workspace)

    def renumbered(self, partial: RowsByGroup, first_row: int) -> RowsByGroup:
        return partial._replace(indices=partial.indices + first_row)

    def finish(self, partial: RowsByGroup) -> list[Array]:
        ends = np.searchsorted(partial.groups, np.arange(1, self.assigner.n_clusters))
        return np.split(partial.indices, ends)


#: The largest contingency table that is kept. This many pairs of a cluster and a class take 29 MB.
_MOST_CLASS_PAIRS = 2**20
#: Merging this many pairs takes over 10 MB, which the allocator would keep for each thread.
_MANY_PAIRS = 2**17
#: A pair is four numbers, held in the table and in the three copies through which it is merged.
_BYTES_PER_PAIR = 130
#: The number of classes that a cluster usually contains, for the memory estimate.
_CLASSES_PER_CLUSTER = 4
#: The number of classes is not known in advance, so the memory plan cannot reserve room for many.
#: One thread merges at a time, and its copies then fit in what the plan leaves free.
_MERGING = threading.Lock()


class Contingency(NamedTuple):
    """A contingency table, as the number of rows for each pair of a cluster and a known label."""

    clusters: Array
    classes: Array
    counts: Array
    rows: Array  #: The number of each pair's first row, from which a label's text can be read.


class Agreement(Statistic[Contingency, Scores], ChunkReduction[Contingency, Scores]):
    """Compares the clusters with known labels, and finds each cluster's commonest known label.

    The mutual information is divided by the mean of the two entropies. Rows whose known label is
    NaN are left out, and if no row is left there are no scores.
    """

    def compute(self, chunk: Chunk, workspace: Workspace) -> Contingency:
        if chunk.reference is None:
            return Contingency(*np.empty((4, 0), np.int64))
        known = ~np.isnan(chunk.reference)
        labels = Labels(self.assigner).of(chunk, workspace)[known].astype(np.int64)
        classes, codes = np.unique(chunk.reference[known], return_inverse=True)
        pairs = labels * len(classes) + codes
        cells, first, counts = np.unique(pairs, return_index=True, return_counts=True)
        clusters, places = np.divmod(cells, max(len(classes), 1))
        rows = chunk.indices[known][first]
        return _within_limit(Contingency(clusters.astype(np.int32), classes[places], counts, rows))

    def renumbered(self, partial: Contingency, first_row: int) -> Contingency:
        return partial._replace(rows=partial.rows + first_row)

    def merge(self, a: Contingency, b: Contingency) -> Contingency:
        with _MERGING:
            both = Contingency(*statistics.add_counts(a, b))
            if len(both.counts) > _MANY_PAIRS:
                return_freed_memory()
        return _within_limit(both)

    def finish(self, partial: Contingency) -> Scores:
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
        order = np.lexsort((partial.rows, -partial.counts, partial.clusters))
        commonest = order[np.unique(partial.clusters[order], return_index=True)[1]]
        by_cluster = {
            int(partial.clusters[i]): {
                "n_known": n_known,
                "commonest_label_code": float(partial.classes[i]),
                "commonest_label_count": cells[i],
                "commonest_label_row": int(partial.rows[i]),
            }
            for i, n_known in zip(commonest, ours, strict=True)
        }
        return {
            "ari": 2 * (every * both - in_ours * in_theirs) / most if most else 1.0,
            "nmi": max(0.0, 2 - 2 * _entropy(cells) / apart) if apart else 1.0,
            "clusters": by_cluster,
        }

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_pairs = _CLASSES_PER_CLUSTER * self.assigner.n_clusters
        return MemoryEstimate(workload.threads * n_pairs * _BYTES_PER_PAIR)


def _within_limit(table: Contingency) -> Contingency:
    if len(table.counts) > _MOST_CLASS_PAIRS:
        raise DataError(
            f"The reference labels and the clusters form over {_MOST_CLASS_PAIRS:,} different "
            "pairs. Name labels of classes as `reference`, and not ids or measurements."
        )
    return table


def _pairs(sizes: list[int]) -> int:
    """Return the number of ordered pairs of rows that share a group, for groups of these sizes."""
    return sum(size * (size - 1) for size in sizes)


def _entropy(sizes: list[int]) -> float:
    total = sum(sizes)
    return -math.fsum(size / total * math.log(size / total) for size in sizes)


#: The statistics whose results are entries of `scores` in metrics.json.
SCORES: list[type[Statistic[Any, Any]]] = [Agreement]


def statistics_of(assigner: Assigner) -> list[Statistic[Any, Any]]:
    """Return the mergeable statistics of an assessment: distances, typical rows, then `SCORES`."""
    return [SumDistances(assigner), TypicalRows(assigner), *(score(assigner) for score in SCORES)]


#: Davies-Bouldin compares up to this many pairs of clusters at once (8 MB), but at least 16
#: clusters with all the others.
_MOST_PAIRS, _FEWEST_AT_ONCE = 2**20, 16
#: Pairs of clusters × features that take a few seconds. Past this work, Davies-Bouldin is the mean
#: over evenly spaced clusters, of which there are at least 256.
_MOST_WORK, _FEWEST_SCORED_CLUSTERS = 2**35, 256


def separation(
    within: float, distances: Array, means: Array, weights: Array, n_rows: int, backend: Backend
) -> dict[str, float | None]:
    """Return the Calinski-Harabasz and Davies-Bouldin scores.

    `within` is the total of the rows' squared distances to their clusters' means. `distances` and
    `weights` hold each cluster's total distance to its mean, and its total weight.

    A score that is undefined, as with only one cluster, is None.
    """
    used = weights > 0
    k, means, weights = int(used.sum()), means[used], weights[used]
    if not 1 < k < n_rows:
        return {"calinski_harabasz": None, "davies_bouldin": None}
    middle = np.average(means, axis=0, weights=weights)
    between = (weights * backend.costs(means, middle[None])[:, 0]).sum()
    variance_ratio = float(between * (n_rows - k) / (within * (k - 1))) if within else None
    radii = distances[used] / weights
    worst, step = [], max(_FEWEST_AT_ONCE, _MOST_PAIRS // k)
    stride = min(ceil_div(k * means.size, _MOST_WORK), ceil_div(k, _FEWEST_SCORED_CLUSTERS))
    scored = np.arange(0, k, stride)
    for here in np.split(scored, range(step, len(scored), step)):
        apart = np.sqrt(backend.costs(means, means[here]).T)
        ratios = (radii[here, None] + radii) / np.where(apart > 0, apart, np.inf)
        worst.append(ratios.max(axis=1))
    davies_bouldin = float(np.concatenate(worst).mean())
    return {"calinski_harabasz": variance_ratio, "davies_bouldin": davies_bouldin}


class PairedSample(NamedTuple):
    """The rows of the sample for scores, at three stages of their transforms."""

    stored: Sample  #: With their missing values, and with codes for categories.
    inputs: Sample  #: Imputed and one-hot encoded, and so in the units of the centres.
    features: Sample


def sample_of(points: Points, k: int, seed: int) -> PairedSample:
    """Return the sample for the silhouette, for matching clusters and for plots.

    Points that stay open draw it only once.
    """
    stored = sampling.draw(points.raw, sampling.score_draw(points.raw, k, seed))
    usable, features = stored.after_transforms(points.transforms, points.backend)
    stored = stored if usable.all() else stored.take(usable)
    encoded = apply_transforms(points.encoded.transforms, stored.rows, points.backend)
    return PairedSample(stored, stored._replace(rows=encoded), features)


#: Scored rows × sampled rows × features that take about a second. Past this work, the silhouette is
#: the mean over fewer rows, of which there are at least 512.
_SILHOUETTE_WORK, _FEWEST_SCORED_ROWS = 2**31, 512
#: This many rows are scored at once. Their distances to the largest sample take 10 MB.
_SILHOUETTE_BLOCK = 64


def silhouettes(
    sample: Sample, metric: Metric, labellings: list[Array], backend: Backend
) -> list[float | None]:
    """Return the mean silhouette of each labelling of the sample, from one set of distances.

    It is None for a labelling with only one cluster. Of a large sample, only the first rows are
    scored.
    """
    (n, d), weights = sample.rows.shape, sample.weights
    scored = min(n, max(_FEWEST_SCORED_ROWS, _SILHOUETTE_WORK // (n * (d + 16))))
    cluster_weights = [np.bincount(labels, weights) for labels in labellings]
    totals = np.zeros(len(labellings))
    for here in slices(slice(0, scored), _SILHOUETTE_BLOCK):
        distances = NearestCentre(sample.rows[here], metric).distances(sample.rows, backend)
        for i, (labels, by_cluster) in enumerate(zip(labellings, cluster_weights, strict=True)):
            sums = backend.sample_sums(distances, weights, labels, len(by_cluster))
            scores = _row_silhouettes(sums, by_cluster, labels[here], weights[here])
            totals[i] += (scores * weights[here]).sum()
    pairs = zip(totals / weights[:scored].sum(), cluster_weights, strict=True)
    return [float(mean) if np.count_nonzero(by_cluster) > 1 else None for mean, by_cluster in pairs]


def _row_silhouettes(sums: Array, cluster_weights: Array, labels: Array, weights: Array) -> Array:
    """Return each row's silhouette, which is 0 for a row that is alone in its cluster.

    `sums[c, i]` is the weighted sum of the distances from row i to the rows of cluster c.

    `cluster_weights` has each cluster's total weight, and `weights` the rows' own weights.
    """
    own, companions = (labels, np.arange(len(labels))), cluster_weights[labels] - weights
    with np.errstate(invalid="ignore", divide="ignore"):
        inside, to_others = sums[own] / companions, sums / cluster_weights[:, None]
        to_others[own] = to_others[cluster_weights == 0] = np.inf
        outside = to_others.min(axis=0)
        scores = (outside - inside) / np.maximum(inside, outside)
    return np.where(np.isfinite(scores) & (companions > 0), scores, 0)


def sample_silhouette(
    sample: Sample, metric: Metric, labels: Array, k: int, n_rows: int, backend: Backend
) -> dict[str, float | None]:
    """Return the silhouette of a labelled sample, and the sample's size, for metrics.json.

    `n_rows` is the number of usable rows in the whole input. The silhouette is None if the sample
    has under two rows for each of the k clusters, unless it is the whole input.
    """
    # In a sample with too few rows for each cluster, most rows are alone and would score 0.
    is_enough = len(labels) >= min(2 * k, n_rows)
    silhouette = silhouettes(sample, metric, [labels], backend)[0] if is_enough else None
    return {"silhouette": silhouette, "silhouette_sample_rows": len(labels)}


#: A sample goes through a kernel in blocks of this many features (8 MB).
_KERNEL_BLOCK_VALUES = 2**20


def input_scores(raw: Points, model: Model, n_rows: int, seed: int) -> tuple[Scores, Array]:
    """Return a kernel model's scores on the rows before its kernel, and its clusters' radii there.

    A kernel's features are made to set its clusters apart, so scores on those features run high.
    The cache holds the features and not the rows, so these scores come from a sample. `n_rows` is
    the number of usable rows in the whole input, with which Calinski-Harabasz grows.
    """
    k, backend = model.n_clusters, raw.backend
    drawn = sampling.draw(raw, sampling.input_draw(raw, k, seed))
    _, sample = drawn.after_transforms(model.before_kernel.transforms, backend)
    labels = np.full(len(sample.rows), -1, np.int32)  # -1 marks rows that the kernel cannot map.
    for here in slices(slice(0, len(labels)), max(1, _KERNEL_BLOCK_VALUES // model.width)):
        usable, features = sample.take(here).after_transforms(model.transforms[-1:], backend)
        labels[here][usable] = model.assigner.labels(features.rows, backend)
    sample, labels = sample.take(labels >= 0), labels[labels >= 0]
    means = sample.means(labels, np.zeros((k, sample.rows.shape[1])), backend)
    squares = backend.own_costs(sample.rows, means, labels)
    within = float(backend.total(sample.weights * squares))
    distances = np.bincount(labels, sample.weights * np.sqrt(squares), k)
    weights = np.bincount(labels, sample.weights, k)
    scores = separation(within, distances, means, weights, n_rows, backend)
    few, metric = slice(sample_sizes.score_rows(k, raw.n_features)), assigners.EUCLIDEAN
    silhouette = sample_silhouette(sample.take(few), metric, labels[few], k, n_rows, backend)
    cut_ratio = _cut_ratio(sample.rows[:_GRAPH_ROWS], labels[:_GRAPH_ROWS], k, backend)
    others = {"cut_ratio": cut_ratio, "sample_rows": len(labels)}
    return scores | silhouette | others, distances / np.where(weights > 0, weights, 1)


#: The rows and neighbours of the graph for `_cut_ratio`, which takes under a second to build. Ten
#: random partitions give the ratio to about a tenth.
_GRAPH_ROWS, _GRAPH_NEIGHBOURS, _RANDOM_PARTITIONS = 4096, 10, 10


def _cut_ratio(rows: Array, labels: Array, k: int, backend: Backend) -> float | None:
    """Return how many pairs of neighbours `labels` separates, relative to a random partition.

    It is near 0 for clusters of any shape that gaps separate. A random partition gives each row to
    the nearest of k random rows. The ratio is None if those separate no neighbours.
    """
    rows, first = np.unique(rows.astype(np.float64), axis=0, return_index=True)  # No copies.
    index, labels = backend.centre_index(rows), labels[first]
    neighbours, _ = index.nearest_few(rows, min(_GRAPH_NEIGHBOURS + 1, len(rows)))
    draws = np.random.default_rng(0).integers(len(rows), size=(_RANDOM_PARTITIONS, k))
    others = [backend.centre_index(rows[draw]).nearest(rows) for draw in draws]
    ours, *theirs = ((cells[neighbours] != cells[:, None]).sum() for cells in (labels, *others))
    return float(ours / np.mean(theirs)) if any(theirs) else None
