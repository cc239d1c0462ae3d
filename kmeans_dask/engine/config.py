"""The environment of the current process: Dask's configuration, and its client or worker.

The library's settings are the keys `kmeans-dask.*` in Dask's configuration. The threads, memory
and scheduler to use also depend on where a call is made: in an ordinary process, inside a task on a
Dask worker, or in a forked child. A `WorkerLocal` is an object with one copy in each process.
"""

import contextlib
import os
import sys
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from threadpoolctl import threadpool_limits

from kmeans_dask import defaults
from kmeans_dask.backends import DEVICES, Backend, backend_named
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import is_url, refuse_secrets
from kmeans_dask.io.source import Source
from kmeans_dask.settings import overrides, setting


def current_backend(source: Source | None = None) -> Backend:
    """Return the backend that the setting `kmeans-dask.device` names.

    It accepts the kind of rows that `source` has. Without a `source`, it is for NumPy arrays, such
    as centres.
    """
    return backend_named(setting("kmeans-dask.device", DEVICES[0]), source)


def configured_memory_limit() -> int | None:
    """Return the setting `kmeans-dask.memory-limit` in bytes, or None if it is not set."""
    return _size("kmeans-dask.memory-limit") or None


class SpillSettings(NamedTuple):
    """Whether and where rows that do not fit in memory may be written to disk."""

    is_allowed: bool
    folder: str | None = None  #: None means each process's `local_folder`.
    limit: int | None = None  #: The most bytes that each process may spill.


def spill() -> SpillSettings:
    """Check and return the settings `kmeans-dask.spill` and `kmeans-dask.spill-limit`."""
    where = setting("kmeans-dask.spill", defaults.SPILL)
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
    """Return the size that Dask's configuration has under `key`, in bytes, or None if unset.

    Raise `SettingError` unless the value is a size, such as "4GB".
    """
    if (value := setting(key)) is None:
        return None
    with contextlib.suppress(AttributeError, ValueError):
        if (n_bytes := parse_bytes(value)) >= 0:
            return n_bytes
    raise SettingError(f"{key} must be a size such as 4GB, not {value!r}.")


#: Dask clients that a fork copied. They cannot be used: their threads stayed in the parent process.
_inherited_clients: weakref.WeakSet[Any] = weakref.WeakSet()


def _worker() -> Any:
    """Return the Dask worker whose task is making this call, or None."""
    with contextlib.suppress(KeyError, ValueError):  # No `distributed` is loaded, or no task runs.
        return sys.modules["distributed"].get_worker()
    return None


def _client() -> Any:
    """Return the Dask client that is the current scheduler, or None.

    Inside a task it is None, unless a job has named its own client.
    """
    if scheduler := overrides.get().get("scheduler"):
        return None if scheduler == "threads" else scheduler
    if "distributed" not in sys.modules or _worker():
        return None
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def usable_client() -> Any:
    """Return the open Dask client, or None if there is none or waiting for it could deadlock.

    A task must not wait for the cluster, because it holds a thread that the other tasks may need.
    """
    return None if (client := _client()) in _inherited_clients else client


def local_scheduler() -> Callable[..., Any] | None:
    """Return the `get` function of Dask's configured scheduler, unless that is a cluster."""
    # Asked about no configured scheduler, or about threads, Dask would import `distributed`.
    if setting("scheduler") in (None, "threads") or _worker() or _client():
        return None
    return get_scheduler()


def threads() -> int:
    """Return the number of threads to use: Dask's `num_workers`, or else the number of CPUs.

    Inside a task on a Dask worker it is 1, because the other threads belong to other tasks. A job
    may ask for more.
    """
    usual = 1 if _worker() else dask.config.get("num_workers", None) or CPU_COUNT
    return overrides.get().get("num_workers") or usual


#: The thread limit applies to the whole process, so two fits at once could undo each other's limit.
_LAPACK_LOCK = threading.Lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Run LAPACK on one thread, because the last bits of its results depend on its thread count."""
    with _LAPACK_LOCK, threadpool_limits(1):
        yield


def memory_limit() -> int | None:
    """Return this process's memory limit: the configured one, or else its Dask worker's."""
    worker = _worker()
    return configured_memory_limit() or (worker and worker.memory_manager.memory_limit) or None


def least_memory_limit() -> int | None:
    """Return the lowest memory limit of any process that might compute a lazy result."""
    client = usable_client()
    workers = client.scheduler_info(n_workers=-1)["workers"].values() if client else ()
    return min(filter(None, [memory_limit(), *(w["memory_limit"] for w in workers)]), default=None)


def local_folder() -> str:
    """Return the folder for temporary files that only this process uses."""
    if worker := _worker():
        return worker.local_directory
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


def _after_fork() -> None:
    """Make a forked child stop using the parent's thread pools and Dask client."""
    # Lazy results run on Dask's pools, which would wait for threads that no longer exist.
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    if (client := _client()) is not None:
        _inherited_clients.add(client)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


_registry_lock = threading.RLock()
_registry: "weakref.WeakValueDictionary[str, WorkerLocal]" = weakref.WeakValueDictionary()


class WorkerLocal(ABC):
    """An object with caches, of which each process has one copy however often it is sent there.

    Only the arguments of its constructor are pickled. Unpickling returns the copy that the process
    already has under that name, or else a new one with empty caches.
    """

    def __init__(self, executor_id: str, name: str, *arguments: Any) -> None:
        """Register the object in this process under the unique `name`. A subclass calls this last.

        `executor_id` identifies the executor that owns it. Another process builds its copy by
        calling the subclass with `name` and `arguments`.
        """
        self.executor_id = executor_id
        self.name = name
        self._arguments = arguments
        _registry[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_or_create, (type(self), self.name, *self._arguments)

    @abstractmethod
    def close(self) -> None:
        """Free the object's caches permanently."""

    @classmethod
    def instances(cls, executor_id: str | None = None) -> list[Self]:
        """Return this process's objects of this class: all of them, or those of one executor."""
        alive = (reference() for reference in _registry.valuerefs())
        return [o for o in alive if isinstance(o, cls) and executor_id in (None, o.executor_id)]


def _find_or_create(kind: Callable[..., WorkerLocal], name: str, *arguments: Any) -> WorkerLocal:
    with _registry_lock:
        return _registry.get(name) or kind(name, *arguments)


def close_worker_locals(executor_id: str) -> None:
    """Free the partitions and spill files that one executor has in this process."""
    for instance in WorkerLocal.instances(executor_id):
        instance.close()
