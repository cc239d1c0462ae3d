"""The chunk files of a Zarr array: their keys and versions, and the ways to fetch them.

The keys come from the array's metadata, because not every store can list its files. `RetryingStore`
fetches any file, with time limits and retries. `read_files` is a faster way for local chunks.
"""

import asyncio
import copy
import functools
import hashlib
import itertools
import math
import os
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import numcodecs
import numpy as np
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.errors import SettingError
from kmeans_dask.io import filesystems, joining, manifest, source
from kmeans_dask.io.filesystems import TREE_WAITS, FileVersion, transfer_seconds

T = TypeVar("T")

#: Requests to a web server before a 404 is believed. Proxies give stray ones, and Zarr would read
#: those as fill values or as absent attributes.
_ASKS_BEFORE_ABSENT = 2
#: Azure cannot send the last bytes of a file, where a shard has its index, without their offset.
#: Nor can the emulator on which Google's store is tested.
_WITHOUT_SUFFIXES = ("az:", "abfs:", "abfss:", "gs:", "gcs:")

#: The value of a key, or None if there is no such key, and its version if a web server sent that.
Reply = tuple[Any, FileVersion | None]


class RetryingStore(Store):
    """A wrapper that gives another Zarr store time limits and retries.

    `name` is the path or URL of the store's root, without credentials. This is not a subclass of
    Zarr's `WrapperStore`, which would forward methods that later versions add without any retry.
    """

    supports_writes = property(lambda self: self._inner.supports_writes)
    supports_deletes = property(lambda self: self._inner.supports_deletes)
    supports_listing = property(lambda self: self._inner.supports_listing)

    def __init__(self, inner: Any, name: str, timeout: float) -> None:
        super().__init__(read_only=inner.read_only)
        self.name, self.timeout = name, timeout
        self.value_bytes = 0  #: The expected bytes of a value. Larger reads get more time.
        self.is_http = isinstance(inner, FsspecStore) and filesystems.is_http(inner.fs)
        self.is_remote = not isinstance(inner, LocalStore | MemoryStore | ZipStore)
        self._inner, self._process = inner, os.getpid()

    @property
    def inner(self) -> Any:
        """The wrapped store. A forked child gets a copy, so as not to share sockets or files."""
        if self._process != os.getpid():
            is_zipped = isinstance(self._inner, ZipStore) and self._inner.read_only
            if is_zipped or isinstance(self._inner, FsspecStore):
                self._inner = copy.deepcopy(self._inner)
            self._process = os.getpid()
        return self._inner

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._inner, ZipStore) and not self._inner.read_only:
            # Unpickling it would empty the file.
            raise SettingError(f"{self.name} is open for writing. Close it, and pass its path.")
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=os.getpid())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RetryingStore) and self._inner == other._inner

    def __repr__(self) -> str:
        return self.name

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.inner.with_read_only(read_only), self.name, self.timeout)

    async def retried(self, call: Callable[[], Awaitable[T]], key: str, extra: float = 0) -> T:
        """Await `call()`, and retry it after transient errors.

        `key` names the store's entry in errors. Each attempt may take `extra` seconds more than the
        timeout.
        """
        name = f"{self.name}/{key}".rstrip("/")
        return await filesystems.retried(call, name, self.timeout, extra)

    async def fetch(self, key: str, prototype: Any, byte_range: Any = None) -> Reply:
        """Read a key's value, or a byte range of it, into a buffer of Zarr's `prototype`."""
        extra = transfer_seconds(self.value_bytes)
        if self.is_http:
            body, version = await self._ask("GET", key, byte_range, extra)
            return None if body is None else prototype.buffer.from_bytes(body), version
        if isinstance(byte_range, SuffixByteRequest) and self.name.startswith(_WITHOUT_SUFFIXES):
            if not (version := await self.version(key)):
                return None, None
            size = version.size or 0
            byte_range = RangeByteRequest(max(size - byte_range.suffix, 0), size)
        value = await self.retried(lambda: self.inner.get(key, prototype, byte_range), key, extra)
        return value, None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return (await self.fetch(key, prototype, byte_range))[0]

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def version(self, key: str) -> FileVersion | None:
        """Return a key's size and ETag or modification time, or None if there is no such key."""
        if self.is_http:
            return (await self._ask("HEAD", key))[1]
        if isinstance(store := self.inner, LocalStore):
            return FileVersion.of_path(f"{store.root}/{key}")
        if not isinstance(store, FsspecStore):
            if not await self.retried(lambda: store.exists(key), key):
                return None
            is_zipped = isinstance(store, ZipStore)
            return FileVersion.of_path(str(store.path)) if is_zipped else FileVersion()
        try:
            details = await self.retried(lambda: store.fs._info(self.path_of(key)), key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileVersion.of(details) if details["type"] != "directory" else None

    def path_of(self, key: str) -> str:
        """Return a key's path in the file system of a wrapped `FsspecStore`."""
        return f"{self.inner.path.rstrip('/')}/{key}" if self.inner.path else key

    async def exists(self, key: str) -> bool:
        return await self.version(key) is not None

    async def set(self, key: str, value: Any) -> None:
        await self.retried(lambda: self.inner.set(key, value), key, transfer_seconds(len(value)))

    async def delete(self, key: str) -> None:
        await self.retried(lambda: self.inner.delete(key), key)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self.inner.list_prefix, prefix, TREE_WAITS * self.timeout)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self.inner.list_dir, prefix, 0)

    async def _listed(self, listing: Any, prefix: str, extra: float) -> AsyncIterator[str]:
        """Yield the keys from `listing(prefix)`. The whole listing is retried, so no key repeats.

        Each attempt may take `extra` seconds more than the timeout. A web server that forbids
        listings gives no keys.
        """

        async def whole() -> Iterable[str]:
            try:
                return [key async for key in listing(prefix)]
            except Exception as error:
                # The server forbids listings.
                if self.is_http and getattr(error, "status", None) == 403:
                    return []
                raise

        for key in await self.retried(whole, prefix, extra):
            yield key

    async def _ask(self, method: str, key: str, part: Any = None, extra: float = 0) -> Reply:
        """Send an HTTP request with retries. The key is absent if it repeatedly gets a 404.

        `part` is one of Zarr's byte range requests, or None for the whole value. Each attempt may
        take `extra` seconds more than the timeout.
        """
        for _ in range(_ASKS_BEFORE_ABSENT):
            if reply := await self.retried(lambda: self._request(method, key, part), key, extra):
                return reply
        return None, None

    async def _request(self, method: str, key: str, part: Any) -> Reply | None:
        """Send one HTTP request for a key. Return None for a 404.

        `part` is one of Zarr's byte range requests, or None for the whole value. fsspec's own read
        is not used, because it drops the ETag, and mistakes a whole file for the range that it
        asked for.
        """
        fs = self.inner.fs
        # A server that compresses a reply gives it another size and ETag.
        headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if (wanted := _range_slice(part)).start is not None:
            last = "" if wanted.stop is None else wanted.stop - 1
            span = wanted.start if wanted.start < 0 else f"{wanted.start}-{last}"
            headers["Range"] = f"bytes={span}"
        options = fs.kwargs | {"headers": headers}
        session, url = await fs.set_session(), fs.encode_url(self.path_of(key))
        async with session.request(method, url, **options) as response:
            if response.status == 404:
                return None
            # The server allows only GET.
            if method == "HEAD" and response.status in (403, 405, 501):
                return await self._request("GET", key, None)
            if not response.ok and response.status != 416:  # A range past the end is empty.
                error = OSError(f"{self.name}/{key} answers with HTTP status {response.status}")
                vars(error)["status"] = response.status  # `retried` decides by this attribute.
                raise error
            body = await response.read() if response.ok else b""
        if response.status != 200:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
        elif method == "HEAD":
            is_packed = response.headers.get("Content-Encoding", "identity") != "identity"
            size = "" if is_packed else response.headers.get("Content-Length", "")
        else:
            size, body = str(len(body)), body[wanted]
        details = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
        return body, FileVersion.of(details | {"size": int(size) if size.isdigit() else None})


def _range_slice(part: Any) -> slice:
    """Convert one of Zarr's byte range requests, or None, to a slice."""
    if part is None:
        return slice(None)
    if isinstance(part, RangeByteRequest):
        return slice(part.start, part.end)
    return slice(part.offset if isinstance(part, OffsetByteRequest) else -part.suffix, None)


def is_rectilinear(array: Any) -> bool:
    """Return whether an array has a rectilinear chunk grid, whose chunks may differ in size."""
    return array.metadata.to_dict().get("chunk_grid", {}).get("name") == "rectilinear"


class ChunkGrid:
    """The grid of a Zarr array's stored files, which are its shards if it is sharded.

    `shape` counts the files along each axis, and `unit` is the shape of the largest file. Files are
    numbered in C order. `chunk_shape` is the shape of the largest chunk. In a sharded array that is
    a chunk inside a shard, which can be read on its own.
    """

    def __init__(self, array: Any) -> None:
        self._metadata = array.metadata
        self.prefix = f"{array.path}/".lstrip("/")
        if is_rectilinear(array):
            self.shape = tuple(map(len, array.write_chunk_sizes))
            self.unit = tuple(max(side, default=1) for side in array.write_chunk_sizes)
            self.chunk_shape = tuple(max(side, default=1) for side in array.read_chunk_sizes)
        else:
            self.chunk_shape = tuple(array.chunks)
            self.unit = tuple(max(1, side) for side in array.shards or array.chunks)
            self.shape = tuple(map(ceil_div, array.shape, self.unit))
        is_v2 = array.metadata.zarr_format == 2
        self.metadata_names = (".zarray", ".zattrs") if is_v2 else ("zarr.json",)

    def names(self) -> Iterator[str]:
        """Yield the key of every file, relative to `prefix`, in C order."""
        return map(self._metadata.encode_chunk_key, itertools.product(*map(range, self.shape)))

    def number_of(self, name: str) -> int:
        """Return the number of the file with this key, relative to `prefix`."""
        place = tuple(map(int, re.findall(r"\d+", name)))
        return int(np.ravel_multi_index(place, self.shape)) if self.shape else 0


def chunks_within(array: Any, region: source.Region) -> Iterator[tuple[str, source.Region]]:
    """Yield the key and the slices of each stored file that a block of the array touches."""
    regular = source.regular_blocks(array.shape, ChunkGrid(array).unit, 1)
    sizes = array.write_chunk_sizes if is_rectilinear(array) else regular
    edges = [[0, *itertools.accumulate(side)] for side in sizes]
    touched = ([i for i, _ in pieces] for pieces in map(joining.pieces_of, edges, region))
    for place in itertools.product(*touched):
        chunk = tuple(slice(own[i], own[i + 1]) for own, i in zip(edges, place, strict=True))
        yield array.metadata.encode_chunk_key(place), chunk


#: The bytes of a Blosc header that give the compressed length.
_BLOSC_LENGTH = slice(12, 16)
#: In a shard's index, the offset of a chunk that is not stored.
_NOT_STORED = 2**64 - 1


def is_whole_blosc(data: Array) -> bool:
    """Return whether Blosc data is as long as its header says. Blosc itself reads past the end."""
    length = int.from_bytes(data[_BLOSC_LENGTH].tobytes(), "little")
    return _BLOSC_LENGTH.stop <= length <= len(data)


def length_check(array: Any, file_shape: tuple[int, ...]) -> Callable[[Array], bool]:
    """Return a function that says whether the bytes of one of the array's files are complete.

    `file_shape` is the shape of the chunk or Zarr shard that one file holds. The function catches
    the truncations that the codecs miss: of Blosc data, and of a shard whose index comes first. An
    index that comes last is lost with the end of its file, which Zarr notices.
    """
    metadata, index_entries = array.metadata.to_dict(), 0
    if metadata["zarr_format"] == 2:
        is_blosc = any(codec.codec_id == "blosc" for codec in array.compressors)
    else:
        last = metadata["codecs"][-1]
        is_blosc = last["name"] in ("blosc", "numcodecs.blosc")
        settings = last.get("configuration", {})
        if settings.get("index_location") == "start" and not is_rectilinear(array):
            index_entries = math.prod(map(ceil_div, file_shape, settings["chunk_shape"]))
    return is_whole_blosc if is_blosc else functools.partial(_is_whole_file, index_entries)


def _is_whole_file(index_entries: int, data: Array) -> bool:
    """Return whether a chunk file's bytes are not empty, and hold all that its index names.

    `index_entries` is the number of chunks in the index at the start of a Zarr shard, or 0 if the
    file starts with no index. Zarr would read an empty shard, or the lost end of one, as fill
    values.
    """
    index_bytes = 16 * index_entries
    if len(data) <= index_bytes:
        return False
    index = np.frombuffer(data[:index_bytes].tobytes(), "<u8").reshape(-1, 2)
    return bool((index[index[:, 0] != _NOT_STORED].sum(axis=1) <= len(data)).all())


#: The chains of codecs that Zarr, xarray and kmeans-dask write by default.
_CHAINS = {(*first, *last) for first in ((), ("zstd",), ("blosc",)) for last in ((), ("crc32c",))}
#: A sentinel for the end of the output. A codec does not say how much it wrote, so it wrote too
#: little if the sentinel is still there.
_UNWRITTEN = np.frombuffer(bytes.fromhex("9b1fe7c35a0d48b6"), np.uint8)


def fast_codecs(array: Any) -> list[Any] | None:
    """Return the codecs with which `read_files` can decode an array, or None if it cannot.

    The array must be local, native-endian and in C order. It must also use one of the default
    chains of codecs, and have no shards.
    """
    has_numbers = array.dtype.kind in "iuf" and array.dtype.isnative and array.ndim and array.size
    if type(array.store) is not LocalStore or not has_numbers or is_rectilinear(array):
        return None
    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 2:
        is_plain = metadata["order"] == "C" and not array.filters
        names = tuple(codec.codec_id for codec in array.compressors)
    else:
        first, *rest = metadata["codecs"]
        is_little = first.get("configuration", {}).get("endian") != "big" and np.little_endian
        is_plain = first["name"] == "bytes" and is_little
        names = tuple(codec["name"] for codec in rest)
    if not is_plain or names not in _CHAINS or metadata.get("storage_transformers"):
        return None
    return [numcodecs.get_codec({"id": name}) for name in names]


def read_files(
    array: Any, codecs: list[Any], region: source.Region, is_unchanged: Callable[[str], bool] = bool
) -> Array | None:
    """Decode consecutive local chunks along the first axis straight into one block.

    A streamed fit spends most of its time reading. Zarr copies each chunk through two `bytes`
    objects, and on a Dask worker their page faults cost more than the decompression does.

    Return None if the block has another shape, or if a chunk is absent, damaged or changed, as
    `is_unchanged(key)` says. The caller then reads through Zarr, which gives the values or the
    error.
    """
    unit, shape = array.chunks, source.region_shape(region)
    corner, offsets = np.divmod([side.start for side in region], unit)
    if offsets.any() or np.greater(shape, unit)[1:].any():
        return None
    out = np.empty((ceil_div(shape[0], unit[0]), *unit), array.dtype)
    for i, chunk in enumerate(out):
        key = array.metadata.encode_chunk_key((corner[0] + i, *corner[1:]))
        try:
            is_whole = _decode_into(chunk, Path(array.store.root, array.path, key), codecs)
        except (OSError, ValueError, RuntimeError, IndexError):
            return None
        if not is_whole or not is_unchanged(key):
            return None
    return out.reshape(-1, *unit[1:])[tuple(map(slice, shape))]


def _decode_into(chunk: Array, file: Path, codecs: list[Any]) -> bool:
    """Decode a file into `chunk`, and return whether it holds exactly one chunk."""
    raw = chunk.reshape(-1).view(np.uint8)
    if not codecs:
        with file.open("rb", buffering=0) as stream:
            return stream.readinto(raw.data) == len(raw) and not stream.read(1)
    data, end = np.fromfile(file, np.uint8), raw[-len(_UNWRITTEN) :]
    end[:] = _UNWRITTEN[: len(end)]
    for codec in codecs[:0:-1]:
        data = codec.decode(data)
    if codecs[0].codec_id == "blosc" and not is_whole_blosc(np.asarray(data)):
        return False
    codecs[0].decode(data, raw)
    return bool((end != _UNWRITTEN[: len(end)]).any())


#: Concurrent requests when a store is asked for each key's version: as many as Zarr sends.
_AT_ONCE = 10
#: A `ChunkManifest` is sent with every task, so it has checksums only while they fit in 128 kB.
_MOST_CHECKSUMS = 2**15
#: The most absent chunks that a message names: enough to show a pattern in one line.
MOST_NAMED = 5

Versions = Iterator[tuple[str, FileVersion | None]]


def versions_of(store: RetryingStore, prefix: str, names: Iterator[str]) -> Versions:
    """Yield each name with the version of that key below `prefix`, or None if it is absent."""

    async def ask(batch: list[str]) -> list[FileVersion | None]:
        return await asyncio.gather(*(store.version(prefix + name) for name in batch))

    if isinstance(store.inner, LocalStore):
        folder = store.inner.root / prefix
        yield from ((name, FileVersion.of_path(f"{folder}/{name}")) for name in names)
    elif listed := _listing(store, prefix):
        yield from ((name, listed.get(name)) for name in names)
    else:  # One request for each key, several at a time.
        while batch := list(itertools.islice(names, _AT_ONCE)):
            yield from zip(batch, sync(ask(batch)), strict=True)


def _listing(store: RetryingStore, prefix: str) -> dict[str, FileVersion] | None:
    """Return the version of every key below `prefix`, or None if the listing may be incomplete.

    Only an object store's listing is surely complete. A web server's may be partial, and other file
    systems do not follow links.
    """
    if store.is_http or not isinstance(store.inner, FsspecStore):
        return None
    fs = store.inner.fs
    folder = fs._strip_protocol(store.path_of(prefix)).rstrip("/")

    def find() -> Any:
        fs.invalidate_cache()
        return fs._find(folder, detail=True)

    try:
        found = sync(store.retried(find, prefix, TREE_WAITS * store.timeout))
    except (PermissionError, NotImplementedError):
        return None
    # A walk skips folders that it fails to list. ETags show that this was one flat listing instead.
    listed = {key.removeprefix(folder).lstrip("/"): FileVersion.of(d) for key, d in found.items()}
    return listed if all(version.tag for version in listed.values()) else None


def digest_of_array(array: Any, content: bool) -> str:
    """Return a digest of a Zarr array's metadata files and chunks, as they are now.

    With `content`, their bytes are hashed, instead of their sizes and ETags or times.
    """
    store, grid = array.store, ChunkGrid(array)

    def hash_content(name: str) -> str:
        value = sync(store.get(grid.prefix + name, default_buffer_prototype()))
        return "" if value is None else hashlib.sha256(value.as_numpy_array()).hexdigest()

    def present() -> Iterator[tuple[str, FileVersion]]:
        recent = None
        names = itertools.chain(grid.metadata_names, grid.names())
        for name, version in versions_of(store, grid.prefix, names):
            if version is not None:
                recent = version if version.is_fresh else recent
                yield name, version
        filesystems.wait_for_new_times([recent] if recent else [])

    return manifest.digest_files(present(), hash_content, content)


class ChunkManifest:
    """The versions of an array's chunks when it was opened, small enough to send with tasks.

    If `trust_marks` is False, only sizes are recorded, and not ETags or modification times.
    """

    def __init__(self, store: RetryingStore, grid: ChunkGrid, trust_marks: bool) -> None:
        self.first_absent: list[str] = []  #: The keys of at most `MOST_NAMED` + 1 absent chunks.
        self.has_marks = trust_marks  #: Whether every chunk has an ETag or a time to trust.
        #: The latest modification time. Without checksums, a later chunk counts as changed.
        self._newest = 0.0 if trust_marks else math.inf
        checksums = np.zeros(math.prod(grid.shape), np.uint32)
        for number, (name, version) in enumerate(versions_of(store, grid.prefix, grid.names())):
            if version is not None:
                checksums[number] = _checksum(version.size, version.mark if trust_marks else "")
                self._newest = max(self._newest, version.seconds)
                self.has_marks &= bool(version.mark)
            elif len(self.first_absent) <= MOST_NAMED:
                self.first_absent.append(name)
        self._absent_bits = zlib.compress(np.packbits(checksums == 0).tobytes())
        is_kept = checksums.any() and len(checksums) <= _MOST_CHECKSUMS
        self._checksums = checksums if is_kept else None

    def was_absent(self, number: int) -> bool:
        """Return whether the chunk of that number was absent when the array was opened."""
        byte, bit = divmod(number, 8)
        return bool(self.first_absent and zlib.decompress(self._absent_bits)[byte] & (128 >> bit))

    def agrees(self, number: int, version: FileVersion) -> bool:
        """Return whether a chunk's version matches what was recorded when the array was opened.

        `number` is the chunk's position in the grid, in C order. If no checksums were kept, the
        chunk must only be no newer than the newest chunk was then.
        """
        if self._checksums is None:
            return version.seconds <= self._newest
        known = itertools.product((version.size, None), (version.mark, ""))
        return self._checksums[number] in itertools.starmap(_checksum, known)


def _checksum(size: int | None, mark: str) -> int:
    """Return a CRC of a chunk's size and ETag or time. It is never 0, which means absent."""
    return zlib.crc32(f"{size} {mark}".encode()) or 1
