"""What the clustering estimators share. They differ in their steps and in how they descend."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from kmeans_dask import defaults
from kmeans_dask.algorithms import seeding
from kmeans_dask.algorithms.geometry import Geometry, Outcome, Passes
from kmeans_dask.algorithms.lloyd import lloyd, tolerance
from kmeans_dask.algorithms.outcomes import measure
from kmeans_dask.algorithms.restarts import best_of_starts
from kmeans_dask.chunked.chunks import through
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile, splitters
from kmeans_dask.chunked.results import map_rows
from kmeans_dask.errors import DataError, DataWarning, SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import Estimator
from kmeans_dask.estimators.fitted import Fitted, step_from_tree, step_to_tree
from kmeans_dask.events import Descent, FitState, Iteration
from kmeans_dask.features.scaling import fit_scaling
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.columns import all_usable
from kmeans_dask.numerics.draws import derive

#: Arrays the size of the centres that a thread holds at once, besides the limbs of its sums.
_COPIES_OF_CENTRES = 6


class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int
    tol: float
    scale: defaults.Scale
    random_state: Any
    #: The share of the usual work that `init="auto"` may spend.
    _effort = 1.0

    def _geometry(self) -> Geometry:
        raise NotImplementedError

    def _features(self, points: Points, seed: int) -> Points:
        """Fit the steps that come after scaling."""
        return points

    def _descend(
        self, points: Points, seed: int, passes: Passes, state: FitState
    ) -> Iterator[Descent]:
        return lloyd(passes, state.current, self.max_iter, tolerance(points, self.tol))

    def _check_settings(self) -> None:
        checks.whole("n_clusters", self.n_clusters)
        checks.whole("n_init", 1 if self.n_init == "auto" else self.n_init)
        checks.whole("max_iter", self.max_iter)
        checks.real("tol", self.tol)
        checks.one_of("scale", self.scale, get_args(defaults.Scale))
        if isinstance(self.init, str):
            checks.one_of("init", self.init, seeding.METHODS)
        self._geometry()

    def _scaled(self, points: Points) -> Points:
        return points.through(fit_scaling(points)) if self.scale == "standard" else points

    def check(self, X: Any) -> None:
        """Raise what `fit` would raise about the settings and the shape of X. It reads no rows."""
        self._check_settings()
        points = self._open(X)
        self._require_rows(points, points.n_rows)
        self._given_centres(points)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        callback: Callable[[FitState], None] | None = None,
        resume: FitState | None = None,
    ) -> Self:
        """Cluster `X`.

        `callback` gets the state after seeding and after each iteration. Passing one of those
        states as `resume`, with the same data and settings, gives the result of an unbroken fit.
        """
        with self._open(X, sample_weight) as raw:
            self.check(raw)
            seed, geometry = checks.seed_of(self.random_state), self._geometry()
            given = self._given_centres(raw)
            points = self._features(self._scaled(raw), seed)
            self._require_rows(raw, profile(points).n_rows)
            self._require_memory(points)
            descent, outcome = best_of_starts(
                points,
                geometry,
                1 if given is not None or self.n_init == "auto" else self.n_init,
                functools.partial(self._start, points, given, seed),
                functools.partial(self._descend, points, seed),
                callback or (lambda state: None),
                resume,
            )
            self._note_features(raw.n_features, raw.feature_names)
            self._adopt(Fitted(points.steps, geometry, descent.centres), descent, outcome)
            self._describe(raw, points, seed)
        self._note_labels(points, outcome)
        self._warn_of_empty_clusters()
        return self

    def _describe(self, raw: Points, points: Points, seed: int) -> None:
        """Note whatever else the fitted model should know about its input."""

    def _note_labels(self, points: Points, outcome: Outcome) -> None:
        self.labels_ = outcome.labels if points.in_memory else map_rows(points, self._fitted.labels)

    @property
    def _places(self) -> Array:
        """A point in the input's space for each cluster."""
        return self.cluster_centers_

    def _renumber(self, order: Array) -> None:
        """Give cluster `order[i]` the number i."""
        fitted, outcome = self._fitted, Outcome(self.inertia_, self.cluster_sizes_[order], None)
        fitted = Fitted(fitted.steps, fitted.geometry, fitted.centres[order])
        self._adopt(fitted, self._descent.reordered(order), outcome)

    def _require_rows(self, points: Points, n_rows: int) -> None:
        if n_rows < self.n_clusters:
            usable = "" if n_rows == points.n_rows else " without missing values"
            raise DataError(
                f"{points.source.name} has {n_rows} rows{usable} (n_samples={n_rows}), fewer than "
                f"n_clusters={self.n_clusters}. Ask for at most {n_rows} clusters."
            )

    def _require_memory(self, points: Points) -> None:
        engine, cuts = points.engine, points.remember(splitters)
        per_thread = self.n_clusters * cuts[0].nbytes * (3 * len(cuts) + _COPIES_OF_CENTRES)
        purpose = f"Fitting {self.n_clusters:,} centres of {points.n_features:,} features"
        threads = -(-engine.backend.threads // engine.backend.processes)
        engine.memory.require(threads * per_thread, purpose, "ask for fewer clusters")

    def _given_centres(self, points: Points) -> Array | None:
        if isinstance(self.init, str):
            return None
        return checks.rows("init", self.init, self.n_clusters, points.n_features)

    def _start(self, points: Points, given: Array | None, seed: int, start: int) -> Array:
        if given is None:
            method = seeding.METHODS[self.init]
            if method is seeding.breathed:
                method = functools.partial(seeding.breathed, effort=self._effort)
            return method(points, self._geometry(), self.n_clusters, derive(seed, "start", start))
        centres = through(points.steps, given)
        if not all_usable(centres):
            raise SettingError(f"A centre in init {points.steps[-1].complaint}.")
        return centres

    def _adopt(self, fitted: Fitted, descent: Descent, outcome: Outcome) -> None:
        self._fitted, self._descent, convert = fitted, descent, fitted.in_input_units
        self.cluster_centers_ = convert(fitted.centres).copy()
        self.initial_centers_ = convert(descent.initial).copy()
        self.inertia_, self.cluster_sizes_ = outcome.inertia, outcome.sizes
        self.n_iter_, self._n_features_out = descent.iteration, len(fitted.centres)
        self.history_: list[Iteration] = [
            entry if entry.centres is None else replace(entry, centres=convert(entry.centres))
            for entry in descent.history
        ]

    def _warn_of_empty_clusters(self) -> None:
        used = np.count_nonzero(self.cluster_sizes_)
        if used < self.n_clusters:
            settled = self._descent.history[-1].shift == 0 or self.inertia_ == 0
            cause = f"there are only {used} distinct points" if settled else "the fit stopped early"
            message = f"Only {used} of n_clusters={self.n_clusters} clusters have rows: {cause}."
            warnings.warn(message, DataWarning, stacklevel=3)

    def _view(self, X: Any, sample_weight: Any = None) -> Points:
        return self._open_like_fit(X, sample_weight).through(*self._fitted.steps)

    def predict(self, X: Any) -> Any:
        """Each row's nearest centre, or -1 where a row is skipped."""
        return map_rows(self._view(X), self._fitted.labels)

    def transform(self, X: Any) -> Any:
        """Each row's distance to every centre."""
        return map_rows(self._view(X), self._fitted.distances)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`."""
        points = self._view(X, sample_weight)
        return -measure(points, self._fitted.geometry, self._fitted.centres).inertia

    def _to_tree(self) -> dict[str, Any]:
        arrays = self._descent.to_arrays()
        del arrays["finished"]
        steps = [step_to_tree(step) for step in self._fitted.steps]
        return arrays | {"steps": steps, "inertia": self.inertia_, "sizes": self.cluster_sizes_}

    def _from_tree(self, tree: dict[str, Any]) -> None:
        fitted = Fitted(
            tuple(map(step_from_tree, tree["steps"])), self._geometry(), tree["centres"]
        )
        self._adopt(
            fitted, Descent.from_arrays(tree), Outcome(tree["inertia"], tree["sizes"], None)
        )
