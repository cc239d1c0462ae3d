"""The adaptive kernel: vectors on a graph of landmarks, extended to every row.

A row is coded by its nearest landmarks, with a bandwidth of its own. Landmarks are joined as
strongly as rows share them. A row's features mix its landmarks' vectors: the graph's lowest
eigenvectors, or the indicators of a linkage. Plain k-means stays unless one does clearly better.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from kmeans_dask.algorithms.breathing import breathing_on
from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import uniforms
from kmeans_dask.features.judging import Candidate, Judge
from kmeans_dask.features.landmarks import distinct
from kmeans_dask.features.lapack import one_thread
from kmeans_dask.features.linkage import link_up, spanning_tree
from kmeans_dask.features.row_graph import normalised_cut
from kmeans_dask.model.metrics import EUCLIDEAN
from kmeans_dask.model.steps.embedding import Embedding
from kmeans_dask.model.steps.linear import Linear

#: As in scikit-learn's graph of nearest neighbours.
_NEIGHBOURS = 10
#: Fractions of a row's mean squared distance to its landmarks: usual, narrow and wide.
_BANDWIDTHS = (1 / 4, 1 / 8, 1 / 2)
#: Genie's default, and a looser one for clusters of unequal size.
_GINI_LIMITS = (0.3, 0.5)
#: Added to every degree, as a share of the mean, so that a stray landmark is no cluster.
_LEAK = 1e-5
#: For arms of even density, and for those that fade. A large leak drains thin tails, which would
#: take the eigenvectors (Qin and Rohe, 2013). At 0.1 it drained whole arms.
_SMOOTH_LEAKS = (_LEAK, 0.02)
#: Rows to judge on, and their fewest for each landmark. The search grows with their square.
_JUDGED_ROWS, _JUDGED_PER_LANDMARK = 10_000, 10
#: Landmarks are few, so their k-means needs little of a start's usual work.
_EFFORT = 1 / 16


class LandmarkGraph:
    def __init__(self, sample: Sample, landmarks: Array, device: Device) -> None:
        self.landmarks = landmarks
        self._sample, self._device = sample, device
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
            self._spectra[bandwidth, count] = _spectrum(links, _LEAK, count)
        return self._spectra[bandwidth, count]

    def eigengaps(self, most: int) -> Array:
        """1 - λₖ / λₖ₊₁ for k from 1: near 1 where the graph has k clear parts."""
        values = np.maximum(self.spectrum(_BANDWIDTHS[0], most + 1)[0], _LEAK)
        return np.pad(1 - values[:-1] / values[1:], (0, most + 1 - len(values)))

    def gaps(self) -> Array:
        """Between two landmarks, the mean of how near each one's rows come to the other."""
        squares = self._device.costs(self.landmarks, self.landmarks).copy()
        owners = np.broadcast_to(self.indices[:, :1], self.indices.shape)
        np.minimum.at(squares, (owners.ravel(), self.indices.ravel()), self.costs.ravel())
        return np.sqrt(squares) + np.sqrt(squares.T)

    def embedding(self, k: int, seed: int) -> Embedding | Linear:
        """The step of the best candidate."""
        size = max(_JUDGED_ROWS, _JUDGED_PER_LANDMARK * len(self.landmarks))
        rows = distinct(self._sample.take(slice(size)), size)
        if not 1 < k < len(rows.rows) or k > len(self.landmarks):
            return Linear(self.landmarks)
        judge = Judge(rows, self._k_means(rows, k, seed), k, self._device)
        best = None if judge.plain_is_flawless else self._best(judge, k, seed)
        return best.step if best else Linear(self.landmarks)

    def _best(self, judge: Judge, k: int, seed: int) -> Candidate | None:
        links = spanning_tree(self.gaps())
        groupings = [link_up(links, self.masses, k, limit) for limit in _GINI_LIMITS]
        linked = [self._candidate(_BANDWIDTHS[0], np.eye(k)[g], g) for g in groupings]
        # If the widest gaps alone leave groups of like size, there is no need to look further.
        is_settled = (link_up(links, self.masses, k, 1) == groupings[0]).all()
        if is_settled and (best := judge.choose(linked[:1], [])):
            return best

        def spectral(bandwidth: float) -> Candidate:
            return self._spectral(bandwidth, self.spectrum(bandwidth, k + 1)[1][:, :k], seed)

        *narrower, widest = _BANDWIDTHS
        sharp = [spectral(widest)]
        # Agreement means convex clusters. Where they touch, a search would only find noise.
        if not judge.agrees_with_plain(sharp[0]):
            sharp = [*map(spectral, narrower), *sharp, *linked]
        leaks = _SMOOTH_LEAKS if judge.takes_walks else ()
        return judge.choose(sharp, [self._smooth(leak, k, seed) for leak in leaks])

    def _smooth(self, leak: float, k: int, seed: int) -> Candidate:
        """From the widest graph, with its links as they are."""
        _, vectors = _spectrum(self.shared[_BANDWIDTHS[-1]].toarray(), leak, k)
        return self._spectral(_BANDWIDTHS[-1], vectors, seed)

    def _spectral(self, bandwidth: float, eigenvectors: Array, seed: int) -> Candidate:
        vectors = _canonical(eigenvectors, seed)
        groups = self._k_means(self._places(vectors), vectors.shape[1], seed)
        return self._candidate(bandwidth, vectors, groups)

    def _candidate(self, bandwidth: float, vectors: Array, groups: Array) -> Candidate:
        """`groups` gives each landmark's cluster."""
        k, links = vectors.shape[1], self.shared[_BANDWIDTHS[-1]].tocoo(copy=True)
        links.data *= np.square(links.data)  # Cubes stress the strongest links.
        centres = self._places(vectors).means(groups, np.zeros((k, k)), self._device)
        step = Embedding(self.landmarks, self._neighbours, bandwidth, vectors)
        return Candidate(step, centres, normalised_cut(links, groups, k))

    def _places(self, vectors: Array) -> Sample:
        """The landmarks among the features."""
        themselves = np.arange(len(vectors))[:, None]
        places = self._device.blend(themselves, np.ones(themselves.shape), vectors)
        return Sample.of(places, self.masses)

    def _k_means(self, sample: Sample, k: int, seed: int) -> Array:
        centres = greedy_centres(sample, "squared", k, seed, self._device)
        with breathing_on(sample, EUCLIDEAN, len(centres), self._device) as breathing:
            centres = breathing.improve(centres, seed, _EFFORT)
        return self._device.search(centres).nearest(sample.rows)


def _spectrum(links: Array, leak: float, count: int) -> tuple[Array, Array]:
    degrees = links.sum(axis=1)
    scale = 1 / np.sqrt(degrees + (leak * degrees.mean() or 1))
    laplacian = np.eye(len(links)) - links * scale * scale[:, None]
    with one_thread():
        wanted = (0, min(count, len(links)) - 1)
        values, vectors = scipy.linalg.eigh(laplacian, subset_by_index=wanted)
    return values, vectors * scale[:, None]


def _canonical(vectors: Array, seed: int) -> Array:
    """Rotate to a basis that depends on the span alone, and not on LAPACK's choice of signs."""
    probes = uniforms(seed, np.arange(vectors.size).reshape(vectors.shape)) - 0.5
    with one_thread():
        rotation, triangle = np.linalg.qr(vectors.T @ probes)
        return vectors @ (rotation * np.copysign(1, triangle.diagonal()))
