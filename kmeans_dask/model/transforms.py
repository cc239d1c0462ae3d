"""Rows as directions, for the cosine distance.

Filling in gaps, and giving each category a column of 0 and 1.

log(1 + x) in some columns.

A shift and a scale for each column.

Linear maps that are learnt from the covariance.

The classical Nyström map (Williams and Seeger, 2001): x ↦ K(x, L) K(L, L)^(-½).

The adaptive kernel's features: a mix of the vectors of a row's nearest landmarks.

The adaptive kernel's step where plain k-means wins: the features are the rows themselves.

Fitted steps. `features/` fits them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kmeans_dask.backends.interface import Backend, CentreIndex
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.backends.reference.distances import Norm
from kmeans_dask.backends.reference.sparse import SparseRows
from kmeans_dask.engine.chunks import Transform
from kmeans_dask.errors import SettingError


@dataclass(frozen=True, eq=False)
class UnitLength(Transform):
    complaint = "is all zeros, and so has no direction for the cosine distance"
    is_quick = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.unit_rows(rows)

    def invert(self, rows: Array, backend: Backend) -> Array:
        return rows


#: A gap among categories is one more of them.
MISSING_CODE, MISSING_NAME = np.inf, "(missing)"


@dataclass(frozen=True, eq=False)
class Encoding(Transform):
    """A column of categories gives way to its own columns. One that is unknown has 0 in all."""

    fills: Array | None  #: What stands for a gap in each column.
    #: For each column, its categories' codes and names. A column of numbers has none.
    codes: list[list[float]]
    names: list[list[str]]
    encodes = True

    @functools.cached_property
    def origins(self) -> Array:
        """For each column of the result, the one that it comes from."""
        return np.repeat(np.arange(len(self.codes)), [len(own) or 1 for own in self.codes])

    @functools.cached_property
    def categorical(self) -> list[int]:
        return [column for column, own in enumerate(self.codes) if own]

    def apply(self, rows: Array, backend: Backend) -> Array:
        rows = np.asarray(rows, np.float64)
        if self.fills is not None:
            rows = np.where(np.isnan(rows), self.fills, rows)
        if not self.categorical:
            return rows
        images = rows.take(self.origins, axis=1)
        for column in self.categorical:
            first, codes = np.searchsorted(self.origins, column), self.codes[column]
            images[:, first : first + len(codes)] = rows[:, column, None] == codes
        return images

    def width(self, n_features: int) -> int:
        return len(self.origins)

    def invert(self, rows: Array, backend: Backend) -> Array:
        return rows

    def column_names(self, inputs: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            column
            for name, own in zip(inputs, self.names, strict=True)
            for column in [f"{name}={category}" for category in own] or [name]
        )


@dataclass(frozen=True, eq=False)
class Logarithm(Transform):
    """A negative x gives -log(1 - x), so a refund in a later input is no error."""

    columns: Array

    def apply(self, rows: Array, backend: Backend) -> Array:
        images = np.array(rows, np.float64)
        values = images[:, self.columns]
        images[:, self.columns] = np.where(np.isfinite(values), backend.signed_log(values), values)
        return images

    def invert(self, rows: Array, backend: Backend) -> Array:
        inverted, images = np.array(rows, np.float64), rows[:, self.columns]
        inverted[:, self.columns] = np.copysign(np.expm1(np.abs(images)), images)
        return inverted


@dataclass(frozen=True, eq=False)
class Scaling(Transform):
    mean: Array
    scale: Array
    is_quick = keeps_means = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        if not isinstance(rows, SparseRows):
            return backend.scaled(rows, self.mean, self.scale)
        if self.mean.any():
            raise SettingError(
                "A model that was scaled on dense rows centres them, which would make sparse rows "
                "dense. Give it dense rows, or fit afresh on the sparse ones."
            )
        with np.errstate(over="ignore"):
            return rows.with_values(rows.values / self.scale[rows.columns])

    def invert(self, rows: Array, backend: Backend) -> Array:
        if isinstance(rows, SparseRows):
            return rows.with_values(rows.values * self.scale[rows.columns])
        return rows * self.scale + self.mean


@dataclass(frozen=True, eq=False)
class Whitening(Transform):
    """After it, Euclidean distance is Mahalanobis distance."""

    mean: Array
    forward: Array  #: (rank, features)
    backward: Array  #: (features, rank)
    keeps_means = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.products(rows - self.mean, self.forward)

    def width(self, n_features: int) -> int:
        return len(self.forward)

    def invert(self, rows: Array, backend: Backend) -> Array:
        return backend.products(rows, self.backward) + self.mean


class Components(Whitening):
    """The first principal components, each at its own variance."""

    keeps_means = False


KERNELS = ("rbf", "laplacian", "polynomial")


def norm_of(kernel: str) -> Norm:
    return "absolute" if kernel == "laplacian" else "squared"


@dataclass(frozen=True, eq=False)
class Kernel:
    kernel: str
    gamma: float
    degree: int
    coef0: float
    landmarks: Array

    def against_landmarks(self, rows: Array, backend: Backend) -> Array:
        with np.errstate(over="ignore"):
            if self.kernel != "polynomial":
                costs = backend.costs(rows, self.landmarks, norm_of(self.kernel))
                return backend.decay(self.gamma * costs)
            power = base = self.gamma * backend.products(rows, self.landmarks) + self.coef0
            for _ in range(self.degree - 1):  # `pow` rounds differently from one CPU to another.
                power = power * base
            return power


@dataclass(frozen=True, eq=False)
class KernelMap(Kernel, Transform):
    normalisation: Array

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.products(self.against_landmarks(rows, backend), self.normalisation)

    def width(self, n_features: int) -> int:
        return len(self.landmarks)


@dataclass(frozen=True, eq=False)
class Embedding(Transform):
    landmarks: Array
    neighbours: int
    bandwidth: float
    vectors: Array  #: One row per landmark.

    @functools.cached_property
    def _searches(self) -> dict[type[Backend], CentreIndex]:
        return {}

    def apply(self, rows: Array, backend: Backend) -> Array:
        if type(backend) not in self._searches:
            self._searches[type(backend)] = backend.search(self.landmarks)
        indices, costs = self._searches[type(backend)].nearest_few(rows, self.neighbours)
        return backend.blend(indices, backend.shares(costs, self.bandwidth), self.vectors)

    def width(self, n_features: int) -> int:
        return self.vectors.shape[1]


@dataclass(frozen=True, eq=False)
class Linear(Transform):
    landmarks: Array  #: No label depends on them. They tell where the fit's rows lay.

    is_quick = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        return rows.astype(np.float64)


#: By the names under which they are saved.
TRANSFORMS: dict[str, type[Transform]] = {
    "encoding": Encoding,
    "logarithm": Logarithm,
    "components": Components,
    "scaling": Scaling,
    "unit length": UnitLength,
    "whitening": Whitening,
    "kernel map": KernelMap,
    "embedding": Embedding,
    "linear": Linear,
}
