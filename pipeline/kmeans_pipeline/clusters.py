"""Starts the Dask cluster of a job: on this machine, or through the library of a batch system.

Each cluster stops when the job's `ExitStack` closes. If the job's process is killed instead, the
cluster ends by itself: workers leave when they lose their scheduler, which runs either in that
process or with an idle timeout.
"""

import logging
import multiprocessing
from contextlib import ExitStack, suppress
from typing import Any

import dask
from distributed import LocalCluster, SSHCluster

from kmeans_dask.errors import ClusterUnavailableError, SettingError
from kmeans_dask.io.manifest import import_extra
from kmeans_dask.progress import track
from kmeans_dask.settings import overrides
from kmeans_pipeline.config.schema import ComputeSection
from kmeans_pipeline.errors import JobError

#: The shortest time limit for a worker to start. It takes some seconds to import its libraries, and
#: longer on a busy machine.
MIN_START_SECONDS = 30
#: By default, Dask serves its dashboards on every network interface.
_ON_LOOPBACK = {"dashboard_address": "127.0.0.1:0"}


@track("Starting the workers")
def start_local(stack: ExitStack, settings: ComputeSection, is_quiet: bool, **size: Any) -> Any:
    """Start and return a cluster on this machine. `size` holds arguments of `LocalCluster`."""
    earlier, pids = multiprocessing.active_children(), set[int]()

    @stack.callback
    def kill_remaining_workers() -> None:
        """Kill workers that ignored the request to stop. Python would wait for them at its exit."""
        for child in multiprocessing.active_children():
            if child.pid in pids:
                child.kill()

    try:
        cluster = LocalCluster(
            **size,
            threads_per_worker=1,
            # Without this limit, Dask waits for ever for a worker that never reports.
            death_timeout=max(settings.timeout, MIN_START_SECONDS),
            host="127.0.0.1",
            scheduler_kwargs=dict(_ON_LOOPBACK),
            silence_logs=logging.CRITICAL if is_quiet else False,
            config={k: v for k, v in overrides.get().items() if k.startswith("kmeans-dask.")},
        )
    except (RuntimeError, OSError, AssertionError) as error:  # Dask raises any of the three.
        new = set(multiprocessing.active_children()).difference(earlier)
        pids.update(child.pid or 0 for child in new if child.name.startswith("Dask Worker"))
        message = f"A local worker did not start ({error!r}). Try again, or raise compute.timeout."
        raise ClusterUnavailableError(message) from error
    stack.enter_context(cluster)
    stack.callback(lambda: pids.update(nanny.pid for nanny in cluster.workers.values()))
    return cluster


@track("Starting the cluster")
def start_remote(stack: ExitStack, settings: ComputeSection) -> Any:
    """Start and return the cluster of `compute.cluster`. Its workers may still be queued."""
    assert settings.cluster
    kind, options = settings.cluster.kind, dict(settings.cluster.options)
    n_workers, seconds = settings.workers or 1, max(settings.timeout, MIN_START_SECONDS)
    try:
        if kind == "ssh":
            return stack.enter_context(_ssh(options, seconds))
        if kind == "kubernetes":
            return stack.enter_context(_kubernetes(options, n_workers, seconds))
        cluster = _batch_system(stack, kind, options)
        cluster.scale(max(n_workers, options.get("n_workers", 0)))
        cluster.sync(_submitted, cluster, callback_timeout=seconds)
        return cluster
    except SettingError:
        raise
    except Exception as error:  # The libraries raise every type, and may repeat their options.
        reason = settings.cluster.without_secrets(str(error) or type(error).__name__)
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

    @stack.callback
    def close() -> None:
        with suppress(AssertionError):  # Dask asserts that every batch job was started.
            cluster.close()

    return cluster


async def _submitted(cluster: Any) -> None:
    """Raise if the batch system refuses a job. Dask would only log that."""
    for job in [*(await cluster).workers.values()]:
        await job


def _ssh(options: dict[str, Any], seconds: float) -> Any:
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


def _kubernetes(options: dict[str, Any], n_workers: int, seconds: float) -> Any:
    operator = import_extra("dask_kubernetes.operator", "kubernetes", "compute.cluster")
    limits = dict.fromkeys(("idle_timeout", "resource_timeout"), round(seconds))
    # A cluster of that name that exists already is somebody else's, and must not be shut down.
    own = {"create_mode": operator.CreateMode.CREATE_ONLY, "shutdown_on_close": True}
    defaults = limits | {"n_workers": n_workers, "quiet": True}
    return operator.KubeCluster(**defaults | options, **own)
