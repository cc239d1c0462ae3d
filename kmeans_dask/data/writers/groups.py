"""Zarr groups that we write. Each carries its kind and format version, and checksums."""

import contextlib
import json
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from kmeans_dask.data.listing import names_in
from kmeans_dask.data.stores.resolving import retrying
from kmeans_dask.data.versions import FORMAT_VERSION, check_version
from kmeans_dask.errors import FormatError, SettingError, StoreUnavailableError
from kmeans_dask.locations import Location, absolute, filesystem, is_url, zarr_store

_MARK = "kmeans_dask"
#: An attribute of a group of labels: the names of its further results, with spaces between them.
RESULTS = "kmeans_dask_results"


def create_array(
    group: Any,
    name: str,
    shape: tuple[int, ...],
    dtype: Any,
    chunks: tuple[int, ...],
    **options: Any,
) -> Any:
    """An array that stores every chunk, so that an absent one is always damage."""
    codecs: list[Any] = [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=tuple(max(1, side) for side in chunks),
        compressors=codecs,
        config={"write_empty_chunks": True},
        **options,
    )


def _mark_of(fs: Any, path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.loads(fs.cat_file(f"{path}/zarr.json"))["attributes"][_MARK]))
    except StoreUnavailableError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _check_replaceable(location: Location, kind: str) -> None:
    fs, path = filesystem(location)
    if fs.exists(path):
        mark = _mark_of(fs, path)
        ours = {"zarr.json", *mark["members"]} if mark.get("kind") == kind else set()
        if not fs.isdir(path) or names_in(fs, path) - ours:
            raise SettingError(
                f"{location} exists, and holds something other than {kind} written by "
                "kmeans-dask. Choose another path, or remove it yourself."
            )


@contextlib.contextmanager
def new_group(location: Location, kind: str, consolidate: bool = False) -> Iterator[Any]:
    """A group to fill. It replaces only an earlier group of its kind.

    On a file system it appears whole or not at all. An object store cannot rename, so there it is
    written in place, and the mark that readers look for comes last.
    """
    _check_replaceable(location, kind)
    fs, path = filesystem(location)
    folder, _, name = path.rpartition("/")
    draft = path if is_url(location) else f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.partial"
    if fs.exists(draft):
        fs.rm(draft, recursive=True)
    try:
        store = zarr_store(location if is_url(location) else draft, read_only=False)
        group = zarr.create_group(store, zarr_format=3)
        yield group
        members = sorted(names_in(fs, draft) - {"zarr.json"})
        # Text, because xarray cannot write nested attributes to netCDF.
        mark = json.dumps({"kind": kind, "format": FORMAT_VERSION, "members": members})
        group.update_attributes({_MARK: mark})
        if consolidate:  # xarray looks for this first, and warns if it is not there.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                zarr.consolidate_metadata(store, zarr_format=3)
        if draft != path:
            _check_replaceable(location, kind)
            if fs.exists(path):
                fs.mv(path, f"{draft}.old")
            fs.mv(draft, path)
            draft += ".old"
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm(draft, recursive=True)
        raise
    if draft != path and fs.exists(draft):
        fs.rm(draft, recursive=True)


def open_group(location: Location, kind: str) -> Any:
    fs, path = filesystem(location)
    mark = _mark_of(fs, path)
    if not mark and not fs.exists(path):
        raise FormatError(f"{absolute(location)} does not exist. Check the path.")
    if mark.get("kind") != kind:
        raise FormatError(f"{location} is not {kind} saved by kmeans-dask, or it is damaged.")
    check_version(mark.get("format"), str(location))
    store = retrying(zarr_store(location))
    return zarr.open_group(store, mode="r", zarr_format=3, use_consolidated=False)
