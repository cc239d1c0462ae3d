"""Devices do the arithmetic on one chunk. They know nothing of Dask, Zarr or estimators."""

from kmeans_dask.backends.cpu.backend import CpuDevice
from kmeans_dask.backends.cpu.sparse import SparseDevice
from kmeans_dask.backends.interface import Device

#: By the name that the setting `kmeans-dask.device` gives. The first is the default.
DEVICES: dict[str, Device] = {"cpu": CpuDevice(), "numpy": Device()}
#: Those that take sparse rows too, by the same names.
SPARSE_DEVICES: dict[str, Device] = {"cpu": SparseDevice()}
