"""Whether a state belongs to a fit, so that the fit may go on from it.

A whole fit of centres: several starts, each descended, and the best one kept.

Fits whose labels depend on more than the centres: on a tree above them, or on offsets.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import derive
from kmeans_dask.backends.reference.sparse import arrays_of
from kmeans_dask.engine.chunks import digest_of, digests
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import DataError, FormatError
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import Assigner, Metric, NearestCentre, Offsets, Tree
from kmeans_dask.model.state import FitState, Origin, SolverState
from kmeans_dask.solvers.assignment import Outcome, outcome_of
from kmeans_dask.solvers.balanced import Balancer, Bounds, balance_memory
from kmeans_dask.solvers.initialization import Initializer
from kmeans_dask.solvers.lloyd import Updater, lloyd, tolerance, updater_for
from kmeans_dask.solvers.minibatch import minibatch
from kmeans_dask.solvers.sampling import Draw, draw
from kmeans_dask.solvers.statistics import CollectStatistics, profile
from kmeans_dask.solvers.tree import Growth, TreeUpdater, refine

#: Moments notice a changed value, but not values that have changed places. A few rows do.
_WITNESS_ROWS = 64
#: Facts that are digests, which would tell a reader nothing, and the words for a difference.
_DIFFERENCES = {
    "init": "another init",
    "rows": "other data",
    "steps": "other data, or another scale, metric or kernel",
    "moments": "other data",
}


def witness_draw(raw: Points) -> Draw:
    """Expect it before the first read, and it needs none of its own."""
    return Draw.uniform(raw, _WITNESS_ROWS, seed=0, reusable=True)


def data_facts(view: Points) -> dict[str, str]:
    """Digests of the rows and their steps. Neither the chunks nor the rows' type changes them."""
    moments, witnesses = profile(view).weighted, draw(view.raw, witness_draw(view.raw))
    values = (array.astype(np.float64) for array in arrays_of(witnesses.rows))
    return {
        "rows": digest_of(witnesses.indices.tolist(), *values),
        "steps": digest_of(*digests(view.transforms)),
        "moments": digest_of(view.n_rows, moments.weight, moments.mean, moments.squares),
    }


def check_facts(theirs: dict[str, str], ours: dict[str, str]) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            plain = f"{name}={theirs.get(name)}, and this one has {name}={value}"
            raise foreign_state(f"a fit with {_DIFFERENCES.get(name, plain)}")


def check_centres(state: FitState, k: int, width: int) -> None:
    """This is all that can be asked of a state that has no origin."""
    for solver_state in filter(None, (state.current, state.best)):
        for centres in (solver_state.initial, solver_state.centres):
            if centres.shape != (k, width):
                raise foreign_state(f"a fit with centres of shape {centres.shape}, not {k, width}")
            if not np.isfinite(centres).all():
                raise foreign_state("a fit whose centres are not finite")


def foreign_state(source: str) -> FormatError:
    return FormatError(
        f"The state to resume comes from {source}. "
        "Use that fit's data and settings, or start afresh without `resume`."
    )


Report = Callable[[FitState], None]


@dataclass(frozen=True, eq=False)
class Fitting:
    start: Initializer
    init: str  #: The start's name, or a digest of the centres that were given.
    n_init: int
    max_iter: int
    tol: float
    batch_size: int | None = None  #: For mini-batches, as is the next.
    idle_batches: int | None = defaults.IDLE_BATCHES

    def require_rows(self, source: Source, n_usable: int, is_final: bool = True) -> None:
        """Unless it `is_final`, the count includes rows that may yet be skipped."""
        if n_usable < self.start.k:
            usable = "" if n_usable == source.n_rows else " without missing values"
            raise DataError(
                f"{source.name} has {n_usable} rows{usable} (n_samples={n_usable}), fewer than "
                f"n_clusters={self.start.k}. Ask for at most {n_usable} clusters."
            )

    def raw_reductions(
        self, raw: Points, seed: int, report: Report | None, resume: FitState | None
    ) -> list[Draw]:
        """Return the reductions that `run` will run on the raw rows."""
        draws = [] if resume else self.start.raw_reductions(raw, derive(seed, "start", 0))
        return [*draws, witness_draw(raw)] if report or resume else draws

    def run(
        self,
        view: Points,
        metric: Metric,
        seed: int,
        report: Report | None,
        resume: FitState | None,
    ) -> tuple[SolverState, Outcome]:
        """Every state that is reported can be given back as `resume`, for the same result."""
        view.plan(CollectStatistics.of(view))
        # Only on demand, and so after the first start, whose reads it shares.
        origin = functools.cache(lambda: self._origin(view, metric, seed))
        if resume:
            self._check_belongs(resume, origin(), view)
            resume = replace(resume, current=self._under_our_limits(resume, view))

        def announce(state: FitState) -> FitState:
            if report:
                report(replace(state, origin=origin()))
            return state

        best, inertia = (resume.best, resume.best_inertia) if resume else (None, math.inf)
        outcome = None
        for number in range(resume.start if resume else 0, self.n_init):
            course = self.course(view, metric, seed, number)
            if resume and resume.start == number:
                state = resume
            else:
                with view.executor.stage():
                    first = course.begin()
                self.require_rows(view.source, profile(view).n_rows)
                state = announce(FitState(number, first, best, inertia))
            for solver_state in course.descend(state.current):
                state = announce(FitState(number, solver_state, best, inertia))
            last, found = course.conclude(state.current)
            if best is None or found.inertia < inertia:
                best, inertia, outcome = last, found.inertia, found
        assert best is not None
        if outcome is None:  # The best start ended before the fit was resumed.
            outcome = outcome_of(view, self.assigner(best, metric))
        return best, outcome

    def course(self, view: Points, metric: Metric, seed: int, number: int) -> "Course":
        return Course(self, view, metric, seed, number)

    def assigner(self, solver_state: SolverState, metric: Metric) -> Assigner:
        return NearestCentre(solver_state.centres, metric)

    def init_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return self.start.estimate_memory(n_rows, load)

    def memory_estimates(self, n_rows: int, load: Workload) -> list[MemoryEstimate]:
        """Of the descent, beyond those of Lloyd's pass."""
        return []

    def settings(self) -> dict[str, Any]:
        """Those of a subclass, which a state must share."""
        return {}

    def takes_batches(self, view: Points) -> bool:
        return self.batch_size is not None and profile(view).n_rows > 2 * self.batch_size

    def may_end_early(self, view: Points) -> bool:
        """Whether a descent also ends when it gains little, which its history does not show."""
        return self.takes_batches(view)

    def _origin(self, view: Points, metric: Metric, seed: int) -> Origin:
        """`n_init`, `max_iter` and `tol` are no facts: they only say where the path ends."""
        settings = {
            "n_clusters": self.start.k,
            "n_features": view.source.n_features,
            "metric": metric.name,
            "batch_size": self.batch_size,
            "init": self.init,
            "random_state": seed,
        }
        facts = {name: str(value) for name, value in (settings | self.settings()).items()}
        return Origin(seed, self.max_iter, facts | data_facts(view))

    def _check_belongs(self, state: FitState, origin: Origin, view: Points) -> None:
        if state.origin:
            check_facts(state.origin.facts, origin.facts)
        if bool(state.current.structure) != bool(self.settings()):
            raise foreign_state("a fit by another algorithm")
        check_centres(state, self.start.k, view.n_features)
        if state.start > self.n_init:
            raise foreign_state(f"start {state.start + 1} of a fit, past n_init={self.n_init}")
        if (reached := state.current.iteration) > self.max_iter:
            raise foreign_state(f"iteration {reached} of a fit, past max_iter={self.max_iter}")

    def _under_our_limits(self, state: FitState, view: Points) -> SolverState:
        """A descent that `max_iter` or `tol` ended goes on if they have since been eased."""
        solver_state = state.current
        if not solver_state.history:
            return solver_state
        has_settled = solver_state.history[-1].shift <= tolerance(view, self.tol)
        if self.may_end_early(view) and solver_state.finished:
            was_cut_short = state.origin and solver_state.iteration == state.origin.max_iter
            has_settled = has_settled or not was_cut_short
        return replace(
            solver_state, finished=has_settled or solver_state.iteration >= self.max_iter
        )


@dataclass(eq=False)
class Course:
    """One start's way: its first centres, its descent, and its outcome."""

    fitting: Fitting
    view: Points
    metric: Metric
    seed: int
    number: int

    def __post_init__(self) -> None:
        self.updater: Updater | None = None

    @property
    def start_seed(self) -> int:
        return derive(self.seed, "start", self.number)

    def begin(self) -> SolverState:
        initial = self.fitting.start.centres(self.view, self.metric, self.start_seed)
        return SolverState(initial, initial)

    def descend(self, solver_state: SolverState) -> Iterator[SolverState]:
        fitting, updater = self.fitting, updater_for(self.view, self.metric)
        self.updater, least_shift = updater, tolerance(self.view, fitting.tol)
        if fitting.batch_size is None or not fitting.takes_batches(self.view):
            return lloyd(updater, solver_state, fitting.max_iter, least_shift)
        seed = derive(self.seed, "batches", self.number)
        size, idle = fitting.batch_size, fitting.idle_batches
        return minibatch(updater, solver_state, fitting.max_iter, least_shift, size, seed, idle)

    def conclude(self, solver_state: SolverState) -> tuple[SolverState, Outcome]:
        assert self.updater is not None
        return solver_state, self.updater.outcome(solver_state.centres)


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeFitting(Fitting):
    growth: Growth

    def init_memory(self, n_rows: int, load: Workload) -> MemoryEstimate:
        return self.growth.estimate_memory(n_rows, load)

    def assigner(self, solver_state: SolverState, metric: Metric) -> Assigner:
        return Tree(solver_state.centres, metric, solver_state.structure)

    def settings(self) -> dict[str, Any]:
        return {
            "branching": self.growth.branching or "auto",
            "n_probe": self.growth.n_probe or "auto",
        }

    def may_end_early(self, view: Points) -> bool:
        return True

    def course(self, view: Points, metric: Metric, seed: int, number: int) -> Course:
        return _TreeCourse(self, view, metric, seed, number)


class _TreeCourse(Course):
    fitting: TreeFitting

    def begin(self) -> SolverState:
        tree = self.fitting.growth.tree(self.view, self.metric, self.start_seed)
        return SolverState(tree.centres, tree.centres, structure=tree.structure)

    def descend(self, solver_state: SolverState) -> Iterator[SolverState]:
        self.updater = TreeUpdater(
            self.view, Tree(solver_state.centres, self.metric, solver_state.structure)
        )
        return refine(self.updater, solver_state, self.fitting.max_iter, self.fitting.tol)


@dataclass(frozen=True, eq=False, kw_only=True)
class BalancedFitting(Fitting):
    size_min: int | None
    size_max: int | None

    def bounds(self, n_rows: int) -> Bounds:
        return Bounds.of(self.size_min, self.size_max, self.start.k, n_rows)

    def require_rows(self, source: Source, n_usable: int, is_final: bool = True) -> None:
        super().require_rows(source, n_usable)
        bounds = self.bounds(n_usable)
        # Rows that will be skipped leave more room.
        bounds = bounds if is_final else bounds._replace(most=n_usable)
        bounds.check(self.start.k, n_usable, source.name)

    def run(
        self,
        view: Points,
        metric: Metric,
        seed: int,
        report: Report | None,
        resume: FitState | None,
    ) -> tuple[SolverState, Outcome]:
        solver_state, outcome = super().run(view, metric, seed, report, resume)
        if self.bounds(profile(view).n_rows).excess(outcome.sizes):
            view.listener.warning(
                f"The clusters have {outcome.sizes.min():,} to {outcome.sizes.max():,} rows. "
                "Equal rows share a label, so no more even sizes were found. For sizes within "
                "one row, remove the duplicates or add a little noise to the values."
            )
        return solver_state, outcome

    def memory_estimates(self, n_rows: int, load: Workload) -> list[MemoryEstimate]:
        return [balance_memory(self.start.k, n_rows, load)]

    def assigner(self, solver_state: SolverState, metric: Metric) -> Assigner:
        return Offsets(solver_state.centres, metric, solver_state.structure)

    def settings(self) -> dict[str, Any]:
        return {"size_min": self.size_min, "size_max": self.size_max}

    def may_end_early(self, view: Points) -> bool:
        return True

    def course(self, view: Points, metric: Metric, seed: int, number: int) -> Course:
        return _BalancedCourse(self, view, metric, seed, number)


class _BalancedCourse(Course):
    fitting: BalancedFitting

    def __post_init__(self) -> None:
        view, k, n_rows = self.view, self.fitting.start.k, profile(self.view).n_rows
        self.fitting.require_rows(view.source, n_rows)
        view.executor.require(balance_memory(k, n_rows, view.load))
        seed = derive(self.seed, "sizes", self.number)
        is_strict = (self.fitting.size_min, self.fitting.size_max) != (None, None)
        bounds = self.fitting.bounds(n_rows)
        self._balancer = Balancer(view, self.metric, bounds, k, seed, is_strict)

    def begin(self) -> SolverState:
        return self._balancer.begin(super().begin().centres)

    def descend(self, solver_state: SolverState) -> Iterator[SolverState]:
        fitting = self.fitting
        least_shift = tolerance(self.view, fitting.tol)
        return self._balancer.descend(solver_state, fitting.max_iter, least_shift, fitting.tol)

    def conclude(self, solver_state: SolverState) -> tuple[SolverState, Outcome]:
        return self._balancer.conclude(solver_state)
