"""The chunk files of a Zarr array: their keys, their versions, and a fast way to read them.

The keys come from the array's metadata, because not every store can list its files.
"""

import asyncio
import functools
import hashlib
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.io.filesystems import TREE_WAITS, FileVersion, wait_for_new_times
from kmeans_dask.io.manifest import digest_files
from kmeans_dask.io.source import Region, region_shape, regions, regular_blocks
from kmeans_dask.io.zarr.store import RetryingStore


def is_rectilinear(array: Any) -> bool:
    """Return whether an array has a rectilinear chunk grid, whose chunks may differ in size."""
    return array.metadata.to_dict().get("chunk_grid", {}).get("name") == "rectilinear"


def smallest_read(array: Any) -> tuple[int, ...]:
    """Return the shape of a Zarr array's chunks, or of the largest if their sizes differ.

    For a sharded array these are the chunks inside a shard, which can be read one by one.
    """
    if is_rectilinear(array):
        return tuple(max(side, default=1) for side in array.read_chunk_sizes)
    return tuple(array.chunks)


class ChunkGrid:
    """The grid of a Zarr array's stored files, which are its shards if it is sharded.

    `shape` counts the files along each axis, and `unit` is the shape of the largest file. Files are
    numbered in C order.
    """

    def __init__(self, array: Any) -> None:
        self._metadata = array.metadata
        self.prefix = f"{array.path}/".lstrip("/")
        if is_rectilinear(array):
            self.shape = tuple(map(len, array.write_chunk_sizes))
            self.unit = tuple(max(side, default=1) for side in array.write_chunk_sizes)
        else:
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


def chunks_within(array: Any, region: Region) -> Iterator[tuple[str, Region]]:
    """Yield the key and the slices of each stored file that a block of the array touches."""
    regular = regular_blocks(array.shape, ChunkGrid(array).unit, 1)
    sizes = array.write_chunk_sizes if is_rectilinear(array) else regular
    touched = [
        {i: own for i, (own,) in enumerate(regions((side,))) if _overlap(own, wanted)}
        for side, wanted in zip(sizes, region, strict=True)
    ]
    keys = map(array.metadata.encode_chunk_key, itertools.product(*touched))
    return zip(keys, itertools.product(*(side.values() for side in touched)), strict=True)


def _overlap(a: slice, b: slice) -> bool:
    """Return whether two slices share an index."""
    return a.start < b.stop and b.start < a.stop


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
    stored = index[index[:, 0] != _NOT_STORED]
    return bool((stored.sum(axis=1) <= len(data)).all())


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
    if type(array.store) is not LocalStore or array.dtype.kind not in "iuf":
        return None
    if not array.ndim or not array.size or not array.dtype.isnative or is_rectilinear(array):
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
    array: Any, codecs: list[Any], region: Region, is_unchanged: Callable[[str], bool] = bool
) -> Array | None:
    """Decode consecutive local chunks along the first axis straight into one block.

    A streamed fit spends most of its time reading. Zarr copies each chunk through two `bytes`
    objects, and on a Dask worker their page faults cost more than the decompression does.

    Return None if the block has another shape, or if a chunk is absent, damaged or changed, as
    `is_unchanged(key)` says. The caller then reads through Zarr, which gives the values or the
    error.
    """
    unit, shape = array.chunks, region_shape(region)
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
        wait_for_new_times([recent] if recent else [])

    return digest_files(present(), hash_content, content)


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
