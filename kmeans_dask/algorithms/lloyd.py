"""Lloyd's algorithm."""

import math
from collections.abc import Iterator

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.means import MeanUpdater
from kmeans_dask.algorithms.medians import MedianUpdater
from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.sparse_means import SparseMeanUpdater
from kmeans_dask.algorithms.updates import Updater
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.distances import Norm
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.progress import Descent
from kmeans_dask.runtime.view import View

_UPDATERS: dict[Norm, type[Updater]] = {"squared": MeanUpdater, "absolute": MedianUpdater}
#: A sample settles well within the usual `tol`, unless its centres creep on and on. The fit's own
#: `tol` has no say, so that a fit can be resumed with another.
_SETTLED, _MOST_SETTLING = defaults.TOL / 10, 100


def lloyd(
    updater: Updater, descent: Descent, max_iter: int, least_shift: float
) -> Iterator[Descent]:
    """Yield the descent after each iteration.

    Sums are exact, so unchanged labels give a shift of exactly zero and need no test of their own.
    """
    while not descent.finished:
        centres, inertia = updater.update(descent.centres)
        moves = centres - descent.centres
        shift = float(np.square(moves, out=moves).sum())
        finished = shift <= least_shift or descent.iteration + 1 >= max_iter
        descent = descent.advance(centres, inertia, shift, finished)
        yield descent


def updater_for(view: View, metric: Metric) -> Updater:
    kind = SparseMeanUpdater if view.dataset.rows.is_sparse else _UPDATERS[metric.norm]
    return kind(view, metric)


def tolerance(view: View, tol: float) -> float:
    """`tol` is relative to the mean variance of the features, as in scikit-learn."""
    return tol and tol * float(profile(view).plain.variance.mean())


def settle_on_sample(view: View, metric: Metric, centres: Array, effort: float) -> Array:
    """A descent that leaves the full passes little to do."""
    descent, max_iter = Descent(centres, centres), math.ceil(effort * _MOST_SETTLING)
    for state in lloyd(updater_for(view, metric), descent, max_iter, tolerance(view, _SETTLED)):
        centres = state.centres
    return centres
