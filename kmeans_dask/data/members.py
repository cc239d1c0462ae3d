"""What an input holds beside its rows: ids, weights, known labels and columns to carry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kmeans_dask.data.source import BlockSizes, Region, Source, StoredSource, regular_blocks
from kmeans_dask.data.spreading import slices
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array

#: Bytes of cells in a block. Encoding a block as Parquet or CSV takes a few times as much.
_BLOCK_BYTES = 2**23
#: Rows that are read first, to see how long the cells are.
_PROBED_ROWS = 16
#: The most cells of varying length in one read, since they may be far longer than those before.
_READ_CELLS = 2**10


class Column(ABC):
    """One value of any type for each row. It travels to workers."""

    name: str  #: In an export.
    origin: str  #: What messages call the input.
    shape: tuple[int, ...]
    #: For values that were stored as text: the SQL type that they had, or "" if nothing says.
    former_type: str | None = None

    @abstractmethod
    def reader(self) -> Callable[[slice], Any]:
        """For a slice of the first dimension, it gives a flat Arrow array. It serves one thread.

        Reading consecutive short slices must be cheap.
        """

    def task_cuts(self) -> list[int] | None:
        """See `Source.task_cuts`."""
        return None


def cell_blocks(
    columns: Sequence[Column], rows: slice, most_rows: int
) -> Iterator[tuple[slice, list[Any]]]:
    """Yield ranges of rows, and each column's cells in them, in blocks of about `_BLOCK_BYTES`."""
    import pyarrow as pa

    readers = [column.reader() for column in columns]
    first = slice(rows.start, min(rows.start + _PROBED_ROWS, rows.stop))
    probed = [read(first) for read in readers]
    longest = most_rows
    for column, cells in zip(columns, probed, strict=True):
        if not pa.types.is_primitive(cells.type):
            longest = min(longest, max(1, _READ_CELLS // math.prod(column.shape[1:])))
    row_bytes = sum(cells.nbytes for cells in probed) / max(1, first.stop - first.start)
    for whole in slices(rows, most_rows):
        start = stop = whole.start
        held, held_bytes = [], 0
        while stop < whole.stop:
            step = min(math.ceil(_BLOCK_BYTES / (row_bytes or 1)), longest, whole.stop - stop)
            held.append([read(slice(stop, stop + step)) for read in readers])
            n_bytes = sum(cells.nbytes for cells in held[-1])
            stop, row_bytes, held_bytes = stop + step, n_bytes / step, held_bytes + n_bytes
            if held_bytes >= _BLOCK_BYTES or stop == whole.stop:
                joined = [pa.concat_arrays(pieces) for pieces in zip(*held, strict=True)]
                held, held_bytes = [], 0
                yield slice(start, stop), joined
                start = stop


class Members:
    """Those of an input that has none."""

    own_ids: str | None = None  #: The member that names the rows, unless the caller names another.
    null_values: tuple[str, ...] = ()  #: What else means missing among weights and known labels.

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def column(self, name: str) -> Column:
        raise DataError(
            f"{self.origin} is a single array, so it has no member {name!r}. `id_column` and "
            "`carry` need a table or a group. Give weights and labels as a path of their own."
        )

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        """The "weights" or the "reference" of rows that have that shape."""
        return ColumnSource(self.column(name), role, self.null_values)


class ColumnSource(StoredSource):
    n_features = 1
    dtype = np.dtype(np.float64)

    def __init__(self, column: Column, role: str, null_values: tuple[str, ...] = ()) -> None:
        self.name = f"{column.name!r} in {column.origin}"
        if len(column.shape) != 1:
            raise DataError(f"{self.name} must hold numbers, to serve as the {role} of a grid.")
        self.shape = column.shape
        self.reads_in_order = column.task_cuts() is not None
        self._column = column
        self._role = role
        self._null_values = null_values

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def read(self, region: Region) -> Array:
        return self.reader()(region)

    def reader(self) -> Callable[[Region], Array]:
        from kmeans_dask.data.tables import cells, dialects

        read_cells = self._column.reader()
        dialect = dialects.Dialect(null_values=self._null_values)

        def read(region: Region) -> Array:
            try:
                if self._role == "weights":
                    return cells.as_numbers(read_cells(region[0]), dialect)[:, None]
                return cells.as_classes(read_cells(region[0]), self._null_values)[:, None]
            except cells.BadCellError as error:
                where = f"{self.name}, row {region[0].start + error.row}"
                raise DataError(f"{where}: {error}. Correct it, or name another.") from error

        return read

    def probe(self) -> None:
        """The rows lie in the same place."""
