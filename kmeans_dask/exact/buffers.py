"""Memory for arrays of a chunk's size, which is used again as soon as nothing refers to it.

Dask starts its workers with glibc set to give such memory back at once. Faulting it in anew for
each chunk then costs five times as much as filling it.
"""

import collections
import math
import threading
import weakref
from typing import Any

import numpy as np

from kmeans_dask.exact.arrays import Array, ceil_div

#: Smaller arrays cost few faults, and larger ones are too much to leave idle. A chunk of float64
#: takes 8 MB.
_FEWEST_BYTES, _MOST_BYTES = 2**19, 2**23 + 2**19
#: Sizes are rounded up to this, because chunks differ by a row.
_GRAIN = 2**14
#: A thread has a chunk's rows and their features in hand.
_MOST_IDLE = 2


class _Idle(threading.local):
    def __init__(self) -> None:
        self.buffers: collections.deque[Array] = collections.deque(maxlen=_MOST_IDLE)


_idle = _Idle()


def recycled(shape: tuple[int, ...], dtype: Any) -> Array:
    """As `np.empty`."""
    count, idle = math.prod(shape), _idle.buffers
    n_bytes = _GRAIN * ceil_div(count * np.dtype(dtype).itemsize, _GRAIN)
    if not _FEWEST_BYTES <= n_bytes <= _MOST_BYTES:
        return np.empty(shape, dtype)
    for _ in range(len(idle)):
        if len(buffer := idle.popleft()) == n_bytes:
            break
        idle.append(buffer)
    else:
        buffer = np.empty(n_bytes, np.uint8)
    # Every view of the result keeps this array alive, since what lies behind it is no array.
    values = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(values, idle.append, buffer).atexit = False
    return values.reshape(shape)
