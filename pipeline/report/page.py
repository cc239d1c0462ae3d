"""The report's content. Each panel is a template, and `page.html` lists them."""

from typing import Any

from kmeans_dask import Scene
from pipeline.config.schema import Job
from pipeline.report.levels import levels_of
from pipeline.report.listing import listing_of
from pipeline.report.numbers import digits_for, short
from pipeline.report.outcome import FILE, record_of
from pipeline.report.rendering import render
from pipeline.runs.history import Run
from pipeline.runs.journal import Journal

#: What a reader can take in. metrics.json has the rest.
_MOST_DRIFTS = _MOST_NUMBERED = 40
#: Coordinates are written out up to this many clusters and features.
_FEW_CLUSTERS, _FEW_FEATURES = 12, 4
#: Points of the curve of sizes.
_MOST_RANKS = 2000


def write_report(
    run: Run,
    journal: Journal,
    job: Job,
    metrics: dict[str, Any],
    model: Any,
    scene: Scene,
    maps: Any,
    was_cut_short: bool,
) -> None:
    """`maps` is from `label_maps`, for a raster."""
    k = metrics["n_clusters"]
    sizes = sorted((cluster["size"] for cluster in metrics["clusters"]), reverse=True)
    ranked = [{"rank": rank + 1, "rows": size} for rank, size in enumerate(sizes)]
    drifts = (metrics["drift"] or {}).get("clusters", [])
    page = render(
        "page.html",
        **record_of(run) | {"warnings": journal.warnings, "timings": journal.timings},
        m=metrics,
        was_fitted=not job.model.path,
        was_cut_short=was_cut_short,
        is_plain=getattr(model, "kernel_", None) == "linear",
        space=_space_of(model),
        scene=scene,
        maps=maps,
        tree=levels_of(model, metrics["clusters"]),
        numbered=k <= _MOST_NUMBERED,
        names=list(model.center_names_),
        coordinates=_coordinates(model, scene),
        listing=listing_of(metrics, has_kernel=scene.features is not None),
        ranked=ranked[:: k // _MOST_RANKS + 1],
        drifts=sorted(drifts, key=lambda c: -(c["relative_move"] or 0))[:_MOST_DRIFTS],
    )
    run.folder.write(FILE, page)


def _space_of(model: Any) -> str:
    """Where distances are measured, before any kernel."""
    steps = ["preparation"] * bool(model.prepare) + [f"{model.scale} scaling"] * (
        model.scale != "none"
    )
    rows = f"the rows after {' and '.join(steps)}" if steps else "the input's own units"
    metric = getattr(model, "metric", "euclidean")
    return rows if metric == "euclidean" else f"{rows}, by the {metric} distance"


def _coordinates(model: Any, scene: Scene) -> list[list[list[str]]]:
    """By frame, cluster and feature."""
    k, d = model.cluster_centers_.shape
    if k > _FEW_CLUSTERS or d > _FEW_FEATURES:
        return []
    path = {0: model.initial_centers_} | {e.iteration: e.centres for e in model.history_}
    digits = [digits_for(own, own.std(), least=5) for own in model.cluster_centers_.T]
    return [[list(map(short, centre, digits)) for centre in path[i]] for i in scene.iterations]
