"""Labelling new data with a model that was saved earlier."""

import uuid
from typing import Any

import kmeans_dask
from kmeans_dask.locations import absolute
from pipeline.compute import computing
from pipeline.config.loader import job_from
from pipeline.errors import JobError
from pipeline.runs.files import Folder
from pipeline.runs.history import find_model
from pipeline.steps.load import open_input, store_for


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
            raise JobError(f"{out} lies inside {source}. Write the labels elsewhere.")
    as_table = out.lower().endswith((".csv", ".parquet"))
    # Beside the output, which workers can reach.
    scratch = Folder(out.rpartition("/")[0]) / f".kmeans-dask-{uuid.uuid4().hex[:8]}.partial"
    try:
        store = store_for(job, scratch)
        points, labels = open_input(job, store), scratch.of("labels.zarr") if as_table else out
        with computing(job.compute):
            kmeans_dask.write_labels(model, points, labels, distances=as_table)
        if as_table:
            kmeans_dask.export_labels(labels, out, data=store, id_column=job.input.id_column)
    finally:
        Folder(out.rpartition("/")[0]).remove(scratch.name)
    return points.n_rows
