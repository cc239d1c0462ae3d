"""One input from several parts: arrays joined along time or rows, and joined ranges of rows."""

import bisect
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.rows import joined
from kmeans_dask.errors import DataError
from kmeans_dask.io.cf import Coordinates, InMemoryCoordinate, LazyArray, holds_times, map_dims
from kmeans_dask.io.dataset import auto_chunk_rows
from kmeans_dask.io.grids import ArrayReader
from kmeans_dask.io.source import Region, StoredSource, regions

#: A date in a file's name, such as 2020-06-01 or 20200601, with any time of day after it.
_DATE = re.compile(r"(?<!\d)([12]\d{3})[-_.]?([01]\d)[-_.]?([0-3]\d)(?:T(\d\d)(\d\d))?")


def pieces_of(starts: Sequence[int], rows: slice) -> Iterator[tuple[int, slice]]:
    """Yield the number of each part that a range overlaps, and the range within that part.

    `starts` has each part's first position, and then the total length.
    """
    at = rows.start
    while at < rows.stop:
        number = bisect.bisect_right(starts, at) - 1
        end = min(rows.stop, starts[number + 1])
        yield number, slice(at - starts[number], end - starts[number])
        at = end


class JoinedArrays(ArrayReader):
    """Several arrays joined along `axis`. If that is None, they are stacked along a new first axis.

    `times` is the coordinate of that axis, if it has one.
    """

    def __init__(
        self, name: str, arrays: Sequence[ArrayReader], axis: int | None, times: Any = None
    ) -> None:
        first = arrays[0]
        others = [[side for i, side in enumerate(array.shape) if i != axis] for array in arrays]
        for array, sides in zip(arrays, others, strict=True):
            if (array.dims, sides) != (first.dims, others[0]) or not array.shape:
                raise DataError(
                    f"{array.name} has shape {array.shape}, and {first.name} has {first.shape}. "
                    "Files of one input may differ only in their rows. Correct it, or leave it out."
                )
        self.name, self._arrays, self._times = name, arrays, times
        self._is_stacked, self._axis = axis is None, axis or 0
        lengths = [1 if axis is None else array.shape[axis] for array in arrays]
        self._starts = [0, *itertools.accumulate(lengths)]
        self.shape = (*others[0][: self._axis], self._starts[-1], *others[0][self._axis :])
        self.unit = (1, *first.unit) if self._is_stacked else first.unit
        self.dims = (*times.dims, *(first.dims or ())) if self._is_stacked else first.dims
        is_aligned = not any(length % self.unit[self._axis] for length in lengths[:-1])
        self.is_regular = is_aligned and first.is_regular
        self.dtype = np.result_type(*{array.dtype for array in arrays})
        self.masked = any(array.masked for array in arrays)
        self.is_remote, self.lies_ready = first.is_remote, first.lies_ready

    def read(self, selection: tuple[Any, ...]) -> Array:
        axis, pieces = self._axis, []
        before, wanted, after = selection[:axis], selection[axis], selection[axis + 1 :]
        if not isinstance(wanted, slice):
            values = self.read((*before, slice(wanted[0], wanted[-1] + 1), *after))
            return values.take(wanted - wanted[0], axis)
        for number, own in pieces_of(self._starts, wanted):
            read = self._arrays[number].read
            pieces.append(read(after)[None] if self._is_stacked else read((*before, own, *after)))
        if len(pieces) > 1:
            return np.concatenate(pieces, axis, dtype=self.dtype)
        return pieces[0].astype(self.dtype, copy=False)

    def probe(self) -> None:
        for array in (self._arrays[0], self._arrays[-1]):
            array.probe()

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        if axis == self._axis:
            return None
        first, own = self._arrays[0], axis - self._is_stacked
        for array in self._arrays[1:]:
            _require(array.names_along(own) == first.names_along(own), array, first, "bands")
        return first.names_along(own)

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        dim, found = (self.dims or ())[self._axis], self._arrays[0].coordinates(dims)
        arrays = {n: a for n, a in found.arrays.items() if dim not in (n, *(a.dims or ()))}
        along = [n for n, a in found.arrays.items() if a.dims == (dim,)] * (not self._is_stacked)
        every = [array.coordinates(dims).arrays for array in self._arrays] if along else []
        for name in along:  # Stored values can be joined only if they are encoded alike.
            if len({repr(own[name].attributes) for own in every}) == 1:
                values = np.concatenate([own[name].whole() for own in every])
                arrays[name] = InMemoryCoordinate((dim,), values, found.arrays[name].attributes)
        times = {dim: self._times} if self._times and dim in dims else {}
        return Coordinates(arrays | times, found.grid_mapping)


def _require(is_alike: bool, array: ArrayReader, first: ArrayReader, what: str) -> None:
    if not is_alike:
        raise DataError(
            f"{array.name} has other {what} than {first.name}, so the two cannot be joined. "
            "Correct it, or leave it out."
        )


def join_arrays(name: str, arrays: Sequence[ArrayReader], are_dates: bool = False) -> ArrayReader:
    """Return the arrays of several files as one array, in the order of their times.

    They are joined along their time dimension. Maps without one are stacked along a new one, and
    anything else is joined along its first dimension. With `are_dates`, even one map is stacked.
    """
    if len(arrays) == 1 and not are_dates:
        return arrays[0]
    dims = arrays[0].dims or ()
    every = [array.coordinates(dims).arrays if dims else {} for array in arrays]
    timed = [n for n, a in every[0].items() if holds_times(a.attributes) and not a.shape]
    timed = [d for d in dims if d in every[0] and holds_times(every[0][d].attributes)] or timed
    dim = "time" if "time" in (*dims, *timed) or not timed else timed[0]
    is_series = dim in dims or bool(timed) or map_dims(dims, every[0]) is not None
    axis = dims.index(dim) if dim in dims else None if is_series else 0
    for array, own in zip(arrays[1:], every[1:], strict=True):
        _require(own.keys() == every[0].keys(), array, arrays[0], "coordinates")
        units = {str(a.attributes.get("units")) for a in (array, arrays[0])}
        _require(len(units) == 1, array, arrays[0], "units")
        for key, coordinate in every[0].items():
            is_shared = coordinate.shape or (key != dim and not holds_times(coordinate.attributes))
            if is_shared and (axis is None or dims[axis] not in (coordinate.dims or ())):
                is_equal = _contents(coordinate) == _contents(own[key])
                _require(is_equal, array, arrays[0], f"values of {key!r}")
    if axis is not None and dim not in every[0]:
        return JoinedArrays(name, arrays, axis)
    import xarray

    if dim in every[0]:
        times = [own[dim].variable().set_dims(dim) for own in every]
    else:
        times = [xarray.Variable(dim, [date]) for date in _dates_in([a.name for a in arrays])]
    order = sorted((i for i, own in enumerate(times) if own.size), key=lambda i: times[i].values[0])
    whole = xarray.Variable.concat([times[i] for i in order], dim)
    if not (index := whole.to_index()).is_unique:
        raise DataError(
            f"Several files of {name} hold the {dim} {index[index.duplicated()][0]}, whose rows "
            "would count twice. Name the files to read with a glob."
        )
    whole.attrs.pop("bounds", None)
    whole.encoding = {}
    stored = xarray.coders.CFDatetimeCoder().encode(whole)
    coordinate = InMemoryCoordinate((dim,), stored.to_numpy(), stored.attrs)
    return JoinedArrays(name, [arrays[i] for i in order], axis, coordinate)


def _contents(coordinate: LazyArray) -> Any:
    values = coordinate.decoded()
    return values.astype(float).tobytes() if values.dtype.kind in "iuf" else values.tolist()


def _dates_in(paths: list[str]) -> Array:
    """Return the last date in each path. If they do not tell the paths apart, count from 0."""
    with contextlib.suppress(IndexError, ValueError):
        found = (_DATE.findall(path)[-1] for path in paths)
        texts = [f"{y}-{m}-{d}T{hour or '00'}:{minute or '00'}" for y, m, d, hour, minute in found]
        if len(set(texts)) > 1 or len(paths) == 1:
            return np.array(texts, "datetime64[ns]")
    return np.arange(len(paths))


class JoinedRows(StoredSource):
    """The rows of several sources one after another, such as the cells of a scene's tiles.

    `chosen` is a mask of the rows to keep, if there is one source. A source is read in *strips*:
    whole lines of its grid. A reader holds its last strip, so that no chunk is decoded twice.
    """

    reads_in_order = True

    def __init__(self, name: str, sources: Sequence[StoredSource], chosen: Array | None) -> None:
        self._strips: list[tuple[StoredSource, Region]] = []
        first, self._starts = sources[0], [0]
        for source in sources:
            heights = source.block_sizes(auto_chunk_rows(source))[0]
            for region in regions((heights, *((side,) for side in source.shape[1:]))):
                n_rows = (region[0].stop - region[0].start) * math.prod(source.shape[1:])
                held = source.reader_bytes + 2 * n_rows * source.bytes_read_per_row
                self.reader_bytes = max(self.reader_bytes, held)
                if n_used := n_rows if chosen is None else int(chosen[region].sum()):
                    self._strips.append((source, region))
                    self._starts.append(self._starts[-1] + n_used)
        self._first, self._chosen = first, chosen
        self.name, self.shape, self.maps = name, (self._starts[-1],), first.maps
        self.n_features, self.feature_names = first.n_features, first.feature_names
        self.dtype = np.result_type(*{source.dtype for source in sources})
        self.masked = any(source.masked for source in sources)
        self.is_remote, self.resident_bytes = first.is_remote, first.resident_bytes
        self.sparse_row_bytes, self.is_raster = first.sparse_row_bytes, first.is_raster

    def row_lengths(self) -> Iterator[Array]:
        assert self._chosen is not None
        at = 0
        for lengths in self._first.row_lengths():
            yield lengths[self._chosen[at : (at := at + len(lengths))]]

    def task_cuts(self) -> list[int]:
        return self._starts

    def reader(self) -> Callable[[Region], Array]:
        reader_of = functools.lru_cache(1)(lambda source: source.reader())

        @functools.lru_cache(1)
        def strip(number: int) -> Any:
            source, region = self._strips[number]
            rows = reader_of(source)(region)
            return rows if self._chosen is None else rows[self._chosen[region]]

        def read(region: Region) -> Any:
            pieces = [strip(number)[own] for number, own in pieces_of(self._starts, region[0])]
            return joined(pieces) if self.is_sparse else np.concatenate(pieces, dtype=self.dtype)

        return read

    def locate(self, row: int, column: int | None = None) -> str:
        [(number, own)] = pieces_of(self._starts, slice(row, row + 1))
        source, region = self._strips[number]
        row = own.start if self._chosen is None else np.flatnonzero(self._chosen[region])[own.start]
        place = source.locate(region[0].start * math.prod(source.shape[1:]) + row, column)
        return place if source.name == self.name else f"{source.name}, {place}"

    def probe(self) -> None:
        for source, _ in (self._strips[0], self._strips[-1]):
            source.probe()
