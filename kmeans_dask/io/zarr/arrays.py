"""Zarr arrays that are checked at every read, and decoded as xarray would decode them.

Zarr itself silently returns the fill value for a chunk that has gone, a store that has moved, and
an HTTP 404. `ConfirmedArray` raises instead. `ZarrReader` adds xarray's dimension names, packing,
nodata and coordinates.
"""

import base64
import functools
import io
import json
import math
import re
import struct
import sys
import zipfile
from collections.abc import Coroutine
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import TIMEOUT
from kmeans_dask.errors import DataError, KMeansDaskError, StoreUnavailableError
from kmeans_dask.io import filesystems, grids, source
from kmeans_dask.io.cf import ENCODING, Coordinates, LazyArray, Packing, encoding_in, listed_names
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.zarr import chunks
from kmeans_dask.io.zarr.chunks import Reply, RetryingStore

#: The name in messages of an array whose store has no path, such as one in memory.
_NAMELESS = "the Zarr array"


def resolved(node: Any) -> Any:
    """Return the caller's open array or group on a `RetryingStore` with an absolute path.

    It then means the same in every process, whatever that process's working folder is. Raise if an
    array no longer matches its store. Appended rows are allowed.
    """
    node = on_store(node, retrying(node.store))
    if not isinstance(node, zarr.Array):
        return node
    if (stored := _found(zarr.AsyncArray.open(node.store_path, node.metadata.zarr_format))) is None:
        raise DataError(
            f"{name_of(node)} is not there: it was moved, or opened by a relative path from "
            "another working folder. Open it again."
        )
    ours, theirs = ((a.dtype, chunks.ChunkGrid(a).unit, a.shape[1:]) for a in (node, stored))
    if ours != theirs or stored.shape < node.shape:
        raise DataError(
            f"{name_of(node)} has been rewritten with another shape or type. Open it again."
        )
    return node


def _found(opening: Coroutine[Any, Any, Any]) -> Any:
    """Wait until Zarr has opened an array or a group. Return it, or None if there is none."""
    try:
        node = sync(opening)
    except StoreUnavailableError:
        raise
    except (OSError, ValueError):
        return None
    return zarr.Array(node) if isinstance(node, zarr.AsyncArray) else zarr.Group(node)


def retrying(store: Any) -> RetryingStore:
    """Wrap a store in a `RetryingStore`. A local folder or zip file gets an absolute path."""
    name = _NAMELESS
    if isinstance(store, RetryingStore):
        return store
    if isinstance(store, LocalStore):
        name = filesystems.absolute(store.root)
        if type(store) is LocalStore:
            store = LocalStore(name, read_only=True)
    elif isinstance(store, ZipStore):
        name = filesystems.absolute(store.path)
        if zipfile.is_zipfile(name):  # A zip file that is being written has no index yet.
            store = sync(ZipStore.open(name, mode="r"))
    elif isinstance(store, FsspecStore):
        url = store.fs.unstrip_protocol(store.path).rstrip("/")
        name = re.sub(r"(?<=//)[^/@]*@|\?.*", "", url)
    # A skipped job only looks at a local store, and must not spend time on importing Dask.
    is_configured = "dask" in sys.modules or not isinstance(store, LocalStore)
    timeout = filesystems.configured_timeout() if is_configured else TIMEOUT
    return RetryingStore(store, name, timeout)


def on_store(node: Any, store: Any) -> Any:
    """Return the same array or group on another store, without reading anything."""
    place = StorePath(store, node.path)
    if isinstance(node, zarr.Array):
        return zarr.Array(zarr.AsyncArray(node.metadata, place))
    return zarr.Group(zarr.AsyncGroup(node.metadata, place))


def name_of(node: Any) -> str:
    """Return the path or URL of an array or group, for messages."""
    name = node.store.name
    return name if name == _NAMELESS else f"{name}/{node.path}".rstrip("/")


def group_around(array: Any) -> Any:
    """Return the group that contains an array, or None if there is none."""
    store, inner = array.store, array.store.inner
    if not array.path:  # The array is its store's root, so the group needs the parent folder.
        if isinstance(inner, LocalStore):
            inner = LocalStore(inner.root.parent, read_only=True)
        elif isinstance(inner, FsspecStore) and "/" in inner.path.rpartition("//")[2].rstrip("/"):
            inner = FsspecStore(inner.fs, True, inner.path.rstrip("/").rpartition("/")[0])
        else:
            return None
        store = RetryingStore(inner, store.name.rpartition("/")[0], store.timeout)
    place = StorePath(store, array.path.rpartition("/")[0])
    return _found(zarr.AsyncGroup.open(place, None, use_consolidated=False))


#: The metadata keys that say how a chunk's bytes become values. Other keys may change freely.
_LAYOUT = (
    *("shape", "data_type", "chunk_grid", "chunk_key_encoding", "codecs", "fill_value"),
    *("dtype", "chunks", "order", "filters", "compressor", "dimension_separator"),
)
#: Reads of a chunk before a fault is believed. One wrong reply may come from a cache or a proxy.
_ATTEMPTS = 2


class _ConfirmingStore(RetryingStore):
    """A store for one array's chunks, which raises for a lost, changed or truncated chunk.

    If `trust_marks` is False, a new ETag or modification time does not count as a change.
    """

    def __init__(self, array: Any, trust_marks: bool) -> None:
        super().__init__(array.store.inner, array.store.name, array.store.timeout)
        self.grid = chunks.ChunkGrid(array)
        self.value_bytes = math.prod(self.grid.unit) * array.dtype.itemsize
        self.manifest = chunks.ChunkManifest(self, self.grid, trust_marks)
        self._array_name = name_of(array)
        self._is_whole = chunks.length_check(array, self.grid.unit)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        name = key.removeprefix(self.grid.prefix)
        for _ in range(_ATTEMPTS):
            reply = await self.fetch(key, prototype, byte_range)
            fault = await self._fault(key, self.grid.number_of(name), reply, byte_range)
            if fault is None:
                return reply[0]
        raise DataError(f"The chunk {name} of {self._array_name} {fault}")

    async def _fault(self, key: str, number: int, reply: Reply, part: Any) -> str | None:
        """Return what is wrong with a chunk, as the end of a sentence, or None if nothing is.

        `number` is the chunk's position in the grid, in C order. `reply` is what was read. `part`
        is the byte range that was asked for, or None for the whole chunk.
        """
        value, version = reply
        if value is None:
            if self.manifest.was_absent(number):
                return None
            return "has gone since the store was opened. Restore it, or open the store again."
        # A web server may have answered 404 by mistake when the array was opened.
        may_be_new = self.is_http and self.manifest.was_absent(number)
        # Sizes alone are not worth a further request for each read.
        if (self.manifest.has_marks or self.is_http) and not may_be_new:
            version = version or await self.version(key)
            if version is None or not self.manifest.agrees(number, version):
                return (
                    "has changed since the store was opened. Open it again when it is complete. If "
                    "the store's times or ETags vary by themselves, set `fingerprint: content`."
                )
        if part is None:
            is_whole = self._is_whole(value.as_numpy_array())
        elif isinstance(part, RangeByteRequest):
            is_whole = len(value) == part.end - part.start
        else:
            is_whole = len(value) > 0
        return None if is_whole else "is cut short. Restore or rewrite it."


class ConfirmedArray(LazyArray):
    """A Zarr array whose reads raise if a chunk, or its shape, type or encoding, has changed.

    Changes count from when this object was created. The array must lie on a `RetryingStore`. If it
    is part of an input, pass that input's `options`: a function is appended to `options.digests`,
    so that the array counts in the input's fingerprint. With `fingerprint="content"`, the chunks'
    ETags and times may change.
    """

    def __init__(self, array: Any, options: ReadOptions | None = None) -> None:
        if options:
            options.digests.append(functools.partial(chunks.digest_of_array, array))
        self.array, self.name = array, name_of(array)
        self.dims, self.shape, self.dtype = dims_of(array), array.shape, array.dtype
        self.attributes = {name: value for name, value in array.attrs.items() if name != V2_DIMS}
        self.attributes |= encoding_of(array) if array.dtype.kind in "iuf" else {}
        self._store = _ConfirmingStore(array, not options or options.trusts_marks)
        self.manifest, self._grid = self._store.manifest, self._store.grid
        self.unit = self._grid.chunk_shape
        self._confirming = on_store(array, self._store)
        self._unwrapped = on_store(array, inner := self._store.inner)
        self._codecs = chunks.fast_codecs(self._unwrapped)
        self._folder = str(inner.root) if isinstance(inner, LocalStore) else None
        self._documents = self._stored_documents()
        self._layout = self._layout_in(self._documents)

    def read(self, selection: tuple[Any, ...]) -> Array:
        """Read part of the array, and return its values without CF decoding.

        `selection` has a slice for each axis. One axis may have an array of indices instead.
        """
        is_region = all(isinstance(side, slice) for side in selection)
        values = None
        if self._codecs is not None and is_region:
            values = chunks.read_files(self._unwrapped, self._codecs, selection, self._is_unchanged)
        if values is None:
            values = self._read_by_zarr(selection, is_region)
        # Where remote chunks have ETags or times, those show a rewrite, which saves a request.
        if self._folder or not self.manifest.has_marks:
            self.probe()
        return np.asarray(values)

    def _is_unchanged(self, name: str) -> bool:
        """Return whether a chunk's local file is as it was when the array was opened."""
        version = filesystems.FileVersion.of_path(f"{self._folder}/{self._grid.prefix}{name}")
        return version is not None and self.manifest.agrees(self._grid.number_of(name), version)

    def _read_by_zarr(self, selection: tuple[Any, ...], is_region: bool) -> Array:
        """Read through Zarr, and turn any failure into an error that names the chunk.

        `is_region` says that `selection` has only slices, and no array of indices.
        """
        try:
            return self._confirming[selection] if is_region else self._confirming.oindex[selection]
        except DataError:
            self.probe()  # If the whole array was rewritten, report that and not a chunk.
            raise
        except (MemoryError, KMeansDaskError):
            raise
        except Exception as error:  # Each codec has its own exceptions.
            self.probe()
            region = tuple(s if isinstance(s, slice) else slice(s[0], s[-1] + 1) for s in selection)
            raise DataError(
                f"Cannot read {self._damaged_chunk(region)} of {self.name}: {error}. "
                "Restore or rewrite it."
            ) from error

    def _damaged_chunk(self, region: tuple[slice, ...]) -> str:
        """Find the first chunk in a block that cannot be read, and name it for a message."""
        for name, chunk in chunks.chunks_within(self.array, region):
            try:
                self._confirming[chunk]
            except Exception:
                return f"chunk {name}"
        return "a chunk"

    def probe(self) -> None:
        """Raise if the array has gone, or its shape, type or encoding has changed."""
        documents = self._stored_documents()
        # Parsing the metadata for every block would slow reads of uncompressed chunks by a third.
        if documents != self._documents and self._layout_in(documents) != self._layout:
            raise DataError(
                f"{self.name} has been rewritten with another shape, type or encoding since it "
                "was opened. Open it again."
            )

    def _layout_in(self, documents: list[bytes]) -> str:
        """Return the metadata that decides how chunks become values, as JSON text to compare.

        `documents` holds the bytes of zarr.json, or of .zarray and .zattrs. Raise if the first is
        empty or damaged, which is taken to mean that the array has gone.
        """
        first, *others = map(_parsed, documents)
        if not first:
            raise DataError(
                f"{self.name} has gone since it was opened: it was moved or removed, or this "
                "process cannot see it. Restore it, or open it where it is now."
            )
        attributes = others[0] if others else first.get("attributes") or {}
        encoding = [attributes.get(name) for name in (*ENCODING, "nodata")]
        return json.dumps([[first.get(name) for name in _LAYOUT], encoding], sort_keys=True)

    def _stored_documents(self) -> list[bytes]:
        """Read the array's metadata files as they are now."""
        return [self._document(self._grid.prefix + name) for name in self._grid.metadata_names]

    def _document(self, key: str) -> bytes:
        """Read one metadata file. Return b"" if it is absent."""
        try:
            if self._folder:  # A read through Zarr is slower, because it crosses two threads.
                with io.FileIO(f"{self._folder}/{key}") as file:
                    return file.readall()
            value, _ = sync(self._store.fetch(key, default_buffer_prototype()))
        except (FileNotFoundError, NotADirectoryError):
            return b""
        return b"" if value is None else value.to_bytes()


def _parsed(document: bytes) -> dict[str, Any]:
    """Parse a JSON metadata file. Return {} if it is empty or damaged."""
    try:
        return json.loads(document)
    except ValueError:
        return {}


def report_absent_chunks(message: str, options: ReadOptions) -> None:
    """Raise the message, give it as a warning, or ignore it, as `absent_chunks` says."""
    if options.absent_chunks == "error":
        raise DataError(message)
    if options.absent_chunks == "warn":
        options.listener.warning(message)


#: The attribute in which xarray stores dimension names in version 2 of Zarr.
V2_DIMS = "_ARRAY_DIMENSIONS"


def dims_of(array: Any) -> tuple[str, ...] | None:
    """Return the dimension names of a Zarr array or xarray variable, or None if one is missing."""
    if not hasattr(array, "metadata"):  # An xarray variable.
        return array.dims
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get(V2_DIMS)
    return tuple(dims) if dims and all(dims) and len(dims) == array.ndim else None


def encoding_of(array: Any) -> dict[str, Any]:
    """Return an array's packing and fill value, from wherever xarray stores them in Zarr."""
    found = encoding_in(array.attrs)
    if V2_DIMS in array.attrs and array.metadata.zarr_format == 2 and array.fill_value is not None:
        found["_FillValue"] = array.fill_value
    if isinstance(text := found.get("_FillValue"), str):  # Version 3 holds a float as base64.
        number = struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else text
        found["_FillValue"] = float(number)
    return found


class ZarrReader(ConfirmedArray, grids.ArrayReader):
    """A Zarr array of numbers, unpacked and with NaN for nodata."""

    def __init__(self, array: Any, options: ReadOptions) -> None:
        source.check_numbers(array.dtype, name_of(array))
        super().__init__(array, options)
        # Coordinates are opened later with these options. The caller's listener may not pickle.
        self._options = ReadOptions(fingerprint=options.fingerprint, digests=options.digests)
        self._columns, self.is_regular = options.columns, not chunks.is_rectilinear(array)
        self._packing = Packing(array.dtype, self.attributes | encoding_of(array), options.nodata)
        self._check_chunks(options)
        self.dtype, self.masked = self._packing.dtype, self._packing.masked
        is_one_column_of_chunks = self.unit[1:] == self.shape[1:]
        # Without codecs, the chunks are uncompressed local files.
        is_plain = self._codecs == [] and self.dtype == array.dtype
        self.decodes = self.masked or not (is_plain and is_one_column_of_chunks)
        self.lies_ready, self.is_remote = not self.decodes, array.store.is_remote
        self._group = group_around(array) if self.dims else None

    def _check_chunks(self, options: ReadOptions) -> None:
        """Raise or warn about absent chunks, as `absent_chunks` says, unless they read as missing.

        If the fill value is NaN or nodata, absent chunks are simply missing values.
        """
        if not (absent := self.manifest.first_absent) or options.absent_chunks == "fill":
            return
        fill = self._packing.decode(np.array([self.array.fill_value or 0], self.array.dtype))[0]
        more = " and more" if len(absent) > chunks.MOST_NAMED else ""
        names = ", ".join(absent[: chunks.MOST_NAMED]) + more
        if not np.isnan(fill):
            report_absent_chunks(
                f"{self.name} lacks the chunk{'s' if absent[1:] else ''} {names}. Zarr reads an "
                f"absent chunk as {fill}, and does not store one that is all {fill}. If data was "
                "lost, restore it. If those values are meant, set `absent_chunks: fill`.",
                options,
            )

    def read(self, selection: tuple[Any, ...]) -> Array:
        return np.asarray(self._packing.decode(super().read(selection)))

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        labels = self._group.get(self.dims[axis]) if self.dims and self._group is not None else None
        if getattr(labels, "shape", None) != (self.shape[axis],):
            return None
        return grids.coordinate_names(ConfirmedArray(labels, self._options), self._columns)

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        """Return the coordinates along `dims`, the scalar ones, and the `bounds` that they name."""
        group: Any = self._group
        names = () if group is None else (*dims, *listed_names(self.attributes, group.attrs))
        found = {name: node for name in names if hasattr(node := group.get(name), "shape")}
        found = {n: a for n, a in found.items() if not a.ndim or set(dims_of(a) or "?") <= {*dims}}
        bounds = [node.attrs.get("bounds") for node in found.values()]
        found |= {name: group[name] for name in bounds if name and name in group}
        arrays = {name: ConfirmedArray(node, self._options) for name, node in found.items()}
        return Coordinates(arrays, self.attributes.get("grid_mapping"))
