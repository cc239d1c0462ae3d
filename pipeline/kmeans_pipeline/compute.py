"""Applies a job's `compute` section: its limits, and the threads or Dask cluster that it uses."""

import contextlib
import logging
import multiprocessing
from collections.abc import Iterator
from typing import Any, NamedTuple

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmeans_dask import Listener, available_memory
from kmeans_dask.errors import ClusterUnavailableError
from kmeans_dask.progress import track
from kmeans_pipeline.config.schema import ComputeSection
from kmeans_pipeline.errors import JobError

#: The most local workers per core. Workers that wait for a remote store gain from sharing a core,
#: but more than this many only queue for it.
_WORKERS_PER_CORE = 8
#: This many local workers are always allowed, because they start in time even on one core.
_ALWAYS_ALLOWED_WORKERS = 16
#: The shortest time limit for a local worker to start. It takes some seconds to import its
#: libraries, and longer on a busy machine.
_MIN_START_SECONDS = 30
_LOOPBACK = "127.0.0.1"


class Processes(NamedTuple):
    """The processes that do a job's work, with the threads and bytes of memory of each one."""

    n_processes: int
    threads_each: int
    memory_limit: int | None


def processes_of(settings: ComputeSection) -> Processes:
    """Return the processes that a job asks for, without contacting a cluster.

    Each worker of a remote cluster is assumed to have one thread.
    """
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    if settings.scheduler == "threads":
        return Processes(1, settings.workers or CPU_COUNT, limit)
    if settings.scheduler != "local":
        return Processes(settings.workers or 1, 1, limit)
    n_workers = settings.workers or CPU_COUNT
    return Processes(n_workers, 1, limit or available_memory() // n_workers)


@contextlib.contextmanager
def limited(settings: ComputeSection) -> Iterator[None]:
    """Apply the job's limits on time, memory and disk to all library calls in the `with` block."""
    # The schema cannot check this, because a job may be read on one machine and run on another.
    max_workers = max(_ALWAYS_ALLOWED_WORKERS, _WORKERS_PER_CORE * CPU_COUNT)
    if settings.scheduler == "local" and (settings.workers or 0) > max_workers:
        raise JobError(
            f"compute.workers is {settings.workers}, but this machine has {CPU_COUNT} cores and "
            f"runs at most {max_workers} local workers. Lower it, or leave it out for one per core."
        )
    limits: dict[str, object] = {"kmeans-dask.timeout": settings.timeout}
    if "spill" in settings.model_fields_set:
        limits["kmeans-dask.spill"] = settings.spill
    if settings.spill_limit:
        limits["kmeans-dask.spill-limit"] = settings.spill_limit
    if settings.memory_limit:
        limits["kmeans-dask.memory-limit"] = settings.memory_limit
    with dask.config.set(limits):
        yield


@contextlib.contextmanager
def computing(settings: ComputeSection, listener: Listener) -> Iterator[None]:
    """Run the library calls in the `with` block on the job's threads or Dask cluster."""
    with contextlib.ExitStack() as stack:
        if settings.scheduler == "threads":
            n_threads = processes_of(settings).threads_each
            stack.enter_context(dask.config.set(scheduler="threads", num_workers=n_threads))
        else:
            if not logging.getLogger("kmeans_dask").isEnabledFor(logging.DEBUG):
                _silence_dask(stack)
            is_local = settings.scheduler == "local"
            address = _start_local_cluster(stack, settings) if is_local else settings.scheduler
            client = _connect(stack, address, settings)
            try:
                dashboard = f"Its dashboard, which needs Bokeh there, is at {client.dashboard_link}"
            except KeyError:
                dashboard = "It has no dashboard."
            where = client.scheduler.address
            listener.notice(f"Running on the Dask cluster at {where}. {dashboard}")
        yield


def _silence_dask(stack: contextlib.ExitStack) -> None:
    """Hide Dask's logs until `stack` closes. They repeat our own errors, with long tracebacks."""
    import distributed  # noqa: F401  The import sets the log levels, so it must come first.

    for logger in map(logging.getLogger, ("distributed", "distributed.client")):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
    # Local workers read this setting when they start.
    stack.enter_context(dask.config.set({"logging.distributed": "critical"}))


@track("Starting the workers")
def _start_local_cluster(stack: contextlib.ExitStack, settings: ComputeSection) -> Any:
    """Start and return a Dask cluster on this machine. It stops when `stack` closes."""
    from distributed import LocalCluster

    earlier_children = set(multiprocessing.active_children())

    @stack.callback
    def kill_remaining_workers() -> None:
        """Kill workers that ignored the request to stop. Python would wait for them at its exit."""
        for worker in set(multiprocessing.active_children()) - earlier_children:
            worker.kill()

    n_workers, n_threads, memory_limit = processes_of(settings)
    try:
        cluster = LocalCluster(
            n_workers=n_workers,
            threads_per_worker=n_threads,
            memory_limit=memory_limit,
            # Without this limit, Dask waits for ever for a worker that never reports.
            death_timeout=max(settings.timeout, _MIN_START_SECONDS),
            host=_LOOPBACK,
            # By default, Dask serves its dashboard on every network interface.
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
            silence_logs=logging.CRITICAL,
        )
    except (RuntimeError, OSError, AssertionError) as error:  # Dask raises any of the three.
        raise ClusterUnavailableError(
            f"A local worker did not start ({error!r}). Try again, or raise compute.timeout."
        ) from error
    return stack.enter_context(cluster)


def _connect(stack: contextlib.ExitStack, address: Any, settings: ComputeSection) -> Any:
    """Return a Dask client once the cluster has enough workers. It closes when `stack` does."""
    from distributed import Client

    try:
        client = Client(address, timeout=settings.timeout)
    except (OSError, TypeError, ValueError) as error:
        raise ClusterUnavailableError(
            f"Cannot reach a Dask scheduler at {settings.scheduler} within {settings.timeout:g} s "
            f"({error}). Check compute.scheduler, and try again."
        ) from error

    @stack.callback
    def close_client() -> None:
        with contextlib.suppress(OSError):  # The scheduler may have stopped already.
            client.close(timeout=2)

    n_wanted = settings.workers or 1
    # An adaptive cluster starts workers only for waiting tasks, so submit some trivial ones.
    placeholders = client.map(abs, range(n_wanted), pure=False)
    try:
        with track(f"Waiting for {n_wanted} worker{'s' * (n_wanted > 1)}"):
            client.wait_for_workers(n_wanted, timeout=settings.timeout)
    except (TimeoutError, OSError) as error:
        shortage = "no workers" if n_wanted == 1 else f"fewer than {n_wanted} workers"
        raise ClusterUnavailableError(
            f"The Dask scheduler at {settings.scheduler} had {shortage} after "
            f"{settings.timeout:g} s. Start more workers, and try again."
        ) from error
    finally:
        for future in placeholders:
            future.release()
    return client
