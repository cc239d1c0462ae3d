"""SciPy's sparse matrices and arrays, in any of their forms, and pandas' sparse frames."""

from typing import Any

from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.frames import select_features
from kmeans_dask.data.formats.memory import MemorySource
from kmeans_dask.data.grids import is_transposed, picked_columns
from kmeans_dask.data.request import Request
from kmeans_dask.data.sparse_sources import sparse_rows


def _is_sparse_frame(data: Any) -> bool:
    """Of pandas, with zero for what is not stored."""
    dtypes = data.dtypes if is_instance(data, "pandas", "DataFrame") else ()
    return len(dtypes) > 0 and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes)


class ScipyFormat(Format):
    def recognises(self, data: Any) -> bool:
        return is_instance(data, "scipy.sparse", "spmatrix", "sparray") or _is_sparse_frame(data)

    def open(self, data: Any, request: Request) -> Opened:
        names = None
        if _is_sparse_frame(data):
            data, selection = select_features(data, request)
            data, names = data.sparse.to_coo(), selection.names
        else:
            picked_columns(None, request, "X")
        rows = sparse_rows(data.T if is_transposed(request, "X") else data, "X")
        source = MemorySource(rows, "X", names)
        source.dtype = data.dtype  # Narrower values take fewer limbs to add exactly.
        return Opened(source)
