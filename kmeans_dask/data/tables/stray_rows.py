"""Rows that read as data and are none: units under the header, and totals."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array

_TOTAL = r"(?i)^\s*((grand |sub[- ]?)?totals?|sum|summe|gesamt):?\s*$"
#: A printed total is rounded, and so are its terms.
_ROUNDING = 1e-3
#: With fewer rows above it, a row equals their sum by chance.
_FEWEST_TERMS = 3


class Sighting(NamedTuple):
    """What one piece of a file shows."""

    sums: Array
    first: Array
    last: Array
    labelled: tuple[int, Array] | None  #: The last row that is called a total.

    @classmethod
    def of(cls, rows: Array, first_column: Any) -> "Sighting":
        labelled = None
        if first_column.type == pa.string():
            for row in pc.indices_nonzero(pc.match_substring_regex(first_column, _TOTAL))[-1:]:
                labelled = row.as_py(), rows[row.as_py()].copy()
        with np.errstate(all="ignore"):
            sums = np.einsum("ij->j", rows)
            sums = np.nansum(rows, axis=0) if np.isnan(sums).any() else sums
        return cls(sums, rows[0].copy(), rows[-1].copy(), labelled)


class _Row(NamedTuple):
    values: Array
    place: Callable[[], str]


class StrayRows:
    """Watches one file's pieces go by."""

    def __init__(self) -> None:
        self._n_rows = 0
        self._sums: Array = np.zeros(())
        self._first: _Row | None = None
        self._last: _Row | None = None
        self._labelled: _Row | None = None

    def see(self, sighting: Sighting, n_rows: int, place: Callable[[int], str]) -> None:
        self._first = self._first or _Row(sighting.first, functools.partial(place, 0))
        self._last = _Row(sighting.last, functools.partial(place, n_rows - 1))
        if sighting.labelled:
            row, values = sighting.labelled
            self._labelled = _Row(values, functools.partial(place, row))
        with np.errstate(all="ignore"):
            self._sums = self._sums + sighting.sums
        self._n_rows += n_rows

    def report(self, units_rows: int, listener: Listener) -> None:
        if self._first and self._n_rows > 1 and np.isnan(self._first.values).all():
            listener.warning(
                f"{self._first.place()} holds no numbers. If it gives the columns' units, "
                f"set `units_rows: {units_rows + 1}`."
            )
        if (row := self._labelled or self._last) is None:
            return
        is_sum = self._is_sum_of_the_rest(row.values)
        if self._labelled and is_sum:
            raise DataError(
                f"{row.place()} holds the totals of the other rows, and would be clustered as one "
                "of them. Remove it."
            )
        if self._labelled or is_sum:
            listener.warning(f"{row.place()} looks like a total. Remove it if it is one.")

    def _is_sum_of_the_rest(self, values: Array) -> bool:
        given = np.isfinite(values)
        if self._n_rows <= _FEWEST_TERMS or not values[given].any():
            return False
        rest = self._sums[given] - values[given]
        return bool(np.allclose(values[given], rest, rtol=_ROUNDING, atol=0))
