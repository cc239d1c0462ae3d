"""Which values of a Zarr store are the features."""

from typing import Any

import zarr

from kmeans_dask.data.grids import GridSource, source_of
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.layers import ZarrLayer
from kmeans_dask.data.stores.nodes import member, only_candidate
from kmeans_dask.data.stores.resolving import name_of
from kmeans_dask.errors import DataError, SettingError


def source_in(node: Any, request: Request) -> GridSource:
    columns = request.columns
    if request.array:
        node = member(node, request.array)
    elif isinstance(node, zarr.Group):
        if columns and "kmeans_dask" not in node.attrs and any(name in node for name in columns):
            layers = [ZarrLayer(member(node, name), request) for name in columns]
            _check_feature_dim(request, name_of(node), layers[0])
            return GridSource(name_of(node), layers, None, columns)
        try:
            node = only_candidate(node)
        except DataError:
            if columns:
                member(node, columns[0])  # It names what is absent.
            raise
    return source_of(ZarrLayer(node, request), request)


def _check_feature_dim(request: Request, name: str, variable: ZarrLayer) -> None:
    """Beside variables it can only name the new dimension that they are stacked along."""
    wanted = request.feature_dim
    if wanted is None:
        return
    if not isinstance(wanted, str) or wanted in (variable.dims or ()):
        raise SettingError(
            f"`columns` names variables of {name}, each of which is one feature, so `feature_dim` "
            "cannot be one of their own dimensions. Leave it out, or name one variable with "
            "`array` to take the features along its dimension."
        )
    request.listener.warning(
        f"The variables of {name} have no dimension {wanted!r}, so `feature_dim` is taken to be "
        "the one that they are stacked along. Leave it out."
    )
