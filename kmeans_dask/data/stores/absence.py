"""Chunks that a store lacks. Zarr reads them as its fill value, and says nothing."""

from typing import Any

import numpy as np
from zarr.core.sync import sync

from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.conventions import Decoded
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import ceil_div

#: Enough to show a pattern, in a message of one line.
_MOST_NAMED = 5


async def _absent(array: Any) -> list[str]:
    prefix, unit = f"{array.path}/".lstrip("/"), array.shards or array.chunks
    present, absent = {key async for key in array.store.list_prefix(prefix)}, []
    for place in np.ndindex(*map(ceil_div, array.shape, unit)):
        key = array.metadata.encode_chunk_key(place)
        # A listing does not follow links to folders.
        if prefix + key not in present and not await array.store.exists(prefix + key):
            absent.append(key)
            if len(absent) > _MOST_NAMED:
                break
    return absent


def check_chunks(name: str, values: Decoded, request: Request) -> None:
    """An absent chunk leaves no doubt where the fill value is NaN or nodata."""
    array, policy = values.array, request.absent_chunks
    if policy == "fill" or not array.store.supports_listing:
        return
    fill = values.decode(np.array([array.fill_value or 0], array.dtype))[0]
    if np.isnan(fill) or not (absent := sync(_absent(array))):
        return
    names = ", ".join(absent[:_MOST_NAMED]) + (" and more" if absent[_MOST_NAMED:] else "")
    message = (
        f"{name} lacks the chunk{'s' if absent[1:] else ''} {names}. Zarr reads an absent "
        f"chunk as {fill}, and does not store one that is all {fill}. If data was lost, restore "
        "it. If those values are meant, set `absent_chunks: fill`."
    )
    if policy == "error":
        raise DataError(message)
    request.listener.warning(message)
