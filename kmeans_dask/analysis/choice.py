"""Centres for many values of k, found on one sample.

From the groups that the data supports to one of the candidates, with the reason in words.

Choosing the number of clusters.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.analysis.levels import Evidence, Level, finest_level, island_draw, island_level
from kmeans_dask.analysis.scores import sample_of, silhouettes
from kmeans_dask.analysis.valleys import CLEAR, Repeats, Separation, Survey
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, derive
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, StructuredClusterer, plan_of
from kmeans_dask.estimators.kernel import KernelKMeans
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.model.assigners import EUCLIDEAN, Metric, NearestCentre
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.solvers.assignment import SumCosts
from kmeans_dask.solvers.breathing import breathing_on
from kmeans_dask.solvers.coreset import build_coreset, coreset_draws, greedy_centres
from kmeans_dask.solvers.initialization import Breathed
from kmeans_dask.solvers.sampling import Sample, draw, score_draw
from kmeans_dask.solvers.statistics import profile

#: Each candidate's share of the work that one fit spends on its start.
_EFFORT = 1 / 4
#: Candidates are scored on the same rows, so that the differences between their silhouettes are
#: good with half of a score's usual rows, at a quarter of its cost.
_FEWEST_SCORED, _SCORED_PER_CLUSTER = 2048, 40


def centres_for(
    ks: list[int], sample: Sample, metric: Metric, seed: int, view: Points
) -> dict[int, Array]:
    """In the rising order of `ks`. Each starts from the best centres of the one above."""
    centres = greedy_centres(sample, metric.norm, ks[-1], derive(seed, "greedy"), view.backend)
    found = {}
    with breathing_on(
        sample, metric, ks[-1], view.backend, view.executor.memory.cache
    ) as breathing:
        for k in reversed(ks):
            warm = k < len(centres) <= 2 * k
            start, _ = breathing.thin(centres, k)
            found[k] = centres = breathing.improve(start, derive(seed, "breathe", k), _EFFORT, warm)
    return {k: found[k] for k in ks}


def silhouettes_of(
    centres: dict[int, Array], sample: Sample, metric: Metric, backend: Backend
) -> dict[int, float | None]:
    sample = sample.take(slice(max(_FEWEST_SCORED, _SCORED_PER_CLUSTER * max(centres))))
    labellings = [
        NearestCentre(own, metric).labels(sample.rows, backend) for own in centres.values()
    ]
    return dict(zip(centres, silhouettes(sample, metric, labellings, backend), strict=True))


Table = list[dict[str, Any]]

_EVIDENCE: dict[Evidence, str] = {
    "apart": "the rows thin out clearly between any two neighbours",
    "touching": "they touch, but the silhouette peaks there and the rows thin out between them",
    "repeated": "each is one row, repeated",
    "islands": "sparse gaps part them, whatever their shapes",
}


@dataclass(frozen=True)
class Choice:
    """What `choose_k` found.

    Attributes
    ----------
    n_clusters : int
    criterion : the score that the table gives, "silhouette" or "eigengap"
    table : for each candidate, `n_clusters` and its scores
    is_clear : if not, no candidate is supported, and `n_clusters` is a guess
    clarity : the evidence, over the most that chance gives. Clear from 1
    coarser : candidates that group these clusters
    reason : the choice in words
    """

    n_clusters: int
    criterion: str
    table: list[dict[str, Any]]
    is_clear: bool = True
    clarity: float = 1.0
    coarser: list[int] = field(default_factory=list)
    reason: str = ""


def verdict(level: Level, criterion: str, table: Table, found: dict[int, Separation]) -> Choice:
    """`found` has the candidates' own separations, where k-means will make the clusters."""
    ks, count = [row["n_clusters"] for row in table], level.n_groups

    def choice(k: int, clarity: float, reason: str) -> Choice:
        is_clear = clarity >= 1
        coarser = [j for j in level.coarser if j < k and j in ks and is_clear]
        if coarser:
            reason += f"; they fall into {' or '.join(map(str, coarser))} coarser groups"
        # Rounding down keeps a near miss below 1.
        clarity = math.floor(100 * clarity) / 100
        return Choice(k, criterion, table, is_clear, clarity, coarser, f"{reason}.")

    if count == 1:
        k, basis = _guess(criterion, table)
        reason = (
            "The data has no clear clusters: nowhere do the rows thin out between groups by more "
            f"than chance would have it, so k = {k} is only {basis}"
        )
        return choice(k, level.clarity, reason)
    if count in ks:
        reason = f"The data supports {count} clusters: {_EVIDENCE[level.evidence]}"
        return choice(count, level.clarity, reason + _caveat(level, ks))
    advice = f"add {count} to the candidates"
    if count > ks[-1] > 1 and not found:  # Any of that many islands can be joined.
        reason = f"The data supports {count} clusters, and {ks[-1]} is the largest candidate"
        return choice(ks[-1], level.clarity, f"{reason}, so {advice}")
    apart = {k: one.depth / CLEAR for k, one in found.items() if one.n_groups == k > 1}
    supported = {k: level.clarity for k in level.coarser if k in ks} | apart
    if supported:
        k = max(supported)
        reason = f"The finest candidate that the data supports is {k}, but it has {count} groups"
        return choice(k, supported[k], f"{reason}, so {advice}")
    k = min(ks, key=lambda k: (abs(k - count), -k))
    reason = f"The candidates give no clear clusters, and {k} is only the nearest to the {count}"
    return choice(k, 0.0, f"{reason} groups that the data has, so {advice}")


def _guess(criterion: str, table: Table) -> tuple[int, str]:
    """The eigengap of rows without clusters is highest anywhere."""
    scored = [row for row in table if row.get("silhouette") is not None]
    if criterion != "silhouette" or not scored or table[0]["n_clusters"] == 1:
        return table[0]["n_clusters"], "the smallest candidate"
    best = max(scored, key=lambda row: row["silhouette"])
    return best["n_clusters"], "the candidate with the highest silhouette"


def _caveat(level: Level, ks: list[int]) -> str:
    if level.parted_at:
        return (
            ". But k-means with so many clusters does not follow those gaps: it first parts them "
            f"all at k = {level.parted_at}. Use that k to keep every group apart, or check whether "
            "a category or a few odd rows make the smallest"
        )
    is_last = level.n_groups == ks[-1] and level.evidence in ("apart", "touching")
    return ", and there may be more, as no larger k was tried" if is_last else ""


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
    with points as raw:
        raw.plan(rescans=True)
        ks = _checked(_usual_candidates(raw) if candidates is None else candidates)
        features, _ = plan_of(model.set_params(n_clusters=ks[-1], init="auto"), points)
        seed = checks.seed_of(model.random_state)
        raw.plan(*features.raw_reductions(raw, seed))
        judge = _with_kernel if features.kernel else _without_kernel
        choice = judge(raw, features, ks, seed)
    if not choice.is_clear:
        points.listener.warning(choice.reason)
    return choice


def _usual_candidates(raw: Points) -> Iterable[int]:
    n_rows = profile(raw).n_rows if raw.dataset.may_skip_rows else raw.n_rows
    return range(2, min(defaults.MOST_AUTO_CLUSTERS, n_rows // 2) + 1) or [1]


def _checked(candidates: Iterable[int]) -> list[int]:
    ks = sorted({checks.whole("Each candidate", k) for k in candidates})
    if not 0 < len(ks) <= defaults.MOST_CANDIDATES:
        raise SettingError(f"Give 1 to {defaults.MOST_CANDIDATES} candidates, not {len(ks)}.")
    return ks


def _without_kernel(raw: Points, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    view, summary, centres, table = _fit_candidates(raw, features, ks, seed)
    survey = Survey(summary, features.distance.metric, derive(seed, "survey"), view.backend)
    found = {k: survey.separation(centres[k]) for k in ks}
    for row in table:
        row["n_groups"] = found[row["n_clusters"]].n_groups
    scores = {row["n_clusters"]: row["silhouette"] for row in table}
    return verdict(finest_level(survey, found, scores), "silhouette", table, found)


def _with_kernel(raw: Points, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    """Groups are sought before the kernel, whose features show clusters even in noise."""
    assert features.kernel
    raw.plan(wanted := island_draw(raw, seed))
    if features.kernel.is_adaptive:
        # Each k has features of its own, so scores in them cannot be compared.
        view = features.before_kernel(raw)
        gaps = features.kernel.graph(view, seed)[0].eigengaps(ks[-1])
        criterion = "eigengap"
        table = [{"n_clusters": k, "eigengap": float(gaps[k - 1])} for k in ks]
    else:
        criterion = "silhouette"
        table = _fit_candidates(raw, features, ks, seed).table
        view = features.before_kernel(raw)
    _, sample = draw(raw, wanted).images(view.transforms, view.backend)
    rows = Repeats(sample, derive(seed, "survey"), view.backend).smoothed()
    if rows.shape[1] <= 1:  # On a line, every group is convex.
        level = _convex_level(view, sample, ks, seed)
    else:
        level = island_level(rows, view.backend)
        if len(rows) < _FEWEST_PLAIN_ROWS or rows.shape[1] > _MOST_PLAIN_FEATURES:
            convex = _convex_level(view, sample, ks, seed)
            if convex.n_groups > level.n_groups and (level.n_groups == 1 or not convex.parted_at):
                level = convex
    return verdict(level._replace(parted_at=None), criterion, table, {})


def _convex_level(view: Points, sample: Sample, ks: list[int], seed: int) -> Level:
    size, backend = max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * ks[-1]), view.backend
    sample = sample.take(slice(size))
    centres = centres_for(ks, sample, EUCLIDEAN, seed, view)
    scores = silhouettes_of(centres, sample, EUCLIDEAN, backend)
    survey = Survey(sample, EUCLIDEAN, derive(seed, "survey"), backend)
    return finest_level(survey, {k: survey.separation(centres[k]) for k in ks}, scores)


class _Fitted(NamedTuple):
    view: Points
    summary: Sample
    centres: dict[int, Array]
    table: Table


def _fit_candidates(raw: Points, features: FeaturePlan, ks: list[int], seed: int) -> _Fitted:
    most, metric = ks[-1], features.distance.metric
    raw.plan(*coreset_draws(raw, most, derive(seed, "choice")), score_draw(raw, most, seed))
    view, _ = features.fit(raw, seed)
    view.executor.require(Breathed(most).breathing_memory(view.n_rows, view.load))
    summary = build_coreset(view, metric, most, derive(seed, "choice"))
    centres = centres_for(ks, summary, metric, seed, view)
    costs = view.run_together(*(SumCosts(NearestCentre(centres[k], metric)) for k in ks))
    scores = silhouettes_of(centres, sample_of(view, most, seed).features, metric, view.backend)
    table = [
        {"n_clusters": k, "inertia": float(cost.inertia), "silhouette": scores[k]}
        for k, cost in zip(ks, costs, strict=True)
    ]
    return _Fitted(view, summary, centres, table)
