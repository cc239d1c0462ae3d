"""The interface of a step, which rows pass through as they are read."""

import dataclasses
import functools
import hashlib
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Step(ABC):
    """A fitted map from rows to float64 rows. A row's image depends on that row alone."""

    #: Why a row might have no image. The step then gives it NaN.
    complaint: ClassVar[str] = "is too large to transform"
    #: Whether it takes a few operations a value, so that rows are better kept without it.
    is_quick: ClassVar[bool] = False
    #: Whether its images are still in the input's units, where centres are given and reported.
    encodes: ClassVar[bool] = False
    #: Whether `invert` takes the mean of some images to the mean of their rows.
    keeps_means: ClassVar[bool] = False

    @abstractmethod
    def apply(self, rows: Array, device: Device) -> Array: ...

    def width(self, n_features: int) -> int:
        return n_features

    def invert(self, rows: Array, device: Device) -> Array | None:
        """Rows with these images, if the step can tell."""
        return None

    @functools.cached_property
    def digest(self) -> str:
        """Equal for equal steps, so that they share what is cached."""
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        return digest_of(type(self).__name__, *fields)


Steps = tuple[Step, ...]


def digest_of(*values: object) -> str:
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            total.update(repr((value.shape, value.dtype)).encode())
            total.update(np.ascontiguousarray(value).data)
        else:
            total.update(repr(value).encode())
    return total.hexdigest()


def digests(steps: Steps) -> tuple[str, ...]:
    return tuple(step.digest for step in steps)


def begins_with(chain: tuple[str, ...], start: tuple[str, ...]) -> bool:
    return chain[: len(start)] == start


def split_encoding(steps: Steps) -> tuple[Steps, Steps]:
    """Those that keep the input's units, which come first, and the rest."""
    count = sum(step.encodes for step in steps)
    return steps[:count], steps[count:]


def apply_steps(steps: Steps, rows: Array, device: Device) -> Array:
    for step in steps:
        rows = step.apply(rows, device)
    return rows


def width_after(steps: Steps, n_features: int) -> int:
    for step in steps:
        n_features = step.width(n_features)
    return n_features
