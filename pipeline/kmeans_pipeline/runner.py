"""Running a job: take the lock, skip it or make an attempt, and prune older runs.

A skip must be quick, so this module imports the libraries that compute only once it needs them.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from kmeans_dask.errors import FormatError
from kmeans_dask.events import Listener
from kmeans_pipeline.config.loader import JobSource, load_job
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import ChecksFailedError, LockedError, describe
from kmeans_pipeline.runs.history import Fingerprint, History
from kmeans_pipeline.runs.journal import Result
from kmeans_pipeline.runs.lock import locked
from kmeans_pipeline.runs.monitoring import monitored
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
            from kmeans_pipeline.planning import plan

            result.plan, result.status = plan(resolved, force, listener), "planned"
        else:
            with resolved.compute.limited(), monitored(resolved, result, listener):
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
                    with contextlib.suppress(OSError, FormatError):
                        history.prune()
                raise
            result.status = "succeeded"
        history.tidy()
