"""One run of a job, from its input to a published folder."""

import contextlib
import logging
from typing import Any

import kmeans_dask
from kmeans_dask import Points
from kmeans_dask.errors import DataError
from pipeline.compute import computing
from pipeline.config.schema import Job
from pipeline.errors import ChecksFailedError, InputChangedError
from pipeline.report.page import write_report
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.fingerprint import Fingerprint, short_digest
from pipeline.runs.history import History, Run, find_model, now, write_job
from pipeline.runs.journal import Journal
from pipeline.runs.lock import locked
from pipeline.runs.result import Result
from pipeline.steps.evaluate import failures, measure
from pipeline.steps.fit import choose, estimator_for, fit, previous_model, warm_start
from pipeline.steps.load import input_digest, open_input, store_for

log = logging.getLogger("kmeans_dask")


def run_job(job: Job, result: Result, force: bool = False) -> None:
    history, fingerprint = History.of(job), Fingerprint.of(job, input_digest(job))
    with locked(history.folder, job.compute.timeout) as confirm_lock:
        history.mark_abandoned()
        reason, latest = history.reason_to_run(fingerprint, force), history.latest()
        if reason is None and latest:
            log.info("Skipped: nothing has changed since %s.", latest.folder.name)
            result.status, result.run_dir = "skipped", latest.folder.location
            result.metrics = latest.folder.read_json("metrics.json")
        else:
            run = _Attempt(job, history, fingerprint, result).complete(reason)
            if failed := failures(result.metrics["checks"]):
                _tidy(job, history)
                raise ChecksFailedError(
                    f"A check failed: {'; '.join(failed)}. The run is kept in "
                    f"{run.folder.location}, and is not published."
                )
            confirm_lock()
            history.publish(run)
            result.status = "succeeded"
        _tidy(job, history)


def _tidy(job: Job, history: History) -> None:
    Checkpoints(history.folder, "").clear()
    history.prune(job.output.keep_last)


class _Attempt:
    """Fills one run folder. However it ends, the manifest says how."""

    def __init__(
        self, job: Job, history: History, fingerprint: Fingerprint, result: Result
    ) -> None:
        self.job, self.history, self.fingerprint, self.result = job, history, fingerprint, result
        latest = history.latest()
        # A warm start depends on the run before it.
        after = latest.folder.name if latest and job.model.init == "previous" else None
        self.checkpoints = Checkpoints(history.folder, short_digest([str(fingerprint), after]))
        self.run = history.begin(job, fingerprint)
        self.folder, self.journal = self.run.folder, Journal(self.run.folder)
        result.run_dir = self.folder.location

    def complete(self, reason: str | None) -> Run:
        with self.journal:
            try:
                log.info("Running, because %s.", reason)
                write_job(self.run, self.job, has_previous=False)
                self._work()
                if self._has_changed():
                    raise self._changed()
            except BaseException as error:
                if isinstance(error, DataError) and self._has_changed():
                    self._record_failure(self._changed())
                    raise self._changed() from error
                self._record_failure(error)
                raise
            facts = self.result.facts() | {"finished": now(), "timings": self.journal.timings}
            facts["warnings"] = self.journal.warnings
            if failed := failures(self.result.metrics["checks"]):
                self.run.record(status="failed", error=f"Checks: {'; '.join(failed)}.", **facts)
            else:
                self.run.succeed(**facts)
        return self.run

    def _has_changed(self) -> bool:
        """A store that is being rewritten can look damaged."""
        try:
            return input_digest(self.job) != self.fingerprint.input
        except DataError:
            return True

    def _changed(self) -> InputChangedError:
        return InputChangedError(
            f"{self.job.input.path} changed during the run, so the run is not published. "
            "Try again when it is complete."
        )

    def _work(self) -> None:
        job, folder, stage = self.job, self.folder, self.journal.stage
        with stage("load"):
            store = store_for(job, self.history.folder)
            points = open_input(job, store)
        log.info("Input: %s rows of %d features.", f"{points.n_rows:,}", points.n_features)
        exported = job.output.export != "none"
        with computing(job.compute), points:
            points.check_workers(folder.location)
            with stage("fit"):
                model, findings = self._model(points)
                model.save(folder.of("model.zarr"))
            with stage("label"):
                labels = folder.of("labels.zarr")
                overview = kmeans_dask.write_labels(model, points, labels, distances=exported)
            with stage("evaluate"):
                self.result.metrics = metrics = measure(job, model, points, **findings)
                folder.write_json("metrics.json", metrics)
            if job.output.report:
                scene = kmeans_dask.scene_of(model, points, random_state=job.seed)
        if exported:
            with stage("export"):
                table = folder.of(f"labels.{job.output.export}")
                kmeans_dask.export_labels(labels, table, data=store, id_column=job.input.id_column)
        if job.output.report:
            with stage("report"):
                write_report(self.run, self.journal, metrics, model, scene, overview)

    def _model(self, points: Points) -> tuple[Any, dict[str, Any]]:
        job = self.job
        if job.model.path:
            return kmeans_dask.load_model(find_model(job.model.path)), {
                "choice": None,
                "drift": None,
            }
        model, previous = estimator_for(job), previous_model(job, self.history, points)
        if previous:
            previous.save(self.folder.of("previous.zarr"))
            write_job(self.run, job, has_previous=True)
        choice, resume = choose(job, model, points), self.checkpoints.newest()
        if job.model.init == "previous":
            warm_start(model, previous, points)
        self.result.resumed_from = resume.current.iteration if resume else None
        fit(model, points, self.checkpoints, resume)
        drift = previous and kmeans_dask.match_clusters(
            model, previous, points, random_state=job.seed
        )
        return model, {"choice": choice, "drift": drift}

    def _record_failure(self, error: BaseException) -> None:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        reason = str(error) or type(error).__name__
        log.error("The run ended as %s: %s", status, reason, extra={"quiet": True})
        with contextlib.suppress(OSError):  # The disk may be what failed.
            if isinstance(error, InputChangedError):
                self.checkpoints.clear()
            else:
                self.checkpoints.flush()
        with contextlib.suppress(OSError):
            self.run.record(
                status=status, error=reason, finished=now(), timings=self.journal.timings
            )
