"""One run of a job: its stages in order, and the record of how it ended."""

import contextlib
from collections.abc import Callable
from typing import Any

import kmeans_dask
from kmeans_dask import Points
from kmeans_dask.analysis.memory import reserve_memory
from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.io.copies import remove_other_copies
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.compute import computing
from kmeans_pipeline.config.loader import unused_key_warnings
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import ChecksFailedError, InputChangedError, describe
from kmeans_pipeline.exporting import export_model
from kmeans_pipeline.report import page
from kmeans_pipeline.report.page import update_headline, write_report
from kmeans_pipeline.runs.files import Checkpoints
from kmeans_pipeline.runs.history import (
    FAILED_CHECKS,
    Fingerprint,
    History,
    now,
    short_digest,
    write_job,
)
from kmeans_pipeline.runs.journal import Journal, Result, describe_reads, reads_of
from kmeans_pipeline.stages import results
from kmeans_pipeline.stages.checks import (
    Comparison,
    checks_of,
    compare_with_fit,
    compare_without_previous,
    continue_previous,
    failures,
    metrics_of,
    warn_of_drift,
)
from kmeans_pipeline.stages.fit import (
    choose,
    estimator_for,
    fit,
    labelling_model,
    previous_model,
    warm_start,
)
from kmeans_pipeline.stages.load import input_digest, open_excluded, open_input, open_new_files

#: The folder, inside the job's, in which `output.incremental` caches each file's labels.
_LABELLED = "labelled"


class Attempt:
    """One run of a job, from creating its folder to publishing it.

    The constructor creates the folder, so the caller must hold the job's lock. `manifest` lists the
    input's files, and `result` is filled in as the run proceeds. Whether the run succeeds or fails,
    its manifest.json and any report record the outcome.
    """

    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        history: History,
        fingerprint: Fingerprint,
        result: Result,
        listener: Listener,
    ) -> None:
        if manifest.snapshot:  # The version is pinned, so that the saved job reads the same rows.
            pinned = job.input.model_copy(update={"version": manifest.snapshot.version})
            job = job.model_copy(update={"input": pinned})
        self.job = job
        self.manifest = manifest
        self.history = history
        self.fingerprint = fingerprint
        self.result = result
        self.reads: dict[str, Any] = {}
        self.published = history.latest()
        self.labelled: Any = None  #: The points, if the run is incremental.
        self.choice: dict[str, Any] | None = None  #: How k was chosen, if it was.
        self.comparison: Comparison | None = None  #: How the fit differs from the previous run.
        # Checkpoints of a warm start are valid only after the same previous run.
        after = self.published and job.model.init == "previous" and self.published.folder.name
        key = short_digest([str(fingerprint), after or None])
        self.checkpoints = Checkpoints(history.folder, key)
        self.run = history.begin(job, fingerprint)
        self.folder, self.journal = self.run.folder, Journal(self.run.folder, listener)
        result.run_dir = self.folder.location

    def complete(self, reason: str | None, confirm_lock: Callable[[], None], client: Any) -> None:
        """Do the run's work and publish it, or record why that failed and raise.

        `reason` says why the job was not skipped, for the log. `confirm_lock` is called before
        publishing, and raises if the job's lock has been lost. `client` is the caller's, or None.
        """
        with self.journal:
            try:
                self.journal.notice(f"Running, because {reason}.")
                write_job(self.run, self.job, has_previous=False)
                self._record_input()
                self._work_on_unchanged_input(client)
                failed = "; ".join(failures(self.result.metrics["checks"]))
                self._conclude(failed, confirm_lock)
            except BaseException as error:
                self._record_failure(error)
                raise
        if failed:
            raise ChecksFailedError(
                f"A check failed: {failed}. The run is kept in {self.folder.location}, and is not "
                "published. To accept it, use `kmeans-dask promote`."
            )
        if self.labelled:
            self.labelled.forget_others()

    def _record_input(self) -> None:
        manifest, version = self.manifest, self.job.input.version
        n_files = len(manifest.files) or None
        self.run.record(input={"format": manifest.format, "n_files": n_files, "version": version})
        if self.job.date:
            self.journal.notice(f"$date is {self.job.date}.")
        if manifest.snapshot:
            self.journal.notice(f"Reading version {version} of the {manifest.format} table.")

    def _conclude(self, failed: str, confirm_lock: Callable[[], None]) -> None:
        """Finish the run's manifest.json and report, and publish the run if every check passed.

        `failed` describes the checks that failed, and is empty if none did. `confirm_lock` raises
        if the job's lock has been lost.
        """
        facts = self.result.facts() | self._closing_facts() | {"reads": self.reads}
        if failed:
            error = f"{FAILED_CHECKS}{failed}."
            self.run.finish(status="failed", exit_code=4, error=error, **facts)
        else:
            confirm_lock()
            self.run.finish(status="succeeded", exit_code=0, **facts)
        update_headline(self.run)
        if not failed:
            self.journal.flush()
            self.history.publish(self.run)

    def _closing_facts(self) -> dict[str, Any]:
        journal = self.journal
        return {"finished": now(), "timings": journal.timings, "warnings": journal.warnings}

    def _work_on_unchanged_input(self, client: Any) -> None:
        """Do the run's work, and raise `InputChangedError` if the input changed meanwhile."""
        changed = InputChangedError(
            f"{self.manifest} changed during the run, so the run is not published. "
            "Try again when it is complete."
        )
        try:
            self._work(client)
        except DataError as error:  # A store that is being rewritten can look damaged.
            if self._input_has_changed():
                raise changed from error
            raise
        if self._input_has_changed():
            raise changed

    def _input_has_changed(self) -> bool:
        try:
            digest = input_digest(self.job, self.manifest.current(), self.journal)
            return digest != self.fingerprint.input
        except DataError:
            return True

    def _work(self, client: Any) -> None:
        """Run the stages: load, fit, label, evaluate, export, sample and report."""
        job, folder, journal = self.job, self.folder, self.journal
        for message in unused_key_warnings(job, self.manifest):
            journal.warning(message)
        labels, exported = folder.of("labels.zarr"), job.output.exported_name
        with computing(job.compute, journal, client):
            with journal.stage("load"):
                saved = labelling_model(job, job.model.path) if job.model.path else None
                points = self._load(saved)
                excluded = open_excluded(
                    job, self.manifest, points, convert_in=self.history.folder.location
                )
            with points:  # The cache is freed before the export, which needs the memory.
                points.check_workers(folder.location)
                with journal.stage("fit"):
                    model = self._adopt(saved, points) if saved else self._fit(points)
                    export_model(model, folder.of("centers.parquet"))
                with journal.stage("label"):
                    found = results.label(job, model, points, excluded, labels)
                with journal.stage("evaluate"):
                    self._evaluate(model, points, found)
                if job.output.report:
                    scene = kmeans_dask.scene_of(model, points, random_state=job.seed)
                self.reads = reads_of(points)
            journal.notice(describe_reads(self.reads))
            exportable = results.for_export(job, points)
            if exported:
                layout = job.output.model_dump(include={"partition_by_cluster", "escape_formulas"})
                with journal.stage("export"):
                    kmeans_dask.export_labels(
                        labels, folder.of(exported), data=exportable, **layout
                    )
            if job.exports_sample:
                with journal.stage("sample"):
                    kmeans_dask.export_sample(labels, folder.of("sample.parquet"), exportable)
            if job.curate.export:
                with journal.stage("kept"):
                    results.export_kept(
                        job, self.manifest, points, labels, folder.of("kept.parquet")
                    )
        if job.output.report:
            with journal.stage("report"):
                maps = kmeans_dask.label_maps(labels) if points.source.is_raster else None
                write_report(self.run, journal, job, self.result.metrics, model, scene, maps)

    def _load(self, saved: Any) -> Points:
        """Open the input, and check that its labels can be exported.

        `saved` is the model of `model.path`, or None if the job fits one. An incremental job also
        labels its new files here. Converted copies of earlier inputs are removed.
        """
        job, journal, home = self.job, self.journal, self.history.folder
        if job.output.incremental:
            cache = home.of(_LABELLED)
            points = self.labelled = open_new_files(job, self.manifest, saved, cache, journal)
        else:
            points = open_input(job, journal, self.manifest, convert_in=home.location)
        remove_other_copies(home.location, keep=points.source.copy)
        journal.notice(f"Input: {points.n_rows:,} rows of {points.n_features} features.")
        if points.source.lies_ready and job.compute.spill not in ("auto", "none"):
            journal.notice("The input lies uncompressed in files, so compute.spill is not used.")
        if job.output.exported_name or job.input.id_column:
            kmeans_dask.check_export(results.for_export(job, points), job.output.exported_name)
        results.priority_of(job, points)
        if job.output.export in ("csv", "parquet") and not points.dataset.ids:
            journal.notice("The export's ids count rows from 0. For others, set input.id_column.")
        return points

    def _adopt(self, saved: Any, points: Points) -> Any:
        """Copy the model of `model.path` into the run's folder, and return it ready to label.

        The model is changed in place to use the job's `input.missing`. Memory is reserved for
        labelling `points`.
        """
        saved.save(self.folder.of("model.zarr"))
        saved.set_params(missing=self.job.input.missing)
        reserve_memory(saved, points)
        return saved

    def _fit(self, points: Points) -> Any:
        """Fit the job's model, give it the previous run's cluster numbers, and save it."""
        job, journal = self.job, self.journal
        model, previous = estimator_for(job), previous_model(job, self.history, points, journal)
        if previous:
            previous.save(self.folder.of("previous.zarr"))
            write_job(self.run, job, has_previous=True)
        self.choice = choose(job, model, points, journal)
        if job.model.init == "previous":
            warm_start(model, previous, points, journal)
        reserve_memory(model, points)
        self.result.resumed_from = fit(model, points, self.checkpoints, journal)
        if previous:
            self.comparison = continue_previous(job, model, previous, points)
        else:
            self.comparison = compare_without_previous(job, self.history, model, points)
        model.save(self.folder.of("model.zarr"))
        return model

    def _evaluate(self, model: Any, points: Points, found: dict[str, Any]) -> None:
        """Apply the job's checks, and write metrics.json and the table of clusters.

        `found` holds the metrics that `results.label` returned. A failed check is recorded, and not
        raised.
        """
        job, comparison = self.job, self.comparison
        if comparison is None:
            comparison = compare_with_fit(job, model, points)
            warn_of_drift(comparison.inputs or {}, points.n_rows, self.journal)
        metrics = metrics_of(job, model, points, found, self.journal, self.choice, comparison)
        metrics["checks"] = checks_of(job, metrics, comparison, self.published)
        self.result.set_metrics(metrics)
        self.folder.write_json("metrics.json", metrics)
        self.folder.write(page.CLUSTERS_FILE, page.cluster_table(metrics))

    def _record_failure(self, error: BaseException) -> None:
        status = (
            "failed" if isinstance(error, Exception) and describe(error)[0] < 128 else "interrupted"
        )
        reason = str(error) or type(error).__name__
        self.journal.record("ERROR", f"The run ended as {status}: {reason}")
        with contextlib.suppress(OSError):  # The disk may be what failed.
            if isinstance(error, InputChangedError):
                self.checkpoints.clear()
            else:
                self.checkpoints.flush()
        with contextlib.suppress(OSError):
            if self.run.status == "succeeded" and self.history.published_name() == self.folder.name:
                return  # The run was stopped just after it was published.
            facts = self._closing_facts()
            self.run.record(status=status, exit_code=describe(error)[0], error=reason, **facts)
            update_headline(self.run, may_create=self.job.output.report)
