"""Labelling new data with a model that was saved earlier."""

import logging
import uuid
from typing import Any

import kmeans_dask
from kmeans_dask.errors import AbsentColumnError
from kmeans_dask.locations import absolute, is_table
from pipeline.compute import computing
from pipeline.config.loader import job_from
from pipeline.config.schema import Job
from pipeline.errors import JobError
from pipeline.runs.files import Folder
from pipeline.runs.history import find_model, find_run
from pipeline.steps.load import open_input, store_for

log = logging.getLogger("kmeans_dask")


def label_with(model_path: str, data: str, out: str, scheduler: str, flags: dict[str, Any]) -> int:
    model_path, out = absolute(model_path), absolute(out)
    model = kmeans_dask.load_model(find_model(model_path))
    if not hasattr(model, "predict"):
        raise JobError(f"{model_path} holds features, and no clusters. Give a clustering model.")
    settings = {"path": absolute(data), "missing": model.missing} | flags
    job = job_from(
        {"input": settings, "model": {"path": model_path}, "compute": {"scheduler": scheduler}}
    )
    for source in (job.input.path, model_path):
        if f"{out}/".startswith(f"{source}/"):
            raise JobError(f"Writing {out} would change {source}. Write the labels elsewhere.")
    as_table = out.lower().endswith((".csv", ".parquet"))
    # Beside the output, which workers can reach.
    scratch = Folder(out.rpartition("/")[0]) / f".kmeans-dask-{uuid.uuid4().hex[:8]}.partial"
    try:
        store = _store_with_ids(job, scratch) if as_table else store_for(job, scratch)
        points, labels = open_input(job, store), scratch.of("labels.zarr") if as_table else out
        with computing(job.compute):
            kmeans_dask.write_labels(model, points, labels, distances=as_table)
        if as_table:
            kmeans_dask.export_labels(labels, out, data=store, id_column=job.input.id_column)
    finally:
        Folder(out.rpartition("/")[0]).remove(scratch.name)
    return points.n_rows


def _store_with_ids(job: Job, scratch: Folder) -> str | None:
    """A table keeps the id column of the run that made the model, if it has that column."""
    run = find_run(str(job.model.path))
    name = run and run.manifest.get("id_column")
    if name and is_table(job.input.path) and not job.input.id_column:
        settings = job.input.model_copy(update={"id_column": name})
        try:
            return store_for(job.model_copy(update={"input": settings}), scratch)
        except AbsentColumnError as error:
            if error.name != name:
                raise
    if not job.input.id_column:
        log.info("Unless the data carries ids, they count rows from 0. See --id-column.")
    return store_for(job, scratch)
