"""Which values of a stored input are the features."""

import logging
from dataclasses import dataclass
from typing import Any

import zarr

from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.storage.grids import GridSource, Layer
from kmeans_dask.storage.source import names_from
from kmeans_dask.storage.stores import layer_of, member, name_of, only_candidate

log = logging.getLogger("kmeans_dask")
_MAP_AXES = ({"y", "x"}, {"lat", "lon"}, {"latitude", "longitude"})


@dataclass(frozen=True)
class Selection:
    """What to take from an input."""

    array: str | None = None
    feature_dim: str | int | None = None
    columns: tuple[str, ...] | None = None
    #: Whether an input without names may stand for `columns`, in their order.
    positional: bool = False


def source_in(node: Any, selection: Selection) -> GridSource:
    columns = selection.columns
    if selection.array:
        node = member(node, selection.array)
    elif isinstance(node, zarr.Group):
        if columns and "kmeans_dask" not in node.attrs and any(name in node for name in columns):
            layers = [layer_of(member(node, name)) for name in columns]
            return GridSource(name_of(node), layers, None, columns)
        try:
            node = only_candidate(node)
        except DataError:
            if columns:
                member(node, columns[0])  # It names what is absent.
            raise
    return source_of(layer_of(node), selection)


def source_of(layer: Layer, selection: Selection) -> GridSource:
    axis = _feature_axis(layer, selection.feature_dim)
    source = GridSource(layer.name, [layer], axis, _names(layer, axis))
    if selection.columns and source.feature_names:
        source.take(selection.columns)
    elif selection.columns and not selection.positional:
        raise DataError(f"The features of {layer.name} have no names. Leave `columns` out.")
    return source


def _feature_axis(layer: Layer, wanted: str | int | None) -> int | None:
    rank, dims = len(layer.values.shape), layer.dims or ()
    if rank == 0:
        raise DataError(f"{layer.name} is a single number, not an array of points.")
    if wanted is None and {name.lower() for name in dims[-2:]} in _MAP_AXES:
        if rank > 3:
            raise AmbiguousInputError(
                f"{layer.name} has the dimensions {dims}. Name the features with `feature_dim`.",
                {"feature_dim": dims[-3]},
            )
        features = f"features along {dims[0]!r}" if rank == 3 else "one band"
        log.info("%s is a map, with %s.", layer.name, features)
        return 0 if rank == 3 else None
    if wanted is None:
        return rank - 1 if rank > 1 else None
    if rank > 1 and (wanted in dims or wanted in range(-rank, rank)):
        return dims.index(wanted) if isinstance(wanted, str) else wanted % rank
    has = f"the dimensions {dims}" if dims else f"{rank} dimensions without names, counted from 0"
    raise DataError(f"feature_dim is {wanted!r}, but {layer.name} has {has}.")


def _names(layer: Layer, axis: int | None) -> tuple[str, ...] | None:
    """The feature dimension's coordinate, unless it holds times: later data has other ones."""
    if axis is None or layer.group is None or not layer.dims:
        return None
    labels, shape = layer.group.get(layer.dims[axis]), (layer.values.shape[axis],)
    if getattr(labels, "shape", None) != shape or " since " in str(labels.attrs.get("units")):
        return None
    return names_from(labels[...])
