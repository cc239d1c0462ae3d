"""Sparse rows, and the operations that work alike on sparse and on dense rows.

Sparse rows stand for their dense rows in every definition. Code outside the readers and the
backends uses the functions here, and so need not know which kind of rows it has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: A stored value takes 8 bytes and its column 4. A row's offset into the values takes 8.
BYTES_PER_VALUE, BYTES_PER_ROW = 12, 8


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows in CSR form, which can be counted and indexed as the rows of a NumPy array can."""

    values: Array  #: float64
    columns: Array  #: int32, rising within each row.
    starts: Array  #: int64: each row's offset into `values`, and then their length.
    n_features: int
    dtype = np.dtype(np.float64)
    itemsize = 8

    @classmethod
    def of_dense(cls, rows: Array) -> "SparseRows":
        owners, columns = np.nonzero(rows)
        starts = np.searchsorted(owners, np.arange(len(rows) + 1))
        values = rows[owners, columns].astype(np.float64)
        return cls(values, columns.astype(np.int32), starts, rows.shape[1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_features

    @property
    def size(self) -> int:
        """The number of values that the dense rows would have."""
        return len(self) * self.n_features

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self))

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("Sparse rows must not be made dense by accident.")

    def __getitem__(self, which: Any) -> "SparseRows":
        """Return the rows that a slice, an array of indices or a mask selects."""
        if isinstance(which, slice) and which.step is None:
            first, stop, _ = which.indices(len(self))
            starts = self.starts[first : max(first, stop) + 1]
            taken: Any = slice(starts[0], starts[-1])
            starts = starts - starts[0]
        else:
            begins, ends = self.starts[:-1][which], self.starts[1:][which]
            starts = np.append(0, np.cumsum(ends - begins))
            taken = np.arange(starts[-1]) + np.repeat(begins - starts[:-1], ends - begins)
        return SparseRows(self.values[taken], self.columns[taken], starts, self.n_features)

    def copy(self) -> "SparseRows":
        return replace(self, values=self.values.copy(), columns=self.columns.copy())

    def for_each_value(self, by_row: Array) -> Array:
        """Repeat each row's entry of `by_row` once for each of the row's stored values."""
        return np.repeat(by_row, np.diff(self.starts))

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.values, self.columns, self.starts), self.shape)


def dense(rows: Array | SparseRows) -> Array:
    """Return a few rows as a new float64 array, such as those that become centres."""
    if not isinstance(rows, SparseRows):
        return rows.astype(np.float64)
    found = np.zeros(rows.shape)
    found[rows.for_each_value(np.arange(len(rows))), rows.columns] = rows.values
    return found


def as_matrix(rows: Any) -> Any:
    """Return the rows as a type that users and SciPy know: a NumPy array or a CSR array."""
    return rows.to_scipy() if isinstance(rows, SparseRows) else rows


def as_rows(values: Any) -> Any:
    """Return an array-like, such as a memory map, as a NumPy array. Sparse rows stay sparse."""
    return values if isinstance(values, SparseRows) else np.asarray(values)


def arrays_of(rows: Array | SparseRows) -> tuple[Array, ...]:
    """Return the NumPy arrays that hold the rows.

    Those are `(values, columns, starts)` for sparse rows, and `(rows,)` for dense ones.
    """
    return (rows.values, rows.columns, rows.starts) if isinstance(rows, SparseRows) else (rows,)


def from_arrays(arrays: Sequence[Array], n_features: int) -> Any:
    """Rebuild dense or sparse rows from the arrays that `arrays_of` returned."""
    values, *indices = arrays
    return SparseRows(values, indices[0], indices[1], n_features) if indices else values


def bytes_with(rows: Array | SparseRows, width: int, itemsize: int) -> int:
    """Return the bytes that the rows would take with `width` columns of `itemsize` bytes each.

    This is their size after transforms. For sparse rows it is always their present size.
    """
    return rows.nbytes if isinstance(rows, SparseRows) else len(rows) * width * itemsize


def joined(pieces: Sequence[SparseRows]) -> SparseRows:
    """Concatenate sparse rows."""
    lengths = np.concatenate([np.diff(piece.starts) for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    columns = np.concatenate([piece.columns for piece in pieces])
    return SparseRows(values, columns, np.append(0, np.cumsum(lengths)), pieces[0].n_features)


def take(values: Any, which: Any) -> Any:
    """Return `values[which]`. For positions in a matrix, NumPy's `take` is much quicker."""
    if isinstance(values, np.ndarray) and isinstance(which, np.ndarray) and which.dtype != bool:
        return values.take(which, axis=0)
    return values[which]


def take_from_all(pieces: Sequence[Any], order: Array) -> Any:
    """Return `concatenate(pieces)[order]`, where `order` names no row twice.

    The rows go straight to their places, since joining them first would take more copies.
    """
    places = np.full(sum(map(len, pieces)), -1)
    places[order] = np.arange(len(order))
    pairs = zip(np.split(places, np.cumsum(list(map(len, pieces)))[:-1]), pieces, strict=True)
    wanted = ((to[to >= 0], piece if (to >= 0).all() else piece[to >= 0]) for to, piece in pairs)
    if isinstance(pieces[0], SparseRows):
        starts = np.append(0, np.concatenate([np.diff(p.starts) for p in pieces])[order].cumsum())
        values, columns = np.empty(starts[-1]), np.empty(starts[-1], np.int32)
        for to, piece in wanted:
            at = np.arange(len(piece.values)) + piece.for_each_value(starts[to] - piece.starts[:-1])
            values[at], columns[at] = piece.values, piece.columns
        return SparseRows(values, columns, starts, pieces[0].n_features)
    rows = np.empty((len(order), pieces[0].shape[1]), pieces[0].dtype)
    whole = np.dtype(f"V{rows.itemsize * rows.shape[1]}")  # A row is then copied at once.
    for to, piece in wanted:
        rows.view(whole)[to, 0] = np.ascontiguousarray(piece).view(whole)[:, 0]
    return rows


def all_in_row(rows: Array | SparseRows, test: Callable[[Array], Array]) -> Array:
    """Return a mask of the rows in which every value passes `test`.

    `test` maps an array of values to an array of booleans. It must be true for zero, because the
    zeros that sparse rows do not store are not tested.
    """
    if not isinstance(rows, SparseRows):
        return np.asarray(test(rows).all(axis=1))
    passes = np.ones(len(rows), bool)
    passes[np.searchsorted(rows.starts, np.flatnonzero(~test(rows.values)), "right") - 1] = False
    return passes


def column_of(rows: Array | SparseRows, column: int) -> Array:
    """Return `rows[:, column]` as a NumPy array."""
    if isinstance(rows, SparseRows):
        return rows.to_scipy()[:, [column]].toarray()[:, 0]
    return rows[:, column]


def in_column_order(rows: Any, order: Array) -> Any:
    """Return `rows[:, order]`, where `order` is a permutation of the columns."""
    if not isinstance(rows, SparseRows):
        return rows[:, order]
    columns = np.argsort(order).astype(np.int32)[rows.columns]
    rising = np.lexsort((columns, rows.for_each_value(np.arange(len(rows)))))
    return replace(rows, values=rows.values[rising], columns=columns[rising])


def shiftable(rows: Array | SparseRows, offset: Array) -> Array:
    """Return the vector to subtract from each row: `offset` for dense rows, and zeros for sparse.

    Subtracting anything but zeros would make sparse rows dense.
    """
    return np.zeros(len(offset)) if isinstance(rows, SparseRows) else offset
