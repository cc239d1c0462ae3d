"""A fitted model's metrics on some data, from the scan that also writes its labels.

They include each cluster's mean in the input's units, and a name such as "high spend".
"""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.analysis import curation, drift, memory, scores
from kmeans_dask.analysis.labels import label_results, label_writing
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import Moments
from kmeans_dask.engine import config, shuffle
from kmeans_dask.engine.reductions import Reduction
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks, opening
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.model.model import Model, is_describable
from kmeans_dask.solvers import assignment, sampling
from kmeans_dask.solvers.statistics import column_statistics, splitters

#: The entries of metrics.json that describe a model on some rows.
Metrics = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Assessment:
    """The result of `assess`.

    Attributes
    ----------
    metrics : dict
        The metrics, as `evaluate` returns them.
    overview : ndarray or None
        For a raster whose labels were written, a small copy of the labels, as from `write_labels`.

    Examples
    --------
    >>> from kmeans_dask import KMeans, assess
    >>> X = [[0.0], [2.0], [10.0], [12.0]]
    >>> assess(KMeans(2).fit(X), X).metrics["inertia"]
    4.0
    """

    metrics: dict[str, Any]
    overview: Array | None


def evaluate(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """Score a fitted model on some rows, and describe its clusters.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows. To give weights, or known labels to compare with, pass them through `open_points`.
    random_state : int, default=0
        The seed of the sample on which the silhouette is computed.

    Returns
    -------
    dict
        `inertia`, `scores`, `score_space` and `clusters`, as metrics.json holds them. A kernel
        model also gets `input_scores`, which are measured on the rows before its kernel.

    Examples
    --------
    >>> from kmeans_dask import KMeans, evaluate
    >>> X = [[0.0], [2.0], [10.0], [12.0]]
    >>> [cluster["size"] for cluster in evaluate(KMeans(2).fit(X), X)["clusters"]]
    [2, 2]
    """
    return assess(model, X, random_state=random_state).metrics


def assess(
    model: Clusterer,
    X: Any,
    labels: Location | None = None,
    *,
    distances: bool = False,
    n_nearest: int = 1,
    duplicates_within: float | None = None,
    priority: Any = None,
    n_probe: int = 1,
    exclude: Any = None,
    exclude_within: float | None = None,
    n_sampled: int | None = None,
    random_state: int = defaults.SEED,
) -> Assessment:
    """Do the work of `evaluate` and of `write_labels` together.

    After a fit on the same open `Points`, this takes one scan.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows.
    labels : path or None, default=None
        Where to write the labels as a Zarr group. With None, nothing is written.
    distances : bool, default=False
        Whether to write each row's `distance` to its centre too.
    n_nearest : int, default=1
        Above 1, also write each row's `nearest` centres and their `nearest_distance`.
    duplicates_within : float or None, default=None
        If given, also write `duplicate_of`, as from `find_duplicates` with this threshold. It
        takes one more scan.
    priority, n_probe
        With `duplicates_within`, as in `find_duplicates`.
    exclude : array-like, path, Points or None, default=None
        Other rows, such as a test set. If given, also write `excluded`, which marks every row that
        is near any of them. It takes one more scan.
    exclude_within : float or None, default=None
        With `exclude`, the largest distance that counts as near.
    n_sampled : int or None, default=None
        If given, also write `sampled`, which marks this many rows as `sample_clusters` does but
        leaves duplicates and excluded rows out. It takes two more scans.
    random_state : int, default=0
        The seed of the samples.

    Returns
    -------
    Assessment

    Examples
    --------
    >>> from kmeans_dask import KMeans, assess
    >>> X = [[0.0], [2.0], [10.0], [12.0]]
    >>> found = assess(KMeans(2).fit(X), X, "labels.zarr", distances=True)
    >>> found.metrics["scores"]["calinski_harabasz"]
    50.0
    """
    fitted = model_of(model)
    assigner, k = fitted.assigner, fitted.n_clusters
    if duplicates_within is None and (priority is not None or n_probe != 1):
        raise SettingError("priority and n_probe need duplicates_within. Give that too.")
    if (exclude is None) != (exclude_within is None):
        raise SettingError("exclude and exclude_within need each other. Give both.")
    opened, priority = curation.open_with_priority(model, X, priority)
    with opened as raw, contextlib.ExitStack() as stack:
        results = label_results(fitted, distances, n_nearest)
        points, backend = raw.through(*fitted.transforms), raw.backend
        is_described = is_describable(raw.source, k)
        sums_inputs = is_described and not fitted.keeps_means
        draws = sampling.evaluation_draws(raw, k, random_state, fitted.has_kernel)
        is_reused = raw.will_be_reused
        raw.plan(*draws, rescans=is_reused, keep_inputs=is_reused and sums_inputs)
        if is_described or is_reused:
            drift.plan_column_statistics(points)

        # Get the means and the samples. After a fit on the same open points, this needs no scan.
        sums = points.run(assignment.final_sums(points, assigner))
        weights, means = sums.weights(), backend.means(sums, assigner.centres)
        sample, n_rows = scores.sample_of(points, k, random_state).features, int(sums.counts.sum())
        space: dict[str, Any] = {"score_space": fitted.score_space}
        radii = np.ones(k)  # Without a kernel, no cluster can surround another.
        if fitted.has_kernel:
            space["input_scores"], radii = scores.input_scores(raw, fitted, n_rows, random_state)

        # Curate. Scratch files go beside the labels, where all the workers can reach them.
        parent = config.local_folder() if labels is None else absolute(labels).rpartition("/")[0]
        removed: dict[str, curation.Mask] = {}
        if (within := duplicates_within) is not None:
            search = curation.Search(fitted, raw, "duplicates_within", within, priority, n_probe)
            search.plan_evidence(sums.counts, random_state)
            copies, measured = search.run(points, stack.enter_context(shuffle.scratch_in(parent)))
            results["duplicate_of"], removed["n_duplicates"] = copies, copies.is_near
        if exclude is not None:
            excluding = curation.Search(fitted, raw, "exclude_within", exclude_within, None, 1)
            theirs = opening.open_like_fit(model, exclude).through(*fitted.transforms)
            theirs.source.require_dense("exclude")
            near, _ = excluding.run(points, stack.enter_context(shuffle.scratch_in(parent)), theirs)
            results["excluded"], removed["n_excluded"] = curation.Marks(near.is_near), near.is_near
        left_out, counts = curation.CountRemoved([*removed.values()]), {}
        if n_sampled is not None:
            size = checks.whole("n_sampled", n_sampled)
            drawn = curation.even_sample(points, assigner, size, random_state, left_out)
            results["sampled"] = curation.Marks(functools.partial(curation.is_among, drawn))
            counts["n_sampled"] = len(drawn)

        # The last scan gives the rest.
        statistics = scores.statistics_of(assigner)
        others: dict[str, Reduction[Any, Any]] = {"to_means": scores.SumDistances(assigner, means)}
        if labels is not None:
            others["overview"] = stack.enter_context(label_writing(fitted, results, raw, labels))
        if removed:
            others["removed"] = left_out
        if sums_inputs:
            depth = len(points.encoded.transforms)
            others["input_sums"] = scores.SumInputs(assigner, splitters(points.encoded), depth)
        outcomes = points.run_together(*statistics, *others.values())
        to_centres, typical, *listed_scores = outcomes[: len(statistics)]
        found = dict(zip(others, outcomes[len(statistics) :], strict=True))
        moments = column_statistics(points.encoded).weighted if is_described else None

    cost, to_means = float(found["to_means"].cost), found["to_means"].by_cluster.rounded()
    scored = scores.separation(cost, to_means, means, weights, n_rows, backend)
    sample_labels = assigner.labels(sample.rows, backend)
    scored |= scores.sample_silhouette(sample, assigner.metric, sample_labels, k, n_rows, backend)
    by_cluster = [entries.pop("clusters", {}) for entries in listed_scores]
    for entries in listed_scores:
        scored |= entries
    totals, with_centres = to_centres.by_cluster.rounded(), memory.lists_centres(k, raw.source)
    clusters = [
        {
            "cluster": c,
            "size": int(size),
            "share": float(size / n_rows),
            "spread": float(totals[c] / weights[c]) if weights[c] else None,
            "centre": fitted.prototypes[c].tolist() if with_centres else None,
            "nearest_rows": typical[c].tolist(),
            **{key: value for own in by_cluster for key, value in own.get(c, {}).items()},
        }
        for c, size in enumerate(sums.counts)
    ]
    metrics = {"inertia": float(to_centres.cost), "scores": scored, **space, "clusters": clusters}
    if fitted.categories:
        metrics["centre_names"] = list(fitted.column_names)
    if moments:
        if sums_inputs:
            input_means = backend.means(found["input_sums"], fitted.prototypes)
        else:
            input_means = fitted.in_input_units(means)
        _describe(metrics, fitted, input_means, radii, moments)
    if removed:
        *each, n_removed = found["removed"].tolist()
        counts = dict(zip(removed, each, strict=True)) | {"n_kept": raw.n_rows - n_removed} | counts
    if counts:
        metrics["curation"] = counts
    if duplicates_within is not None:
        metrics["duplicate_thresholds"] = search.evidence(measured, counts["n_duplicates"])
    return Assessment(metrics, found.get("overview"))


#: A name stays readable with up to three columns. Each must differ from the mean of all the rows
#: by half a standard deviation, which is the usual bound for a medium effect.
_MOST_NAMED_COLUMNS, _LEAST_CONTRAST = 3, 0.5
#: Clusters with the same name are told apart by a difference of at least this many standard
#: deviations, which is the usual bound for a small effect. A smaller one may be noise.
_LEAST_DIFFERENCE = 0.2
#: A mean is "very" high or low only from this many standard deviations, as in the report's colours.
_LARGE_CONTRAST = 1.5
#: Clusters with one mean count as surrounding each other if their radii differ by this factor.
#: Parallel lines and interlocked spirals have equal radii, and the radii of rings differ by more.
_LEAST_RADIUS_RATIO = 1.2
#: A category appears in a cluster's name only if most of the cluster's rows have it.
_LEAST_CATEGORY_FRACTION = 0.5


def _describe(metrics: Metrics, model: Model, means: Array, radii: Array, moments: Moments) -> None:
    """Add to `metrics` each cluster's `name` and `mean`, and the statistics of the `columns`.

    `means` are the clusters' means in the input's units, and `radii` their rows' mean distances
    from them. `moments` are the column statistics of all the rows.
    """
    deviations = np.sqrt(moments.variance)
    names = _names_of(model, means, radii, moments.mean, deviations)
    for cluster, name, mean in zip(metrics["clusters"], names, means, strict=True):
        is_empty = cluster["spread"] is None
        cluster.update(name="empty" if is_empty else name, mean=None if is_empty else mean.tolist())
    facts = moments.mean.tolist(), deviations.tolist(), model.is_category.tolist()
    metrics["columns"] = [
        {"name": name, "mean": mean, "spread": deviation, "is_share": is_category}
        for name, mean, deviation, is_category in zip(model.column_names, *facts, strict=True)
    ]


def _names_of(model: Model, means: Array, radii: Array, overall: Array, stds: Array) -> list[str]:
    """Name each cluster after the columns in which its mean differs most from the `overall` mean.

    A name lists its columns in the input's order, so that it changes little from run to run. If two
    clusters would get the same name, each name also says how they differ most.

    `stds` has each column's standard deviation, in which the differences are measured.
    """
    columns = [f"column {name}" if name.isdecimal() else name for name in model.column_names]
    is_category, contrasts = model.is_category, (means - overall) / np.where(stds > 0, stds, np.inf)
    is_minor = is_category & ((means < _LEAST_CATEGORY_FRACTION) | (contrasts < 0))
    strengths = np.where(is_minor, 0, np.abs(contrasts))
    strongest = np.argsort(-strengths, axis=1, kind="stable")[:, :_MOST_NAMED_COLUMNS]
    phrases: list[dict[int, str]] = []  # By column, with -1 for a phrase about no column.
    with_same_name = defaultdict(list)
    for cluster, top in enumerate(strongest):
        levels = np.where(is_category, "", np.where(contrasts[cluster] > 0, "high ", "low "))
        named = (j for j in sorted(top) if strengths[cluster, j] >= _LEAST_CONTRAST)
        phrases.append({j: f"{levels[j]}{columns[j]}" for j in named} or {-1: "near average"})
        with_same_name[tuple(phrases[-1].values())].append(cluster)
    for group in (group for group in with_same_name.values() if len(group) > 1):
        differences = contrasts[group] - contrasts[group].mean(axis=0)
        differences[:, [j for j in phrases[group[0]] if j >= 0 and is_category[j]]] = 0
        is_concentric = np.abs(differences).max() < _LEAST_DIFFERENCE
        if is_concentric and radii[group].max() > _LEAST_RADIUS_RATIO * radii[group].min():
            places = ["inner", *["middle"] * (len(group) - 2), "outer"]
            for i, place in zip(radii[group].argsort(), places, strict=True):
                phrases[group[i]][-1] = place
        for cluster, difference in zip(group, differences, strict=True):
            j, own = np.abs(difference).argmax(), phrases[cluster]
            if abs(difference[j]) < _LEAST_DIFFERENCE:
                continue
            is_farther = difference[j] * contrasts[cluster, j] > 0
            if j not in own:
                own[j] = f"{'higher' if difference[j] > 0 else 'lower'} {columns[j]}"
            elif is_farther == (strengths[cluster, j] >= _LARGE_CONTRAST):
                own[j] = f"{'very' if is_farther else 'fairly'} {own[j]}"
    return [", ".join(own.values()) for own in phrases]
