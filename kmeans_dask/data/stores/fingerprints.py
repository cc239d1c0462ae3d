"""The files of Zarr arrays, known from their metadata, since not every store can list them."""

import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from kmeans_dask.data.digests import FilesDigest
from kmeans_dask.data.stores.chunk_grid import ChunkGrid
from kmeans_dask.data.stores.inventory import versions_of


def fingerprint_arrays(arrays: Iterable[Any], content: bool) -> str:
    digest = FilesDigest(content)
    for array in arrays:
        store, grid = array.store, ChunkGrid(array)
        names = itertools.chain(grid.metadata_names, grid.names())
        for name, version in versions_of(store, grid.prefix, names):
            if version is not None:
                digest.add(name, version, functools.partial(_hash, store, grid.prefix + name))
    return digest.finish()


def _hash(store: Any, key: str) -> str:
    value = sync(store.get(key, default_buffer_prototype()))
    return "" if value is None else hashlib.sha256(value.as_numpy_array()).hexdigest()
