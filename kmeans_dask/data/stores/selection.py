"""Which values of a Zarr store are the features."""

from typing import Any

import zarr

from kmeans_dask.data.grids import GridSource, source_of
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.layers import layer_of
from kmeans_dask.data.stores.nodes import member, name_of, only_candidate
from kmeans_dask.errors import DataError


def source_in(node: Any, request: Request) -> GridSource:
    columns = request.columns
    if request.array:
        node = member(node, request.array)
    elif isinstance(node, zarr.Group):
        if columns and "kmeans_dask" not in node.attrs and any(name in node for name in columns):
            layers = [layer_of(member(node, name), request) for name in columns]
            return GridSource(name_of(node), layers, None, columns)
        try:
            node = only_candidate(node)
        except DataError:
            if columns:
                member(node, columns[0])  # It names what is absent.
            raise
    return source_of(layer_of(node, request), request)
