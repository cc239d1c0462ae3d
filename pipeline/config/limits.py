"""A job's limits on time, memory, disk and processes, applied to this machine."""

import contextlib
from collections.abc import Iterator

import dask
from dask.system import CPU_COUNT

from pipeline.config.schema import Compute
from pipeline.errors import JobError

#: Workers that wait for a remote store gain from sharing a core. Past this they only queue for it.
_WORKERS_PER_CORE = 8
#: So many start in time even on one core.
_ALWAYS_ALLOWED = 16


@contextlib.contextmanager
def limited(settings: Compute) -> Iterator[None]:
    """All that the library does inside the block keeps to them."""
    _check_local_workers(settings)
    limits: dict[str, object] = {"kmeans-dask.timeout": settings.timeout}
    if "spill" in settings.model_fields_set:
        limits["kmeans-dask.spill"] = settings.spill
    if settings.spill_limit:
        limits["kmeans-dask.spill-limit"] = settings.spill_limit
    if settings.memory_limit:
        limits["kmeans-dask.memory-limit"] = settings.memory_limit
    with dask.config.set(limits):
        yield


def _check_local_workers(settings: Compute) -> None:
    """The schema cannot, since a job may be read on one machine and run on another."""
    most = max(_ALWAYS_ALLOWED, _WORKERS_PER_CORE * CPU_COUNT)
    if settings.scheduler == "local" and (settings.workers or 0) > most:
        raise JobError(
            f"compute.workers is {settings.workers}, but this machine has {CPU_COUNT} cores and "
            f"can run at most {most} local workers. Lower it, or leave it out for one per core."
        )
