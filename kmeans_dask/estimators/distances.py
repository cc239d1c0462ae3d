"""The values of `metric`: each is a geometry, perhaps after a step."""

from collections.abc import Callable
from typing import NamedTuple

from kmeans_dask.algorithms.euclidean import Euclidean
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.chunks import Step
from kmeans_dask.chunked.points import Points


class Distance(NamedTuple):
    geometry: Geometry
    fit_step: Callable[[Points], Step] | None = None


DISTANCES = {
    "euclidean": Distance(Euclidean()),
}
