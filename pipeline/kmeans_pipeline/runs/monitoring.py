"""Writes `output.metrics_file`: how the last `run` command ended, in Prometheus' text format."""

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


@contextlib.contextmanager
def monitored(job: Job, result: Result, listener: Listener) -> Iterator[None]:
    """Write the job's metrics file, if it has one, when the `with` block ends or raises.

    The file is `output.metrics_file`, for Prometheus. Its figures come from `result`, which the
    block fills in.
    """
    if not job.output.metrics_file:
        yield
        return
    location, _, name = job.output.metrics_file.rpartition("/")
    folder, began = Folder(location or "/"), time.time()
    if not _is_replaceable(folder, name):
        problem = f"output.metrics_file would replace {folder.of(name)}, which holds something else"
        raise JobError(f"{problem}. Choose a name that ends in .prom.")
    try:
        yield
    except BaseException as error:
        try:
            folder.write(name, _metrics_text(job, result, began, describe(error)[0]))
        except OSError as failure:
            listener.warning(f"output.metrics_file cannot be written: {failure}")
        raise
    try:
        folder.write(name, _metrics_text(job, result, began, 0))
    except OSError as failure:
        problem = f"The run {result.status}, but {folder.of(name)} cannot be written ({failure})"
        raise OSError(f"{problem}. Correct output.metrics_file.") from failure


def _is_replaceable(folder: Folder, name: str) -> bool:
    """Return whether the file ends in .prom, is missing or empty, or is a metrics file of ours."""
    if name.endswith(".prom") or name not in folder.names():
        return True
    path, start = f"{folder.path}/{name}", f"# HELP {_PREFIX}".encode()
    return not folder.fs.isdir(path) and folder.fs.cat_file(path, 0, len(start)) in (b"", start)


def _metrics_text(job: Job, result: Result, began: float, exit_code: int) -> bytes:
    """Return the metrics file's content, for a command that began at the Unix time `began`."""
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, values: Any, by: str | None = None) -> None:
        """Add a gauge with one value. With the label name `by`, `values` is a dict of them."""
        labels = ["job_name", by] if by else ["job_name"]  # Prometheus reserves the label `job`.
        metric = Gauge(_PREFIX + name, meaning, labels, registry=registry)
        for key, value in values.items() if by else [(None, values)]:
            series = metric.labels(job.name, key) if by else metric.labels(job.name)
            series.set(math.nan if value is None else value)

    status = "failed" if exit_code else result.status
    statuses = {name: name == status for name in ("succeeded", "skipped", "failed")}
    published = _published_time(job)
    gauge("status", "1 for the status with which the last command ended.", statuses, by="status")
    gauge("exit_code", "The exit code of the last command.", exit_code)
    gauge("last_start_timestamp_seconds", "When the last command began.", began)
    gauge("last_success_timestamp_seconds", "When the published run ended, or 0.", published)
    gauge("duration_seconds", "How long the last command took.", time.time() - began)
    if metrics := result.metrics:
        values = {check["name"]: check["value"] for check in metrics["checks"]}
        passed = {check["name"]: check["passed"] for check in metrics["checks"]}
        gauge("rows", "The number of rows in the input.", metrics["n_rows"])
        gauge("skipped_rows", "The number of rows with the label -1.", metrics["n_skipped"])
        gauge("clusters", "The number of clusters.", metrics["n_clusters"])
        gauge("iterations", "The number of iterations of the fit.", metrics["n_iter"])
        gauge("inertia", "The inertia: the sum of the rows' costs.", metrics["inertia"])
        gauge("score", "Each quality score in metrics.json.", metrics["scores"], by="score")
        gauge("check_value", "The value that each check measured.", values, by="check")
        gauge("check_passed", "1 for each check that passed, or else 0.", passed, by="check")
    return bytes(generate_latest(registry))


def _published_time(job: Job) -> float | None:
    """Return the Unix time at which the published run ended, or 0 if no run is published.

    Return None if the job's folder cannot be read, which may be why the command failed.
    """
    try:
        latest = History(job).latest()
    except (OSError, FormatError):
        return None
    return datetime.fromisoformat(latest.manifest["finished"]).timestamp() if latest else 0
