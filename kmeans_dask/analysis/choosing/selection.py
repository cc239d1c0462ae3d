"""Choosing the number of clusters."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.algorithms.outcomes import SumCosts
from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.sampling import Sample, draw
from kmeans_dask.algorithms.starts import Breathed
from kmeans_dask.algorithms.summary import expect_summary, summarise
from kmeans_dask.analysis.choosing.candidates import centres_for, silhouettes_of
from kmeans_dask.analysis.choosing.islands import island_draw, island_level
from kmeans_dask.analysis.choosing.levels import Level, finest_level
from kmeans_dask.analysis.choosing.repeats import Repeats
from kmeans_dask.analysis.choosing.separation import Survey
from kmeans_dask.analysis.choosing.verdict import Choice, Table, verdict
from kmeans_dask.analysis.sample import sample_of, score_draw
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.estimators.kernel_kmeans import KernelKMeans
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.estimators.structured import StructuredClusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive
from kmeans_dask.features.plan import FeaturePlan
from kmeans_dask.model.assigners import NearestCentre
from kmeans_dask.model.metrics import EUCLIDEAN
from kmeans_dask.runtime.view import View

#: With a kernel, plain k-means gives a second opinion on so many rows for each cluster, and at
#: least the second number.
_ROWS_PER_CLUSTER, _FEWEST_ROWS = 200, 4096
#: It is asked where there are more features or fewer rows than this. Balls then blur the gaps that
#: still show on the line between two centres.
_MOST_PLAIN_FEATURES, _FEWEST_PLAIN_ROWS = 3, 200


def choose_k(
    X: Any,
    candidates: Iterable[int] | None = None,
    *,
    sample_weight: Any = None,
    estimator: Clusterer | None = None,
    **settings: Any,
) -> Choice:
    """The finest k that the data clearly supports, among candidates that default to 2 to 20.

    It warns if there are no clear clusters. All candidates share one sample and one pass.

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
        judge = _with_kernel if features.kernel else _without_kernel
        choice = judge(raw, features, ks, seed)
    if not choice.is_clear:
        points.listener.warning(choice.reason)
    return choice


def _usual_candidates(raw: View) -> Iterable[int]:
    n_rows = profile(raw).n_rows if raw.dataset.may_skip_rows else raw.n_rows
    return range(2, min(defaults.MOST_AUTO_CLUSTERS, n_rows // 2) + 1) or [1]


def _checked(candidates: Iterable[int]) -> list[int]:
    ks = sorted({checks.whole("Each candidate", k) for k in candidates})
    if not 0 < len(ks) <= defaults.MOST_CANDIDATES:
        raise SettingError(f"Give 1 to {defaults.MOST_CANDIDATES} candidates, not {len(ks)}.")
    return ks


def _without_kernel(raw: View, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    view, summary, centres, table = _fit_candidates(raw, features, ks, seed)
    survey = Survey(summary, features.distance.metric, derive(seed, "survey"), view.device)
    found = {k: survey.separation(centres[k]) for k in ks}
    for row in table:
        row["n_groups"] = found[row["n_clusters"]].n_groups
    scores = {row["n_clusters"]: row["silhouette"] for row in table}
    return verdict(finest_level(survey, found, scores), "silhouette", table, found)


def _with_kernel(raw: View, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    """Groups are sought before the kernel, whose features show clusters even in noise."""
    assert features.kernel
    raw.expect(wanted := island_draw(raw, seed))
    if features.kernel.is_adaptive:
        # Each k has features of its own, so scores in them cannot be compared.
        view = features.before_kernel(raw, seed)
        gaps = features.kernel.graph(view, seed)[0].eigengaps(ks[-1])
        criterion = "eigengap"
        table = [{"n_clusters": k, "eigengap": float(gaps[k - 1])} for k in ks]
    else:
        criterion = "silhouette"
        table = _fit_candidates(raw, features, ks, seed).table
        view = features.before_kernel(raw, seed)
    _, sample = draw(raw, wanted).images(view.steps, view.device)
    rows = Repeats(sample, derive(seed, "survey"), view.device).smoothed()
    if rows.shape[1] <= 1:  # On a line, every group is convex.
        level = _convex_level(view, sample, ks, seed)
    else:
        level = island_level(rows, view.device)
        if len(rows) < _FEWEST_PLAIN_ROWS or rows.shape[1] > _MOST_PLAIN_FEATURES:
            convex = _convex_level(view, sample, ks, seed)
            if convex.n_groups > level.n_groups and (level.n_groups == 1 or not convex.parted_at):
                level = convex
    return verdict(level._replace(parted_at=None), criterion, table, {})


def _convex_level(view: View, sample: Sample, ks: list[int], seed: int) -> Level:
    size, device = max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * ks[-1]), view.device
    sample = sample.take(slice(size))
    centres = centres_for(ks, sample, EUCLIDEAN, seed, view)
    scores = silhouettes_of(centres, sample, EUCLIDEAN, device)
    survey = Survey(sample, EUCLIDEAN, derive(seed, "survey"), device)
    return finest_level(survey, {k: survey.separation(centres[k]) for k in ks}, scores)


class _Fitted(NamedTuple):
    view: View
    summary: Sample
    centres: dict[int, Array]
    table: Table


def _fit_candidates(raw: View, features: FeaturePlan, ks: list[int], seed: int) -> _Fitted:
    most, metric = ks[-1], features.distance.metric
    expect_summary(raw, most, derive(seed, "choice"))
    raw.expect(score_draw(raw, most, seed))
    view, _ = features.fit(raw, seed)
    view.executor.require(Breathed(most).breathing_need(view.n_rows, view.load))
    summary = summarise(view, metric, most, derive(seed, "choice"))
    centres = centres_for(ks, summary, metric, seed, view)
    costs = view.run_together(*(SumCosts(NearestCentre(centres[k], metric)) for k in ks))
    scores = silhouettes_of(centres, sample_of(view, most, seed).features, metric, view.device)
    table = [
        {"n_clusters": k, "inertia": float(cost.inertia), "silhouette": scores[k]}
        for k, cost in zip(ks, costs, strict=True)
    ]
    return _Fitted(view, summary, centres, table)
