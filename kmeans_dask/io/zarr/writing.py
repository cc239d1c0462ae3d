"""Writing and reopening kmeans-dask's own Zarr groups: models, labels and ingested tables.

Each group has a *mark*: an attribute with its kind, its format version and the names of its arrays.
Every chunk is stored, and has a checksum.
"""

import base64
import contextlib
import json
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from kmeans_dask.errors import FormatError, SettingError, StoreUnavailableError
from kmeans_dask.io import cf, listing, migrations, source
from kmeans_dask.io.atomic import in_parallel, lacks_chunks, new_output, unfinished_members
from kmeans_dask.io.filesystems import Location, absolute, filesystem, is_url, zarr_store
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.zarr.arrays import ConfirmedArray, retrying

#: The attribute that holds a group's mark, as JSON text.
_MARK = "kmeans_dask"
#: The mark's key for the name of Zarr's chunk key encoding, if that is not "default".
_KEYS = "chunk_keys"
#: The attribute of a group of labels that names its other result arrays, separated by spaces.
RESULTS = "kmeans_dask_results"


def create_array(
    group: Any, name: str, shape: Sequence[int], dtype: Any, chunks: Sequence[int], **options: Any
) -> Any:
    """Create an array that stores every chunk, so that an absent chunk always means damage."""
    keys = json.loads(group.attrs.get(_MARK, "{}")).get(_KEYS, "default")
    options["chunk_key_encoding"] = {"name": keys, "separator": "/"}
    options["compressors"] = [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]
    options["config"] = {"write_empty_chunks": True}
    sides = tuple(max(1, side) for side in chunks)
    return group.create_array(name, shape=shape, dtype=dtype, chunks=sides, **options)


def _mark_of(fs: Any, path: str) -> dict[str, Any]:
    """Return the attribute `kmeans_dask` of the Zarr group at a path, parsed from JSON.

    It holds the group's kind, format version and array names. The result is {} if kmeans-dask wrote
    no group there.
    """
    try:
        return dict(json.loads(json.loads(fs.cat_file(f"{path}/zarr.json"))["attributes"][_MARK]))
    except StoreUnavailableError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _earlier_mark(location: str, kind: str) -> dict[str, Any]:
    """Return the attribute `kmeans_dask` of the group that a write would replace, or {} if none.

    Raise if the location holds anything but a group that kmeans-dask wrote with the same `kind`,
    such as "example data", so that no user's file is lost.
    """
    fs, path = filesystem(location)
    if not fs.exists(path):
        return {}
    mark = _mark_of(fs, path)
    ours = unfinished_members(location) | ({"zarr.json", *mark["members"]} if mark else set())
    if mark.get("kind", kind) != kind or not fs.isdir(path) or listing.names_in(fs, path) - ours:
        raise SettingError(
            f"{location} exists, and holds something other than {kind} written by "
            "kmeans-dask. Choose another path, or remove it yourself."
        )
    return mark


def _consolidate(location: str) -> None:
    """Copy the metadata of a group's arrays into the group's own zarr.json."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        zarr.consolidate_metadata(zarr_store(location, read_only=False), zarr_format=3)


@contextlib.contextmanager
def new_group(location: Location, kind: str, consolidate: bool = False) -> Iterator[Any]:
    """Yield an empty Zarr group to fill, and publish it atomically at `location` afterwards.

    `kind` says what it holds, such as "example data". Only an earlier group of the same kind is
    replaced: anything else at `location` is an error. With `consolidate`, the arrays' metadata is
    also copied into the group's zarr.json.

    An object store cannot rename a folder. There, the new chunks get the key encoding that the
    earlier group does not use, so that both sets can lie side by side. The metadata of both groups
    is always consolidated, so that replacing the one file zarr.json takes readers from one to the
    other.
    """
    location = absolute(location)
    earlier, is_remote = _earlier_mark(location, kind), is_url(location)
    mark: dict[str, Any] = {"kind": kind, "format": migrations.FORMAT_VERSION}
    if is_remote and earlier and _KEYS not in earlier:
        mark[_KEYS] = "v2"
    with new_output(location) as draft:
        # The mark is text, because xarray cannot write nested attributes to netCDF.
        store = zarr_store(draft, read_only=False)
        group = zarr.create_group(store, zarr_format=3, attributes={_MARK: json.dumps(mark)})
        yield group
        mark["members"] = sorted(listing.names_in(*filesystem(draft)) - {"zarr.json"})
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
            _consolidate(location)  # Earlier releases did not consolidate models or tables.


def open_group(location: Location, kind: str) -> Any:
    """Open a Zarr group that kmeans-dask wrote, for reading.

    Raise unless it was written with the same `kind`, such as "example data", and in a format
    version that this release reads.
    """
    fs, path = filesystem(location)
    mark = _mark_of(fs, path)
    if not mark and not fs.exists(path):
        raise FormatError(f"{absolute(location)} does not exist. Check the path.")
    if mark.get("kind") != kind:
        raise FormatError(f"{location} is not {kind} saved by kmeans-dask, or it is damaged.")
    migrations.check_version(mark.get("format"), str(location))
    return zarr.open_group(retrying(zarr_store(location)), mode="r", zarr_format=3)


#: Values in a chunk of a copied coordinate: 2 MB of float64.
_CHUNK_VALUES = 2**18


def copy_coordinates(
    found: cf.Coordinates, dims: tuple[str, ...], group: Any, taken: set[str]
) -> dict[str, str]:
    """Copy an input's coordinates into a Zarr group of labels, so that xarray aligns the two.

    Coordinates whose names are in `taken` are left out. Return the CF attributes `coordinates` and
    `grid_mapping`, to set on an array of the group that has the dimensions `dims`.
    """
    arrays = {n: array for n, array in found.arrays.items() if n not in taken and all(array.shape)}
    for name, array in arrays.items():
        if name not in group:
            _copy(array, group, name)
    on_grid = [name for name, array in arrays.items() if set(array.dims or ()) <= set(dims)]
    auxiliary = " ".join(name for name in on_grid if name not in dims)
    attributes = {"coordinates": auxiliary, "grid_mapping": found.grid_mapping}
    return {name: value for name, value in attributes.items() if value}


def _copy(array: cf.LazyArray, group: Any, name: str) -> None:
    """Copy one coordinate into a group, block by block, with its attributes."""
    attributes = dict(array.attributes)
    if array.dtype.kind in "iuf" and (fill := attributes.get("_FillValue")) is not None:
        as_text = base64.b64encode(struct.pack("<d", fill)).decode()
        attributes["_FillValue"] = as_text if array.dtype.kind == "f" else int(fill)
    dtype = str if array.dtype.kind in "OSTU" else array.dtype.newbyteorder("=")
    sizes = source.regular_blocks(array.shape, array.unit, _CHUNK_VALUES)
    options = {"dimension_names": array.dims or None, "attributes": attributes}
    with warnings.catch_warnings(action="ignore"):  # Zarr warns of types outside its standard.
        copy = create_array(group, name, array.shape, dtype, [side[0] for side in sizes], **options)
        for region in source.regions(sizes):
            values = array.read(region)
            copy[region] = values.astype(str) if values.dtype.kind == "S" else values


def save_tree(location: Location, kind: str, tree: dict[str, Any]) -> None:
    """Save nested dicts, lists, numbers, text and arrays as one Zarr group.

    NumPy arrays become arrays of the group. The rest goes into its attribute `content`. `kind` says
    what is saved, and `load_tree` must be given the same text.
    """
    arrays: dict[str, Any] = {}
    with new_group(location, kind) as group:

        def write(name: str) -> None:
            values = arrays[name]
            create_array(group, name, values.shape, values.dtype, values.shape)[...] = values

        def store(value: Any, name: str) -> Any:
            if isinstance(value, np.ndarray):
                arrays[name] = value
                return {"$array": name}
            if isinstance(value, dict):
                return {key: store(v, f"{name}.{key}".lstrip(".")) for key, v in value.items()}
            if isinstance(value, list | tuple):
                return [store(item, f"{name}.{i}") for i, item in enumerate(value)]
            value = value.item() if isinstance(value, np.generic) else value
            unwritable = isinstance(value, float) and not np.isfinite(value)
            return {"$float": repr(value)} if unwritable else value

        content = store(tree, "")
        in_parallel(write, arrays)  # On an object store, each takes several round trips.
        group.update_attributes({"content": content})


def load_tree(location: Location, kind: str) -> dict[str, Any]:
    """Load what `save_tree` saved. Raise `FormatError` if it is damaged or of another `kind`."""
    group = open_group(location, kind)

    def restored(value: dict[str, Any]) -> Any:
        if "$array" not in value:
            return float(value["$float"]) if "$float" in value else value
        stored = ConfirmedArray(group[value["$array"]], ReadOptions(fingerprint="content"))
        if stored.manifest.first_absent:
            raise ValueError(f"the array {value['$array']} has lost its data")
        return stored.whole()

    try:
        return json.loads(json.dumps(group.attrs["content"]), object_hook=restored)
    except (KeyError, ValueError, RuntimeError) as error:
        raise FormatError(f"{location} is damaged ({error}). Restore it from a copy.") from error
