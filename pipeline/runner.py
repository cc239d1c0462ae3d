"""One start of a job: it takes the lock, skips or makes a run, and tidies up."""

import contextlib

from kmeans_dask.errors import FormatError
from pipeline.attempt import Attempt
from pipeline.config.limits import limited
from pipeline.config.schema import Job
from pipeline.errors import ChecksFailedError, LockedError
from pipeline.events import RunListener
from pipeline.report.outcome import restate_outcome
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.fingerprint import Fingerprint
from pipeline.runs.history import History
from pipeline.runs.lock import locked
from pipeline.runs.monitoring import monitored
from pipeline.runs.result import Result
from pipeline.steps.load import input_digest, list_input


def run_job(job: Job, result: Result, listener: RunListener, force: bool = False) -> None:
    with limited(job.compute), monitored(job, result, listener):
        _run_or_skip(job, result, listener, force)


def _run_or_skip(job: Job, result: Result, listener: RunListener, force: bool) -> None:
    history, manifest = History.of(job), list_input(job)
    fingerprint = Fingerprint.of(job, input_digest(job, manifest, listener))
    with locked(history.folder, job.compute.timeout) as confirm_lock:
        for run in history.mark_abandoned():
            restate_outcome(run, may_create=job.output.report)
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
            attempt = Attempt(job, manifest, history, fingerprint, result, listener)
            attempt.complete(reason, confirm_lock)
        except ChecksFailedError:
            _tidy(job, history)
            raise
        except Exception as error:
            if not isinstance(error, LockedError | ConnectionError):
                with contextlib.suppress(OSError, FormatError):  # The first error says more.
                    history.prune(job.output.keep_last)
            raise
        result.status = "succeeded"
        _tidy(job, history)


def _tidy(job: Job, history: History) -> None:
    Checkpoints(history.folder, "").clear()
    history.prune(job.output.keep_last)
