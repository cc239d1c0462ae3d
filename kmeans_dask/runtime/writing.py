"""A pass that writes a value for every row into stored arrays, a whole block at a time."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.source import Region, region_shape
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.runtime.chunks import Chunk, Span
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace
from kmeans_dask.runtime.per_row import PerRow

#: Cells along the longer side of a raster's overview: about a page's width in pixels.
_OVERVIEW_SIDE = 800


class Output(NamedTuple):
    result: PerRow
    target: Any  #: A Zarr array whose chunks are the input's blocks, before any is cut up.


class _Stretch(NamedTuple):
    """Each output's values for a run of one block's rows."""

    span: Span
    values: list[Array]


class _Written(NamedTuple):
    unfinished: list[_Stretch]  #: Of blocks that other parts share.
    overview: list[tuple[Region, Array]]


@dataclass(frozen=True, eq=False)
class WriteRows(Pass[_Written, Array | None]):
    """For a raster, its result is the first output at evenly spaced cells of the first plane.

    A block that parts share is written by the merge that completes it.
    """

    outputs: tuple[Output, ...]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.outputs[0].target.shape

    @property
    def _stride(self) -> int:
        return ceil_div(max(self._shape[-2:]), _OVERVIEW_SIDE)

    def placed(self, span: Span) -> Span:
        """A span's place in the target's chunks. A table's chunk may hold several blocks."""
        if len(span.region) > 1:
            return span
        side = self.outputs[0].target.chunks[0]
        block, offset = divmod(span.region[0].start, side)
        rows = slice(block * side, min((block + 1) * side, self._shape[0]))
        return Span(block, (rows,), offset + span.start, offset + span.stop)

    def start(self, workspace: Workspace) -> Accumulator[_Written]:
        return _BlockWriter(self, workspace)

    def merge(self, a: _Written, b: _Written) -> _Written:
        merged = _Written([], a.overview + b.overview)
        unfinished = a.unfinished + b.unfinished
        for stretch in sorted(unfinished, key=lambda s: (s.span.block, s.span.start)):
            if merged.unfinished and _adjoin(merged.unfinished[-1].span, stretch.span):
                stretch = _joined(merged.unfinished.pop(), stretch)
            self.write_if_whole(stretch, merged)
        return merged

    def write_if_whole(self, stretch: _Stretch, written: _Written) -> None:
        region = stretch.span.region
        shape = region_shape(region)
        if stretch.span.n_rows < math.prod(shape):
            written.unfinished.append(stretch)
            return
        for output, values in zip(self.outputs, stretch.values, strict=True):
            output.target[region] = values.reshape(*shape, *output.result.shape)
        if len(region) > 1 and not any(side.start for side in region[:-2]):
            plane, stride = stretch.values[0].reshape(-1, *shape[-2:])[0], self._stride
            cells = tuple(slice(-side.start % stride, None, stride) for side in region[-2:])
            place = (
                slice(ceil_div(s.start, stride), ceil_div(s.stop, stride)) for s in region[-2:]
            )
            written.overview.append((tuple(place), plane[cells].copy()))

    def finish(self, partial: _Written) -> Array | None:
        assert not partial.unfinished
        if not partial.overview:
            return None
        sides = [ceil_div(side, self._stride) for side in self._shape[-2:]]
        overview = np.empty(sides, self.outputs[0].result.dtype)
        for place, values in partial.overview:
            overview[place] = values
        return overview

    def need(self, load: Load) -> Need:
        block_rows = math.prod(self.outputs[0].target.chunks)
        row_bytes = sum(output.result.gaps(1).nbytes for output in self.outputs)
        # The block, and the two copies through which Zarr encodes it.
        return Need(
            3 * load.threads * block_rows * row_bytes,
            "Writing labels",
            "store the input in smaller chunks",
        )


def _adjoin(before: Span, after: Span) -> bool:
    return before.block == after.block and before.stop == after.start


def _joined(before: _Stretch, after: _Stretch) -> _Stretch:
    values = [np.concatenate(pair) for pair in zip(before.values, after.values, strict=True)]
    return _Stretch(before.span._replace(stop=after.span.stop), values)


class _BlockWriter(Accumulator[_Written]):
    def __init__(self, pass_: WriteRows, workspace: Workspace) -> None:
        self._pass = pass_
        self._workspace = workspace
        self._written = _Written([], [])
        self._covered: Span | None = None
        self._blocks: list[Array] = []

    def add(self, chunk: Chunk) -> None:
        span, results = self._pass.placed(chunk.span), [out.result for out in self._pass.outputs]
        if self._covered is None or self._covered.block != span.block:
            self._flush()
            self._covered = span
            self._blocks = [result.gaps(math.prod(region_shape(span.region))) for result in results]
        self._covered = self._covered._replace(stop=span.stop)
        for block, result in zip(self._blocks, results, strict=True):
            block[span.start - chunk.span.start :][chunk.within_block] = result.of(
                chunk, self._workspace
            )

    def _flush(self) -> None:
        if span := self._covered:
            values = [block[span.start : span.stop] for block in self._blocks]
            self._pass.write_if_whole(_Stretch(span, values), self._written)

    def result(self) -> _Written:
        self._flush()
        return self._written
