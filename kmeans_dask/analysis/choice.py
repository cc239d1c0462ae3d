"""Choose the number of clusters.

`choose_k` finds centres for every candidate k on one coreset, and scores them. It then counts the
groups that the data supports, and turns that count into one of the candidates, with the reason in
words. docs/methods.md describes the method. Groups are counted in two ways.

`convex_grouping` takes the k-means clusters of every candidate k, and finds the most groups that
density dips separate (see dips.py).

`graph_grouping` finds groups of any shape, as the connected components of a neighbour graph. Rows
are joined as in HDBSCAN (Campello, Moulavi and Sander, 2013): at the least radius at which both
have m neighbours and reach each other, their mutual reachability distance. So at the bottleneck
where two components merge, a ball of that radius holds m rows. If the same ball around a typical
row of each component holds many more, they are separate groups. A small m detects narrow gaps, and
a large m ignores scattered rows.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.spatial
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from sklearn.base import clone

from kmeans_dask import defaults
from kmeans_dask.analysis import dips
from kmeans_dask.analysis.dips import CLEAR_DEPTH, Separation, TiedSample, spanning_tree
from kmeans_dask.analysis.scores import sample_of, silhouettes
from kmeans_dask.backends import Array, Backend, dense, derive
from kmeans_dask.engine.memory import MemoryEstimate
from kmeans_dask.engine.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks, kernel, kmeans, opening
from kmeans_dask.estimators.clusterer import Clusterer, plan_of
from kmeans_dask.model.assigners import EUCLIDEAN, Metric, NearestCentre
from kmeans_dask.preprocessing.adaptive import Edge, neighbour_matrix
from kmeans_dask.preprocessing.plan import FeaturePlan
from kmeans_dask.solvers import assignment, breathing, sample_fit, sample_sizes
from kmeans_dask.solvers.coreset import build_coreset, coreset_draws
from kmeans_dask.solvers.sampling import Draw, Sample, draw, score_draw
from kmeans_dask.solvers.statistics import column_statistics

#: One row for each candidate k, in ascending order: `n_clusters` and its scores.
Table = list[dict[str, Any]]
#: The centres of each candidate k, and their silhouettes. Both are in ascending order of k.
Centres = dict[int, Array]
Scores = dict[int, float | None]


class Grouping(NamedTuple):
    """A number of groups that the data supports, with the evidence for it."""

    n_groups: int  #: 1 if there are no clear clusters.
    clarity: float  #: The evidence, relative to the most that chance gives. It is clear from 1.
    #: "dips": each dip is clear. "pooled dips": they are clear only together. "repeated rows": each
    #: group is one row. "components": the groups are components of the neighbour graph.
    evidence: Literal["dips", "pooled dips", "repeated rows", "components"] = "dips"
    coarser: tuple[int, ...] = ()  #: The numbers of larger groups into which these groups fall.
    #: If k-means with `n_groups` clusters cuts elsewhere, the least k at which it separates them.
    separated_at: int | None = None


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
    if isinstance(estimator, kmeans.StructuredClusterer):
        name = type(estimator).__name__
        raise SettingError(f"k is chosen for KMeans, not for {name}. Leave `estimator` out.")
    kind = kernel.KernelKMeans if settings.get("kernel") else kmeans.KMeans
    model = (kind() if estimator is None else clone(estimator)).set_params(**settings)
    raw = opening.open_for_fit(model, X, sample_weight)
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
    raw.plan(planned := graph_draw(raw, seed))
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
    best = graph_grouping(rows, backend) if n_features > 1 else Grouping(0, 0.0)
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
    costs = points.run_together(
        *(assignment.SumCosts(NearestCentre(centres[k], metric)) for k in ks)
    )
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
    fit, found = sample_fit.SampleFit(sample, dense(sample.rows[:1]), metric, backend), {}
    most = breathing.most_centres(ks[-1], len(sample.rows), _EFFORT)
    breathing.grow(fit, most, derive(seed, "grow"))
    for k in reversed(ks):
        breathing.shrink(fit, k)
        fit = breathing.improve(fit, derive(seed, "breathe", k), _EFFORT)
        found[k] = fit.iterate(_ITERATIONS)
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
            reason += f". They also fall into {' or '.join(map(str, coarser))} coarser groups"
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
            ". But k-means with that many clusters splits a large group and misses a small one. "
            f"Use k = {found.separated_at} to keep every group apart, unless the smallest group "
            "is only a category or a few outliers"
        )
    is_last = found.n_groups == ks[-1] and found.evidence in ("dips", "pooled dips")
    return ", and there may be more, as no larger k was tried" if is_last else ""


#: Groups fall into larger groups if every edge between those is this many times as long as any edge
#: within one. Among evenly scattered centres, one edge is seldom 1.5 times as long as the next.
_LEAST_JUMP = 1.75


def _coarser_counts(lengths: Iterable[float]) -> tuple[int, ...]:
    """Return the smaller numbers of groups into which some groups clearly combine.

    `lengths` are the edges of the groups' minimum spanning tree. A number n is returned if the
    n - 1 longest edges are all much longer than the rest.
    """
    pairs = itertools.pairwise(sorted(lengths, reverse=True))
    return tuple(count for count, (cut, kept) in enumerate(pairs, 2) if cut >= _LEAST_JUMP * kept)


#: Groups that appear only after merging clusters are the best of many tries. So a second candidate
#: must have as many groups, or it must be the largest candidate and have this clarity.
_UNCONFIRMED_CLARITY = 1.5
#: Such groups also need this many rows per cluster. With fewer, k-means follows chance gaps.
_FEWEST_PER_CLUSTER = 10
#: Pooled dips are one test, not the best of hundreds, so they are clear from fewer standard errors.
_CLEAR_POOLED_DEPTH = 3.0
#: Pooled dips that are not clear alone must have this mean depth. A cut through one cluster gives 0
#: or less, and k-means adds up to 0.7 by seeking out chance gaps.
_LEAST_MEAN_DEPTH = 1.25
#: Dips say little about clusters that leave out more than this fraction of the rows as outliers.
_MOST_OUTLIERS = 0.05


def convex_grouping(
    sample: Sample, metric: Metric, centres: Centres, scores: Scores, seed: int, backend: Backend
) -> tuple[Grouping, dict[int, Separation]]:
    """Find the most groups of k-means clusters that regions of low density separate.

    Return the best grouping and, for each k, how well its clusters are separated.
    """
    tied = TiedSample(sample._replace(weights=sample.weights / sample.weights.max()), seed, backend)
    separations = {k: dips.VoronoiCells(tied, centres[k], metric).separation() for k in centres}

    def coarser(points: Array) -> tuple[int, ...]:
        return _coarser_counts(edge.length for edge in spanning_tree(points, backend))

    if (rows := tied.few_distinct_rows(max(centres))) is not None:
        # The depth of an empty interval beside the rarest of the rows.
        clarity = max(1, math.sqrt(2 * tied.copies.min() * math.log(2)) / CLEAR_DEPTH)
        return Grouping(len(rows), clarity, "repeated rows", coarser(rows)), separations
    near_misses = [d.depth for s in separations.values() for d in s.dips if d.depth < CLEAR_DEPTH]
    best = Grouping(1, max([0, *near_misses]) / CLEAR_DEPTH)
    for k, found in separations.items():
        if found.n_groups > best.n_groups and _is_reliable(k, separations, len(sample.rows)):
            clarity, separated_at = found.depth / CLEAR_DEPTH, None if found.n_groups == k else k
            best = Grouping(found.n_groups, clarity, "dips", coarser(found.groups), separated_at)
    silhouettes = {k: score for k, score in scores.items() if score is not None}
    for k in _peaks(silhouettes):
        found, count = separations[k], len(separations[k].clusters)
        if count < best.n_groups or (count == best.n_groups and best.separated_at is None):
            continue
        # The dips of a coarser grouping with a higher silhouette are no evidence for this one.
        rivals = [j for j in silhouettes if j <= best.n_groups and silhouettes[j] > silhouettes[k]]
        clarity = _pooled_clarity(found, max(rivals, default=1, key=silhouettes.__getitem__))
        if clarity >= 1:
            best = Grouping(count, clarity, "pooled dips", coarser(found.clusters))
    return best, separations


def _is_reliable(k: int, separations: dict[int, Separation], n_rows: int) -> bool:
    """Return whether the groups found with k clusters are unlikely to be a chance result.

    Chance matters because many values of k were tried, which are the keys of `separations`.
    `n_rows` is the size of the sample.
    """
    found = separations[k]
    if found.n_groups == len(found.clusters) and found.outlier_fraction <= _MOST_OUTLIERS:
        return True
    is_confirmed = sum(other.n_groups >= found.n_groups for other in separations.values()) > 1
    is_deep = k == max(separations) and found.depth >= _UNCONFIRMED_CLARITY * CLEAR_DEPTH
    return (is_confirmed or is_deep) and n_rows >= _FEWEST_PER_CLUSTER * k


def _peaks(silhouettes: dict[int, float]) -> list[int]:
    """Return each k whose silhouette is above the previous k's, and at least every larger k's."""
    scores = [-math.inf, *silhouettes.values()]
    return [k for i, k in enumerate(silhouettes, 1) if scores[i - 1] < scores[i] >= max(scores[i:])]


def _pooled_clarity(found: Separation, n_known: int) -> float:
    """Return the combined evidence of the density dips between clusters. From 1, it is clear.

    The dips are combined by Stouffer's method. `n_known` groups are already established, so the
    `n_known - 1` deepest dips are left out.
    """
    added = [dip.fixed_depth for dip in found.dips[: len(found.clusters) - n_known]]
    weak = [dip.fixed_depth for dip in found.dips if dip.depth < CLEAR_DEPTH]
    if not added or not weak or found.outlier_fraction > _MOST_OUTLIERS:
        return 0.0
    pooled = sum(added) / math.sqrt(len(added))
    return min(pooled / _CLEAR_POOLED_DEPTH, sum(weak) / len(weak) / _LEAST_MEAN_DEPTH)


#: The values of m that are tried. A larger m would also separate the denser patches of one shape.
_MIN_NEIGHBOURS = (3, 6, 12, 24)
#: Neighbours that are found for each row. Three times the largest m lets a count clearly exceed m.
_NEIGHBOURS = 72
#: Evenly filled curves are the worst case for false splits, as one chance gap breaks them. On those
#: of 500 to 16,000 rows, the largest deviance was about this factor × (1 + ln(rows / m)) / √m.
_CHANCE = 4.7
#: In a band or a plane a gap must be long, so chance gives less. The deviance by chance is divided
#: by the intrinsic dimension, up to this limit.
_MOST_DIMENSIONS = 2
#: Up to this many features, a k-d tree finds neighbours faster than the backend does.
_MOST_TREE_FEATURES = 6
#: This many rows of a component are enough to estimate its median count of neighbours.
_COUNTED_ROWS = 256
#: This many rows are enough to estimate the distances between disconnected parts of the graph.
_BRIDGE_ROWS = 512
#: In 12,000 rows, a group with a hundredth of them still has more rows than `_NEIGHBOURS`. Wide
#: rows get a smaller sample, so that rows² × features stays within about half a second of work.
_MOST_ROWS, _MOST_WORK = 12_000, 2**33
#: A neighbour's index and distance are held as found, in the graph, and while the graph is sorted.
_BYTES_PER_NEIGHBOUR = 64
#: The sample is held as drawn, as features, and twice while its ties are removed.
_COPIES_OF_SAMPLE = 4


def graph_draw(raw: Points, seed: int) -> Draw:
    """Return the reduction that samples rows for `graph_grouping`.

    Raise if the neighbour graph of those rows cannot fit in memory.
    """
    size = min(_MOST_ROWS, math.isqrt(_MOST_WORK // raw.n_features), raw.n_rows)
    row_bytes = _NEIGHBOURS * _BYTES_PER_NEIGHBOUR + _COPIES_OF_SAMPLE * 8 * raw.n_features
    estimate = MemoryEstimate(size * row_bytes, "Choosing k with a kernel", "give n_clusters")
    raw.executor.require(estimate)
    return Draw.uniform(raw, size, derive(seed, "islands"))


def graph_grouping(rows: Array, backend: Backend) -> Grouping:
    """Count the groups of any shape that regions of low density separate. Rows must be distinct.

    Density is measured with several numbers of nearest neighbours, and the most groups win.
    """
    n_neighbours = min(_NEIGHBOURS, len(rows) - 1)
    if not (usable := [m for m in _MIN_NEIGHBOURS if 2 * m <= n_neighbours]):
        return Grouping(1, 0.0)
    return max(map(_NeighbourGraph(rows, n_neighbours, backend).grouping, usable))


class _NeighbourGraph:
    """A nearest-neighbour graph of the rows, in which groups are found as in HDBSCAN.

    In its methods, m is the number of neighbours with which density is measured.
    """

    def __init__(self, rows: Array, n_neighbours: int, backend: Backend) -> None:
        if rows.shape[1] <= _MOST_TREE_FEATURES:
            distances, indices = scipy.spatial.KDTree(rows).query(rows, n_neighbours + 1)
        else:
            indices, costs = backend.centre_index(rows).nearest_few(rows, n_neighbours + 1)
            distances = np.sqrt(costs)
        self._indices, self._distances = indices[:, 1:], distances[:, 1:]
        self._forest = minimum_spanning_tree(self._adjacency(n_neighbours))
        n_trees, trees = connected_components(self._forest, directed=False)
        self._bridges = _bridges(rows, trees, backend) if n_trees > 1 else []

    def _adjacency(self, count: int) -> Any:
        """Return the distances to each row's `count` nearest neighbours, as a CSR matrix."""
        distances, neighbours = self._distances[:, :count], self._indices[:, :count]
        return neighbour_matrix(distances, neighbours, len(neighbours))

    def _reachability_tree(self, m: int) -> list[Edge]:
        """Return a minimum spanning tree by mutual reachability distance, shortest edge first.

        Only the edges to the m nearest neighbours and those of the Euclidean tree can be in it.
        """
        graph = self._adjacency(m).maximum(self._forest).tocoo()
        to_mth = self._distances[:, m - 1]  # HDBSCAN's core distance.
        graph.data = np.maximum(graph.data, np.maximum(to_mth[graph.row], to_mth[graph.col]))
        tree = minimum_spanning_tree(graph).tocoo()
        edges = map(Edge, tree.data.tolist(), tree.row.tolist(), tree.col.tolist())
        return sorted([*edges, *self._bridges])

    def grouping(self, m: int) -> Grouping:
        """Return the number of groups, with density measured by each row's m nearest neighbours.

        Components are merged along ever longer edges. A merge counts as a border between groups if
        both components are clearly denser than the place where they meet.
        """
        components = np.arange(len(self._indices))  # Each is named after its first member.
        members = {row: [row] for row in range(len(components))}
        merges = []  # The clarity and the radius of each merge of components that are large enough.
        for radius, a, b in self._reachability_tree(m):
            ends = members[components[a]], members[components[b]]
            large, small = sorted(ends, key=len, reverse=True)
            if large is small:
                continue
            if len(small) > 2 * m:
                clarity = min(self._clarity(rows, components, radius, m) for rows in (large, small))
                merges.append((clarity, radius))
            components[members.pop(small[0])] = large[0]
            large += small
        if not (borders := [(clarity, radius) for clarity, radius in merges if clarity >= 1]):
            return Grouping(1, max((clarity for clarity, _ in merges), default=0.0))
        clarities, radii = zip(*borders, strict=True)
        return Grouping(len(borders) + 1, min(clarities), "components", _coarser_counts(radii))

    def _clarity(self, members: list[int], components: Array, radius: float, m: int) -> float:
        """Return the evidence that a component is denser than the place where it meets another.

        From 1, that is more than chance explains. At that place, m rows lie within `radius`. This
        is compared with the median count around the component's rows, which are `members`.
        `components` names each row's component by its first member.
        """
        rows = np.array(members[:: 1 + len(members) // _COUNTED_ROWS])
        distances = self._distances[rows]
        is_own = components[self._indices[rows]] == members[0]
        ratio = np.median(np.count_nonzero(is_own & (distances <= radius), axis=1)) / m
        if ratio <= 1:
            return 0.0
        deviance = 2 * m * (ratio - 1 - math.log(ratio))
        # Twice as many neighbours lie within 2^(1 / dimension) times the distance.
        half = min(len(members) - 1, distances.shape[1]) // 2
        growth = np.median(distances[:, 2 * half - 1] / distances[:, half - 1])
        dimension = 1 / np.clip(math.log2(growth), 1 / _MOST_DIMENSIONS, 1)
        by_chance = _CHANCE * (1 + math.log(len(components) / m)) / math.sqrt(m) / dimension
        return math.sqrt(deviance / by_chance)


def _bridges(rows: Array, trees: Array, backend: Backend) -> list[Edge]:
    """Return edges that join the disconnected parts of a graph, found from a subset of the rows.

    `trees` has the number of each row's part.
    """
    firsts = np.unique(trees, return_index=True)[1]
    some = np.union1d(firsts, np.arange(min(_BRIDGE_ROWS, len(rows))))
    edges = (Edge(length, some[a], some[b]) for length, a, b in spanning_tree(rows[some], backend))
    return [edge for edge in edges if trees[edge.a] != trees[edge.b]]
