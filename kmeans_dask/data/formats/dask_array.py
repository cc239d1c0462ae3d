"""Dask arrays and frames, also inside an xarray object. Their blocks are computed on each read."""

import uuid
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.dask_blocks import checked, frame_as_array, vectors_as_array
from kmeans_dask.data.formats.frame_categories import coded_frame
from kmeans_dask.data.formats.frames import as_column, column_name, select_features
from kmeans_dask.data.packing import without_nodata
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import BlockSizes, Source, SuppliedSource, check_numbers, is_bfloat16


class DaskSource(SuppliedSource):
    def block_sizes(self, rows: int) -> BlockSizes:
        """The array's own chunks, with empty and small ones joined to their neighbours."""
        sizes: list[int] = []
        for size in self.own_blocks():
            if sizes and sizes[-1] + size <= rows:
                sizes[-1] += size
            else:
                sizes.append(size)
        return (tuple(sizes),)

    def own_blocks(self) -> tuple[int, ...]:
        return tuple(filter(None, self.array.chunks[0]))

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import TaskRef

        array = self.array.rechunk((sizes[0], -1))
        # Dask fuses each graph in its own way. A key that a fit and its lazy labels shared would
        # have two meanings on a scheduler, which then never forgets some tasks.
        name = f"kmeans-supply-{uuid.uuid4().hex}"
        array = array.map_blocks(np.asanyarray, name=name, meta=np.empty((0, 0), self.dtype))
        keys = [key for (key,) in array.__dask_keys__()]
        graph = array.__dask_optimize__(array.__dask_graph__(), keys)
        return dict(graph), [TaskRef(key) for key in keys]


class DaskFormat(Format):
    coded = staticmethod(coded_frame)

    def recognises(self, data: Any) -> bool:
        if is_instance(data, "xarray", "DataArray"):
            return data.chunks is not None
        return _is_frame(data) or is_instance(data, "dask.array", "Array")

    def open(self, data: Any, request: Request) -> Opened:
        if _is_frame(data) and (vectors := vectors_as_array(data, request)) is not None:
            data, request = vectors, replace(request, columns=None)
        data, selection = select_features(data, request)
        array = selection.of_array(_checked_array(data, "X"))
        check_numbers(array.dtype, "X")
        array = array.astype(np.float32) if is_bfloat16(array.dtype) else array
        if (value := request.nodata) is not None:
            array = array.map_blocks(without_nodata, value)
        source = DaskSource(array, "X", selection.names)
        source.masked = request.nodata is not None
        return Opened(source)

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        name = column_name(role)
        array = _checked_array(data, name)
        if array.ndim == 0:
            array = np.broadcast_to(array, shape)
        return DaskSource(as_column(array, name), name)


def _is_frame(data: Any) -> bool:
    return hasattr(type(data), "to_dask_array")  # A delayed object has every attribute.


def _checked_array(data: Any, name: str) -> Any:
    """The check comes first, because slicing and rechunking would hide a block's faults."""
    if _is_frame(data):
        return checked(frame_as_array(data, name), name)
    array = data.data if is_instance(data, "xarray", "DataArray") else data
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    return checked(array, name)
