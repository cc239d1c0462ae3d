"""Lloyd's update for absolute distances, where the best centre is the median of each feature.

A pass counts each cluster's values into bins, and the next looks only inside the bin that holds
the median. Bins remember their least and greatest value, so a few passes end on the exact one.
"""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.outcomes import SumCosts
from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.relocation import FarthestRows
from kmeans_dask.algorithms.updates import Update, Updater
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.histograms import Histogram
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace

#: A histogram of this many cells takes 6 MB. More bins than the most save few passes.
_CELLS, _FEWEST_BINS, _MOST_BINS = 2**18, 4, 256
#: Bins of equal width suit most data. After so many passes, bins by rank bound the worst case.
_EQUAL_WIDTH_PASSES = 5
#: Weights become integers whose total has this many bits, so that twice it fits in an int64.
_MASS_BITS = 61


@dataclass(frozen=True, eq=False)
class _CountValues(Pass[Histogram, Histogram]):
    assigner: NearestCentre
    state: str  #: Under this name, parts keep the rows' labels for the passes that follow.
    weight_shift: int  #: The power of two by which weights become integers.
    bounds: Array
    n_bins: int = 1
    by_rank: bool = False

    def start(self, workspace: Workspace) -> Accumulator[Histogram]:
        return _Counter(self, workspace)

    def merge(self, a: Histogram, b: Histogram) -> Histogram:
        return a.plus(b)

    def finish(self, partial: Histogram) -> Histogram:
        return partial

    def need(self, load: Load) -> Need:
        return medians_need(self.assigner.n_clusters, load)


def medians_need(n_clusters: int, load: Load) -> Need:
    cells = max(_CELLS, _FEWEST_BINS * n_clusters * load.n_features)
    # A histogram's three arrays: on each thread, merged, from the last pass, and being searched.
    n_bytes = 3 * 8 * cells * (load.threads + 3)
    return Need(n_bytes, f"The medians of {n_clusters:,} clusters", "ask for fewer")


class _Counter(Accumulator[Histogram]):
    def __init__(self, pass_: _CountValues, workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        self._histogram = Histogram.empty((*pass_.assigner.centres.shape, pass_.n_bins))
        self._labels, lease = workspace.states.pop(pass_.state, ([], None))
        self._lease = lease or workspace.lease(4 * workspace.n_rows)
        self._chunk_numbers = itertools.count()

    def add(self, chunk: Chunk) -> None:
        pass_, number = self._pass, next(self._chunk_numbers)
        if number < len(self._labels):
            labels = self._labels[number]
        else:
            labels = Labels(pass_.assigner).of(chunk, self._workspace)
            self._labels += [labels] if self._lease else []
        masses = np.ceil(np.ldexp(chunk.weights, pass_.weight_shift)).astype(np.int64)
        self._workspace.device.count_values(
            self._histogram, chunk.rows, masses, labels, pass_.bounds, pass_.by_rank
        )

    def result(self) -> Histogram:
        self._workspace.states[self._pass.state] = self._labels, self._lease
        return self._histogram


class _Middle(NamedTuple):
    """By cluster and feature, what a histogram says about the median."""

    low: Array  #: It is at least this,
    high: Array  #: and at most this unless it `is_known`.
    is_known: Array
    median: Array
    mass_below: Array  #: Of the values under `low`.


def _middle_of(found: Histogram, mass_below: Array, total: Array) -> _Middle:
    def at(values: Array, bins: Array) -> Array:
        return np.take_along_axis(values, bins[..., None], -1)[..., 0]

    running = mass_below[..., None] + found.mass.cumsum(axis=-1)
    lower = (2 * running >= total[..., None]).argmax(axis=-1)
    upper = (2 * running > total[..., None]).argmax(axis=-1)
    low, high = at(found.least, lower), at(found.most, lower)
    # With half the mass on each side of a gap, the median is the middle of that gap.
    is_known = (lower != upper) | (low == high)
    with np.errstate(invalid="ignore"):
        median = (high + at(found.least, upper)) / 2
    return _Middle(low, high, is_known, median, at(running, lower) - at(found.mass, lower))


class MedianUpdater(Updater):
    def update(self, centres: Array) -> Update:
        view, assigner = self.view, NearestCentre(centres, self.metric)
        state = view.executor.new_state_key()
        everything = np.tile([-np.inf, np.inf], (*centres.shape, 1))
        counting = _CountValues(assigner, state.name, self._weight_shift(), everything)
        whole, costed = view.run_together(counting, SumCosts(assigner))
        medians = self._medians(counting, whole)
        empty = np.flatnonzero(whole.mass[:, 0, 0] == 0)
        if len(empty):
            far = view.run(FarthestRows(assigner, len(empty))).sample
            medians[empty] = centres[empty]
            medians[empty[: len(far.rows)]] = far.rows
        return Update(medians, float(costed.inertia))

    def _weight_shift(self) -> int:
        weights = profile(self.view).weight_magnitudes
        heaviest = int(np.frexp(weights.largest[0])[1]) if weights else 0
        return _MASS_BITS - self.view.n_rows.bit_length() - heaviest

    def _medians(self, counting: _CountValues, found: Histogram) -> Array:
        total = found.mass.sum(axis=-1)
        medians = np.zeros(total.shape)
        mass_below = np.zeros_like(total)
        pending = total > 0
        rows_per_cluster = self.view.n_rows // len(medians)
        n_bins = max(_FEWEST_BINS, min(_MOST_BINS, _CELLS // medians.size, rows_per_cluster // 4))
        for turn in itertools.count():
            middle = _middle_of(found, mass_below, total)
            medians = np.where(pending & middle.is_known, middle.median, medians)
            pending, mass_below = pending & ~middle.is_known, middle.mass_below
            if not pending.any():
                break
            bounds = np.stack([np.where(pending, middle.low, np.inf), middle.high], axis=-1)
            by_rank = turn >= _EQUAL_WIDTH_PASSES
            found = self.view.run(replace(counting, bounds=bounds, n_bins=n_bins, by_rank=by_rank))
        return medians + 0.0  # Whether a zero is negative could depend on the order of the rows.
