"""The arrays that devices take."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans_dask.exact.sparse import SparseRows

Array = NDArray[Any]

#: Above this magnitude a squared distance overflows float64.
LARGEST_VALUE = 1e150
#: The filters' error bounds are derived for rows up to this width.
MOST_FEATURES = 2**20


@functools.cache
def working_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest of uint8, float32 and float64 that holds a stored type's values."""
    for dtype in (np.uint8, np.float32):
        if np.can_cast(stored, dtype):
            return np.dtype(dtype)
    return np.dtype(np.float64)


def frozen(values: Array, dtype: Any = None) -> Array:
    """A read-only, aligned, C-ordered view, or a copy where the layout differs.

    Numba compiles once per layout and writeable flag, so all input passes through here. Sparse
    rows stay as they are.
    """
    if isinstance(values, SparseRows):
        return values
    values = np.asarray(values, dtype or working_dtype(values.dtype), order="C")
    view = values.view() if values.flags.aligned else values.copy()
    view.setflags(write=False)
    return view


#: Stands for "every row weighs 1", without a second compiled signature.
UNWEIGHTED = frozen(np.empty(0))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def weight_by_label(labels: Array, weights: Array, n_labels: int) -> Array:
    """Each label's total weight in a sample, or its count of rows if `weights` is empty."""
    return np.bincount(labels, weights if len(weights) else None, n_labels).astype(float)
