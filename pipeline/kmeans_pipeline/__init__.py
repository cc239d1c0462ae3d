"""The `kmeans-dask` command, and `run_job`: they run k-means jobs and keep their results."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kmeans_pipeline.runner import run_job

__all__ = ["run_job"]


def __getattr__(name: str) -> Any:
    """Import `run_job` on first use, so that the command's `--help` need not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kmeans_pipeline.runner import run_job

    return run_job
