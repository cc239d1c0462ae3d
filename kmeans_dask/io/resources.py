"""This process's memory, and helpers that cut work on files into tasks and run those on workers."""

import bisect
import collections
import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kmeans_dask import machine, settings
from kmeans_dask.errors import DataError, StoreUnavailableError


def process_limit() -> int:
    """Return the setting `kmeans-dask.memory-limit` in bytes, or else the available memory."""
    from dask.utils import parse_bytes

    limit = settings.setting("kmeans-dask.memory-limit")
    return parse_bytes(limit) if limit else machine.available_memory()


def return_freed_memory() -> None:
    """Return freed memory to the operating system.

    Otherwise glibc and Arrow keep what a thread has freed for that thread, while other threads
    allocate more.
    """
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(0)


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


def gathered(tables: Iterable[Any], n_bytes: int) -> Iterator[list[Any]]:
    """Group Arrow tables or record batches into lists of about `n_bytes`.

    The same list is emptied and used again, so finish with it before asking for the next.
    """
    held, size = [], 0
    for table in tables:
        held.append(table)
        # Older versions of Arrow have no `nbytes` for views of strings.
        if (size := size + table.get_total_buffer_size()) >= n_bytes:
            yield held
            held.clear()  # This frees the tables, although the caller still refers to the list.
            size = 0
    if held:
        yield held
