"""Zarr objects, tied to a place that means the same in every process and at every time."""

import re
import zipfile
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from kmeans_dask.data.stores.chunk_grid import ChunkGrid
from kmeans_dask.errors import DataError, StoreUnavailableError
from kmeans_dask.locations import absolute
from kmeans_dask.locations.retries import configured_timeout
from kmeans_dask.locations.zarr_stores import RetryingStore

_NAMELESS = "the Zarr array"


def resolved(node: Any) -> Any:
    """The caller's array or group on a `RetryingStore`, with an absolute path and its options."""
    node = on_store(node, retrying(node.store))
    if isinstance(node, zarr.Array):
        _check_current(node)
    return node


def _check_current(array: Any) -> None:
    """The object may be older than what its store holds now. Only rows may have been added."""
    try:
        stored = zarr.Array(
            sync(zarr.AsyncArray.open(array.store_path, array.metadata.zarr_format))
        )
    except StoreUnavailableError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(
            f"{name_of(array)} is not there: it was moved, or opened by a relative path from "
            "another working folder. Open it again."
        ) from error
    ours, theirs = ((a.dtype, ChunkGrid(a).unit, a.shape[1:]) for a in (array, stored))
    if ours != theirs or stored.shape < array.shape:
        raise DataError(
            f"{name_of(array)} has been rewritten with another shape or type. Open it again."
        )


def retrying(store: Any) -> RetryingStore:
    name = _NAMELESS
    if isinstance(store, RetryingStore):
        return store
    if isinstance(store, LocalStore):
        name = absolute(store.root)
        if type(store) is LocalStore:
            store = LocalStore(name, read_only=True)
    elif isinstance(store, ZipStore):
        name = absolute(store.path)
        if zipfile.is_zipfile(name):  # One that is being written has no directory yet.
            store = sync(ZipStore.open(name, mode="r"))
    elif isinstance(store, FsspecStore):
        url = store.fs.unstrip_protocol(store.path).rstrip("/")
        name = re.sub(r"(?<=//)[^/@]*@|\?.*", "", url)
    return RetryingStore(store, name, configured_timeout())


def on_store(node: Any, store: Any) -> Any:
    """Nothing is read."""
    place = StorePath(store, node.path)
    if isinstance(node, zarr.Array):
        return zarr.Array(zarr.AsyncArray(node.metadata, place))
    return zarr.Group(zarr.AsyncGroup(node.metadata, place))


def name_of(node: Any) -> str:
    name = node.store.name
    return name if name == _NAMELESS else f"{name}/{node.path}".rstrip("/")


def group_around(array: Any) -> Any:
    """None if the array lies in no group."""
    store = array.store if array.path else _parent(array.store)
    if store is None:
        return None
    place = StorePath(store, array.path.rpartition("/")[0])
    try:
        return zarr.Group(sync(zarr.AsyncGroup.open(place, None, use_consolidated=False)))
    except StoreUnavailableError:
        raise
    except (OSError, ValueError):
        return None


def _parent(store: RetryingStore) -> RetryingStore | None:
    """The folder above, with the same options."""
    inner = store.inner
    if isinstance(inner, LocalStore):
        inner = LocalStore(inner.root.parent, read_only=True)
    elif isinstance(inner, FsspecStore) and "/" in inner.path.rpartition("//")[2].rstrip("/"):
        inner = FsspecStore(inner.fs, True, inner.path.rstrip("/").rpartition("/")[0])
    else:
        return None
    return RetryingStore(inner, store.name.rpartition("/")[0], store.timeout)
