"""The covariance of the rows, and the transforms that are fitted from it: PCA and whitening."""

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
from kmeans_dask.solvers.statistics import column_statistics

#: The thread limit applies to the whole process, so two fits at once could undo each other's limit.
_LOCK = threading.Lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Run LAPACK on one thread, because the last bits of its results depend on its thread count."""
    with _LOCK, threadpool_limits(1):
        yield


#: The number of d × d matrices that a thread holds at once while it sums outer products: six
#: products, and the limbs into which they are cut for exact addition.
_MATRICES = 40


@dataclass(frozen=True, eq=False)
class SumOuterProducts(ChunkReduction[ExactSum, Array]):
    """A reduction that sums w (x - mean)(x - mean)ᵀ exactly, over the rows x with weights w."""

    mean: Array
    exponents: Array  #: In each column, √w |x - mean| is below 2 to the power of this exponent.

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        centred = chunk.rows - self.mean
        if len(chunk.weights):
            centred *= np.sqrt(chunk.weights)[:, None]
        with np.errstate(under="ignore"):
            return scatter(np.ldexp(centred, -self.exponents))

    def finish(self, partial: ExactSum) -> Array:
        with np.errstate(under="ignore", over="ignore"):
            return np.ldexp(partial.rounded(), self.exponents + self.exponents[:, None])

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return covariance_memory(workload)


def covariance_memory(workload: Workload) -> MemoryEstimate:
    """Return the memory that one process needs to sum the covariance of its rows."""
    n_bytes = 8 * _MATRICES * workload.n_features**2 * workload.threads
    purpose = f"A covariance of {workload.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "use fewer features")


def fit_components(
    mean: Array, covariance: Array, scaling: Scaling | None, count: int
) -> Components:
    """Return the PCA of the scaled rows, given the mean and the covariance before the scaling.

    `count` is the number of principal components to keep.
    """
    if scaling:
        mean = (mean - scaling.mean) / scaling.scale
        covariance = covariance / scaling.scale / scaling.scale[:, None]
    with one_thread():
        largest = (len(mean) - count, len(mean) - 1)
        _, vectors = scipy.linalg.eigh(covariance, subset_by_index=largest)
    axes = vectors.T[::-1]
    # As in scikit-learn, the largest loading of each component is positive.
    axes = axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]
    return Components(mean, np.ascontiguousarray(axes), np.ascontiguousarray(axes.T))


def _covariance(points: Points) -> Array:
    """Return the weighted covariance of the rows. It takes one scan after the column statistics."""
    statistics = column_statistics(points)
    moments, weights = statistics.weighted, statistics.weight_magnitudes
    # Two bounds on √w |x - mean|. No term exceeds the sum of squares, which gives the tighter
    # bound if a column is far from zero.
    by_range = 2 * statistics.magnitudes.largest * (np.sqrt(weights.largest) if weights else 1)
    by_squares = np.sqrt(moments.squares + moments.weight * np.spacing(moments.mean) ** 2)
    bound = np.minimum(by_range, np.where(by_squares > 0, by_squares, np.inf))
    return points.run(SumOuterProducts(moments.mean, np.frexp(bound)[1] + 1)) / moments.weight


#: A column is linearly dependent if the other columns leave less than this fraction of its variance
#: unexplained. That is some hundreds of float64 rounding errors.
_DEPENDENT = 1e-13


def fit_whitening(points: Points) -> Whitening:
    """Fit the transform that makes the columns uncorrelated, each with variance 1.

    It drops columns that are constant or are linear combinations of the others, so it may give
    fewer columns than it takes. The method is a pivoted Cholesky factorisation of the covariance.
    """
    d, statistics, dtype = points.n_features, column_statistics(points), points.source.dtype
    mean, unexplained = statistics.weighted.mean, _covariance(points)
    # Variance that only comes from rounding to the stored type is not an independent direction.
    stored_precision = float(np.finfo(dtype if dtype.kind == "f" else float).eps)
    rounding = min(stored_precision, 2.0**-23) * statistics.magnitudes.largest
    floor = np.fmax(_DEPENDENT * d * unexplained.diagonal() + np.square(rounding), 1e-300)
    residuals, forward, backward = np.eye(d), [], []
    while (ratios := unexplained.diagonal() / floor).max() > 1:
        pivot = ratios.argmax()
        deviation = np.sqrt(unexplained[pivot, pivot])
        backward.append(unexplained[:, pivot] / deviation)
        forward.append(residuals[pivot] / deviation)
        unexplained -= np.outer(backward[-1], backward[-1])
        residuals -= np.outer(backward[-1], forward[-1])
    if not forward:  # Every column is constant.
        return Whitening(mean, np.zeros((1, d)), np.zeros((d, 1)))
    return Whitening(mean, np.array(forward), np.array(backward).T)
