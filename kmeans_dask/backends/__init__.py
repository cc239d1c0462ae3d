"""Backends do the arithmetic on a chunk of rows. They know nothing of Dask, Zarr or estimators."""

from typing import Any

from kmeans_dask.backends.cpu.backend import CpuBackend
from kmeans_dask.backends.cpu.sparse import SparseBackend
from kmeans_dask.backends.interface import Backend
from kmeans_dask.errors import SettingError

#: The backends, by their name in the Dask setting `kmeans-dask.device`. The first is the default.
BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "numpy": Backend()}
#: The backends that also accept sparse rows, by the same names.
SPARSE_BACKENDS: dict[str, Backend] = {"cpu": SparseBackend()}


def backend_named(name: str, source: Any = None) -> Backend:
    """Return the backend of this name for the rows of an input's `Source`, or for dense rows."""
    is_sparse = source is not None and source.is_sparse
    backends, rows = (SPARSE_BACKENDS, " for sparse rows") if is_sparse else (BACKENDS, "")
    if name not in backends:
        raise SettingError(
            f"kmeans-dask.device must be one of {list(backends)}{rows}, not {name!r}."
        )
    return backends[name]
