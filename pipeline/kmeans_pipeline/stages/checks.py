"""A run's metrics.json, its comparison with an earlier model, and the job's checks."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import kmeans_dask
from kmeans_dask import Listener, Points
from kmeans_dask.errors import FormatError
from kmeans_dask.estimators.base import model_of
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.runs.history import History, StoredRun
from kmeans_pipeline.stages.fit import has_same_features, saved_clusterer

#: The name of each check on the drift of clusters, and the key of the figure that it tests.
DRIFTS = {
    "drift": "largest_move",
    "share_drift": "largest_share_change",
    "changed_share": "changed_share",
}
#: The checks that compare the input with the rows of a fit.
INPUT_DRIFTS = ("feature_drift", "inertia_ratio")
#: A run warns if a column shifts by a standard deviation, or if the inertia per row doubles.
_MUCH_DRIFT, _MUCH_COST = 1, 2
#: A column that becomes constant has a shift of only 1. So a run also warns if a standard deviation
#: falls to a third, provided that there are 100 rows to measure it on.
_MUCH_SHRINKING, _FEWEST_ROWS_TO_JUDGE = 3, 100
#: With few rows, those limits are widened by this many standard errors, to allow for chance.
_CHANCE = 3
_START_AFRESH = "To start afresh, promote this run"
_NO_SHARES = "the model to compare with was made from centres, and has met no rows"


@dataclass(frozen=True)
class Comparison:
    """How a run's model and input differ from those of an earlier fit."""

    drift: dict[str, Any] | None = None  #: `drift` for metrics.json.
    figures: dict[str, Any] = field(default_factory=dict)  #: The values that the checks test.
    obstacle: str | None = None  #: Why figures are missing.
    inputs: dict[str, Any] | None = None  #: `input_drift` for metrics.json.
    is_first: bool = False  #: Whether there is nothing yet to compare with.
    reasons: dict[str, str] = field(default_factory=dict)  #: By check, the cause to report.


def compare_with_fit(job: Job, saved: Any, points: Points) -> Comparison:
    """Compare the input with the rows on which a saved model was fitted.

    The drift of the clusters is measured too, but only if one of the job's checks needs it.
    """
    inputs = kmeans_dask.measure_input_drift(saved, points)
    if not any(name in DRIFTS for name in job.evaluate.checks):
        return Comparison(inputs=inputs)
    drift = kmeans_dask.measure_drift(saved, points, random_state=job.seed)
    return Comparison(drift, drift, inputs=inputs, reasons=_reasons(drift, saved))


def _reasons(drift: dict[str, Any], model: Any) -> dict[str, str]:
    """Return, for each check on drift, the cause that its message gives if it fails.

    `drift` is a result of `measure_drift` or `match_clusters`. `model` gives the column names.
    """
    clusters, reasons = drift["clusters"], dict.fromkeys(DRIFTS, _NO_SHARES)
    reasons["drift"] = "no centre has moved"
    if moved := [c for c in clusters if c["moved_most"] is not None]:
        worst = max(moved, key=lambda c: c["relative_move"] or math.inf)
        column = model.center_names_[worst["moved_most"]]
        reasons["drift"] = f"cluster {worst['cluster']} has moved, most of all along {column}"
        if worst["relative_move"] is None:
            reasons["drift"] = f"{column} has changed, and its standard deviation is zero"
    if drift["largest_share_change"] is not None:
        worst = max(clusters, key=lambda c: abs(c["share_change"]))
        reasons["share_drift"] = (
            f"the share of cluster {worst['cluster']} has changed by {worst['share_change']:+.1%}"
        )
    if drift["changed_share"] is not None:
        reasons["changed_share"] = "that share of the rows has changed cluster"
    return reasons


def warn_of_drift(inputs: dict[str, Any], n_rows: int, listener: Listener) -> None:
    """Warn of each large change in `inputs`, which is a result of `measure_input_drift`.

    `n_rows` is the size of the input. With few rows, a change must be larger to get a warning.
    """
    leeway = 1 + _CHANCE / math.sqrt(n_rows)
    if not inputs["columns"]:
        listener.notice(
            f"feature_drift is not measured, since {inputs['reasons']['feature_drift']}."
        )
    elif (drift := inputs["feature_drift"]) is None:
        listener.warning(f"The input has drifted: {inputs['reasons']['feature_drift']}.")
    elif drift > _MUCH_DRIFT * leeway:
        listener.warning(f"feature_drift is {drift:.3g}: {shift_of(inputs)}. Check it, or refit.")
    if (ratio := inputs["inertia_ratio"] or 0) > _MUCH_COST * leeway:
        listener.warning(f"inertia_ratio is {ratio:.3g}: the rows lie farther out than the fit's.")
    for column in inputs["columns"]:
        has_shrunk = column["spread"] * _MUCH_SHRINKING * leeway < column["fitted_spread"]
        if has_shrunk and not column["is_share"] and n_rows >= _FEWEST_ROWS_TO_JUDGE:
            listener.warning(
                f"{column['name']} varies far less than before. Check that it is still measured."
            )
    for name, share in inputs["unseen"].items():
        listener.warning(
            f"{100 * share:.3g}% of the rows have a category of {name!r} that the model has not "
            "seen. They are labelled by their other columns."
        )


def shift_of(inputs: dict[str, Any]) -> str:
    """Describe the column that has shifted most, given a result of `measure_input_drift`."""
    column = inputs["columns"][0]
    if column["is_share"]:
        return f"{column['name']} is {column['mean']:.1%}, and was {column['fitted_mean']:.1%}"
    return (
        f"the mean of {column['name']} is {column['mean']:.6g} (was {column['fitted_mean']:.6g}), "
        f"and its standard deviation {column['spread']:.6g} (was {column['fitted_spread']:.6g})"
    )


def continue_previous(job: Job, model: Any, previous: Any, points: Points) -> Comparison:
    """Renumber the clusters of `model` in place to match `previous`, and compare the two models."""
    drift = kmeans_dask.match_clusters(model, previous, points, random_state=job.seed)
    inputs = kmeans_dask.compare_fits(model, previous)
    return Comparison(drift, drift, inputs=inputs, reasons=_reasons(drift, model))


def compare_without_previous(job: Job, history: History, model: Any, points: Points) -> Comparison:
    """Compare `model` with the published run's model, for a run that keeps no earlier numbers.

    `model` is not renumbered. The result only serves the job's checks on drift, and is empty if the
    job has none.
    """
    if not any(name in (*DRIFTS, *INPUT_DRIFTS) for name in job.evaluate.checks):
        return Comparison()
    if history.latest() is None:
        return Comparison(is_first=True)
    try:
        latest = saved_clusterer(history.folder.location)
    except FormatError:
        return Comparison(obstacle=f"the latest run's model cannot be opened. {_START_AFRESH}")
    if not has_same_features(latest, points):
        return Comparison(obstacle=f"the previous model has other features. {_START_AFRESH}")
    renumbered = continue_previous(job, copy.copy(model), latest, points)
    return replace(renumbered, drift=None)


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
    """The value that one check tests."""

    value: float | None
    reason: str | None = None  #: Why there is no value, or the cause to report if the check fails.
    is_first: bool = False  #: Whether there is no value because there is no earlier run.


def checks_of(
    job: Job, metrics: dict[str, Any], comparison: Comparison, published: StoredRun | None
) -> list[dict[str, Any]]:
    """Return the outcome of each of the job's checks, for metrics.json.

    `published` is the run that was published before this one, if any. A check whose value is
    undefined fails, unless it compares with an earlier run and there is none yet.
    """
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
    name: str, metrics: dict[str, Any], comparison: Comparison, published: StoredRun | None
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
    """Return a description of each check that has failed."""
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


FORMAT_VERSION = 1
#: A run warns if it skips over a quarter of its rows, unless the input declares them as nodata.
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
    """Return the content of metrics.json, without its checks.

    `found` holds the metrics from `assess`, and any eigengap is added to its scores in place.
    `choice` says how k was chosen, if it was. `listener` is told of the curation's counts, and is
    warned if many rows were skipped.
    """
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
        "stop_reason": model_of(model).record.solver_state.stop_reason,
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
