"""Judging the adaptive kernel's candidates against plain k-means.

Candidates are fitted to the graph of landmarks, where they cut less than k-means does even in
noise. So they are judged by the labels that they give to rows, on a graph of those rows.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.special

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.row_graph import RowGraph
from kmeans_dask.model.steps.embedding import Embedding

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

    def convexity(self, device: Device) -> float:
        """The share of the rows, but for odd ones, that lie nearest to their own cluster's mean."""
        usual = ~self.are_odd[self.labels]
        sample = self.graph.sample.take(usual)
        clusters, labels = np.unique(self.labels[usual], return_inverse=True)
        means = sample.means(labels, np.zeros((len(clusters), sample.rows.shape[1])), device)
        is_nearest = device.search(means).nearest(sample.rows) == labels
        return float(np.average(is_nearest, weights=sample.weights))

    def agrees_with(self, other: "_Labelling") -> bool:
        k, pairs = self.k, self.labels.astype(np.int64) * self.k + other.labels
        overlap = np.bincount(pairs, self.graph.sample.weights, k * k).reshape(k, k)
        return bool(min(overlap.max(axis).sum() for axis in (0, 1)) >= _AGREEMENT * overlap.sum())


class Judge:
    def __init__(self, sample: Sample, plain_labels: Array, k: int, device: Device) -> None:
        """The sample's rows are distinct, and more than k."""
        self._rows, self._device = sample.rows, device
        self._plain = _Labelling(None, plain_labels, k, RowGraph(sample, _odd_share(k), device))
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
        is_convex = best.convexity(self._device) > _CONVEX
        share = _MOST_ESCAPE_OF_ARMS if is_convex else _MOST_ESCAPE_OVER_SHAPES
        most = self._plain.escape * share
        sound = (a for a in map(self._labelling, smooth) if a.escape < most and not a.are_odd.any())
        arms = min(sound, key=lambda ours: ours.looseness, default=None)
        to_beat = best.looseness * (_TO_DISPLACE if best.candidate else 1)
        return arms if arms and arms.looseness < to_beat else None

    def _labelling(self, candidate: Candidate) -> _Labelling:
        rows, device = self._rows, self._device
        search, step = device.search(candidate.centres), max(1, _BLOCK_VALUES // self._plain.k)
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        labels = [search.nearest(candidate.step.apply(block, device)) for block in blocks]
        return replace(self._plain, candidate=candidate, labels=np.concatenate(labels))

    def _beats_plain(self, ours: _Labelling) -> bool:
        plain = self._plain
        most = plain.cut * (_MOST_CUT_IF_AGREEING if ours.agrees_with(plain) else _MOST_CUT)
        if ours.are_odd.sum() < plain.are_odd.sum() and ours.cut < most + _ODD_CLUSTER_CUT:
            return True  # K-means spends a cluster on outliers, for which a real gap has use.
        if ours.cut >= most:
            return False
        convexity = ours.convexity(self._device)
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
