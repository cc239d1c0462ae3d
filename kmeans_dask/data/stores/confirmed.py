"""A Zarr array whose every read confirms what was found when it was opened.

Zarr itself reads a chunk that has gone, a store that has moved and a 404 as the fill value.
"""

import functools
import io
import json
import math
from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from kmeans_dask.data.packing import ENCODING
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.chunk_files import ChunkFiles
from kmeans_dask.data.stores.chunk_grid import ChunkGrid, chunks_within
from kmeans_dask.data.stores.chunk_manifest import ChunkManifest, digest_of_array
from kmeans_dask.data.stores.lengths import LengthCheck
from kmeans_dask.data.stores.resolving import name_of, on_store
from kmeans_dask.errors import DataError, KMeansDaskError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.file_versions import FileVersion
from kmeans_dask.locations.zarr_stores import Reply, RetryingStore

#: What says how a chunk's bytes become values. Other attributes may change freely.
_LAYOUT = (
    *("shape", "data_type", "chunk_grid", "chunk_key_encoding", "codecs", "fill_value"),
    *("dtype", "chunks", "order", "filters", "compressor", "dimension_separator"),
)
#: A reply that is wrong once may be a cache's or a proxy's.
_ATTEMPTS = 2


class _ConfirmingStore(RetryingStore):
    """For reading the chunks of one array."""

    def __init__(self, array: Any, trust_marks: bool) -> None:
        super().__init__(array.store.inner, array.store.name, array.store.timeout)
        self.grid = ChunkGrid(array)
        self.value_bytes = math.prod(self.grid.unit) * array.dtype.itemsize
        self.inventory = ChunkManifest.take(self, self.grid, trust_marks)
        self._array_name = name_of(array)
        self._lengths = LengthCheck.of(array, self.grid.unit)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        name = key.removeprefix(self.grid.prefix)
        for _ in range(_ATTEMPTS):
            reply = await self.fetch(key, prototype, byte_range)
            fault = await self._fault(key, self.grid.number_of(name), reply, byte_range)
            if fault is None:
                return reply and reply.value
        raise DataError(f"The chunk {name} of {self._array_name} {fault}")

    async def _fault(self, key: str, number: int, reply: Reply | None, part: Any) -> str | None:
        if reply is None:
            if self.inventory.was_absent(number):
                return None
            return "has gone since the store was opened. Restore it, or open the store again."
        # A web server may have answered 404 by mistake at opening.
        may_be_new = self.is_http and self.inventory.was_absent(number)
        # Sizes alone are not worth a further request for each read.
        if (self.inventory.has_marks or self.is_http) and not may_be_new:
            version = reply.version or await self.version(key)
            if version is None or not self.inventory.agrees(number, version):
                return (
                    "has changed since the store was opened. Open it again when it is complete. If "
                    "the store's times or ETags vary by themselves, set `fingerprint: content`."
                )
        if part is None:
            is_whole = self._lengths.passes(reply.value.as_numpy_array())
        elif isinstance(part, RangeByteRequest):
            is_whole = len(reply.value) == part.end - part.start
        else:
            is_whole = len(reply.value) > 0
        return None if is_whole else "is cut short. Restore or rewrite it."


class ConfirmedArray:
    """The array lies on a `RetryingStore`. Without `trust_marks`, ETags and times may change."""

    def __init__(self, array: Any, trust_marks: bool = True) -> None:
        self.array = array
        self.name = name_of(self.array)
        self._store = _ConfirmingStore(self.array, trust_marks)
        self.inventory = self._store.inventory
        self._confirming = on_store(self.array, self._store)
        self._files = ChunkFiles.of(on_store(self.array, self._store.inner))
        inner = self._store.inner
        self._folder = str(inner.root) if isinstance(inner, zarr.storage.LocalStore) else None
        self._documents = self._stored_documents()
        self._layout = self._layout_in(self._documents)

    @classmethod
    def of_input(cls, array: Any, request: Request) -> "ConfirmedArray":
        """Open an array that is part of the input, and so counts in its fingerprint."""
        request.digests.append(functools.partial(digest_of_array, array))
        return cls(array, request.trusts_marks)

    @property
    def reads_in_place(self) -> bool:
        """Whether chunks are plain files, whose bytes are the values."""
        return self._files is not None and not self._files.codecs

    def read(self, selection: tuple[Any, ...]) -> Array:
        """A slice along each axis, or along one of them sorted indices."""
        is_region = all(isinstance(side, slice) for side in selection)
        values = None
        if self._files and is_region:
            values = self._files.read(selection, self._is_unchanged)
        if values is None:
            values = self._read_by_zarr(selection, is_region)
        if self._folder or not self.inventory.has_marks:  # It spares a remote store a request.
            self.confirm_layout()
        return values

    def _is_unchanged(self, name: str) -> bool:
        """Whether a chunk's local file has the version that it had at opening."""
        grid = self._store.grid
        version = FileVersion.of_path(f"{self._folder}/{grid.prefix}{name}")
        return version is not None and self.inventory.agrees(grid.number_of(name), version)

    def _read_by_zarr(self, selection: tuple[Any, ...], is_region: bool) -> Array:
        try:
            return self._confirming[selection] if is_region else self._confirming.oindex[selection]
        except DataError:
            self.confirm_layout()  # Its message says more than that a chunk has changed.
            raise
        except (MemoryError, KMeansDaskError):
            raise
        except Exception as error:  # Each codec has its own exceptions.
            self.confirm_layout()
            region = tuple(s if isinstance(s, slice) else slice(s[0], s[-1] + 1) for s in selection)
            raise DataError(
                f"Cannot read {self._damaged_chunk(region)} of {self.name}: {error}. "
                "Restore or rewrite it."
            ) from error

    def _damaged_chunk(self, region: tuple[slice, ...]) -> str:
        for name, chunk in chunks_within(self.array, region):
            try:
                self._confirming[chunk]
            except Exception:
                return f"chunk {name}"
        return "a chunk"

    def confirm_layout(self) -> None:
        documents = self._stored_documents()
        # Parsing them for every block would slow the reading of uncompressed chunks by a third.
        if documents != self._documents and self._layout_in(documents) != self._layout:
            raise DataError(
                f"{self.name} has been rewritten with another shape, type or encoding since it "
                "was opened. Open it again."
            )

    def _layout_in(self, documents: list[bytes]) -> str:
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
        grid = self._store.grid
        return [self._document(grid.prefix + name) for name in grid.metadata_names]

    def _document(self, key: str) -> bytes:
        """Empty if it is absent."""
        try:
            if self._folder:  # Zarr's way crosses two threads.
                with io.FileIO(f"{self._folder}/{key}") as file:
                    return file.readall()
            reply = sync(self._store.fetch(key, default_buffer_prototype()))
        except (FileNotFoundError, NotADirectoryError):
            return b""
        return reply.value.to_bytes() if reply else b""


def _parsed(document: bytes) -> dict[str, Any]:
    try:
        return json.loads(document)
    except ValueError:
        return {}
