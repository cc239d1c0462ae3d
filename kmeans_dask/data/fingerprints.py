"""The files behind an input, to tell whether it has changed without reading it."""

import functools
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from kmeans_dask.data.digests import FilesDigest
from kmeans_dask.errors import DataError
from kmeans_dask.locations import filesystem
from kmeans_dask.locations.file_systems import is_http
from kmeans_dask.locations.file_versions import FileVersion

#: The files by which a Zarr array or group is known.
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def files_under(location: str) -> dict[str, dict[str, Any]]:
    """Details of each file, by its path below `location`. A single file has the path ""."""
    fs, path = filesystem(location)
    if is_http(fs):  # Its listings give no details.
        names = fs.find(path) if fs.isdir(path) else filter(fs.exists, [path])
        found = {name: fs.info(name) for name in names}
    else:
        found = fs.find(path, detail=True)
    linked = [name for name, details in found.items() if details.get("islink")]
    for name in linked:  # A link's own time says nothing about what it points to.
        del found[name]
        real = fs.info(name)["destination"]
        target = real if real.startswith("/") else f"{name.rpartition('/')[0]}/{real}"
        found |= {f"{name}/{key}".rstrip("/"): d for key, d in files_under(target).items()}
    return {name.removeprefix(path).lstrip("/"): details for name, details in found.items()}


def fingerprint_files(locations: Iterable[str], content: bool = False, extra: object = None) -> str:
    """A digest of `extra`, and of each file's name, size and ETag or modification time.

    It covers the bytes instead with `content`, and wherever a store gives neither ETag nor time.
    """
    digest = FilesDigest(content, extra)
    for location in locations:
        fs, path = filesystem(location)
        if is_http(fs) and any(fs.exists(f"{path}/{mark}") for mark in ZARR_MARKS):
            digest.add("", FileVersion(), functools.partial(_fingerprint_zarr, location, content))
            continue
        for name, details in sorted(files_under(location).items()):
            file = f"{path}/{name}".rstrip("/")
            digest.add(name, FileVersion.of(details), functools.partial(_hash, fs, file))
    return digest.finish()


def _hash(fs: Any, path: str) -> str:
    with fs.open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint_zarr(location: str, content: bool) -> str:
    """A web server need not list a store's files, but its metadata names them."""
    from kmeans_dask.data.stores.fingerprints import fingerprint_arrays
    from kmeans_dask.data.stores.nodes import arrays_in, open_node

    node = open_node(location)
    if hasattr(node, "shape"):
        return fingerprint_arrays([node], content)
    if "kmeans_dask" in node.attrs:  # Our own groups name their members.
        arrays = [node[name] for name in json.loads(node.attrs["kmeans_dask"])["members"]]
    elif not (arrays := list(arrays_in(node).values())):
        raise DataError(f"Cannot list the arrays in {location}. Name each by its own path.")
    return json.dumps(dict(node.attrs), sort_keys=True) + fingerprint_arrays(arrays, content)
