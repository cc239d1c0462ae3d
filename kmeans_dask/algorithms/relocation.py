"""Where the centre of an empty cluster goes."""

import functools

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.sampling import Picks, lowest
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import own_costs

#: A weighted mean of equal rows may miss them by this fraction of their squared length.
_ROUNDING = 2.0**-100


def _nearness(geometry: Geometry, book: Codebook, chunk: Chunk) -> Array:
    labels = geometry.assign(book, chunk.rows)
    lengths = np.square(book.centres).sum(axis=1)[labels]
    apart = own_costs(chunk.rows, book.centres, labels) > _ROUNDING * lengths
    if len(chunk.weights):
        apart &= chunk.weights > 0
    return np.where(apart, -geometry.costs(book, chunk.rows, labels), np.inf)


def farthest_rows(points: Points, geometry: Geometry, book: Codebook, count: int) -> Picks:
    """Up to `count` rows that are farthest from their centres, and do not lie on them."""
    return lowest(points, functools.partial(_nearness, geometry, book), count)
