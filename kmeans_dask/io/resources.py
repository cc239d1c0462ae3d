"""The memory limit that a container, systemd or Slurm has put on this process.

Work on files that is shared among the workers, such as converting and exporting.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import dask
import psutil
from dask.utils import parse_bytes

from kmeans_dask.errors import DataError, StoreUnavailableError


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


Item = TypeVar("Item")
Result = TypeVar("Result")
#: As `map`. The runtime gives one whose calls run on its workers, perhaps twice.
MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def _attempt(function: Callable[[Item], Result], item: Item) -> tuple[Result] | None:
    try:
        return (function(item),)
    except StoreUnavailableError:
        raise
    except (DataError, FileNotFoundError, PermissionError):
        return None


def attempts(
    spread: MapFunction, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, tuple[Result] | None]]:
    """Each item, with None if its worker met bad data, or could not reach the files."""
    sent: collections.deque[Item] = collections.deque()

    def noted() -> Iterator[Item]:
        for item in items:
            sent.append(item)
            yield item

    for found in spread(functools.partial(_attempt, function), noted()):
        yield sent.popleft(), found


def wherever_possible(
    spread: MapFunction, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """What a worker cannot do is done here, where it succeeds or raises."""
    for item, found in attempts(spread, function, items):
        yield found[0] if found else function(item)


def slices(rows: slice, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step))


def task_slices(n_rows: int, least: int, cuts: Sequence[int] | None, unit: int = 1) -> list[slice]:
    """Runs of about `least` rows or more. They begin at multiples of `unit`, just after `cuts`."""
    edges = [0]
    while edges[-1] < n_rows:
        edge = edges[-1] + least
        if cuts is not None:
            edge = cuts[place] if (place := bisect.bisect_left(cuts, edge)) < len(cuts) else n_rows
        edges.append(min(edge + -edge % unit, n_rows))
    return [slice(*ends) for ends in itertools.pairwise(edges)]
