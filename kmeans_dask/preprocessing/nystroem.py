"""The fitting of a kernel's transform by the Nyström method.

Landmarks are the few rows through which the kernel features of every row are computed. This module
places them on a sample of the input. It then fits a classical kernel's `KernelMap`, or has
`adaptive` choose the adaptive kernel's transform.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kmeans_dask import defaults
from kmeans_dask.backends import UNWEIGHTED, Array, Backend, derive
from kmeans_dask.engine.chunks import apply_transforms, split_encoding
from kmeans_dask.engine.config import one_thread
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.model import assigners, model
from kmeans_dask.model.transforms import Components, KernelMap, KernelTransform, Linear, norm_of
from kmeans_dask.preprocessing.adaptive import LandmarkGraph, distinct_rows
from kmeans_dask.solvers.initialization import feature_map
from kmeans_dask.solvers.sample_fit import SampleFit, greedy_rows
from kmeans_dask.solvers.sampling import Draw, Sample, draw

#: The size of the sample. A hundred rows for each of the default 1,000 landmarks give stable links.
#: A sample of wide rows stays within 64 MB, but always has a few rows for each landmark.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES, _MIN_ROWS_PER_LANDMARK = 100_000, 2**23, 8
#: Landmarks need only cover the rows, so a short k-means on a few rows per landmark is enough.
_ROWS_PER_LANDMARK, _ITERATIONS, _SEEDS_PER_ROUND = 20, 10, 4
#: Fewer landmarks than this cannot outline a cluster.
_LANDMARKS_PER_CLUSTER = 4
#: The number of sampled rows among which representatives are chosen: a few for each landmark.
_REPRESENTATIVE_POOL = 8192
#: The number of float64 matrices of landmarks × landmarks that a fit holds at once.
_MATRICES = 8
#: A sampled row's ten landmarks, with a distance and a weight each, also as CSR and its transpose.
_NEIGHBOUR_BYTES_PER_ROW = 600
#: A column dominates if its standard deviation is this many times that of all the others together.
_DOMINANCE = 10


class FittedKernel(NamedTuple):
    """A kernel's fitted transform, with the by-products that a clustering model needs."""

    transform: KernelTransform
    sampled_rows: Array  #: Raw rows, among which each cluster's representative is chosen.
    eigengap: float | None = None  #: Only the adaptive kernel has an eigengap.

    def representatives(self, points: Points, centres: Array) -> Array:
        """Return the sampled row that is nearest to each centre, in the input's units.

        The rows are compared with `centres` after the transforms of `points`.
        """
        encoding, others = split_encoding(points.transforms)
        rows = apply_transforms(encoding, self.sampled_rows, points.backend)
        return model.nearest_rows(rows, others, centres)


@dataclass(frozen=True, eq=False)
class KernelSettings:
    """The checked kernel settings of `KernelKMeans` or `Nystroem`. None stands for the default."""

    kernel: str
    n_components: int | None
    gamma: float | None
    degree: int
    coef0: float
    landmarks: str | Array | None
    n_clusters: int = 1

    @property
    def is_adaptive(self) -> bool:
        return self.kernel == "adaptive"

    @property
    def _max_landmarks(self) -> int:
        """The number of landmarks, unless the input has too few distinct rows for so many."""
        if isinstance(self.landmarks, np.ndarray):
            return len(self.landmarks)
        adaptive = max(defaults.ADAPTIVE_LANDMARKS, _LANDMARKS_PER_CLUSTER * self.n_clusters)
        return self.n_components or (adaptive if self.is_adaptive else defaults.CLASSICAL_LANDMARKS)

    def max_width(self, n_rows: int, n_features: int) -> int:
        """Return the largest number of features that the kernel can give for such an input."""
        if self.is_adaptive:  # The adaptive kernel may fall back to the rows themselves.
            return max(self.n_clusters, n_features)
        return min(self._max_landmarks, n_rows)

    def _sample_size(self, n_rows: int, n_features: int) -> int:
        """Return the number of rows in the sample on which the kernel is fitted."""
        usual = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // n_features)
        return min(max(usual, _MIN_ROWS_PER_LANDMARK * self._max_landmarks), n_rows)

    def estimate_memory(self, n_rows: int, workload: Workload) -> MemoryEstimate:
        """Return the memory that fitting the kernel takes, for its sample and its matrices."""
        n_landmarks = min(self._max_landmarks, n_rows)
        size = self._sample_size(n_rows, workload.n_features)
        # The sample is held as drawn and as scaled, and its rows' neighbours in several forms.
        sample = size * (3 * 8 * workload.n_features + _NEIGHBOUR_BYTES_PER_ROW)
        purpose, remedy = f"A kernel on {n_landmarks:,} landmarks", "lower n_components"
        return MemoryEstimate(8 * _MATRICES * n_landmarks**2 + sample, purpose, remedy)

    def sample_draw(self, raw: Points, seed: int) -> Draw:
        """Return the reduction that draws the kernel's sample. Raise if memory is too small."""
        raw.executor.require(self.estimate_memory(raw.n_rows, raw.workload))
        size = self._sample_size(raw.n_rows, raw.n_features)
        return Draw.uniform(raw, size, derive(seed, "landmarks"))

    def fit(self, points: Points, seed: int) -> FittedKernel:
        """Fit the kernel for a clustering, and warn if the data does not suit it."""
        if not self.is_adaptive:
            transform, sample = self.classical_map(points, seed)
            rows = sample.rows[:_REPRESENTATIVE_POOL].copy()
            scaled = apply_transforms(points.transforms, rows, points.backend)
            _warn_of_dominant_column(points, scaled)
            return FittedKernel(transform, rows)
        graph, sample = self.graph(points, seed)
        k = self.n_clusters
        rows = sample.rows[: max(_REPRESENTATIVE_POOL, 2 * self._max_landmarks)].copy()
        best = graph.best_transform(k, seed)
        if isinstance(best, Linear):
            points.listener.notice("The kernel found no better clusters than plain k-means does.")
        if graph.n_components > k:
            points.listener.warning(
                f"The data falls into {graph.n_components} separate pieces, more than n_clusters="
                f"{k}, so some are joined arbitrarily. Ask for more clusters."
            )
        return FittedKernel(best, rows, float(graph.eigengaps(k)[-1]))

    def classical_map(self, points: Points, seed: int) -> tuple[KernelMap, Sample]:
        """Fit a kernel with a fixed formula, such as RBF: any kernel but the adaptive one.

        Return its transform, and the sample of untransformed rows that was drawn for the fit.
        """
        landmarks, sample = self._place_landmarks(points, seed)
        gamma = self.gamma or _default_gamma(self.kernel, landmarks, points.backend)
        unfitted = KernelMap(self.kernel, gamma, self.degree, self.coef0, landmarks, np.empty(0))
        matrix = unfitted.kernel_values(landmarks, points.backend)
        if not np.isfinite(matrix).all():
            raise SettingError("The polynomial kernel overflows. Lower gamma or degree.")
        return replace(unfitted, normalisation=_inverse_root(matrix, points.backend)), sample

    def graph(self, points: Points, seed: int) -> tuple[LandmarkGraph, Sample]:
        """Return the adaptive kernel's landmark graph, and the raw sample that it was built on."""
        landmarks, sample = self._place_landmarks(points, seed)
        _, transformed = sample.after_transforms(points.transforms, points.backend)
        _warn_of_dominant_column(points, transformed.rows)
        return LandmarkGraph(transformed, landmarks, points.backend), sample

    def _place_landmarks(self, points: Points, seed: int) -> tuple[Array, Sample]:
        """Return the landmarks, after the transforms of `points`, and a sample of the raw rows."""
        sample = draw(points.raw, self.sample_draw(points.raw, seed))
        if isinstance(self.landmarks, np.ndarray):
            return apply_transforms(points.transforms, self.landmarks, points.backend), sample
        count = self._max_landmarks
        distinct = distinct_rows(sample.take(slice(_ROWS_PER_LANDMARK * count)))
        _, pool = distinct.after_transforms(points.transforms, points.backend)
        if self.is_adaptive and self.n_components is None:
            # Links come from the rows between landmarks, so only half the rows become landmarks.
            count = min(count, max(_LANDMARKS_PER_CLUSTER * self.n_clusters, len(pool.rows) // 2))
        method = self.landmarks or ("kmeans" if self.is_adaptive else "uniform")
        if method == "uniform" or count >= len(pool.rows):
            return pool.rows[:count].astype(np.float64), sample
        # A short k-means covers the rows more evenly than random rows do.
        backend, seed = points.backend, derive(seed, "spread")
        first = pool.rows[greedy_rows(pool, "squared", count, seed, backend, _SEEDS_PER_ROUND)]
        fit = SampleFit(pool, first.astype(np.float64), assigners.EUCLIDEAN, backend)
        return fit.iterate(_ITERATIONS), sample


def _default_gamma(kernel: str, landmarks: Array, backend: Backend) -> float:
    """Return the gamma for `gamma="auto"`: one over the median cost between two landmarks.

    The polynomial kernel uses the landmarks' median squared length instead.
    """
    if kernel == "polynomial":
        sizes = np.square(landmarks).sum(axis=1)
    else:
        sizes = backend.costs(landmarks, landmarks, norm_of(kernel))
    return 1 / float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _inverse_root(matrix: Array, backend: Backend) -> Array:
    """Return the pseudo-inverse square root of the landmarks' kernel matrix.

    Eigenvalues within rounding of zero are dropped, so a repeated landmark changes nothing.
    """
    with one_thread():
        values, vectors = scipy.linalg.eigh(matrix)
    kept = values > len(values) * np.finfo(float).eps * max(values[-1], 0)
    root = backend.products(vectors[:, kept] / np.sqrt(values[kept]), vectors[:, kept])
    return np.ascontiguousarray(root)


def _warn_of_dominant_column(points: Points, rows: Array) -> None:
    """Warn if one column of the sampled `rows` varies so much that it decides the clusters."""
    if any(isinstance(transform, Components) for transform in points.transforms):
        return  # Principal components are meant to differ in variance, and have no names.
    variances = points.backend.describe(rows, UNWEIGHTED)[0].variance
    widest = int(variances.argmax())
    names = feature_map(points).column_names if points.feature_names else None
    others = np.delete(variances, widest).sum()
    if variances[widest] > _DOMINANCE**2 * others > 0:
        points.listener.warning(
            f"Column {names[widest] if names else widest!r} varies "
            f"{np.sqrt(variances[widest] / others):,.3g} times as much as the others together, so "
            "the clusters depend almost only on it. Consider `scale: standard`."
        )
