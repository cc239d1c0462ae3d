"""NumPy and Dask arrays. Their blocks reach a task through the graph."""

from abc import abstractmethod
from typing import Any

from dask.task_spec import TaskRef

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.source import BlockSizes, Source, regions, regular_blocks


class SuppliedSource(Source):
    def __init__(self, array: Any, name: str, feature_names: tuple[str, ...] | None = None) -> None:
        self.array, self.name, self.feature_names = array, name, feature_names
        self.shape, self.n_features, self.dtype = array.shape[:1], array.shape[1], array.dtype

    def __getstate__(self) -> dict[str, Any]:
        """Only the description travels with a task."""
        return {**vars(self), "array": None}

    @abstractmethod
    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        """A graph, and per block its values or a reference into that graph."""


class MemorySource(SuppliedSource):
    array: Array

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in regions(sizes)]


class LazySource(SuppliedSource):
    def block_sizes(self, rows: int) -> BlockSizes:
        """The array's own chunks, with empty and small ones joined to their neighbours."""
        sizes: list[int] = []
        for size in filter(None, self.array.chunks[0]):
            if sizes and sizes[-1] + size <= rows:
                sizes[-1] += size
            else:
                sizes.append(size)
        return (tuple(sizes),)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        array = self.array.rechunk((sizes[0], -1))
        keys = [key for (key,) in array.__dask_keys__()]
        graph = array.__dask_optimize__(array.__dask_graph__(), keys)
        return dict(graph), [TaskRef(key) for key in keys]
