"""A whole fit: `n_init` runs of a solver, of which the one with the lowest inertia is kept.

The fit reports its state after every iteration, and can resume from any state that it reported. It
refuses a state that comes from other data or other settings.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends import arrays_of, ceil_div, derive
from kmeans_dask.engine.chunks import digest_of, digests
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import DataError, FormatError
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import EUCLIDEAN, Assigner, Metric, NearestCentre, Offsets, Tree
from kmeans_dask.model.state import FitProvenance, FitState, SolverState
from kmeans_dask.solvers import assignment, breathing, coreset, lloyd, sample_sizes, tree
from kmeans_dask.solvers.balanced import BalancedSolver, SizeBounds, balance_memory
from kmeans_dask.solvers.initialization import BreathingInit, Initializer, KMeansPlusPlus
from kmeans_dask.solvers.lloyd import Solver, StoppingRule, lloyd_solver
from kmeans_dask.solvers.minibatch import MiniBatchSolver
from kmeans_dask.solvers.sampling import Draw, draw, draw_memory
from kmeans_dask.solvers.statistics import CollectStatistics, column_statistics
from kmeans_dask.solvers.training import Training, held_rows, open_training

#: What gets a fit's state after each initialisation and each iteration.
Callback = Callable[[FitState], None] | None
#: All further iterations would gain a few times this fraction of the inertia.
_MIN_IMPROVEMENT = 1e-3
#: A tree is chosen for speed, and stops at this many times that gain. Among its many leaves some
#: always move, so it also stops at this many `tol` where a flat fit would converge.
_TREE_IMPROVEMENT_FACTOR, _TREE_IMPROVEMENT_PER_TOL = 6, 4
#: An iteration of up to this `scan_work` takes a few milliseconds.
_SMALL_SCAN = 2**23
#: If the centres have fewer values than this, a row is labelled so quickly that distance bounds
#: take longer to set up than they save in this many iterations with momentum.
_FEW_CENTRE_VALUES, _UNBOUNDED_ITERATIONS = 2**14, 12
#: On an input that is not small, a full search for the first centres takes up to half as long
#: again, and gains about 0.1% at most. A fit on a sample loses more than that, and searches less.
_LARGE_EFFORT, _SAMPLE_EFFORT = 1 / 2, 1 / 4
#: What an error message says when one of these digests in `FitProvenance.facts` differs.
_DIFFERENCES = {
    "init": "another init",
    "rows": "other data",
    "steps": "other data, or another scale, metric or kernel",
    "moments": "other data",
}


@dataclass(frozen=True, eq=False)
class FitSettings:
    """The checked settings of a fit by Lloyd's algorithm or by mini-batches. `run` does the fit."""

    initializer: Initializer
    init: str  #: The initialisation's name, or a digest of the centres that were given.
    n_init: int
    max_iter: int
    tol: float
    #: The rows to find the centres on: a number, a fraction, "auto", or None for all.
    sample_size: Any
    min_improvement: float | None  #: None stands for "auto".
    batch_size: int | None = None  #: None for Lloyd's algorithm.
    idle_batches: int | None = None  #: The estimator's `max_no_improvement`.
    #: The estimator sets these two when it begins to fit. The metric is that between features.
    metric: Metric = EUCLIDEAN
    seed: int = 0
    assigner_type: ClassVar[type[Assigner]] = NearestCentre

    @property
    def k(self) -> int:
        """The number of clusters."""
        return self.initializer.k

    def with_init(self, **changes: Any) -> Self:
        """Return these settings with a changed initializer. Checkpoints record the new values."""
        init = " ".join(map(str, [self.init, *changes.values()]))
        return replace(self, initializer=replace(self.initializer, **changes), init=init)

    def for_input(self, n_rows: int, n_features: int) -> Self:
        """Return these settings with numbers in place of "auto", for an input of this shape.

        `sample_size` becomes a number of rows, or None if the sample would hold them all.
        """
        k, size, least = self.k, self.sample_size, self.min_improvement
        if isinstance(size, float):
            size = max(round(size * n_rows), k)
        elif isinstance(size, str):
            size = sample_sizes.auto_sample_rows(k)
        size = size if size and size < n_rows else None
        if least is None and (least := self._auto_min_improvement(n_rows, n_features)) and size:
            # A mean of m rows is off by 1 / m of the inertia. A gain below half of that is noise.
            least = max(least, k / size / 2)
        is_large = breathing.scan_work(n_rows, n_features, k) > _SMALL_SCAN
        effort = _SAMPLE_EFFORT if size else _LARGE_EFFORT if is_large else 1
        initializer = replace(self.initializer, effort=min(self.initializer.effort, effort))
        return replace(self, sample_size=size, min_improvement=least, initializer=initializer)

    def _auto_min_improvement(self, n_rows: int, n_features: int) -> float:
        # A fit from other centres, or with its own `tol`, is expected to converge.
        is_usual = isinstance(self.initializer, BreathingInit) and self.tol == defaults.TOL
        return auto_min_improvement(n_rows, n_features, self.k) if is_usual else 0.0

    def run(self, points: Points, callback: Callback, resume: FitState | None) -> lloyd.FinalResult:
        """Fit the points, and return the best run's final state with its inertia, sizes and labels.

        The settings must come from `for_input`. Passing any state that `callback` got as `resume`
        gives the same result as a fit that was never interrupted.
        """
        points.plan(CollectStatistics.of(points))
        # The origin is computed on first use, so that it shares the initialisation's scans.
        origin = functools.cache(lambda: self._origin(points))
        if resume and (source := self._mismatch(resume, origin(), points.n_features)):
            raise FormatError(
                f"The state to resume comes from {source}. "
                "Use that fit's data and settings, or start afresh without `resume`."
            )
        best, inertia = (resume.best, resume.best_inertia) if resume else (None, math.inf)
        outcome, metric, sample_seed = None, self.metric, derive(self.seed, "sample")

        def report(number: int, state: SolverState) -> None:
            if callback:
                callback(FitState(number, state, best, inertia, origin()))

        with open_training(points, metric, self.k, sample_seed, self.sample_size) as training:
            for number in range(resume.start if resume else 0, self.n_init):
                solver = self.solver(training.points, number)
                if resume and resume.start == number:
                    state = self._resumed(resume, solver, self._rule(points))
                else:
                    state = self._initial_state(solver, training, number)
                    report(number, state)
                step = lloyd.with_momentum(solver.step, metric) if self._is_brief else solver.step
                states = lloyd.iterate(step, state, self._rule(points))
                for state in states:
                    report(number, state)
                state, candidate = solver.finalize(state)
                if best is None or candidate.inertia < inertia:
                    best, inertia, outcome = state, candidate.inertia, candidate
        assert best is not None
        if outcome is None or self.sample_size:  # The run ended before a resume, or saw a sample.
            outcome = assignment.final_assignment(points, self.assigner(best))
        return replace(best, stop_reason=self._rule(points).reason(best) or "stalled"), outcome

    def _initial_state(self, solver: Solver, training: Training, number: int) -> SolverState:
        points, seed = training.input, derive(self.seed, "start", number)
        with points.executor.stage():
            centres = self.initializer.centres(training, self.metric, seed)
            self.require_rows(points.source, column_statistics(points).n_rows)
            return solver.init(centres)

    def _rule(self, points: Points) -> StoppingRule:
        """Return the stopping rule. As in scikit-learn, `tol` is relative to the mean variance."""
        least_shift = self.tol and self.tol * float(column_statistics(points).plain.variance.mean())
        return StoppingRule(self.max_iter, least_shift, self.min_improvement or 0)

    @property
    def _is_brief(self) -> bool:
        """Whether the fit only refines searched centres, and so may use momentum."""
        is_searched = isinstance(self.initializer, BreathingInit)
        return is_searched and self.metric.norm == "squared" and bool(self.min_improvement)

    def _n_unbounded(self, points: Points) -> int:
        """Return the number of iterations without distance bounds, for a fit that stops early."""
        return _UNBOUNDED_ITERATIONS if self.k * points.n_features < _FEW_CENTRE_VALUES else 0

    def solver(self, points: Points, number: int) -> Solver:
        """Return the solver for one of the `n_init` runs. `number` counts them from 0."""
        if self.batch_size is None:
            return lloyd_solver(points, self.metric, self._n_unbounded(points) * self._is_brief)
        seed = derive(self.seed, "batches", number)
        return MiniBatchSolver(points, self.metric, self.batch_size, self.idle_batches, seed)

    def assigner(self, state: SolverState) -> Assigner:
        """Return the assigner that labels rows for a state of this fit."""
        return self.assigner_type(state.centres, self.metric, state.structure)

    def require_rows(self, source: Source, n_usable: int, is_final: bool = True) -> None:
        """Raise `DataError` if the input's `n_usable` rows cannot form the clusters asked for.

        `is_final` is False while the count includes rows that may yet be skipped.
        """
        if n_usable < self.k:
            usable = "" if n_usable == source.n_rows else " without missing values"
            raise DataError(
                f"{source.name} has {n_usable} rows{usable} (n_samples={n_usable}), fewer than "
                f"n_clusters={self.k}. Ask for at most {n_usable} clusters."
            )

    def raw_draws(self, raw: Points, callback: Callback, resume: FitState | None) -> list[Draw]:
        """Return the reductions that `run`, with the same arguments, will run on the raw rows.

        A caller can add them to an earlier scan, so that they need no scan of their own.
        """
        draws = []
        if self.sample_size:
            draws = coreset.coreset_draws(raw, self.k, derive(self.seed, "sample"))
        elif isinstance(self.initializer, KMeansPlusPlus) and not resume:
            draws = coreset.coreset_draws(raw, self.k, derive(self.seed, "start", 0))
        return [*draws, _digest_draw(raw)] if callback or resume else draws

    def memory_estimates(self, n_rows: int, workload: Workload) -> list[MemoryEstimate]:
        """Return the memory estimates of the work that the solver does besides `SumClusters`."""
        size = held_rows(self.sample_size or 0, self.k, workload.n_features)
        estimate = draw_memory(size, workload, is_capped=True, is_scored=True)
        return [estimate._replace(remedy="lower sample_size")]

    def _structure_settings(self) -> dict[str, Any]:
        """Return the settings of a tree or of size bounds, which a resumed state must share."""
        return {}

    def _origin(self, points: Points) -> FitProvenance:
        """Return the settings and the data digests that a checkpoint must match to be resumed.

        `n_init`, `max_iter`, `tol` and `min_improvement` are left out, because they say when the
        fit stops. The digests depend neither on the chunks nor on the rows' dtype. Checkpoints
        store the keys.
        """
        moments = column_statistics(points).weighted
        sample = draw(points.raw, _digest_draw(points.raw))
        values = (array.astype(np.float64) for array in arrays_of(sample.rows))
        facts = {
            "n_clusters": self.k,
            "n_features": points.source.n_features,
            "metric": self.metric.name,
            "batch_size": self.batch_size,
            "sample_size": self.sample_size,
            "init": self.init,
            "random_state": self.seed,
            **self._structure_settings(),
            "rows": digest_of(sample.indices.tolist(), *values),
            "steps": digest_of(*digests(points.transforms)),
            "moments": digest_of(points.n_rows, moments.weight, moments.mean, moments.squares),
        }
        return FitProvenance(self.seed, self.max_iter, {name: str(facts[name]) for name in facts})

    def _mismatch(self, state: FitState, origin: FitProvenance, width: int) -> str | None:
        """Return None if this fit can continue from `state`, or else in words where it comes from.

        `origin` holds this fit's settings and data digests, which the state's own must match.
        `width` is the number of features that the centres must have.
        """
        for name, ours in origin.facts.items():
            if state.origin and (theirs := state.origin.facts.get(name, "None")) != ours:
                setting = f"{name}={theirs}, and this one has {name}={ours}"
                return f"a fit with {_DIFFERENCES.get(name, setting)}"
        # The checks below are the only ones for a state that has no origin.
        if state.current.assigner_type is not self.assigner_type:
            return "a fit by another algorithm"
        for run in filter(None, (state.current, state.best)):
            for centres in (run.initial, run.centres):
                if centres.shape != (self.k, width):
                    return f"a fit with centres of shape {centres.shape}, not {(self.k, width)}"
                if not np.isfinite(centres).all():
                    return "a fit whose centres are not finite"
        if state.start > self.n_init:
            return f"initialisation {state.start + 1} of a fit, past n_init={self.n_init}"
        if state.current.iteration > self.max_iter:
            return f"iteration {state.current.iteration} of a fit, past max_iter={self.max_iter}"
        return None

    def _resumed(self, resume: FitState, solver: Solver, rule: StoppingRule) -> SolverState:
        """Return the state to resume, with `finished` decided by this fit's `rule`.

        So a run that one of its limits stopped goes on if that limit has since been relaxed.
        """
        state = resume.current
        if not state.history:
            return state
        hit_max_iter = resume.origin and state.iteration == resume.origin.max_iter
        has_stalled = solver.may_stall and state.finished and not hit_max_iter
        return replace(state, finished=has_stalled or rule.reason(state) is not None)


def auto_min_improvement(n_rows: int, n_features: int, k: int) -> float:
    """Return the value of `min_improvement="auto"`. It is 0 if iterations cost next to nothing."""
    return _MIN_IMPROVEMENT if breathing.scan_work(n_rows, n_features, k) > _SMALL_SCAN else 0.0


def _digest_draw(raw: Points) -> Draw:
    """Return the reduction that draws a few rows, whose hash identifies a checkpoint's data."""
    return Draw.uniform(raw, sample_sizes.DIGEST_ROWS, seed=0, reusable=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeFitSettings(FitSettings):
    """The checked settings of a fit whose clusters are the leaves of a tree."""

    branching: int | None
    n_probe: int | None
    assigner_type = Tree

    def _auto_min_improvement(self, n_rows: int, n_features: int) -> float:
        usual = super()._auto_min_improvement(n_rows, n_features)
        return max(_TREE_IMPROVEMENT_FACTOR * usual, _TREE_IMPROVEMENT_PER_TOL * self.tol)

    def solver(self, points: Points, number: int) -> Solver:
        own = self.k, self.branching, self.n_probe, derive(self.seed, "tree", number)
        return tree.TreeSolver(points, self.metric, *own, first_bounded=self._n_unbounded(points))

    def _structure_settings(self) -> dict[str, Any]:
        return {"branching": self.branching or "auto", "n_probe": self.n_probe or "auto"}


@dataclass(frozen=True, eq=False, kw_only=True)
class BalancedFitSettings(FitSettings):
    """The checked settings of a fit whose clusters have equal or bounded sizes."""

    size_min: int | None
    size_max: int | None
    assigner_type = Offsets

    def run(self, points: Points, callback: Callback, resume: FitState | None) -> lloyd.FinalResult:
        """Fit the points as the base class does, and warn if equal rows left the sizes uneven."""
        state, outcome = super().run(points, callback, resume)
        if self._bounds(column_statistics(points).n_rows).excess(outcome.sizes):
            points.listener.warning(
                f"The clusters have {outcome.sizes.min():,} to {outcome.sizes.max():,} rows. "
                "Equal rows share a label, so no more even sizes were found. For sizes within "
                "one row, remove the duplicates or add a little noise to the values."
            )
        return state, outcome

    def solver(self, points: Points, number: int) -> Solver:
        k, n_rows = self.k, column_statistics(points).n_rows
        self.require_rows(points.source, n_rows)
        points.executor.require(balance_memory(k, n_rows, points.workload))
        is_strict = (self.size_min, self.size_max) != (None, None)
        bounds, seed = self._bounds(n_rows), derive(self.seed, "sizes", number)
        return BalancedSolver(points, self.metric, k, n_rows, bounds, self.tol, seed, is_strict)

    def require_rows(self, source: Source, n_usable: int, is_final: bool = True) -> None:
        super().require_rows(source, n_usable)
        k, name, (least, most) = self.k, source.name, self._bounds(n_usable)
        if k * least > n_usable:
            raise DataError(
                f"{k:,} clusters of at least size_min={least} need {k * least:,} rows, but "
                f"{name} has {n_usable:,}. Lower size_min to {n_usable // k} or less."
            )
        if is_final and k * most < n_usable:  # Skipping rows may bring the count within size_max.
            raise DataError(
                f"{k:,} clusters of at most size_max={most} hold {k * most:,} rows, but {name} "
                f"has {n_usable:,}. Raise size_max to {ceil_div(n_usable, k)} or more."
            )

    def memory_estimates(self, n_rows: int, workload: Workload) -> list[MemoryEstimate]:
        return [balance_memory(self.k, n_rows, workload)]

    def _structure_settings(self) -> dict[str, Any]:
        return {"size_min": self.size_min, "size_max": self.size_max}

    def _bounds(self, n_rows: int) -> SizeBounds:
        """Return the bounds for `n_rows` rows. If the user gave none, sizes differ by 1 at most."""
        if self.size_min is None and self.size_max is None:
            return SizeBounds(n_rows // self.k, ceil_div(n_rows, self.k))
        return SizeBounds(self.size_min or 0, min(self.size_max or n_rows, n_rows))
