"""The kinds of input. Each is one file here, which imports its library only when it opens data."""

from typing import Any

from kmeans_dask.data.formats.base import Format
from kmeans_dask.data.formats.dask_array import DaskFormat
from kmeans_dask.data.formats.memory import MemoryFormat
from kmeans_dask.data.formats.npy import NpyFormat
from kmeans_dask.data.formats.table import TableFormat
from kmeans_dask.data.formats.zarr_store import ZarrFormat

#: The first that recognises an input opens it. Zarr takes any other path, and memory any object.
FORMATS: tuple[Format, ...] = (
    TableFormat(),
    NpyFormat(),
    ZarrFormat(),
    DaskFormat(),
    MemoryFormat(),
)


def format_of(data: Any) -> Format:
    """The format that would open a path or an object. Nothing is read."""
    return next(format_ for format_ in FORMATS if format_.recognises(data))
