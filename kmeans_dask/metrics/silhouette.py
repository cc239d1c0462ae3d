"""The silhouette, on a sample of bounded size."""

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.sampling import Picks
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.portable import sums_by_label

#: Scored rows × sampled rows × features. Past it, only some of the sample is scored.
_WORK, _FEWEST_SCORED = 2**31, 512
_BLOCK = 64


def silhouettes(sample: Picks, geometry: Geometry, labellings: list[Array]) -> list[float | None]:
    """One score for each labelling of the sample. They share its distances."""
    (n, d), weights = sample.rows.shape, sample.weights
    scored = min(n, max(_FEWEST_SCORED, _WORK // (n * (d + 16))))
    masses = [np.bincount(labels, weights) for labels in labellings]
    totals = np.zeros(len(labellings))
    for start in range(0, scored, _BLOCK):
        here = slice(start, min(start + _BLOCK, scored))
        distances = np.ascontiguousarray(geometry.distances(sample.rows[here], sample.rows))
        for i, (labels, mass) in enumerate(zip(labellings, masses, strict=True)):
            sums = sums_by_label(distances, weights, labels, len(mass))
            totals[i] += (_scores(sums, mass, labels[here], weights[here]) * weights[here]).sum()
    means = totals / weights[:scored].sum()
    return [
        float(mean) if np.count_nonzero(mass) > 1 else None
        for mean, mass in zip(means, masses, strict=True)
    ]


def _scores(sums: Array, mass: Array, labels: Array, weights: Array) -> Array:
    """`sums` is (clusters, rows). A row that is alone in its cluster scores 0."""
    own, companions = (labels, np.arange(len(labels))), mass[labels] - weights
    with np.errstate(invalid="ignore", divide="ignore"):
        inside, to_others = sums[own] / companions, sums / mass[:, None]
        to_others[own] = to_others[mass == 0] = np.inf
        outside = to_others.min(axis=0)
        scores = (outside - inside) / np.maximum(inside, outside)
    return np.where(np.isfinite(scores) & (companions > 0), scores, 0)
