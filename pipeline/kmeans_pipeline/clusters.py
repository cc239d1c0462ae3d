"""Starts the Dask cluster of a job: on this machine, or through the library of a batch system.

Each cluster stops when the job's `ExitStack` closes. If the job's process is killed instead, the
cluster ends by itself: workers leave when they lose their scheduler, which runs either in that
process or with an idle timeout.
"""

import contextlib
import logging
import multiprocessing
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
#: The class in dask-jobqueue for each kind of batch system.
_BATCH_SYSTEMS = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "lsf": "LSFCluster",
    "sge": "SGECluster",
    "htcondor": "HTCondorCluster",
}


@track("Starting the workers")
def start_local(
    stack: contextlib.ExitStack, settings: ComputeSection, processes: Any, is_quiet: bool
) -> Any:
    """Start and return a cluster of these `Processes` on this machine."""
    earlier, pids = multiprocessing.active_children(), set[int]()

    @stack.callback
    def kill_remaining_workers() -> None:
        """Kill workers that ignored the request to stop. Python would wait for them at its exit."""
        for child in multiprocessing.active_children():
            if child.pid in pids:
                child.kill()

    try:
        cluster = LocalCluster(
            n_workers=processes.n_processes,
            threads_per_worker=processes.threads_each,
            memory_limit=processes.memory_limit,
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
        raise ClusterUnavailableError(
            f"A local worker did not start ({error!r}). Try again, or raise compute.timeout."
        ) from error
    stack.enter_context(cluster)
    stack.callback(lambda: pids.update(nanny.pid for nanny in cluster.workers.values()))
    return cluster


@track("Starting the cluster")
def start_remote(stack: contextlib.ExitStack, settings: ComputeSection) -> Any:
    """Start and return the cluster of `compute.cluster`. Its workers may still be queued."""
    assert settings.cluster
    kind, seconds = settings.cluster.kind, max(settings.timeout, MIN_START_SECONDS)
    start = {"ssh": _ssh, "kubernetes": _kubernetes}.get(kind, _batch_system)
    try:
        return start(stack, kind, dict(settings.cluster.options), settings.workers or 1, seconds)
    except SettingError:
        raise
    except Exception as error:  # The libraries raise every type, and may repeat their options.
        reason = settings.cluster.without_secrets(str(error) or type(error).__name__)
        message = f"The {kind} cluster did not start: {reason}\nCheck compute.cluster.options."
        is_mistake = isinstance(error, TypeError | ValueError)
        raise (JobError if is_mistake else ClusterUnavailableError)(message) from None


def _batch_system(
    stack: contextlib.ExitStack, kind: str, options: dict[str, Any], n_workers: int, seconds: float
) -> Any:
    jobqueue = import_extra("dask_jobqueue", "jobqueue", "compute.cluster")
    configured = dask.config.get(f"jobqueue.{options.get('config_name', kind)}", {})
    scheduler = options.get("scheduler_options") or configured.get("scheduler-options") or {}
    defaults = {
        "silence_logs": False,
        "shared_temp_directory": configured.get("shared-temp-directory") or "~",
    }
    # Other users of the system can reach the scheduler, so it accepts only this job's certificate.
    needed = {"security": options.get("security", True) or None}
    needed["scheduler_options"] = _ON_LOOPBACK | scheduler
    cluster = getattr(jobqueue, _BATCH_SYSTEMS[kind])(**defaults | options | needed)

    @stack.callback
    def close() -> None:
        with contextlib.suppress(AssertionError):  # Dask asserts that every batch job was started.
            cluster.close()

    cluster.scale(max(n_workers, options.get("n_workers", 0)))

    async def submitted() -> None:
        """Raise if the batch system refuses a job. Dask would only log that."""
        for job in [*(await cluster).workers.values()]:
            await job

    cluster.sync(submitted, callback_timeout=seconds)
    return cluster


def _ssh(
    stack: contextlib.ExitStack, kind: str, options: dict[str, Any], n_workers: int, seconds: float
) -> Any:
    import_extra("asyncssh", "ssh", "compute.cluster")
    if not isinstance(hosts := options.get("hosts"), list) or len(hosts) < 2:
        raise ValueError("`hosts` must list the scheduler's host, and then each worker's.")
    if unknown := options.keys() - {*_SSH_OPTIONS, "hosts", "remote_python"}:
        raise ValueError(f"`{min(unknown)}` is none of hosts, remote_python, {[*_SSH_OPTIONS]}.")
    defaults = (
        {"connect_timeout": seconds},
        _ON_LOOPBACK | {"host": hosts[0], "port": 0, "idle_timeout": seconds},
        _ON_LOOPBACK | {"death_timeout": seconds},
    )
    for name, default in zip(_SSH_OPTIONS, defaults, strict=True):
        given = options.get(name, {})
        options[name] = [default | g for g in given] if isinstance(given, list) else default | given
    return stack.enter_context(SSHCluster(**options))


_SSH_OPTIONS = ("connect_options", "scheduler_options", "worker_options")


def _kubernetes(
    stack: contextlib.ExitStack, kind: str, options: dict[str, Any], n_workers: int, seconds: float
) -> Any:
    operator = import_extra("dask_kubernetes.operator", "kubernetes", "compute.cluster")
    limits = dict.fromkeys(("idle_timeout", "resource_timeout"), round(seconds))
    # A cluster of that name that exists already is somebody else's, and must not be shut down.
    own = {"create_mode": operator.CreateMode.CREATE_ONLY, "shutdown_on_close": True}
    defaults = limits | {"n_workers": n_workers, "quiet": True}
    return stack.enter_context(operator.KubeCluster(**defaults | options, **own))
