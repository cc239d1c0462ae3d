"""What a distance must provide: how rows are assigned, and the centre that minimises it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from kmeans_dask.chunked.points import Points
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook


class Update(NamedTuple):
    centres: Array
    inertia: float  #: Of the assignment, about the new means or the old medians.


class Outcome(NamedTuple):
    inertia: float
    sizes: Array  #: Rows in each cluster.
    labels: Array | None  #: Only on request.


class Passes(ABC):
    """The passes of one descent. They may keep caches between calls."""

    @abstractmethod
    def update(self, centres: Array) -> Update:
        """Assign every row, and find each cluster's best centre."""

    @abstractmethod
    def measure(self, centres: Array, labels: bool = False) -> Outcome:
        """Assign every row, and sum the costs."""


class Geometry(ABC):
    manhattan = False
    #: A cost over the squared Euclidean distance, where the centre is a mean.
    cost_factor = 1.0

    @abstractmethod
    def passes(self, points: Points, centres: Array) -> Passes: ...

    @abstractmethod
    def assign(self, book: Codebook, rows: Array) -> Array:
        """Each row's nearest centre."""

    @abstractmethod
    def two_nearest(self, book: Codebook, rows: Array) -> tuple[Array, Array]:
        """Each row's nearest centre, and what it would cost there and at the next nearest."""

    @abstractmethod
    def costs(self, book: Codebook, rows: Array, labels: Array) -> Array:
        """What each row adds to the inertia."""

    @abstractmethod
    def distances(self, centres: Array, rows: Array) -> Array:
        """From each row to every centre."""

    def as_distance(self, costs: Array) -> Array:
        return costs

    def project(self, centres: Array, fallback: Array) -> Array:
        """The nearest places where a centre may lie."""
        return centres

    def own_costs(self, book: Codebook, rows: Array) -> Array:
        return self.costs(book, rows, self.assign(book, rows))
