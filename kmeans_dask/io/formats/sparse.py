"""Sparse matrices as sources. Their indices are checked, because devices trust them."""

import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, working_dtype
from kmeans_dask.backends.reference.sparse import SparseRows
from kmeans_dask.errors import DataError
from kmeans_dask.io.grids import ArrayReader, is_transposed, picked_columns
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import (
    LENGTHS_AT_ONCE,
    BlockSizes,
    Region,
    StoredSource,
    check_numbers,
    regions,
    regular_blocks,
    sparse_row_bytes,
)

#: A matrix that is read whole is held as stored, as compressed rows, and with our types.
_COPIES_WHILE_LOADING = 3


def checked_matrix(values: Array, indices: Array, starts: Array, shape: Any, name: str) -> Any:
    """SciPy's compressed rows, of arrays that may be damaged."""
    from scipy.sparse import csr_array

    is_sound = (
        len(starts) == shape[0] + 1
        and starts[0] == 0
        and starts[-1] == len(values) == len(indices)
        and (starts[1:] >= starts[:-1]).all()
        and 0 <= indices.min(initial=0) <= indices.max(initial=0) < max(shape[1], 1)
    )
    if not is_sound:
        raise _damaged(name)
    # SciPy takes neither 16-bit floats nor another byte order.
    dtype = values.dtype.newbyteorder("=")
    dtype = dtype if dtype.kind in "biu" else working_dtype(dtype)
    return csr_array((values.astype(dtype, copy=False), indices, starts), shape)


def _damaged(name: str) -> DataError:
    return DataError(
        f"{name} is a damaged sparse matrix: its indices do not fit its values or its shape. "
        "Restore or rewrite it."
    )


def sparse_rows(matrix: Any, name: str) -> SparseRows:
    """From any of SciPy's forms. The matrix is never changed.

    Repeated entries are added as `toarray` adds them: in their own type and in their stored order.
    SciPy's own sort may change that order, so the entries are first sorted stably by column.
    """
    from scipy.sparse import coo_array

    check_numbers(matrix.dtype, name)
    if len(matrix.shape) != 2:
        raise DataError(f"{name} has shape {matrix.shape}. Reshape it to (rows, features).")
    if matrix.format == "csc":
        matrix = _checked(matrix.T, name).T
    rows = _checked(matrix.tocsr(), name)
    if matrix.format == "coo" and rows.nnz < matrix.nnz:
        order = np.argsort(matrix.col, kind="stable")
        places = matrix.row[order], matrix.col[order]
        rows = coo_array((matrix.data[order], places), matrix.shape).tocsr()
    elif not rows.has_canonical_format:
        rows = rows.tocsc().tocsr()
        rows.sum_duplicates()
    values = rows.data.astype(np.float64, copy=False)
    columns = rows.indices.astype(np.int32, copy=False)
    return SparseRows(values, columns, rows.indptr.astype(np.int64), int(rows.shape[1]))


def _checked(rows: Any, name: str) -> Any:
    used = slice(rows.indptr[-1])
    return checked_matrix(rows.data[used], rows.indices[used], rows.indptr, rows.shape, name)


class SparseSource(StoredSource):
    """Values, their indices and where each line of them starts, as three stored arrays.

    If the lines are the rows, those are read a block at a time. If not, or if the arrays cannot be
    read in part, each process loads the matrix once.
    """

    def __init__(
        self,
        name: str,
        layers: tuple[ArrayReader, ArrayReader, ArrayReader],
        shape: tuple[int, ...],
        by_column: bool,
        options: ReadOptions,
        names: tuple[str, ...] | None = None,
    ) -> None:
        self.name = name
        self._layers = layers
        self._stored_shape = shape[::-1] if by_column else shape
        if is_transposed(options, name):
            shape, by_column, names = shape[::-1], not by_column, None
        self._by_column = by_column
        self._taken, self.feature_names = picked_columns(names, options, name)
        self.shape = shape[:1]
        self.n_features = shape[1] if self._taken is None else len(self._taken)
        self.dtype = layers[0].dtype
        self.is_remote = layers[0].is_remote
        self.sparse_row_bytes = sparse_row_bytes(layers[0].shape[0], shape[0])
        self._is_loaded_whole = by_column or layers[0].unit == layers[0].shape
        if self._is_loaded_whole:
            self.resident_bytes = _COPIES_WHILE_LOADING * self.sparse_row_bytes * shape[0]
            self.lies_ready = True
        else:
            self.reader_bytes = sum(2 * layer.unit[0] * layer.dtype.itemsize for layer in layers)
        self._loaded = _Shared()

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def _row_lengths(self) -> Iterator[Array]:
        values, indices, starts = self._layers
        if self._by_column:
            lengths = np.zeros(self.n_rows, np.int32)
            for owners in _in_pieces(indices):
                if not 0 <= owners.min() <= owners.max() < self.n_rows:
                    raise _damaged(self.name)
                np.add.at(lengths, owners, np.int32(1))
            yield from np.split(lengths, range(0, self.n_rows, LENGTHS_AT_ONCE))
            return
        if starts.shape != (self.n_rows + 1,):
            raise _damaged(self.name)
        before = np.empty(0, np.int64)
        for edges in _in_pieces(starts):
            lengths, before = np.diff(edges, prepend=before), edges[-1:]
            if lengths.min(initial=0) < 0 or edges[-1] > values.shape[0]:
                raise _damaged(self.name)
            yield lengths

    def read(self, region: Region) -> Any:
        if not self._is_loaded_whole:
            return self._rows_of(self._lines(region[0]))
        self.probe()
        return self._loaded.get(self._load)[region[0]]

    def _load(self) -> SparseRows:
        lines = self._lines(slice(0, self._stored_shape[0]))
        return self._rows_of(lines.T if self._by_column else lines)

    def _rows_of(self, matrix: Any) -> SparseRows:
        return sparse_rows(matrix if self._taken is None else matrix[:, self._taken], self.name)

    def _lines(self, which: slice) -> Any:
        values, indices, starts = self._layers
        edges = starts.read((slice(which.start, min(which.stop + 1, starts.shape[0])),))
        first, stop = np.clip(edges[[0, -1]], 0, values.shape[0]).tolist() if len(edges) else (0, 0)
        found = (
            layer.read((slice(first, stop),)) if first < stop else np.empty(0, layer.dtype)
            for layer in (values, indices)
        )
        shape = (which.stop - which.start, self._stored_shape[1])
        return checked_matrix(next(found), next(found), edges - first, shape, self.name)

    def probe(self) -> None:
        self._layers[0].probe()


def _in_pieces(layer: ArrayReader) -> Iterator[Array]:
    """The values of a one-dimensional array. Each stored chunk is read once."""
    if layer.shape[0]:
        yield from map(
            layer.read, regions(regular_blocks(layer.shape, layer.unit, LENGTHS_AT_ONCE))
        )


class _Shared:
    """A value of which a process has one, for as long as any copy of its holder lives there."""

    _here: ClassVar[weakref.WeakValueDictionary[str, "_Shared"]] = weakref.WeakValueDictionary()

    def __init__(self, key: str | None = None) -> None:
        self._key = key or uuid.uuid4().hex
        self._lock = threading.Lock()
        self._value: SparseRows | None = None
        self._here[self._key] = self

    @classmethod
    def _named(cls, key: str) -> "_Shared":
        return cls._here.get(key) or cls(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared._named, (self._key,)

    def get(self, load: Callable[[], SparseRows]) -> SparseRows:
        with self._lock:
            if self._value is None:
                self._value = load()
            return self._value
