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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.io.filesystems import TREE_WAITS, FileVersion, wait_for_new_times
from kmeans_dask.io.manifest import digest_files
from kmeans_dask.io.source import Region, region_shape, regions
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
    grid = ChunkGrid(array)
    if is_rectilinear(array):
        sizes = array.write_chunk_sizes
    else:
        sizes = [(side,) * count for side, count in zip(grid.unit, grid.shape, strict=True)]
    touched = [
        [(i, own) for i, (own,) in enumerate(regions((side,))) if _overlap(own, wanted)]
        for side, wanted in zip(sizes, region, strict=True)
    ]
    for chunk in itertools.product(*touched):
        place = tuple(i for i, _ in chunk)
        yield array.metadata.encode_chunk_key(place), tuple(own for _, own in chunk)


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


@dataclass(frozen=True)
class ChunkFiles:
    """A fast reader of a local Zarr array, which decodes whole chunks straight into the result.

    A streamed fit spends most of its time reading. Zarr copies each chunk through two `bytes`
    objects, and on a Dask worker their page faults cost more than the decompression does.
    """

    array: Any
    codecs: list[Any]

    @classmethod
    def of(cls, array: Any) -> "ChunkFiles | None":
        """Return a fast reader, or None unless the array is local, native-endian and in C order.

        The array must also use one of the default chains of codecs, and have no shards.
        """
        metadata, store = array.metadata.to_dict(), array.store
        if type(store) is not zarr.storage.LocalStore or array.dtype.kind not in "iuf":
            return None
        if not array.ndim or not array.size or is_rectilinear(array):
            return None
        if metadata["zarr_format"] == 2:
            plain = metadata["order"] == "C" and not array.filters and array.dtype.isnative
            names = tuple(codec.codec_id for codec in array.compressors)
        else:
            first, *rest = metadata["codecs"]
            little = first.get("configuration", {}).get("endian") != "big" and np.little_endian
            plain = first["name"] == "bytes" and little and array.dtype.isnative
            names = tuple(codec["name"] for codec in rest)
        if not plain or names not in _CHAINS or metadata.get("storage_transformers"):
            return None
        return cls(array, [numcodecs.get_codec({"id": name}) for name in names])

    def read(self, region: Region, is_unchanged: Callable[[str], bool] = bool) -> Array | None:
        """Read a block of consecutive chunks along the first axis, or return None.

        None means that the block has another shape, or that a chunk is absent, damaged or changed,
        as `is_unchanged(key)` says. The caller then reads through Zarr, which gives the values or
        the error.
        """
        unit, shape = self.array.chunks, region_shape(region)
        corner, offsets = np.divmod([side.start for side in region], unit)
        if offsets.any() or np.greater(shape, unit)[1:].any():
            return None
        out = np.empty((ceil_div(shape[0], unit[0]), *unit), self.array.dtype)
        for i, chunk in enumerate(out):
            key = self.array.metadata.encode_chunk_key((corner[0] + i, *corner[1:]))
            try:
                self._decode(Path(self.array.store.root, self.array.path, key), chunk)
            except (OSError, ValueError, RuntimeError, IndexError):
                return None
            if not is_unchanged(key):
                return None
        return out.reshape(-1, *unit[1:])[tuple(map(slice, shape))]

    def _decode(self, file: Path, chunk: Array) -> None:
        """Decode a file into `chunk`. Raise ValueError unless it holds exactly one chunk."""
        raw = chunk.reshape(-1).view(np.uint8)
        if not self.codecs:
            with file.open("rb", buffering=0) as stream:
                whole = stream.readinto(raw.data) == len(raw) and not stream.read(1)
        else:
            data, end = np.fromfile(file, np.uint8), raw[-len(_UNWRITTEN) :]
            end[:] = _UNWRITTEN[: len(end)]
            for codec in self.codecs[:0:-1]:
                data = codec.decode(data)
            if self.codecs[0].codec_id == "blosc" and not is_whole_blosc(np.asarray(data)):
                raise ValueError(f"{file} is cut short.")
            self.codecs[0].decode(data, raw)
            whole = (end != _UNWRITTEN[: len(end)]).any()
        if not whole:
            raise ValueError(f"{file} does not hold one whole chunk.")


#: Concurrent requests when a store is asked for each key's version: as many as Zarr sends.
_AT_ONCE = 10
#: A `ChunkManifest` is sent with every task, so it has checksums only while they fit in 128 kB.
_MOST_CHECKSUMS = 2**15
#: The most absent chunks that a message names: enough to show a pattern in one line.
MOST_NAMED = 5

Versions = Iterator[tuple[str, FileVersion | None]]


def versions_of(store: RetryingStore, prefix: str, names: Iterable[str]) -> Versions:
    """Yield each name with the version of that key below `prefix`, or None if it is absent."""
    if isinstance(store.inner, LocalStore):
        folder = store.inner.root / prefix
        return ((name, FileVersion.of_path(f"{folder}/{name}")) for name in names)
    listed = _listing(store, prefix)
    if listed is None:
        return _asked(store, prefix, names)
    return ((name, listed.get(name)) for name in names)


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
    return listed if listed and all(version.tag for version in listed.values()) else None


def _asked(store: RetryingStore, prefix: str, names: Iterable[str]) -> Versions:
    """Yield each name with the version of that key below `prefix`, or None if it is absent.

    It sends one request for each key, several at a time.
    """

    async def ask(batch: list[str]) -> list[FileVersion | None]:
        return await asyncio.gather(*(store.version(prefix + name) for name in batch))

    remaining = iter(names)
    while batch := list(itertools.islice(remaining, _AT_ONCE)):
        yield from zip(batch, sync(ask(batch)), strict=True)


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


@dataclass(frozen=True, eq=False)
class ChunkManifest:
    """The versions of an array's chunks when it was opened, small enough to send with tasks."""

    first_absent: tuple[str, ...]  #: The keys of the first absent chunks, at most `MOST_NAMED` + 1.
    absent_bits: bytes  #: A compressed bitmap of the absent chunks.
    #: A CRC of each chunk's size and ETag or time. None if there are too many chunks.
    checksums: Array | None
    #: The latest modification time. Without checksums, a later chunk counts as changed.
    newest: float
    has_marks: bool  #: Whether every chunk has an ETag or a time that can be trusted.

    @classmethod
    def take(cls, store: RetryingStore, grid: ChunkGrid, trust_marks: bool) -> "ChunkManifest":
        """Look up the current version of every chunk, and return the record of them.

        If `trust_marks` is False, only sizes are recorded, and not ETags or modification times.
        """
        checksums = np.zeros(math.prod(grid.shape), np.uint32)
        named, newest, has_marks = list[str](), 0.0, trust_marks
        for number, (name, version) in enumerate(versions_of(store, grid.prefix, grid.names())):
            if version is not None:
                checksums[number] = _checksum(version.size, version.mark if trust_marks else "")
                newest, has_marks = max(newest, version.seconds), has_marks and bool(version.mark)
            elif len(named) <= MOST_NAMED:
                named.append(name)
        bits = zlib.compress(np.packbits(checksums == 0).tobytes())
        kept = checksums if checksums.any() and len(checksums) <= _MOST_CHECKSUMS else None
        return cls(tuple(named), bits, kept, newest if trust_marks else math.inf, has_marks)

    def was_absent(self, number: int) -> bool:
        """Return whether the chunk of that number was absent when the array was opened."""
        byte, bit = divmod(number, 8)
        return bool(self.first_absent and zlib.decompress(self.absent_bits)[byte] & (128 >> bit))

    def agrees(self, number: int, version: FileVersion) -> bool:
        """Return whether a chunk's version matches what was recorded when the array was opened.

        `number` is the chunk's position in the grid, in C order. If no checksums were kept, the
        chunk must only be no newer than the newest chunk was then.
        """
        if self.checksums is None:
            return version.seconds <= self.newest
        known = itertools.product((version.size, None), (version.mark, ""))
        return self.checksums[number] in itertools.starmap(_checksum, known)


def _checksum(size: int | None, mark: str) -> int:
    """Return a CRC of a chunk's size and ETag or time. It is never 0, which means absent."""
    return zlib.crc32(f"{size} {mark}".encode()) or 1
