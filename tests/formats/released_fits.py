"""Euclidean fits from given centres. `v1/centres.json` holds the digests of a release's centres."""

import hashlib

import numpy as np

from kmeans_dask import KMeans

#: Rows, features, k, type, and whether the rows have weights.
CASES = {
    "narrow": (20_000, 3, 7, "f4", False),
    "bytes": (9000, 12, 20, "u1", False),
    "wide": (3000, 70, 60, "f8", False),
    "weighted": (5000, 5, 9, "f8", True),
    "empty clusters": (2000, 2, 12, "f4", True),
}


def digest_of(name):
    n, d, k, dtype, weighted = CASES[name]
    # A bit generator's raw stream is the same in every version of NumPy.
    values = np.random.PCG64(n).random_raw((n, d + 1)) / 2.0**64
    rows = (250 * values[:, :d] * values[:, :d]).astype(dtype)
    start = rows[:k].astype(float)
    if name == "empty clusters":
        start[-3:] += 1000
    model = KMeans(k, init=start, max_iter=40)
    model.fit(rows, sample_weight=values[:, d] if weighted else None)
    return hashlib.sha256(model.cluster_centers_.tobytes()).hexdigest()
