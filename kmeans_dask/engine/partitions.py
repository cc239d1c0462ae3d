"""A part is a run of chunks that one thread handles, with whatever it keeps between reads.

All that it keeps is a cache, in memory or on disk. Several reads may work on one part at a time:
entries are only ever taken or replaced whole.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, frozen
from kmeans_dask.backends.reference.sparse import arrays_of, bytes_with
from kmeans_dask.engine.chunks import (
    Block,
    Chunk,
    Reader,
    RowRange,
    Supplied,
    Transforms,
    begins_with,
    cut,
    digests,
    width_after,
)
from kmeans_dask.engine.memory import CachePolicy, Reservation, room_for_rows
from kmeans_dask.engine.reductions import (
    Extent,
    Feeder,
    RowOrigin,
    Scan,
    ScanResult,
    Traffic,
    Workspace,
    together,
)
from kmeans_dask.engine.spill import Name, Resident, SpillFile, SpillFolder
from kmeans_dask.errors import DataError
from kmeans_dask.io.source import region_shape


class _Cached(NamedTuple):
    """A span's rows after some steps."""

    transforms: tuple[str, ...]
    chunks: list[Chunk]
    reservation: Reservation


class _ReadBack(NamedTuple):
    chunk: Chunk
    n_bytes: int


class _NotSuppliedError(Exception):
    """A part was expected to hold its rows, and has lost some."""


def drop_caches() -> None:
    """Those in this process's memory."""
    for part in Partition.here():
        part.trim(0)


class Partition(Resident):
    def __init__(
        self,
        name: Name,
        reader: Reader,
        spans: list[RowRange],
        spill: SpillFolder,
        is_in_memory: bool,
    ) -> None:
        """`is_in_memory` says that the input stays in memory anyway."""
        self.reader = reader
        self.spans = spans
        self.extent = Extent.of(spans)
        self.n_rows = self.extent.n_rows
        self.spill_folder = spill
        self._is_in_memory = is_in_memory
        self._states: dict[str, Any] = {}
        self._state_leases: weakref.WeakValueDictionary[int, Reservation]
        self._state_leases = weakref.WeakValueDictionary()
        self._cached: dict[int, _Cached] = {}
        #: Spans as they were before the steps, where `_cached` has them after.
        self._stored: dict[int, _Cached] = {}
        self._spilled = SpillFile(spill)
        self._checksums: list[int | None] = [None] * len(spans)
        #: By span, steps that are known to find an image for every one of its rows.
        self._passed: dict[int, tuple[str, ...]] = {}
        self._closed = False
        super().__init__(name, reader, spans, spill, is_in_memory)

    def close(self) -> None:
        """It also stops a read that is still running."""
        self._closed = True
        self.trim(0)

    def trim(self, cache_bytes: int) -> None:
        """Give up rows, and then states, until this process's caches fit in so many bytes."""
        self._drop_rows(cache_bytes)
        if not cache_bytes or Reservation.total() > cache_bytes:
            self._states.clear()

    def _drop_rows(self, cache_bytes: int) -> None:
        for cache in (self._stored, self._cached):
            for number in list(cache):
                if cache_bytes and Reservation.total() <= cache_bytes:
                    return
                cache.pop(number, None)

    def _reserve_for_state(self, cache_policy: CachePolicy, n_bytes: int) -> Reservation | None:
        """Where the rows cannot all be held, a state saves more than the rows in its place."""
        if cache_policy.form == "none" and n_bytes <= cache_policy.cache_bytes:
            for part in Partition.here(self.name.family):
                part._drop_rows(cache_policy.cache_bytes - n_bytes)
        if reservation := Reservation.take(n_bytes, cache_policy.cache_bytes):
            self._state_leases[id(reservation)] = reservation
        return reservation

    def run(self, read: Scan, supplied: Supplied | None) -> ScanResult | None:
        """With None for `supplied`, it returns None if it needs a block that is not at hand."""
        cache_policy = read.cache_policy
        self.trim(cache_policy.cache_bytes)
        for key in set(self._states) - read.live_states:
            self._states.pop(key, None)
        if cache_policy.may_spill:
            self.spill_folder.prepare()
        chain = digests(read.transforms[: read.least_depth])
        workspace = Workspace(
            self.reader.backend,
            self.n_rows,
            state_bytes=int(cache_policy.state_bytes_per_row * self.n_rows),
            rows_come_from=self._origin_of_rows(cache_policy),
            reserve=functools.partial(self._reserve_for_state, cache_policy),
            states=self._states,
        )
        feeder = Feeder(self.reader, read, workspace)
        try:
            traffic = self._feed(feeder, chain, supplied) if feeder.needs_rows else Traffic()
        except _NotSuppliedError:
            return None
        partials = [accumulator.result() for accumulator in feeder.accumulators]
        checksum = sum(filter(None, self._checksums))
        complaints = frozenset(filter(None, [self.spill_folder.complaint]))
        holds_all = not self._absent(self._usable_for(chain))
        traffic = together(traffic, self._kept())
        return ScanResult(partials, {self.extent: checksum}, traffic, holds_all, complaints)

    def _origin_of_rows(self, cache_policy: CachePolicy) -> RowOrigin:
        if cache_policy.form == "features":
            return "cache"
        is_near = cache_policy.form == "stored" or self.reader.dataset.rows.lies_ready
        return "near" if is_near or not self._absent({}) else "far"

    def _kept(self) -> Traffic:
        leases = (reference() for reference in self._state_leases.valuerefs())
        rows = [*dict(self._cached).values(), *dict(self._stored).values()]
        return Traffic(
            cached_bytes=sum(cached.reservation.size for cached in rows),
            state_bytes=sum(reservation.size for reservation in leases if reservation),
            spilled_bytes=self._spilled.n_bytes,
        )

    def _usable_for(self, chain: tuple[str, ...]) -> dict[int, tuple[list[Chunk], int]]:
        """By span, cached chunks that are on their way through those steps, and how far."""
        return {
            number: (cached.chunks, len(cached.transforms))
            for number, cached in [*dict(self._stored).items(), *dict(self._cached).items()]
            if begins_with(chain, cached.transforms)
        }

    def _absent(self, usable: dict[int, Any]) -> dict[int, RowRange]:
        spans = enumerate(self.spans)
        return {n: span for n, span in spans if n not in usable and not self._spilled.holds(n)}

    def _feed(self, feeder: Feeder, chain: tuple[str, ...], supplied: Supplied | None) -> Traffic:
        """Take each span from the nearest place that has it: memory, the disk or the input."""
        usable, spill_bytes, rows_read = self._usable_for(chain), 0, 0
        absent = self._absent(usable)
        blocks = self._blocks(list(absent.values()), supplied, feeder.read.blocks_ahead)
        coming = {span.block for span in absent.values()}
        block: Block = {}
        in_hand = None
        for number, span in enumerate(self.spans):
            if self._closed:
                raise CancelledError
            if number in usable:
                self._work_on(number, *usable.pop(number), feeder)
                continue
            if number not in absent and (spilled := self._read_back(number)):
                spill_bytes += spilled.n_bytes
                self._work_on(number, [spilled.chunk], 0, feeder)
                del spilled  # Its memory serves for the next.
                continue
            if in_hand != span.block:
                block.clear()  # Free it before the next one comes.
                # Blocks come in the spans' order. Only a damaged span may need one out of turn.
                block = next(blocks if span.block in coming else self._blocks([span], supplied, 0))
                in_hand = span.block
                rows_read += math.prod(region_shape(span.region))
            self._work_on_fresh(number, cut(block, span), feeder)
        return Traffic(rows_read, spill_bytes)

    def _blocks(
        self, spans: list[RowRange], supplied: Supplied | None, ahead: int
    ) -> Iterator[Block]:
        if supplied is None:
            raise _NotSuppliedError
        yield from self.reader.blocks({span.block: span.region for span in spans}, supplied, ahead)

    def _work_on_fresh(self, number: int, values: Block, feeder: Feeder) -> None:
        cache_policy = feeder.read.cache_policy
        chunk = self.reader.decode(self.spans[number], values)
        checksum = self.reader.checksum(chunk)
        # Labels, bounds and running sums hold only for the very rows that they came from.
        if self._checksums[number] not in (None, checksum):
            raise self.reader.changed(chunk.span, chunk.span)
        self._checksums[number] = checksum
        # If the rows cannot all stay in memory, the disk comes first, and memory is for states.
        if cache_policy.form == "none" and cache_policy.may_spill:
            self._spilled.put(number, values)
        is_free = self._is_in_memory and _shares_memory(chunk.rows, values["rows"])
        self._work_on(number, [chunk], 0, feeder, is_free)
        if cache_policy.form != "none" and cache_policy.may_spill and number not in self._cached:
            self._spilled.put(number, values)

    def _read_back(self, number: int) -> _ReadBack | None:
        """None unless the spilled rows are those that were written."""
        if values := self._spilled.get(number):
            with contextlib.suppress(DataError):
                chunk = self.reader.decode(self.spans[number], values)
                if self.reader.checksum(chunk) == self._checksums[number]:
                    return _ReadBack(chunk, sum(array.nbytes for array in values.values()))
        self._spilled.mark_damaged(number)
        return None

    def _work_on(
        self, number: int, chunks: list[Chunk], depth: int, feeder: Feeder, is_free: bool = False
    ) -> None:
        """Feed a span's chunks to the passes, and cache them in the form that there is room for."""
        cache_policy = feeder.read.cache_policy
        transforms = feeder.read.transforms[depth:] if cache_policy.form == "features" else ()
        chain, reservation = feeder.chain[: depth + len(transforms)], None
        is_wanted = cache_policy.form != "none" or not self._spilled.holds(number)
        if cache_policy.keeps_both and depth == 0 and number not in self._stored:
            self._keep_stored(number, chunks, cache_policy)
        if is_wanted and not self._holds(number, chain):
            self._cached.pop(number, None)
            n_bytes = 0 if is_free and not transforms else _bytes_after(transforms, chunks)
            reservation = Reservation.take(n_bytes, room_for_rows(cache_policy.cache_bytes))
        kept, n_images, has_passed = [], 0, self._passed.get(number) == feeder.chain
        for chunk in chunks:
            for piece in feeder.feed(chunk, depth, has_passed):
                n_images += len(piece.rows)
                if reservation and transforms:
                    kept.append(piece)
        if n_images == self.spans[number].n_rows and not self.reader.dataset.rows.in_memory:
            self._passed[number] = feeder.chain
        if reservation and not transforms:
            kept = chunks if is_free else list(map(_detached, chunks))
        if reservation:
            self._cached[number] = _Cached(chain, kept, reservation)

    def _keep_stored(self, number: int, chunks: list[Chunk], cache_policy: CachePolicy) -> None:
        if (cached := self._cached.get(number)) and not cached.transforms:
            self._stored[number] = cached
        elif reservation := Reservation.take(
            _bytes_after((), chunks), room_for_rows(cache_policy.cache_bytes)
        ):
            self._stored[number] = _Cached((), list(map(_detached, chunks)), reservation)

    def _holds(self, number: int, chain: tuple[str, ...]) -> bool:
        """Whether the span is cached after those steps, or after more: that is the dearer form."""
        cached = self._cached.get(number)
        return cached is not None and begins_with(cached.transforms, chain)


def _bytes_after(transforms: Transforms, chunks: list[Chunk]) -> int:
    first = chunks[0]
    width = width_after(transforms, first.rows.shape[1])
    has_places = first.kept is not None or width > first.rows.shape[1]
    numbers = bool(len(first.weights)) + has_places + (first.reference is not None)
    itemsize = 8 if transforms else first.rows.itemsize
    return sum(bytes_with(c.rows, width, itemsize) + len(c.rows) * 8 * numbers for c in chunks)


def _shares_memory(rows: Array, others: Array) -> bool:
    return np.may_share_memory(arrays_of(rows)[0], arrays_of(others)[0])


def _detached(chunk: Chunk) -> Chunk:
    """A view would keep its whole block alive."""
    return replace(chunk, rows=frozen(chunk.rows.copy()))
