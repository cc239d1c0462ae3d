"""Joining landmarks along their minimum spanning tree, under a limit on unequal sizes.

This is Genie (Gagolewski, Bartoszuk and Cena, 2016). While the Gini index of the groups' sizes is
above the limit, the next link must take in a smallest group. A limit of 1 gives single linkage.

A graph of rows and their nearest neighbours, and how much of it a labelling cuts.

Judging the adaptive kernel's candidates against plain k-means.

Candidates are fitted to the graph of landmarks, where they cut less than k-means does even in
noise. So they are judged by the labels that they give to rows, on a graph of those rows.

The adaptive kernel: vectors on a graph of landmarks, extended to every row.

A row is coded by its nearest landmarks, with a bandwidth of its own. Landmarks are joined as
strongly as rows share them. A row's features mix its landmarks' vectors: the graph's lowest
eigenvectors, or the indicators of a linkage. Plain k-means stays unless one does clearly better.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, uniforms
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.model.transforms import Embedding, Linear
from kmeans_dask.preprocessing.decomposition import one_thread
from kmeans_dask.preprocessing.nystroem import distinct
from kmeans_dask.solvers.breathing import breathing_on
from kmeans_dask.solvers.coreset import greedy_centres
from kmeans_dask.solvers.sampling import Sample


def spanning_tree(lengths: Array) -> Array:
    """Prim's algorithm on a full matrix. The links as (m - 1, 2), shortest first."""
    m = len(lengths)
    reach, via, outside = lengths[0].copy(), np.zeros(m, int), np.arange(m) > 0
    links = np.empty((m - 1, 2), int)
    for link in links:
        new = np.where(outside, reach, np.inf).argmin()
        link[:], outside[new] = (via[new], new), False
        via[lengths[new] < reach] = new
        np.minimum(reach, lengths[new], out=reach)
    return links[np.argsort(lengths[*links.T], kind="stable")]


def link_up(links: Array, masses: Array, k: int, most_gini: float) -> Array:
    """Each landmark's group, numbered in the order of their first members."""
    groups, sizes = np.arange(len(masses)), masses.copy()
    unused = np.ones(len(links), bool)
    for count in range(len(masses), k, -1):
        ranked, allowed = np.sort(sizes)[:count], unused
        spread = (ranked * np.arange(1 - count, count, 2)).sum()
        if spread > most_gini * (count - 1) * ranked.sum():
            smallest = (sizes == ranked[0])[groups]
            allowed = unused & (smallest[links[:, 0]] | smallest[links[:, 1]])
        link = allowed.argmax()
        stays, joins = sorted(groups[links[link]])
        groups[groups == joins], unused[link] = stays, False
        sizes[stays], sizes[joins] = sizes[stays] + sizes[joins], np.inf
    return np.unique(groups, return_inverse=True)[1]


#: Of 7, 10, 15 and 30, the count whose cuts best told shapes from blobs that overlap.
_ROW_NEIGHBOURS = 15
#: A link of the usual length keeps e⁻² of its strength. With less, a sparse cluster beside a dense
#: one is not seen.
_SHARPNESS = 2
#: A link of so many usual lengths keeps e⁻⁸ of its strength, and holds no piece together.
_LONG_LINK = 2
#: Half of a walk's steps. Walks of 16 steps still took chance gaps along a thin arm for borders.
_HALF_WALK = 32


class RowGraph:
    def __init__(self, sample: Sample, least_share: float, backend: Backend) -> None:
        """The rows are distinct, and at least two. Smaller pieces than `least_share` are strays."""
        self.sample = sample
        n, count = len(sample.rows), min(_ROW_NEIGHBOURS, len(sample.rows) - 1)
        search = backend.search(sample.rows.astype(np.float64))
        # Each row's nearest is itself.
        others, costs = (found[:, 1:] for found in search.nearest_few(sample.rows, count + 1))
        # By the lighter end, so that a row that repeats counts only where its neighbours do too.
        weights = sample.weights / sample.weights.max()
        strengths = np.minimum(weights[:, None], weights[others])
        # Local scaling (Zelnik-Manor and Perona, 2004) treats dense and sparse regions alike.
        reach = np.sqrt(costs.mean(axis=1))
        usual = np.maximum(reach[:, None] * reach[others], np.finfo(float).tiny)
        nearness = backend.decay(_SHARPNESS * costs / usual)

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


# Shares of what k-means cuts.
#: Chance seldom gave less on 80 drawn sets of blobs. Shapes that touch gave 0.3 to 0.57.
_MOST_CUT = 0.6
#: A candidate that nearly agrees with k-means has little to gain, so it must be twice as clear.
_MOST_CUT_IF_AGREEING = _MOST_CUT / 2
#: Gaps so clean need no other evidence.
_CLEAN_CUT = 0.01

# Shares of the walks that escape from the clusters of k-means.
#: For arms, which show no gap. Blobs that overlap gave 0.98 or more.
_MOST_ESCAPE_OF_ARMS = 0.95
#: For arms to displace a shape with gaps. Cutting across such shapes gave 0.82 or more.
_MOST_ESCAPE_OVER_SHAPES = 0.8

#: Against that of k-means. Shapes that touch gave up to 1.1, and tails that were split off at a
#: chance gap 1.4 or more.
_MOST_LOOSENESS = 1.25
#: Arms must be so much tighter than a shape with gaps. At 1, parallel bars were cut across.
_TO_DISPLACE = 0.85
#: Walks take rows × k in time and memory, and few arms can meet at one point.
_MOST_WALKED = 32

#: Cuts below this are as good as none.
_NO_CUT = 1e-6
#: A cluster is a few odd rows if it is below both a share of all rows and one of the mean size.
#: Rare values in tables make groups of about 1%.
_ODD_SHARE, _ODD_SHARE_OF_MEAN = 0.02, 0.15
#: The cut that is worth freeing such a cluster. Halving a blob of 10,000 rows cuts 7 times this.
_ODD_CLUSTER_CUT = 0.002
#: Convexity. Blobs that were parted along the graph had more than the first. Rings, moons and
#: spirals had less than the second.
_CONVEX, _CURVED = 0.9, 0.8
#: The share of the mass on which two labellings must agree to count as one.
_AGREEMENT = 0.95
#: Features that are held at once: 8 MB.
_BLOCK_VALUES = 2**20


class Candidate(NamedTuple):
    step: Embedding
    centres: Array  #: In its features.
    landmark_cut: float  #: On the graph of landmarks, which has more rows behind it.


def _odd_share(k: int) -> float:
    return min(_ODD_SHARE, _ODD_SHARE_OF_MEAN / k)


@dataclass(frozen=True, eq=False)
class _Labelling:
    """A candidate's labels on the judge's rows, and what can be measured of them."""

    candidate: Candidate | None  #: None stands for plain k-means.
    labels: Array
    k: int
    graph: RowGraph

    @functools.cached_property
    def cut(self) -> float:
        return self.graph.cut(self.labels, self.k)

    @functools.cached_property
    def escape(self) -> float:
        return self.graph.escape(self.labels, self.k)

    @property
    def unevenness(self) -> float:
        """k over the effective number of clusters: 1 for equal sizes, and at most k."""
        masses = np.bincount(self.labels, self.graph.sample.weights, self.k)
        return self.k / math.exp(scipy.special.entr(masses / masses.sum()).sum())

    @property
    def looseness(self) -> float:
        """Uneven sizes count against it, since a tail can be split off at any chance gap."""
        return self.escape * self.unevenness

    @property
    def are_odd(self) -> Array:
        """By cluster. Strays do not count, or several groups of them would pass for a cluster."""
        weights = self.graph.sample.weights
        masses = np.bincount(self.labels, weights * ~self.graph.is_stray, self.k)
        return masses < _odd_share(self.k) * weights.sum()

    def convexity(self, backend: Backend) -> float:
        """The share of the rows, but for odd ones, that lie nearest to their own cluster's mean."""
        usual = ~self.are_odd[self.labels]
        sample = self.graph.sample.take(usual)
        clusters, labels = np.unique(self.labels[usual], return_inverse=True)
        means = sample.means(labels, np.zeros((len(clusters), sample.rows.shape[1])), backend)
        is_nearest = backend.search(means).nearest(sample.rows) == labels
        return float(np.average(is_nearest, weights=sample.weights))

    def agrees_with(self, other: "_Labelling") -> bool:
        k, pairs = self.k, self.labels.astype(np.int64) * self.k + other.labels
        overlap = np.bincount(pairs, self.graph.sample.weights, k * k).reshape(k, k)
        return bool(min(overlap.max(axis).sum() for axis in (0, 1)) >= _AGREEMENT * overlap.sum())


class Judge:
    def __init__(self, sample: Sample, plain_labels: Array, k: int, backend: Backend) -> None:
        """The sample's rows are distinct, and more than k."""
        self._rows, self._backend = sample.rows, backend
        self._plain = _Labelling(None, plain_labels, k, RowGraph(sample, _odd_share(k), backend))
        self._is_line = np.count_nonzero(np.ptp(sample.rows, axis=0)) == 1
        self.takes_walks = k <= _MOST_WALKED and not self._is_line
        self.plain_is_flawless = self._plain.cut < _NO_CUT and not self._plain.are_odd.any()

    def agrees_with_plain(self, candidate: Candidate) -> bool:
        return self._labelling(candidate).agrees_with(self._plain)

    def choose(self, sharp: list[Candidate], smooth: list[Candidate]) -> Candidate | None:
        """None if plain k-means wins. `sharp` candidates follow gaps, and `smooth` ones arms."""
        shapes = filter(self._beats_plain, map(self._labelling, sharp))
        best = min(shapes, key=self._rank, default=self._plain)
        arms = self._arms(smooth, best) if smooth else None
        return (arms or best).candidate

    def _arms(self, smooth: list[Candidate], best: _Labelling) -> _Labelling | None:
        """Arms that meet have no gap between them, but a walk seldom leaves its own."""
        is_convex = best.convexity(self._backend) > _CONVEX
        share = _MOST_ESCAPE_OF_ARMS if is_convex else _MOST_ESCAPE_OVER_SHAPES
        most = self._plain.escape * share
        sound = (a for a in map(self._labelling, smooth) if a.escape < most and not a.are_odd.any())
        arms = min(sound, key=lambda ours: ours.looseness, default=None)
        to_beat = best.looseness * (_TO_DISPLACE if best.candidate else 1)
        return arms if arms and arms.looseness < to_beat else None

    def _labelling(self, candidate: Candidate) -> _Labelling:
        rows, backend = self._rows, self._backend
        search, step = backend.search(candidate.centres), max(1, _BLOCK_VALUES // self._plain.k)
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        labels = [search.nearest(candidate.step.apply(block, backend)) for block in blocks]
        return replace(self._plain, candidate=candidate, labels=np.concatenate(labels))

    def _beats_plain(self, ours: _Labelling) -> bool:
        plain = self._plain
        most = plain.cut * (_MOST_CUT_IF_AGREEING if ours.agrees_with(plain) else _MOST_CUT)
        if ours.are_odd.sum() < plain.are_odd.sum() and ours.cut < most + _ODD_CLUSTER_CUT:
            return True  # K-means spends a cluster on outliers, for which a real gap has use.
        if ours.cut >= most:
            return False
        convexity = ours.convexity(self._backend)
        if ours.are_odd.any() and convexity > _CONVEX:
            return False  # It spends clusters on odd rows, and finds no shape among the others.
        if ours.cut < _CLEAN_CUT * plain.cut:
            return True
        if self._is_line:
            return False  # Every cluster on a line is convex, and chance gaps are common there.
        if convexity < _CURVED or not self.takes_walks:
            return True
        return ours.looseness < _MOST_LOOSENESS * plain.looseness

    def _rank(self, ours: _Labelling) -> float:
        """Lower is better. The cut that the candidate was fitted to counts half as much."""
        assert ours.candidate
        on_rows = ours.cut + _CLEAN_CUT * self._plain.cut
        on_landmarks = ours.candidate.landmark_cut + _NO_CUT
        return on_rows * math.sqrt(on_landmarks) * ours.unevenness


#: As in scikit-learn's graph of nearest neighbours.
_LANDMARK_NEIGHBOURS = 10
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
    def __init__(self, sample: Sample, landmarks: Array, backend: Backend) -> None:
        self.landmarks = landmarks
        self._sample, self._backend = sample, backend
        self._neighbours = min(_LANDMARK_NEIGHBOURS, len(landmarks))
        search = backend.search(landmarks)
        self.indices, self.costs = search.nearest_few(sample.rows, self._neighbours)
        weights = sample.weights / sample.weights.max()
        self.masses = np.bincount(self.indices[:, 0], weights, len(landmarks)) + 1e-9
        self.shared = {h: self._sharing(h, weights) for h in _BANDWIDTHS}
        self._spectra: dict[tuple[float, int], tuple[Array, Array]] = {}

    def _sharing(self, bandwidth: float, weights: Array) -> Any:
        """Σ w z zᵀ over the rows' codes z, with nothing on the diagonal."""
        codes = self._backend.shares(self.costs, bandwidth) * np.sqrt(weights)[:, None]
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
        squares = self._backend.costs(self.landmarks, self.landmarks).copy()
        owners = np.broadcast_to(self.indices[:, :1], self.indices.shape)
        np.minimum.at(squares, (owners.ravel(), self.indices.ravel()), self.costs.ravel())
        return np.sqrt(squares) + np.sqrt(squares.T)

    def embedding(self, k: int, seed: int) -> Embedding | Linear:
        """The step of the best candidate."""
        size = max(_JUDGED_ROWS, _JUDGED_PER_LANDMARK * len(self.landmarks))
        rows = distinct(self._sample.take(slice(size)), size)
        if not 1 < k < len(rows.rows) or k > len(self.landmarks):
            return Linear(self.landmarks)
        judge = Judge(rows, self._k_means(rows, k, seed), k, self._backend)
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
        centres = self._places(vectors).means(groups, np.zeros((k, k)), self._backend)
        step = Embedding(self.landmarks, self._neighbours, bandwidth, vectors)
        return Candidate(step, centres, normalised_cut(links, groups, k))

    def _places(self, vectors: Array) -> Sample:
        """The landmarks among the features."""
        themselves = np.arange(len(vectors))[:, None]
        places = self._backend.blend(themselves, np.ones(themselves.shape), vectors)
        return Sample.of(places, self.masses)

    def _k_means(self, sample: Sample, k: int, seed: int) -> Array:
        centres = greedy_centres(sample, "squared", k, seed, self._backend)
        with breathing_on(sample, EUCLIDEAN, len(centres), self._backend) as breathing:
            centres = breathing.improve(centres, seed, _EFFORT)
        return self._backend.search(centres).nearest(sample.rows)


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
