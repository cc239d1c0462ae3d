"""Choose the number of clusters.

`choose_k` finds centres for every candidate k on one coreset, and scores them. grouping.py then
counts the groups that the data supports, and this module turns that count into one of the
candidates, with the reason in words. docs/quality.md describes the method and its accuracy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.analysis import grouping
from kmeans_dask.analysis.dips import CLEAR_DEPTH, Separation, TiedSample
from kmeans_dask.analysis.grouping import Centres, Grouping, Scores, convex_grouping
from kmeans_dask.analysis.scores import sample_of, silhouettes
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import derive
from kmeans_dask.backends.reference.rows import dense
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import open_for_fit
from kmeans_dask.estimators.clusterer import Clusterer, StructuredClusterer, plan_of
from kmeans_dask.estimators.kernel import KernelKMeans
from kmeans_dask.estimators.kmeans import KMeans
from kmeans_dask.model.assigners import EUCLIDEAN, Metric, NearestCentre
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.solvers import breathing, sample_sizes
from kmeans_dask.solvers.assignment import SumCosts
from kmeans_dask.solvers.coreset import build_coreset, coreset_draws
from kmeans_dask.solvers.sample_fit import SampleFit
from kmeans_dask.solvers.sampling import Sample, draw, score_draw
from kmeans_dask.solvers.statistics import column_statistics

#: One row for each candidate k, in ascending order: `n_clusters` and its scores.
Table = list[dict[str, Any]]


@dataclass(frozen=True)
class Choice:
    """The number of clusters that `choose_k` chose, and the evidence for it.

    Attributes
    ----------
    n_clusters : int
        The chosen candidate.
    criterion : {"silhouette", "eigengap"}
        The main score in `table`. It is "eigengap" with the adaptive kernel.
    table : list of dict
        For each candidate, `n_clusters` and its scores.
    is_clear : bool
        Whether the data supports `n_clusters`. If not, it is only a guess.
    clarity : float
        The evidence, relative to the most that chance gives in data without clusters. The choice is
        clear from 1.
    coarser : list of int
        Smaller candidates into which the clusters fall, such as [3] for nine in three groups.
    reason : str
        The choice and its reason, in words.

    Examples
    --------
    >>> from kmeans_dask import choose_k
    >>> choice = choose_k([[0.0], [5.0], [9.0]] * 20, [2, 3, 4])
    >>> choice.n_clusters, choice.is_clear
    (3, True)
    >>> choice.reason
    'The data supports 3 clusters: each consists of copies of one row.'
    """

    n_clusters: int
    criterion: str
    table: list[dict[str, Any]]
    is_clear: bool = True
    clarity: float = 1.0
    coarser: list[int] = field(default_factory=list)
    reason: str = ""


def choose_k(
    X: Any,
    candidates: Iterable[int] | None = None,
    *,
    sample_weight: Any = None,
    estimator: Clusterer | None = None,
    **settings: Any,
) -> Choice:
    """Choose the largest number of clusters that the data clearly supports.

    All the candidates are fitted on one sample and scored in one scan. If the data has no clear
    clusters, a `DataWarning` says so.

    Parameters
    ----------
    X : array-like, path or Points
        The rows.
    candidates : iterable of int or None, default=None
        The values of k to choose from, at most 200 of them. None means 2 to 20.
    sample_weight : array-like or None, default=None
        The weight of each row.
    estimator : estimator or None, default=None
        An estimator whose settings are used, such as its scaling. It is not changed.
    **settings
        Settings of `KMeans` or, with `kernel`, of `KernelKMeans`. They override the estimator's.

    Returns
    -------
    Choice

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from kmeans_dask import choose_k
    >>> X, _ = make_blobs(300, centers=[[0, 0], [10, 0], [5, 9]], random_state=0)
    >>> choose_k(X, [2, 3, 4]).n_clusters
    3
    """
    if isinstance(estimator, StructuredClusterer):
        name = type(estimator).__name__
        raise SettingError(f"k is chosen for KMeans, not for {name}. Leave `estimator` out.")
    kind = KernelKMeans if settings.get("kernel") else KMeans
    model = (kind() if estimator is None else clone(estimator)).set_params(**settings)
    raw = open_for_fit(model, X, sample_weight)
    unused = {"n_clusters", "init", "n_init", "max_iter", "tol", "min_improvement", "sample_size"}
    for name in sorted(unused & set(settings)):
        raw.listener.warning(f"{name} has no effect on the choice of k. Leave it out.")
    with raw:
        raw.plan(rescans=True)
        ks = _checked_candidates(candidates, raw)
        features, _ = plan_of(model.set_params(n_clusters=ks[-1], init="auto"), raw)
        seed = checks.seed_of(model.random_state)
        raw.plan(*features.raw_reductions(raw, seed))
        choose = _choose_with_kernel if features.kernel else _choose_without_kernel
        choice = choose(raw, features, ks, seed)
    if not choice.is_clear:
        raw.listener.warning(choice.reason)
    return choice


def _checked_candidates(candidates: Iterable[int] | None, raw: Points) -> list[int]:
    """Return the values of k to try, sorted and distinct. Raise if there are none or too many.

    None means 2 to 20, but no k above half the number of rows. With under four rows, it means 1.
    """
    if candidates is None:
        n_rows = column_statistics(raw).n_rows if raw.dataset.may_skip_rows else raw.n_rows
        candidates = range(2, min(defaults.MOST_AUTO_CLUSTERS, n_rows // 2) + 1) or [1]
    ks = sorted({checks.whole("Each candidate", k) for k in candidates})
    if not 0 < len(ks) <= defaults.MOST_CANDIDATES:
        raise SettingError(f"Give 1 to {defaults.MOST_CANDIDATES} candidates, not {len(ks)}.")
    return ks


def _choose_without_kernel(raw: Points, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    """Choose k from `ks`, by whether the rows are less dense between neighbouring clusters."""
    coreset, centres, table = _fit_candidates(raw, features, ks, seed)
    scores, metric = {row["n_clusters"]: row["silhouette"] for row in table}, features.metric
    best, separations = convex_grouping(coreset, metric, centres, scores, seed, raw.backend)
    for row in table:
        row["n_groups"] = separations[row["n_clusters"]].n_groups
    return _choice_for(best, table, separations)


#: With a kernel, the dip test gives a second opinion on 200 rows per cluster, and at least 4,096.
_ROWS_PER_CLUSTER, _FEWEST_ROWS = 200, 4096
#: The second opinion is used with over 3 features or under 200 rows. The balls of the neighbour
#: graph then blur gaps that still show on the line between two centres.
_MOST_GRAPH_FEATURES, _FEWEST_GRAPH_ROWS = 3, 200


def _choose_with_kernel(raw: Points, features: FeaturePlan, ks: list[int], seed: int) -> Choice:
    """Choose k from `ks` by counting groups of any shape, in the rows as the kernel receives them.

    The kernel's own features are not used for this, because they show clusters even in noise.
    """
    assert features.kernel
    raw.plan(planned := grouping.graph_draw(raw, seed))
    if features.kernel.is_adaptive:
        # Each k has features of its own, so their silhouettes cannot be compared.
        points = features.before_kernel(raw)
        gaps = features.kernel.graph(points, seed)[0].eigengaps(ks[-1])
        table = [{"n_clusters": k, "eigengap": float(gaps[k - 1])} for k in ks]
    else:
        _, _, table = _fit_candidates(raw, features, ks, seed)
        points = features.before_kernel(raw)
    backend = raw.backend
    _, sample = draw(raw, planned).after_transforms(points.transforms, backend)
    rows = TiedSample(sample, seed, backend).without_ties()
    n_rows, n_features = rows.shape
    # On a line every group is convex, so the graph counts none and the dips alone decide.
    best = grouping.graph_grouping(rows, backend) if n_features > 1 else Grouping(0, 0.0)
    if n_rows < _FEWEST_GRAPH_ROWS or not 1 < n_features <= _MOST_GRAPH_FEATURES:
        few = sample.take(slice(max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * ks[-1])))
        centres = _breathe(ks, few, EUCLIDEAN, seed, backend)
        scores = _silhouettes_for(centres, few, EUCLIDEAN, backend)
        convex, _ = convex_grouping(few, EUCLIDEAN, centres, scores, seed, backend)
        if convex.n_groups > best.n_groups and (best.n_groups <= 1 or not convex.separated_at):
            best = convex
    return _choice_for(best._replace(separated_at=None), table, {})


def _fit_candidates(
    raw: Points, features: FeaturePlan, ks: list[int], seed: int
) -> tuple[Sample, Centres, Table]:
    """Fit the transforms. Return a coreset, each candidate's centres on it, and their scores."""
    most, metric, coreset_seed = ks[-1], features.metric, derive(seed, "choice")
    raw.plan(*coreset_draws(raw, most, coreset_seed), score_draw(raw, most, seed))
    points, _ = features.fit(raw, seed)
    n_rows = min(sample_sizes.coreset_rows(most, points.n_features), points.n_rows)
    points.executor.require(breathing.breathing_memory(most, n_rows, points.workload, _EFFORT))
    coreset = build_coreset(points, metric, most, coreset_seed)
    centres = _breathe(ks, coreset, metric, seed, points.backend)
    costs = points.run_together(*(SumCosts(NearestCentre(centres[k], metric)) for k in ks))
    scores = _silhouettes_for(centres, sample_of(points, most, seed).features, metric, raw.backend)
    table = [
        {"n_clusters": k, "inertia": float(cost.inertia), "silhouette": scores[k]}
        for k, cost in zip(ks, costs, strict=True)
    ]
    return coreset, centres, table


#: Each candidate gets this fraction of the work that one fit spends on its initialisation.
_EFFORT = 1 / 4
#: Then its centres settle in up to this many iterations.
_ITERATIONS = 8


def _breathe(ks: list[int], sample: Sample, metric: Metric, seed: int, backend: Backend) -> Centres:
    """Return centres for each k, by breathing k-means from the centres of the next larger k.

    `ks` must be in ascending order.
    """
    fit, found = SampleFit(sample, dense(sample.rows[:1]), metric, backend), {}
    most = breathing.most_centres(ks[-1], len(sample.rows), _EFFORT)
    breathing.grow(fit, most, derive(seed, "grow"))
    for k in reversed(ks):
        breathing.shrink(fit, k)
        fit = breathing.improve(fit, derive(seed, "breathe", k), _EFFORT)
        fit.iterate(_ITERATIONS)
        found[k] = fit.centres
    return {k: found[k] for k in ks}


#: All candidates are scored on the same rows, so half of a silhouette's usual sample is enough to
#: compare them, at a quarter of the work.
_FEWEST_SCORED, _SCORED_PER_CLUSTER = 2048, 40


def _silhouettes_for(centres: Centres, sample: Sample, metric: Metric, backend: Backend) -> Scores:
    """Return the silhouette of each candidate's centres, on the first rows of the sample."""
    sample = sample.take(slice(max(_FEWEST_SCORED, _SCORED_PER_CLUSTER * max(centres))))
    labels = [NearestCentre(own, metric).labels(sample.rows, backend) for own in centres.values()]
    return dict(zip(centres, silhouettes(sample, metric, labels, backend), strict=True))


_EVIDENCE_IN_WORDS = {
    "dips": "the density of the rows dips clearly between any two neighbouring clusters",
    "pooled dips": "they touch, but the silhouette peaks there and the density dips between them",
    "repeated rows": "each consists of copies of one row",
    "components": "regions of low density separate them, whatever their shapes",
}


def _choice_for(found: Grouping, table: Table, separations: dict[int, Separation]) -> Choice:
    """Return the candidate k that best matches the groups `found`, with the reason in words.

    `table` lists the candidates. `separations` has the density dips of each candidate. It is empty
    if a kernel, and not plain k-means, will make the clusters.
    """
    ks, count = [row["n_clusters"] for row in table], found.n_groups
    criterion = "eigengap" if "eigengap" in table[0] else "silhouette"

    def choice(k: int, clarity: float, reason: str) -> Choice:
        is_clear = clarity >= 1
        if coarser := [j for j in found.coarser if j < k and j in ks and is_clear]:
            reason += f"; they fall into {' or '.join(map(str, coarser))} coarser groups"
        # Rounding down keeps a near miss below 1.
        clarity = math.floor(100 * clarity) / 100
        return Choice(k, criterion, table, is_clear, clarity, coarser, f"{reason}.")

    if count == 1:
        k, basis = _guess(table)
        reason = (
            "The data has no clear clusters: the density of the rows does not dip between any "
            f"groups by more than chance explains, so k = {k} is only {basis}"
        )
        return choice(k, found.clarity, reason)
    if count in ks:
        reason = f"The data supports {count} clusters: {_EVIDENCE_IN_WORDS[found.evidence]}"
        return choice(count, found.clarity, reason + _caveat(found, ks))
    advice = f"so add {count} to the candidates"
    if count > ks[-1] > 1 and not separations:  # A kernel can merge the groups into any smaller k.
        reason = f"The data supports {count} clusters, and {ks[-1]} is the largest candidate"
        return choice(ks[-1], found.clarity, f"{reason}, {advice}")
    clarities = {k: found.clarity for k in found.coarser if k in ks}
    clarities |= {k: s.depth / CLEAR_DEPTH for k, s in separations.items() if s.n_groups == k > 1}
    if clarities:
        k = max(clarities)
        reason = f"The largest candidate that the data supports is {k}, but it has {count} groups"
        return choice(k, clarities[k], f"{reason}, {advice}")
    k = min(ks, key=lambda k: (abs(k - count), -k))
    reason = f"The candidates give no clear clusters, and {k} is only the nearest to the {count}"
    return choice(k, 0.0, f"{reason} groups that the data has, {advice}")


def _guess(table: Table) -> tuple[int, str]:
    """Return a candidate for data without clear clusters, and in words how it was picked.

    The eigengap is not used, because in such data it can be highest at any k.
    """
    scored = [row for row in table if row.get("silhouette") is not None]
    if not scored or table[0]["n_clusters"] == 1:
        return table[0]["n_clusters"], "the smallest candidate"
    best = max(scored, key=lambda row: row["silhouette"])
    return best["n_clusters"], "the candidate with the highest silhouette"


def _caveat(found: Grouping, ks: list[int]) -> str:
    """Return the text to add to the reason if a larger k may be better, or else an empty string."""
    if found.separated_at:
        return (
            ". But k-means with that many clusters does not cut at those dips: it first separates "
            f"all the groups at k = {found.separated_at}. Use that k to keep every group apart, "
            "or check whether the smallest group is only a category or a few outliers"
        )
    is_last = found.n_groups == ks[-1] and found.evidence in ("dips", "pooled dips")
    return ", and there may be more, as no larger k was tried" if is_last else ""
