"""What a run is compared with, for its checks on drift."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

import kmeans_dask
from kmeans_dask import Listener, Points
from kmeans_dask.errors import FormatError
from pipeline.config.schema import Job
from pipeline.runs.history import History
from pipeline.steps.fit import has_same_features, saved_clusterer

#: The checks on drift, and the figure that each bounds.
DRIFTS = {
    "drift": "largest_move",
    "share_drift": "largest_share_change",
    "changed_share": "changed_share",
}
#: The checks that compare the input with the rows of a fit.
INPUT_DRIFTS = ("feature_drift", "inertia_ratio")
#: Shifts past these are warned of: a column's own spread, and a cost that has doubled.
_MUCH_DRIFT, _MUCH_COST = 1, 2
#: A spread that falls to nothing shifts by only 1, so it is warned of from this factor.
_MUCH_SHRINKING, _FEWEST_FOR_SPREAD = 3, 100
#: Standard errors that a few rows may be off by chance.
_CHANCE = 3
_START_AFRESH = "To start afresh, promote this run"
_NO_SHARES = "the model to compare with was made from centres, and has met no rows"


@dataclass(frozen=True)
class Comparison:
    drift: dict[str, Any] | None = None  #: For metrics.json.
    figures: dict[str, Any] = field(default_factory=dict)  #: For the checks.
    obstacle: str | None = None  #: Why figures are missing.
    inputs: dict[str, Any] | None = None  #: `input_drift` for metrics.json.
    is_first: bool = False  #: Whether there is nothing yet to compare with.
    reasons: dict[str, str] = field(default_factory=dict)  #: What lies behind the drift's figures.


def compare_with_fit(job: Job, saved: Any, points: Points, inertia: float) -> Comparison:
    """For a job that labels with a saved model."""
    inputs = kmeans_dask.measure_input_drift(saved, points, inertia=inertia)
    if not any(name in DRIFTS for name in job.evaluate.checks):
        return Comparison(inputs=inputs)
    drift = kmeans_dask.measure_drift(saved, points, random_state=job.seed)
    return Comparison(drift, drift, inputs=inputs, reasons=_reasons(drift, saved))


def _reasons(drift: dict[str, Any], model: Any) -> dict[str, str]:
    """For each check on drift, what it will say if it fails."""
    clusters, reasons = drift["clusters"], dict.fromkeys(DRIFTS, _NO_SHARES)
    reasons["drift"] = "no centre has moved"
    if moved := [c for c in clusters if c["moved_most"] is not None]:
        worst = max(moved, key=lambda c: c["relative_move"] or math.inf)
        column = model.center_names_[worst["moved_most"]]
        reasons["drift"] = f"cluster {worst['cluster']} has moved, most of all along {column}"
        if worst["relative_move"] is None:
            reasons["drift"] = f"{column} has changed, and has no spread to measure that by"
    if drift["largest_share_change"] is not None:
        worst = max(clusters, key=lambda c: abs(c["share_change"]))
        reasons["share_drift"] = (
            f"the share of cluster {worst['cluster']} has changed by {worst['share_change']:+.1%}"
        )
    if drift["changed_share"] is not None:
        reasons["changed_share"] = "that share of the rows has changed cluster"
    return reasons


def warn_of_drift(inputs: dict[str, Any], n_rows: int, listener: Listener) -> None:
    """`inputs` is from `measure_input_drift`."""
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
        if has_shrunk and not column["is_share"] and n_rows >= _FEWEST_FOR_SPREAD:
            listener.warning(
                f"{column['name']} has lost most of its spread. Check that it is still measured."
            )
    for name, share in inputs["unseen"].items():
        listener.warning(
            f"{100 * share:.3g}% of the rows have a category of {name!r} that the model has not "
            "seen. They are labelled by their other columns."
        )


def shift_of(inputs: dict[str, Any]) -> str:
    """The largest, in words."""
    column = inputs["columns"][0]
    if column["is_share"]:
        return f"{column['name']} is {column['mean']:.1%}, and was {column['fitted_mean']:.1%}"
    return (
        f"{column['name']} has the mean {column['mean']:.6g} and the spread "
        f"{column['spread']:.6g}, where the fit had {column['fitted_mean']:.6g} and "
        f"{column['fitted_spread']:.6g}"
    )


def continue_previous(job: Job, model: Any, previous: Any, points: Points) -> Comparison:
    """It also gives `model` the cluster numbers of `previous`."""
    drift = kmeans_dask.match_clusters(model, previous, points, random_state=job.seed)
    inputs = kmeans_dask.compare_fits(model, previous)
    return Comparison(drift, drift, inputs=inputs, reasons=_reasons(drift, model))


def compare_without_previous(job: Job, history: History, model: Any, points: Points) -> Comparison:
    """A run that numbers its clusters afresh is still checked against the latest success."""
    if not any(name in (*DRIFTS, *INPUT_DRIFTS) for name in job.evaluate.checks):
        return Comparison()
    other_features = Comparison(obstacle=f"the previous model has other features. {_START_AFRESH}")
    if job.model.previous not in ("latest", "none"):
        return other_features
    if history.latest() is None:
        return Comparison(is_first=True)
    try:
        latest = saved_clusterer(history.folder.location)
    except FormatError:
        return Comparison(obstacle=f"the latest run's model cannot be opened. {_START_AFRESH}")
    if not has_same_features(latest, points):
        return other_features
    renumbered = continue_previous(job, copy.copy(model), latest, points)
    return replace(renumbered, drift=None)
