"""NumPy arrays, data frames, and whatever else scikit-learn turns into an array."""

from typing import Any

import numpy as np

from kmeans_dask.data.formats.base import Format
from kmeans_dask.data.formats.frames import as_column, select_features
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import (
    BlockSizes,
    Source,
    SuppliedSource,
    check_numbers,
    regions,
    regular_blocks,
)


class MemorySource(SuppliedSource):
    in_memory = True

    def block_sizes(self, rows: int) -> BlockSizes:
        return regular_blocks(self.shape, (1,), rows)

    def supply(self, sizes: BlockSizes) -> tuple[dict[Any, Any], list[Any]]:
        return {}, [self.array[region] for region in regions(sizes)]


class MemoryFormat(Format):
    settings = frozenset({"array", "feature_dim"})

    def recognises(self, data: Any) -> bool:
        return True

    def open(self, data: Any, request: Request) -> dict[str, Source]:
        data, names = select_features(data, request)
        if isinstance(data, np.ma.MaskedArray):
            source = MemorySource(data, "X")
            source.masked = True
            return {"rows": source}
        is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype.kind == "f"
        if not is_plain or data.size == 0:
            from sklearn.utils import check_array

            data = check_array(data, ensure_all_finite=False, input_name="X")
        check_numbers(data.dtype, "X")
        return {"rows": MemorySource(data, "X", names)}

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        if role == "reference" and np.asarray(data).dtype.kind in "OSU":
            data = np.unique(np.asarray(data).astype(str), return_inverse=True)[1]
        values = np.asarray(data, float)
        if values.ndim == 0:
            values = np.broadcast_to(values, shape)
        return MemorySource(*as_column(values, role))
