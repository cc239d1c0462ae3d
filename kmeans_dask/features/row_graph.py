"""A graph of rows and their nearest neighbours, and how much of it a labelling cuts."""

from typing import Any

import numpy as np
import scipy.sparse

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array

#: Of 7, 10, 15 and 30, the count whose cuts best told shapes from blobs that overlap.
_NEIGHBOURS = 15
#: A link of the usual length keeps e⁻² of its strength. With less, a sparse cluster beside a dense
#: one is not seen.
_SHARPNESS = 2
#: A link of so many usual lengths keeps e⁻⁸ of its strength, and holds no piece together.
_LONG_LINK = 2
#: Half of a walk's steps. Walks of 16 steps still took chance gaps along a thin arm for borders.
_HALF_WALK = 32


class RowGraph:
    def __init__(self, sample: Sample, least_share: float, device: Device) -> None:
        """The rows are distinct, and at least two. Smaller pieces than `least_share` are strays."""
        self.sample = sample
        n, count = len(sample.rows), min(_NEIGHBOURS, len(sample.rows) - 1)
        search = device.search(sample.rows.astype(np.float64))
        # Each row's nearest is itself.
        others, costs = (found[:, 1:] for found in search.nearest_few(sample.rows, count + 1))
        # By the lighter end, so that a row that repeats counts only where its neighbours do too.
        weights = sample.weights / sample.weights.max()
        strengths = np.minimum(weights[:, None], weights[others])
        # Local scaling (Zelnik-Manor and Perona, 2004) treats dense and sparse regions alike.
        reach = np.sqrt(costs.mean(axis=1))
        usual = np.maximum(reach[:, None] * reach[others], np.finfo(float).tiny)
        nearness = device.decay(_SHARPNESS * costs / usual)

        def both_ways(values: Array) -> Any:
            starts = np.arange(0, values.size + 1, count)
            matrix = scipy.sparse.csr_array((values.ravel(), others.ravel(), starts), (n, n))
            return matrix + matrix.T

        self._sharp, self._flat = both_ways(strengths * nearness).tocoo(), both_ways(strengths)
        short_links = both_ways((costs < _LONG_LINK**2 * usual).astype(np.float64))
        # Both ends must name a link, or one lone row would join all the pieces around it.
        _, pieces = scipy.sparse.csgraph.connected_components(short_links > 1)
        self.is_stray = (np.bincount(pieces, weights) < least_share * weights.sum())[pieces]
        if weights[self.is_stray].sum() > weights.sum() / 2:  # Small pieces are the rule here.
            self.is_stray[:] = False

    def cut(self, labels: Array, k: int) -> float:
        return normalised_cut(self._sharp, labels, k)

    def escape(self, labels: Array, k: int) -> float:
        """Over the clusters, the total chance that a long random walk ends outside its own.

        None starts on strays, which it would seldom leave.
        """
        degrees = np.maximum(self._flat.sum(axis=1), np.finfo(float).tiny)[:, None]
        members = spread = np.eye(k)[labels] * ~self.is_stray[:, None]
        for _ in range(_HALF_WALK):
            spread = (self._flat @ spread) / degrees
        # The walk is reversible, so ⟨h, P²ᵗ h⟩ = ⟨Pᵗ h, Pᵗ h⟩, weighted by the degrees.
        stays = (degrees * spread * spread).sum(axis=0)
        volumes = (degrees * members).sum(axis=0)
        return float((1 - np.divide(stays, volumes, out=np.ones(k), where=volumes > 0)).sum())


def normalised_cut(links: Any, labels: Array, k: int) -> float:
    """Over the clusters, the total share of their links that leave. `links` is a COO matrix."""
    own = labels[links.row]
    volumes = np.bincount(own, links.data, k)
    leaving = np.bincount(own, links.data * (own != labels[links.col]), k)
    return float(np.divide(leaving, volumes, out=np.ones(k), where=volumes > 0).sum())
