"""SciPy's sparse matrices and arrays, in any of their forms."""

from typing import Any

from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.memory import MemorySource
from kmeans_dask.data.request import Request
from kmeans_dask.data.sparse_sources import is_transposed, picked_columns, sparse_rows


def is_sparse(data: Any) -> bool:
    return is_instance(data, "scipy.sparse", "spmatrix", "sparray")


class ScipyFormat(Format):
    def recognises(self, data: Any) -> bool:
        return is_sparse(data)

    def open(self, data: Any, request: Request) -> Opened:
        picked_columns(None, request, "X")
        source = MemorySource(
            sparse_rows(data.T if is_transposed(request, "X") else data, "X"), "X"
        )
        source.dtype = data.dtype  # Narrower values take fewer limbs to add exactly.
        return Opened(source)
