"""The memory limit that a container, systemd or Slurm has put on this process."""

import contextlib
import ctypes
import functools
import platform
from pathlib import Path, PurePosixPath

import dask
import psutil
from dask.utils import parse_bytes


@functools.cache
def available_memory() -> int:
    """The memory limit in bytes where none is set: the machine's, or the cgroup's if lower."""
    machine = psutil.virtual_memory().total
    return min(machine, cgroup_memory_limit() or machine)


def cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit of the process's control group and of those above it.

    Dask reads only the top group's, which is right in a container but not under Slurm or systemd.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return None
    limits = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # Version 2
            top, names = root / "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            top, names = root / "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for file in (top / folder / name for folder in (group, *group.parents) for name in names):
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limits, default=None)


def process_limit() -> int:
    """The limit that is set, or else what is available."""
    limit = dask.config.get("kmeans-dask.memory-limit", None)
    return parse_bytes(limit) if limit else available_memory()


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, where it would count twice."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
