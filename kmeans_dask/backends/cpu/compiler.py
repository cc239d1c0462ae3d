"""Decorators that compile functions with Numba, and a disk cache that is safe on a cluster.

Numba's own cache raises an error if no folder is writable or a cache file is truncated. Workers
that start together each compile and can corrupt it, it misses changes to called functions in other
files, and it serves only one model of CPU.
"""

import atexit
import contextlib
import functools
import hashlib
import logging
import os
import pickle
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
import psutil
from filelock import FileLock
from numba.core import caching, codegen, compiler, compiler_lock, registry
from numba.extending import register_jitable

from kmeans_dask.machine import available_memory

F = TypeVar("F", bound=Callable[..., Any])
#: An array index. Compiled code casts indices to unsigned types, to skip Numba's wrap-around test.
Index = int | np.integer[Any]

#: The x86 instructions that the code may use. Others differ from model to model, and gain nothing.
_X86_FEATURES = r"64bit|cmov|s?sse[234.1]*|popcnt|lzcnt|bmi2?|fma|avx(2|vnni|512(f|bw|dq|vl|vnni))?"
_given = numba.config.CPU_FEATURES
_given = codegen.get_host_cpu_features() if _given is None else _given
_by_numpy = cast(Any, np.show_config("dicts")).get("SIMD Extensions", {})
if "ASIMDDP" in _by_numpy.get("baseline", []) + _by_numpy.get("found", []):
    _given += ",+neon,+dotprod"  # LLVM's list can lack Arm's `sdot`, so NumPy is asked.
_allowed = _X86_FEATURES if platform.machine() in ("x86_64", "AMD64") else ".*"
#: The instruction set that is compiled for, as LLVM names its parts. It is the cache's key.
FEATURES = sorted({name for name in _given.split(",") if re.fullmatch(rf"\+({_allowed})", name)})
#: Seconds to wait for a process that compiles a function. The longest takes under ten.
_LONG_WAIT, _SHORT_WAIT = 40.0, 0.5
#: A second process compiles only if this many bytes are free. It takes about a tenth of them.
_ROOM_FOR_HELPER = 2**31
#: The helper's program. It ends with its standard input, and so also when this process is killed.
_HELPER = """import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
sys.path[:] = sys.argv[1:]
from kmeans_dask.backends.cpu import backend, compiler
compiler.begin_compiling = int
backend.compile_search()
"""


@functools.cache
def _source_digest() -> str:
    """Return a hash of this package's source and of the reference, whose constants it uses."""
    here = Path(__file__).parent
    sources = sorted([*here.rglob("*.py"), *here.with_name("reference").glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@functools.cache
def begin_compiling() -> None:
    """Log that compilation starts, and have another process compile the largest function meanwhile.

    Numba compiles on one core. The nearest-centre search takes as long as all the rest.
    """
    logging.getLogger("kmeans_dask").info(
        "Compiling the vector code for this CPU. It takes some seconds, and is kept for next time."
    )
    free = min(available_memory(), psutil.virtual_memory().available)
    if (os.cpu_count() or 1) > 1 and free > _ROOM_FOR_HELPER:
        command, quiet = [sys.executable, "-Pc", _HELPER, *sys.path], subprocess.DEVNULL
        with contextlib.suppress(OSError):
            helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
            atexit.register(helper.wait)  # Exit handlers run in reverse order.
            atexit.register(helper.kill)


#: What unpickling raises for a damaged cache, or for one that names another release's classes.
_UNREADABLE = EOFError, pickle.UnpicklingError, AttributeError, ImportError, TypeError


class _SharedCache(caching.FunctionCache):
    """A Numba disk cache for any CPU with these instructions. Any change of source outdates it."""

    def _index_key(self, sig: Any, _codegen: Any) -> Any:
        return sig, llvm.get_process_triple(), *FEATURES, _source_digest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        loaded, key = None, self._index_key(sig, None)
        with contextlib.suppress(OSError):
            try:
                # Numba's method first loads its whole standard library, which takes longer than
                # a small job and which only compilation needs.
                stored_key, code = self._cache_file.load(key) or (None, None)
                loaded = self._impl.rebuild(target_context, code) if stored_key == key else None
            except _UNREADABLE:
                self.flush()
        if loaded is None:
            begin_compiling()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        # The code is stored with its key. The index is written first, so after a kill or on a full
        # disk it can name a file that still holds the code of other source or instructions.
        with contextlib.suppress(OSError):
            if self._impl.check_cachable(data):
                key = self._index_key(sig, None)
                self._impl.locator.ensure_cache_path()
                self._cache_file.save(key, (key, self._impl.reduce(data)))

    def is_filled(self) -> bool:
        """Return whether the cache has this function, for this source and these instructions."""
        with contextlib.suppress(OSError, *_UNREADABLE):
            wanted = self._index_key(None, None)[1:]
            return any(key[1:] == wanted for key in self._cache_file._load_index())
        return False


class _Dispatcher(registry.CPUDispatcher):
    """A compiled function. Processes that share its cache compile it once between them."""

    _patience = _LONG_WAIT

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile a function again for each constant that a caller passes.
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)

    def compile(self, sig: Any) -> Any:
        with compiler_lock.global_compiler_lock, contextlib.ExitStack() as stack:
            if isinstance(self._cache, _SharedCache):
                path = Path(self._cache.cache_path, f"{self.py_func.__name__}.lock")
                try:
                    stack.enter_context(FileLock(path, _Dispatcher._patience))
                except OSError:  # Its holder seems frozen, or the folder is not writable.
                    _Dispatcher._patience = _SHORT_WAIT
            return super().compile(sig)


class _Library(codegen.JITCodeLibrary):
    """The LLVM code of one function, which is optimised once and only for `FEATURES`.

    Numba optimises each function three times, to remove reference counts that our code lacks. It
    also optimises and emits a function that only compiled code calls, and again in each caller.
    """

    is_inner = False
    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        if self.is_inner:  # Keep a copy for the callers, and emit nothing.
            self._finalized = True
            self._get_module_for_linking()
            for function in self._final_module.functions:
                function.linkage = function.linkage if function.is_declaration else "internal"
            passes = llvm.create_new_module_pass_manager()
            passes.add_global_dead_code_eliminate_pass()
        else:
            target = f'"target-cpu"="generic" "target-features"="{",".join(FEATURES)}"'
            header = re.compile(r"^(define .*?)( ![^{]*)? \{$", re.MULTILINE)
            code = header.sub(rf"\1 {target}\2 {{", self.get_llvm_str())
            self._final_module = llvm.parse_assembly(code)
            self._final_module.name = self.name
        passes.run(self._final_module, builder)


class _Pipeline(compiler.Compiler):
    """Numba's usual compiler, which writes to a `_Library`."""

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.is_inner = state.flags.no_cpython_wrapper
        state.library.enable_object_caching()
        return super().define_pipelines()


def _dispatcher(function: F, **options: Any) -> F:
    # No reference counts: compiled code never allocates, and passes many arrays between functions.
    options |= {"nopython": True, "nogil": True, "error_model": "numpy", "_nrt": False}
    options |= {"no_cfunc_wrapper": True, "no_rewrites": True}
    return cast(F, _Dispatcher(function, targetoptions=options, pipeline_class=_Pipeline))


def compiled(function: F, callees: Iterable[Callable[..., Any]] = ()) -> F:
    """Compile a function that Python calls. It runs without the GIL, and is cached on disk.

    `callees` are any plain Python functions that it calls, which are compiled with it.
    """
    for callee in callees:
        register_jitable(error_model="numpy", _nrt=False)(callee)
    dispatcher: Any = _dispatcher(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _SharedCache(function)
    return cast(F, dispatcher)


def cache_of(function: Any) -> _SharedCache | None:
    """Return the disk cache of a function from `compiled`, if it has one."""
    return function._cache if isinstance(function._cache, _SharedCache) else None


def inner(function: F) -> F:
    """Compile a function that only compiled code calls."""
    return _dispatcher(function, no_cpython_wrapper=True)


def inlined(function: F) -> F:
    """Compile a function that an inner loop calls, and make LLVM inline it.

    A call would copy every field of its tuples to the stack, which can be hundreds of words.
    """
    return _dispatcher(function, no_cpython_wrapper=True, forceinline=True)
