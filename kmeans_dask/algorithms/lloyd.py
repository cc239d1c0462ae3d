"""Lloyd's algorithm."""

from collections.abc import Iterator

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry, Passes
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.events import Descent
from kmeans_dask.numerics.arrays import Array

#: On a sample, an iteration that gains less than this share of one cluster's cost is the last.
_SAMPLE_GAIN = 0.01


def tolerance(points: Points, tol: float) -> float:
    """`tol` is relative to the mean variance of the features, as in scikit-learn."""
    return tol and tol * float(profile(points).plain.variance.mean())


def lloyd(passes: Passes, descent: Descent, max_iter: int, least_shift: float) -> Iterator[Descent]:
    """Yield the descent after each iteration.

    Sums are exact, so unchanged labels give a shift of exactly zero and need no test of their own.
    """
    while not descent.finished:
        centres, inertia = passes.update(descent.centres)
        shift = float(np.square(centres - descent.centres).sum())
        finished = shift <= least_shift or descent.iteration + 1 >= max_iter
        descent = descent.advance(centres, inertia, shift, finished)
        yield descent


def descend_sample(
    points: Points, geometry: Geometry, centres: Array, max_iter: int = 30
) -> tuple[Array, float, int]:
    """A rough descent: its centres, their inertia, and the iterations that it took."""
    passes, inertia = geometry.passes(points, centres), float("inf")
    for descent in lloyd(passes, Descent(centres, centres), max_iter, 0):
        before, inertia = inertia, descent.history[-1].inertia
        if inertia > before * (1 - _SAMPLE_GAIN / len(centres)):
            break
    return descent.centres, passes.measure(descent.centres).inertia, descent.iteration
