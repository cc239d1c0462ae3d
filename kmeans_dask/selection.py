"""Choosing the number of clusters."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.algorithms.breathing import breathe, thin
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.algorithms.outcomes import of_chunk
from kmeans_dask.algorithms.summary import greedy_centres, summarise
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.estimators.kernel_kmeans import KernelKMeans
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.metrics.sample import sample_of
from kmeans_dask.metrics.silhouette import silhouettes
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.draws import derive

#: Each candidate's share of the work that one fit spends on its start.
_EFFORT = 1 / 4


@dataclass(frozen=True)
class Choice:
    """What `choose_k` found."""

    n_clusters: int
    criterion: str  #: The score that was highest there: "silhouette" or "eigengap".
    table: list[dict[str, Any]]  #: For each candidate, `n_clusters` and its scores.


def choose_k(
    X: Any,
    candidates: Iterable[int] | None = None,
    *,
    sample_weight: Any = None,
    estimator: Clusterer | None = None,
    **settings: Any,
) -> Choice:
    """Score each candidate k, by default 2 to 20. All share one sample and one pass.

    `settings` are those of `KMeans` or, with `kernel`, of `KernelKMeans`. Or give an `estimator`.
    """
    kind = KernelKMeans if settings.get("kernel") else KMeans
    model = (kind() if estimator is None else clone(estimator)).set_params(**settings)
    with model._open(X, sample_weight) as raw:
        if candidates is None:
            most = min(defaults.MOST_AUTO_CLUSTERS, profile(raw).n_rows // 2)
            candidates = range(2, most + 1) or [1]
        ks = sorted({checks.whole("Each candidate", k) for k in candidates})
        if not 0 < len(ks) <= defaults.MOST_CANDIDATES:
            raise SettingError(f"Give 1 to {defaults.MOST_CANDIDATES} candidates, not {len(ks)}.")
        model.set_params(n_clusters=ks[-1], init="auto").check(raw)
        seed, points = checks.seed_of(model.random_state), model._scaled(raw)
        if isinstance(model, KernelKMeans) and model.kernel == "adaptive":
            # Each k has features of its own, so scores in them cannot be compared.
            gaps = model._graph(points, seed).eigengaps(ks[-1])
            criterion = "eigengap"
            table = [{"n_clusters": k, "eigengap": float(gaps[k - 1])} for k in ks]
        else:
            criterion = "silhouette"
            table = _scores(model._features(points, seed), model._geometry(), ks, seed)
    best = max(table, key=lambda row: -np.inf if row[criterion] is None else row[criterion])
    return Choice(int(best["n_clusters"]), criterion, table)


def _inertias(geometry: Geometry, books: list[Codebook], chunk: Chunk) -> Array:
    return np.array([of_chunk(geometry, book, False, chunk)[0][0] for book in books])


def _scores(points: Points, geometry: Geometry, ks: list[int], seed: int) -> list[dict[str, Any]]:
    summary = summarise(points, geometry, ks[-1], derive(seed, "choice"))
    centres = greedy_centres(summary, geometry, ks[-1], derive(seed, "greedy"))
    books: list[Codebook] = []
    for k in reversed(ks):  # Each starts from the best centres of the one above.
        warm = k < len(centres) <= 2 * k
        start = thin(summary, geometry, centres, k)
        centres = breathe(summary, geometry, start, derive(seed, "breathe", k), _EFFORT, warm)
        books.insert(0, Codebook(centres))
    inertias = points.map_reduce(functools.partial(_inertias, geometry, books), operator.add)
    _, sample = sample_of(points, ks[-1], seed)
    scores = silhouettes(sample, geometry, [geometry.assign(book, sample.rows) for book in books])
    return [
        {"n_clusters": k, "inertia": float(inertia), "silhouette": score}
        for k, inertia, score in zip(ks, inertias, scores, strict=True)
    ]
