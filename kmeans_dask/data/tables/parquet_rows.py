"""The features of Parquet files, which each worker decodes for itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from dask.system import CPU_COUNT

from kmeans_dask.data.categories import as_codes
from kmeans_dask.data.cgroups import process_limit
from kmeans_dask.data.packing import without_nodata
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import BlockSizes, Region, StoredSource, regular_blocks
from kmeans_dask.data.tables import vectors
from kmeans_dask.data.tables.cells import BadCellError, as_numbers, is_number, is_text
from kmeans_dask.data.tables.columns import Layout
from kmeans_dask.data.tables.dialects import Dialect, clean
from kmeans_dask.data.tables.parquet_files import Batch, Cursor, ParquetFiles, ParquetHead
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.exact.arrays import Array, ceil_div

#: Values in a batch, which stay in the L2 cache. Many columns still get rows enough to hide Python.
_BATCH_VALUES, _FEWEST_BATCH_ROWS = 2**18, 2048
#: Of the memory limit, for the pages that all the threads' cursors hold.
_FOR_PAGES = 1 / 4


class ParquetRows(StoredSource):
    """If the pages of all its columns do not fit at once, each block is read in bands of them."""

    reads_in_order = True

    def __init__(self, table: ParquetFiles, layout: Layout, request: Request) -> None:
        self.name = f"{table.origin} (counting its rows from 0)"
        self.shape = (table.n_rows,)
        self.n_features = layout.n_features
        self.feature_names = layout.feature_names
        self.is_remote = table.is_remote
        self.masked = request.nodata is not None
        self._categories = set(map(clean, request.categories))
        types = (kind for head in table.heads() for kind in _types(head, layout, self._categories))
        kinds = set(map(vectors.value_type, types))
        self.dtype = np.result_type(*kinds, *[np.float32] * self.masked)
        self._table = table
        self._layout = layout
        self._nodata = request.nodata
        self._dialect = Dialect(null_values=request.null_values)
        pages = sum(map(table.reader_bytes, layout.names))
        n_bands = ceil_div(pages, int(_FOR_PAGES * process_limit() / CPU_COUNT))
        self._band = ceil_div(len(layout.names), n_bands)
        self.reader_bytes = pages * self._band // len(layout.names)

    @property
    def _is_banded(self) -> bool:
        return self._band < len(self._layout.names)

    def block_sizes(self, rows: int) -> BlockSizes:
        if self._is_banded:  # Each block decodes its row group from the start.
            rows = max(rows, self.reader_bytes // (3 * self.bytes_read_per_row))
        return regular_blocks(self.shape, (1,), rows)

    def task_cuts(self) -> list[int]:
        return self._table.cuts

    def read(self, region: Region) -> Array:
        return self.reader()(region)

    def reader(self) -> Callable[[Region], Array]:
        names, size = self._layout.names, ceil_div(_BATCH_VALUES, self.n_features)
        size = size if self._layout.vector_length else max(size, _FEWEST_BATCH_ROWS)
        lasting = Cursor(self._table, names, size)

        def read(region: Region) -> Array:
            [rows] = region
            found = np.empty((rows.stop - rows.start, self.n_features), self.dtype)
            for first in range(0, len(names), self._band):
                band = names[first : first + self._band]
                cursor = Cursor(self._table, band, size) if self._is_banded else lasting
                for batch in cursor.read(rows):
                    values = self._decoded(batch, band)
                    start = batch.start - rows.start
                    found[start : start + len(values), first : first + values.shape[1]] = values
            return found

        return read

    def _decoded(self, batch: Batch, names: list[str]) -> Array:
        found, length = [], self._layout.vector_length
        nulls = self._dialect.null_values
        try:
            for cells, name in zip(batch.columns, names, strict=True):
                if length:
                    values = vectors.as_matrix(cells, length, self.dtype, nulls)
                elif name in self._categories:
                    values = as_codes(cells, nulls)
                else:
                    values = as_numbers(cells, self._dialect)
                found.append(without_nodata(values, self._nodata))
        except BadCellError as error:
            remedy, settings = error.remedy(nulls)
            raise AmbiguousInputError(
                f"{self._table.locate(batch.start + error.row)} (counting from 0), column "
                f"{names[len(found)]!r}: {error}. Correct it, or choose other `columns`.{remedy}",
                settings,
            ) from error
        return found[0] if length else np.array(found, self.dtype).T

    def locate(self, row: int, column: int | None = None) -> str:
        place = super().locate(row, column)
        return f"{place} ({self._table.locate(row)})" if self._table.files[1:] else place

    def probe(self) -> None:
        for file in (self._table.files[0], self._table.files[-1]):
            file.file.confirm()


def _types(head: ParquetHead, layout: Layout, categories: set[str]) -> list[Any]:
    """Of the features in one file, which must be of the first file's kind."""
    stored = {name: head.types[head.place_of(name)] for name in layout.names}
    types = [pa.float64() if name in categories else stored[name] for name in layout.names]
    for name, kind in zip(layout.names, types, strict=True):
        is_scalar = is_number(kind) or pa.types.is_boolean(kind)
        fits = vectors.is_vector_type(kind) if layout.vector_length else is_scalar
        if not (fits or is_text(kind) or pa.types.is_null(kind)):
            raise DataError(
                f"{head.path}: column {name!r} has the type {kind}, where "
                f"{'vectors' if layout.vector_length else 'numbers'} are needed. Correct the file, "
                "or choose other `columns`."
            )
    return types
