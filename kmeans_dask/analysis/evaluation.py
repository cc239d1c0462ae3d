"""A fitted model's scores on some data, in the read that also writes its labels."""

import contextlib
from dataclasses import dataclass
from typing import Any

from kmeans_dask import defaults
from kmeans_dask.algorithms.outcomes import final_sums
from kmeans_dask.analysis.agreement import Agreement
from kmeans_dask.analysis.curation.copies import Copies
from kmeans_dask.analysis.curation.duplicates import DuplicateOf, copies_in
from kmeans_dask.analysis.curation.evening import Sampled, even_sample
from kmeans_dask.analysis.description import Description
from kmeans_dask.analysis.input_scores import input_draw, input_scores
from kmeans_dask.analysis.labelling import label_results, label_writing
from kmeans_dask.analysis.sample import sample_of, score_draw
from kmeans_dask.analysis.scores import SumSpreads, separation
from kmeans_dask.analysis.silhouette import sample_silhouette
from kmeans_dask.analysis.typical import TypicalRows
from kmeans_dask.analysis.workload import Workload, lists_centres
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations import Location, absolute
from kmeans_dask.runtime.passes import Pass
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.surroundings import local_folder


@dataclass(frozen=True, eq=False)
class Assessment:
    """What `assess` found."""

    metrics: dict[str, Any]  #: As from `evaluate`.
    overview: Array | None  #: As from `write_labels`.


def expect_assessment(
    points: Points, estimator: Clusterer, *, random_state: int = defaults.SEED
) -> None:
    """Inside `with points`, let the next read draw the sample for scores, matching and plots.

    Call it before fitting the estimator, and they need no read of their own. It also sets memory
    aside for the fit and for `assess`, or raises `MemoryLimitError` before any row is read.
    """
    with points.view() as raw:
        work = Workload.of(estimator, points)
        with raw.executor.stage():
            raw.executor.require(work.need(raw.load.threads))
        raw.executor.require(work.need(raw.load.threads, with_start=False))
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
    has_kernel = fitted.representatives is not None
    results = label_results(fitted, distances, n_nearest)
    with points.view() as raw, contextlib.ExitStack() as stack:
        view, device = raw.through(*fitted.steps), raw.device
        raw.expect(score_draw(raw, k, random_state))
        description = Description(view, fitted)
        if has_kernel:
            raw.expect(input_draw(raw, k, random_state))
        sums, _ = view.run(final_sums(view, assigner))
        weights, means = sums.weights(), device.means(sums, assigner.centres)
        sample = sample_of(view, k, random_state).features
        n_rows = int(sums.counts.sum())
        space: dict[str, Any] = {"score_space": "kernel" if has_kernel else "features"}
        if has_kernel:
            space["input_scores"] = input_scores(raw, fitted, n_rows, random_state)
        curation, copies = {}, Copies.joined([])
        if duplicates_within is not None:
            points.source.refuse_sparse("The search for duplicates")
            parent = local_folder() if labels is None else absolute(labels).rpartition("/")[0]
            threshold = checks.real("duplicates_within", duplicates_within)
            copies = copies_in(view, fitted, threshold, parent)
            results["duplicate_of"] = DuplicateOf(copies)
            curation["n_duplicates"] = len(copies.rows)
        if n_sampled is not None:
            size = checks.whole("n_sampled", n_sampled)
            drawn = even_sample(view, assigner, size, random_state, copies)
            results["sampled"], curation["n_sampled"] = Sampled(drawn), len(drawn)
        passes: list[Pass[Any, Any]] = [
            SumSpreads(assigner, means),
            TypicalRows(assigner),
            Agreement(assigner),
        ]
        if labels is not None:
            passes.append(stack.enter_context(label_writing(fitted, results, points, labels)))
        found = view.run_together(*passes, *description.passes())
        spreads, typical, agreement, *overview = found[: len(passes)]
        described = description.of(weights, means, found[len(passes) :])
    within, to_means = float(spreads.squares_about_means), spreads.distances_to_means.rounded()
    scores = separation(within, to_means, means, weights, n_rows, device)
    labelling = assigner.labels(sample.rows, device)
    scores |= sample_silhouette(sample, assigner.metric, labelling, k, n_rows, device) | agreement
    distance_totals = spreads.distances.rounded()
    clusters = [
        {
            "cluster": c,
            "size": int(size),
            "share": float(size / n_rows),
            "spread": float(distance_totals[c] / weights[c]) if weights[c] else None,
            "centre": fitted.places[c].tolist() if lists_centres(k, points.source) else None,
            "nearest_rows": typical[c].tolist(),
            **described.clusters[c],
        }
        for c, size in enumerate(sums.counts)
    ]
    metrics = {"inertia": float(spreads.inertia), "scores": scores, **space, "clusters": clusters}
    metrics |= described.overall
    metrics |= {"curation": curation} if curation else {}
    return Assessment(metrics, overview[0] if overview else None)
