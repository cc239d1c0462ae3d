"""The adaptive kernel: vectors on a graph of landmarks, extended to every row.

A row is coded by its nearest landmarks, with a bandwidth of its own. Landmarks are joined as
strongly as rows share them. A row's features mix its landmarks' vectors: the graph's lowest
eigenvectors, or the indicators of a linkage. The candidate with the least normalised cut wins.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from kmeans_dask.algorithms.breathing import breathing_on
from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import uniforms
from kmeans_dask.features.lapack import one_thread
from kmeans_dask.features.linkage import link_up, spanning_tree
from kmeans_dask.model.metrics import EUCLIDEAN
from kmeans_dask.model.steps.embedding import Embedding

#: As in scikit-learn's graph of nearest neighbours.
_NEIGHBOURS = 10
#: Fractions of a row's mean squared distance to its landmarks. The first is the usual one.
_BANDWIDTHS = (1 / 4, 1 / 8, 1 / 2)
#: Genie's default, and a looser one for clusters of unequal size.
_GINI_LIMITS = (0.3, 0.5)
#: Added to every degree, as a share of the mean, so that a stray landmark is no cluster.
_LEAK = 1e-5
#: Cuts below this are as good as none, and the earlier candidate stays.
_NO_CUT = 1e-6
#: The share of the mass on which two partitions must agree to count as one.
_AGREEMENT = 0.95
#: Landmarks are few, so their k-means needs little of a start's usual work.
_EFFORT = 1 / 16


class _Candidate(NamedTuple):
    bandwidth: float
    vectors: Array
    groups: Array  #: Each landmark's cluster.


class LandmarkGraph:
    def __init__(self, sample: Sample, landmarks: Array, device: Device) -> None:
        self.landmarks = landmarks
        self._device = device
        self._neighbours = min(_NEIGHBOURS, len(landmarks))
        search = device.search(landmarks)
        self.indices, self.costs = search.nearest_few(sample.rows, self._neighbours)
        weights = sample.weights / sample.weights.max()
        self.masses = np.bincount(self.indices[:, 0], weights, len(landmarks)) + 1e-9
        self.shared = {h: self._sharing(h, weights) for h in _BANDWIDTHS}
        self._spectra: dict[tuple[float, int], tuple[Array, Array]] = {}

    def _sharing(self, bandwidth: float, weights: Array) -> Any:
        """Σ w z zᵀ over the rows' codes z, with nothing on the diagonal."""
        codes = self._device.shares(self.costs, bandwidth) * np.sqrt(weights)[:, None]
        starts = np.arange(0, codes.size + 1, self._neighbours)
        shape = (len(codes), len(self.landmarks))
        matrix = scipy.sparse.csr_array((codes.ravel(), self.indices.ravel(), starts), shape)
        shared = matrix.T @ matrix
        return shared - scipy.sparse.diags_array(shared.diagonal())

    @property
    def n_pieces(self) -> int:
        return scipy.sparse.csgraph.connected_components(self.shared[_BANDWIDTHS[0]])[0]

    def spectrum(self, bandwidth: float, count: int) -> tuple[Array, Array]:
        """The normalised Laplacian's lowest eigenvalues, and its eigenvectors over √degree."""
        if (bandwidth, count) not in self._spectra:
            links = np.square(self.shared[bandwidth].toarray())  # Squares weaken thin bridges.
            degrees = links.sum(axis=1)
            scale = 1 / np.sqrt(degrees + (_LEAK * degrees.mean() or 1))
            laplacian = np.eye(len(links)) - links * scale * scale[:, None]
            with one_thread():
                wanted = (0, min(count, len(links)) - 1)
                values, vectors = scipy.linalg.eigh(laplacian, subset_by_index=wanted)
            self._spectra[bandwidth, count] = values, vectors * scale[:, None]
        return self._spectra[bandwidth, count]

    def eigengaps(self, most: int) -> Array:
        """1 - λₖ / λₖ₊₁ for k from 1: near 1 where the graph has k clear parts."""
        values = np.maximum(self.spectrum(_BANDWIDTHS[0], most + 1)[0], _LEAK)
        return np.pad(1 - values[:-1] / values[1:], (0, most + 1 - len(values)))

    def _k_means(self, places: Array, k: int, seed: int) -> Array:
        sample, device = Sample.of(places, self.masses), self._device
        centres = greedy_centres(sample, "squared", k, seed, device)
        with breathing_on(sample, EUCLIDEAN, len(centres), device) as breathing:
            centres = breathing.improve(centres, seed, _EFFORT)
        return device.search(centres).nearest(places)

    def _spectral(self, bandwidth: float, k: int, seed: int) -> _Candidate:
        vectors = _canonical(self.spectrum(bandwidth, k + 1)[1][:, :k], seed)
        themselves = np.arange(len(vectors))[:, None]
        places = self._device.blend(themselves, np.ones(themselves.shape), vectors)
        return _Candidate(bandwidth, vectors, self._k_means(places, k, seed))

    def _agree(self, a: Array, b: Array, k: int) -> bool:
        overlap = np.bincount(a * k + b, self.masses, k * k).reshape(k, k)
        return bool(min(overlap.max(axis).sum() for axis in (0, 1)) >= _AGREEMENT * overlap.sum())

    def gaps(self) -> Array:
        """Between two landmarks, the mean of how near each one's rows come to the other."""
        squares = self._device.costs(self.landmarks, self.landmarks).copy()
        owners = np.broadcast_to(self.indices[:, :1], self.indices.shape)
        np.minimum.at(squares, (owners.ravel(), self.indices.ravel()), self.costs.ravel())
        return np.sqrt(squares) + np.sqrt(squares.T)

    def _cut(self, groups: Array, k: int) -> float:
        """The normalised cut, on the widest graph with its strongest links stressed."""
        links = self.shared[max(_BANDWIDTHS)].tocoo()
        strength, own = np.square(links.data) * links.data, groups[links.row]
        volumes = np.bincount(own, strength, k)
        leaving = np.bincount(own, strength * (own != groups[links.col]), k)
        return float(np.divide(leaving, volumes, out=np.ones(k), where=volumes > 0).sum())

    def _candidates(self, k: int, seed: int) -> list[_Candidate]:
        links = spanning_tree(self.gaps())
        groupings = [link_up(links, self.masses, k, limit) for limit in _GINI_LIMITS]
        linked = [_Candidate(_BANDWIDTHS[0], np.eye(k)[groups], groups) for groups in groupings]
        if (link_up(links, self.masses, k, 1) == groupings[0]).all():
            return linked[:1]  # The widest gaps alone leave groups of like size.
        usual = self._spectral(_BANDWIDTHS[0], k, seed)
        if self._agree(usual.groups, self._k_means(self.landmarks, k, seed), k):
            return [usual]  # Convex clusters. Where they touch, a lower cut is only noise.
        return [usual, *(self._spectral(h, k, seed) for h in _BANDWIDTHS[1:]), *linked]

    def embedding(self, k: int, seed: int) -> Embedding:
        k = min(k, len(self.landmarks))
        best = min(self._candidates(k, seed), key=lambda c: max(self._cut(c.groups, k), _NO_CUT))
        return Embedding(self.landmarks, self._neighbours, best.bandwidth, best.vectors)


def _canonical(vectors: Array, seed: int) -> Array:
    """Rotate to a basis that depends on the span alone, and not on LAPACK's choice of signs."""
    probes = uniforms(seed, np.arange(vectors.size).reshape(vectors.shape)) - 0.5
    with one_thread():
        rotation, triangle = np.linalg.qr(vectors.T @ probes)
        return vectors @ (rotation * np.copysign(1, triangle.diagonal()))
