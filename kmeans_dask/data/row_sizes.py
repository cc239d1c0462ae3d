"""The sizes of sparse rows, by which blocks are cut and memory is planned."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sparse import BYTES_PER_ROW, BYTES_PER_VALUE

#: A quarter of a chunk. The summary then takes 16 kB for each GB of rows.
_BYTES_BETWEEN_MARKS = 2**21
#: Summarising so many lengths takes about 12 MB.
LENGTHS_AT_ONCE = 2**18
#: Rows are also counted by their size, in a bin for each power of two.
_BINS = 64


class RowSizes(NamedTuple):
    """A summary of each row's bytes, small enough to travel with a task."""

    marks: Array  #: Rising row numbers, from 0 to the number of rows.
    totals: Array  #: The bytes before each mark. Between two marks they are interpolated.
    bin_rows: Array
    bin_bytes: Array

    @classmethod
    def of(cls, lengths: Array) -> "RowSizes":
        """`lengths` is each row's number of values."""
        sizes = BYTES_PER_ROW + BYTES_PER_VALUE * lengths.astype(np.int64)
        totals = np.append(0, np.cumsum(sizes))
        crossing = np.flatnonzero(np.diff(totals // _BYTES_BETWEEN_MARKS))
        # With a mark on both sides, a very long row's bytes are not spread over other rows.
        marks = np.unique([0, *crossing, *crossing + 1, len(sizes)])
        bins = np.frexp(sizes)[1]
        histogram = np.bincount(bins, minlength=_BINS), np.bincount(bins, sizes, _BINS)
        return cls(marks, totals[marks], *histogram)

    @classmethod
    def joined(cls, pieces: Iterable["RowSizes"]) -> "RowSizes":
        """The summary of consecutive runs of rows."""
        marks, totals, bin_rows, bin_bytes = zip(*pieces, strict=True)
        # As floats, which `np.interp` need not convert on each call.
        return cls(
            np.cumsum(np.concatenate([[0.0], *map(np.diff, marks)])),
            np.cumsum(np.concatenate([[0.0], *map(np.diff, totals)])),
            np.sum(bin_rows, axis=0),
            np.sum(bin_bytes, axis=0),
        )

    def bytes_before(self, rows: Any) -> Array:
        return np.interp(rows, self.marks, self.totals)

    def largest_block(self, sizes: Any) -> int:
        """The bytes of the largest block, if the rows are cut into blocks of these sizes."""
        return int(np.diff(self.bytes_before(np.cumsum([0, *sizes]))).max())

    def split(self, rows: slice, n_bytes: int) -> list[int]:
        """The sizes of blocks that divide these rows, with about `n_bytes` or less in each."""
        first, last = self.bytes_before([rows.start, rows.stop])
        cuts = np.interp(np.arange(first, last, n_bytes)[1:], self.totals, self.marks)
        return np.diff(np.unique([rows.start, *cuts.astype(int), rows.stop])).tolist()

    def longest_rows(self, count: int) -> int:
        """The bytes of the `count` longest rows."""
        rows, totals = (np.cumsum([0, *bins[::-1]]) for bins in (self.bin_rows, self.bin_bytes))
        return int(np.interp(count, rows, totals))
