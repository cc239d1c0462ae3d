"""A read as a Dask graph: one task for each part or share, and a tree of merges."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from dask.task_spec import Task

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.source import BlockSizes, SuppliedSource
from kmeans_dask.runtime.parts import Part
from kmeans_dask.runtime.reading import Supplied
from kmeans_dask.runtime.reads import Findings, Read

Graph = dict[Any, Any]
#: Results that one task merges. More would lengthen each level, and fewer would add tasks.
_FAN_IN = 8


class Supply(NamedTuple):
    """The caller's arrays."""

    graph: Graph
    blocks: dict[str, list[Any]]  #: By role, each block's values or its place in the graph.

    @classmethod
    def of(cls, dataset: Dataset, sizes: BlockSizes | None = None) -> "Supply":
        supply = cls({}, {})
        for role, source in dataset.sources.items():
            if isinstance(source, SuppliedSource):
                graph, supply.blocks[role] = source.supply(sizes or dataset.read_sizes())
                supply.graph.update(graph)
        return supply

    def tasks(self, parts: list[Part]) -> list[Task]:
        """For each part, one that collects its blocks."""
        name, tasks = f"kmeans-input-{uuid.uuid4().hex}", []
        for i, part in enumerate(parts):
            blocks = range(part.spans[0].block, part.spans[-1].block + 1)
            places = [(block, role) for role in self.blocks for block in blocks]
            values = (self.blocks[role][block] for block, role in places)
            tasks.append(Task((name, i), _collect, places, *values))
        return tasks


def _collect(places: list[tuple[int, str]], *values: Any) -> Supplied:
    supplied: Supplied = {}
    for (block, role), value in zip(places, values, strict=True):
        supplied.setdefault(block, {})[role] = value
    return supplied


def merge_all(read: Read, *findings: Findings | None) -> Findings | None:
    return functools.reduce(read.merge, findings)


def map_reduce(
    graph: Graph,
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    read: Any,
    owners: list[Any],
    supplied: list[Any],
) -> list[Any]:
    """Add a read's tasks to `graph`. Returns the keys of the few results that are left to merge.

    The functions are `run(owner, read, supplied)` and `merge(read, *results)`. The arguments after
    them are values, or whatever stands for them in a task.
    """
    (run, merge), token = functions, uuid.uuid4().hex
    tasks = [
        Task((f"kmeans-map-{token}", i), run, owner, read, blocks)
        for i, (owner, blocks) in enumerate(zip(owners, supplied, strict=True))
    ]
    while True:
        graph.update((task.key, task) for task in tasks)
        if len(tasks) <= _FAN_IN:
            return [task.key for task in tasks]
        name = f"kmeans-merge{len(tasks)}-{token}"
        below = [task.ref() for task in tasks]
        starts = range(0, len(below), _FAN_IN)
        tasks = [Task((name, i), merge, read, *below[i : i + _FAN_IN]) for i in starts]
