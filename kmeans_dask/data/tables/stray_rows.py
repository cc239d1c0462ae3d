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

#: Labels that may also be a name, so the row's values must confirm them.
_TOTAL = r"(?i)\b(sub)?totals?\b|^\s*(all|overall|sum|summe|gesamt):?\s*$"
_SURELY_TOTAL = r"(?i)^\s*(grand |sub[- ]?)totals?:?\s*$"
#: A printed total is rounded, and so are its terms.
_ROUNDING = 1e-3
#: Small examples hold sums of two values by chance, as 0, 1, 10 and 11 do.
_FEWEST_TERMS = 3
#: Terms, over all columns, that prove a total without a label. 1, 2, 3 and 6 do not.
_CONVINCING_TERMS = 5


class Sighting(NamedTuple):
    """What one piece of a file shows."""

    #: For each column: its sum, its nonzero values in unlabelled rows, and its labelled rows' sum.
    sums: Array
    first: Array
    last: Array
    labelled: list[int]  #: The first row that is labelled as a total, if there is one.
    certain: list[int]  #: The first row whose label can mean nothing else, if there is one.

    @classmethod
    def of(cls, rows: Array, first_column: Any) -> "Sighting":
        labelled = _matching(first_column, _TOTAL)
        certain = _matching(first_column, _SURELY_TOTAL) if labelled else []
        with np.errstate(all="ignore"):
            terms = np.where(np.isnan(rows), 0, rows)
            totals = terms[labelled]
            n_terms = np.count_nonzero(terms, axis=0) - np.count_nonzero(totals, axis=0)
            sums = np.einsum("ij->j", terms), n_terms, totals.sum(axis=0)
        return cls(np.array(sums), rows[0].copy(), rows[-1].copy(), labelled[:1], certain[:1])


def _matching(cells: Any, pattern: str) -> list[int]:
    if cells.type != pa.string():
        return []
    return pc.indices_nonzero(pc.match_substring_regex(cells, pattern)).to_pylist()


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
        self._labelled: Callable[[], str] | None = None

    def see(self, sighting: Sighting, n_rows: int, place: Callable[[int], str]) -> None:
        if sighting.certain:
            raise _holds_totals(place(*sighting.certain))
        self._first = self._first or _Row(sighting.first, functools.partial(place, 0))
        self._last = _Row(sighting.last, functools.partial(place, n_rows - 1))
        if sighting.labelled and not self._labelled:
            self._labelled = functools.partial(place, *sighting.labelled)
        with np.errstate(all="ignore"):
            self._sums = self._sums + sighting.sums
        self._n_rows += n_rows

    def report(self, units_rows: int, listener: Listener) -> None:
        if not (self._first and self._last) or self._n_rows == 1:
            return
        if np.isnan(self._first.values).all():
            listener.warning(
                f"{self._first.place()} holds no numbers. If it gives the columns' units, "
                f"set `units_rows: {units_rows + 1}`."
            )
        sums, n_terms, of_labelled = self._sums
        # Subtotals and their grand total add up to twice the other rows.
        is_sum = _is_sum(of_labelled, sums) | _is_sum(of_labelled / 2, sums - of_labelled / 2)
        # A total may also hold averages and rates. Then the columns that do add up need more terms.
        fewest = 2 if is_sum[of_labelled != 0].all() else _CONVINCING_TERMS
        if self._labelled and (n_terms[is_sum] >= fewest).any():
            raise _holds_totals(self._labelled())
        last = self._last.values
        is_sum = _is_sum(last, sums) & (n_terms > _FEWEST_TERMS)
        if 2 * is_sum.sum() > np.count_nonzero(np.nan_to_num(last)):
            if (n_terms[is_sum] - 1).sum() >= _CONVINCING_TERMS:
                raise _holds_totals(self._last.place())
            listener.warning(f"{self._last.place()} looks like a total. Remove it if it is one.")


def _is_sum(values: Array, sums: Array) -> Array:
    """For each column, whether the value equals the rest of a sum that includes it."""
    with np.errstate(all="ignore"):
        return (values != 0) & np.isclose(values, sums - values, rtol=_ROUNDING, atol=0)


def _holds_totals(place: str) -> DataError:
    return DataError(
        f"{place} holds the totals of other rows, and would be clustered as one of them. Remove "
        "it. If it is a real row, give it another name and move it from the end of the file."
    )
