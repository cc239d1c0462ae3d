"""Chunks that a store lacks. Zarr reads them as its fill value, and says nothing."""

import warnings
from typing import Any

import numpy as np
from zarr.core.sync import sync

from kmeans_dask.defaults import AbsentChunks
from kmeans_dask.errors import DataError, DataWarning
from kmeans_dask.storage.grids import Layer

_MOST_NAMED = 5


async def _absent(array: Any) -> list[str]:
    prefix, unit = f"{array.path}/".lstrip("/"), array.shards or array.chunks
    present, absent = {key async for key in array.store.list_prefix(prefix)}, []
    for place in np.ndindex(*(-(-n // side) for n, side in zip(array.shape, unit, strict=True))):
        key = array.metadata.encode_chunk_key(place)
        # A listing does not follow links to folders.
        if prefix + key not in present and not await array.store.exists(prefix + key):
            absent.append(key)
            if len(absent) > _MOST_NAMED:
                break
    return absent


def check_chunks(layer: Layer, policy: AbsentChunks) -> None:
    """An absent chunk leaves no doubt where the fill value is NaN or nodata."""
    if policy == "fill" or layer.raw is None or not layer.raw.store.supports_listing:
        return
    fill = layer.values.decode(np.array([layer.raw.fill_value or 0], layer.raw.dtype))[0]
    if np.isnan(fill) or not (absent := sync(_absent(layer.raw))):
        return
    names = ", ".join(absent[:_MOST_NAMED]) + (" and more" if absent[_MOST_NAMED:] else "")
    message = (
        f"{layer.name} lacks the chunk{'s' if absent[1:] else ''} {names}. Zarr reads an absent "
        f"chunk as {fill}, and does not store one that is all {fill}. If data was lost, restore "
        "it. If those values are meant, set `absent_chunks: fill`."
    )
    if policy == "error":
        raise DataError(message)
    warnings.warn(message, DataWarning, stacklevel=2)
