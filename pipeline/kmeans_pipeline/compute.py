"""Provides the threads or the Dask cluster that a job's `compute` section asks for.

A job may start its own cluster: on this machine, or through the library of a batch system. That
cluster stops when the job's `ExitStack` closes. If the job's process is killed instead, the cluster
ends by itself: workers leave when they lose their scheduler, which runs either in that process or
with an idle timeout.
"""

import logging
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from kmeans_dask import Listener, available_memory, progress
from kmeans_dask.errors import ClusterUnavailableError, SettingError
from kmeans_dask.io.manifest import import_extra
from kmeans_dask.settings import overridden, overrides, setting
from kmeans_pipeline.config.schema import ClusterSection, ComputeSection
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
        limit = f"this machine has {CPU_COUNT} cores and runs at most {max_workers} local workers"
        remedy = "Lower it, or leave it out for one per core."
        raise JobError(f"compute.workers is {settings.workers}, but {limit}. {remedy}")


@contextmanager
def computing(settings: ComputeSection, listener: Listener, client: Any = None) -> Iterator[None]:
    """Run the library calls in the `with` block on the job's threads or Dask cluster.

    A caller's own `client` takes the place of those.
    """
    with ExitStack() as stack:
        if client is None and (settings.is_remote or settings.scheduler == "local"):
            client = _connect(stack, settings)
        elif client is not None and not settings.is_remote:  # `workers` counts local ones.
            settings = settings.model_copy(update={"workers": None})
        if client is not None:
            _wait_for_workers(stack, client, settings)
            dashboard = "It has no dashboard."
            with suppress(KeyError):
                dashboard = f"Its dashboard, which needs Bokeh there, is at {client.dashboard_link}"
            where = client.scheduler.address
            listener.notice(f"Running on the Dask cluster at {where}. {dashboard}")
        n_threads = None if client else settings.workers
        with overridden({"scheduler": client or "threads", "num_workers": n_threads}):
            yield


def _connect(stack: ExitStack, settings: ComputeSection) -> Any:
    """Start the job's cluster if it has its own, and return a client. Both close with `stack`."""
    from distributed import Client  # The import sets the log levels, so it must come first.

    # Dask's logs repeat our own errors, with long tracebacks. Only the command may hide them.
    if is_quiet := setting("hide-dask-logs"):
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
    address: Any = settings.scheduler
    if settings.cluster:
        address = _start_remote(stack, settings.cluster, settings)
    elif address == "local":
        address = _start_local(stack, settings, is_quiet)
    try:
        client = Client(address, timeout=settings.timeout, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        where, remedy = getattr(address, "scheduler_address", address), "Check compute.scheduler"
        problem = f"Cannot reach a Dask scheduler at {where} within {settings.timeout:g} s"
        raise ClusterUnavailableError(f"{problem} ({error}). {remedy}, and try again.") from error
    # The scheduler may have stopped already.
    stack.callback(_close_despite, OSError, client.close, timeout=2)
    return client


def _close_despite(error_type: type[Exception], close: Callable[..., Any], **options: Any) -> None:
    with suppress(error_type):
        close(**options)


def _wait_for_workers(stack: ExitStack, client: Any, settings: ComputeSection) -> None:
    """Wait for `compute.workers` workers, and ask an adaptive cluster to keep them.

    The request ends with `stack` or with this process. Until then the scheduler is never idle.
    """
    from kmeans_dask.engine.workers import Demand

    if getattr(client, "status", None) != "running" or client.asynchronous:
        raise JobError("`client` should be an open distributed.Client that is not asynchronous.")
    n_wanted, demand = settings.workers or 1, Demand(client)
    stack.callback(demand.release)
    try:
        with progress.track(f"Waiting for {n_wanted} worker{'s' * (n_wanted > 1)}"):
            for n in sorted({1, n_wanted}):  # The first worker shows how many threads each has.
                threads = client.nthreads().values()
                demand.raise_to(n * max(threads, default=1) if len(threads) < n else 1)
                client.wait_for_workers(n, timeout=settings.timeout)
    except (TimeoutError, OSError) as error:
        shortage = "no workers" if n == 1 else f"fewer than {n} workers"
        remedy = "Read their logs, or raise compute.timeout" if settings.cluster else "Start more"
        problem = f"The Dask scheduler at {client.scheduler.address} had {shortage}"
        message = f"{problem} after {settings.timeout:g} s. {remedy}, and try again."
        raise ClusterUnavailableError(message) from error


#: The shortest time limit for a worker to start. It takes some seconds to import its libraries, and
#: longer on a busy machine.
_MIN_START_SECONDS = 30
#: Dask gives a worker five seconds to stop, so a cluster that takes twice that is stuck.
_CLOSING_SECONDS = 10
#: By default, Dask serves its dashboards on every network interface.
_ON_LOOPBACK = {"dashboard_address": "127.0.0.1:0"}


@progress.track("Starting the workers")
def _start_local(stack: ExitStack, settings: ComputeSection, is_quiet: bool) -> Any:
    """Start and return a cluster on this machine."""
    from distributed import LocalCluster, Nanny

    if is_quiet:  # Local workers read this setting when they start.
        stack.enter_context(dask.config.set({"logging.distributed": "critical"}))
    n_workers, n_threads, limit = processes_of(settings)
    pids = set[int]()  # Empty until the cluster is about to close.

    class LocalNanny(Nanny):
        """A nanny whose worker ends with the job, even if that worker never finished starting."""

        async def instantiate(self) -> Any:
            """Start the worker, unless the job is over. Older Dask restarts one that we kill."""
            # This callback runs before the cluster closes, after which a nanny has no process id.
            stack.callback(lambda: pids.add(self.pid))
            return self.status if pids else await super().instantiate()

    @stack.callback
    def kill_remaining_workers() -> None:
        """Kill workers that ignored the request to stop. Python would wait for them at its exit."""
        for child in multiprocessing.active_children():
            if child.pid in pids:
                child.kill()

    seconds = max(settings.timeout, _MIN_START_SECONDS)
    try:
        cluster = LocalCluster(
            n_workers=0,  # The constructor can wait for ever for a worker that never reports.
            worker_class=LocalNanny,
            threads_per_worker=n_threads,
            memory_limit=limit,
            host="127.0.0.1",
            scheduler_kwargs=dict(_ON_LOOPBACK),
            silence_logs=logging.CRITICAL if is_quiet else False,
            config={k: v for k, v in overrides.get().items() if k.startswith("kmeans-dask.")},
        )
        # Dask raises many types of error as it closes a worker that did not start.
        stack.callback(_close_despite, Exception, cluster.close, timeout=_CLOSING_SECONDS)
        cluster.scale(n_workers)
        cluster.sync(_submitted, cluster, callback_timeout=seconds)
    except (RuntimeError, OSError, AssertionError) as error:  # Dask raises any of the three.
        message = f"A local worker did not start ({error!r}). Try again, or raise compute.timeout."
        raise ClusterUnavailableError(message) from error
    return cluster


@progress.track("Starting the cluster")
def _start_remote(stack: ExitStack, wanted: ClusterSection, settings: ComputeSection) -> Any:
    """Start and return the cluster of `compute.cluster`. Its workers may still be queued."""
    kind, options = wanted.kind, dict(wanted.options)
    n_workers, seconds = settings.workers or 1, max(settings.timeout, _MIN_START_SECONDS)
    try:
        if kind == "ssh":
            return stack.enter_context(_ssh(options, seconds))
        if kind == "kubernetes":
            return stack.enter_context(_kubernetes(options, n_workers, round(seconds)))
        cluster = _batch_system(stack, kind, options)
        cluster.scale(max(n_workers, options.get("n_workers", 0)))
        cluster.sync(_submitted, cluster, callback_timeout=seconds)
        return cluster
    except SettingError:
        raise
    except Exception as error:  # The libraries raise every type, and may repeat their options.
        reason = wanted.without_secrets(str(error) or type(error).__name__)
        message = f"The {kind} cluster did not start: {reason}\nCheck compute.cluster.options."
        is_mistake = isinstance(error, TypeError | ValueError)
        raise (JobError if is_mistake else ClusterUnavailableError)(message) from None


def _batch_system(stack: ExitStack, kind: str, options: dict[str, Any]) -> Any:
    jobqueue = import_extra("dask_jobqueue", "jobqueue", "compute.cluster")
    configured = dask.config.get(f"jobqueue.{options.get('config_name', kind)}", {})
    scheduler = options.get("scheduler_options") or configured.get("scheduler-options") or {}
    shared = configured.get("shared-temp-directory") or "~"
    defaults = {"silence_logs": False, "shared_temp_directory": shared}
    # Other users of the system can reach the scheduler, so it accepts only this job's certificate.
    needed = {"security": options.get("security", True) or None}
    needed["scheduler_options"] = _ON_LOOPBACK | scheduler
    class_name = "HTCondorCluster" if kind == "htcondor" else f"{kind.upper()}Cluster"
    cluster = getattr(jobqueue, class_name)(**defaults | options | needed)
    # Dask asserts that every batch job was started.
    stack.callback(_close_despite, AssertionError, cluster.close)
    return cluster


async def _submitted(cluster: Any) -> None:
    """Wait for the workers, or their batch jobs. Raise if one fails, which Dask would only log."""
    for job in [*(await cluster).workers.values()]:
        await job


def _ssh(options: dict[str, Any], seconds: float) -> Any:
    from distributed import SSHCluster

    import_extra("asyncssh", "ssh", "compute.cluster")
    if not isinstance(hosts := options.get("hosts"), list) or len(hosts) < 2:
        raise ValueError("`hosts` must list the scheduler's host, and then each worker's.")
    defaults = {
        "connect_options": {"connect_timeout": seconds},
        "scheduler_options": _ON_LOOPBACK | {"host": hosts[0], "port": 0, "idle_timeout": seconds},
        "worker_options": _ON_LOOPBACK | {"death_timeout": seconds},
    }
    if unknown := options.keys() - {*defaults, "hosts", "remote_python"}:
        raise ValueError(f"`{min(unknown)}` is none of hosts, remote_python, {[*defaults]}.")
    for name, default in defaults.items():
        given = options.get(name, {})
        options[name] = [default | g for g in given] if isinstance(given, list) else default | given
    return SSHCluster(**options)


def _kubernetes(options: dict[str, Any], n_workers: int, seconds: int) -> Any:
    module = "dask_kubernetes.operator.kubecluster.kubecluster"  # Only it exports `CreateMode`.
    operator = import_extra(module, "kubernetes", "compute.cluster")
    # A cluster of that name that exists already is somebody else's, and must not be shut down.
    own = {"create_mode": operator.CreateMode.CREATE_ONLY, "shutdown_on_close": True}
    defaults = {"idle_timeout": seconds, "resource_timeout": seconds, "n_workers": n_workers}
    return operator.KubeCluster(**defaults | {"quiet": True} | options, **own)
