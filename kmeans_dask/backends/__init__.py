"""Backends do the arithmetic on a chunk of rows. They know nothing of Dask, Zarr or estimators."""

from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.backends.cpu.sparse import SparseBackend
from kmeans_dask.backends.interface import Backend

#: The backends, by their name in the Dask setting `kmeans-dask.device`. The first is the default.
BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "numpy": Backend()}
#: The backends that also accept sparse rows, by the same names.
SPARSE_BACKENDS: dict[str, Backend] = {"cpu": SparseBackend()}
