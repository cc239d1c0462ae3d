"""The caller's objects that have rows and features, and nothing else."""

from typing import Any

from kmeans_dask.data.formats.arrow_frames import ArrowFormat
from kmeans_dask.data.formats.base import Format
from kmeans_dask.data.formats.dask_array import DaskFormat
from kmeans_dask.data.formats.dask_sparse import DaskSparseFormat
from kmeans_dask.data.formats.memory import MemoryFormat
from kmeans_dask.data.formats.scipy_sparse import ScipyFormat
from kmeans_dask.data.request import Request

MATRIX_FORMATS: tuple[Format, ...] = (
    ScipyFormat(),
    DaskSparseFormat(),
    DaskFormat(),
    ArrowFormat(),
    MemoryFormat(),
)


def open_matrix(data: Any, request: Request) -> Any:
    """The source of a matrix that lay inside another object."""
    return next(f for f in MATRIX_FORMATS if f.recognises(data)).open(data, request).rows
