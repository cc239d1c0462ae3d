"""Judging the adaptive kernel's candidates against plain k-means.

Candidates are fitted to the graph of landmarks, where they cut less than k-means does even in
noise. So they are judged by the labels that they give to rows, on a graph of those rows.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.row_graph import RowGraph
from kmeans_dask.model.steps.embedding import Embedding

#: The share of k-means's cut that a candidate must stay below. On 80 drawn sets of overlapping
#: blobs chance gave 0.6 or more with few exceptions, and shapes that touch gave 0.3 to 0.57.
_MOST_CUT = 0.6
#: On a line every cluster is convex and chance gaps are common, so only a clean gap counts.
_MOST_CUT_ON_A_LINE = 0.02
#: The same for the escape of a long walk, in which chance plays a smaller part.
_MOST_ESCAPE = 0.8
#: Cuts below this are as good as none, and the earlier candidate stays.
_NO_CUT = 1e-6
#: As good as none, too, among candidates that cut so small a share of what k-means does.
_SLIGHT_CUT = 0.01
#: A cluster is a few odd rows if it is below both a share of all rows and one of the mean size.
#: Rare values in tables make groups of about 1%.
_ODD_SHARE, _ODD_SHARE_OF_MEAN = 0.02, 0.15
#: Clusters are convex if so large a share of their rows lies nearest to its own mean. Blobs that
#: were parted along the graph had over 0.9, and rings and moons under 0.8.
_CONVEX = 0.9
#: The share of the mass on which two labellings must agree to count as one.
_AGREEMENT = 0.95
#: Features that are held at once: 8 MB.
_BLOCK_VALUES = 2**20


class Candidate(NamedTuple):
    step: Embedding
    centres: Array  #: In its features.
    landmark_cut: float  #: On the graph of landmarks, which has more rows behind it.


class _Entry(NamedTuple):
    candidate: Candidate | None  #: None stands for plain k-means.
    labels: Array
    cut: float


class Judge:
    def __init__(self, sample: Sample, plain_labels: Array, k: int, device: Device) -> None:
        """The sample's rows are distinct, and more than k."""
        self._sample, self._k, self._device = sample, k, device
        self._graph = RowGraph(sample, device)
        self._plain = _Entry(None, plain_labels, self._graph.cut(plain_labels, k))

    @property
    def can_be_beaten(self) -> bool:
        return self._plain.cut > _NO_CUT

    def agrees_with_plain(self, candidate: Candidate) -> bool:
        k, pairs = self._k, self._labels(candidate) * np.int64(self._k) + self._plain.labels
        overlap = np.bincount(pairs, self._sample.weights, k * k).reshape(k, k)
        return bool(min(overlap.max(axis).sum() for axis in (0, 1)) >= _AGREEMENT * overlap.sum())

    def choose(self, sharp: list[Candidate], smooth: Candidate | None) -> Candidate | None:
        """None if plain k-means wins. `sharp` candidates follow gaps, and `smooth` needs none."""
        is_line = np.count_nonzero(np.ptp(self._sample.rows, axis=0)) == 1
        most_cut = self._plain.cut * (_MOST_CUT_ON_A_LINE if is_line else _MOST_CUT)
        entries = (entry for entry in map(self._entry, sharp) if entry.cut < most_cut)
        sound = (entry for entry in entries if not self._only_sets_odd_rows_apart(entry.labels))
        best = min(sound, key=self._rank, default=self._plain)
        if smooth and not is_line and self._holds_walks_better(self._labels(smooth), best):
            return smooth
        return best.candidate

    def _labels(self, candidate: Candidate) -> Array:
        rows, device = self._sample.rows, self._device
        search, step = device.search(candidate.centres), max(1, _BLOCK_VALUES // self._k)
        blocks = (rows[start : start + step] for start in range(0, len(rows), step))
        return np.concatenate([search.nearest(candidate.step.apply(b, device)) for b in blocks])

    def _entry(self, candidate: Candidate) -> _Entry:
        labels = self._labels(candidate)
        return _Entry(candidate, labels, self._graph.cut(labels, self._k))

    def _shares(self, labels: Array) -> Array:
        masses = np.bincount(labels, self._sample.weights, self._k)
        return masses / masses.sum()

    def _unevenness(self, labels: Array) -> float:
        """k over the effective number of clusters: 1 for equal sizes, and at most k."""
        return self._k / math.exp(scipy.special.entr(self._shares(labels)).sum())

    def _are_odd(self, labels: Array) -> Array:
        """By cluster."""
        return self._shares(labels) < min(_ODD_SHARE, _ODD_SHARE_OF_MEAN / self._k)

    def _only_sets_odd_rows_apart(self, labels: Array) -> bool:
        """Whether it spends clusters on odd rows, and finds no shape among the others."""
        are_odd = self._are_odd(labels)
        if not are_odd.any():
            return False
        usual = ~are_odd[labels]
        sample, (_, labels) = (
            self._sample.take(usual),
            np.unique(labels[usual], return_inverse=True),
        )
        means = sample.means(
            labels, np.zeros((labels.max() + 1, sample.rows.shape[1])), self._device
        )
        is_nearest = self._device.search(means).nearest(sample.rows) == labels
        return bool(np.average(is_nearest, weights=sample.weights) > _CONVEX)

    def _rank(self, entry: _Entry) -> float:
        """Lower is better. The cut that the candidate was fitted to counts half as much."""
        assert entry.candidate
        on_rows = entry.cut + _SLIGHT_CUT * self._plain.cut
        on_landmarks = entry.candidate.landmark_cut + _NO_CUT
        return on_rows * math.sqrt(on_landmarks) * self._unevenness(entry.labels)

    def _holds_walks_better(self, labels: Array, best: _Entry) -> bool:
        """Arms that meet have no gap between them, but a walk seldom leaves its own."""
        if self._are_odd(labels).any():
            return False
        escape, k = self._graph.escape, self._k
        ours, plain = escape(labels, k), escape(self._plain.labels, k)
        if ours >= _MOST_ESCAPE * plain:
            return False
        theirs = escape(best.labels, k) if best.candidate else plain
        return ours * self._unevenness(labels) < theirs * self._unevenness(best.labels)
