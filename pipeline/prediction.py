"""Labelling new data with a model that was saved earlier."""

import uuid
from typing import Any

import kmeans_dask
from kmeans_dask import Listener, Points
from kmeans_dask.errors import AbsentColumnError
from kmeans_dask.locations import absolute
from pipeline.compute import computing
from pipeline.config.limits import limited
from pipeline.config.loader import job_from
from pipeline.config.schema import Compute, Job
from pipeline.errors import JobError
from pipeline.runs.files import Folder
from pipeline.runs.history import find_run
from pipeline.steps.fit import saved_clusterer
from pipeline.steps.load import location_of, open_input


def label_with(
    model_path: str, data: str, out: str, scheduler: str, flags: dict[str, Any], listener: Listener
) -> int:
    with limited(Compute()):  # The command has no flags for limits.
        return _label(model_path, data, out, scheduler, flags, listener)


def _label(
    model_path: str, data: str, out: str, scheduler: str, flags: dict[str, Any], listener: Listener
) -> int:
    model_path, out = absolute(model_path), absolute(out)
    model = saved_clusterer(model_path)
    settings = {"path": absolute(data), "missing": model.missing} | flags
    job = job_from(
        {"input": settings, "model": {"path": model_path}, "compute": {"scheduler": scheduler}}
    )
    model.set_params(missing=job.input.missing)
    for source in (job.input.path, model_path):
        if f"{out}/".startswith(f"{source}/"):
            raise JobError(f"Writing {out} would change {source}. Write the labels elsewhere.")
    as_table = out.lower().endswith((".csv", ".parquet"))
    # Beside the output, which workers can reach.
    scratch = Folder(out.rpartition("/")[0]) / f".kmeans-dask-{uuid.uuid4().hex[:8]}.partial"
    try:
        if as_table:
            points, labels = _open_with_ids(job, scratch, listener), scratch.of("labels.zarr")
        else:
            points, labels = open_input(job, listener, convert_in=scratch.location), out
        with computing(job.compute, listener):
            kmeans_dask.write_labels(model, points, labels, distances=as_table)
        if as_table:
            rows = location_of(job, points)
            kmeans_dask.export_labels(labels, out, data=rows, id_column=job.input.id_column)
    finally:
        Folder(out.rpartition("/")[0]).remove(scratch.name)
    return points.n_rows


def _open_with_ids(job: Job, scratch: Folder, listener: Listener) -> Points:
    """A table keeps the id column of the run that made the model, if it has that column."""
    run = find_run(str(job.model.path))
    name = run and run.manifest.get("id_column")
    if name and kmeans_dask.format_of(job.input.path).is_table and not job.input.id_column:
        settings = job.input.model_copy(update={"id_column": name})
        try:
            with_ids = job.model_copy(update={"input": settings})
            return open_input(with_ids, listener, convert_in=scratch.location)
        except AbsentColumnError as error:
            if error.name != name:
                raise
    if not job.input.id_column:
        listener.notice("Unless the data carries ids, they count rows from 0. See --id-column.")
    return open_input(job, listener, convert_in=scratch.location)
