"""Numba compilation, with a disk cache that is safe on a cluster.

Numba's own cache raises where no folder is writable or a file is cut short, can be corrupted by
workers that start cold together, and misses changes to callees in other files.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])
#: Compiled code casts indices to unsigned types, which spares the test for a negative one.
Index = int | np.integer[Any]

# No reference counts: compiled code never allocates, and passes many arrays between functions.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
#: Seconds. Loading a function takes a fraction of one, and compiling them all about twenty.
_LONG_WAIT, _SHORT_WAIT = 10.0, 0.5


@functools.cache
def _source_digest() -> str:
    """Of our own files, and of the definitions whose constants they compile in."""
    here = Path(__file__).parent
    sources = sorted([*here.rglob("*.py"), *here.with_name("reference").glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def _announce() -> None:
    logging.getLogger("kmeans_dask").info(
        "Compiling the vector code for this CPU. It takes some seconds, and is kept for next time."
    )


class _SharedCache(FunctionCache):
    _patience = _LONG_WAIT

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return (*super()._index_key(sig, codegen), _source_digest())

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """It raises `TimeoutError` if the holder seems frozen, and waits less from then on."""
        try:
            with FileLock(Path(self.cache_path) / "kmeans-dask.lock", _SharedCache._patience):
                yield
        except TimeoutError:
            _SharedCache._patience = _SHORT_WAIT
            raise

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        loaded = None
        with contextlib.suppress(OSError), self._lock():
            try:
                # The public method first loads Numba's whole standard library, which takes
                # longer than a small job and which only compilation needs.
                loaded = self._load_overload(sig, target_context)
            except (EOFError, pickle.UnpicklingError):
                self.flush()
        if loaded is None:
            _announce()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError), self._lock():
            super().save_overload(sig, data)


def compiled(function: F) -> F:
    """Compile a function that Python calls. It runs without the GIL, and is cached on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _SharedCache(function)
    return cast(F, dispatcher)


def compiled_with(function: F, steps: Iterable[Callable[..., Any]]) -> F:
    """Like `compiled`, for a definition in plain Python and the functions that it calls."""
    for step in steps:
        register_jitable(error_model="numpy", _nrt=False)(step)
    return compiled(function)


def inner(function: F) -> F:
    """Compile a function that only compiled code calls."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def merged(function: F) -> F:
    """Like `inner`, for a function that mostly calls others. Its code is copied into its callers.

    Numba optimises each function with all that it calls, so every level would compile those again.
    """
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def inlined(function: F) -> F:
    """Like `inner`, for a small function that runs once per row."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
