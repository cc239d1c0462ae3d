"""Rows that hold only their nonzero values. They stand for the dense rows, in every definition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: A value with its column, and a row's place among the values.
BYTES_PER_VALUE, BYTES_PER_ROW = 12, 8


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed sparse rows, which are counted and picked as an array's are."""

    values: Array  #: float64
    columns: Array  #: int32, rising within each row.
    starts: Array  #: int64, from 0, with one more than there are rows.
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
        """Of the dense rows."""
        return len(self) * self.n_features

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self))

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("Sparse rows must not be made dense by accident.")

    def __getitem__(self, which: Any) -> "SparseRows":
        """By a slice, indices or a mask."""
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

    def with_values(self, values: Array) -> "SparseRows":
        return replace(self, values=values)

    def for_each_value(self, by_row: Array) -> Array:
        return np.repeat(by_row, np.diff(self.starts))

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.values, self.columns, self.starts), self.shape)


def dense(rows: Array | SparseRows) -> Array:
    """A few rows as a new float64 array, such as those that become centres."""
    if not isinstance(rows, SparseRows):
        return rows.astype(np.float64)
    found = np.zeros(rows.shape)
    found[rows.for_each_value(np.arange(len(rows))), rows.columns] = rows.values
    return found


def arrays_of(rows: Array | SparseRows) -> tuple[Array, ...]:
    """The values come first."""
    return (rows.values, rows.columns, rows.starts) if isinstance(rows, SparseRows) else (rows,)


def joined(pieces: Sequence[SparseRows]) -> SparseRows:
    lengths = np.concatenate([np.diff(piece.starts) for piece in pieces])
    return SparseRows(
        np.concatenate([piece.values for piece in pieces]),
        np.concatenate([piece.columns for piece in pieces]),
        np.append(0, np.cumsum(lengths)),
        pieces[0].n_features,
    )


def all_in_row(rows: Array | SparseRows, test: Callable[[Array], Array]) -> Array:
    """Which rows pass in every value. Zero must pass."""
    if not isinstance(rows, SparseRows):
        return np.asarray(test(rows).all(axis=1))
    passes = np.ones(len(rows), bool)
    passes[np.searchsorted(rows.starts, np.flatnonzero(~test(rows.values)), "right") - 1] = False
    return passes


def in_column_order(rows: Any, order: Array) -> Any:
    """`rows[:, order]`, for a permutation."""
    if not isinstance(rows, SparseRows):
        return rows[:, order]
    columns = np.argsort(order).astype(np.int32)[rows.columns]
    rising = np.lexsort((columns, rows.for_each_value(np.arange(len(rows)))))
    return replace(rows, values=rows.values[rising], columns=columns[rising])
