"""The values of `metric`: each is a geometry, perhaps after a step."""

from collections.abc import Callable
from typing import NamedTuple

from kmeans_dask.algorithms.euclidean import Euclidean, Spherical
from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.algorithms.manhattan import Manhattan
from kmeans_dask.chunked.chunks import Step
from kmeans_dask.chunked.points import Points
from kmeans_dask.features.directions import UnitLength
from kmeans_dask.features.whitening import fit_whitening


class Distance(NamedTuple):
    geometry: Geometry
    fit_step: Callable[[Points], Step] | None = None


DISTANCES = {
    "euclidean": Distance(Euclidean()),
    "cosine": Distance(Spherical(), lambda points: UnitLength()),
    "manhattan": Distance(Manhattan()),
    "mahalanobis": Distance(Euclidean(), fit_whitening),
}
