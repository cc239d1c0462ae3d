"""Lloyd's algorithm."""

from collections.abc import Iterator

import numpy as np

from kmeans_dask.algorithms.geometry import Passes
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.events import Descent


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
