"""What a run is compared with, for its checks on drift."""

import copy
from dataclasses import dataclass, field
from typing import Any

import kmeans_dask
from kmeans_dask import Points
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
_START_AFRESH = "To start afresh, run once without this check"
_NO_SHARES = "the model to compare with was made from centres, and has met no rows"


@dataclass(frozen=True)
class Comparison:
    drift: dict[str, Any] | None = None  #: For metrics.json.
    figures: dict[str, Any] = field(default_factory=dict)  #: For the checks.
    obstacle: str | None = None  #: Why figures are missing.
    is_first: bool = False  #: Whether there is nothing yet to compare with.


def compare_with_fit(job: Job, saved: Any, points: Points) -> Comparison:
    """For a job that labels with a saved model."""
    if not _has_drift_checks(job):
        return Comparison()
    drift = kmeans_dask.measure_drift(saved, points, random_state=job.seed)
    return Comparison(drift, drift, None if saved.cluster_sizes_.any() else _NO_SHARES)


def continue_previous(job: Job, model: Any, previous: Any, points: Points) -> Comparison:
    """It also gives `model` the cluster numbers of `previous`."""
    drift = kmeans_dask.match_clusters(model, previous, points, random_state=job.seed)
    return Comparison(drift, drift, None if previous.cluster_sizes_.any() else _NO_SHARES)


def compare_without_previous(job: Job, history: History, model: Any, points: Points) -> Comparison:
    """A run that numbers its clusters afresh is still checked against the latest success."""
    if not _has_drift_checks(job):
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
    return Comparison(None, renumbered.figures, renumbered.obstacle)


def _has_drift_checks(job: Job) -> bool:
    return any(name in DRIFTS for name in job.evaluate.checks)
