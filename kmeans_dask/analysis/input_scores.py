"""A kernel model's scores on the rows before its kernel.

A kernel's features are made to set its clusters apart, so scores in them flatter it. Caches hold
the features and not the rows, so these scores come from a sample, which needs no read of its own.
"""

from typing import Any

import numpy as np

from kmeans_dask.algorithms.sampling import Draw, Sample, draw
from kmeans_dask.analysis.sample import sample_seed, score_rows
from kmeans_dask.analysis.scores import separation
from kmeans_dask.analysis.silhouette import sample_silhouette
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.metrics import EUCLIDEAN
from kmeans_dask.model.model import Model
from kmeans_dask.runtime.view import View

#: So many rows give a mean square to within 1%. Wide rows get fewer, to stay within 8 MB.
_MOST_ROWS, _MOST_VALUES = 2**16, 2**20
#: Features that are held at once: 8 MB.
_BLOCK_VALUES = 2**20


def input_rows(k: int, n_features: int) -> int:
    return max(score_rows(k, n_features), min(_MOST_ROWS, _MOST_VALUES // n_features))


def input_draw(raw: View, k: int, seed: int) -> Draw:
    """It begins with the rows of the sample for scores."""
    size = input_rows(k, raw.n_features)
    return Draw.uniform(raw, size, sample_seed(seed), reusable=True)


def input_scores(raw: View, model: Model, n_rows: int, seed: int) -> dict[str, Any]:
    """`n_rows` counts all the usable rows, with which Calinski-Harabasz grows."""
    k, device = model.n_clusters, raw.device
    _, sample = draw(raw, input_draw(raw, k, seed)).images(model.steps[:-1], device)
    labels = _labels(sample, model, device)
    sample, labels = sample.take(labels >= 0), labels[labels >= 0]
    means = sample.means(labels, np.zeros((k, sample.rows.shape[1])), device)
    squares = device.own_costs(sample.rows, means, labels)
    scores = separation(
        float(device.total(sample.weights * squares)),
        np.bincount(labels, sample.weights * np.sqrt(squares), k),
        means,
        np.bincount(labels, sample.weights, k),
        n_rows,
        device,
    )
    few = slice(score_rows(k, raw.n_features))
    silhouette = sample_silhouette(sample.take(few), EUCLIDEAN, labels[few], k, n_rows, device)
    return scores | silhouette | {"sample_rows": len(labels)}


def _labels(sample: Sample, model: Model, device: Device) -> Array:
    """-1 for a row that the kernel cannot map."""
    labels = np.full(len(sample.rows), -1, np.int32)
    step = max(1, _BLOCK_VALUES // model.width)
    for start in range(0, len(labels), step):
        here = slice(start, start + step)
        usable, features = sample.take(here).images(model.steps[-1:], device)
        labels[here][usable] = model.assigner.labels(features.rows, device)
    return labels
