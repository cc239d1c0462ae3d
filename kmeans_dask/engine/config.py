"""The library's keys in Dask's configuration.

Where this call is running: as usual, inside a Dask worker's task, or after a fork.
"""

import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmeans_dask import defaults
from kmeans_dask.backends import BACKENDS, SPARSE_BACKENDS
from kmeans_dask.backends.interface import Backend
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import is_url, refuse_secrets
from kmeans_dask.io.source import Source


def current_backend(source: Source | None = None) -> Backend:
    """Return the configured backend for the rows of `source`, or for centres and samples."""
    name = dask.config.get("kmeans-dask.device", next(iter(BACKENDS)))
    is_sparse = source is not None and source.is_sparse
    backends, rows = (SPARSE_BACKENDS, " for sparse rows") if is_sparse else (BACKENDS, "")
    if name not in backends:
        raise SettingError(
            f"kmeans-dask.device must be one of {list(backends)}{rows}, not {name!r}."
        )
    return backends[name]


def configured_memory_limit() -> int | None:
    return _size("kmeans-dask.memory-limit") or None


class SpillSettings(NamedTuple):
    is_allowed: bool
    folder: str | None = None  #: None for each process's own.
    limit: int | None = None  #: In each process.


def spill() -> SpillSettings:
    where = dask.config.get("kmeans-dask.spill", defaults.SPILL)
    limit = _size("kmeans-dask.spill-limit")
    # Dask reads the word "none" in an environment variable as None.
    if where in (None, False, "none") or limit == 0:
        return SpillSettings(is_allowed=False)
    refuse_secrets(str(where))
    if not where or not isinstance(where, str | os.PathLike) or is_url(os.fspath(where)):
        raise SettingError(
            f"kmeans-dask.spill must be auto, none or a folder on each worker, not {where!r}."
        )
    folder = None if where == "auto" else str(Path(where).expanduser().absolute())
    return SpillSettings(True, folder, limit)


def _size(key: str) -> int | None:
    if (value := dask.config.get(key, None)) is None:
        return None
    try:
        n_bytes = parse_bytes(value)
    except (AttributeError, ValueError):
        n_bytes = -1
    if n_bytes < 0:
        raise SettingError(f"{key} must be a size such as 4GB, not {value!r}.")
    return n_bytes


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
    return configured_memory_limit() or (worker and worker.memory_manager.memory_limit) or None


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
