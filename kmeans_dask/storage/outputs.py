"""Zarr groups that we write. Each carries its kind and format version, and checksums."""

import contextlib
import json
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from kmeans_dask.errors import FormatError, SettingError
from kmeans_dask.locations import Location, absolute, filesystem, is_url, zarr_store

FORMAT_VERSION = 1
_MARK = "kmeans_dask"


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
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _names_in(fs: Any, path: str) -> set[str]:
    return {entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False)}


def _check_replaceable(location: Location, kind: str) -> None:
    fs, path = filesystem(location)
    if fs.exists(path):
        mark = _mark_of(fs, path)
        ours = {"zarr.json", *mark["members"]} if mark.get("kind") == kind else set()
        if not fs.isdir(path) or _names_in(fs, path) - ours:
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
        members = sorted(_names_in(fs, draft) - {"zarr.json"})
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
    if not fs.exists(path):
        raise FormatError(f"{absolute(location)} does not exist. Check the path.")
    mark = _mark_of(fs, path)
    if mark.get("kind") != kind:
        raise FormatError(f"{location} is not {kind} saved by kmeans-dask, or it is damaged.")
    check_version(mark.get("format"), str(location))
    return zarr.open_group(zarr_store(location), mode="r", zarr_format=3, use_consolidated=False)


def check_version(version: object, name: str) -> None:
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade kmeans-dask."
        )


def save_tree(location: Location, kind: str, tree: dict[str, Any]) -> None:
    """Save nested dicts, lists, numbers, text and arrays. Arrays become members of the group."""
    with new_group(location, kind) as group:

        def store(value: Any, name: str) -> Any:
            if isinstance(value, np.ndarray):
                create_array(group, name, value.shape, value.dtype, value.shape)[...] = value
                return {"$array": name}
            if isinstance(value, dict):
                return {key: store(v, f"{name}.{key}".lstrip(".")) for key, v in value.items()}
            if isinstance(value, list | tuple):
                return [store(item, f"{name}.{i}") for i, item in enumerate(value)]
            value = value.item() if isinstance(value, np.generic) else value
            unwritable = isinstance(value, float) and not np.isfinite(value)
            return {"$float": repr(value)} if unwritable else value

        group.update_attributes({"content": store(tree, "")})


def load_tree(location: Location, kind: str) -> dict[str, Any]:
    group = open_group(location, kind)

    def fetch(value: Any) -> Any:
        if isinstance(value, list):
            return [fetch(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            array = group[value["$array"]]
            if array.size and array.nchunks_initialized < array.nchunks:
                raise ValueError(f"the array {value['$array']} has lost its data")
            return array[...]
        if "$float" in value:
            return float(value["$float"])
        return {key: fetch(item) for key, item in value.items()}

    try:
        return fetch(group.attrs["content"])
    except (KeyError, ValueError, RuntimeError) as error:
        raise FormatError(f"{location} is damaged ({error}). Restore it from a copy.") from error


def prove_writable(location: str) -> None:
    """Raise unless this process sees the same folder as the one that made it, and can write."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise FileNotFoundError(f"{location} does not exist there")
    trial = f"{path}/.{uuid.uuid4().hex}.trial"
    fs.pipe_file(trial, b"")
    fs.rm_file(trial)
