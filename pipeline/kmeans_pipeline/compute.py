"""Provides the threads or the Dask cluster that a job's `compute` section asks for."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmeans_dask import Listener, available_memory
from kmeans_dask.errors import ClusterUnavailableError
from kmeans_dask.progress import track
from kmeans_dask.settings import overridden, setting
from kmeans_pipeline.config.schema import ComputeSection
from kmeans_pipeline.errors import JobError

#: The most local workers per core. Workers that wait for a remote store gain from sharing a core,
#: but more than this many only queue for it.
_WORKERS_PER_CORE = 8
#: This many local workers are always allowed, because they start in time even on one core.
_ALWAYS_ALLOWED_WORKERS = 16


def processes_of(settings: ComputeSection) -> tuple[int, int, int | None]:
    """Return how many processes a job asks for, and the threads and bytes of memory of each one.

    No cluster is contacted. Each worker of a remote cluster is assumed to have one thread.
    """
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    if settings.is_remote:
        return settings.workers or 1, 1, limit
    n_workers = settings.workers or CPU_COUNT
    if settings.scheduler == "threads":
        return 1, n_workers, limit
    return n_workers, 1, limit or available_memory() // n_workers


def check_local_workers(settings: ComputeSection) -> None:
    """Raise JobError if the job asks for more local workers than this machine can run.

    The schema cannot check this, because a job may be read on one machine and run on another.
    """
    max_workers = max(_ALWAYS_ALLOWED_WORKERS, _WORKERS_PER_CORE * CPU_COUNT)
    if settings.scheduler == "local" and (settings.workers or 0) > max_workers:
        raise JobError(
            f"compute.workers is {settings.workers}, but this machine has {CPU_COUNT} cores and "
            f"runs at most {max_workers} local workers. Lower it, or leave it out for one per core."
        )


@contextlib.contextmanager
def computing(settings: ComputeSection, listener: Listener, client: Any = None) -> Iterator[None]:
    """Run the library calls in the `with` block on the job's threads or Dask cluster.

    A caller's own `client` takes the place of those.
    """
    with contextlib.ExitStack() as stack:
        if client is None and (settings.is_remote or settings.scheduler == "local"):
            client = _connect(stack, settings)
        elif client is not None and not settings.is_remote:  # `workers` counts local ones.
            settings = settings.model_copy(update={"workers": None})
        if client is not None:
            _wait_for_workers(stack, client, settings)
            try:
                dashboard = f"Its dashboard, which needs Bokeh there, is at {client.dashboard_link}"
            except KeyError:
                dashboard = "It has no dashboard."
            where = client.scheduler.address
            listener.notice(f"Running on the Dask cluster at {where}. {dashboard}")
        n_threads = None if client else settings.workers
        with overridden({"scheduler": client or "threads", "num_workers": n_threads}):
            yield


def _connect(stack: contextlib.ExitStack, settings: ComputeSection) -> Any:
    """Start the job's cluster if it has its own, and return a client. Both close with `stack`."""
    from distributed import Client  # The import sets the log levels, so it must come first.

    from kmeans_pipeline import clusters

    # Dask's logs repeat our own errors, with long tracebacks. Only the command may hide them.
    if is_quiet := setting("hide-dask-logs"):
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
    address: Any = settings.scheduler
    if settings.cluster:
        address = clusters.start_remote(stack, settings)
    elif address == "local":
        if is_quiet:  # Local workers read this setting when they start.
            stack.enter_context(dask.config.set({"logging.distributed": "critical"}))
        n, _, limit = processes_of(settings)
        address = clusters.start_local(stack, settings, is_quiet, n_workers=n, memory_limit=limit)
    try:
        client = Client(address, timeout=settings.timeout, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise ClusterUnavailableError(
            f"Cannot reach a Dask scheduler at {getattr(address, 'scheduler_address', address)} "
            f"within {settings.timeout:g} s ({error}). Check compute.scheduler, and try again."
        ) from error

    @stack.callback
    def close_client() -> None:
        with contextlib.suppress(OSError):  # The scheduler may have stopped already.
            client.close(timeout=2)

    return client


def _wait_for_workers(stack: contextlib.ExitStack, client: Any, settings: ComputeSection) -> None:
    """Wait for `compute.workers` workers, and ask an adaptive cluster to keep them.

    The request ends with `stack` or with this process. Until then the scheduler is never idle.
    """
    from kmeans_dask.engine.workers import Demand

    if getattr(client, "status", None) != "running" or client.asynchronous:
        raise JobError("`client` should be an open distributed.Client that is not asynchronous.")
    n_wanted, demand = settings.workers or 1, Demand(client)
    stack.callback(demand.release)
    try:
        with track(f"Waiting for {n_wanted} worker{'s' * (n_wanted > 1)}"):
            for n in sorted({1, n_wanted}):  # The first worker shows how many threads each has.
                threads = client.nthreads().values()
                demand.raise_to(n * max(threads, default=1) if len(threads) < n else 1)
                client.wait_for_workers(n, timeout=settings.timeout)
    except (TimeoutError, OSError) as error:
        shortage = "no workers" if n == 1 else f"fewer than {n} workers"
        remedy = "Read their logs, or raise compute.timeout" if settings.cluster else "Start more"
        raise ClusterUnavailableError(
            f"The Dask scheduler at {client.scheduler.address} had {shortage} after "
            f"{settings.timeout:g} s. {remedy}, and try again."
        ) from error
