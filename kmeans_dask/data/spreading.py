"""Work on files that is shared among the workers, such as converting and exporting."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kmeans_dask.errors import DataError, StoreUnavailableError

Item = TypeVar("Item")
Result = TypeVar("Result")
#: As `map`. The runtime gives one whose calls run on its workers, perhaps twice.
Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def _attempt(function: Callable[[Item], Result], item: Item) -> tuple[Result] | None:
    try:
        return (function(item),)
    except StoreUnavailableError:
        raise
    except (DataError, FileNotFoundError, PermissionError):
        return None


def attempts(
    spread: Spread, function: Callable[[Item], Result], items: Iterable[Item]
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
    spread: Spread, function: Callable[[Item], Result], items: Iterable[Item]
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
