"""NumPy's .npy files: one, or shards whose rows follow one another."""

from typing import Any

from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.grids import column_source, source_of
from kmeans_dask.data.layers import StackedLayer
from kmeans_dask.data.npy_files import npy_layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source
from kmeans_dask.errors import DataError


class NpyFormat(FileFormat):
    name = endings = "npy"
    has_shards = True
    settings = FileFormat.settings | {"id_column"}

    def open(self, data: Any, request: Request) -> Opened:
        rows = source_of(layer := npy_layer(data, request), request)
        needs_rows_first = isinstance(layer, StackedLayer) or layer.is_remote
        if needs_rows_first and rows.feature_axis == 0:
            raise DataError(
                f"{layer.name} is read by rows along its first dimension, so that cannot be "
                "`feature_dim`. Save the rows that way, or give one file on a file system."
            )
        return Opened(rows)

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        return column_source(npy_layer(data, request), shape)
