"""Filling in gaps, and giving each category a column of 0 and 1."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kmeans_dask.devices.interface import Device
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import Step

#: A gap among categories is one more of them.
GAP_CODE, GAP_NAME = np.inf, "(missing)"


@dataclass(frozen=True, eq=False)
class Encoding(Step):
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

    def apply(self, rows: Array, device: Device) -> Array:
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

    def invert(self, rows: Array, device: Device) -> Array:
        return rows

    def column_names(self, inputs: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            column
            for name, own in zip(inputs, self.names, strict=True)
            for column in [f"{name}={category}" for category in own] or [name]
        )
