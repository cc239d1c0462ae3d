"""A whole fit of centres: several starts, each descended, and the best one kept."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kmeans_dask.algorithms.lloyd import lloyd, tolerance, updater_for
from kmeans_dask.algorithms.minibatch import minibatch
from kmeans_dask.algorithms.outcomes import Outcome
from kmeans_dask.algorithms.profile import Profiling, profile
from kmeans_dask.algorithms.starts import Start
from kmeans_dask.algorithms.updates import Updater
from kmeans_dask.data.source import Source
from kmeans_dask.errors import DataError
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.progress import Descent, FitState
from kmeans_dask.runtime.view import View


@dataclass(frozen=True, eq=False)
class Fitting:
    start: Start
    n_init: int
    max_iter: int
    tol: float
    batch_size: int | None = None  #: For mini-batches.

    def require_rows(self, source: Source, n_usable: int) -> None:
        if n_usable < self.start.k:
            usable = "" if n_usable == source.n_rows else " without missing values"
            raise DataError(
                f"{source.name} has {n_usable} rows{usable} (n_samples={n_usable}), fewer than "
                f"n_clusters={self.start.k}. Ask for at most {n_usable} clusters."
            )

    def expect(self, raw: View, seed: int) -> None:
        """Call it before the steps are fitted, so that the first start can share their read."""
        self.start.expect(raw, derive(seed, "start", 0))

    def run(
        self,
        view: View,
        metric: Metric,
        seed: int,
        report: Callable[[FitState], None],
        resume: FitState | None,
    ) -> tuple[Descent, Outcome]:
        """Every state that is reported can be given back as `resume`, for the same result."""
        view.expect(Profiling.of(view))
        best, inertia = (resume.best, resume.best_inertia) if resume else (None, math.inf)
        outcome = None
        for start in range(resume.start if resume else 0, self.n_init):
            if resume and resume.start == start:
                state = resume
            else:
                initial = self.start.centres(view, metric, derive(seed, "start", start))
                self.require_rows(view.dataset.rows, profile(view).n_rows)
                report(state := FitState(start, Descent(initial, initial), best, inertia))
            updater = updater_for(view, metric)
            for descent in self._descend(updater, state, seed):
                report(state := FitState(start, descent, best, inertia))
            found = updater.outcome(state.current.centres)
            if best is None or found.inertia < inertia:
                best, inertia, outcome = state.current, found.inertia, found
        assert best is not None
        if outcome is None:  # The best start ended before the fit was resumed.
            outcome = updater_for(view, metric).outcome(best.centres)
        return best, outcome

    def _descend(self, updater: Updater, state: FitState, seed: int) -> Iterator[Descent]:
        least_shift = tolerance(updater.view, self.tol)
        if self.batch_size is None or profile(updater.view).n_rows <= 2 * self.batch_size:
            return lloyd(updater, state.current, self.max_iter, least_shift)
        seed = derive(seed, "batches", state.start)
        return minibatch(updater, state.current, self.max_iter, least_shift, self.batch_size, seed)
