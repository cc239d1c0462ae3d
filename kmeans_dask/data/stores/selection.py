"""Which values of a Zarr store are the features."""

from typing import Any

import zarr

from kmeans_dask.data.grids import GridSource, check_stacking, source_of
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.layers import ZarrLayer
from kmeans_dask.data.stores.nodes import member, only_candidate
from kmeans_dask.data.stores.resolving import name_of
from kmeans_dask.errors import DataError


def source_in(node: Any, request: Request) -> GridSource:
    columns = request.columns
    if isinstance(node, zarr.Group):
        if columns and "kmeans_dask" not in node.attrs and any(name in node for name in columns):
            layers = [ZarrLayer(member(node, name), request) for name in columns]
            check_stacking(request, name_of(node), layers[0].dims or ())
            return GridSource(name_of(node), layers, None, columns)
        try:
            node = only_candidate(node)
        except DataError:
            if columns:
                member(node, columns[0])  # It names what is absent.
            raise
    return source_of(ZarrLayer(node, request), request)
