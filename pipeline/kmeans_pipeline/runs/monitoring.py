"""`output.metrics_file`: how a job's last start ended, in Prometheus' text format."""

import contextlib
import math
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kmeans_dask import Listener
from kmeans_dask.errors import FormatError
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError, describe
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.history import History
from kmeans_pipeline.runs.journal import Result

_PREFIX = "kmeans_dask_"
_STATUSES = ("succeeded", "skipped", "failed")
_FIGURES = {
    "n_rows": ("rows", "Rows of the input."),
    "n_skipped": ("skipped_rows", "Rows with the label -1."),
    "n_clusters": ("clusters", "The number of clusters."),
    "n_iter": ("iterations", "Iterations of the fit."),
    "inertia": ("inertia", "The sum of the rows' costs."),
}


@contextlib.contextmanager
def monitored(job: Job, result: Result, listener: Listener) -> Iterator[None]:
    """Writes the file however the block ends."""
    if not job.output.metrics_file:
        yield
        return
    location, _, name = job.output.metrics_file.rpartition("/")
    folder, began = Folder(location or "/"), time.time()
    _check_replaceable(folder, name)
    try:
        yield
    except BaseException as error:
        try:
            folder.write(name, _text(job, result, began, describe(error)[0]))
        except OSError as failure:
            listener.warning(f"output.metrics_file cannot be written: {failure}")
        raise
    try:
        folder.write(name, _text(job, result, began, 0))
    except OSError as failure:
        raise OSError(
            f"The run {result.status}, but {folder.of(name)} cannot be written ({failure}). "
            "Correct output.metrics_file."
        ) from failure


def _check_replaceable(folder: Folder, name: str) -> None:
    """The ending says that a file is meant for this. Any other must be one of ours."""
    if name.endswith(".prom") or name not in folder.names():
        return
    path, ours = f"{folder.path}/{name}", f"# HELP {_PREFIX}".encode()
    if folder.fs.isdir(path) or folder.fs.cat_file(path, 0, len(ours)) not in (b"", ours):
        raise JobError(
            f"output.metrics_file would replace {folder.of(name)}, which holds something else. "
            "Choose a name that ends in .prom."
        )


def _text(job: Job, result: Result, began: float, exit_code: int) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, values: Any, label: str | None = None) -> None:
        """With a label, `values` is a dict by it. Prometheus keeps the label `job` for itself."""
        labels = ["job_name", *filter(None, [label])]
        metric = Gauge(_PREFIX + name, meaning, labels, registry=registry)
        for key, value in values.items() if label else [(None, values)]:
            metric.labels(job.name, *[key] * bool(label)).set(math.nan if value is None else value)

    status, metrics = "failed" if exit_code else result.status, result.metrics
    gauge(
        "status", "1 for how the last start ended.", {s: s == status for s in _STATUSES}, "status"
    )
    gauge("exit_code", "Of the last start.", exit_code)
    gauge("last_start_timestamp_seconds", "When the last start began.", began)
    gauge("last_success_timestamp_seconds", "When the published run ended, or 0.", _published(job))
    gauge("duration_seconds", "Of the last start.", time.time() - began)
    if metrics:
        for key, (name, meaning) in _FIGURES.items():
            gauge(name, meaning, metrics[key])
        checks = metrics["checks"]
        gauge("score", "As in metrics.json.", metrics["scores"], "score")
        gauge(
            "check_value",
            "What a check measured.",
            {c["name"]: c["value"] for c in checks},
            "check",
        )
        gauge("check_passed", "1 if it passed.", {c["name"]: c["passed"] for c in checks}, "check")
    return bytes(generate_latest(registry))


def _published(job: Job) -> float | None:
    """None if the job's folder cannot be read, which may be why the start failed."""
    try:
        latest = History.of(job).latest()
    except (OSError, FormatError):
        return None
    return datetime.fromisoformat(latest.manifest["finished"]).timestamp() if latest else 0
