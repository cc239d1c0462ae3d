"""Devices do the arithmetic on one chunk. They know nothing of Dask, Zarr or estimators."""

from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.backends.cpu.sparse import SparseBackend
from kmeans_dask.backends.interface import Backend

#: By the name that the setting `kmeans-dask.device` gives. The first is the default.
BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "numpy": Backend()}
#: Those that take sparse rows too, by the same names.
SPARSE_BACKENDS: dict[str, Backend] = {"cpu": SparseBackend()}
