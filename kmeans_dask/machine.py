"""The memory that the machine, a container or a batch system gives this process."""

import contextlib
import functools
from pathlib import Path, PurePosixPath

import psutil


@functools.cache
def available_memory() -> int:
    """Return the bytes of memory that this process may use.

    It is the default memory limit: the machine's memory, or the limit that a container, systemd or
    Slurm has set through a control group, if that is lower. It is measured once per process.

    Returns
    -------
    int
        The limit in bytes.

    Examples
    --------
    >>> from kmeans_dask import available_memory
    >>> available_memory() > 2**20
    True
    """
    machine = psutil.virtual_memory().total
    return min(machine, cgroup_memory_limit() or machine)


def cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """Return the lowest memory limit of the process's cgroup and its parents, or None.

    Dask reads only the top cgroup's limit, which is right in a container but not under Slurm or
    systemd.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return None
    limits = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 of cgroups names its controllers, and has a folder for each. Version 2 has none.
        top = root / ("sys/fs/cgroup/memory" if controllers else "sys/fs/cgroup")
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        group = PurePosixPath(path.lstrip("/"))
        for file in (top / folder / name for folder in (group, *group.parents) for name in names):
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limits, default=None)
