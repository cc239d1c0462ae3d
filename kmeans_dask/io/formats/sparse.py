"""CSR and CSC matrices as sparse rows.

Their indices are checked here, because the backends use them without bounds checks.
"""

import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array, working_dtype
from kmeans_dask.backends.reference.rows import SparseRows
from kmeans_dask.errors import DataError
from kmeans_dask.io import grids, source
from kmeans_dask.io.options import ReadOptions

#: While a whole matrix loads, it is held three times: as stored, as CSR, and as `SparseRows`.
_COPIES_WHILE_LOADING = 3


def _checked_csr(values: Array, indices: Array, starts: Array, shape: Any, name: str) -> Any:
    """Return a SciPy CSR array made from its three arrays. Raise if they are inconsistent.

    `values`, `indices` and `starts` are SciPy's `data`, `indices` and `indptr`. `name` names the
    matrix in the error.
    """
    from scipy.sparse import csr_array

    lengths_fit = len(starts) == shape[0] + 1 and starts[-1] == len(values) == len(indices)
    starts_rise = (starts[1:] >= starts[:-1]).all()
    indices_fit = 0 <= indices.min(initial=0) <= indices.max(initial=0) < max(shape[1], 1)
    if not (lengths_fit and starts[0] == 0 and starts_rise and indices_fit):
        raise _damaged(name)
    # SciPy takes neither 16-bit floats nor another byte order.
    dtype = values.dtype.newbyteorder("=")
    dtype = dtype if dtype.kind in "biu" else working_dtype(dtype)
    return csr_array((values.astype(dtype, copy=False), indices, starts), shape)


def _damaged(name: str) -> DataError:
    """Return the error for a sparse matrix whose indices are inconsistent."""
    return DataError(
        f"{name} is a damaged sparse matrix: its indices do not fit its values or its shape. "
        "Restore or rewrite it."
    )


def check_matrix(array: Any, name: str) -> None:
    """Raise unless an array, dense or sparse, has two dimensions."""
    if len(array.shape) != 2:
        raise DataError(f"{name} has shape {array.shape}. Reshape it to (rows, features).")


def sparse_rows(matrix: Any, name: str) -> SparseRows:
    """Convert a SciPy sparse matrix of any format to `SparseRows`, without changing it.

    Repeated entries are added as `toarray` adds them: in their own type and in their stored order.
    SciPy's own sort may change that order, so the entries are first sorted stably by column.
    """
    from scipy.sparse import coo_array

    source.check_numbers(matrix.dtype, name)
    check_matrix(matrix, name)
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
    """Return a CSR matrix without its unused capacity. Raise if its indices are inconsistent."""
    used = slice(rows.indptr[-1])
    return _checked_csr(rows.data[used], rows.indices[used], rows.indptr, rows.shape, name)


class SparseSource(source.StoredSource):
    """A CSR or CSC matrix that is stored as the three arrays data, indices and indptr.

    `open_array` opens each of those by its name.

    CSR is read a block of rows at a time. CSC, or a matrix whose arrays can only be read whole, is
    loaded once in each process.
    """

    def __init__(
        self,
        name: str,
        open_array: Callable[[str], grids.ArrayReader],
        shape: tuple[int, ...],
        by_column: bool,
        options: ReadOptions,
        names: tuple[str, ...] | None = None,
    ) -> None:
        self._arrays = arrays = [open_array(part) for part in ("data", "indices", "indptr")]
        self._stored_shape = shape[::-1] if by_column else shape
        if grids.is_transposed(options, name):
            shape, by_column, names = shape[::-1], not by_column, None
        self._taken, self.feature_names = grids.picked_columns(names, options, name)
        self.name, self.shape, self._by_column = name, shape[:1], by_column
        self.n_features = shape[1] if self._taken is None else len(self._taken)
        self.dtype, self.is_remote = arrays[0].dtype, arrays[0].is_remote
        self.sparse_row_bytes = source.sparse_row_bytes(arrays[0].shape[0], shape[0])
        self._is_loaded_whole = self.lies_ready = by_column or arrays[0].unit == arrays[0].shape
        if self._is_loaded_whole:
            self.resident_bytes = _COPIES_WHILE_LOADING * self.sparse_row_bytes * shape[0]
        else:
            self.reader_bytes = sum(2 * array.unit[0] * array.dtype.itemsize for array in arrays)
        self._shared = _shared_matrix(uuid.uuid4().hex)

    def row_lengths(self) -> Iterator[Array]:
        values, indices, starts = self._arrays
        if self._by_column:
            lengths = np.zeros(self.n_rows, np.int32)
            for owners in _in_pieces(indices):
                if not 0 <= owners.min() <= owners.max() < self.n_rows:
                    raise _damaged(self.name)
                np.add.at(lengths, owners, np.int32(1))
            yield from np.split(lengths, range(0, self.n_rows, source.LENGTHS_AT_ONCE))
            return
        if starts.shape != (self.n_rows + 1,):
            raise _damaged(self.name)
        before = np.empty(0, np.int64)
        for edges in _in_pieces(starts):
            lengths, before = np.diff(edges, prepend=before), edges[-1:]
            if lengths.min(initial=0) < 0 or edges[-1] > values.shape[0]:
                raise _damaged(self.name)
            yield lengths

    def read(self, region: source.Region) -> Any:
        if not self._is_loaded_whole:
            return self._rows_of(self._lines(region[0]))
        self.probe()
        with (shared := self._shared).lock:
            if shared.rows is None:
                lines = self._lines(slice(0, self._stored_shape[0]))
                shared.rows = self._rows_of(lines.T if self._by_column else lines)
        return shared.rows[region[0]]

    def _rows_of(self, matrix: Any) -> SparseRows:
        """Return the selected features of a SciPy matrix as sparse rows."""
        return sparse_rows(matrix if self._taken is None else matrix[:, self._taken], self.name)

    def _lines(self, which: slice) -> Any:
        """Read a range of CSR rows or CSC columns, as the rows of a SciPy CSR array.

        So for a CSC matrix, the result is the transpose of the columns in `which`.
        """
        values, _, starts = self._arrays
        edges = starts.read((slice(which.start, min(which.stop + 1, starts.shape[0])),))
        first, stop = np.clip(edges[[0, -1]], 0, values.shape[0]).tolist() if len(edges) else (0, 0)
        used, arrays = (slice(first, stop),), self._arrays[:2]
        data, places = (a.read(used) if first < stop else np.empty(0, a.dtype) for a in arrays)
        shape = (which.stop - which.start, self._stored_shape[1])
        return _checked_csr(data, places, edges - first, shape, self.name)

    def probe(self) -> None:
        self._arrays[0].probe()


def _in_pieces(array: grids.ArrayReader) -> Iterator[Array]:
    """Yield all the values of a stored 1-D array in consecutive blocks, reading each only once."""
    if array.shape[0]:
        sizes = source.regular_blocks(array.shape, array.unit, source.LENGTHS_AT_ONCE)
        yield from map(array.read, source.regions(sizes))


class _SharedMatrix:
    """A cache of one loaded matrix, which all unpickled copies of a source in a process share.

    The matrix is freed when the last of those copies is.
    """

    def __init__(self, key: str) -> None:
        self._key, self.lock = key, threading.Lock()
        self.rows: SparseRows | None = None  #: None until this process has loaded them.

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_matrix, (self._key,)


_SHARED_MATRICES = weakref.WeakValueDictionary[str, _SharedMatrix]()


def _shared_matrix(key: str) -> _SharedMatrix:
    """Return this process's cache with that key, and create it if there is none."""
    return _SHARED_MATRICES.setdefault(key, _SharedMatrix(key))
