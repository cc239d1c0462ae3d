"""Executors run passes over one input, and own its caches."""

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.runtime import settings, surroundings
from kmeans_dask.runtime.executors.base import Executor
from kmeans_dask.runtime.executors.threads import ThreadExecutor


def executor_for(dataset: Dataset) -> Executor:
    """On Dask's current scheduler, unless waiting for that could never end."""
    device = settings.current_device(dataset.rows.is_sparse)
    if client := surroundings.usable_client():
        from kmeans_dask.runtime.executors.cluster import ClusterExecutor

        return ClusterExecutor(dataset, device, client)
    return ThreadExecutor(dataset, device, surroundings.threads(), surroundings.local_scheduler())
