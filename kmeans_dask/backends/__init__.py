"""Backends do the arithmetic on a chunk of rows. They know nothing of Dask, Zarr or estimators.

All give the same bits, so work may change from one to another at any moment.
"""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from kmeans_dask.backends.interface import Backend
from kmeans_dask.errors import SettingError

#: The values of the Dask setting `kmeans-dask.device`. The first is the default.
DEVICES = ("auto", "cpu", "numpy")
#: NumPy fits an input of up to this many values in about a second.
_MOST_SMALL_VALUES = 2**18
#: A process computes in NumPy until that has taken about as long as the compiled code takes to
#: load, or half as long as it takes to compile if it is not cached yet.
_LOADING_SECONDS, _COMPILING_SECONDS = 0.3, 5.0


@functools.cache
def _compiled(is_sparse: bool = False) -> Backend:
    """Return the CPU backend. Only this imports Numba."""
    from kmeans_dask.backends.cpu import backend, sparse

    return sparse.SparseBackend() if is_sparse else backend.CpuBackend()


def cache_folder() -> str | None:
    """Return the folder that keeps compiled code, or None if no folder can be written."""
    from kmeans_dask.backends.cpu.backend import search_cache

    return (cache := search_cache()) and cache.cache_path


@functools.cache
def _is_cached() -> bool:
    from kmeans_dask.backends.cpu.backend import search_cache

    return bool((cache := search_cache()) and cache.is_filled())


class NumpyAtFirst(Backend):
    """The backend for small inputs. It uses NumPy, until the compiled code would save time."""

    seconds = 0.0  #: How long this process has computed in NumPy.

    @classmethod
    def has_switched(cls) -> bool:
        """Return whether this process now uses the compiled code for small inputs too."""
        if cls.seconds > _COMPILING_SECONDS or _compiled.cache_info().currsize:
            return True
        return cls.seconds > _LOADING_SECONDS and _is_cached()


def _switching(name: str) -> Callable[..., Any]:
    def method(self: NumpyAtFirst, *arguments: Any, **options: Any) -> Any:
        if self.has_switched():
            return getattr(_compiled(), name)(*arguments, **options)
        began, before = time.perf_counter(), NumpyAtFirst.seconds
        result = getattr(super(NumpyAtFirst, self), name)(*arguments, **options)
        NumpyAtFirst.seconds = before + time.perf_counter() - began
        return result

    return method


for _name, _ in inspect.getmembers(Backend, inspect.isfunction):
    setattr(NumpyAtFirst, _name, _switching(_name))


def backend_named(name: str, source: Any = None) -> Backend:
    """Return the backend of this name for the rows of an input's `Source`, or for a few centres."""
    is_sparse = source is not None and source.is_sparse
    names, rows = (DEVICES[:2], " for sparse rows") if is_sparse else (DEVICES, "")
    if name not in names:
        raise SettingError(f"kmeans-dask.device must be one of {list(names)}{rows}, not {name!r}.")
    if name == "numpy":
        return Backend()
    is_small = source is None or source.n_rows * source.n_features <= _MOST_SMALL_VALUES
    if name == "auto" and is_small and not is_sparse and not NumpyAtFirst.has_switched():
        return NumpyAtFirst()
    return _compiled(True) if is_sparse else _compiled()
