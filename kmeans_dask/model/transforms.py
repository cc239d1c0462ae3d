"""The fitted transforms that take the input's rows to the features that are clustered.

The package `preprocessing` fits them. Saved models hold their field names, and checkpoints hold
digests of their class names and field values, so none of those names may change.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kmeans_dask.backends import Array, Backend, CentreIndex, Norm
from kmeans_dask.backends.reference.rows import SparseRows
from kmeans_dask.engine.chunks import Transform
from kmeans_dask.errors import SettingError


class UnitLength(Transform):
    """A transform that rescales each row to length 1, for the cosine distance."""

    complaint = "is all zeros, and so has no direction for the cosine distance"

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.unit_rows(rows)

    def invert(self, rows: Array, backend: Backend) -> Array:
        return rows


#: The code and the name of the extra category that missing values get under imputation.
MISSING_CODE, MISSING_NAME = np.inf, "(missing)"


@dataclass(frozen=True, eq=False)
class Encoding(Transform):
    """A transform that imputes missing values and one-hot encodes categorical columns.

    A categorical column is replaced by one column of 0 and 1 for each of its categories. A category
    that the fit did not see has 0 in all of them.
    """

    fills: Array | None  #: The value that replaces NaN in each column, or None for no imputation.
    #: For each input column, the codes and the names of its categories. A numeric column has none.
    codes: list[list[float]]
    names: list[list[str]]
    encodes = True

    @functools.cached_property
    def origins(self) -> Array:
        """For each encoded column, the number of the input column that it comes from."""
        return np.repeat(np.arange(len(self.codes)), [len(codes) or 1 for codes in self.codes])

    @functools.cached_property
    def categorical(self) -> list[int]:
        """The numbers of the input columns that hold categories."""
        return [column for column, codes in enumerate(self.codes) if codes]

    def apply(self, rows: Array, backend: Backend) -> Array:
        rows = np.asarray(rows, np.float64)
        if self.fills is not None:
            rows = np.where(np.isnan(rows), self.fills, rows)
        if not self.categorical:
            return rows
        encoded = rows.take(self.origins, axis=1)
        for column in self.categorical:
            first, codes = np.searchsorted(self.origins, column), self.codes[column]
            encoded[:, first : first + len(codes)] = rows[:, column, None] == codes
        return encoded

    def width(self, n_features: int) -> int:
        return len(self.origins)

    def column_names(self, inputs: Sequence[str]) -> tuple[str, ...]:
        """Return the encoded columns' names, such as "region=north", given the input's names."""
        pairs = zip(inputs, self.names, strict=True)
        by_input = ([f"{name}={category}" for category in own] or [name] for name, own in pairs)
        return tuple(column for columns in by_input for column in columns)


@dataclass(frozen=True, eq=False)
class Logarithm(Transform):
    """A transform that takes log(1 + x) in some columns.

    A negative x gives -log(1 - x), so that a value such as a refund in later input is not an error.
    """

    columns: Array

    def apply(self, rows: Array, backend: Backend) -> Array:
        logged = np.array(rows, np.float64)
        values = logged[:, self.columns]
        logged[:, self.columns] = np.where(np.isfinite(values), backend.signed_log(values), values)
        return logged

    def invert(self, rows: Array, backend: Backend) -> Array:
        inverted, logs = np.array(rows, np.float64), rows[:, self.columns]
        inverted[:, self.columns] = np.copysign(np.expm1(np.abs(logs)), logs)
        return inverted


@dataclass(frozen=True, eq=False)
class Scaling(Transform):
    """A transform that computes (x - mean) / scale in each column."""

    mean: Array
    scale: Array
    keeps_means = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        if not isinstance(rows, SparseRows):
            return backend.scaled(rows, self.mean, self.scale)
        if self.mean.any():
            raise SettingError(
                "This model was scaled on dense rows, so it centres them. That would make sparse "
                "rows dense. Give it dense rows, or fit it again on the sparse ones."
            )
        with np.errstate(over="ignore"):
            return replace(rows, values=rows.values / self.scale[rows.columns])

    def invert(self, rows: Array, backend: Backend) -> Array:
        if isinstance(rows, SparseRows):
            return replace(rows, values=rows.values * self.scale[rows.columns])
        return rows * self.scale + self.mean


@dataclass(frozen=True, eq=False)
class Whitening(Transform):
    """A linear transform after which Euclidean distance equals the Mahalanobis distance before."""

    mean: Array
    forward: Array  #: The transform's matrix, of shape (rank, n_features).
    backward: Array  #: The matrix that undoes it, of shape (n_features, rank).
    keeps_means = True

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.products(rows - self.mean, self.forward)

    def width(self, n_features: int) -> int:
        return len(self.forward)

    def invert(self, rows: Array, backend: Backend) -> Array:
        return backend.products(rows, self.backward) + self.mean


class Components(Whitening):
    """A projection of the centred rows on their first principal components (PCA).

    Unlike `Whitening`, it does not rescale the resulting columns to variance 1.
    """

    keeps_means = False


#: The kernels that `KernelMap` can compute.
KERNELS = ("rbf", "laplacian", "polynomial")


def norm_of(kernel: str) -> Norm:
    """Return the norm in which a kernel measures distance: absolute if Laplacian, else squared."""
    return "absolute" if kernel == "laplacian" else "squared"


@dataclass(frozen=True, eq=False)
class KernelMap(Transform):
    """The classical Nyström transform (Williams and Seeger, 2001): x ↦ K(x, L) K(L, L)^(-½).

    K is the kernel function, and L are the landmarks.
    """

    kernel: str
    gamma: float
    degree: int
    coef0: float
    landmarks: Array
    normalisation: Array  #: K(L, L)^(-½).

    def kernel_values(self, rows: Array, backend: Backend) -> Array:
        """Return the kernel's value for each row and each landmark."""
        with np.errstate(over="ignore"):
            if self.kernel != "polynomial":
                costs = backend.costs(rows, self.landmarks, norm_of(self.kernel))
                return backend.decay(self.gamma * costs)
            base = self.gamma * backend.products(rows, self.landmarks) + self.coef0
            # `pow` rounds differently from one CPU to another.
            return functools.reduce(np.multiply, [base] * self.degree)

    def apply(self, rows: Array, backend: Backend) -> Array:
        return backend.products(self.kernel_values(rows, backend), self.normalisation)

    def width(self, n_features: int) -> int:
        return len(self.landmarks)


@dataclass(frozen=True, eq=False)
class Embedding(Transform):
    """The adaptive kernel's transform, which gives each row its place in a spectral embedding.

    Each landmark has a fitted vector. A row's features blend the vectors of its nearest landmarks,
    with more weight for the nearer ones.
    """

    landmarks: Array
    neighbours: int  #: The number of landmarks that are mixed for each row.
    bandwidth: float  #: A fraction of the row's mean squared distance to those landmarks.
    vectors: Array  #: One row for each landmark.
    kernel = "adaptive"

    def apply(self, rows: Array, backend: Backend) -> Array:
        # The landmarks' index is a cache and no field, so that it is neither hashed nor saved.
        indexes: dict[type[Backend], CentreIndex] = vars(self).setdefault("_indexes", {})
        if type(backend) not in indexes:
            indexes[type(backend)] = backend.centre_index(self.landmarks)
        indices, costs = indexes[type(backend)].nearest_few(rows, self.neighbours)
        return backend.blend(indices, backend.landmark_weights(costs, self.bandwidth), self.vectors)

    def width(self, n_features: int) -> int:
        return self.vectors.shape[1]


@dataclass(frozen=True, eq=False)
class Linear(Transform):
    """The identity transform, which the adaptive kernel uses if it cannot beat plain k-means."""

    landmarks: Array  #: No label depends on the landmarks. They show where the fit's rows were.
    kernel = "linear"

    def apply(self, rows: Array, backend: Backend) -> Array:
        return rows.astype(np.float64)


#: The last transform of a kernel model. Each type has `landmarks`, and its name in `kernel`.
KernelTransform = KernelMap | Embedding | Linear

#: The transforms, by the names under which models store them.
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
