"""Opening a job's input."""

from kmeans_dask import Points, open_points
from pipeline.config.schema import Job


def open_input(job: Job) -> Points:
    settings = job.input
    return open_points(
        settings.path,
        array=settings.array,
        weights=settings.weights,
        missing=settings.missing,
        chunk_rows=None if settings.chunk_rows == "auto" else settings.chunk_rows,
    )
