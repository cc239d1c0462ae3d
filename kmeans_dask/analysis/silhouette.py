"""The silhouette, on a sample of bounded size."""

import numpy as np

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric

#: Scored rows × sampled rows × features. Past this second of work, fewer rows are scored.
_WORK, _FEWEST_SCORED = 2**31, 512
#: Rows scored at once. Their distances to the largest sample take 10 MB.
_BLOCK = 64


def silhouettes(
    sample: Sample, metric: Metric, labellings: list[Array], device: Device
) -> list[float | None]:
    """One score for each labelling of the sample. They share its distances."""
    (n, d), weights = sample.rows.shape, sample.weights
    scored = min(n, max(_FEWEST_SCORED, _WORK // (n * (d + 16))))
    masses = [np.bincount(labels, weights) for labels in labellings]
    totals = np.zeros(len(labellings))
    for start in range(0, scored, _BLOCK):
        here = slice(start, min(start + _BLOCK, scored))
        scored_rows = NearestCentre(sample.rows[here], metric)
        distances = scored_rows.distances(sample.rows, device)
        for i, (labels, mass) in enumerate(zip(labellings, masses, strict=True)):
            sums = device.sample_sums(distances, weights, labels, len(mass))
            totals[i] += (_scores(sums, mass, labels[here], weights[here]) * weights[here]).sum()
    means = totals / weights[:scored].sum()
    return [
        float(mean) if np.count_nonzero(mass) > 1 else None
        for mean, mass in zip(means, masses, strict=True)
    ]


def sample_silhouette(
    sample: Sample, metric: Metric, labels: Array, k: int, n_rows: int, device: Device
) -> dict[str, float | None]:
    """As metrics.json holds it. The sample is from `n_rows` rows."""
    silhouette = None
    # In a sample with too few rows for each cluster, most are alone and would score 0.
    if len(labels) >= min(2 * k, n_rows):
        [silhouette] = silhouettes(sample, metric, [labels], device)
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
