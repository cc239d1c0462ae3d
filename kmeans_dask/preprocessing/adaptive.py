"""The adaptive kernel: a spectral embedding of landmarks, used only if it beats plain k-means.

Each sampled row is described by weights on its nearest landmarks, with a bandwidth of its own.
`LandmarkGraph` links two landmarks as strongly as rows share them, and proposes candidate
embeddings. A candidate gives each landmark a vector, and a row's features are a weighted mix of the
vectors of its landmarks. The candidate with the best score on a `ValidationGraph` is used.

`choose_k` also builds its graphs with `tree_edges` and `neighbour_matrix`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from kmeans_dask.backends import Array, Backend, ceil_div
from kmeans_dask.engine.config import one_thread
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.model.transforms import Embedding, Linear
from kmeans_dask.settings import thread_pool
from kmeans_dask.solvers.breathing import search
from kmeans_dask.solvers.sampling import Sample


def distinct_rows(sample: Sample) -> Sample:
    """Return the sample without repeated rows. Each row gets the total weight of its copies."""
    rows = np.ascontiguousarray(sample.rows + 0)  # Adding zero drops the sign of -0.
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Sample.of(rows[first[order]], np.bincount(inverse, sample.weights)[order])


#: The number of landmarks that describe a row, as in scikit-learn's nearest-neighbour graph.
_LANDMARK_NEIGHBOURS = 10
#: The bandwidths that are tried, as fractions of a row's mean squared distance to its landmarks.
_USUAL, _NARROW, _WIDE = 1 / 4, 1 / 8, 1 / 2
#: Genie's limit on the Gini index. Its default of 0.3 also cut true clusters of unequal size.
_GINI_LIMIT = 0.5
#: This fraction of the mean degree is added to every degree, so that one isolated landmark does not
#: become a cluster.
_REGULARISATION = 1e-5
#: This larger value keeps thin tails from taking the eigenvectors (Qin and Rohe, 2013). A value of
#: 0.1 suppressed whole arms.
_ARM_REGULARISATION = 0.02
#: A Gaussian mixture is fitted to so many rows and principal components, from so many starts. With
#: four starts, parallel groups were often cut across.
_MIXTURE_ROWS, _MIXTURE_FEATURES, _MIXTURE_STARTS = 1000, 8, 10
#: The validation graph's number of rows, and its minimum for each landmark. The time to build the
#: graph grows with the square of its rows.
_VALIDATION_ROWS, _VALIDATION_ROWS_PER_LANDMARK = 10_000, 10
#: There are few landmarks, so k-means on them needs only this fraction of a full search's effort.
_EFFORT = 1 / 16
#: A candidate that can follow any chance gap must separate this many times better than k-means.
#: At 1.5 such candidates won on overlapping blobs, and at 2.1 they lost on shapes that touch.
_HANDICAP = 1.7


class _Candidate(NamedTuple):
    """An embedding in which landmark i has `vectors[i]`, and is in the cluster `groups[i]`."""

    bandwidth: float
    vectors: Array
    groups: Array
    handicap: float = _HANDICAP


class LandmarkGraph:
    """A graph in which two landmarks are linked as strongly as sampled rows are near to both."""

    def __init__(self, sample: Sample, landmarks: Array, backend: Backend) -> None:
        self._sample, self.landmarks, self._backend = sample, landmarks, backend
        self._n_neighbours = min(_LANDMARK_NEIGHBOURS, len(landmarks))
        index = backend.centre_index(landmarks)
        #: Each sampled row's nearest landmarks, and its squared distances to them.
        self._nearest, self._costs = index.nearest_few(sample.rows, self._n_neighbours)
        self._weights = weights = sample.weights / sample.weights.max()
        #: The total weight of the rows that are nearest to each landmark. It is never zero.
        self._total_weights = np.bincount(self._nearest[:, 0], weights, len(landmarks)) + 1e-9
        self._usual_links = self._links_at(_USUAL)
        #: The number of connected components of the graph.
        self.n_components: int = scipy.sparse.csgraph.connected_components(self._usual_links)[0]
        self._spectra: dict[tuple[float, int], tuple[Array, Array]] = {}

    def _links_at(self, bandwidth: float) -> Any:
        """Return the matrix of link strengths between landmarks, with a zero diagonal.

        It is Σ w z zᵀ over the sampled rows, where w is a row's weight, and z has its closeness to
        each landmark. A larger `bandwidth` spreads z more evenly over the row's nearest landmarks.
        """
        codes = self._backend.landmark_weights(self._costs, bandwidth)
        codes *= np.sqrt(self._weights)[:, None]
        matrix = neighbour_matrix(codes, self._nearest, len(self.landmarks))
        links = matrix.T @ matrix
        return links - scipy.sparse.diags_array(links.diagonal())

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
        backend = self._backend
        index = backend.centre_index(self.landmarks)
        nearest, costs = index.nearest_few(sample.rows, self._n_neighbours)
        graph = ValidationGraph(sample, nearest[:, 0], backend)
        centres = search([sample], sample, k, EUCLIDEAN, backend, seed, effort=1)
        plain = backend.centre_index(centres).nearest(sample.rows)

        def scored(candidate: _Candidate) -> tuple[float, Embedding | Linear]:
            bandwidth, vectors, groups, handicap = candidate
            means = self._embedded_landmarks(vectors).means(groups, np.zeros((k, k)), backend)
            index, weights = backend.centre_index(means), backend.landmark_weights(costs, bandwidth)
            # A block has as many rows as there are landmarks, which the memory estimate covers.
            blocks = np.array_split(np.arange(len(costs)), ceil_div(len(costs), len(vectors)))
            labels = [index.nearest(backend.blend(nearest[b], weights[b], vectors)) for b in blocks]
            embedding = Embedding(self.landmarks, self._n_neighbours, bandwidth, vectors)
            return graph.score(np.concatenate(labels), k, handicap), embedding

        with thread_pool(1) as pool:  # It scores each candidate while the next is built.
            others = pool.map(scored, self._candidates(sample, k, seed))
            results = [(graph.score(plain, k), Linear(self.landmarks)), *others]
        return min(results, key=lambda result: result[0])[1]

    def _candidates(self, sample: Sample, k: int, seed: int) -> Iterator[_Candidate]:
        """Yield the embeddings that are compared with plain k-means."""
        gaps, weights = self._separations(), self._total_weights
        # Gaps count as wider where there are few rows, so that noise does not join clusters.
        by_density = gaps / np.sqrt(np.minimum(weights[:, None], weights))
        balanced = _genie(by_density, weights, k, _GINI_LIMIT)
        yield _Candidate(_USUAL, np.eye(k)[balanced], balanced)
        single = _genie(gaps, weights, k, 1)
        if (single == balanced).all():
            return  # Cutting the widest gaps already gives groups of similar size.
        yield _Candidate(_USUAL, np.eye(k)[single], single)  # It finds rare, separate clusters.
        for bandwidth in (_USUAL, _NARROW):
            yield self._spectral(bandwidth, self._sharp_spectrum(bandwidth, k + 1)[1][:, :k], seed)
        if k <= _MAX_WALKED_CLUSTERS:  # Only random walks show the gain of the last two.
            # With its weak links kept, the graph separates arms that meet at a point.
            _, vectors = _spectrum(self._links_at(_WIDE).toarray(), _ARM_REGULARISATION, k)
            yield self._spectral(_WIDE, vectors, seed)
            # A mixture's borders are smooth, and so follow chance gaps less.
            groups = _mixture_groups(sample.rows[:_MIXTURE_ROWS], self.landmarks, k, seed)
            yield _Candidate(_NARROW, np.eye(k)[groups], groups, _HANDICAP**0.5)

    def _sharp_spectrum(self, bandwidth: float, count: int) -> tuple[Array, Array]:
        """Return the `count` lowest eigenvalues of the graph's Laplacian, and their eigenvectors.

        The link strengths at this `bandwidth` are squared first, which weakens thin connections
        between clusters. The result is cached.
        """
        if (bandwidth, count) not in self._spectra:
            links = self._usual_links if bandwidth == _USUAL else self._links_at(bandwidth)
            squared = np.square(links.toarray())
            self._spectra[bandwidth, count] = _spectrum(squared, _REGULARISATION, count)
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

    def _spectral(self, bandwidth: float, eigenvectors: Array, seed: int) -> _Candidate:
        """Return the candidate that clusters the landmarks by k-means on their eigenvectors."""
        # Rotate them to a basis that depends only on their span, and not on LAPACK's signs.
        probes = self._backend.uniforms(seed, np.arange(eigenvectors.size)) - 0.5
        with one_thread():
            rotation, triangle = np.linalg.qr(eigenvectors.T @ probes.reshape(eigenvectors.shape))
            vectors = eigenvectors @ (rotation * np.copysign(1, triangle.diagonal()))
        embedded, k = self._embedded_landmarks(vectors), vectors.shape[1]
        centres = search([embedded], embedded, k, EUCLIDEAN, self._backend, seed, _EFFORT)
        groups = self._backend.centre_index(centres).nearest(embedded.rows)
        return _Candidate(bandwidth, vectors, groups)

    def _embedded_landmarks(self, vectors: Array) -> Sample:
        """Return the landmarks' own features, in the embedding that gives landmark i `vectors[i]`.

        Each is weighted by the total weight of the sampled rows that are nearest to it.
        """
        themselves = np.arange(len(vectors))[:, None]
        features = self._backend.blend(themselves, np.ones(themselves.shape), vectors)
        return Sample.of(features, self._total_weights)


def _mixture_groups(rows: Array, landmarks: Array, k: int, seed: int) -> Array:
    """Return each landmark's component in a Gaussian mixture, which suits long, slanted groups."""
    seed, unit = seed % 2**32, np.float64(np.ptp(rows, axis=0).max())
    pca = PCA(min(_MIXTURE_FEATURES, *rows.shape), random_state=seed)
    # EM's tolerance ends it long before `max_iter`, at which scikit-learn would warn.
    mixture = GaussianMixture(
        k, n_init=_MIXTURE_STARTS, init_params="k-means++", max_iter=10_000, random_state=seed
    )
    with one_thread():
        projected = pca.fit_transform((rows - rows[0]) / unit)
        # A floor under the variances keeps a component from collapsing on a repeated value.
        mixture.set_params(reg_covar=pca.explained_variance_[0] / 1000).fit(projected)
        return mixture.predict(pca.transform((landmarks - rows[0]) / unit))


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


class Edge(NamedTuple):
    """An edge of a graph, between the points numbered `a` and `b`. Edges sort by length."""

    length: float
    a: int
    b: int


def tree_edges(n_nodes: int, lengths_from: Callable[[int], Array]) -> Iterator[Edge]:
    """Yield the edges of a minimum spanning tree, given the lengths from a node to all the nodes.

    This is Prim's algorithm, which needs no full matrix. SciPy's would take a 0 for no edge.
    """
    to_tree, parents = np.full(n_nodes, np.inf), np.zeros(n_nodes, int)
    is_outside, newest = np.ones(n_nodes, bool), 0
    for _ in range(n_nodes - 1):
        is_outside[newest], lengths = False, lengths_from(newest)
        parents[lengths < to_tree] = newest
        np.minimum(to_tree, lengths, out=to_tree)
        newest = int(np.where(is_outside, to_tree, np.inf).argmin())
        yield Edge(float(to_tree[newest]), *sorted((int(parents[newest]), newest)))


def _genie(lengths: Array, weights: Array, k: int, max_gini: float) -> Array:
    """Merge nodes into k groups along their minimum spanning tree, and return each one's group.

    This is the Genie linkage (Gagolewski, Bartoszuk and Cena, 2016). It merges along the shortest
    unused edge. While the Gini index of the groups' sizes is above `max_gini`, that edge must touch
    a smallest group. A limit of 1 gives single linkage. Groups are numbered by their first nodes.

    `lengths` is the matrix of all edges. A group's size is the sum of its nodes' `weights`.
    """
    tree = sorted(tree_edges(len(lengths), lambda node: lengths[node]), key=lambda e: e.length)
    edges, unused = np.array([(a, b) for _, a, b in tree]), np.ones(len(tree), bool)
    groups, sizes = np.arange(len(weights)), weights.copy()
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


# The one score by which clusterings of a sample are compared
#
# Candidates are fitted to the graph of landmarks, so on that graph they look better than k-means
# even in pure noise. They are scored on a nearest-neighbour graph of rows, to which none was
# fitted. The constants were fitted together, on the development sets in docs/accuracy.md.

#: Of 7, 10, 15 and 30 neighbours, 15 gave the cuts that best told shapes from overlapping blobs.
_NEIGHBOURS = 15
#: A link of the typical local length keeps e⁻³ of its strength. With a weaker decay, a thinly
#: populated cluster beside a dense one is not detected.
_SHARPNESS = 3
#: The steps of a random walk. Walks of 16 steps mistook chance gaps in a thin arm for borders.
_WALK_STEPS = 64
#: Random walks take time and memory for each cluster, so they tell at most this many apart.
_MAX_WALKED_CLUSTERS = 16
#: The cost of small clusters. At a third of this, groups of outliers took clusters. At 2.5 times
#: this, true clusters of 1% of the rows were lost.
_SMALL_CLUSTER_COST = 0.005
#: The weight of the chance that two rows share a cluster. At 6, outliers and the tails of blobs
#: were split off. At 10, rare clusters were lost.
_BALANCE = 8


def neighbour_matrix(values: Array, neighbours: Array, n_columns: int) -> Any:
    """Return a CSR matrix that has `values[i, j]` in row i and column `neighbours[i, j]`."""
    starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)  # For SciPy's graphs.
    arrays = values.flatten(), neighbours.astype(np.int32).ravel(), starts
    return scipy.sparse.csr_array(arrays, (len(values), n_columns))


class ValidationGraph:
    """A nearest-neighbour graph of distinct sampled rows, on which clusterings are scored.

    `cells` is the number of each row's nearest landmark.
    """

    def __init__(self, sample: Sample, cells: Array, backend: Backend) -> None:
        rows, tiny = sample.rows, np.finfo(float).tiny
        index = backend.centre_index(rows.astype(np.float64))
        found = index.nearest_few(rows, min(_NEIGHBOURS + 1, len(rows)))
        neighbours, costs = (values[:, 1:] for values in found)  # The nearest is the row itself.
        # Local scaling (Zelnik-Manor and Perona, 2004) treats regions of any density alike. Where
        # rows are sparser than usual, links are weakened, so that noise does not join clusters.
        scale = np.sqrt(costs.mean(axis=1))
        typical = np.maximum(scale[:, None] * scale[neighbours], tiny)
        usual = np.median(typical)
        closeness = backend.decay(_SHARPNESS * costs / typical)
        affinities = closeness * usual / np.maximum(typical, usual)
        # A link has the smaller of its two rows' weights, so a repeated row counts for more only
        # where its neighbours are repeated too.
        self._weights = sample.weights / sample.weights.max()
        strengths = np.minimum(self._weights[:, None], self._weights[neighbours]) * affinities
        self._neighbours, self._cut_strengths = neighbours, strengths * affinities
        links = neighbour_matrix(strengths, neighbours, len(rows))
        links += links.T
        self._degrees = np.maximum(links.sum(axis=1), tiny)
        self._transitions = (scipy.sparse.diags_array(1 / self._degrees) @ links).astype(np.float32)
        #: The borders between landmarks follow no gaps, so this is what a cut costs by chance.
        self._chance_cut = self._cut(cells)

    def score(self, labels: Array, k: int, handicap: float = 1) -> float:
        """Return the score of labels from 0 to k - 1. Lower is better.

        It is a geometric mean of two measures of separation. The cut is low if empty gaps separate
        the clusters. The escape probability counts twice, and is also low for long clusters that
        meet at a point. Unequal sizes raise the score, since a few rows are easy to cut off.

        `handicap` multiplies both measures, for labels that could follow chance gaps in the rows.
        """
        fractions = np.bincount(labels, self._weights, k) / self._weights.sum()
        # Scattered rows have weak links, so as a cluster they count as smaller than compact ones.
        sizes = np.sqrt(fractions * np.bincount(labels, self._degrees, k) / self._degrees.sum())
        # Sorting gives the same clusters the same bits under any numbering.
        fractions, sizes = np.sort([fractions, sizes])
        # The term is 0 for equal sizes. It decides between clusterings that cut no links at all.
        smallness = -(k - 1) * np.log(k * np.maximum(sizes, 1e-9)).mean()
        floor = _SMALL_CLUSTER_COST * self._chance_cut**2 * max(smallness, 0)
        cut, escape = handicap * np.array([self._cut(labels), self._escape(labels, k)]) + floor
        return float(np.cbrt(cut * escape**2) * np.exp(_BALANCE * np.square(fractions).sum()))

    def _cut(self, labels: Array) -> float:
        """Return the fraction of link strength between clusters, with short links stressed."""
        is_cut = labels[:, None] != labels[self._neighbours]
        return self._cut_strengths[is_cut].sum() / (self._cut_strengths.sum() or 1)

    def _escape(self, labels: Array, k: int) -> float:
        """Return the chance that a long random walk ends in another cluster, as a mean of all k."""
        # Past the limit, clusters share columns. Few of those that share one are neighbours.
        columns = labels % _MAX_WALKED_CLUSTERS
        ends_in = np.eye(min(k, _MAX_WALKED_CLUSTERS), dtype=np.float32)[columns]
        for _ in range(_WALK_STEPS):
            ends_in = self._transitions @ ends_in
        ends_in[np.arange(len(labels)), columns] = 0
        leaves = np.bincount(labels, self._degrees * ends_in.sum(axis=1), k)
        volumes = np.bincount(labels, self._degrees, k)
        return np.divide(leaves, volumes, out=np.ones(k), where=volumes > 0).mean()
