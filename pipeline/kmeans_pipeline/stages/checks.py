"""A run's metrics.json, its comparison with an earlier model, and the job's checks."""

import copy
import math
from typing import Any, NamedTuple

from kmeans_dask import Points, compare_fits, match_clusters, measure_drift, measure_input_drift
from kmeans_dask.errors import FormatError
from kmeans_dask.estimators.base import model_of
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.runs.history import History, StoredRun
from kmeans_pipeline.stages.fit import has_same_features, saved_clusterer

#: The checks on the drift of clusters, and those that compare the input with the rows of a fit.
_DRIFTS = {"drift", "share_drift", "changed_share"}
_INPUT_DRIFTS = {"feature_drift", "inertia_ratio"}
#: A run warns if a column shifts by a standard deviation, or if the inertia per row doubles.
_MUCH_DRIFT, _MUCH_COST = 1, 2
#: A column that becomes constant has a shift of only 1. So a run also warns if a standard deviation
#: falls to a third, provided that there are 100 rows to measure it on.
_MUCH_SHRINKING, _FEWEST_ROWS_TO_JUDGE = 3, 100
#: With few rows, those limits are widened by this many standard errors, to allow for chance.
_CHANCE = 3

#: For each check: the value that it tests, and a clause that says what happened in the user's
#: units, if there is more to say. Where the value is None, the clause says why.
Findings = dict[str, tuple[float | None, str | None]]


class Comparison(NamedTuple):
    """How a run's model and input differ from those of an earlier fit."""

    findings: Findings  #: Empty if there is nothing yet to compare with.
    drift: dict[str, Any] | None = None  #: `drift` for metrics.json.
    inputs: dict[str, Any] | None = None  #: `input_drift` for metrics.json.


def compare_with_fit(job: Job, saved: Any, points: Points) -> Comparison:
    """Compare the input with the rows on which a saved model was fitted, and warn of any drift.

    The drift of the clusters is measured too, but only if one of the job's checks needs it.
    """
    inputs = measure_input_drift(saved, points)
    warn_of_drift(inputs, saved, points)
    if _DRIFTS.isdisjoint(job.evaluate.checks):
        return Comparison(_input_findings(inputs, saved), inputs=inputs)
    drift = measure_drift(saved, points, random_state=job.seed)
    return Comparison(_input_findings(inputs, saved) | _drift_findings(drift, saved), drift, inputs)


def _continue_previous(job: Job, model: Any, previous: Any, points: Points) -> Comparison:
    """Renumber the clusters of `model` in place to match `previous`, and compare the two models."""
    drift = match_clusters(model, previous, points, random_state=job.seed)
    inputs = compare_fits(model, previous)
    return Comparison(_input_findings(inputs, model) | _drift_findings(drift, model), drift, inputs)


def compare_with_previous(runs: History, model: Any, previous: Any, points: Points) -> Comparison:
    """Renumber the clusters of `model` in place to match `previous`, and compare the two models.

    If `previous` is None, `model` keeps its numbers, and is compared with the published run's
    model. That result only serves the job's checks on drift, and is empty if the job has none.
    """
    if previous:
        return _continue_previous(runs.job, model, previous, points)
    names = (_DRIFTS | _INPUT_DRIFTS).intersection(runs.job.evaluate.checks)
    if not names or runs.latest() is None:
        return Comparison({})
    try:
        latest = saved_clusterer(runs.folder.location)
    except FormatError:
        obstacle = "the latest run's model cannot be opened"
    else:
        if has_same_features(latest, points):
            renumbered = _continue_previous(runs.job, copy.copy(model), latest, points)
            return renumbered._replace(drift=None)
        obstacle = "the previous model has other features"
    finding = None, f"{obstacle}. To start afresh, promote this run"
    return Comparison(dict.fromkeys(names, finding))


def _drift_findings(drift: dict[str, Any], model: Any) -> Findings:
    """Return the findings in a result of `measure_drift` or `match_clusters` for `model`."""
    clusters, no_shares = drift["clusters"], "the earlier model was made from centres, not rows"
    findings: Findings = dict.fromkeys(_DRIFTS, (None, no_shares))
    text = "no centre has moved"
    if moved := [c for c in clusters if c["moved_most"] is not None]:
        worst = max(moved, key=lambda c: c["relative_move"] or math.inf)
        column = model.center_names_[worst["moved_most"]]
        text = f"the centre of cluster {worst['cluster']} has moved, most of all along {column}"
        if worst["relative_move"] is None:
            text = f"{column} has changed, and its standard deviation is zero"
    findings["drift"] = drift["largest_move"], text
    if (change := drift["largest_share_change"]) is not None:
        worst = max(clusters, key=lambda c: abs(c["share_change"]))
        verb = "gained" if worst["share_change"] > 0 else "lost"
        text = f"cluster {worst['cluster']} has {verb} {_percent(change)} of all rows"
        findings["share_drift"] = change, text
    if (share := drift["changed_share"]) is not None:
        findings["changed_share"] = share, f"{_percent(share)} of the rows have changed cluster"
    return findings


def _input_findings(inputs: dict[str, Any], model: Any) -> Findings:
    """Return the findings in a result of `measure_input_drift` or `compare_fits` for `model`."""
    texts = {"feature_drift": _describe_shift(inputs["columns"][0])} if inputs["columns"] else {}
    if (ratio := inputs["inertia_ratio"]) is not None:
        cost = "distance" if getattr(model, "metric", None) == "manhattan" else "squared distance"
        texts["inertia_ratio"] = f"the mean {cost} to the centres is {_times(ratio)}"
    return {name: (inputs[name], text) for name, text in (texts | inputs["reasons"]).items()}


def _describe_shift(column: dict[str, Any]) -> str:
    """Return a clause on how a column differs from the fit's, given its entry in `input_drift`."""
    name, now, before = column["name"], column["mean"], column["fitted_mean"]
    if column["is_share"]:
        subject = name.removeprefix("the fraction of ")
        return f"the fraction of {subject} is {_percent(now)}, and was {_percent(before)}"
    # A large factor often shows that the units have changed.
    factor = now / before if before else 1
    times = f", which is {_times(factor)}" if 0 < factor < 0.5 or factor > 2 else ""
    mean = f"the mean of {name} has gone from {_amount(before)} to {_amount(now)}{times}"
    std, fitted_std = _amount(column["spread"]), _amount(column["fitted_spread"])
    return f"{mean}. Its standard deviation is {std}, and was {fitted_std}"


def warn_of_drift(inputs: dict[str, Any], model: Any, points: Points) -> None:
    """Warn of each large change in `inputs`, the result of `measure_input_drift` for `points`.

    With few rows, a change must be larger to get a warning.
    """
    warn, leeway = points.listener.warning, 1 + _CHANCE / math.sqrt(points.n_rows)
    findings = _input_findings(inputs, model)
    (drift, shift), (ratio, distances) = findings["feature_drift"], findings["inertia_ratio"]
    if not inputs["columns"]:
        points.listener.notice(f"feature_drift is not measured, because {shift}.")
    elif drift is None:
        warn(f"The input has drifted: {shift}.")
    elif drift > _MUCH_DRIFT * leeway:
        warn(f"The input has drifted: {shift}. feature_drift is {drift:,.1f}. Check it, or refit.")
    if ratio and ratio > _MUCH_COST * leeway:
        warn(f"The rows fit the model less well: {distances}. inertia_ratio is {ratio:,.1f}.")
    for column in inputs["columns"]:
        has_shrunk = column["spread"] * _MUCH_SHRINKING * leeway < column["fitted_spread"]
        if has_shrunk and not column["is_share"] and points.n_rows >= _FEWEST_ROWS_TO_JUDGE:
            warn(f"{column['name']} varies far less than before. Check that it is still measured.")
    for name, share in inputs["unseen"].items():
        rows = f"{_percent(share)} of the rows have a category of {name!r}"
        warn(f"{rows} that the model has not seen. They are labelled by their other columns.")


_TOO_FEW = "it needs two clusters that have rows, and more rows than clusters"
#: Why each score can be undefined.
_UNDEFINED = {
    "silhouette": "it needs two clusters that have rows, and a sample of two rows for each cluster",
    "calinski_harabasz": f"{_TOO_FEW}, not all of which lie on their centres",
    "davies_bouldin": _TOO_FEW,
    "eigengap": "the model has no adaptive kernel",
} | dict.fromkeys(("ari", "nmi"), "no labelled row has a known label in evaluate.reference")


def checks_of(
    job: Job, metrics: dict[str, Any], comparison: Comparison, published: StoredRun | None
) -> list[dict[str, Any]]:
    """Return the outcome of each of the job's checks, for metrics.json.

    `published` is the run that was published before this one, if any. A check whose value is
    undefined fails, unless it compares with an earlier run and there is none yet.
    """
    findings, checks = _own_findings(metrics) | comparison.findings, []
    if published and "row_change" in job.evaluate.checks:
        n_rows, before = metrics["n_rows"], published.manifest["n_rows"]
        text = f"the input has {n_rows:,} rows, and the published run had {before:,}"
        findings["row_change"] = abs(n_rows - before) / before, text
    for name, limits in job.evaluate.checks.items():
        value, reason = findings.get(name, (None, None))
        value = None if value is None or math.isnan(value) else value
        low = -math.inf if limits.min is None else limits.min
        high = math.inf if limits.max is None else limits.max
        passed = name not in findings if value is None else low <= value <= high
        check = {"name": name, "value": value, **limits.model_dump(), "passed": passed}
        checks.append(check | ({"reason": reason} if reason and not passed else {}))
    return checks


def _own_findings(metrics: dict[str, Any]) -> Findings:
    """Return the findings of the checks that need no earlier run."""
    n_rows, n_skipped, scores = metrics["n_rows"], metrics["n_skipped"], metrics["scores"]
    smallest = min(metrics["clusters"], key=lambda cluster: cluster["size"])
    size = f"cluster {smallest['cluster']} is the smallest, with {smallest['size']:,} of the rows"
    findings: Findings = {name: (None, reason) for name, reason in _UNDEFINED.items()}
    findings |= {name: (value, None) for name, value in scores.items() if value is not None}
    return findings | {
        "n_rows": (n_rows, f"the input has {n_rows:,} rows"),
        "inertia": (metrics["inertia"], None),
        "smallest_cluster": (smallest["size"], size),
        "smallest_share": (smallest["share"], size),
        "skipped_share": (n_skipped / n_rows, f"the run skipped {n_skipped:,} of {n_rows:,} rows"),
    }


def describe_failure(check: dict[str, Any]) -> str:
    """Return sentences on a check that has failed: what happened, and then the check's limit."""
    name, value, low, reason = check["name"], check["value"], check["min"], check.get("reason")
    if value is None:
        return f"The check {name} could not be measured{f', because {reason}' if reason else ''}."
    is_low = low is not None and value < low
    limit = f"needs at least {low:,.12g}" if is_low else f"allows at most {check['max']:,.12g}"
    event = f"{reason[0].upper()}{reason[1:]}. " if reason else ""
    return f"{event}The check {name} {limit}, and measured {_amount(value)}."


def _amount(value: float, digits: int = 6) -> str:
    """Return a number with `digits` significant digits, but write a large one out in full."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:,.{digits}g}"


def _times(factor: float) -> str:
    return f"{_amount(factor, 3)} times what it was"


def _percent(fraction: float) -> str:
    # A fraction of 0 is not exactly 0 after scaling and unscaling, so round it.
    return f"{100 * round(abs(fraction), 12):.3g}%"


FORMAT_VERSION = 1
#: A run warns if it skips over a quarter of its rows, unless the input declares them as nodata.
_MANY_SKIPPED = 0.25
#: Real data seldom has ten copies of each row, so keeping less suggests a wrong threshold.
_FEW_KEPT = 0.1


def metrics_of(job: Job, model: Any, points: Points, found: dict[str, Any]) -> dict[str, Any]:
    """Return the content of metrics.json, without its checks.

    `found` holds the metrics from `assess`, with `choice`, `drift` and `input_drift`. Any eigengap
    is added to its scores in place. The curation's counts are logged, and many skipped rows get a
    warning.
    """
    if getattr(model, "eigengap_", None) is not None:
        found["scores"]["eigengap"] = model.eigengap_
    for key, count in found.get("curation", {}).items():
        points.listener.notice(f"{key.removeprefix('n_').capitalize()}: {count:,}.")
    if found.get("curation", {}).get("n_kept", points.n_rows) < _FEW_KEPT * points.n_rows:
        advice = "Check the thresholds in `curate`: each is a distance, and not a similarity."
        points.listener.warning(f"Over {1 - _FEW_KEPT:.0%} of the rows were removed. {advice}")
    n_skipped = points.n_rows - sum(cluster["size"] for cluster in found["clusters"])
    if (skipped := n_skipped / points.n_rows) > _MANY_SKIPPED and not points.source.masked:
        points.listener.warning(f"{skipped:.0%} of the rows were skipped, and have the label -1.")
    steps = model.history_
    history = [{"iteration": s.iteration, "inertia": s.inertia, "shift": s.shift} for s in steps]
    return {
        "format": FORMAT_VERSION,
        "n_rows": points.n_rows,
        "n_skipped": n_skipped,
        "n_features": points.n_features,
        "feature_names": points.feature_names,
        "n_clusters": len(found["clusters"]),
        "n_iter": 0 if job.model.path else model.n_iter_,
        "stop_reason": model_of(model).record.solver_state.stop_reason,
        **found,
        "history": history,
    }
