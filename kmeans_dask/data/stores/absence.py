"""Chunks that a store lacks when it is opened. Zarr reads them as its fill value."""

import numpy as np

from kmeans_dask.data.packing import Packing
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.chunk_manifest import MOST_NAMED
from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.errors import DataError


def check_chunks(stored: ConfirmedArray, packing: Packing, request: Request) -> None:
    """An absent chunk leaves no doubt where the fill value is NaN or nodata."""
    policy, absent = request.absent_chunks, stored.inventory.first_absent
    if policy == "fill" or not absent:
        return
    fill = packing.decode(np.array([stored.array.fill_value or 0], stored.array.dtype))[0]
    if np.isnan(fill):
        return
    names = ", ".join(absent[:MOST_NAMED]) + (" and more" if absent[MOST_NAMED:] else "")
    message = (
        f"{stored.name} lacks the chunk{'s' if absent[1:] else ''} {names}. Zarr reads an absent "
        f"chunk as {fill}, and does not store one that is all {fill}. If data was lost, restore "
        "it. If those values are meant, set `absent_chunks: fill`."
    )
    if policy == "error":
        raise DataError(message)
    request.listener.warning(message)
