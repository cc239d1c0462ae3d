"""Choosing the number of clusters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.algorithms.breathing import breathing_on
from kmeans_dask.algorithms.greedy import greedy_centres
from kmeans_dask.algorithms.outcomes import SumCosts
from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.starts import Breathed
from kmeans_dask.algorithms.summary import expect_summary, summarise
from kmeans_dask.analysis.sample import sample_of, score_draw
from kmeans_dask.analysis.silhouette import silhouettes
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, StructuredClusterer, plan_of
from kmeans_dask.estimators.kernel_kmeans import KernelKMeans
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import Metric
from kmeans_dask.runtime.view import View

#: Each candidate's share of the work that one fit spends on its start.
_EFFORT = 1 / 4


@dataclass(frozen=True)
class Choice:
    """What `choose_k` found."""

    n_clusters: int
    criterion: str  #: The score that was highest there: "silhouette" or "eigengap".
    table: list[dict[str, Any]]  #: For each candidate, `n_clusters` and its scores.


def choose_k(
    X: Any,
    candidates: Iterable[int] | None = None,
    *,
    sample_weight: Any = None,
    estimator: Clusterer | None = None,
    **settings: Any,
) -> Choice:
    """Score each candidate k, by default 2 to 20. All share one sample and one pass.

    `settings` are those of `KMeans` or, with `kernel`, of `KernelKMeans`. Or give an `estimator`.
    """
    if isinstance(estimator, StructuredClusterer):
        raise SettingError(
            f"k is chosen for KMeans, not for {type(estimator).__name__}. Leave `estimator` out."
        )
    kind = KernelKMeans if settings.get("kernel") else KMeans
    model = (kind() if estimator is None else clone(estimator)).set_params(**settings)
    points = open_for_fit(model, X, sample_weight)
    for name in sorted({"n_clusters", "init", "n_init", "max_iter", "tol"} & set(settings)):
        points.listener.warning(f"{name} has no effect on the choice of k. Leave it out.")
    with points.view() as raw:
        raw.executor.expect_rereads()
        ks = _checked(_usual_candidates(raw) if candidates is None else candidates)
        features, _ = plan_of(model.set_params(n_clusters=ks[-1], init="auto"), points)
        seed = checks.seed_of(model.random_state)
        if features.kernel and features.kernel.is_adaptive:
            # Each k has features of its own, so scores in them cannot be compared.
            graph, _ = features.kernel.graph(features.before_kernel(raw, seed), seed)
            gaps = graph.eigengaps(ks[-1])
            criterion = "eigengap"
            table = [{"n_clusters": k, "eigengap": float(gaps[k - 1])} for k in ks]
        else:
            expect_summary(raw, ks[-1], derive(seed, "choice"))
            raw.expect(score_draw(raw, ks[-1], seed))
            view, _ = features.fit(raw, seed)
            criterion = "silhouette"
            table = _scores(view, features.distance.metric, ks, seed)
    best = max(table, key=lambda row: -np.inf if row[criterion] is None else row[criterion])
    return Choice(int(best["n_clusters"]), criterion, table)


def _usual_candidates(raw: View) -> Iterable[int]:
    n_rows = profile(raw).n_rows if raw.dataset.may_skip_rows else raw.n_rows
    return range(2, min(defaults.MOST_AUTO_CLUSTERS, n_rows // 2) + 1) or [1]


def _checked(candidates: Iterable[int]) -> list[int]:
    ks = sorted({checks.whole("Each candidate", k) for k in candidates})
    if not 0 < len(ks) <= defaults.MOST_CANDIDATES:
        raise SettingError(f"Give 1 to {defaults.MOST_CANDIDATES} candidates, not {len(ks)}.")
    return ks


def _scores(view: View, metric: Metric, ks: list[int], seed: int) -> list[dict[str, Any]]:
    device = view.device
    view.executor.require(Breathed(ks[-1]).breathing_need(view.n_rows, view.load))
    summary = summarise(view, metric, ks[-1], derive(seed, "choice"))
    centres = greedy_centres(summary, metric.norm, ks[-1], derive(seed, "greedy"), device)
    assigners: list[NearestCentre] = []
    with breathing_on(summary, metric, ks[-1], device, view.executor.memory.cache) as breathing:
        for k in reversed(ks):  # Each starts from the best centres of the one above.
            warm = k < len(centres) <= 2 * k
            start, _ = breathing.thin(centres, k)
            centres = breathing.improve(start, derive(seed, "breathe", k), _EFFORT, warm)
            assigners.insert(0, NearestCentre(centres, metric))
    costs = view.run_together(*map(SumCosts, assigners))
    sample = sample_of(view, ks[-1], seed).features
    labellings = [assigner.labels(sample.rows, device) for assigner in assigners]
    scores = silhouettes(sample, metric, labellings, device)
    return [
        {"n_clusters": k, "inertia": float(cost.inertia), "silhouette": score}
        for k, cost, score in zip(ks, costs, scores, strict=True)
    ]
