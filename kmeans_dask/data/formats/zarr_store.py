"""Zarr arrays and groups: in a folder, a zip file or an object store, or already open."""

from typing import Any

from kmeans_dask.data.formats.base import Format, is_instance, is_location
from kmeans_dask.data.grids import column_source
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Ids, Source


class ZarrFormat(Format):
    is_stored = True
    settings = frozenset({"array", "feature_dim", "id_column"})

    def recognises(self, data: Any) -> bool:
        return is_location(data) or is_instance(data, "zarr", "Array", "Group")

    def open(self, data: Any, request: Request) -> dict[str, Source]:
        from kmeans_dask.data.stores.nodes import member
        from kmeans_dask.data.stores.selection import source_in

        node = _node(data)
        rows = source_in(node, request)
        sources: dict[str, Source] = {"rows": rows}
        if request.id_column:
            member(node, request.id_column)  # It names what is absent, before any work is done.
        for role, name in request.named.items():
            sources[role] = self.open_column(member(node, name), role, rows.shape, request)
        return sources

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        from kmeans_dask.data.stores.layers import ZarrLayer
        from kmeans_dask.data.stores.nodes import only_candidate

        node = _node(data)
        array = node if is_instance(node, "zarr", "Array") else only_candidate(node)
        return column_source(ZarrLayer(array, request), shape)

    def ids(self, data: Any, request: Request) -> Ids | None:
        from kmeans_dask.data.stores.ids import IdArray
        from kmeans_dask.data.stores.nodes import IDS, ROLES, member

        node = _node(data)
        carried = [name for name, role in node.attrs.get(ROLES, {}).items() if role == IDS]
        name = request.id_column or next(iter(carried), None)
        if name is None:
            return None
        array = member(node, name)
        return Ids(name, IdArray(array, request), array.attrs.get("type", "VARCHAR"))

    def files(self, data: Any, id_column: str | None) -> list[str]:
        return [f"{data}/{name}" for name in (id_column, "ids") if name]


def _node(data: Any) -> Any:
    from kmeans_dask.data.stores.nodes import open_node
    from kmeans_dask.data.stores.resolving import resolved

    return open_node(data) if is_location(data) else resolved(data)
