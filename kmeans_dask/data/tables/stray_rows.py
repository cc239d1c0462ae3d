"""Rows that read as data and are none: units under the header, and totals."""

import numpy as np

from kmeans_dask.data.tables.database import Database
from kmeans_dask.data.tables.files import TEXT, Table
from kmeans_dask.data.tables.text_files import CsvTable
from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array

_TOTAL = r"(?i)\s*((grand |sub[- ]?)?totals?|sum|summe|gesamt):?\s*"
#: A printed total is rounded, and so are its terms.
_ROUNDING = 1e-3
#: With fewer rows above it, a row equals their sum by chance.
_FEWEST_TERMS = 3


def says_total(table: Table) -> str:
    """A query's test of whether a row's first cell calls it a total."""
    if table.types[0] not in TEXT:
        return "false"
    return f"coalesce(regexp_full_match(c0, '{_TOTAL}'), false)"


class StrayRows:
    """Watches one file's rows go by."""

    def __init__(self) -> None:
        self._n_rows = 0
        self._sums: Array = np.zeros(())
        self._first = self._last = np.zeros(0)
        self._labelled: tuple[int, Array] | None = None  #: The last row that is called a total.

    def see(self, rows: Array, is_labelled: Array) -> None:
        if self._n_rows == 0:
            self._first = rows[0].copy()
        if is_labelled.any():
            row = int(np.flatnonzero(is_labelled)[-1])
            self._labelled = self._n_rows + row, rows[row].copy()
        with np.errstate(all="ignore"):
            self._sums = self._sums + np.nansum(rows, axis=0, dtype=float)
        self._last = rows[-1].copy()
        self._n_rows += len(rows)

    def report(self, database: Database, table: Table, listener: Listener) -> None:
        is_text = isinstance(table, CsvTable)
        if is_text and self._n_rows > 1 and np.isnan(self._first).all():
            listener.warning(
                f"{table.place(database, 0)} holds no numbers. If it gives the columns' units, "
                f"set `units_rows: {table.dialect.units_rows + 1}`."
            )
        row, values = self._labelled or (self._n_rows - 1, self._last)
        is_sum = self._is_sum_of_the_rest(values)
        if self._labelled and is_sum:
            raise DataError(
                f"{table.place(database, row)} holds the totals of the other rows, and would be "
                "clustered as one of them. Remove it."
            )
        if self._labelled or (is_text and is_sum):
            where = table.place(database, row)
            listener.warning(f"{where} looks like a total. Remove it if it is one.")

    def _is_sum_of_the_rest(self, values: Array) -> bool:
        given = np.isfinite(values)
        if self._n_rows <= _FEWEST_TERMS or not values[given].any():
            return False
        rest = self._sums[given] - values[given]
        return bool(np.allclose(values[given], rest, rtol=_ROUNDING, atol=0))
