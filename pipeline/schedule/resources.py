"""What a job's pod should ask Kubernetes for, from the memory plan."""

import math
from typing import Any

from dask.utils import parse_bytes

from kmeans_dask import Listener
from kmeans_dask.errors import DataError
from pipeline.compute import processes_of
from pipeline.config.schema import Job
from pipeline.planning import plan

#: The plan keeps its caches to a share of the limit, and the input will grow.
_HEADROOM = 1.5


def resources_of(job: Job, listener: Listener) -> dict[str, Any]:
    """Limits equal requests, since the job takes its threads and its caches' size from them."""
    n_processes, threads, _ = processes_of(job.compute)
    is_local = job.compute.scheduler == "local"
    amounts = {
        "cpu": str(n_processes * threads if job.compute.scheduler == "threads" or is_local else 1)
    }
    if each := _bytes_per_process(job, listener):
        in_the_pod = 1 + n_processes * is_local
        amounts["memory"] = f"{math.ceil(each * in_the_pod / 2**20)}Mi"
    return {"requests": amounts, "limits": dict(amounts)}


def _bytes_per_process(job: Job, listener: Listener) -> float | None:
    if job.compute.memory_limit:
        return parse_bytes(job.compute.memory_limit)
    try:
        return _HEADROOM * plan(job, force=False, listener=listener)["most_memory"]
    except DataError as error:
        listener.warning(f"The pod asks for no memory. Set compute.memory_limit, since: {error}")
        return None
