"""Finding the arrays that were meant in a Zarr store."""

import difflib
from dataclasses import dataclass
from typing import Any

import zarr

from kmeans_dask.errors import DataError
from kmeans_dask.locations import Location, absolute, filesystem, zarr_store
from kmeans_dask.storage.grids import GridSource, Layer

#: Where our own stores keep their rows.
POINTS = "points"


@dataclass(frozen=True)
class Selection:
    """What to take from an input."""

    array: str | None = None
    feature_dim: str | int | None = None
    columns: tuple[str, ...] | None = None


def open_node(location: Location) -> Any:
    fs, path = filesystem(location)
    try:
        if not fs.exists(path):
            raise DataError(f"{absolute(location)} does not exist. Check the path.")
        # Consolidated metadata goes stale when an array grows.
        return zarr.open(zarr_store(location), mode="r", use_consolidated=False)
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"Cannot open {location} as a Zarr store: {error}") from error


def location_of(node: Any) -> str | None:
    """The path or URL of a Zarr array or group, unless it lives in memory."""
    store = node.store
    if isinstance(store, zarr.storage.LocalStore):
        return absolute(store.root / node.path)
    if isinstance(store, zarr.storage.FsspecStore):
        return store.fs.unstrip_protocol(f"{store.path}/{node.path}".rstrip("/"))
    return None


def name_of(node: Any) -> str:
    if isinstance(node.store, zarr.storage.ZipStore):
        return f"{node.store.path}/{node.path}".rstrip("/")
    return location_of(node) or "the Zarr array"


def arrays_in(group: Any) -> dict[str, Any]:
    members = group.members(max_depth=None)
    return {name: node for name, node in sorted(members) if isinstance(node, zarr.Array)}


def member(group: Any, name: str) -> Any:
    if isinstance(group, zarr.Array):
        raise DataError(
            f"{name_of(group)} is a single array, so it has no member {name!r}. "
            "Give the path of a group, or leave the name out."
        )
    node = group.get(name.strip("/"))
    if node is None:
        names = list(arrays_in(group))
        close = difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It holds: {', '.join(names[:20])}."
        raise DataError(f"{name_of(group)} has no array {name!r}. {hint}")
    return node


def _only_candidate(group: Any) -> Any:
    arrays = arrays_in(group)
    if "kmeans_dask" in group.attrs and POINTS in arrays:
        return arrays[POINTS]
    numeric = {name: a for name, a in arrays.items() if a.dtype.kind in "biuf" and a.ndim}
    candidates = {name: a for name, a in numeric.items() if a.ndim > 1} or numeric
    if len(candidates) != 1:
        listing = ", ".join(f"{name} {a.shape}" for name, a in list(arrays.items())[:30])
        raise DataError(
            f"{name_of(group)} holds {listing or 'no arrays'}. Name the points with `array`, "
            "or one array per feature with `columns`."
        )
    return next(iter(candidates.values()))


def layer_of(array: Any) -> Layer:
    zipped = isinstance(array.store, zarr.storage.ZipStore)
    location = absolute(array.store.path) if zipped else location_of(array)
    return Layer(array, name_of(array), array.chunks, location, array)


def source_in(node: Any, selection: Selection) -> GridSource:
    if selection.array:
        node = member(node, selection.array)
    array = node if isinstance(node, zarr.Array) else _only_candidate(node)
    if array.ndim == 0:
        raise DataError(f"{name_of(array)} is a single number, not an array of points.")
    return GridSource(name_of(array), [layer_of(array)], array.ndim - 1 if array.ndim > 1 else None)
