"""The `warm` command: small fits that between them compile all the vector code."""

import dask
import numpy as np
import scipy.sparse

import kmeans_dask
from kmeans_dask.backends import backend_named, cache_folder
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.stages.load import SilentListener


def warm_cache() -> str:
    """Fill the cache of compiled code, and return its folder."""
    if (folder := cache_folder()) is None:
        raise JobError("No folder for compiled code can be written. Set NUMBA_CACHE_DIR to one.")
    rows = np.random.default_rng(0).random((3000, 128))
    prepare = kmeans_dask.Prepare(log=[0], pca=3)
    with dask.config.set({"kmeans-dask.device": "cpu"}):
        points = kmeans_dask.open_points(rows, listener=SilentListener())  # Random rows.
        for estimator in (
            kmeans_dask.KMeans(4, metric="manhattan", scale="standard", prepare=prepare),
            kmeans_dask.HierarchicalKMeans(64, branching=4),
            kmeans_dask.BalancedKMeans(4, max_iter=2),
            kmeans_dask.KernelKMeans(2, n_components=50),
            kmeans_dask.KernelKMeans(2, n_components=50, kernel="rbf"),
        ):
            kmeans_dask.evaluate(estimator.fit(points), points)
        model = kmeans_dask.KMeans(2).fit(rows)
        kmeans_dask.find_duplicates(model, rows, threshold=0.1)
        model.nearest(rows, 2)
        sparse = scipy.sparse.csr_array(rows * (rows < 0.1))
        kmeans_dask.evaluate(kmeans_dask.KMeans(4, metric="cosine").fit(sparse), sparse)
    backend_named("cpu").checksum(rows)  # Only a stored input has checksums.
    return folder
