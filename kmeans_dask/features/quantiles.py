"""Medians and quartiles of a table's columns, as they are once its gaps are filled in."""

import math
from collections.abc import Iterator

import numpy as np

from kmeans_dask.algorithms.ranks import Rank, Survey, order_statistics
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.census import Census
from kmeans_dask.runtime.view import View

QUARTILES = (0.25, 0.5, 0.75)


def neighbours(n_values: int, shares: tuple[float, ...]) -> list[int]:
    """For each quantile, the places of the two values that it lies between."""
    return [end(share * (n_values - 1)) for share in shares for end in (math.floor, math.ceil)]


def interpolated(values: Array, n_values: int, shares: tuple[float, ...]) -> Array:
    """From the rows of values at `neighbours`, as NumPy's default method does."""
    fractions = np.modf(np.array(shares) * (n_values - 1))[0][:, None]
    return values[::2] + fractions * (values[1::2] - values[::2])


class Ranked:
    """The values at all the ranks that are wanted, which are found together."""

    def __init__(
        self, raw: View, census: Census, survey: Survey, medians: list[int], quartiles: list[int]
    ) -> None:
        self._n_rows, self._n_gaps = census.n_rows, census.n_gaps.tolist()
        ranks = {(j, place) for j in medians for place in self._middle(j)}
        ranks |= {rank for j in quartiles for rank in self._around_quartiles(j)}
        self._values = order_statistics(raw, ranks, survey)

    def median(self, column: int) -> float:
        """Of the values that are there."""
        low, high = (self._values[column, place] for place in self._middle(column))
        return (low + high) / 2

    def beside_quartiles(self, column: int, fill: float) -> list[float]:
        """The values at `neighbours`. The fills come in between, and push later values up."""
        found = []
        for place in neighbours(self._n_rows, QUARTILES):
            pushed_up = self._values.get((column, place - self._n_gaps[column]), -math.inf)
            found.append(min(max(fill, pushed_up), self._values.get((column, place), math.inf)))
        return found

    def _middle(self, column: int) -> list[int]:
        return neighbours(self._n_rows - self._n_gaps[column], (0.5,))

    def _around_quartiles(self, column: int) -> Iterator[Rank]:
        n_gaps = self._n_gaps[column]
        for place in neighbours(self._n_rows, QUARTILES):
            yield from (
                (column, p) for p in (place, place - n_gaps) if 0 <= p < self._n_rows - n_gaps
            )
