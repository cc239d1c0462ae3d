"""One run of a job, from its input to a published folder."""

import contextlib
import logging

import kmeans_dask
from kmeans_dask import Points
from pipeline.compute import computing
from pipeline.config.schema import Job
from pipeline.errors import InputChangedError
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.fingerprint import Fingerprint
from pipeline.runs.history import History, Run, now, write_job
from pipeline.runs.journal import Journal
from pipeline.runs.result import Result
from pipeline.steps.evaluate import measure
from pipeline.steps.fit import estimator_for, fit
from pipeline.steps.load import open_input

log = logging.getLogger("kmeans_dask")


def run_job(job: Job, result: Result) -> None:
    history, points = History.of(job), open_input(job)
    fingerprint = Fingerprint.of(job, points.fingerprint(job.input.fingerprint == "content"))
    checkpoints = Checkpoints(history.folder, str(fingerprint))
    run = history.begin(job, fingerprint)
    result.run_dir = run.folder.location
    with Journal(run.folder) as journal:
        try:
            write_job(run, job)
            with computing(job.compute), points:
                _work(job, points, run, checkpoints, journal, result)
            if open_input(job).fingerprint(job.input.fingerprint == "content") != fingerprint.input:
                checkpoints.clear()
                raise InputChangedError(
                    f"{job.input.path} changed during the run, so the run is not published. "
                    "Try again when it is complete."
                )
        except BaseException as error:
            _record_failure(run, checkpoints, journal, error)
            raise
        ending = {"finished": now(), "timings": journal.timings, "warnings": journal.warnings}
        run.record(status="succeeded", **result.facts(), **ending)
    history.publish(run)
    result.status = "succeeded"
    checkpoints.clear()


def _work(
    job: Job, points: Points, run: Run, checkpoints: Checkpoints, journal: Journal, result: Result
) -> None:
    log.info("Input: %s rows of %d features.", f"{points.n_rows:,}", points.n_features)
    points.check_workers(run.folder.location)
    model, resume = estimator_for(job), checkpoints.newest()
    result.resumed_from = resume.current.iteration if resume else None
    with journal.stage("fit"):
        fit(model, points, checkpoints, resume)
        model.save(run.folder.of("model.zarr"))
    with journal.stage("label"):
        kmeans_dask.write_labels(model, points, run.folder.of("labels.zarr"))
    with journal.stage("evaluate"):
        result.metrics = measure(model, points)
        run.folder.write_json("metrics.json", result.metrics)


def _record_failure(
    run: Run, checkpoints: Checkpoints, journal: Journal, error: BaseException
) -> None:
    status = "failed" if isinstance(error, Exception) else "interrupted"
    reason = str(error) or type(error).__name__
    log.error("The run %s: %s", status.replace("int", "was int"), reason, extra={"quiet": True})
    with contextlib.suppress(OSError):  # The disk may be what failed.
        checkpoints.flush()
    with contextlib.suppress(OSError):
        run.record(status=status, error=reason, finished=now(), timings=journal.timings)
