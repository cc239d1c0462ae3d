"""Running a job: take the lock, skip it or make an attempt, and prune older runs.

A skip must be quick, so this module imports the libraries that compute only once it needs them.
"""

import contextlib

from kmeans_dask.errors import FormatError
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import ChecksFailedError, LockedError
from kmeans_pipeline.events import RunListener
from kmeans_pipeline.runs.files import Checkpoints
from kmeans_pipeline.runs.history import (
    Fingerprint,
    History,
)
from kmeans_pipeline.runs.journal import Result
from kmeans_pipeline.runs.lock import locked
from kmeans_pipeline.runs.monitoring import monitored
from kmeans_pipeline.stages.load import input_digest, list_input


def run_job(job: Job, result: Result, listener: RunListener, force: bool = False) -> None:
    """Run the job, unless nothing has changed since its latest success and `force` is off.

    `result` is filled in as the run proceeds, so that the caller has it after an error too.
    """
    # Of the limits, only the timeout for remote stores applies before the attempt.
    is_remote = "://" in job.model_dump_json(exclude={"compute"})
    with _limited(job) if is_remote else contextlib.nullcontext(), monitored(job, result, listener):
        history, manifest = History.of(job), list_input(job)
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
                result.metrics = latest.folder.read_json("metrics.json")
                _tidy(job, history)
                return
            try:
                from kmeans_pipeline.attempt import Attempt

                with _limited(job):
                    attempt = Attempt(job, manifest, history, fingerprint, result, listener)
                    attempt.complete(reason, confirm_lock)
            except ChecksFailedError:
                _tidy(job, history)
                raise
            except Exception as error:
                if not isinstance(error, LockedError | ConnectionError):
                    # The run's own error is more useful than this one.
                    with contextlib.suppress(OSError, FormatError):
                        history.prune(job.output.keep_last)
                raise
            result.status = "succeeded"
            _tidy(job, history)


def _limited(job: Job) -> contextlib.AbstractContextManager[None]:
    from kmeans_pipeline.compute import limited

    return limited(job.compute)


def _tidy(job: Job, history: History) -> None:
    """Remove the job's checkpoints, and the runs that `output.keep_last` no longer keeps."""
    Checkpoints(history.folder, "").clear()
    history.prune(job.output.keep_last)
