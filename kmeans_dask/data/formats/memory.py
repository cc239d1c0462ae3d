"""NumPy arrays, data frames, and whatever else scikit-learn turns into an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Format, is_instance
from kmeans_dask.data.formats.frames import as_column, column_name, select_features
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import (
    BlockSizes,
    Source,
    SuppliedSource,
    check_numbers,
    regions,
    regular_blocks,
)
from kmeans_dask.errors import DataError

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


class MemorySource(SuppliedSource):
    in_memory = True
    lies_ready = True

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in regions(sizes)]


class MemoryFormat(Format):
    settings = frozenset({"feature_dim"})

    def recognises(self, data: Any) -> bool:
        return True

    def open(self, data: Any, request: Request) -> dict[str, Source]:
        if not is_instance(data, "xarray", "Dataset"):  # That has a refusal of its own.
            _check_array_like(data, "X")
        data, selection = select_features(data, request)
        masked = isinstance(data, np.ma.MaskedArray)
        array = selection.of_array(data if masked else _as_matrix(data))
        check_numbers(array.dtype, "X")
        source = MemorySource(array, "X", selection.names)
        source.masked = masked
        return {"rows": source}

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        name = column_name(role)
        _check_array_like(data, name)
        if role == "reference" and np.asarray(data).dtype.kind in "OSU":
            data = np.unique(np.asarray(data).astype(str), return_inverse=True)[1]
        values = np.asarray(data, float)
        if values.ndim == 0:
            values = np.broadcast_to(values, shape)
        return MemorySource(as_column(values, name), name)


def _as_matrix(data: Any) -> Any:
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind == "f" and data.size:
        return data
    from sklearn.utils import check_array

    try:
        return check_array(data, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise DataError(str(error)) from error


def _check_array_like(data: Any, name: str) -> None:
    if not _is_array_like(data, depth=2):
        raise DataError(
            f"{name}, of type {type(data).__name__}, is not an array, a frame or a list of rows of "
            "numbers. Pass the array that it holds, such as an AnnData's `.X` or `.obsm['X_pca']`."
        )


def _is_array_like(data: Any, depth: int) -> bool:
    """Whether numbers lie within so many levels. NumPy would walk any sequence, even endlessly."""
    if np.isscalar(data) or any(hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS):
        return True
    if isinstance(data, memoryview) or hasattr(type(data), "toarray"):
        return True  # scikit-learn has its own words for a sparse matrix.
    if depth == 0 or isinstance(data, Mapping):
        return False
    try:
        return len(data) == 0 or data[0] is None or _is_array_like(data[0], depth - 1)
    except (TypeError, LookupError):
        return False
