"""The form of the arrays that backends take, their reuse, their checksums, and random numbers."""

import collections
import functools
import hashlib
import math
import threading
import weakref
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.rows import Array as Array
from kmeans_dask.backends.reference.rows import SparseRows

#: Above this magnitude a squared distance overflows float64.
LARGEST_VALUE = 1e150
#: The filters' error bounds are derived for rows up to this width.
MOST_FEATURES = 2**20


@functools.cache
def working_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the narrowest of uint8, float32 and float64 that holds a stored type's values."""
    narrow = [dtype for dtype in (np.uint8, np.float32) if np.can_cast(stored, dtype)]
    return np.dtype(narrow[0] if narrow else np.float64)


def frozen(values: Array, dtype: Any = None) -> Array:
    """Return an array as read-only, aligned and C-ordered: a view if possible, or else a copy.

    The values are converted to `dtype`, or by default to their `working_dtype`. Numba compiles once
    for each layout and writeable flag, so all input passes through here. Sparse rows are returned
    as they are.
    """
    if isinstance(values, SparseRows):
        return values
    values = np.asarray(values, dtype or working_dtype(values.dtype), order="C")
    view = values.view() if values.flags.aligned else values.copy()
    view.setflags(write=False)
    return view


#: Empty weights mean that every row weighs 1. Unlike None, they need no second compiled signature.
UNWEIGHTED = frozen(np.empty(0))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


#: Only buffers of these sizes are reused. Smaller ones cause few page faults, and larger ones are
#: too large to leave idle. A chunk of float64 takes 8 MB.
_FEWEST_BYTES, _MOST_BYTES = 2**19, 2**23 + 2**19
#: Buffer sizes are rounded up to a multiple of this, because chunks differ by a row.
_GRAIN = 2**14
#: A thread keeps two idle buffers: one for a chunk's rows, and one for their features.
_MOST_IDLE = 2
#: Its `buffers` are this thread's memory that no array uses at present, for `recycled` to reuse.
_idle = threading.local()


def recycled(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an uninitialised array as `np.empty` does, in memory that an earlier chunk has used.

    Dask starts its workers with glibc set to give large blocks back to the system at once. Faulting
    such memory in again for each chunk would cost five times as much as filling it.
    """
    count = math.prod(shape)
    n_bytes = _GRAIN * ceil_div(count * np.dtype(dtype).itemsize, _GRAIN)
    if not _FEWEST_BYTES <= n_bytes <= _MOST_BYTES:
        return np.empty(shape, dtype)
    idle = vars(_idle).setdefault("buffers", collections.deque(maxlen=_MOST_IDLE))
    for _ in range(len(idle)):
        if len(buffer := idle.popleft()) == n_bytes:
            break
        idle.append(buffer)
    else:
        buffer = np.empty(n_bytes, np.uint8)
    # The base of this array is not an ndarray, so every view of the result keeps it alive.
    values = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(values, idle.append, buffer).atexit = False
    return values.reshape(shape)


#: 2⁶⁴ over the golden ratio, which is odd, and spreads a number over all 64 bits.
SPREAD = 0x9E3779B97F4A7C15
#: The checksum's factors are odd and irregular, so that no change to one word is lost and swaps do
#: not cancel. They take 8 kB, which stays in the L1 cache.
FACTORS = frozen(np.frombuffer(hashlib.shake_128().digest(2**13), "<u4") | 1, np.uint32)


def as_words(values: Array) -> Array:
    """Return an array's bytes as 32-bit words, with the last word padded with zeros."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if spare := -len(raw) % 4:
        raw = np.append(raw, np.zeros(spare, np.uint8))
    return raw.view(np.uint32)


def checksum(values: Array) -> int:
    """Return a quick checksum that tells whether values, or their order, have changed.

    The bytes are read as 32-bit words, in groups of 2,048. Each group gives a sum of its words
    times fixed factors. The result is a polynomial in those sums, modulo 2⁶⁴.
    """
    words, total = as_words(values), 0
    for start in range(0, len(words), len(FACTORS)):
        run = words[start : start + len(FACTORS)].astype(np.uint64)
        total = (total * SPREAD + int((run * FACTORS[: len(run)]).sum())) % 2**64
    return total


#: The constants of SplitMix64 (Steele, Lea and Flood, 2014).
STRIDE, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive(seed: int, *purpose: str | int) -> int:
    """Return a new 64-bit seed that depends only on `seed` and `purpose`.

    `purpose` is any words and numbers that name one use, such as a round of sampling. Different
    purposes give independent seeds.
    """
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:8], "little")


def uniforms(seed: int, indices: Array) -> Array:
    """Return one number in (0, 1) for each index: that element of the seed's SplitMix64 stream.

    A row's random number thus depends only on the seed and the row's index, and never on the
    chunks.
    """
    state = (indices + 1).astype(np.uint64) * np.uint64(STRIDE) + np.uint64(seed)
    state = (state ^ (state >> 30)) * np.uint64(FIRST_MIX)
    state = (state ^ (state >> 27)) * np.uint64(SECOND_MIX)
    return (((state ^ (state >> 31)) >> 12) + 0.5) * 2.0**-52  # The top 52 bits.
