"""Zarr arrays and groups: in a folder, a zip file or an object store, or already open."""

from typing import Any

from kmeans_dask.data.annotated import Hierarchy
from kmeans_dask.data.formats.base import Format, Opened, is_instance, is_location
from kmeans_dask.data.grids import column_source
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source


class ZarrFormat(Format):
    name = "zarr"
    has_members = True
    settings = Format.settings | {"array", "id_column"}

    def recognises(self, data: Any) -> bool:
        return is_location(data) or is_instance(data, "zarr", "Array", "Group")

    def open(self, data: Any, request: Request) -> Opened:
        from kmeans_dask.data.stores.hierarchy import ZarrHierarchy
        from kmeans_dask.data.stores.selection import source_in

        hierarchy = ZarrHierarchy(node := _node(data), request)
        if request.array:
            return Opened(hierarchy.rows(request.array), hierarchy)
        if hierarchy.is_anndata and hierarchy.attributes("X") is not None:
            return Opened(hierarchy.rows("X"), hierarchy)
        if hierarchy.is_sparse(""):
            return Opened(hierarchy.rows(""))
        return Opened(source_in(node, request), hierarchy)

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        from kmeans_dask.data.stores.layers import ZarrLayer
        from kmeans_dask.data.stores.nodes import only_candidate

        node = _node(data)
        array = node if is_instance(node, "zarr", "Array") else only_candidate(node)
        return column_source(ZarrLayer(array, request), shape)

    def members(self, data: Any, request: Request) -> Hierarchy:
        from kmeans_dask.data.stores.hierarchy import ZarrHierarchy

        return ZarrHierarchy(_node(data), request)


def _node(data: Any) -> Any:
    from kmeans_dask.data.stores.nodes import open_node
    from kmeans_dask.data.stores.resolving import resolved

    return open_node(data) if is_location(data) else resolved(data)
