"""The manifest of a Zarr array: which of its files a store holds, and in which versions.

The array's metadata names the files, because not every store can list them.
"""

import asyncio
import hashlib
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from kmeans_dask.data.manifest import digest_files
from kmeans_dask.data.stores.chunk_grid import ChunkGrid
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.file_versions import FileVersion, wait_for_new_times
from kmeans_dask.locations.retries import TREE_WAITS
from kmeans_dask.locations.zarr_stores import RetryingStore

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
