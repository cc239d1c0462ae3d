"""This process's memory limit, and helpers that spread work on files over the workers."""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import dask
import psutil
from dask.utils import parse_bytes

from kmeans_dask.errors import DataError, StoreUnavailableError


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
    """Return the setting `kmeans-dask.memory-limit` in bytes, or else the available memory."""
    limit = dask.config.get("kmeans-dask.memory-limit", None)
    return parse_bytes(limit) if limit else available_memory()


def return_freed_memory() -> None:
    """Return freed memory to the operating system.

    Otherwise glibc and Arrow keep what a thread has freed for that thread, while other threads
    allocate more.
    """
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


Item = TypeVar("Item")
Result = TypeVar("Result")
#: A function like `map`. The engine supplies one that runs the calls on workers, perhaps twice.
MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def _attempt(function: Callable[[Item], Result], item: Item) -> tuple[Result] | None:
    """Return `(function(item),)`, or None if the data is bad or this worker cannot reach it."""
    try:
        return (function(item),)
    except StoreUnavailableError:
        raise
    except (DataError, FileNotFoundError, PermissionError):
        return None


def attempts(
    map_on_workers: MapFunction, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, tuple[Result] | None]]:
    """Run `function` on the workers, and yield each item with its result in a 1-tuple.

    In place of the tuple comes None if the worker met bad data, or could not reach the files.
    """
    sent: collections.deque[Item] = collections.deque()

    def noted() -> Iterator[Item]:
        for item in items:
            sent.append(item)
            yield item

    for found in map_on_workers(functools.partial(_attempt, function), noted()):
        yield sent.popleft(), found


def map_with_fallback(
    map_on_workers: MapFunction, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each item, computed on a worker where that is possible.

    An item that fails on a worker runs again in this process, where it succeeds or raises.
    """
    for item, found in attempts(map_on_workers, function, items):
        yield found[0] if found else function(item)


def slices(rows: slice, step: int) -> Iterator[slice]:
    """Cut a row range into consecutive ranges of at most `step` rows."""
    return (slice(at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step))


def task_slices(n_rows: int, least: int, cuts: Sequence[int] | None, unit: int = 1) -> list[slice]:
    """Cut the rows into ranges of about `least` rows or more, one for each task.

    `cuts` are the sorted row numbers at which a range may start, or None if it may start anywhere.
    Each start is then rounded up to a multiple of `unit`. The last range may be shorter.
    """
    edges = [0]
    while edges[-1] < n_rows:
        edge = edges[-1] + least
        if cuts is not None:
            edge = cuts[place] if (place := bisect.bisect_left(cuts, edge)) < len(cuts) else n_rows
        edges.append(min(edge + -edge % unit, n_rows))
    return [slice(*ends) for ends in itertools.pairwise(edges)]
