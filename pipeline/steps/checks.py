"""`evaluate.checks`: a run's figures beside the bounds that the job sets."""

import math
from typing import Any, NamedTuple

from pipeline.config.schema import Job
from pipeline.runs.history import Run
from pipeline.steps.drift import DRIFTS, INPUT_DRIFTS, Comparison, shift_of

_TOO_FEW = "it needs two clusters that have rows, and more rows than clusters"
_NO_REFERENCE = "no labelled row has a known label in evaluate.reference"
#: Why each score can be undefined.
_UNDEFINED = {
    "silhouette": "it needs two clusters that have rows, and a sample of two rows for each cluster",
    "calinski_harabasz": f"{_TOO_FEW}, not all of which lie on their centres",
    "davies_bouldin": _TOO_FEW,
    "ari": _NO_REFERENCE,
    "nmi": _NO_REFERENCE,
    "eigengap": "the model has no adaptive kernel",
}


class _Measured(NamedTuple):
    value: float | None
    reason: str | None = None  #: Why there is no value, or what lies behind it.
    is_first: bool = False  #: Whether there is no value because there is no earlier run.


def checks_of(
    job: Job, metrics: dict[str, Any], comparison: Comparison, published: Run | None
) -> list[dict[str, Any]]:
    """A value that is undefined fails, but for a comparison in a job's first run."""
    checks = []
    for name, bounds in job.evaluate.checks.items():
        value, reason, is_first = _measure(name, metrics, comparison, published)
        value = None if value is None or math.isnan(value) else value
        low = -math.inf if bounds.min is None else bounds.min
        high = math.inf if bounds.max is None else bounds.max
        passed = is_first if value is None else low <= value <= high
        check = {"name": name, "value": value, **bounds.model_dump(), "passed": passed}
        checks.append(check | ({"reason": reason} if reason and not passed else {}))
    return checks


def _measure(
    name: str, metrics: dict[str, Any], comparison: Comparison, published: Run | None
) -> _Measured:
    n_rows, inputs = metrics["n_rows"], comparison.inputs
    if name == "row_change":
        if published is None:
            return _Measured(None, is_first=True)
        before = published.manifest["n_rows"]
        change = f"there are {n_rows:,} rows, and the last success had {before:,}"
        return _Measured(abs(n_rows - before) / before, change)
    if name in INPUT_DRIFTS and inputs:
        shift = shift_of(inputs) if name == "feature_drift" and inputs["columns"] else None
        return _Measured(inputs[name], inputs["reasons"].get(name, shift))
    if name in (*DRIFTS, *INPUT_DRIFTS):
        value = comparison.figures.get(DRIFTS.get(name, name))
        reason = comparison.reasons.get(name, comparison.obstacle)
        return _Measured(value, reason, comparison.is_first)
    smallest = min(metrics["clusters"], key=lambda c: c["size"])
    values = metrics["scores"] | {
        "n_rows": n_rows,
        "inertia": metrics["inertia"],
        "smallest_cluster": smallest["size"],
        "smallest_share": smallest["share"],
        "skipped_share": metrics["n_skipped"] / n_rows,
    }
    value = values.get(name)
    return _Measured(value, _UNDEFINED.get(name) if value is None else None)


def failures(checks: list[dict[str, Any]]) -> list[str]:
    return [_failure(check) for check in checks if not check["passed"]]


def _failure(check: dict[str, Any]) -> str:
    name, value, low = check["name"], check["value"], check["min"]
    since = f", since {check['reason']}" if "reason" in check else ""
    if value is None:
        return f"{name} is undefined{since}"
    missed = (
        f"below {low:.12g}" if low is not None and value < low else f"above {check['max']:.12g}"
    )
    return f"{name} is {value if isinstance(value, int) else f'{value:.6g}'}, {missed}{since}"
