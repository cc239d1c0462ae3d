"""Landmarks: the few rows through which every row's kernel features are found.

Fitting the classical Nyström map.
"""

import numpy as np
import scipy.linalg

from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.model.assigners import EUCLIDEAN
from kmeans_dask.model.transforms import Kernel, KernelMap, norm_of
from kmeans_dask.preprocessing.decomposition import one_thread
from kmeans_dask.solvers.breathing import rough_fitter
from kmeans_dask.solvers.coreset import greedy_rows
from kmeans_dask.solvers.sampling import Draw, Sample

#: A hundred rows for each of the usual landmarks settle their links. Wide rows stay within 64 MB.
_MOST_ROWS, _MOST_VALUES, _FEWEST_PER_LANDMARK = 100_000, 2**23, 8
#: Landmarks need only cover the rows, so a short k-means on a few rows for each will do.
_ROWS_PER_LANDMARK, _ITERATIONS, _SEEDS_PER_ROUND = 20, 10, 4
#: m × m matrices of float64 that a fit holds at once.
_MATRICES = 8
#: Ten neighbours with a cost and a share each, also in a sparse matrix and its transpose.
_BYTES_PER_CODE = 600


def landmarks_memory(n_landmarks: int, n_rows: int, load: Workload) -> MemoryEstimate:
    size = min(_sample_rows(n_landmarks, load.n_features), n_rows)
    # The sample as drawn and as scaled, and its rows' neighbours in several forms.
    sample = size * (3 * 8 * load.n_features + _BYTES_PER_CODE)
    purpose = f"A kernel on {n_landmarks:,} landmarks"
    return MemoryEstimate(8 * _MATRICES * n_landmarks**2 + sample, purpose, "lower n_components")


def _sample_rows(n_landmarks: int, n_features: int) -> int:
    return max(min(_MOST_ROWS, _MOST_VALUES // n_features), _FEWEST_PER_LANDMARK * n_landmarks)


def landmark_draw(raw: Points, n_landmarks: int, seed: int) -> Draw:
    """Of the rows to place landmarks on."""
    return Draw.uniform(raw, _sample_rows(n_landmarks, raw.n_features), derive(seed, "landmarks"))


def distinct(sample: Sample, n_landmarks: int) -> Sample:
    """Enough of the sample's rows to place landmarks on, each once, with their total weights."""
    sample = sample.take(slice(_ROWS_PER_LANDMARK * n_landmarks))
    rows = np.ascontiguousarray(sample.rows + 0)  # Adding zero drops the sign of -0.
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Sample.of(rows[first[order]], np.bincount(inverse, sample.weights)[order])


def spread_over(sample: Sample, count: int, seed: int, backend: Backend) -> Array:
    """Landmarks from a short k-means, which cover the rows more evenly than a draw does."""
    if count >= len(sample.rows):
        return sample.rows.astype(np.float64)
    seeds = greedy_rows(sample, "squared", count, derive(seed, "spread"), backend, _SEEDS_PER_ROUND)
    with rough_fitter(sample, EUCLIDEAN, count, backend) as fitter:
        start = sample.rows[seeds].astype(np.float64)
        return fitter.descend(start, _ITERATIONS).centres


def typical_gamma(kernel: str, landmarks: Array, backend: Backend) -> float:
    """One over the median distance between landmarks or, for a polynomial, their squared length."""
    if kernel == "polynomial":
        sizes = np.square(landmarks).sum(axis=1)
    else:
        sizes = backend.costs(landmarks, landmarks, norm_of(kernel))
    return 1 / float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def fit_map(kernel: Kernel, backend: Backend) -> KernelMap:
    """Eigenvalues within rounding of zero are dropped, so a repeated landmark changes nothing."""
    matrix = kernel.against_landmarks(kernel.landmarks, backend)
    if not np.isfinite(matrix).all():
        raise SettingError("The polynomial kernel overflows. Lower gamma or degree.")
    with one_thread():
        values, vectors = scipy.linalg.eigh(matrix)
    kept = values > len(values) * np.finfo(float).eps * max(values[-1], 0)
    root = backend.products(vectors[:, kept] / np.sqrt(values[kept]), vectors[:, kept])
    return KernelMap(**vars(kernel), normalisation=np.ascontiguousarray(root))
