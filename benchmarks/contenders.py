"""Each library's fit from given centres. All return (centres, iterations), and compute labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Fit = tuple[Array, int]


def _estimator(cls: Any, rows: Any, start: Array, iterations: int, **options: Any) -> Fit:
    model = cls(len(start), init=start, n_init=1, max_iter=iterations, tol=0, **options).fit(rows)
    np.asarray(model.labels_)
    return model.cluster_centers_, model.n_iter_


def ours(rows: Any, start: Array, iterations: int) -> Fit:
    from kmeans_dask import KMeans

    return _estimator(KMeans, rows, start, iterations)


def lloyd(rows: Array, start: Array, iterations: int) -> Fit:
    from sklearn.cluster import KMeans

    return _estimator(KMeans, rows, start, iterations)


def elkan(rows: Array, start: Array, iterations: int) -> Fit:
    from sklearn.cluster import KMeans

    return _estimator(KMeans, rows, start, iterations, algorithm="elkan")


def onedal(rows: Array, start: Array, iterations: int) -> Fit:
    from sklearnex.cluster import KMeans

    return _estimator(KMeans, rows, start, iterations)


def faiss(rows: Array, start: Array, iterations: int) -> Fit:
    from faiss import Kmeans

    every_row = {"max_points_per_centroid": len(rows), "min_points_per_centroid": 1}
    model = Kmeans(rows.shape[1], len(start), niter=iterations, **every_row)
    model.train(rows, init_centroids=start)
    model.assign(rows)
    return model.centroids, iterations


def dask_ml(rows: Any, start: Array, iterations: int) -> Fit:
    from dask_ml.cluster import KMeans

    return _estimator(KMeans, rows, start, iterations)


def superkmeans(rows: Array, start: Array, iterations: int) -> Fit:
    """It prunes approximately and picks its own start."""
    from superkmeans import SuperKMeans

    every_row = {"sampling_fraction": 1.0, "max_points_per_cluster": len(rows)}
    model = SuperKMeans(
        *start.shape, hierarchical=False, iters=iterations, early_termination=False, **every_row
    )
    centres = model.train(rows)
    model.assign(rows, centres)
    return centres, iterations


Contender = Callable[[Any, Array, int], Fit]
EXACT_PEERS: dict[str, Contender] = {
    "scikit-learn Lloyd": lloyd,
    "scikit-learn Elkan": elkan,
    "FAISS": faiss,
    "oneDAL": onedal,
}
OTHERS: dict[str, Contender] = {"dask-ml": dask_ml, "SuperKMeans": superkmeans}
