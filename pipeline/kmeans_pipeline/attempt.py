"""One run of a job: its stages in order, and the record of how it ended. Also its `--dry-run`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from dask.utils import format_bytes

from kmeans_dask import Listener, Points, check_export, label_maps, project_memory, scene_of
from kmeans_dask.analysis.memory import reserve_memory
from kmeans_dask.errors import DataError
from kmeans_dask.io.copies import remove_other_copies
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.progress import watch
from kmeans_pipeline.compute import check_local_workers, computing, processes_of
from kmeans_pipeline.config.loader import job_text, unused_key_warnings
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import ChecksFailedError, InputChangedError, describe
from kmeans_pipeline.report import page
from kmeans_pipeline.runs import files, history
from kmeans_pipeline.runs.history import Fingerprint, History, Result
from kmeans_pipeline.stages import checks, fit, load, results
from kmeans_pipeline.stages.load import open_input


class Attempt:
    """One run of a job, from creating its folder to publishing it.

    The constructor creates the folder, so the caller must hold the job's lock. `manifest` lists the
    input's files, `result` is filled in as the run proceeds, and `user` receives the messages.
    Whether the run succeeds or fails, its manifest.json and any report record the outcome.
    """

    def __init__(
        self, job: Job, manifest: Manifest, fingerprint: Fingerprint, result: Result, user: Listener
    ) -> None:
        check_local_workers(job.compute)
        if manifest.snapshot:  # The version is pinned, so that the saved job reads the same rows.
            job = job.with_keys("input", version=manifest.snapshot.version)
        self.job, self.manifest, self.fingerprint, self.result = job, manifest, fingerprint, result
        self.history = History(job)
        self.published = self.history.latest()
        self.labelled: Any = None  #: The points, if the run is incremental.
        self.choice: dict[str, Any] | None = None  #: How k was chosen, if it was.
        self.comparison: checks.Comparison | None = None  #: With the previous run, after a fit.
        # Checkpoints of a warm start are valid only after the same previous run.
        after = self.published and job.model.init == "previous" and self.published.folder.name
        key = history.short_digest([str(fingerprint), after or None])
        self.checkpoints = files.Checkpoints(self.history.folder, key)
        self.run = self.history.begin(fingerprint)
        self.folder, self.journal = self.run.folder, files.Journal(self.run.folder, user)
        result.run_dir = self.folder.location

    def complete(self, reason: str | None, confirm_lock: Callable[[], None], client: Any) -> None:
        """Do the run's work and publish it, or record why that failed and raise.

        `reason` says why the job was not skipped, for the log. `confirm_lock` is called before
        publishing, and raises if the job's lock has been lost. `client` is the caller's, or None.
        """
        try:
            with watch(self.journal.record_progress):
                self._record_start(reason)
                try:
                    reads = self._work(client)
                except DataError as damage:  # A store that is being rewritten can look damaged.
                    self._confirm_input(damage)
                    raise
                self._confirm_input(None)
            facts = self.result.facts() | self._closing_facts() | {"reads": reads}
            failed = [check for check in self.result.metrics["checks"] if not check["passed"]]
            if failures := " ".join(map(checks.describe_failure, failed)):
                error = history.FAILED_CHECKS + failures
                self.run.finish(status="failed", exit_code=4, error=error, **facts)
            else:
                confirm_lock()
                self.run.finish(status="succeeded", exit_code=0, **facts)
            page.update_headline(self.run)
            if not failures:
                self.journal.flush()
                self.history.publish(self.run)
        except BaseException as failure:
            self._record_failure(failure)
            raise
        finally:
            self.journal.try_flush()
        if failures:
            outcome = f"The run is kept in {self.folder.location}, and is not published."
            remedy = "To accept it, use `kmeans-dask promote`."
            raise ChecksFailedError(f"A check failed. {failures} {outcome} {remedy}")
        if self.labelled:
            self.labelled.forget_others()

    def _record_start(self, reason: str | None) -> None:
        """Write job.yaml, and record why the job runs, what it reads and which keys are unused."""
        job, manifest, journal = self.job, self.manifest, self.journal
        journal.notice(f"Running, because {reason}.")
        self._write_job({"path": "model.zarr"} if job.model.path else {"previous": "none"})
        n_files, version = len(manifest.files) or None, job.input.version
        self.run.record(input={"format": manifest.format, "n_files": n_files, "version": version})
        if job.date:
            journal.notice(f"$date is {job.date}.")
        if manifest.snapshot:
            journal.notice(f"Reading version {version} of the {manifest.format} table.")
        for message in unused_key_warnings(job, manifest):
            journal.warning(message)

    def _write_job(self, model_keys: dict[str, str]) -> None:
        """Write job.yaml. `model_keys` point it at the run's own copy of any model that it used."""
        self.folder.write("job.yaml", job_text(self.job.with_keys("model", **model_keys)))

    def _closing_facts(self) -> dict[str, Any]:
        journal = self.journal
        return {"finished": history.now(), "timings": journal.timings, "warnings": journal.warnings}

    def _confirm_input(self, cause: DataError | None) -> None:
        """Raise `InputChangedError`, from `cause`, if the input has changed during the run."""
        with contextlib.suppress(DataError):
            digest = load.input_digest(self.job, self.manifest.current(), self.journal)
            if digest == self.fingerprint.input:
                return
        problem = f"{self.manifest} changed during the run, so the run is not published"
        raise InputChangedError(f"{problem}. Try again when it is complete.") from cause

    def _work(self, client: Any) -> dict[str, Any]:
        """Run the stages: load, fit, label, evaluate, export and report. Return the `reads`."""
        job, folder, journal = self.job, self.folder, self.journal
        labels, home = folder.of("labels.zarr"), self.history.folder.location
        with computing(job.compute, journal, client):
            with journal.stage("load"):
                saved = fit.labelling_model(job)
                points = self._load(saved)
                excluded = load.open_excluded(job, self.manifest.format, points, convert_in=home)
            with points:  # The cache is freed before the export, which needs the memory.
                points.check_workers(folder.location)
                with journal.stage("fit"):
                    if saved:  # The run's copy is made before the job's `missing` is set.
                        saved.save(folder.of("model.zarr"))
                        reserve_memory(saved.set_params(missing=job.input.missing), points)
                    model = saved or self._fit(points)
                    results.export_model(model, folder.of("centers.parquet"))
                with journal.stage("label"):
                    found = results.label(job, model, points, excluded, labels)
                with journal.stage("evaluate"):
                    self._evaluate(model, points, found)
                if job.output.report:
                    scene = scene_of(model, points, random_state=job.seed)
                reads = results.count_reads(points)
            results.export(job, self.manifest, points, folder, journal)
        if job.output.report:
            with journal.stage("report"):
                maps = label_maps(labels) if points.source.is_raster else None
                page.write_report(self.run, journal, self.result.metrics, model, scene, maps)
        return reads

    def _load(self, saved: Any) -> Points:
        """Open the input, and check that its labels can be exported.

        `saved` is the model of `model.path`, or None if the job fits one. An incremental job also
        labels its new files here. Converted copies of earlier inputs are removed.
        """
        job, journal, home = self.job, self.journal, self.history.folder.location
        if job.output.incremental:
            points = self.labelled = load.open_new_files(job, self.manifest, saved, home, journal)
        else:
            points = open_input(job, journal, self.manifest, convert_in=home)
        remove_other_copies(home, keep=points.source.copy)
        journal.notice(f"Input: {points.n_rows:,} rows of {points.n_features} features.")
        if points.source.lies_ready and job.compute.spill not in ("auto", "none"):
            journal.notice("The input lies uncompressed in files, so compute.spill is not used.")
        if job.output.exported_name or job.input.id_column:
            check_export(results.for_export(job, points), job.output.exported_name)
        results.priority_of(job, points)
        if job.output.export in ("csv", "parquet") and not points.dataset.ids:
            journal.notice("The export's ids count rows from 0. For others, set input.id_column.")
        return points

    def _fit(self, points: Points) -> Any:
        """Fit the job's model, give it the previous run's cluster numbers, and save it."""
        job = self.job
        model, previous = fit.estimator_for(job), fit.previous_model(self.history, points)
        if previous:
            previous.save(self.folder.of("previous.zarr"))
            self._write_job({"previous": "previous.zarr"})
        self.choice = fit.choose(job, model, points)
        if job.model.init == "previous":
            fit.warm_start(model, previous, points)
        reserve_memory(model, points)
        self.result.resumed_from = fit.fit(model, points, self.checkpoints)
        self.comparison = checks.compare_with_previous(self.history, model, previous, points)
        model.save(self.folder.of("model.zarr"))
        return model

    def _evaluate(self, model: Any, points: Points, found: dict[str, Any]) -> None:
        """Apply the job's checks, and write metrics.json and the table of clusters.

        `found` holds the metrics that `results.label` returned. A failed check is recorded, and not
        raised.
        """
        comparison = self.comparison or checks.compare_with_fit(self.job, model, points)
        found.update(choice=self.choice, drift=comparison.drift, input_drift=comparison.inputs)
        metrics = checks.metrics_of(self.job, model, points, found)
        metrics["checks"] = checks.checks_of(self.job, metrics, comparison, self.published)
        self.result.set_metrics(metrics)
        self.folder.write_json("metrics.json", metrics)
        self.folder.write("clusters.csv", page.cluster_table(metrics))

    def _record_failure(self, error: BaseException) -> None:
        code, reason = describe(error)[0], str(error) or type(error).__name__
        status = "failed" if isinstance(error, Exception) and code < 128 else "interrupted"
        self.journal.record("ERROR", f"The run ended as {status}: {reason}")
        with contextlib.suppress(OSError):  # The disk may be what failed.
            if isinstance(error, InputChangedError):
                self.checkpoints.clear()
            else:
                self.checkpoints.flush()
        with contextlib.suppress(OSError):
            if self.run.status == "succeeded" and self.history.published_name() == self.folder.name:
                return  # The run was stopped just after it was published.
            self.run.record(status=status, exit_code=code, error=reason, **self._closing_facts())
            page.update_headline(self.run, may_create=self.job.output.report)


def plan(job: Job, force: bool, listener: Listener) -> dict[str, Any]:
    """Return what `--dry-run` reports: whether the job would run, and its size, memory and reads.

    With `force`, the job would run even if nothing has changed. Nothing is fitted or kept.
    """
    runs, compute = History(job), job.compute
    check_local_workers(compute)
    with compute.limited():
        manifest = load.list_input(job)
        for message in unused_key_warnings(job, manifest):
            listener.warning(message)
        fingerprint = Fingerprint.of(job, load.input_digest(job, manifest, listener))
        reason, home = runs.reason_to_run(fingerprint, force), runs.folder.location
        points = open_input(job, listener, manifest, convert_in=home, keep_copy=False)
        load.open_excluded(job, manifest.format, points)
        results.priority_of(job, points)
        if job.output.exported_name and job.output.export not in ("csv", "parquet"):
            # The check of a table's export is left out, because it would read all the ids.
            check_export(points, job.output.exported_name)
        model = fit.labelling_model(job) or fit.estimator_for(job)
        processes, threads, limit = processes_of(compute)
        if compute.is_remote:
            workers = f"{processes} one-thread worker(s), as compute.workers says"
            basis = f"The projection is for {workers}, with this machine's disk."
            listener.notice(f"{basis} The cluster is not asked.")
        projected = project_memory(model, points, threads=threads, limit=limit, processes=processes)
    return {
        "status": "planned",
        "action": "run" if reason else "skip",
        "reason": reason or "nothing has changed since the latest success",
        "n_rows": points.n_rows,
        "n_features": points.n_features,
        "shape": points.shape,
        "dtype": str(points.source.dtype),
        "blocks": math.prod(map(len, points.dataset.read_sizes())),
        "chunk_rows": points.chunk_rows,
        "data_bytes": points.nbytes,
        "least_memory": projected.least,
        "most_memory": projected.most,
        "cached_bytes": projected.cached,
        "spilled_bytes": projected.spilled,
        "least_reads": round(projected.least_reads, 2),
        "most_reads": round(projected.most_reads, 2),
        "job": job.model_dump(),
    }


def describe_plan(facts: dict[str, Any]) -> str:
    """Return the facts of `plan` as the resolved job and some comments, which is still a job."""
    grid = f" on a grid of shape {facts['shape']}" if len(facts["shape"]) > 1 else ""
    least, most = format_bytes(facts["least_memory"]), format_bytes(facts["most_memory"])
    cached, spilled = format_bytes(facts["cached_bytes"]), format_bytes(facts["spilled_bytes"])
    reads = " to ".join(f"{n:g}" for n in sorted({facts["least_reads"], facts["most_reads"]}))
    return (
        f"{job_text(Job.model_validate(facts['job']))}\n"
        f"# Data: {facts['n_rows']:,} rows{grid} × {facts['n_features']:,} features of "
        f"{facts['dtype']}, {format_bytes(facts['data_bytes'])} decoded.\n"
        f"# Chunks: up to {facts['chunk_rows']:,} rows each. Blocks to read: {facts['blocks']:,}.\n"
        f"# Projected memory per process: {least}, and up to {most} with caches.\n"
        f"# Projected reads of the input: {reads}. Cached: {cached}. Spilled: {spilled}.\n"
        f"# The job would {'run' if facts['action'] == 'run' else 'be skipped'}: {facts['reason']}."
    )
