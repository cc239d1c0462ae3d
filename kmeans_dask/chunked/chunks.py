"""From a block as it is stored to chunks that compiled code can take."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.numerics.arrays import LARGEST_VALUE, UNWEIGHTED, Array, frozen
from kmeans_dask.numerics.columns import all_usable
from kmeans_dask.storage.source import (
    BlockSizes,
    Region,
    Source,
    StoredSource,
    region_shape,
    regions,
    row_indices,
)

_CHUNK_VALUES = 2**20


def auto_chunk_rows(n_rows: int, n_features: int) -> int:
    """About a million values, and 16 chunks or more unless they get tiny. Never by the machine."""
    by_size = min(max(_CHUNK_VALUES // n_features, 256), 2**18)
    return min(by_size, max(1024, -(-n_rows // 16)))


class Span(NamedTuple):
    """Where a chunk lies: rows `start` to `stop` of a block, in C order."""

    number: int
    block: int
    region: Region
    start: int
    stop: int


def cut(sizes: BlockSizes, chunk_rows: int) -> list[Span]:
    spans: list[Span] = []
    for block, region in enumerate(regions(sizes)):
        rows = math.prod(region_shape(region))
        count = -(-rows // chunk_rows)
        for i in range(count):
            ends = (rows * i // count, rows * (i + 1) // count)
            spans.append(Span(len(spans), block, region, *ends))
    return spans


@dataclass(frozen=True, eq=False)
class Chunk:
    """A span's usable rows, or some of them."""

    source: Source
    span: Span
    rows: Array
    weights: Array  #: Empty if every row weighs 1.
    reference: Array | None = None  #: Known labels.
    kept: Array | None = None  #: The rows' places in the block, unless they are the whole span.

    @property
    def places(self) -> Array:
        return np.arange(self.span.start, self.span.stop) if self.kept is None else self.kept

    @property
    def indices(self) -> Array:
        return row_indices(self.source.shape, self.span.region, self.places)

    def weighted(self, values: Array) -> Array:
        return values * self.weights if len(self.weights) else values

    def select(self, which: Any) -> "Chunk":
        weights = frozen(self.weights[which]) if len(self.weights) else UNWEIGHTED
        reference = None if self.reference is None else self.reference[which]
        rows, kept = frozen(self.rows[which]), self.places[which]
        return Chunk(self.source, self.span, rows, weights, reference, kept)


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """A fitted map from rows to float64 rows. A row's image depends on that row alone."""

    token: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    #: Why a row might have no image. The step then gives it NaN.
    complaint: ClassVar[str] = "is too large to transform"

    @abstractmethod
    def __call__(self, rows: Array) -> Array: ...

    def width(self, n_features: int) -> int:
        return n_features

    def invert(self, rows: Array) -> Array | None:
        """Rows with these images, if the step can tell."""
        return None


def through(steps: tuple[Step, ...], rows: Array) -> Array:
    for step in steps:
        rows = step(rows)
    return rows


@dataclass(frozen=True)
class Reader:
    sources: dict[str, Source]  #: "rows", and perhaps "weights" and "reference", on one grid.
    skip_missing: bool

    def read(self, region: Region, supplied: dict[str, Array]) -> dict[str, Array]:
        stored = {role: s for role, s in self.sources.items() if isinstance(s, StoredSource)}
        return {**supplied, **{role: source.read(region) for role, source in stored.items()}}

    def decode(self, span: Span, block: dict[str, Array]) -> Chunk:
        values = {role: _dense(array[span.start : span.stop]) for role, array in block.items()}
        weights = values.get("weights", UNWEIGHTED).reshape(-1)
        reference = values["reference"].reshape(-1) if "reference" in values else None
        rows, source = frozen(values["rows"]), self.sources["rows"]
        chunk = Chunk(source, span, rows, frozen(weights, np.float64), reference)
        if not all_usable(rows):
            chunk = self._without_gaps(chunk, rows, source)
        if len(chunk.weights) and not all_usable(chunk.weights):
            chunk = self._without_gaps(chunk, chunk.weights[:, None], self.sources["weights"])
        if len(chunk.weights) and chunk.weights.min() < 0:
            row = chunk.weights.argmin()
            raise DataError(
                f"{self.sources['weights'].name} has the negative weight {chunk.weights[row]:g} "
                f"at {source.locate(chunk.indices[row])}. Weights must be zero or more."
            )
        return chunk

    def _without_gaps(self, chunk: Chunk, values: Array, source: Source) -> Chunk:
        if self.skip_missing or source.masked:
            present = ~np.isnan(values).any(axis=1)
            chunk, values = chunk.select(present), values[present]
        if all_usable(values):
            return chunk
        usable = np.abs(values) <= np.float64(LARGEST_VALUE)
        row, column = np.unravel_index(usable.argmin(), values.shape)
        value, where = values[row, column], source.locate(chunk.indices[row], int(column))
        if np.isnan(value):
            raise DataError(
                f"{source.name} has a missing value (NaN) at {where}. Fill it in, "
                "or set `missing: skip` to give such rows the label -1."
            )
        raise DataError(
            f"{source.name} has {'infinity' if np.isinf(value) else value} at {where}. "
            f"Values must be finite and at most {LARGEST_VALUE:g} in size: correct or rescale it."
        )

    def transform(self, chunk: Chunk, steps: tuple[Step, ...]) -> Iterator[Chunk]:
        """Apply steps. A step that widens the rows does so in slices, to bound its memory."""
        if not steps:
            yield chunk
            return
        step, (n, d) = steps[0], chunk.rows.shape
        size = auto_chunk_rows(2**62, step.width(d)) if step.width(d) > d else n
        for start in range(0, max(n, 1), max(size, 1)):
            part = chunk.select(slice(start, start + size)) if size < n else chunk
            part = replace(part, rows=frozen(step(part.rows)))
            if not all_usable(part.rows):
                usable = (np.abs(part.rows) <= LARGEST_VALUE).all(axis=1)
                if not self.skip_missing:
                    raise DataError(
                        f"{part.source.name}: {part.source.locate(part.indices[usable.argmin()])} "
                        f"{step.complaint}. Remove it, or set `missing: skip` to label it -1."
                    )
                part = part.select(usable)
            yield from self.transform(part, steps[1:])


def _dense(values: Array) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return np.asarray(values)
