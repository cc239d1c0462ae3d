"""Where this call is running: as usual, inside a Dask worker's task, or after a fork."""

import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from kmeans_dask.runtime import settings

#: Those that a fork copied. Their threads stayed behind in the parent.
_inherited_clients: weakref.WeakSet[Any] = weakref.WeakSet()


def _worker() -> Any:
    """The Dask worker whose task we are in, if any."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].get_worker()
    except ValueError:
        return None


def _client() -> Any:
    if "distributed" not in sys.modules or _worker():
        return None
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def usable_client() -> Any:
    """None in a task, which holds a thread that the tasks it waited for might need."""
    client = _client()
    return None if client is None or client in _inherited_clients else client


def local_scheduler() -> Callable[..., Any] | None:
    """One that Dask was told to use, other than a cluster."""
    return None if _worker() or _client() else get_scheduler()


def threads() -> int:
    """A worker's other threads belong to other tasks."""
    return 1 if _worker() else dask.config.get("num_workers", None) or CPU_COUNT


def memory_limit() -> int | None:
    worker = _worker()
    return settings.memory_limit() or (worker and worker.memory_manager.memory_limit) or None


def least_memory_limit() -> int | None:
    """For a lazy result, which may be computed on the cluster that is open."""
    client = usable_client()
    workers = client.scheduler_info()["workers"].values() if client else ()
    return min(filter(None, [memory_limit(), *(w["memory_limit"] for w in workers)]), default=None)


def local_folder() -> str:
    """For files that this process alone uses."""
    if worker := _worker():
        return worker.local_directory
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


def _after_fork() -> None:
    # Lazy results run on Dask's pools, which would wait for threads that no longer exist.
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    if (client := _client()) is not None:
        _inherited_clients.add(client)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
