"""Approximate k-means from batches of rows."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.geometry import Passes
from kmeans_dask.algorithms.lloyd import tolerance
from kmeans_dask.algorithms.minibatch import absorb, minibatch
from kmeans_dask.algorithms.outcomes import measure
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.fitted import Fitted
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.events import Descent, FitState
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.draws import derive


class MiniBatchKMeans(KMeans):
    """K-means from random batches of `batch_size` rows. The other parameters are `KMeans`'s.

    An iteration is a round of batches, drawn from all the rows in one pass. Its entry in
    `history_` estimates the inertia from a sample, while `inertia_` covers every row.
    """

    _saved_as = "MiniBatchKMeans"
    #: A lighter start: the rounds cannot keep the last fraction of a percent that it might gain.
    _effort = 1 / 16

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = defaults.INIT,
        n_init: int = defaults.N_INIT,
        max_iter: int = defaults.MAX_ITER,
        tol: float = defaults.TOL,
        batch_size: int = defaults.BATCH_SIZE,
        metric: defaults.Metric = defaults.METRIC,
        scale: defaults.Scale = defaults.SCALE,
        missing: defaults.Missing = defaults.MISSING,
        random_state: Any = defaults.SEED,
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter = n_clusters, init, n_init, max_iter
        self.tol, self.batch_size, self.metric = tol, batch_size, metric
        self.scale, self.missing, self.random_state = scale, missing, random_state

    def _check_settings(self) -> None:
        super()._check_settings()
        checks.whole("batch_size", self.batch_size)
        if self.metric == "manhattan":
            raise SettingError("A median has no running form: use KMeans for metric='manhattan'.")

    def _descend(
        self, points: Points, seed: int, passes: Passes, state: FitState
    ) -> Iterator[Descent]:
        if profile(points).n_rows <= 2 * self.batch_size:
            return super()._descend(points, seed, passes, state)
        limits = self.max_iter, tolerance(points, self.tol), self.batch_size
        seed = derive(seed, "batches", state.start)
        return minibatch(points, self._geometry(), passes, state.current, *limits, seed)

    def _describe(self, raw: Points, points: Points, seed: int) -> None:
        found = profile(points)
        self._masses = self.cluster_sizes_ * (found.weighted.weight / found.n_rows)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centres with one more batch. The first call fits it, scaling included.

        `labels_`, `inertia_` and `cluster_sizes_` then describe that batch.
        """
        if not hasattr(self, "_fitted"):
            return self.fit(X, sample_weight=sample_weight)
        fitted, descent = self._fitted, self._descent
        with self._view(X, sample_weight) as points:
            seed = derive(checks.seed_of(self.random_state), "absorb", descent.iteration)
            centres, self._masses = absorb(
                points, fitted.geometry, fitted.centres, self._masses, seed
            )
            outcome = measure(points, fitted.geometry, centres, points.in_memory)
        shift = float(np.square(centres - fitted.centres).sum())
        descent = descent.advance(centres, outcome.inertia, shift, finished=True)
        self._adopt(Fitted(fitted.steps, fitted.geometry, centres), descent, outcome)
        self._note_labels(points, outcome)
        return self

    def _renumber(self, order: Array) -> None:
        super()._renumber(order)
        self._masses = self._masses[order]

    def _to_tree(self) -> dict[str, Any]:
        return super()._to_tree() | {"masses": self._masses}

    def _from_tree(self, tree: dict[str, Any]) -> None:
        super()._from_tree(tree)
        self._masses = tree["masses"]
