"""LAPACK's bits depend on its thread count, so it always gets one.

Principal components.

Whitening by the data's covariance.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import ExactSum, scatter
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.model.transforms import Components, Scaling, Whitening
from kmeans_dask.solvers.statistics import profile

#: The limit is the whole process's. Two fits at once would lift it for each other.
_LOCK = threading.Lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _LOCK, threadpool_limits(1):
        yield


def fit_components(
    mean: Array, covariance: Array, scaling: Scaling | None, count: int
) -> Components:
    """Of the scaled rows, from the mean and the covariance that they had before."""
    if scaling:
        mean = (mean - scaling.mean) / scaling.scale
        covariance = covariance / scaling.scale / scaling.scale[:, None]
    with one_thread():
        _, vectors = scipy.linalg.eigh(
            covariance, subset_by_index=(len(mean) - count, len(mean) - 1)
        )
    axes = vectors.T[::-1]
    # As in scikit-learn, each one's largest loading is positive.
    axes = axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]
    return Components(mean, np.ascontiguousarray(axes), np.ascontiguousarray(axes.T))


#: A column is dependent if the others leave less than this share of its variance unexplained:
#: some hundreds of float64's roundings.
_DEPENDENT = 1e-13
#: d × d matrices that a thread holds at once: six products, and the limbs that they are cut into.
_MATRICES = 40


@dataclass(frozen=True, eq=False)
class SumOuterProducts(ChunkReduction[ExactSum, Array]):
    """Σ w (x - mean)(x - mean)ᵀ."""

    mean: Array
    exponents: Array  #: In each column, √w |x - mean| is below 2 ** this.

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        centred = chunk.rows - self.mean
        if len(chunk.weights):
            centred *= np.sqrt(chunk.weights)[:, None]
        with np.errstate(under="ignore"):
            return scatter(np.ldexp(centred, -self.exponents))

    def merge(self, a: ExactSum, b: ExactSum) -> ExactSum:
        return a + b

    def finish(self, partial: ExactSum) -> Array:
        with np.errstate(under="ignore", over="ignore"):
            return np.ldexp(partial.rounded(), self.exponents + self.exponents[:, None])

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return covariance_memory(load)


def covariance_memory(load: Workload) -> MemoryEstimate:
    n_bytes = 8 * _MATRICES * load.n_features**2 * load.threads
    return MemoryEstimate(n_bytes, f"A covariance of {load.n_features:,} features", "use fewer")


def covariance_of(view: Points) -> Array:
    found = profile(view)
    moments, weights = found.weighted, found.weight_magnitudes
    # No term exceeds the sum of squares, which is the tighter bound under a large offset.
    by_range = 2 * found.magnitudes.largest * (np.sqrt(weights.largest) if weights else 1)
    by_squares = np.sqrt(moments.squares + moments.weight * np.spacing(moments.mean) ** 2)
    reach = np.minimum(by_range, np.where(by_squares > 0, by_squares, np.inf))
    exponents = np.frexp(reach)[1] + 1
    return view.run(SumOuterProducts(moments.mean, exponents)) / moments.weight


def fit_whitening(view: Points) -> Whitening:
    """By a pivoted Cholesky factorisation that leaves out dependent columns."""
    d, found, dtype = view.n_features, profile(view), view.source.dtype
    left = covariance_of(view)
    # What the stored type's rounding leaves unexplained is no independent direction either.
    stored_precision = float(np.finfo(dtype if dtype.kind == "f" else float).eps)
    rounding = min(stored_precision, 2.0**-23) * found.magnitudes.largest
    floor = np.fmax(_DEPENDENT * d * left.diagonal() + np.square(rounding), 1e-300)
    residuals, forward, backward = np.eye(d), [], []
    while (shares := left.diagonal() / floor).max() > 1:
        pivot = shares.argmax()
        spread = np.sqrt(left[pivot, pivot])
        backward.append(left[:, pivot] / spread)
        forward.append(residuals[pivot] / spread)
        left -= np.outer(backward[-1], backward[-1])
        residuals -= np.outer(backward[-1], forward[-1])
    if not forward:  # Every column is constant.
        return Whitening(found.weighted.mean, np.zeros((1, d)), np.zeros((d, 1)))
    return Whitening(found.weighted.mean, np.array(forward), np.array(backward).T)
