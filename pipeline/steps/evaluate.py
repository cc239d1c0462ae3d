"""What goes into metrics.json."""

import math
from typing import Any

from kmeans_dask import Listener, Points
from pipeline.config.schema import Job

FORMAT_VERSION = 1
#: The share of skipped rows above which a run warns, unless they are declared as nodata.
_MANY_SKIPPED = 0.25
#: The checks on drift, and the figure that each bounds.
_DRIFTS = {
    "drift": "largest_move",
    "share_drift": "largest_share_change",
    "changed_share": "changed_share",
}


def metrics_of(
    job: Job,
    model: Any,
    points: Points,
    found: dict[str, Any],
    listener: Listener,
    **findings: Any,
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
        **findings,
        "history": [
            {"iteration": e.iteration, "inertia": e.inertia, "shift": e.shift}
            for e in model.history_
        ],
    }
    skipped = metrics["n_skipped"] / points.n_rows
    if skipped > _MANY_SKIPPED and not points.source.masked:
        listener.warning(f"{skipped:.0%} of the rows were skipped, and have the label -1.")
    return metrics | {"checks": _checks(job, metrics)}


def _checks(job: Job, metrics: dict[str, Any]) -> list[dict[str, Any]]:
    """A score that is undefined fails. Drift passes when there is no run to compare with."""
    smallest, drift = min(metrics["clusters"], key=lambda c: c["size"]), metrics["drift"] or {}
    values = metrics["scores"] | {
        "inertia": metrics["inertia"],
        "smallest_cluster": smallest["size"],
        "smallest_share": smallest["share"],
        "skipped_share": metrics["n_skipped"] / metrics["n_rows"],
    }
    checks = []
    for name, bounds in job.evaluate.checks.items():
        value = drift.get(_DRIFTS[name]) if name in _DRIFTS else values.get(name)
        low = -math.inf if bounds.min is None else bounds.min
        high = math.inf if bounds.max is None else bounds.max
        passed = name in _DRIFTS if value is None else low <= value <= high
        checks.append({"name": name, "value": value, **bounds.model_dump(), "passed": passed})
    return checks


def failures(checks: list[dict[str, Any]]) -> list[str]:
    def describe(
        name: str, value: float | None, min: float | None, max: float | None, **_: Any
    ) -> str:
        if value is None:
            return f"{name} is undefined"
        missed = f"below {min:g}" if min is not None and value < min else f"above {max:g}"
        return f"{name} is {value:.6g}, {missed}"

    return [describe(**check) for check in checks if not check["passed"]]
