"""A fitted model's scores on some data."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.metrics.agreement import agreement
from kmeans_dask.metrics.clusters import separation, survey
from kmeans_dask.metrics.sample import sample_of
from kmeans_dask.metrics.silhouette import silhouettes


def evaluate(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """`inertia`, `scores` and `clusters`, as metrics.json holds them.

    For weights, or known labels to compare with, pass X through `open_points`.
    """
    with model._view(X) as points:
        geometry, book = model._fitted.geometry, model._fitted.book
        found = survey(points, geometry, book)
        scores = separation(points, geometry, book, found)
        _, sample = sample_of(points, len(book.centres), random_state)
    [silhouette] = silhouettes(sample, geometry, [geometry.assign(book, sample.rows)])
    scores |= {"silhouette": silhouette, "silhouette_sample_rows": len(sample.rows)}
    clusters = [
        {
            "cluster": c,
            "size": int(size),
            "share": float(size / found.sizes.sum()),
            "spread": float(found.distances[c] / found.weights[c]) if found.weights[c] else None,
            "centre": model._places[c].tolist(),
            "nearest_rows": found.nearest[c][np.isfinite(found.nearest_costs[c])].tolist(),
        }
        for c, size in enumerate(found.sizes)
    ]
    scores |= agreement(found.pairs) if found.pairs else {}
    return {"inertia": float(found.costs.sum()), "scores": scores, "clusters": clusters}
