"""Fits whose labels depend on more than the centres: on a tree above them, or on offsets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kmeans_dask.algorithms.balance import Balancer, Bounds, balance_need
from kmeans_dask.algorithms.fitting import Course, Fitting, Report
from kmeans_dask.algorithms.lloyd import tolerance
from kmeans_dask.algorithms.outcomes import Outcome
from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.trees import Growth, TreeUpdater, refine
from kmeans_dask.data.source import Source
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.offsets import Offsets
from kmeans_dask.model.progress import Descent, FitState
from kmeans_dask.model.tree import Tree
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.view import View


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeFitting(Fitting):
    growth: Growth

    def start_need(self, n_rows: int, load: Load) -> Need:
        return self.growth.need(n_rows, load)

    def assigner(self, descent: Descent, metric: Metric) -> Assigner:
        return Tree(descent.centres, metric, descent.structure)

    def settings(self) -> dict[str, Any]:
        return {
            "branching": self.growth.branching or "auto",
            "n_probe": self.growth.n_probe or "auto",
        }

    def may_end_early(self, view: View) -> bool:
        return True

    def course(self, view: View, metric: Metric, seed: int, number: int) -> Course:
        return _TreeCourse(self, view, metric, seed, number)


class _TreeCourse(Course):
    fitting: TreeFitting

    def begin(self) -> Descent:
        tree = self.fitting.growth.tree(self.view, self.metric, self.start_seed)
        return Descent(tree.centres, tree.centres, structure=tree.structure)

    def descend(self, descent: Descent) -> Iterator[Descent]:
        self.updater = TreeUpdater(self.view, Tree(descent.centres, self.metric, descent.structure))
        return refine(self.updater, descent, self.fitting.max_iter, self.fitting.tol)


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
        self, view: View, metric: Metric, seed: int, report: Report | None, resume: FitState | None
    ) -> tuple[Descent, Outcome]:
        descent, outcome = super().run(view, metric, seed, report, resume)
        if self.bounds(profile(view).n_rows).excess(outcome.sizes):
            view.listener.warning(
                f"The clusters have {outcome.sizes.min():,} to {outcome.sizes.max():,} rows. "
                "Equal rows share a label, so no more even sizes were found. For sizes within "
                "one row, remove the duplicates or add a little noise to the values."
            )
        return descent, outcome

    def needs(self, n_rows: int, load: Load) -> list[Need]:
        return [balance_need(self.start.k, n_rows, load)]

    def assigner(self, descent: Descent, metric: Metric) -> Assigner:
        return Offsets(descent.centres, metric, descent.structure)

    def settings(self) -> dict[str, Any]:
        return {"size_min": self.size_min, "size_max": self.size_max}

    def may_end_early(self, view: View) -> bool:
        return True

    def course(self, view: View, metric: Metric, seed: int, number: int) -> Course:
        return _BalancedCourse(self, view, metric, seed, number)


class _BalancedCourse(Course):
    fitting: BalancedFitting

    def __post_init__(self) -> None:
        view, k, n_rows = self.view, self.fitting.start.k, profile(self.view).n_rows
        self.fitting.require_rows(view.dataset.rows, n_rows)
        view.executor.require(balance_need(k, n_rows, view.load))
        seed = derive(self.seed, "sizes", self.number)
        is_strict = (self.fitting.size_min, self.fitting.size_max) != (None, None)
        bounds = self.fitting.bounds(n_rows)
        self._balancer = Balancer(view, self.metric, bounds, k, seed, is_strict)

    def begin(self) -> Descent:
        return self._balancer.begin(super().begin().centres)

    def descend(self, descent: Descent) -> Iterator[Descent]:
        fitting = self.fitting
        least_shift = tolerance(self.view, fitting.tol)
        return self._balancer.descend(descent, fitting.max_iter, least_shift, fitting.tol)

    def conclude(self, descent: Descent) -> tuple[Descent, Outcome]:
        return self._balancer.conclude(descent)
