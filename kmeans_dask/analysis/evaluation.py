"""A fitted model's scores on some data, in the read that also writes its labels."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from kmeans_dask import defaults
from kmeans_dask.analysis.curation import Copies, DuplicateOf, Sampled, copies_in, even_sample
from kmeans_dask.analysis.description import Description
from kmeans_dask.analysis.labels import label_results, label_writing
from kmeans_dask.analysis.memory import JobWorkload, lists_centres
from kmeans_dask.analysis.scores import (
    Agreement,
    Spreads,
    SumSpreads,
    TypicalRows,
    input_draw,
    input_scores,
    sample_of,
    sample_silhouette,
    score_draw,
    separation,
)
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.sums import ClusterSums
from kmeans_dask.engine.config import local_folder
from kmeans_dask.engine.points import Points, View
from kmeans_dask.engine.reductions import Reduction
from kmeans_dask.engine.row_results import PerRow
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.source import Source
from kmeans_dask.model.model import Model
from kmeans_dask.solvers.assignment import final_sums


@dataclass(frozen=True, eq=False)
class Assessment:
    """What `assess` found: `metrics` as from `evaluate`, and `overview` as from `write_labels`."""

    metrics: dict[str, Any]
    overview: Array | None


def expect_assessment(
    points: Points, estimator: Clusterer, *, random_state: int = defaults.SEED
) -> None:
    """Inside `with points`, let the next read draw the sample for scores, matching and plots.

    Call it before fitting the estimator, and they need no read of their own. It also sets memory
    aside for the fit and for `assess`, or raises `MemoryLimitError` before any row is read.
    """
    with points.view() as raw:
        work = JobWorkload.of(estimator, points)
        with raw.executor.stage():
            raw.executor.require(work.estimate_memory(raw.load.threads))
        raw.executor.require(work.estimate_memory(raw.load.threads, with_start=False))
        raw.executor.expect_rereads()
        if work.looks_back:
            raw.executor.expect_looking_back()
        raw.expect(score_draw(raw, work.k, random_state))
        if work.has_kernel:
            raw.expect(input_draw(raw, work.k, random_state))


def evaluate(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> dict[str, Any]:
    """`inertia`, `scores`, `score_space` and `clusters`, as metrics.json holds them.

    A kernel model also gets `input_scores`, which are measured on the rows before its kernel.
    For weights, or known labels to compare with, pass X through `open_points`.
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
    n_sampled: int | None = None,
    random_state: int = defaults.SEED,
) -> Assessment:
    """`evaluate`, and `write_labels` to the path `labels`, in one read after a fit's own.

    `duplicates_within` adds `duplicate_of` to the labels, as from `find_duplicates`, in one more
    read. `n_sampled` adds `sampled`, as from `sample_clusters` but without duplicates, in two more.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    assigner, k = fitted.assigner, fitted.n_clusters
    results = label_results(fitted, distances, n_nearest)
    with points.view() as raw, contextlib.ExitStack() as stack:
        view, backend = raw.through(*fitted.transforms), raw.backend
        raw.expect(score_draw(raw, k, random_state))
        description = Description(view, fitted)
        if fitted.has_kernel:
            raw.expect(input_draw(raw, k, random_state))
        sums, _ = view.run(final_sums(view, assigner))
        weights, means = sums.weights(), backend.means(sums, assigner.centres)
        sample = sample_of(view, k, random_state).features
        n_rows = int(sums.counts.sum())
        space: dict[str, Any] = {"score_space": "features"}
        if fitted.has_kernel:
            space["score_space"] = "kernel"
            space["input_scores"] = input_scores(raw, fitted, n_rows, random_state)
        curation = _curate(view, fitted, labels, duplicates_within, n_sampled, random_state)
        results |= curation.results
        reductions: list[Reduction[Any, Any]] = [
            SumSpreads(assigner, means),
            TypicalRows(assigner),
            Agreement(assigner),
        ]
        if labels is not None:
            reductions.append(stack.enter_context(label_writing(fitted, results, points, labels)))
        found = view.run_together(*reductions, *description.reductions())
        spreads, typical, agreement, *overview = found[: len(reductions)]
        described = description.of(weights, means, found[len(reductions) :])
    within = float(spreads.squares_about_means)
    to_means = spreads.distances_to_means.rounded()
    scores = separation(within, to_means, means, weights, n_rows, backend)
    labelling = assigner.labels(sample.rows, backend)
    scores |= sample_silhouette(sample, assigner.metric, labelling, k, n_rows, backend) | agreement
    figures = _cluster_figures(fitted, points.source, sums, spreads, typical)
    clusters = [own | words for own, words in zip(figures, described.clusters, strict=True)]
    metrics = {"inertia": float(spreads.inertia), "scores": scores, **space, "clusters": clusters}
    metrics |= described.overall
    if curation.counts:
        metrics["curation"] = curation.counts
    return Assessment(metrics, overview[0] if overview else None)


class _Curation(NamedTuple):
    results: dict[str, PerRow]  #: Further arrays for the group of labels.
    counts: dict[str, int]  #: For metrics.json.


def _curate(
    view: View,
    model: Model,
    labels: Location | None,
    duplicates_within: float | None,
    n_sampled: int | None,
    seed: int,
) -> _Curation:
    """Scratch files go beside the labels, where all the workers can reach them."""
    curation = _Curation({}, {})
    copies = Copies.joined([])
    if duplicates_within is not None:
        view.dataset.rows.refuse_sparse("The search for duplicates")
        parent = local_folder() if labels is None else absolute(labels).rpartition("/")[0]
        threshold = checks.real("duplicates_within", duplicates_within)
        copies = copies_in(view, model, threshold, parent)
        curation.results["duplicate_of"] = DuplicateOf(copies)
        curation.counts["n_duplicates"] = len(copies.rows)
    if n_sampled is not None:
        size = checks.whole("n_sampled", n_sampled)
        drawn = even_sample(view, model.assigner, size, seed, copies)
        curation.results["sampled"] = Sampled(drawn)
        curation.counts["n_sampled"] = len(drawn)
    return curation


def _cluster_figures(
    model: Model, rows: Source, sums: ClusterSums, spreads: Spreads, typical: list[Array]
) -> list[dict[str, Any]]:
    n_rows = int(sums.counts.sum())
    weights = sums.weights()
    distances = spreads.distances.rounded()
    with_centres = lists_centres(model.n_clusters, rows)
    return [
        {
            "cluster": c,
            "size": int(size),
            "share": float(size / n_rows),
            "spread": float(distances[c] / weights[c]) if weights[c] else None,
            "centre": model.places[c].tolist() if with_centres else None,
            "nearest_rows": typical[c].tolist(),
        }
        for c, size in enumerate(sums.counts)
    ]
