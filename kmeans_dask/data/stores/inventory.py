"""Which of an array's files a store holds, and in which versions."""

import asyncio
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, ZipStore

from kmeans_dask.data.stores.chunk_grid import ChunkGrid
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.file_versions import FileVersion
from kmeans_dask.locations.retries import TREE_WAITS
from kmeans_dask.locations.zarr_stores import RetryingStore

#: Requests in flight where a store is asked for each key: as many as Zarr sends when it reads.
_AT_ONCE = 10
#: Versions travel with every part, so they are kept only while they take at most 128 kB.
_MOST_VERSIONS = 2**15
#: Enough to show a pattern, in a message of one line.
MOST_NAMED = 5

Versions = Iterator[tuple[str, FileVersion | None]]


def versions_of(store: RetryingStore, prefix: str, names: Iterable[str]) -> Versions:
    """Each name, with the version of that key below `prefix`, or None if it is absent."""
    inner = store.inner
    if isinstance(inner, LocalStore):
        folder = inner.root / prefix
        return ((name, _local_version(f"{folder}/{name}")) for name in names)
    if isinstance(inner, ZipStore):
        whole = _local_version(str(inner.path))
        return ((name, found and whole) for name, found in _asked(store, prefix, names))
    listed = _listing(store, prefix)
    if listed is None:
        return _asked(store, prefix, names)
    return ((name, listed.get(name)) for name in names)


def _local_version(path: str) -> FileVersion | None:
    try:
        status = os.stat(path)  # noqa: PTH116  A Path for each chunk costs more than the call.
    except (FileNotFoundError, NotADirectoryError):
        return None
    return FileVersion.of({"size": status.st_size, "mtime": status.st_mtime})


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


@dataclass(frozen=True, eq=False)
class Inventory:
    """An array's chunks as they were at opening, in a form that is small enough to travel."""

    first_absent: tuple[str, ...]  #: One more than are named in a message, if there are so many.
    absent_bits: bytes  #: A bit for each chunk, compressed.
    #: For each chunk, a checksum of its size and its ETag or time, where reads can be held to it.
    checksums: Array | None
    has_marks: bool  #: Whether every one of those checksums covers an ETag or a time.

    @classmethod
    def take(cls, store: RetryingStore, grid: ChunkGrid, trust_marks: bool) -> "Inventory":
        count = int(np.prod(grid.shape))
        is_remote = isinstance(store.inner, FsspecStore)
        checksums = np.zeros(count, np.uint32) if is_remote and count <= _MOST_VERSIONS else None
        absent = np.zeros(count, bool)
        named = list[str]()
        has_marks = checksums is not None
        for number, (name, version) in enumerate(versions_of(store, grid.prefix, grid.names())):
            if version is None:
                absent[number] = True
                if len(named) <= MOST_NAMED:
                    named.append(name)
            elif checksums is not None:
                mark = (version.mark if store.is_http else version.tag) if trust_marks else ""
                checksums[number] = _checksum(version.size, mark)
                has_marks &= bool(mark)
        if not has_marks and not store.is_http:
            checksums = None  # Sizes alone are not worth a further request for each read.
        bits = zlib.compress(np.packbits(absent).tobytes())
        return cls(tuple(named), bits, checksums, has_marks)

    def was_absent(self, number: int) -> bool:
        byte, bit = divmod(number, 8)
        return bool(self.first_absent and zlib.decompress(self.absent_bits)[byte] & (128 >> bit))

    def agrees(self, number: int, version: FileVersion) -> bool:
        """Whether a version has all that was known of the chunk at opening."""
        known = itertools.product((version.size, None), (version.mark, ""))
        if self.checksums is None or self.checksums[number] in itertools.starmap(_checksum, known):
            return True
        return self.was_absent(number)


def _checksum(size: int | None, mark: str) -> int:
    return zlib.crc32(f"{size} {mark}".encode())
