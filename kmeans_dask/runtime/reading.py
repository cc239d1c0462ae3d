"""From a block as it is stored to checked chunks that a device can take."""

import collections
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from kmeans_dask.data.dataset import Dataset, most_chunk_rows
from kmeans_dask.data.source import Region, Source, StoredSource, row_indices
from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import LARGEST_VALUE, UNWEIGHTED, Array, frozen
from kmeans_dask.exact.sparse import SparseRows, all_in_row, arrays_of, dense
from kmeans_dask.runtime.chunks import Chunk, Span, spans_of
from kmeans_dask.runtime.steps import Step, Steps

#: One block's values, by role.
Block = dict[str, Array]
#: By block, the values that come as a task's arguments.
Supplied = dict[int, Block]


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    device: Device

    def _begin(self) -> Callable[[Region, Block], Block]:
        """For regions in their order, each with the values that came as a task's arguments."""
        sources = self.dataset.sources.items()
        stored = {role: s.reader() for role, s in sources if isinstance(s, StoredSource)}
        return lambda region, supplied: supplied | {r: read(region) for r, read in stored.items()}

    def blocks(self, regions: dict[int, Region], supplied: Supplied, ahead: int) -> Iterator[Block]:
        """In their order. So many are being read while the one before them is worked on."""
        requests = ((region, supplied.get(block, {})) for block, region in regions.items())
        read = self._begin()
        if not ahead or len(regions) == 1 or not isinstance(self.dataset.rows, StoredSource):
            yield from itertools.starmap(read, requests)
            return
        with ThreadPoolExecutor(ahead, "kmeans-dask-read") as pool:
            begun = (pool.submit(read, *request) for request in requests)
            coming = collections.deque(itertools.islice(begun, ahead))
            while coming:
                block = coming.popleft().result()
                coming.extend(itertools.islice(begun, 1))
                yield block

    def decode(self, span: Span, values: Block) -> Chunk:
        """`values` are the span's own."""
        sources = self.dataset.sources
        weights = frozen(values.get("weights", UNWEIGHTED).reshape(-1), np.float64)
        reference = values["reference"].reshape(-1) if "reference" in values else None
        chunk = Chunk(sources["rows"], span, frozen(values["rows"]), weights, reference)
        if not self.device.all_usable(chunk.rows):
            chunk = self._checked(chunk)
        if len(chunk.weights) and not self.device.all_usable(chunk.weights):
            chunk = self._without_gaps(chunk, chunk.weights[:, None], sources["weights"])
        if len(chunk.weights) and chunk.weights.min() < 0:
            row = chunk.weights.argmin()
            raise DataError(
                f"{sources['weights'].name} has the negative weight {chunk.weights[row]:g} "
                f"at {chunk.source.locate(chunk.indices[row])}. Weights must be zero or more."
            )
        return chunk

    def checksum(self, chunk: Chunk) -> int:
        """Of a decoded chunk. Arrays that the caller holds in memory are taken on trust."""
        if all(source.in_memory for source in self.dataset.sources.values()):
            return 0
        arrays = (*arrays_of(chunk.rows), chunk.weights, chunk.reference, chunk.kept)
        sums = (self.device.checksum(a) for a in arrays if a is not None and a.size)
        return hash((chunk.span.block, chunk.span.start, *sums))

    def changed(self, first: Span, last: Span) -> DataError:
        """The error for rows in these spans that differ from an earlier read."""
        rows = self.dataset.rows
        start = row_indices(rows.shape, first.region, np.array([first.start]))[0]
        end = row_indices(rows.shape, last.region, np.array([last.stop - 1]))[0]
        where = f"between {rows.locate(start)} and {rows.locate(end)}"
        if all(isinstance(s, StoredSource) or s.in_memory for s in self.dataset.sources.values()):
            return DataError(
                f"{rows.name} changed {where} while it was in use. Try again when it is complete."
            )
        return DataError(
            f"{rows.name} gave other values or another order of rows {where} when it was computed "
            "again, as a shuffle or a query without ORDER BY does. Store it first, such as with "
            "`to_zarr`, and pass the path."
        )

    def _checked(self, chunk: Chunk) -> Chunk:
        """Gaps that are to be filled in stay, but a row that may be skipped needs one value."""
        if not self.dataset.keep_gaps:
            return self._without_gaps(chunk, chunk.rows, chunk.source)
        gaps = np.isnan(chunk.rows)
        if self.dataset.skip_missing or chunk.source.masked:
            gaps &= ~gaps.all(axis=1, keepdims=True)
        filled = np.where(gaps, 0, chunk.rows)
        if self.device.all_usable(filled):
            return chunk
        return self._without_gaps(chunk, filled, chunk.source)

    def _without_gaps(self, chunk: Chunk, values: Array, source: Source) -> Chunk:
        if self.dataset.skip_missing or source.masked:
            present = all_in_row(values, lambda some: ~np.isnan(some))
            chunk, values = chunk.select(present), values[present]
        if self.device.all_usable(values):
            return chunk
        row = all_in_row(values, _are_usable).argmin()
        [spoilt] = dense(values[[row]])
        column = int(_are_usable(spoilt).argmin())
        value, where = spoilt[column], source.locate(chunk.indices[row], column)
        if np.isnan(value):
            impute = " `impute` fills it in for you." if source is chunk.source else ""
            raise DataError(
                f"{source.name} has a missing value (NaN) at {where}. Fill it in, "
                f"or set `missing: skip` to give such rows the label -1.{impute}"
            )
        raise DataError(
            f"{source.name} has {'infinity' if np.isinf(value) else value} at {where}. "
            f"Values must be finite and at most {LARGEST_VALUE:g} in size: correct or rescale it."
        )

    def apply(self, step: Step, chunk: Chunk, has_passed: bool = False) -> Iterator[Chunk]:
        """A step that widens the rows does so in slices, to bound its memory.

        `has_passed` says that each of these very rows has had an image before.
        """
        n_rows, n_features = chunk.rows.shape
        width = step.width(n_features)
        size = most_chunk_rows(width) if width > n_features else n_rows
        if size >= n_rows:
            yield self._mapped(step, chunk, has_passed)
            return
        for start in range(0, n_rows, size):
            yield self._mapped(step, chunk.select(slice(start, start + size)), has_passed)

    def chunks(self, region: Region, supplied: Block, steps: Steps) -> Iterator[Chunk]:
        """Of one block, for work that keeps nothing."""
        read = self._begin()
        block = supplied if self.dataset.rows.reads_in_order else read(region, supplied)
        for span in spans_of(0, region, self.dataset.chunk_rows):
            values = cut(block, span)
            if self.dataset.rows.reads_in_order:  # Its regions can be far longer than a chunk.
                first = region[0].start
                values = read((slice(first + span.start, first + span.stop),), values)
            yield from self.apply_all(steps, self.decode(span, values))

    def apply_all(self, steps: Steps, chunk: Chunk) -> Iterator[Chunk]:
        if not steps:
            yield chunk
            return
        for piece in self.apply(steps[0], chunk):
            yield from self.apply_all(steps[1:], piece)

    def _mapped(self, step: Step, chunk: Chunk, has_passed: bool) -> Chunk:
        chunk = replace(chunk, rows=frozen(step.apply(chunk.rows, self.device)))
        if has_passed or self.device.all_usable(chunk.rows):
            return chunk
        usable = all_in_row(chunk.rows, _are_usable)
        if not self.dataset.skip_missing:
            where = chunk.source.locate(chunk.indices[usable.argmin()])
            raise DataError(
                f"{chunk.source.name}: {where} {step.complaint}. "
                "Remove it, or set `missing: skip` to label it -1."
            )
        return chunk.select(usable)


def _are_usable(values: Array) -> Array:
    return np.abs(values) <= np.float64(LARGEST_VALUE)


def cut(block: Block, span: Span) -> Block:
    return {role: _unmasked(array[span.start : span.stop]) for role, array in block.items()}


def _unmasked(values: Array) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return values if isinstance(values, SparseRows) else np.asarray(values)
