"""A job's limits on time, memory, disk and processes, applied to this machine.

Where a job's work runs: threads, a Dask cluster on this machine, or one elsewhere.
"""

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
from kmeans_pipeline.config.schema import ComputeSection
from kmeans_pipeline.errors import JobError

#: Workers that wait for a remote store gain from sharing a core. Past this they only queue for it.
_WORKERS_PER_CORE = 8
#: So many start in time even on one core.
_ALWAYS_ALLOWED = 16


@contextlib.contextmanager
def limited(settings: ComputeSection) -> Iterator[None]:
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


def _check_local_workers(settings: ComputeSection) -> None:
    """The schema cannot, since a job may be read on one machine and run on another."""
    most = max(_ALWAYS_ALLOWED, _WORKERS_PER_CORE * CPU_COUNT)
    if settings.scheduler == "local" and (settings.workers or 0) > most:
        raise JobError(
            f"compute.workers is {settings.workers}, but this machine has {CPU_COUNT} cores and "
            f"can run at most {most} local workers. Lower it, or leave it out for one per core."
        )


_LOOPBACK = "127.0.0.1"
#: A worker takes some seconds to import its libraries, and longer on a busy machine.
_LEAST_START_SECONDS = 30


@contextlib.contextmanager
def computing(settings: ComputeSection, listener: Listener) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if settings.scheduler == "threads":
            options = {"scheduler": "threads", "num_workers": settings.workers or CPU_COUNT}
            stack.enter_context(dask.config.set(options))
        else:
            # Dask's own notices repeat, with tracebacks, what our errors say in one line.
            if not logging.getLogger("kmeans_dask").isEnabledFor(logging.DEBUG):
                stack.enter_context(_dask_silenced())
            local = settings.scheduler == "local"
            address = stack.enter_context(_local_cluster(settings)) if local else settings.scheduler
            client = _connect(stack, address, settings)
            where, dashboard = client.scheduler.address, _dashboard_of(client)
            listener.notice(f"Running on the Dask cluster at {where}. {dashboard}")
        yield


def _dashboard_of(client: Any) -> str:
    try:
        return f"Its dashboard, which needs Bokeh there, is at {client.dashboard_link}"
    except KeyError:
        return "It has no dashboard."


@contextlib.contextmanager
def _dask_silenced() -> Iterator[None]:
    import distributed  # noqa: F401  Importing it sets the levels.

    loggers = list(map(logging.getLogger, ("distributed", "distributed.client")))
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        # Local workers read this when they start.
        with dask.config.set({"logging.distributed": "critical"}):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class Processes(NamedTuple):
    n_processes: int
    threads_each: int
    memory_limit: int | None  #: Of each.


def processes_of(settings: ComputeSection) -> Processes:
    """As far as the job says. A cluster elsewhere is taken to have one thread in each."""
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    if settings.scheduler == "threads":
        return Processes(1, settings.workers or CPU_COUNT, limit)
    if settings.scheduler != "local":
        return Processes(settings.workers or 1, 1, limit)
    n_workers = settings.workers or CPU_COUNT
    return Processes(n_workers, 1, limit or available_memory() // n_workers)


@contextlib.contextmanager
def _local_cluster(settings: ComputeSection) -> Iterator[Any]:
    others = set(multiprocessing.active_children())
    try:
        try:
            cluster = _start_local_cluster(settings)
        except (RuntimeError, OSError, AssertionError) as error:  # Dask's ways to say it.
            raise ClusterUnavailableError(
                f"A local worker did not start ({error!r}). Try again, or raise compute.timeout."
            ) from error
        with cluster:
            yield cluster
    finally:
        # Python waits at its exit for every child, and a frozen one does not heed its request.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()


def _start_local_cluster(settings: ComputeSection) -> Any:
    from distributed import LocalCluster

    n_workers, threads, memory_limit = processes_of(settings)
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=threads,
        memory_limit=memory_limit,
        # A worker that never reports would otherwise be waited for without end.
        death_timeout=max(settings.timeout, _LEAST_START_SECONDS),
        host=_LOOPBACK,
        # Dask serves HTTP on every interface unless told otherwise.
        scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
        silence_logs=logging.CRITICAL,
    )


def _connect(stack: contextlib.ExitStack, address: Any, settings: ComputeSection) -> Any:
    from distributed import Client

    try:
        client = Client(address, timeout=settings.timeout)
    except (OSError, TypeError, ValueError) as error:
        raise ClusterUnavailableError(
            f"Cannot reach a Dask scheduler at {settings.scheduler} within {settings.timeout:g} s "
            f"({error}). Check compute.scheduler, and try again."
        ) from error
    stack.callback(_close, client)
    wanted = settings.workers or 1
    # An adaptive cluster starts workers only for tasks that wait.
    demand = client.map(abs, range(wanted), pure=False)
    try:
        client.wait_for_workers(wanted, timeout=settings.timeout)
    except (TimeoutError, OSError) as error:
        shortage = "no workers" if wanted == 1 else f"fewer than {wanted} workers"
        raise ClusterUnavailableError(
            f"The Dask scheduler at {settings.scheduler} had {shortage} after "
            f"{settings.timeout:g} s. Start some, and try again."
        ) from error
    finally:
        for future in demand:
            future.release()
    return client


def _close(client: Any) -> None:
    with contextlib.suppress(OSError):  # The scheduler may be gone.
        client.close(timeout=2)
