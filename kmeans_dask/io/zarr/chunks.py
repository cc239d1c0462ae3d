"""Where a Zarr array's chunks lie, and what their keys are.

Whether stored bytes are whole, where their decoder would not notice that they are not.

Whole chunks of a Zarr array on disk, decoded straight into their place.

A streamed fit spends most of its time reading. Zarr takes each chunk through two `bytes` objects,
and on a Dask worker their page faults cost more than the decompression does.

The manifest of a Zarr array: which of its files a store holds, and in which versions.

The array's metadata names the files, because not every store can list them.
"""

import asyncio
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
    """Whether its chunks may differ in size."""
    return array.metadata.to_dict().get("chunk_grid", {}).get("name") == "rectilinear"


def smallest_read(array: Any) -> tuple[int, ...]:
    """The shape of a chunk, or of the largest. In a shard, chunks are read one by one."""
    if is_rectilinear(array):
        return tuple(max(side, default=1) for side in array.read_chunk_sizes)
    return tuple(array.chunks)


class ChunkGrid:
    """Of the stored files: a sharded array's are its shards. They are numbered in C order."""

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
        """The chunks' keys below `prefix`."""
        return map(self._metadata.encode_chunk_key, itertools.product(*map(range, self.shape)))

    def number_of(self, name: str) -> int:
        place = tuple(map(int, re.findall(r"\d+", name)))
        return int(np.ravel_multi_index(place, self.shape)) if self.shape else 0


def chunks_within(array: Any, region: Region) -> Iterator[tuple[str, Region]]:
    """The name and the region of each stored file that a region touches."""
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
    return a.start < b.stop and b.start < a.stop


#: Where Blosc's header gives the length of the whole.
_BLOSC_LENGTH = slice(12, 16)
#: In a shard's index, the offset of a chunk that is not stored.
_NOT_STORED = 2**64 - 1


def is_whole_blosc(data: Array) -> bool:
    """Blosc trusts its header, and reads past the end of what it is given."""
    length = int.from_bytes(data[_BLOSC_LENGTH].tobytes(), "little")
    return _BLOSC_LENGTH.stop <= length <= len(data)


@dataclass(frozen=True)
class LengthCheck:
    """For the files of one array."""

    is_blosc: bool = False
    #: Entries of a shard's index, if it comes first. One that comes last is lost with the end.
    index_entries: int = 0

    @classmethod
    def of(cls, array: Any, file_shape: tuple[int, ...]) -> "LengthCheck":
        metadata = array.metadata.to_dict()
        if metadata["zarr_format"] == 2:
            return cls(any(codec.codec_id == "blosc" for codec in array.compressors))
        last = metadata["codecs"][-1]
        settings = last.get("configuration", {})
        if settings.get("index_location") != "start":
            return cls(last["name"] in ("blosc", "numcodecs.blosc"))
        is_regular = metadata["chunk_grid"]["name"] == "regular"
        counts = map(ceil_div, file_shape, settings["chunk_shape"])
        return cls(index_entries=math.prod(counts) if is_regular else 0)

    def passes(self, data: Array) -> bool:
        """Zarr takes an empty shard, or one's empty tail, for fill values."""
        if self.is_blosc:
            return is_whole_blosc(data)
        index_bytes = 16 * self.index_entries
        if len(data) <= index_bytes:
            return False
        index = np.frombuffer(data[:index_bytes].tobytes(), "<u8").reshape(-1, 2)
        stored = index[index[:, 0] != _NOT_STORED]
        return bool((stored.sum(axis=1) <= len(data)).all())


#: The chains of codecs that Zarr, xarray and we write by default.
_CHAINS = {(*first, *last) for first in ((), ("zstd",), ("blosc",)) for last in ((), ("crc32c",))}
#: A codec does not say how much it wrote. It wrote too little if this is still at the end.
_UNWRITTEN = np.frombuffer(bytes.fromhex("9b1fe7c35a0d48b6"), np.uint8)


@dataclass(frozen=True)
class ChunkFiles:
    array: Any
    codecs: list[Any]

    @classmethod
    def of(cls, array: Any) -> "ChunkFiles | None":
        """None unless the array is in a folder, with native numbers in C order."""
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
        """None unless the region is a sound run of chunks along the first axis. Zarr then knows."""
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


#: Requests in flight where a store is asked for each key: as many as Zarr sends when it reads.
_AT_ONCE = 10
#: A manifest travels with every task, so it has checksums only while they take at most 128 kB.
_MOST_CHECKSUMS = 2**15
#: Enough to show a pattern, in a message of one line.
MOST_NAMED = 5

Versions = Iterator[tuple[str, FileVersion | None]]


def versions_of(store: RetryingStore, prefix: str, names: Iterable[str]) -> Versions:
    """Each name, with the version of that key below `prefix`, or None if it is absent."""
    if isinstance(store.inner, LocalStore):
        folder = store.inner.root / prefix
        return ((name, FileVersion.of_path(f"{folder}/{name}")) for name in names)
    listed = _listing(store, prefix)
    if listed is None:
        return _asked(store, prefix, names)
    return ((name, listed.get(name)) for name in names)


def _listing(store: RetryingStore, prefix: str) -> dict[str, FileVersion] | None:
    """None unless it is complete. A web server's may be partial, and links are not followed."""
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
    # A walk passes over a folder that it fails to list, so only ETags mark one flat listing.
    listed = {key.removeprefix(folder).lstrip("/"): FileVersion.of(d) for key, d in found.items()}
    return listed if listed and all(version.tag for version in listed.values()) else None


def _asked(store: RetryingStore, prefix: str, names: Iterable[str]) -> Versions:
    async def ask(batch: list[str]) -> list[FileVersion | None]:
        return await asyncio.gather(*(store.version(prefix + name) for name in batch))

    remaining = iter(names)
    while batch := list(itertools.islice(remaining, _AT_ONCE)):
        yield from zip(batch, sync(ask(batch)), strict=True)


def digest_of_array(array: Any, content: bool) -> str:
    """A digest of an array's metadata and chunks, as they are now."""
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
    """An array's chunks as they were at opening, in a form that is small enough to travel."""

    first_absent: tuple[str, ...]  #: One more than are named in a message, if there are so many.
    absent_bits: bytes  #: A bit for each chunk, compressed.
    checksums: Array | None  #: Of each chunk's size and ETag or time, unless there are too many.
    newest: float  #: The latest modification time, to which chunks are held without checksums.
    has_marks: bool  #: Whether every chunk has an ETag or a time that can be trusted.

    @classmethod
    def take(cls, store: RetryingStore, grid: ChunkGrid, trust_marks: bool) -> "ChunkManifest":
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
        byte, bit = divmod(number, 8)
        return bool(self.first_absent and zlib.decompress(self.absent_bits)[byte] & (128 >> bit))

    def agrees(self, number: int, version: FileVersion) -> bool:
        """Whether a version has all that was known of the chunk at opening."""
        if self.checksums is None:
            return version.seconds <= self.newest
        known = itertools.product((version.size, None), (version.mark, ""))
        return self.checksums[number] in itertools.starmap(_checksum, known)


def _checksum(size: int | None, mark: str) -> int:
    """It is never 0, which stands for an absent chunk."""
    return zlib.crc32(f"{size} {mark}".encode()) or 1
