"""Backends do the arithmetic on a chunk of rows. They know nothing of Dask, Zarr or estimators.

All give the same bits, so work may change from one to another at any moment.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from kmeans_dask.backends.interface import Backend, CentreIndex, InvertedLists
from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array, ceil_div, derive, frozen
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.rows import arrays_of, dense
from kmeans_dask.errors import SettingError

# The names that most of the higher layers need, so that they can take them from here.
__all__ = ["UNWEIGHTED", "Array", "Backend", "CentreIndex", "Norm"]
__all__ += ["arrays_of", "ceil_div", "dense", "derive", "frozen"]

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
    from kmeans_dask.backends.cpu.backend import SEARCH_CACHE

    return SEARCH_CACHE.cache_path if SEARCH_CACHE else None


@functools.cache
def _is_cached() -> bool:
    from kmeans_dask.backends.cpu.backend import SEARCH_CACHE

    return SEARCH_CACHE is not None and SEARCH_CACHE.is_filled()


class NumpyAtFirst(Backend):
    """The backend for small inputs. It uses NumPy, until the compiled code would save time."""

    seconds = 0.0  #: How long this process has computed in NumPy.

    @classmethod
    def has_switched(cls, seconds_ahead: float = 0) -> bool:
        """Return whether small inputs now get the compiled code, given work that lies ahead."""
        seconds = cls.seconds + seconds_ahead
        is_due = seconds > _COMPILING_SECONDS or _compiled.cache_info().currsize > 0
        return is_due or (seconds > _LOADING_SECONDS and _is_cached())

    def centre_index(self, centres: Array, norm: Norm = "squared", **hints: Any) -> CentreIndex:
        if self.has_switched():
            return _compiled().centre_index(centres, norm, **hints)
        return _IndexAtFirst(self, centres, norm)

    def inverted_lists(self, centres: Array, parents: Array, n_probe: int) -> InvertedLists:
        kind = _compiled().inverted_lists if self.has_switched() else _ListsAtFirst
        return kind(centres, parents, n_probe)


def _search_seconds(rows: Array, centres: Array) -> float:
    """Estimate NumPy's time for a search: a nanosecond for each term, and two to compare a cost."""
    return 1e-9 * len(rows) * (centres.size + 2 * len(centres))


class _IndexAtFirst(CentreIndex):
    """An index that does not begin a long search in NumPy, as many centres would make it."""

    def nearest_few(self, rows: Array, count: int) -> tuple[Array, Array]:
        if NumpyAtFirst.has_switched(_search_seconds(rows, self.centres)):
            index = _compiled().centre_index(self.centres, self.norm, n_rows=len(rows))
            return index.nearest_few(rows, count)
        return super().nearest_few(rows, count)


class _ListsAtFirst(InvertedLists):
    """The same for a tree. These searches call no backend, so their time is estimated."""

    def nearest_among(self, rows: Array, probes: Array, count: int) -> Array:
        NumpyAtFirst.seconds += _search_seconds(rows, self.centres)
        if NumpyAtFirst.has_switched():
            return self.moved_to(self.centres).nearest_among(rows, probes, count)
        return super().nearest_among(rows, probes, count)

    def moved_to(self, centres: Array) -> InvertedLists:
        return NumpyAtFirst().inverted_lists(centres, self.parents, self.n_probe)


def _switching(name: str) -> Callable[..., Any]:
    def method(self: NumpyAtFirst, *arguments: Any, **options: Any) -> Any:
        if self.has_switched():
            return getattr(_compiled(), name)(*arguments, **options)
        began, before = time.perf_counter(), NumpyAtFirst.seconds
        result = getattr(super(NumpyAtFirst, self), name)(*arguments, **options)
        NumpyAtFirst.seconds = before + time.perf_counter() - began
        return result

    return method


for _name, _member in vars(Backend).items():
    if callable(_member) and _name not in vars(NumpyAtFirst):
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
