"""What goes into metrics.json."""

from typing import Any

from kmeans_dask import Listener, Points
from pipeline.config.schema import Job
from pipeline.steps.drift import Comparison

FORMAT_VERSION = 1
#: The share of skipped rows above which a run warns, unless they are declared as nodata.
_MANY_SKIPPED = 0.25


def metrics_of(
    job: Job,
    model: Any,
    points: Points,
    found: dict[str, Any],
    listener: Listener,
    choice: dict[str, Any] | None,
    comparison: Comparison,
) -> dict[str, Any]:
    """`found` is the model's assessment."""
    if getattr(model, "eigengap_", None) is not None:
        found["scores"]["eigengap"] = model.eigengap_
    metrics = {
        "format": FORMAT_VERSION,
        "n_rows": points.n_rows,
        "n_skipped": points.n_rows - sum(cluster["size"] for cluster in found["clusters"]),
        "n_features": points.n_features,
        "feature_names": points.feature_names,
        "n_clusters": len(found["clusters"]),
        "n_iter": 0 if job.model.path else model.n_iter_,
        **found,
        "choice": choice,
        "drift": comparison.drift,
        "input_drift": comparison.inputs,
        "history": [
            {"iteration": e.iteration, "inertia": e.inertia, "shift": e.shift}
            for e in model.history_
        ],
    }
    for key, count in found.get("curation", {}).items():
        listener.notice(f"{key.removeprefix('n_').capitalize()}: {count:,}.")
    skipped = metrics["n_skipped"] / points.n_rows
    if skipped > _MANY_SKIPPED and not points.source.masked:
        listener.warning(f"{skipped:.0%} of the rows were skipped, and have the label -1.")
    return metrics
