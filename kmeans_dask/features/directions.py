"""Rows as directions, for the cosine distance."""

from dataclasses import dataclass

from kmeans_dask.chunked.chunks import Step
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.portable import unit_rows


@dataclass(frozen=True, eq=False)
class UnitLength(Step):
    complaint = "is all zeros, and so has no direction for the cosine distance"

    def __call__(self, rows: Array) -> Array:
        return unit_rows(rows)

    def invert(self, rows: Array) -> Array:
        return rows
