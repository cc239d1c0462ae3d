"""What an input holds beside its rows: ids, weights, known labels and columns to carry."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from kmeans_dask.data.source import BlockSizes, Region, Source, StoredSource, regular_blocks
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class Column(ABC):
    """One value of any type for each row. It travels to workers."""

    name: str  #: In an export.
    origin: str  #: What messages call the input.
    shape: tuple[int, ...]
    #: For values that were stored as text: the SQL type that they had, or "" if nothing says.
    former_type: str | None = None

    @abstractmethod
    def reader(self) -> Callable[[slice], Any]:
        """For a slice of the first dimension, it gives a flat Arrow array. It serves one thread."""

    def task_cuts(self) -> list[int] | None:
        """See `Source.task_cuts`."""
        return None

    def fingerprint(self, content: bool) -> str:
        """Of its files, unless they are the rows' own."""
        return ""


class Members:
    """Those of an input that has none."""

    own_ids: str | None = None  #: The member that names the rows, unless the caller names another.

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def column(self, name: str) -> Column:
        raise DataError(
            f"{self.origin} is a single array, so it has no member {name!r}. `id_column` and "
            "`carry` need a table or a group. Give weights and labels as a path of their own."
        )

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        """The "weights" or the "reference" of rows that have that shape."""
        return ColumnSource(self.column(name), role)


class ColumnSource(StoredSource):
    n_features = 1
    dtype = np.dtype(np.float64)

    def __init__(self, column: Column, role: str) -> None:
        self.name = f"{column.name!r} in {column.origin}"
        if len(column.shape) != 1:
            raise DataError(f"{self.name} must hold numbers, to serve as the {role} of a grid.")
        self.shape = column.shape
        self.reads_in_order = column.task_cuts() is not None
        self._column = column
        self._role = role

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def read(self, region: Region) -> Array:
        return self.reader()(region)

    def reader(self) -> Callable[[Region], Array]:
        from kmeans_dask.data.tables import cells

        read_cells = self._column.reader()
        decode = cells.as_numbers if self._role == "weights" else cells.as_classes

        def read(region: Region) -> Array:
            try:
                return decode(read_cells(region[0]))[:, None]
            except cells.BadCellError as error:
                where = f"{self.name}, row {region[0].start + error.row}"
                raise DataError(f"{where}: {error}. Correct it, or name another.") from error

        return read

    def probe(self) -> None:
        """The rows lie in the same place."""

    def fingerprint(self, content: bool) -> list[str]:
        return [self._column.fingerprint(content)]
