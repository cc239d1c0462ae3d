"""Where a Zarr array's chunks lie, and what their keys are."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.data.source import Region, regions
from kmeans_dask.exact.arrays import ceil_div


def is_rectilinear(array: Any) -> bool:
    """Whether its chunks may differ in size."""
    return array.metadata.to_dict().get("chunk_grid", {}).get("name") == "rectilinear"


def smallest_read(array: Any) -> tuple[int, ...]:
    """The shape of a chunk, or of the largest. In a shard, chunks are read one by one."""
    if is_rectilinear(array):
        return tuple(max(side, default=1) for side in array.read_chunk_sizes)
    return tuple(array.chunks)


class ChunkGrid:
    """Of the stored files: a sharded array's are its shards. They are numbered in C order."""

    def __init__(self, array: Any) -> None:
        self._metadata = array.metadata
        self.prefix = f"{array.path}/".lstrip("/")
        if is_rectilinear(array):
            self.shape = tuple(map(len, array.write_chunk_sizes))
            self.unit = tuple(max(side, default=1) for side in array.write_chunk_sizes)
        else:
            self.unit = tuple(max(1, side) for side in array.shards or array.chunks)
            self.shape = tuple(map(ceil_div, array.shape, self.unit))
        is_v2 = array.metadata.zarr_format == 2
        self.metadata_names = (".zarray", ".zattrs") if is_v2 else ("zarr.json",)

    def names(self) -> Iterator[str]:
        """The chunks' keys below `prefix`."""
        return map(self._metadata.encode_chunk_key, itertools.product(*map(range, self.shape)))

    def number_of(self, name: str) -> int:
        place = tuple(map(int, re.findall(r"\d+", name)))
        return int(np.ravel_multi_index(place, self.shape)) if self.shape else 0


def chunks_within(array: Any, region: Region) -> Iterator[tuple[str, Region]]:
    """The name and the region of each stored file that a region touches."""
    grid = ChunkGrid(array)
    if is_rectilinear(array):
        sizes = array.write_chunk_sizes
    else:
        sizes = [(side,) * count for side, count in zip(grid.unit, grid.shape, strict=True)]
    touched = [
        [(i, own) for i, (own,) in enumerate(regions((side,))) if _overlap(own, wanted)]
        for side, wanted in zip(sizes, region, strict=True)
    ]
    for chunk in itertools.product(*touched):
        place = tuple(i for i, _ in chunk)
        yield array.metadata.encode_chunk_key(place), tuple(own for _, own in chunk)


def _overlap(a: slice, b: slice) -> bool:
    return a.start < b.stop and b.start < a.stop
