"""One run of a job, from its input to a published folder."""

import contextlib
from typing import Any, NamedTuple

import kmeans_dask
from kmeans_dask import Points
from kmeans_dask.errors import DataError
from pipeline.compute import computing
from pipeline.config.idle import idle_keys
from pipeline.config.limits import limited
from pipeline.config.schema import Job
from pipeline.errors import ChecksFailedError, InputChangedError
from pipeline.events import RunListener
from pipeline.report import cluster_table
from pipeline.report.page import write_report
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.fingerprint import Fingerprint, short_digest
from pipeline.runs.history import History, Run, now, write_job
from pipeline.runs.journal import Journal
from pipeline.runs.lock import locked
from pipeline.runs.reads import describe_reads, reads_of
from pipeline.runs.result import Result
from pipeline.steps.drift import (
    Comparison,
    compare_with_fit,
    compare_without_previous,
    continue_previous,
)
from pipeline.steps.evaluate import failures, metrics_of
from pipeline.steps.fit import (
    choose,
    estimator_for,
    fit,
    labelling_model,
    previous_model,
    warm_start,
)
from pipeline.steps.load import input_digest, open_input


def run_job(job: Job, result: Result, listener: RunListener, force: bool = False) -> None:
    with limited(job.compute):
        _run_or_skip(job, result, listener, force)


def _run_or_skip(job: Job, result: Result, listener: RunListener, force: bool) -> None:
    history, fingerprint = History.of(job), Fingerprint.of(job, input_digest(job, listener))
    with locked(history.folder, job.compute.timeout) as confirm_lock:
        history.mark_abandoned()
        reason, latest = history.reason_to_run(fingerprint, force), history.latest()
        if reason is None and latest:
            listener.notice(f"Skipped: nothing has changed since {latest.folder.name}.")
            result.status, result.run_dir = "skipped", latest.folder.location
            result.metrics = latest.folder.read_json("metrics.json")
        else:
            run = _Attempt(job, history, fingerprint, result, listener).complete(reason)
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


class _Clustering(NamedTuple):
    model: Any
    choice: dict[str, Any] | None  #: If k was chosen.
    comparison: Comparison


class _Attempt:
    """Fills one run folder. However it ends, the manifest says how."""

    def __init__(
        self,
        job: Job,
        history: History,
        fingerprint: Fingerprint,
        result: Result,
        listener: RunListener,
    ) -> None:
        self.job = job
        self.history = history
        self.fingerprint = fingerprint
        self.result = result
        self.reads: dict[str, Any] = {}
        latest = history.latest()
        # A warm start depends on the run before it.
        after = latest.folder.name if latest and job.model.init == "previous" else None
        self.checkpoints = Checkpoints(history.folder, short_digest([str(fingerprint), after]))
        self.run = history.begin(job, fingerprint)
        self.folder, self.journal = self.run.folder, Journal(self.run.folder, listener)
        result.run_dir = self.folder.location

    def complete(self, reason: str | None) -> Run:
        with self.journal:
            try:
                self.journal.notice(f"Running, because {reason}.")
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
            facts |= {"warnings": self.journal.warnings, "reads": self.reads}
            if failed := failures(self.result.metrics["checks"]):
                self.run.record(status="failed", error=f"Checks: {'; '.join(failed)}.", **facts)
            else:
                self.run.succeed(**facts)
        return self.run

    def _has_changed(self) -> bool:
        """A store that is being rewritten can look damaged."""
        try:
            return input_digest(self.job, self.journal) != self.fingerprint.input
        except DataError:
            return True

    def _changed(self) -> InputChangedError:
        return InputChangedError(
            f"{self.job.input.path} changed during the run, so the run is not published. "
            "Try again when it is complete."
        )

    def _work(self) -> None:
        job, folder, journal = self.job, self.folder, self.journal
        for message in idle_keys(job):
            journal.warning(message)
        labels, exported = folder.of("labels.zarr"), job.output.exported_name
        with contextlib.ExitStack() as stack:
            stack.enter_context(computing(job.compute, journal))
            with journal.stage("load"):
                points = self._loaded()
            caching = stack.enter_context(contextlib.ExitStack())
            caching.enter_context(points).check_workers(folder.location)
            with journal.stage("fit"):
                path = job.model.path
                clustering = self._saved_model(path, points) if path else self._fitted_model(points)
                model, choice, comparison = clustering
            with journal.stage("label"):
                duplicates, sample = job.curate.duplicates, job.curate.sample
                found = kmeans_dask.assess(
                    model,
                    points,
                    labels,
                    distances=bool(exported),
                    n_nearest=job.output.n_nearest,
                    duplicates_within=duplicates.threshold if duplicates else None,
                    n_sampled=sample.n_rows if sample else None,
                    random_state=job.seed,
                )
            with journal.stage("evaluate"):
                metrics = metrics_of(job, model, points, found.metrics, journal, choice, comparison)
                self.result.metrics = metrics
                folder.write_json("metrics.json", metrics)
                folder.write(cluster_table.FILE, cluster_table.cluster_table(metrics))
            if job.output.report:
                scene = kmeans_dask.scene_of(model, points, random_state=job.seed)
            self.reads = reads_of(points)
            caching.close()  # The export needs the memory, and not the rows.
            journal.notice(describe_reads(self.reads))
            if exported:
                with journal.stage("export"):
                    by_cluster = job.output.partition_by_cluster
                    kmeans_dask.export_labels(
                        labels, folder.of(exported), data=points, partition_by_cluster=by_cluster
                    )
        if job.output.report:
            with journal.stage("report"):
                was_fitted = not job.model.path
                write_report(self.run, journal, metrics, model, scene, found.overview, was_fitted)

    def _loaded(self) -> Points:
        job, journal = self.job, self.journal
        points = open_input(job, journal, convert_in=self.history.folder.location)
        journal.notice(f"Input: {points.n_rows:,} rows of {points.n_features} features.")
        if points.source.lies_ready and job.compute.spill not in ("auto", "none"):
            journal.notice("The input lies uncompressed in files, so compute.spill is not used.")
        if job.output.exported_name or job.input.id_column:
            kmeans_dask.check_export(points, job.output.exported_name)
        return points

    def _saved_model(self, path: str, points: Points) -> _Clustering:
        saved = labelling_model(self.job, path)
        saved.save(self.folder.of("model.zarr"))
        saved.set_params(missing=self.job.input.missing)
        kmeans_dask.expect_assessment(points, saved, random_state=self.job.seed)
        return _Clustering(saved, None, compare_with_fit(self.job, saved, points))

    def _fitted_model(self, points: Points) -> _Clustering:
        job, journal = self.job, self.journal
        model, previous = estimator_for(job), previous_model(job, self.history, points, journal)
        if previous:
            previous.save(self.folder.of("previous.zarr"))
            write_job(self.run, job, has_previous=True)
        choice = choose(job, model, points, journal)
        if job.model.init == "previous":
            warm_start(model, previous, points, journal)
        kmeans_dask.expect_assessment(points, model, random_state=job.seed)
        self.result.resumed_from = fit(model, points, self.checkpoints, journal)
        if previous:
            comparison = continue_previous(job, model, previous, points)
        else:
            comparison = compare_without_previous(job, self.history, model, points)
        model.save(self.folder.of("model.zarr"))
        return _Clustering(model, choice, comparison)

    def _record_failure(self, error: BaseException) -> None:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        reason = str(error) or type(error).__name__
        self.journal.record("ERROR", f"The run ended as {status}: {reason}")
        with contextlib.suppress(OSError):  # The disk may be what failed.
            if isinstance(error, InputChangedError):
                self.checkpoints.clear()
            else:
                self.checkpoints.flush()
        with contextlib.suppress(OSError):
            self.run.record(
                status=status, error=reason, finished=now(), timings=self.journal.timings
            )
