"""NumPy arrays, data frames, and whatever else scikit-learn turns into an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.frame_categories import coded_frame
from kmeans_dask.data.formats.frames import as_column, column_name, select_features
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import (
    BlockSizes,
    Source,
    SuppliedSource,
    check_numbers,
    is_bfloat16,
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
    coded = staticmethod(coded_frame)

    def recognises(self, data: Any) -> bool:
        return True

    def open(self, data: Any, request: Request) -> Opened:
        _check_array_like(data, "X")
        data, selection = select_features(data, request)
        masked = isinstance(data, np.ma.MaskedArray)
        array = selection.of_array(data if masked else _as_matrix(data))
        check_numbers(array.dtype, "X")
        if (value := request.nodata) is not None:
            with np.errstate(over="ignore"):
                array = np.ma.array(array, mask=np.asarray(array) == value)
        source = MemorySource(array, "X", selection.names)
        source.masked = isinstance(array, np.ma.MaskedArray)
        return Opened(source)

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        name = column_name(role)
        _check_array_like(data, name)
        if role == "reference" and np.asarray(data).dtype.kind in "OSU":
            import pandas

            labels = np.asarray(data)
            classes = np.unique(labels.astype(str), return_inverse=True)[1]
            data = np.where(pandas.isna(labels), np.nan, classes)
        values = np.asarray(data, float)
        if values.ndim == 0:
            values = np.broadcast_to(values, shape)
        return MemorySource(as_column(values, name), name)


def _as_matrix(data: Any) -> Any:
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind == "f" and data.size:
        return data
    if isinstance(data, np.ndarray) and is_bfloat16(data.dtype):
        return data
    from sklearn.utils import check_array

    for name, dtype in data.dtypes.items() if is_instance(data, "pandas", "DataFrame") else ():
        if dtype.kind in "mM":
            raise DataError(
                f"X has the column {name!r} of type {dtype}. Only real numbers can be clustered: "
                "convert it, or leave it out with `columns`."
            )
    try:
        return check_array(data, ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise DataError(str(error)) from error


def _check_array_like(data: Any, name: str) -> None:
    if not _is_array_like(data, depth=2):
        raise DataError(
            f"{name}, of type {type(data).__name__}, is not an array, a frame or a list of rows of "
            "numbers. Pass the array that it holds."
        )


def _is_array_like(data: Any, depth: int) -> bool:
    """Whether numbers lie within so many levels. NumPy would walk any sequence, even endlessly."""
    if np.isscalar(data) or any(hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS):
        return True
    if isinstance(data, memoryview):
        return True
    if depth == 0 or isinstance(data, Mapping):
        return False
    try:
        return len(data) == 0 or data[0] is None or _is_array_like(data[0], depth - 1)
    except (TypeError, LookupError):
        return False
