"""The one sample behind the silhouette, the matching of clusters and the plots.

The silhouette, on a sample of bounded size.

Scores over every row. They start from the clusters' means, which a fit's last read leaves.

Agreement with known labels, from a table of counts that adds over chunks.

A pass that finds each cluster's most typical rows: those nearest to its centre.

A kernel model's scores on the rows before its kernel.

A kernel's features are made to set its clusters apart, so scores in them flatter it. Caches hold
the features and not the rows, so these scores come from a sample, which needs no read of its own.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive
from kmeans_dask.backends.reference.sums import ExactSum
from kmeans_dask.engine.chunks import Chunk, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import View
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.io.resources import return_freed_memory
from kmeans_dask.model.assigners import (
    EUCLIDEAN,
    Assigner,
    Costs,
    Labels,
    Metric,
    NearestCentre,
    OwnDistances,
)
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import centres_memory
from kmeans_dask.solvers.sampling import Draw, Entries, LowestByGroup, Sample, draw

#: A mean silhouette of 4,096 rows is good to about 0.01. Its cost grows with their square.
_FEWEST_ROWS, _MOST_ROWS, _ROWS_PER_CLUSTER = 4096, 20_000, 20
#: Wide rows get fewer, to stay within 64 MB as features, but enough to meet every cluster.
_MOST_VALUES, _FEWEST_WIDE_ROWS = 2**23, 256


class PairedSample(NamedTuple):
    """The same rows three times."""

    stored: Sample  #: With their gaps, and codes for categories.
    inputs: Sample  #: Encoded, and so in the units of the centres.
    features: Sample


def score_rows(k: int, n_features: int) -> int:
    wanted = min(max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * k), _MOST_ROWS)
    return min(wanted, max(_MOST_VALUES // n_features, _FEWEST_WIDE_ROWS, 2 * k))


def sample_seed(seed: int) -> int:
    return derive(seed, "scores")


def score_draw(raw: View, k: int, seed: int) -> Draw:
    size = score_rows(k, raw.n_features)
    return Draw.uniform(raw, size, sample_seed(seed), reusable=True)


def sample_of(view: View, k: int, seed: int) -> PairedSample:
    """Open points draw it only once."""
    stored = draw(view.raw, score_draw(view.raw, k, seed))
    usable, features = stored.images(view.transforms, view.backend)
    stored = stored if usable.all() else stored.take(usable)
    inputs = stored._replace(
        rows=apply_transforms(view.encoded.transforms, stored.rows, view.backend)
    )
    return PairedSample(stored, inputs, features)


#: Scored rows × sampled rows × features. Past this second of work, fewer rows are scored.
_WORK, _FEWEST_SCORED_ROWS = 2**31, 512
#: Rows scored at once. Their distances to the largest sample take 10 MB.
_BLOCK = 64


def silhouettes(
    sample: Sample, metric: Metric, labellings: list[Array], backend: Backend
) -> list[float | None]:
    """One score for each labelling of the sample. They share its distances."""
    (n, d), weights = sample.rows.shape, sample.weights
    scored = min(n, max(_FEWEST_SCORED_ROWS, _WORK // (n * (d + 16))))
    masses = [np.bincount(labels, weights) for labels in labellings]
    totals = np.zeros(len(labellings))
    for start in range(0, scored, _BLOCK):
        here = slice(start, min(start + _BLOCK, scored))
        scored_rows = NearestCentre(sample.rows[here], metric)
        distances = scored_rows.distances(sample.rows, backend)
        for i, (labels, mass) in enumerate(zip(labellings, masses, strict=True)):
            sums = backend.sample_sums(distances, weights, labels, len(mass))
            totals[i] += (_scores(sums, mass, labels[here], weights[here]) * weights[here]).sum()
    means = totals / weights[:scored].sum()
    return [
        float(mean) if np.count_nonzero(mass) > 1 else None
        for mean, mass in zip(means, masses, strict=True)
    ]


def sample_silhouette(
    sample: Sample, metric: Metric, labels: Array, k: int, n_rows: int, backend: Backend
) -> dict[str, float | None]:
    """As metrics.json holds it. The sample is from `n_rows` rows."""
    silhouette = None
    # In a sample with too few rows for each cluster, most are alone and would score 0.
    if len(labels) >= min(2 * k, n_rows):
        [silhouette] = silhouettes(sample, metric, [labels], backend)
    return {"silhouette": silhouette, "silhouette_sample_rows": len(labels)}


def _scores(sums: Array, mass: Array, labels: Array, weights: Array) -> Array:
    """`sums` is (clusters, rows). A row that is alone in its cluster scores 0."""
    own, companions = (labels, np.arange(len(labels))), mass[labels] - weights
    with np.errstate(invalid="ignore", divide="ignore"):
        inside, to_others = sums[own] / companions, sums / mass[:, None]
        to_others[own] = to_others[mass == 0] = np.inf
        outside = to_others.min(axis=0)
        scores = (outside - inside) / np.maximum(inside, outside)
    return np.where(np.isfinite(scores) & (companions > 0), scores, 0)


#: Pairs of clusters that are compared at once: 8 MB.
_MOST_PAIRS, _FEWEST_AT_ONCE = 2**20, 16
#: Pairs × features: a few seconds. Past this, Davies-Bouldin is a mean over some of the clusters.
_MOST_WORK, _FEWEST_SCORED_CLUSTERS = 2**35, 256


class Spreads(NamedTuple):
    """Weighted totals. The first two are in the model's own metric, and the others Euclidean."""

    inertia: ExactSum
    distances: ExactSum  #: By cluster, to its centre.
    squares_about_means: ExactSum
    distances_to_means: ExactSum  #: By cluster.


@dataclass(frozen=True, eq=False)
class SumSpreads(ChunkReduction[Spreads, Spreads]):
    assigner: Assigner
    means: Array

    def compute(self, chunk: Chunk, workspace: Workspace) -> Spreads:
        backend, k = workspace.backend, self.assigner.n_clusters
        labels = Labels(self.assigner).of(chunk, workspace)
        distances = OwnDistances(self.assigner).of(chunk, workspace)
        squares = backend.own_costs(chunk.rows, self.means, labels)
        return Spreads(
            backend.total(chunk.weighted(Costs(self.assigner).of(chunk, workspace))),
            backend.totals_by_label(chunk.weighted(distances), labels, k),
            backend.total(chunk.weighted(squares)),
            backend.totals_by_label(chunk.weighted(np.sqrt(squares)), labels, k),
        )

    def merge(self, a: Spreads, b: Spreads) -> Spreads:
        return Spreads(*(ours + theirs for ours, theirs in zip(a, b, strict=True)))

    def finish(self, partial: Spreads) -> Spreads:
        return partial

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return centres_memory(self.assigner.n_clusters, load)


def separation(
    within: float, distances: Array, means: Array, weights: Array, n_rows: int, backend: Backend
) -> dict[str, float | None]:
    """Calinski-Harabasz and Davies-Bouldin.

    `within` totals the rows' squared distances to their means, and `distances` each cluster's.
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
    for start in range(0, len(scored), step):
        here = scored[start : start + step]
        gaps = np.sqrt(backend.costs(means, means[here]).T)
        ratios = (radii[here, None] + radii) / np.where(gaps > 0, gaps, np.inf)
        worst.append(ratios.max(axis=1))
    return {
        "calinski_harabasz": variance_ratio,
        "davies_bouldin": float(np.concatenate(worst).mean()),
    }


#: So many pairs take 21 MB.
_MOST_CLASS_PAIRS = 2**20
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
class Agreement(ChunkReduction[Contingency, dict[str, float]]):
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

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        n_pairs = _CLASSES_PER_CLUSTER * self.assigner.n_clusters
        return MemoryEstimate(load.threads * n_pairs * _BYTES_PER_PAIR)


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
    if len(pairs.counts) > _MOST_CLASS_PAIRS:
        raise DataError(
            f"The reference labels and the clusters form over {_MOST_CLASS_PAIRS:,} different "
            "pairs. Name labels of classes as `reference`, and not ids or measurements."
        )
    return pairs


def _pairs(counts: list[int]) -> int:
    """Ordered pairs of rows that share a group."""
    return sum(count * (count - 1) for count in counts)


def _entropy(sizes: list[int]) -> float:
    total = sum(sizes)
    return -math.fsum(size / total * math.log(size / total) for size in sizes)


#: Enough to give a cluster a title by.
_TYPICAL_ROWS = 3


class TypicalRows(LowestByGroup[list[Array]]):
    def __init__(self, assigner: Assigner) -> None:
        self.assigner = assigner
        self.quotas = np.full(assigner.n_clusters, _TYPICAL_ROWS)

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        labels = Labels(self.assigner).of(chunk, workspace)
        return np.arange(len(labels)), labels, Costs(self.assigner).of(chunk, workspace)

    def finish(self, partial: Entries) -> list[Array]:
        ends = np.searchsorted(partial.groups, np.arange(1, self.assigner.n_clusters))
        return np.split(partial.indices, ends)


#: So many rows give a mean square to within 1%. Wide rows get fewer, to stay within 8 MB.
_MOST_INPUT_ROWS, _MOST_INPUT_VALUES = 2**16, 2**20
#: Features that are held at once: 8 MB.
_BLOCK_VALUES = 2**20


def input_rows(k: int, n_features: int) -> int:
    return max(score_rows(k, n_features), min(_MOST_INPUT_ROWS, _MOST_INPUT_VALUES // n_features))


def input_draw(raw: View, k: int, seed: int) -> Draw:
    """It begins with the rows of the sample for scores."""
    size = input_rows(k, raw.n_features)
    return Draw.uniform(raw, size, sample_seed(seed), reusable=True)


def input_scores(raw: View, model: Model, n_rows: int, seed: int) -> dict[str, Any]:
    """`n_rows` counts all the usable rows, with which Calinski-Harabasz grows."""
    k, backend = model.n_clusters, raw.backend
    _, sample = draw(raw, input_draw(raw, k, seed)).images(model.transforms[:-1], backend)
    labels = _labels(sample, model, backend)
    sample, labels = sample.take(labels >= 0), labels[labels >= 0]
    means = sample.means(labels, np.zeros((k, sample.rows.shape[1])), backend)
    squares = backend.own_costs(sample.rows, means, labels)
    scores = separation(
        float(backend.total(sample.weights * squares)),
        np.bincount(labels, sample.weights * np.sqrt(squares), k),
        means,
        np.bincount(labels, sample.weights, k),
        n_rows,
        backend,
    )
    few = slice(score_rows(k, raw.n_features))
    silhouette = sample_silhouette(sample.take(few), EUCLIDEAN, labels[few], k, n_rows, backend)
    return scores | silhouette | {"sample_rows": len(labels)}


def _labels(sample: Sample, model: Model, backend: Backend) -> Array:
    """-1 for a row that the kernel cannot map."""
    labels = np.full(len(sample.rows), -1, np.int32)
    step = max(1, _BLOCK_VALUES // model.width)
    for start in range(0, len(labels), step):
        here = slice(start, start + step)
        usable, features = sample.take(here).images(model.transforms[-1:], backend)
        labels[here][usable] = model.assigner.labels(features.rows, backend)
    return labels
