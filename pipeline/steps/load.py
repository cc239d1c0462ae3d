"""Opening a job's input. Tables are converted to Zarr first."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import kmeans_dask
from kmeans_dask import Points
from kmeans_dask.locations import expand, is_path, is_table
from pipeline.config.schema import DIALECT, Job
from pipeline.runs.files import Folder
from pipeline.runs.fingerprint import short_digest
from pipeline.runs.history import find_model

log = logging.getLogger("kmeans_dask")
_CONVERTED = re.compile(r"\.?input-[0-9a-f]{12}\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?")


def input_digest(job: Job) -> str:
    """It covers all that the job reads, and reads no rows unless the job asks for `content`."""
    path, content = job.input.path, job.input.fingerprint == "content"
    models = [job.model.path] if job.model.path else []
    models += [job.model.previous] if job.model.previous not in ("latest", "none") else []
    others = list(map(find_model, models))
    if is_table(path):
        others += [*expand(path), *(name for name in _companions(job).values() if is_path(name))]
        return kmeans_dask.fingerprint_files(others, content)
    others += [f"{path}/{name}" for name in (job.input.id_column, "ids") if name]
    points = open_input(job, path)
    return kmeans_dask.fingerprint_files(others, content, points.fingerprint(content))


def _companions(job: Job) -> dict[str, str]:
    named = {"weights": job.input.weights, "reference": job.evaluate.reference}
    return {role: name for role, name in named.items() if name}


def columns_for(job: Job) -> Sequence[str] | None:
    """The job's columns, or else those of the saved model that it labels with."""
    if job.input.columns or not job.model.path:
        return job.input.columns
    model = kmeans_dask.load_model(find_model(job.model.path))
    return list(getattr(model, "feature_names_in_", ())) or None


def conversion_of(job: Job) -> dict[str, Any]:
    """The arguments of `ingest`."""
    settings = job.input.model_dump(include={*DIALECT, "id_column"}, exclude_none=True)
    in_table = {role: name for role, name in _companions(job).items() if not is_path(name)}
    return settings | in_table | {"columns": columns_for(job)}


def store_for(job: Job, folder: Folder, convert: bool = True) -> str | None:
    """Where the job's rows are as an array. A table's copy in `folder` is kept while it is true."""
    if not is_table(job.input.path):
        return job.input.path
    files, settings = expand(job.input.path), conversion_of(job)
    digest = kmeans_dask.fingerprint_files(files, job.input.fingerprint == "content")
    name = f"input-{short_digest([digest, settings, kmeans_dask.__version__])}.zarr"
    if "kmeans_dask" in (folder / name).read_json("zarr.json").get("attributes", {}):
        log.info("The table has not changed since it was converted.")
    elif not convert:
        return None
    else:
        for stale in filter(_CONVERTED.fullmatch, folder.names()):
            folder.remove(stale)
        kmeans_dask.ingest(files, folder.of(name), **settings)
    return folder.of(name)


def open_input(job: Job, store: str | None) -> Points:
    settings, table = job.input, is_table(job.input.path)
    points = kmeans_dask.open_points(
        store,
        array=settings.array,
        feature_dim=settings.feature_dim,
        columns=None if table else columns_for(job),
        positional=not settings.columns,
        missing=settings.missing,
        absent_chunks=settings.absent_chunks,
        chunk_rows=None if settings.chunk_rows == "auto" else settings.chunk_rows,
        **_companions(job),
    )
    if table:
        points.source.name = f"{settings.path} (counting its rows from 0)"
    return points
