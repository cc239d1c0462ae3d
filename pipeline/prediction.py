"""Labelling new data with a model that was saved earlier."""

from typing import Any

import kmeans_dask
from kmeans_dask.locations import absolute
from pipeline.compute import computing
from pipeline.config.loader import job_from
from pipeline.errors import JobError
from pipeline.runs.history import find_model
from pipeline.steps.load import open_input


def label_with(model_path: str, data: str, out: str, scheduler: str, flags: dict[str, Any]) -> int:
    model = kmeans_dask.load_model(find_model(model_path))
    given = {name: value for name, value in flags.items() if value is not None}
    settings = {"path": absolute(data), "missing": model.missing} | given
    job = job_from({"input": settings, "compute": {"scheduler": scheduler}})
    for source in (job.input.path, absolute(model_path)):
        if f"{absolute(out)}/".startswith(f"{source}/"):
            raise JobError(f"{out} lies inside {source}. Write the labels elsewhere.")
    points = open_input(job)
    with computing(job.compute):
        kmeans_dask.write_labels(model, points, out)
    return points.n_rows
