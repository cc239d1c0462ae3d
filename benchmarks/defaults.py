"""Default settings on both sides: seconds against error, with a label for every row."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contenders import Array
from benchmarks.embeddings import embeddings
from benchmarks.harness import timed
from benchmarks.workloads import Rows, gaussians, photo_patches

WORKLOADS: dict[str, Callable[[], tuple[Rows, int]]] = {
    "sentences, 20,000 × 384, k = 32": lambda: (embeddings("sentences")[:20_000], 32),
    "sentences, 100,000 × 384, k = 256": lambda: (embeddings("sentences"), 256),
    "tokens, 250,000 × 384, k = 1,000": lambda: (embeddings("tokens")[:250_000], 1000),
    "tokens, 200,000 × 384, k = 4,096": lambda: (embeddings("tokens")[:200_000], 4096),
    "patches, 532,000 × 192, k = 256": lambda: (photo_patches(532_000, 8), 256),
    "patches, 200,000 × 48, k = 16,384": lambda: (photo_patches(200_000, 4), 16_384),
    "pixels, 4,000,000 × 3, k = 8": lambda: (photo_patches(4_000_000, 1), 8),
    "pixels, 500,000 × 3, k = 256": lambda: (photo_patches(500_000, 1), 256),
    "table, 200,000 × 20, k = 100": lambda: (gaussians(200_000, 20, 300, 1.5), 100),
    "table, 8,000,000 × 28, k = 56": lambda: (gaussians(8_000_000, 28, 112, 1.0), 56),
}
#: Centres, and a label for every row.
Result = tuple[Array, Array]


def _ours(name: str, rows: Array, k: int, **settings: Any) -> Result:
    import kmeans_dask

    model = getattr(kmeans_dask, name)(k, **settings).fit(rows)
    return model.cluster_centers_, model.labels_


def _scikit_learn(name: str, rows: Array, k: int) -> Result:
    import sklearn.cluster

    model = getattr(sklearn.cluster, name)(k, random_state=0).fit(rows)
    return model.cluster_centers_, model.labels_


def _faiss(rows: Array, k: int) -> Result:
    from faiss import Kmeans

    model = Kmeans(rows.shape[1], k, min_points_per_centroid=1)  # That only silences a warning.
    model.train(rows)
    return model.centroids, model.assign(rows)[1]


def _superkmeans(rows: Array, k: int, hierarchical: bool) -> Result:
    from superkmeans import SuperKMeans

    model = SuperKMeans(k, rows.shape[1], hierarchical=hierarchical)
    centres = model.train(rows)
    return centres, model.assign_training_points(rows, centres)


CONTENDERS: dict[str, Callable[[Array, int], Result]] = {
    "KMeans": functools.partial(_ours, "KMeans"),
    "sample_size=auto": functools.partial(_ours, "KMeans", sample_size="auto"),
    "0.2.0": functools.partial(_ours, "KMeans"),
    "FAISS": _faiss,
    "SuperKMeans, flat": functools.partial(_superkmeans, hierarchical=False),
    "SuperKMeans, hierarchical": functools.partial(_superkmeans, hierarchical=True),
    "scikit-learn": functools.partial(_scikit_learn, "KMeans"),
    "scikit-learn, mini-batches": functools.partial(_scikit_learn, "MiniBatchKMeans"),
}


def error_of(rows: Array, centres: Array, labels: Array) -> float:
    """The mean squared distance from a row to the centre that its label names, in float64."""
    blocks = (slice(start, start + 8192) for start in range(0, len(rows), 8192))
    centres = np.asarray(centres, float)
    return sum(np.square(rows[here] - centres[labels[here]]).sum() for here in blocks) / len(rows)


def measure(contender: str, workload: str) -> tuple[float, float]:
    """The median seconds and the error, after a warm-up."""
    (rows, k), fit = WORKLOADS[workload](), CONTENDERS[contender]
    fit(rows[:20_000], min(k, 300))
    seconds, result = timed(lambda: fit(rows, k))
    return seconds, error_of(rows, *result)
