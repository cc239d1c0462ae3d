"""The inertia, sizes and labels of an assignment."""

import functools

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry, Outcome
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points, add_each
from kmeans_dask.chunked.results import assemble, within_table
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook

#: Each chunk's cost, the clusters' sizes, and each chunk's labels with their place.
Partial = tuple[list[float], Array, list[tuple[slice | Array, Array]]]


def of_chunk(
    geometry: Geometry, book: Codebook, keep_labels: bool, chunk: Chunk, labels: Array | None = None
) -> Partial:
    labels = geometry.assign(book, chunk.rows) if labels is None else labels
    with np.errstate(over="ignore"):
        cost = float(chunk.weighted(geometry.costs(book, chunk.rows, labels)).sum())
    sizes = np.bincount(labels, minlength=len(book.centres))
    return [cost], sizes, [(within_table(chunk), labels)] if keep_labels else []


def finish(partial: Partial, n_rows: int) -> Outcome:
    costs, sizes, labels = partial
    with np.errstate(over="ignore"):
        return Outcome(float(np.sum(costs)), sizes, assemble(n_rows, labels) if labels else None)


def measure(points: Points, geometry: Geometry, centres: Array, labels: bool = False) -> Outcome:
    function = functools.partial(of_chunk, geometry, Codebook(centres), labels)
    return finish(points.map_reduce(function, add_each), points.n_rows)
