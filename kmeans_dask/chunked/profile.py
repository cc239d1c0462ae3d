"""The first pass over the points: their count, moments and range."""

from typing import NamedTuple

import numpy as np

from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points
from kmeans_dask.errors import DataError
from kmeans_dask.numerics.arrays import Array, working_dtype
from kmeans_dask.numerics.columns import Columns, describe
from kmeans_dask.numerics.sums import plan_splitters


class Profile(NamedTuple):
    plain: Columns
    weighted: Columns
    weights: Columns | None  #: Of the weights themselves.

    @property
    def n_rows(self) -> int:
        """Rows that were not skipped."""
        return int(self.plain.weight)


def _of_chunk(chunk: Chunk) -> Profile:
    plain = describe(chunk.rows)
    if not len(chunk.weights):
        return Profile(plain, plain, None)
    return Profile(plain, describe(chunk.rows, chunk.weights), describe(chunk.weights[:, None]))


def _merge(a: Profile, b: Profile) -> Profile:
    plain = a.plain.plus(b.plain)
    if a.weights is None and b.weights is None:
        return Profile(plain, plain, None)
    weights = a.weights.plus(b.weights) if a.weights and b.weights else a.weights or b.weights
    return Profile(plain, a.weighted.plus(b.weighted), weights)


def _measure(points: Points) -> Profile:
    found = points.map_reduce(_of_chunk, _merge)
    if found.n_rows == 0:
        raise DataError(f"Every row of {points.source.name} has a missing value: none is left.")
    if found.weighted.weight == 0:
        raise DataError("Every weight is zero. At least one row needs a weight above zero.")
    return found


def profile(points: Points) -> Profile:
    return points.remember(_measure)


def splitters(points: Points) -> Array:
    """How to cut weight × value, and the weight, into limbs that add exactly."""
    found, dtype = profile(points), points.source.dtype
    largest = np.append(found.plain.largest, 1.0)
    smallest = np.minimum(np.append(found.plain.smallest, 1.0), largest)
    if found.weights:
        largest, smallest = largest * found.weights.largest, smallest * found.weights.smallest
    exact_type = not (points.steps or found.weights)
    digits = 24 if exact_type and working_dtype(dtype) == np.float32 else 53
    finest = np.frexp(smallest)[1] - digits
    if exact_type and dtype.kind != "f":
        finest[:] = 0
    return plan_splitters(np.frexp(largest)[1], finest, points.n_rows)
