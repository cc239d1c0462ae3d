"""The adaptive kernel: a spectral embedding of landmarks, used only if it beats plain k-means.

Each sampled row is described by weights on its nearest landmarks, with a bandwidth of its own.
`LandmarkGraph` links two landmarks as strongly as rows share them, and proposes candidate
embeddings. A candidate gives each landmark a vector, and a row's features are a weighted mix of the
vectors of its landmarks. There are two kinds of candidate:

- Sharp candidates follow empty gaps between clusters. Their vectors are the graph's lowest
  eigenvectors, or the group indicators of the Genie linkage.
- Smooth candidates separate arms: long clusters that meet at a point, with no gap between them.
  Their vectors are eigenvectors of a graph whose weak links are kept.

Candidates are fitted to the landmark graph, so on that graph they look better than k-means even in
pure noise. `_select` therefore compares them with plain k-means on a `ValidationGraph`, a
nearest-neighbour graph of rows to which no candidate was fitted.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, uniforms
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.model.transforms import Embedding, Linear
from kmeans_dask.preprocessing.decomposition import one_thread
from kmeans_dask.solvers.breathing import search
from kmeans_dask.solvers.sampling import Sample


def distinct_rows(sample: Sample) -> Sample:
    """Return the sample without repeated rows. Each row gets the total weight of its copies."""
    rows = np.ascontiguousarray(sample.rows + 0)  # Adding zero drops the sign of -0.
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Sample.of(rows[first[order]], np.bincount(inverse, sample.weights)[order])


def _neighbour_matrix(values: Array, neighbours: Array, n_columns: int) -> Any:
    """Return a CSR matrix that has `values[i, j]` in row i and column `neighbours[i, j]`."""
    starts = np.arange(0, values.size + 1, values.shape[1])
    shape = (len(values), n_columns)
    return scipy.sparse.csr_array((values.ravel(), neighbours.ravel(), starts), shape)


def _normalised_cut(links: Any, labels: Array, k: int) -> float:
    """Return the normalised cut of a graph whose nodes have `labels` from 0 to k - 1.

    That is the sum, over clusters, of the fraction of link weight that leaves the cluster. `links`
    is the adjacency matrix in COO form.
    """
    clusters = labels[links.row]
    volumes = np.bincount(clusters, links.data, k)
    leaving = np.bincount(clusters, links.data * (clusters != labels[links.col]), k)
    return float(np.divide(leaving, volumes, out=np.ones(k), where=volumes > 0).sum())


#: Of 7, 10, 15 and 30 neighbours, 15 gave the cuts that best told shapes from overlapping blobs.
_ROW_NEIGHBOURS = 15
#: A link of the typical local length keeps e⁻² of its strength. With a weaker decay, a thinly
#: populated cluster beside a dense one is not detected.
_SHARPNESS = 2
#: A link of this many typical lengths keeps e⁻⁸ of its strength, and does not connect components.
_LONG_LINK = 2
#: Half the steps of a random walk. Walks of 16 steps mistook chance gaps in a thin arm for borders.
_HALF_WALK = 32
#: Random walks take rows × k in time and memory, and only a few arms can meet at one point.
_MAX_K_FOR_WALKS = 32
#: A cluster is tiny if it is below both this fraction of all rows, and this fraction of the mean
#: cluster size. Rare values in tables make groups of about 1%.
_TINY_FRACTION, _TINY_FRACTION_OF_MEAN = 0.02, 0.15


class ValidationGraph:
    """A nearest-neighbour graph of sampled rows, on which labellings with k clusters are compared.

    The sample's rows must be distinct, and there must be more than k of them.
    """

    def __init__(self, sample: Sample, k: int, backend: Backend) -> None:
        self.sample = sample
        self.k = k
        self.backend = backend
        #: A cluster or a connected component is tiny if it has a smaller fraction of the weight.
        self.tiny_fraction = min(_TINY_FRACTION, _TINY_FRACTION_OF_MEAN / k)
        #: Whether only one column varies.
        self.is_line = np.count_nonzero(np.ptp(sample.rows, axis=0)) == 1
        self.uses_walks = k <= _MAX_K_FOR_WALKS and not self.is_line

        count = min(_ROW_NEIGHBOURS, len(sample.rows) - 1)
        index = backend.centre_index(sample.rows.astype(np.float64))
        # Each row's nearest row is itself, which is dropped.
        neighbours, costs = (found[:, 1:] for found in index.nearest_few(sample.rows, count + 1))
        # A link has the smaller of its two rows' weights, so a repeated row counts for more only
        # where its neighbours are repeated too.
        weights = sample.weights / sample.weights.max()
        strengths = np.minimum(weights[:, None], weights[neighbours])
        # Local scaling (Zelnik-Manor and Perona, 2004) treats regions of any density alike.
        local_scale = np.sqrt(costs.mean(axis=1))
        typical = np.maximum(local_scale[:, None] * local_scale[neighbours], np.finfo(float).tiny)
        affinities = backend.decay(_SHARPNESS * costs / typical)

        def symmetric(values: Array) -> Any:
            matrix = _neighbour_matrix(values, neighbours, len(values))
            return matrix + matrix.T

        #: Cuts use links that decay with their length. Random walks use links that do not.
        self.cut_links = symmetric(strengths * affinities).tocoo()
        self.walk_links = symmetric(strengths)
        short_links = symmetric((costs < _LONG_LINK**2 * typical).astype(np.float64))
        # Both rows must list each other, or one isolated row would join all components around it.
        _, components = scipy.sparse.csgraph.connected_components(short_links > 1)
        is_tiny = np.bincount(components, weights) < self.tiny_fraction * weights.sum()
        #: A mask of the rows in tiny components, unless those hold most of the weight.
        self.is_outlier = is_tiny[components]
        if weights[self.is_outlier].sum() > weights.sum() / 2:
            self.is_outlier[:] = False


#: Two labellings count as the same if they agree on this fraction of the total weight.
_AGREEMENT = 0.95
#: The number of feature values that are held at once while a candidate labels rows: 8 MB.
_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Candidate:
    """A transform and centres that the adaptive kernel might use, with measures of their quality.

    The measures describe the labels that the candidate gives to the rows of the validation graph.
    Plain k-means is the candidate whose transform is `Linear`.
    """

    transform: Embedding | Linear
    centres: Array  #: The centres, in the transform's features.
    graph: ValidationGraph
    #: The normalised cut on the landmark graph, which is based on more rows than `cut` is.
    landmark_cut: float = 0.0

    @functools.cached_property
    def labels(self) -> Array:
        """The cluster of each row of the validation graph."""
        rows, backend = self.graph.sample.rows, self.graph.backend
        index, size = backend.centre_index(self.centres), max(1, _BLOCK_VALUES // self.graph.k)
        blocks = (rows[start : start + size] for start in range(0, len(rows), size))
        return np.concatenate([index.nearest(self.transform.apply(b, backend)) for b in blocks])

    @functools.cached_property
    def cut(self) -> float:
        """The normalised cut of the labels. It is low if empty gaps separate the clusters."""
        return _normalised_cut(self.graph.cut_links, self.labels, self.graph.k)

    @functools.cached_property
    def escape_probability(self) -> float:
        """The chance that a long random walk leaves its starting cluster, summed over the clusters.

        The walk follows the links between neighbouring rows. No walk starts on an outlier, because
        it would seldom leave that row's component.
        """
        links, k = self.graph.walk_links, self.graph.k
        degrees = np.maximum(links.sum(axis=1), np.finfo(float).tiny)[:, None]
        indicators = diffused = np.eye(k)[self.labels] * ~self.graph.is_outlier[:, None]
        for _ in range(_HALF_WALK):
            diffused = (links @ diffused) / degrees
        # The walk is reversible, so ⟨h, P²ᵗ h⟩ = ⟨Pᵗ h, Pᵗ h⟩, weighted by the degrees.
        stays = (degrees * diffused * diffused).sum(axis=0)
        volumes = (degrees * indicators).sum(axis=0)
        return float((1 - np.divide(stays, volumes, out=np.ones(k), where=volumes > 0)).sum())

    @property
    def imbalance(self) -> float:
        """k divided by the effective number of clusters: 1 for equal sizes, and at most k."""
        sizes = np.bincount(self.labels, self.graph.sample.weights, self.graph.k)
        return self.graph.k / math.exp(scipy.special.entr(sizes / sizes.sum()).sum())

    @property
    def walk_penalty(self) -> float:
        """A score of the clusters, `escape_probability` times `imbalance`. Lower is better.

        It is low if random walks stay in their clusters, and those have similar sizes. Unequal
        sizes are penalised because a cluster's tail can be split off at any chance gap.
        """
        return self.escape_probability * self.imbalance

    @property
    def is_tiny(self) -> Array:
        """A mask of the clusters with a very small share of the rows, not counting outlier rows."""
        graph, weights = self.graph, self.graph.sample.weights
        sizes = np.bincount(self.labels, weights * ~graph.is_outlier, graph.k)
        return sizes < graph.tiny_fraction * weights.sum()

    @functools.cached_property
    def convexity(self) -> float:
        """The fraction of rows nearest to their own cluster's mean, leaving out tiny clusters."""
        kept, backend = ~self.is_tiny[self.labels], self.graph.backend
        sample = self.graph.sample.take(kept)
        clusters, labels = np.unique(self.labels[kept], return_inverse=True)
        means = sample.means(labels, np.zeros((len(clusters), sample.rows.shape[1])), backend)
        is_nearest = backend.centre_index(means).nearest(sample.rows) == labels
        return float(np.average(is_nearest, weights=sample.weights))

    def agrees_with(self, other: "Candidate") -> bool:
        """Return whether two candidates give nearly the same clusters, under any numbering."""
        k = self.graph.k
        pairs = self.labels.astype(np.int64) * k + other.labels
        overlap = np.bincount(pairs, self.graph.sample.weights, k * k).reshape(k, k)
        return bool(min(overlap.max(axis).sum() for axis in (0, 1)) >= _AGREEMENT * overlap.sum())


# Limits on a candidate's cut, as fractions of the cut of plain k-means.
#: On 80 generated sets of blobs, chance seldom gave less. Shapes that touch gave 0.3 to 0.57.
_MAX_CUT = 0.6
#: A candidate that nearly agrees with k-means has little to gain, so its cut must be half as large.
_MAX_CUT_IF_AGREEING = _MAX_CUT / 2
#: A cut this small shows clean gaps, and needs no other evidence.
_CLEAN_CUT = 0.01

# Limits on a smooth candidate's escape probability, as fractions of that of plain k-means.
#: The limit if the best other candidate has convex clusters. Overlapping blobs gave 0.98 or more.
_MAX_ESCAPE_IF_CONVEX = 0.95
#: The limit if the best other candidate found shapes. Cutting across shapes gave 0.82 or more.
_MAX_ESCAPE_OVER_SHAPES = 0.8

#: The limit on a sharp candidate's walk penalty, as a multiple of that of plain k-means. Shapes
#: that touch gave up to 1.1, and tails that were split off at a chance gap gave 1.4 or more.
_MAX_WALK_PENALTY = 1.25
#: To replace a sharp candidate, a smooth one must have at most this fraction of its walk penalty.
#: At 1, parallel bars were cut across.
_PENALTY_TO_REPLACE = 0.85

#: A cut below this value counts as zero.
_NO_CUT = 1e-6
#: The penalty on the cut for each tiny cluster. Halving a blob of 10,000 rows cuts 7 times as much.
_TINY_CLUSTER_CUT = 0.002
#: Limits on convexity. Blobs that were split along the graph had more than the first. Rings, moons
#: and spirals had less than the second.
_CONVEX, _CURVED = 0.9, 0.8


def _select(plain: Candidate, sharp: list[Candidate], smooth: list[Candidate]) -> Candidate:
    """Return the best candidate, or `plain` if none is clearly better than plain k-means.

    `sharp` has the candidates that cut at empty gaps. `smooth` has those that separate long
    clusters which meet without a gap.
    """

    def rank(candidate: Candidate) -> float:
        # The candidate was fitted to the landmark graph, so the cut there counts half as much.
        on_rows = candidate.cut + _CLEAN_CUT * plain.cut
        return on_rows * math.sqrt(candidate.landmark_cut + _NO_CUT) * candidate.imbalance

    best = min((c for c in sharp if _beats_plain(c, plain)), key=rank, default=plain)
    if not smooth:
        return best
    # Arms that meet have no gap between them, but a random walk seldom leaves its own arm.
    fraction = _MAX_ESCAPE_IF_CONVEX if best.convexity > _CONVEX else _MAX_ESCAPE_OVER_SHAPES
    limit = plain.escape_probability * fraction
    eligible = (c for c in smooth if c.escape_probability < limit and not c.is_tiny.any())
    arms = min(eligible, key=lambda candidate: candidate.walk_penalty, default=None)
    to_beat = best.walk_penalty * (1 if best is plain else _PENALTY_TO_REPLACE)
    return arms if arms and arms.walk_penalty < to_beat else best


def _beats_plain(candidate: Candidate, plain: Candidate) -> bool:
    """Return whether a candidate that cuts at empty gaps is clearly better than plain k-means."""
    limit = plain.cut * (_MAX_CUT_IF_AGREEING if candidate.agrees_with(plain) else _MAX_CUT)
    if candidate.is_tiny.sum() < plain.is_tiny.sum() and candidate.cut < limit + _TINY_CLUSTER_CUT:
        return (
            True  # K-means wastes a cluster on outliers, and the candidate uses it at a real gap.
        )
    if candidate.cut >= limit:
        return False
    if candidate.is_tiny.any() and candidate.convexity > _CONVEX:
        # The candidate wastes clusters on a few rows, and finds no shape among the others.
        return False
    if candidate.cut < _CLEAN_CUT * plain.cut:
        return True
    if plain.graph.is_line:
        return False  # Every cluster on a line is convex, and chance gaps are common there.
    if candidate.convexity < _CURVED or not plain.graph.uses_walks:
        return True
    return candidate.walk_penalty < _MAX_WALK_PENALTY * plain.walk_penalty


#: The number of landmarks that describe a row, as in scikit-learn's nearest-neighbour graph.
_LANDMARK_NEIGHBOURS = 10
#: The bandwidths that are tried, as fractions of a row's mean squared distance to its landmarks.
_USUAL, _NARROW, _WIDE = 1 / 4, 1 / 8, 1 / 2
#: The limits on the Gini index that are tried: Genie's default, and one for unequal clusters.
_GINI_LIMITS = (0.3, 0.5)
#: This fraction of the mean degree is added to every degree, so that one isolated landmark does not
#: become a cluster.
_REGULARISATION = 1e-5
#: The regularisation of smooth candidates, for arms of even density and for arms that fade. The
#: larger value keeps thin tails from taking the eigenvectors (Qin and Rohe, 2013). A value of 0.1
#: suppressed whole arms.
_SMOOTH_REGULARISATIONS = (_REGULARISATION, 0.02)
#: The validation graph's number of rows, and its minimum for each landmark. The time to build the
#: graph grows with the square of its rows.
_VALIDATION_ROWS, _VALIDATION_ROWS_PER_LANDMARK = 10_000, 10
#: There are few landmarks, so k-means on them needs only this fraction of a full search's effort.
_EFFORT = 1 / 16


class LandmarkGraph:
    """A graph in which two landmarks are linked as strongly as sampled rows are near to both."""

    def __init__(self, sample: Sample, landmarks: Array, backend: Backend) -> None:
        self.landmarks = landmarks
        self._sample = sample
        self._backend = backend
        self._n_neighbours = min(_LANDMARK_NEIGHBOURS, len(landmarks))
        #: Each sampled row's nearest landmarks, and its squared distances to them.
        self._nearest, self._costs = backend.centre_index(landmarks).nearest_few(
            sample.rows, self._n_neighbours
        )
        weights = sample.weights / sample.weights.max()
        #: The total weight of the rows that are nearest to each landmark. It is never zero.
        self._total_weights = np.bincount(self._nearest[:, 0], weights, len(landmarks)) + 1e-9
        self._links = {h: self._links_at(h, weights) for h in (_USUAL, _NARROW, _WIDE)}
        self._spectra: dict[tuple[float, int], tuple[Array, Array]] = {}

    def _links_at(self, bandwidth: float, weights: Array) -> Any:
        """Return the matrix of link strengths between landmarks, with a zero diagonal.

        It is Σ w z zᵀ over the sampled rows, where w is a row's entry of `weights`, and z has its
        closeness to each landmark. A larger `bandwidth` spreads z more evenly over the row's
        nearest landmarks.
        """
        codes = self._backend.landmark_weights(self._costs, bandwidth) * np.sqrt(weights)[:, None]
        matrix = _neighbour_matrix(codes, self._nearest, len(self.landmarks))
        links = matrix.T @ matrix
        return links - scipy.sparse.diags_array(links.diagonal())

    @property
    def n_components(self) -> int:
        """The number of connected components of the graph."""
        return scipy.sparse.csgraph.connected_components(self._links[_USUAL])[0]

    def eigengaps(self, most: int) -> Array:
        """Return 1 - λₖ / λₖ₊₁ for k from 1 to `most`. It is near 1 if there are k clear groups.

        λₖ is the k-th lowest eigenvalue of the graph's normalised Laplacian.
        """
        values = np.maximum(self._sharp_spectrum(_USUAL, most + 1)[0], _REGULARISATION)
        return np.pad(1 - values[:-1] / values[1:], (0, most + 1 - len(values)))

    def best_transform(self, k: int, seed: int) -> Embedding | Linear:
        """Return the best embedding for k clusters, or `Linear` if none beats plain k-means."""
        size = max(_VALIDATION_ROWS, _VALIDATION_ROWS_PER_LANDMARK * len(self.landmarks))
        sample = distinct_rows(self._sample.take(slice(size)))
        if not 1 < k < len(sample.rows) or k > len(self.landmarks):
            return Linear(self.landmarks)
        centres = self._k_means(sample, k, seed)
        graph = ValidationGraph(sample, k, self._backend)
        plain = Candidate(Linear(self.landmarks), centres, graph)
        if plain.cut < _NO_CUT and not plain.is_tiny.any():
            return plain.transform
        return self._best_candidate(plain, seed).transform

    def _best_candidate(self, plain: Candidate, seed: int) -> Candidate:
        """Build candidate embeddings and return the best, or `plain` if none beats k-means."""
        graph, k = plain.graph, plain.graph.k
        edges = _minimum_spanning_tree(self._separations())
        groupings = [_genie(edges, self._total_weights, k, limit) for limit in _GINI_LIMITS]
        linkages = [
            self._candidate(_USUAL, np.eye(k)[groups], groups, graph) for groups in groupings
        ]
        # If cutting the widest gaps already gives groups of similar size, the search can end here.
        is_single_linkage = (_genie(edges, self._total_weights, k, 1) == groupings[0]).all()
        if is_single_linkage and _beats_plain(linkages[0], plain):
            return linkages[0]

        def sharp_at(bandwidth: float) -> Candidate:
            vectors = self._sharp_spectrum(bandwidth, k + 1)[1][:, :k]
            return self._spectral_candidate(bandwidth, vectors, graph, seed)

        def smooth_with(regularisation: float) -> Candidate:
            _, vectors = _spectrum(self._links[_WIDE].toarray(), regularisation, k)
            return self._spectral_candidate(_WIDE, vectors, graph, seed)

        sharp = [sharp_at(_WIDE)]
        # Agreement means convex clusters. Where those touch, more candidates would only fit noise.
        if not sharp[0].agrees_with(plain):
            sharp = [sharp_at(_USUAL), sharp_at(_NARROW), *sharp, *linkages]
        smooth = list(map(smooth_with, _SMOOTH_REGULARISATIONS)) if graph.uses_walks else []
        return _select(plain, sharp, smooth)

    def _sharp_spectrum(self, bandwidth: float, count: int) -> tuple[Array, Array]:
        """Return the `count` lowest eigenvalues of the graph's Laplacian, and their eigenvectors.

        The link strengths at this `bandwidth` are squared first, which weakens thin connections
        between clusters. The result is cached.
        """
        if (bandwidth, count) not in self._spectra:
            links = np.square(self._links[bandwidth].toarray())
            self._spectra[bandwidth, count] = _spectrum(links, _REGULARISATION, count)
        return self._spectra[bandwidth, count]

    def _separations(self) -> Array:
        """Return a symmetric matrix of how wide the gap is between each two landmarks.

        Each sampled row belongs to its nearest landmark. Entry (i, j) is the least distance from a
        row of i to landmark j, plus the same from j to i. It is at most twice the landmarks'
        distance.
        """
        squares = self._backend.costs(self.landmarks, self.landmarks).copy()
        owners = np.broadcast_to(self._nearest[:, :1], self._nearest.shape)
        np.minimum.at(squares, (owners.ravel(), self._nearest.ravel()), self._costs.ravel())
        return np.sqrt(squares) + np.sqrt(squares.T)

    def _spectral_candidate(
        self, bandwidth: float, eigenvectors: Array, graph: ValidationGraph, seed: int
    ) -> Candidate:
        """Return the candidate that clusters the landmarks by k-means on their eigenvectors."""
        vectors = _canonical_basis(eigenvectors, seed)
        embedded = self._embedded_landmarks(vectors)
        centres = self._k_means(embedded, vectors.shape[1], seed)
        groups = self._backend.centre_index(centres).nearest(embedded.rows)
        return self._candidate(bandwidth, vectors, groups, graph)

    def _candidate(
        self, bandwidth: float, vectors: Array, groups: Array, graph: ValidationGraph
    ) -> Candidate:
        """Return the candidate in which landmark i has `vectors[i]` and the cluster `groups[i]`."""
        k, links = vectors.shape[1], self._links[_WIDE].tocoo(copy=True)
        links.data *= np.square(links.data)  # Cubing stresses the strongest links.
        centres = self._embedded_landmarks(vectors).means(groups, np.zeros((k, k)), self._backend)
        embedding = Embedding(self.landmarks, self._n_neighbours, bandwidth, vectors)
        return Candidate(embedding, centres, graph, _normalised_cut(links, groups, k))

    def _embedded_landmarks(self, vectors: Array) -> Sample:
        """Return the landmarks' own features, in the embedding that gives landmark i `vectors[i]`.

        Each is weighted by the total weight of the sampled rows that are nearest to it.
        """
        themselves = np.arange(len(vectors))[:, None]
        features = self._backend.blend(themselves, np.ones(themselves.shape), vectors)
        return Sample.of(features, self._total_weights)

    def _k_means(self, sample: Sample, k: int, seed: int) -> Array:
        """Return the centres of a quick k-means on a sample that is in memory."""
        return search([sample], sample, k, EUCLIDEAN, self._backend, seed, _EFFORT)


def _spectrum(links: Array, regularisation: float, count: int) -> tuple[Array, Array]:
    """Return the `count` lowest eigenvalues of a graph's normalised Laplacian, and their vectors.

    `links` is the dense adjacency matrix. `regularisation` times the mean degree is added to every
    degree. The eigenvectors are columns, with each node's entry divided by the root of its degree.
    """
    degrees = links.sum(axis=1)
    scale = 1 / np.sqrt(degrees + (regularisation * degrees.mean() or 1))
    laplacian = np.eye(len(links)) - links * scale * scale[:, None]
    with one_thread():
        wanted = (0, min(count, len(links)) - 1)
        values, vectors = scipy.linalg.eigh(laplacian, subset_by_index=wanted)
    return values, vectors * scale[:, None]


def _canonical_basis(vectors: Array, seed: int) -> Array:
    """Rotate eigenvectors to a basis that depends only on their span, and not on LAPACK's signs."""
    probes = uniforms(seed, np.arange(vectors.size).reshape(vectors.shape)) - 0.5
    with one_thread():
        rotation, triangle = np.linalg.qr(vectors.T @ probes)
        return vectors @ (rotation * np.copysign(1, triangle.diagonal()))


def _minimum_spanning_tree(lengths: Array) -> Array:
    """Return the m - 1 edges of a minimum spanning tree as pairs of nodes, shortest first.

    This is Prim's algorithm on a full m × m matrix. SciPy's would take a length of 0 for no edge.
    """
    m = len(lengths)
    distance, via, outside = lengths[0].copy(), np.zeros(m, int), np.arange(m) > 0
    edges = np.empty((m - 1, 2), int)
    for edge in edges:
        new = np.where(outside, distance, np.inf).argmin()
        edge[:], outside[new] = (via[new], new), False
        via[lengths[new] < distance] = new
        np.minimum(distance, lengths[new], out=distance)
    return edges[np.argsort(lengths[*edges.T], kind="stable")]


def _genie(edges: Array, weights: Array, k: int, max_gini: float) -> Array:
    """Merge the nodes of a spanning tree into k groups, and return each node's group.

    This is the Genie linkage (Gagolewski, Bartoszuk and Cena, 2016). It merges along the shortest
    unused edge. While the Gini index of the groups' sizes is above `max_gini`, that edge must touch
    a smallest group. A limit of 1 gives single linkage. Groups are numbered by their first nodes.

    `edges` are pairs of nodes, shortest first. A group's size is the sum of its nodes' `weights`.
    """
    groups, sizes = np.arange(len(weights)), weights.copy()
    unused = np.ones(len(edges), bool)
    for count in range(len(weights), k, -1):
        ranked, allowed = np.sort(sizes)[:count], unused
        size_differences = (ranked * np.arange(1 - count, count, 2)).sum()
        if size_differences > max_gini * (count - 1) * ranked.sum():
            smallest = (sizes == ranked[0])[groups]
            allowed = unused & (smallest[edges[:, 0]] | smallest[edges[:, 1]])
        edge = allowed.argmax()
        stays, joins = sorted(groups[edges[edge]])
        groups[groups == joins], unused[edge] = stays, False
        sizes[stays], sizes[joins] = sizes[stays] + sizes[joins], np.inf
    return np.unique(groups, return_inverse=True)[1]
