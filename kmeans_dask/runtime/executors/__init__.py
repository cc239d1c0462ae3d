"""Executors run passes over one input, and own its caches."""

import sys

from dask.base import get_scheduler

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.runtime import settings
from kmeans_dask.runtime.executors.base import Executor
from kmeans_dask.runtime.executors.threads import ThreadExecutor, local_threads


def executor_for(dataset: Dataset) -> Executor:
    """On Dask's current scheduler."""
    device, get = settings.current_device(), get_scheduler()
    client = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        from kmeans_dask.runtime.executors.cluster import ClusterExecutor

        return ClusterExecutor(dataset, device, client)
    return ThreadExecutor(dataset, device, local_threads(), get)
