"""Running a job: take the lock, skip it or make an attempt, prune old runs, and write metrics.

A skip must be quick, so this module imports the libraries that compute only once it needs them.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from kmeans_dask import Listener, errors
from kmeans_pipeline.config.loader import JobSource, load_job
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import ChecksFailedError, JobError, LockedError, describe
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.history import Fingerprint, History, Result
from kmeans_pipeline.runs.lock import locked
from kmeans_pipeline.stages.load import input_digest, list_input


def run_job(
    job: JobSource | Sequence[JobSource],
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    client: Any = None,
    force: bool = False,
    *,
    dry_run: bool = False,
    listener: Listener | None = None,
) -> Result:
    """Run a job as `kmeans-dask run` does, in any thread.

    Parameters
    ----------
    job : path, dict, or a list of those
        A job file, or its content as a dict, whose paths start from the working folder. In a list,
        later ones override earlier ones.
    overrides : dict, default=None
        Values that override the job's, such as `{"model.n_clusters": 5, "date": "2027-01-31"}`.
    client : distributed.Client, default=None
        An open client, whose cluster takes the place of `compute.scheduler` and `compute.cluster`.
        It is left open.
    force : bool, default=False
        Whether to run even if nothing has changed since the published run.
    dry_run : bool, default=False
        Whether only to plan the job. The result's `plan` is what `run --dry-run --json` prints.
    listener : Listener, default=None
        Receives the messages. By default they are logged to "kmeans_dask", or are warnings.

    Returns
    -------
    Result
        An object with `status`, `run_dir`, `n_rows`, `n_clusters`, `n_iter`, `inertia` and
        `resumed_from`, as in `run --json`, and with the content of metrics.json as `metrics`.

    Raises
    ------
    Exception
        If the job fails. The error has the command's `exit_code`, and the run's folder as
        `run_dir`, which is None if no run began.
    """
    result, listener = Result(), listener or Listener()
    try:
        resolved = load_job(job, overrides or ())
        if dry_run:
            from kmeans_pipeline.attempt import plan

            result.plan, result.status = plan(resolved, force, listener), "planned"
        else:
            with resolved.compute.limited(), _monitored(resolved, result, listener):
                _run_or_skip(resolved, result, listener, client, force)
    except BaseException as error:
        result.status = "failed"
        vars(error).update(exit_code=describe(error)[0], run_dir=result.run_dir, result=result)
        raise
    return result


def _run_or_skip(job: Job, result: Result, listener: Listener, client: Any, force: bool) -> None:
    """Run the job, unless nothing has changed since its latest success and `force` is off."""
    history, manifest = History(job), list_input(job)
    fingerprint = Fingerprint.of(job, input_digest(job, manifest, listener))
    with locked(history.folder, job.compute.timeout) as confirm_lock:
        for run in history.mark_abandoned():
            from kmeans_pipeline.report.page import update_headline

            update_headline(run, may_create=job.output.report)
        reason, latest = history.reason_to_run(fingerprint, force), history.latest()
        if reason is None and latest:
            is_rollback = latest.manifest.get("fingerprint") != str(fingerprint)
            since = "the rollback to " * is_rollback + latest.folder.name
            listener.notice(f"Skipped: nothing has changed since {since}.")
            result.status, result.run_dir = "skipped", latest.folder.location
            result.set_metrics(latest.folder.read_json("metrics.json"))
        else:
            from kmeans_pipeline.attempt import Attempt

            try:
                attempt = Attempt(job, manifest, fingerprint, result, listener)
                attempt.complete(reason, confirm_lock, client)
            except Exception as error:
                if isinstance(error, ChecksFailedError):
                    history.tidy()
                elif not isinstance(error, LockedError | ConnectionError):
                    # The run's own error is more useful than this one.
                    with suppress(OSError, errors.FormatError):
                        history.prune()
                raise
            result.status = "succeeded"
        history.tidy()


#: The start of each name in `output.metrics_file`.
_PREFIX = "kmeans_dask_"


@contextmanager
def _monitored(job: Job, result: Result, listener: Listener) -> Iterator[None]:
    """Write the job's metrics file, if it has one, when the `with` block ends or raises.

    The file is `output.metrics_file`, for Prometheus. Its figures come from `result`, which the
    block fills in.
    """
    if not job.output.metrics_file:
        yield
        return
    location, _, name = job.output.metrics_file.rpartition("/")
    folder, began = Folder(location or "/"), time.time()
    if not name.endswith(".prom") and name in folder.names():  # It must be empty, or one of ours.
        path, start = f"{folder.path}/{name}", f"# HELP {_PREFIX}".encode()
        if folder.fs.isdir(path) or folder.fs.cat_file(path, 0, len(start)) not in (b"", start):
            problem = f"would replace {folder.of(name)}, which holds something else"
            raise JobError(f"output.metrics_file {problem}. Choose a name that ends in .prom.")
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
    published = None
    with suppress(OSError, errors.FormatError):  # This may be why the command failed.
        latest = History(job).latest()
        published = datetime.fromisoformat(latest.manifest["finished"]).timestamp() if latest else 0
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
