"""Zarr groups that we write. Each carries its kind and format version, and checksums."""

import contextlib
import json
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
from kmeans_dask.locations.writing import lacks_chunks, new_output, unfinished_members

_MARK = "kmeans_dask"
#: In the mark: Zarr's name for the encoding of the chunks' keys, if it is not "default".
_KEYS = "chunk_keys"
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
    keys = json.loads(group.attrs.get(_MARK, "{}")).get(_KEYS, "default")
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=tuple(max(1, side) for side in chunks),
        chunk_key_encoding={"name": keys, "separator": "/"},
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


def _earlier_mark(location: str, kind: str) -> dict[str, Any]:
    """The mark of the group that would be replaced, if any. Raises if anything else is there."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        return {}
    mark = _mark_of(fs, path)
    ours = unfinished_members(location) | ({"zarr.json", *mark["members"]} if mark else set())
    if mark.get("kind", kind) != kind or not fs.isdir(path) or names_in(fs, path) - ours:
        raise SettingError(
            f"{location} exists, and holds something other than {kind} written by "
            "kmeans-dask. Choose another path, or remove it yourself."
        )
    return mark


def _consolidate(location: str) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        zarr.consolidate_metadata(zarr_store(location, read_only=False), zarr_format=3)


@contextlib.contextmanager
def new_group(location: Location, kind: str, consolidate: bool = False) -> Iterator[Any]:
    """Yield a group to fill. It replaces only an earlier group of its kind, and appears whole.

    An object store cannot rename a folder. There, the new chunks get the key encoding that the
    earlier group does not use, so that both sets can lie side by side. The metadata of both groups
    is consolidated, so that replacing the one file zarr.json takes readers from one to the other.
    """
    location = absolute(location)
    earlier, is_remote = _earlier_mark(location, kind), is_url(location)
    mark: dict[str, Any] = {"kind": kind, "format": FORMAT_VERSION}
    if is_remote and earlier and _KEYS not in earlier:
        mark[_KEYS] = "v2"
    with new_output(location) as draft:
        # The mark is text, because xarray cannot write nested attributes to netCDF.
        store = zarr_store(draft, read_only=False)
        group = zarr.create_group(store, zarr_format=3, attributes={_MARK: json.dumps(mark)})
        yield group
        mark["members"] = sorted(names_in(*filesystem(draft)) - {"zarr.json"})
        group.update_attributes({_MARK: json.dumps(mark)})
        if lacks_chunks(draft):
            raise OSError(
                f"Some chunks of {location} were not stored. Check that every worker sees the "
                "same folder, and that no other process is writing the same result."
            )
        if consolidate or is_remote:
            _consolidate(draft)
        if _earlier_mark(location, kind) != earlier and is_remote:
            raise OSError(f"Another process has written {location} in the meantime. Try again.")
        if is_remote and earlier and not open_group(location, kind).metadata.consolidated_metadata:
            _consolidate(location)  # Earlier releases did not, for models and tables.


def open_group(location: Location, kind: str) -> Any:
    fs, path = filesystem(location)
    mark = _mark_of(fs, path)
    if not mark and not fs.exists(path):
        raise FormatError(f"{absolute(location)} does not exist. Check the path.")
    if mark.get("kind") != kind:
        raise FormatError(f"{location} is not {kind} saved by kmeans-dask, or it is damaged.")
    check_version(mark.get("format"), str(location))
    store = retrying(zarr_store(location))
    return zarr.open_group(store, mode="r", zarr_format=3)
