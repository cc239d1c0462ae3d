"""The chunk cache: each chunk comes from memory, or else from the disk, or else from the input.

`plan_cache` in memory.py chooses what to keep, as a `CachePolicy`. spill.py manages the files of
the disk tier.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Container, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import frozen
from kmeans_dask.backends.reference.rows import arrays_of, bytes_with
from kmeans_dask.engine import chunks as reading
from kmeans_dask.engine.chunks import Block, Blocks, Chunk, Digests, Lineage, Reader, RowRange, cut
from kmeans_dask.engine.memory import CachePolicy, Reservation, room_for_rows
from kmeans_dask.engine.reductions import Scan
from kmeans_dask.engine.spill import SpillFile, SpillFolder
from kmeans_dask.errors import DataError
from kmeans_dask.io.source import region_shape


class CacheMissError(Exception):
    """A chunk is not cached, and cannot be read because its task was given no input blocks.

    The executor leaves out a Dask array's blocks when it expects every chunk to be cached. After a
    miss, it repeats the scan with them.
    """


class _Entry(NamedTuple):
    """The rows of one chunk as they are cached in memory, with the reservation of their bytes."""

    digests: Digests  #: The transforms that the rows have been through.
    chunks: list[Chunk]  #: Several, if a transform that adds columns was applied in slices.
    reservation: Reservation


class ChunkCache:
    """A read-through cache of one partition's chunks, with a memory tier and a disk tier.

    The memory tier holds chunks before or after their transforms. The disk tier holds untransformed
    values that memory has no room for. Both are indexed by a row range's number in the partition.
    Any entry may be lost at any time, at the cost of reading it again.

    Several scans may use one cache at once without a lock, because entries are only added, replaced
    or removed whole. For the same reason the dictionaries are copied before they are iterated.
    """

    def __init__(self, reader: Reader, ranges: list[RowRange], folder: SpillFolder) -> None:
        """Make an empty cache for the chunks at `ranges`, which may spill into `folder`."""
        self._reader = reader
        self._ranges = ranges
        self._memory: dict[int, _Entry] = {}
        #: Untransformed chunks that stay beside those in `_memory`, if the policy `keeps_both`.
        self._memory_raw: dict[int, _Entry] = {}
        self.disk = SpillFile(folder)
        #: By row range, the checksum that it had when it was first read.
        self.checksums: dict[int, int] = {}
        #: By row range, the transforms that gave no NaN. Later scans skip the NaN check for them.
        self._passed: dict[int, Digests] = {}
        #: Once it is set, any scan that is using this cache raises `CancelledError`.
        self.is_closed = False

    def chunks(self, scan: Scan, inputs: Blocks | None, reads: Counter[str]) -> Iterator[Lineage]:
        """Yield each chunk as it was cached or read, and again after each transform that remains.

        Each item maps a number of transforms to the chunk after that many. `inputs` are the
        partition's blocks of the NumPy or Dask arrays that the user passed. If it is None and a
        chunk is not cached, raise `CacheMissError`. The counts "rows_read" and
        "bytes_read_from_spill" in `reads` are increased in place.
        """
        in_memory = self._in_memory(scan.common_digests)
        missing = self._missing(in_memory)
        planned = {row_range.block: row_range.region for row_range in missing.values()}
        blocks = self._reader.blocks(planned, inputs or {}, scan.cache_policy.blocks_ahead)
        block: Block = {}
        block_number = None
        for number, row_range in enumerate(self._ranges):
            if self.is_closed:
                raise CancelledError
            if number in in_memory:
                yield from self._transform_and_keep(number, *in_memory.pop(number), scan)
            elif number not in missing and (spilled := self._from_disk(number, reads)):
                yield from self._transform_and_keep(number, [spilled], 0, scan)
                del spilled  # The next chunk from the disk reuses its buffer.
            elif inputs is None:
                raise CacheMissError
            else:
                if block_number != row_range.block:
                    block.clear()  # Free the last block before the next one is read.
                    block_number = row_range.block
                    # Only a damaged spill file leads to a block that was not planned.
                    unplanned = self._reader.blocks({block_number: row_range.region}, inputs, 0)
                    block = next(blocks if block_number in planned else unplanned)
                    reads["rows_read"] += math.prod(region_shape(row_range.region))
                yield from self._from_input(number, cut(block, row_range), scan)

    def _in_memory(self, chain: Digests) -> dict[int, tuple[list[Chunk], int]]:
        """Return the chunks in memory that can serve a scan with the transform hashes `chain`.

        Those chunks went through the first few of these transforms, or none. The result maps a row
        range's number to its chunks and how many transforms they went through. It holds no
        `Reservation`, so that replacing a cache entry frees its room at once.
        """
        entries = [*dict(self._memory_raw).items(), *dict(self._memory).items()]
        usable = ((n, entry) for n, entry in entries if reading.begins_with(chain, entry.digests))
        return {number: (entry.chunks, len(entry.digests)) for number, entry in usable}

    def _missing(self, in_memory: Container[int]) -> dict[int, RowRange]:
        """Return, by their numbers, the row ranges that must be read from the input.

        Those are the ones that are not on disk, and whose numbers are not in `in_memory`.
        """
        ranges = enumerate(self._ranges)
        return {n: rows for n, rows in ranges if n not in in_memory and n not in self.disk.intact}

    def _from_disk(self, number: int, reads: Counter[str]) -> Chunk | None:
        """Return the partition's chunk `number` from the spill file, or None if it is damaged.

        A chunk that is unreadable, or whose checksum has changed, is marked as damaged. The size of
        a good one is added to `reads["bytes_read_from_spill"]`.
        """
        with contextlib.suppress(OSError, DataError):
            values = self.disk.get(number, self._reader.dataset.rows.n_features)
            chunk = self._reader.decode(self._ranges[number], values)
            if self._reader.checksum(chunk) == self.checksums[number]:
                reads["bytes_read_from_spill"] += sum(a.nbytes for a in values.values())
                return chunk
        self.disk.intact.discard(number)
        return None

    def _from_input(self, number: int, values: Block, scan: Scan) -> Iterator[Lineage]:
        """Decode `values` into a chunk, yield it before and after each transform, and cache it.

        `values` were just read for the partition's row range `number`. They are cached in memory or
        on disk, if the scan's policy and the room allow. Raise `DataError` if a value is bad, or if
        they differ from an earlier read.
        """
        policy, row_range = scan.cache_policy, self._ranges[number]
        chunk = self._reader.decode(row_range, values)
        checksum = self._reader.checksum(chunk)
        # Kept labels, bounds and running sums are valid only for the rows that they came from.
        if self.checksums.setdefault(number, checksum) != checksum:
            raise self._reader.changed_error(row_range, row_range)
        # If the rows cannot all stay in memory, they go to disk, and memory is for solver state.
        if policy.may_spill and policy.form == "none":
            self.disk.put(number, values)
        decoded, as_read = arrays_of(chunk.rows)[0], arrays_of(values["rows"])[0]
        is_view = policy.input_in_memory and np.may_share_memory(decoded, as_read)
        yield from self._transform_and_keep(number, [chunk], 0, scan, is_view)
        # The rows should have fitted, but other fits in this process have taken the room.
        if policy.may_spill and policy.form != "none" and number not in self._memory:
            self.disk.put(number, values)

    def _transform_and_keep(
        self, number: int, chunks: list[Chunk], depth: int, scan: Scan, is_view: bool = False
    ) -> Iterator[Lineage]:
        """Yield chunks before and after each remaining transform, and cache them if there is room.

        `chunks` hold the partition's row range `number`, after the first `depth` of the scan's
        transforms. The scan's cache policy says whether they are kept in memory as they are, or
        fully transformed. `is_view` says that they are views of an input that stays in memory
        anyway, and so need no copy.
        """
        policy, chain = scan.cache_policy, reading.digests(scan.transforms)
        if policy.keeps_both and depth == 0 and number not in self._memory_raw:
            self._keep_raw(number, chunks, policy)
        # The transforms that the chunks go through before they are kept.
        further = scan.transforms[depth:] if policy.form == "features" else ()
        kept_digests, reservation = chain[: depth + len(further)], None
        is_wanted = policy.form != "none" or number not in self.disk.intact
        if is_wanted and not self._holds(number, kept_digests):
            self._memory.pop(number, None)
            n_bytes = 0 if is_view and not further else _bytes_after(further, chunks)
            reservation = Reservation.take(n_bytes, room_for_rows(policy.cache_bytes))
        kept, n_passed, check = [], 0, self._passed.get(number) != chain
        for chunk in chunks:
            for lineage in self._reader.transform({depth: chunk}, scan.transforms, check):
                yield lineage
                if transformed := lineage.get(len(chain)):
                    n_passed += len(transformed.rows)
                    if reservation and further:
                        kept.append(transformed)
        # An input in memory has no checksums, so its rows might be different next time.
        if n_passed == self._ranges[number].n_rows and not self._reader.dataset.rows.in_memory:
            self._passed[number] = chain
        if reservation:
            if not further:
                kept = chunks if is_view else list(map(_copied, chunks))
            self._memory[number] = _Entry(kept_digests, kept, reservation)

    def _keep_raw(self, number: int, chunks: list[Chunk], policy: CachePolicy) -> None:
        """Cache untransformed chunks in addition to their transformed form, if there is room.

        `number` is the number of their row range in the partition.
        """
        room = room_for_rows(policy.cache_bytes)
        if (entry := self._memory.get(number)) and not entry.digests:
            self._memory_raw[number] = entry
        elif reservation := Reservation.take(_bytes_after((), chunks), room):
            self._memory_raw[number] = _Entry((), list(map(_copied, chunks)), reservation)

    def _holds(self, number: int, chain: Digests) -> bool:
        """Return whether row range `number` is in memory after the given transforms, or after more.

        `chain` holds the transforms' hashes. Rows that went through more transforms count too,
        because they cost more to compute again and should not be replaced.
        """
        entry = self._memory.get(number)
        return entry is not None and reading.begins_with(entry.digests, chain)

    def can_serve(self, scan: Scan) -> bool:
        """Return whether memory and the disk together hold every row that the scan needs."""
        return not self._missing(self._in_memory(scan.common_digests))

    @property
    def memory_bytes(self) -> int:
        """The size of the memory tier."""
        entries = [*dict(self._memory).values(), *dict(self._memory_raw).values()]
        return sum(entry.reservation.size for entry in entries)

    def evict(self, cache_bytes: int) -> None:
        """Drop chunks from memory until this process's caches fit in `cache_bytes`. 0 drops all."""
        for entries in (self._memory_raw, self._memory):
            for number in list(entries):
                if cache_bytes and Reservation.total <= cache_bytes:
                    return
                entries.pop(number, None)


def _bytes_after(transforms: reading.Transforms, chunks: list[Chunk]) -> int:
    """Return the bytes that the chunks will take after the transforms."""
    first = chunks[0]
    width = reading.width_after(transforms, first.rows.shape[1])
    has_positions = first.kept is not None or width > first.rows.shape[1]
    # Each row has up to three 8-byte numbers: its weight, its position and its known label.
    numbers = bool(len(first.weights)) + has_positions + (first.reference is not None)
    itemsize = 8 if transforms else first.rows.itemsize
    return sum(bytes_with(c.rows, width, itemsize) + len(c.rows) * 8 * numbers for c in chunks)


def _copied(chunk: Chunk) -> Chunk:
    """Return the chunk with its own copy of the rows. A view would keep its whole block alive."""
    return replace(chunk, rows=frozen(chunk.rows.copy()))
