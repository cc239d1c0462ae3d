"""The library's settings: Dask's configuration, which a job overrides for its own threads alone.

Dask's configuration belongs to the whole process. A job must not change it, because the process
may be an orchestrator or a notebook that runs other work at the same time.
"""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

#: The current thread's overrides, by their keys in Dask's configuration.
overrides: ContextVar[Mapping[str, Any]] = ContextVar("overrides", default=MappingProxyType({}))


def setting(key: str, default: Any = None) -> Any:
    """Return this thread's override of a key, or else its value in Dask's configuration."""
    import dask.config

    return overrides.get().get(key, dask.config.get(key, default))


@contextlib.contextmanager
def overridden(values: Mapping[str, Any]) -> Iterator[None]:
    """Override some settings for this thread, until the `with` block ends."""
    before = overrides.set({**overrides.get(), **values})
    try:
        yield
    finally:
        overrides.reset(before)


def thread_pool(n_threads: int) -> ThreadPoolExecutor:
    """Return a new pool whose threads have this thread's settings."""
    return ThreadPoolExecutor(n_threads, "kmeans-dask", overrides.set, (overrides.get(),))
