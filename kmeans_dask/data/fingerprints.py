"""A digest of all the files under some paths, such as those of a saved model."""

import json
from collections.abc import Iterable

from kmeans_dask.data.listing import list_all
from kmeans_dask.data.manifest import Manifest, digest_files
from kmeans_dask.errors import DataError
from kmeans_dask.locations import Location, absolute, filesystem
from kmeans_dask.locations.file_systems import is_http
from kmeans_dask.locations.file_versions import wait_for_new_times

#: The files by which a Zarr array or group is known.
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def fingerprint_files(
    locations: Iterable[Location], content: bool = False, extra: object = None
) -> str:
    """A digest of `extra`, and of each file's name, size and ETag or modification time.

    It covers the bytes instead with `content`, and wherever a store gives neither ETag nor time.
    """
    digests = [_digest_of(absolute(location), content) for location in locations]
    return digest_files((), str, content, (extra, digests))


def _digest_of(location: str, content: bool) -> str:
    fs, path = filesystem(location)
    if is_http(fs) and any(fs.exists(f"{path}/{mark}") for mark in ZARR_MARKS):
        return _fingerprint_zarr(location, content)
    root, versions = list_all(location)
    wait_for_new_times(versions.values())
    return Manifest(location, "", root, side_files=versions).digest(content)


def _fingerprint_zarr(location: str, content: bool) -> str:
    """A web server need not list a store's files, but its metadata names them."""
    from kmeans_dask.data.stores.chunk_manifest import digest_of_array
    from kmeans_dask.data.stores.nodes import arrays_in, open_node

    node = open_node(location)
    if hasattr(node, "shape"):
        return digest_of_array(node, content)
    if "kmeans_dask" in node.attrs:  # Our own groups name their members.
        arrays = [node[name] for name in json.loads(node.attrs["kmeans_dask"])["members"]]
    elif not (arrays := list(arrays_in(node).values())):
        raise DataError(f"Cannot list the arrays in {location}. Name each by its own path.")
    digests = [digest_of_array(array, content) for array in arrays]
    return json.dumps([dict(node.attrs), digests], sort_keys=True)
