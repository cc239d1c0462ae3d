"""Decorators that compile functions with Numba, and a disk cache that is safe on a cluster.

Numba's own cache raises an error if no folder is writable or a cache file is truncated. Workers
that start together can corrupt it, and it misses changes to called functions in other files.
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
#: An array index. Compiled code casts indices to unsigned types, to skip Numba's wrap-around test.
Index = int | np.integer[Any]

# No reference counts: compiled code never allocates, and passes many arrays between functions.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
#: Seconds to wait for the lock. Loading a function takes under one, and compiling all about twenty.
_LONG_WAIT, _SHORT_WAIT = 10.0, 0.5


@functools.cache
def _source_digest() -> str:
    """Return a hash of this package's source and of the reference, whose constants it uses."""
    here = Path(__file__).parent
    sources = sorted([*here.rglob("*.py"), *here.with_name("reference").glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def _announce() -> None:
    """Log, once per process, that compilation is starting."""
    logging.getLogger("kmeans_dask").info(
        "Compiling the vector code for this CPU. It takes some seconds, and is kept for next time."
    )


class _SharedCache(FunctionCache):
    """A Numba disk cache that holds a file lock, and is stale once any backend source changes."""

    _patience = _LONG_WAIT

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return (*super()._index_key(sig, codegen), _source_digest())

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Hold the cache's file lock, or raise `TimeoutError` if its holder seems frozen.

        After one timeout, this process waits only briefly for the lock.
        """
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


def compiled_with(function: F, callees: Iterable[Callable[..., Any]]) -> F:
    """Compile a plain Python function, together with the plain functions that it calls."""
    for callee in callees:
        register_jitable(error_model="numpy", _nrt=False)(callee)
    return compiled(function)


def inner(function: F) -> F:
    """Compile a function that only compiled code calls."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def merged(function: F) -> F:
    """Compile a function that mostly calls others, by copying its code into its callers.

    Numba optimises each function together with all that it calls. As a separate function, each
    level of calls would compile the levels below it again.
    """
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def inlined(function: F) -> F:
    """Compile a small function that runs once per row, and make LLVM inline it."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
