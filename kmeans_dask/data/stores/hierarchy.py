"""A Zarr group's members."""

from typing import Any

import zarr

from kmeans_dask.data.annotated import Hierarchy
from kmeans_dask.data.coordinates import Coordinate
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.members import Column
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.chunk_grid import smallest_read
from kmeans_dask.data.stores.conventions import ZarrCoordinate
from kmeans_dask.data.stores.layers import ZarrLayer
from kmeans_dask.data.stores.nodes import IDS, ROLES, found_in, member
from kmeans_dask.data.stores.resolving import name_of
from kmeans_dask.errors import DataError


class ZarrHierarchy(Hierarchy):
    def __init__(self, node: Any, request: Request) -> None:
        self._node = node
        super().__init__(name_of(node), request)
        roles = node.attrs.get(ROLES, {})
        self.own_ids = next((name for name in roles if roles[name] == IDS), self.own_ids)

    def attributes(self, path: str) -> dict[str, Any] | None:
        if path and isinstance(self._node, zarr.Array):
            return None
        node = found_in(self._node, path) if path else self._node
        return None if node is None else dict(node.attrs)

    def layer(self, path: str, request: Request) -> Layer:
        return ZarrLayer(member(self._node, path), request)

    def array(self, path: str) -> Coordinate:
        array, request = member(self._node, path), self.request
        found = ZarrCoordinate(array, request)
        # Zarr does not store a lone id of 0, such as the first day of a series, and anndata does
        # not store a run of the first category.
        is_usual = max(smallest_read(array), default=1) == 1 or self.is_anndata
        if (absent := found.first_absent) and request.absent_chunks != "fill" and not is_usual:
            message = (
                f"{name_of(array)} lacks the chunk {absent[0]}, so all of its rows would get the "
                f"value {array.fill_value!r}. If data was lost, restore it. If that value is "
                "meant, set `absent_chunks: fill`."
            )
            if request.absent_chunks == "error":
                raise DataError(message)
            request.listener.warning(message)
        return found

    def column(self, name: str) -> Column:
        column = super().column(name)
        if self._node.attrs.get(ROLES, {}).get(name) == IDS:
            column.former_type = member(self._node, name).attrs.get("type")
        return column
