"""What goes into metrics.json."""

import math
from typing import Any

from kmeans_dask import Listener, Points
from pipeline.config.schema import Job
from pipeline.steps.drift import DRIFTS, Comparison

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
    return metrics | {"checks": _checks(job, metrics, comparison)}


def _checks(job: Job, metrics: dict[str, Any], comparison: Comparison) -> list[dict[str, Any]]:
    """A value that is undefined fails, but for drift in a job's first run."""
    smallest = min(metrics["clusters"], key=lambda c: c["size"])
    values = metrics["scores"] | {
        "inertia": metrics["inertia"],
        "smallest_cluster": smallest["size"],
        "smallest_share": smallest["share"],
        "skipped_share": metrics["n_skipped"] / metrics["n_rows"],
    }
    checks = []
    for name, bounds in job.evaluate.checks.items():
        is_drift = name in DRIFTS
        value = comparison.figures.get(DRIFTS[name]) if is_drift else values.get(name)
        if value is not None and math.isnan(value):
            value = None
        low = -math.inf if bounds.min is None else bounds.min
        high = math.inf if bounds.max is None else bounds.max
        passed = (is_drift and comparison.is_first) if value is None else low <= value <= high
        check = {"name": name, "value": value, **bounds.model_dump(), "passed": passed}
        if is_drift and value is None and comparison.obstacle:
            check["reason"] = comparison.obstacle
        checks.append(check)
    return checks


def failures(checks: list[dict[str, Any]]) -> list[str]:
    return [_failure(check) for check in checks if not check["passed"]]


def _failure(check: dict[str, Any]) -> str:
    name, value, low = check["name"], check["value"], check["min"]
    if value is None:
        return f"{name} is undefined" + (f", since {check['reason']}" if "reason" in check else "")
    missed = f"below {low:g}" if low is not None and value < low else f"above {check['max']:g}"
    return f"{name} is {value:.6g}, {missed}"
