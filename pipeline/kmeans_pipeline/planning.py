"""The `--dry-run` of a job: whether it would run, and its projected memory and scans."""

import math
from typing import Any

from dask.utils import format_bytes

from kmeans_dask import Listener, check_export, project_memory
from kmeans_pipeline.compute import check_local_workers, processes_of
from kmeans_pipeline.config.loader import job_text, unused_key_warnings
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.runs.history import Fingerprint, History
from kmeans_pipeline.stages import fit, load, results


def plan(job: Job, force: bool, listener: Listener) -> dict[str, Any]:
    """Return what `--dry-run` reports: whether the job would run, and its size, memory and reads.

    With `force`, the job would run even if nothing has changed. Nothing is fitted or kept.
    """
    history, compute = History(job), job.compute
    check_local_workers(compute)
    with compute.limited():
        manifest = load.list_input(job)
        for message in unused_key_warnings(job, manifest):
            listener.warning(message)
        fingerprint = Fingerprint.of(job, load.input_digest(job, manifest, listener))
        reason, home = history.reason_to_run(fingerprint, force), history.folder.location
        points = load.open_input(job, listener, manifest, convert_in=home, keep_copy=False)
        load.open_excluded(job, manifest, points)
        results.priority_of(job, points)
        if job.output.exported_name and job.output.export not in ("csv", "parquet"):
            # The check of a table's export is left out, because it would read all the ids.
            check_export(points, job.output.exported_name)
        model = fit.labelling_model(job) or fit.estimator_for(job)
        processes, threads, limit = processes_of(compute)
        if compute.is_remote:
            listener.notice(
                f"The projection is for {processes} one-thread worker(s), as compute.workers says, "
                "with this machine's disk. The cluster is not asked."
            )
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
