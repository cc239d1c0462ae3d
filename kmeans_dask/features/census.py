"""The first pass over a table that is to be prepared: its gaps, ranges and categories."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import UNWEIGHTED, Array
from kmeans_dask.exact.moments import Moments
from kmeans_dask.model.steps.encoding import GAP_CODE
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace

#: Each category adds a column to every row, and distances between so many say little.
MOST_CATEGORIES = 500
#: As for a profile, and a chunk's copy with its gaps marked.
_BYTES_PER_FEATURE, _BYTES_PER_THREAD = 800, 2**24


class Tally(NamedTuple):
    """One column's categories, by ascending code."""

    codes: Array
    counts: Array
    first_rows: Array

    def plus(self, other: "Tally") -> "Tally":
        codes, counts, rows = map(np.concatenate, zip(self, other, strict=True))
        order = np.lexsort((rows, codes))
        distinct, starts = np.unique(codes[order], return_index=True)
        totals = np.add.reduceat(counts[order], starts) if len(starts) else counts
        return Tally(distinct, totals, rows[order][starts])


class Census(NamedTuple):
    """Every row counts once, whatever its weight."""

    moments: Moments  #: With zero for a gap or a category.
    n_gaps: Array
    least: Array
    most: Array
    heaviest: float
    categories: dict[int, Tally]

    @property
    def n_rows(self) -> int:
        return int(self.moments.weight)

    @property
    def means(self) -> Array:
        """Of the values that are there."""
        n_present = np.maximum(self.n_rows - self.n_gaps, 1)
        return np.clip(self.moments.mean * (self.n_rows / n_present), self.least, self.most)


@dataclass(frozen=True, eq=False)
class TakeCensus(ChunkPass[Census, Census]):
    name: str  #: Of the input.
    categorical: dict[int, str]  #: What messages call those columns.

    def compute(self, chunk: Chunk, workspace: Workspace) -> Census:
        columns = np.array(chunk.rows.T, np.float64, order="C")
        gaps, categories = np.isnan(columns), {}
        for j in self.categorical:
            values = np.where(gaps[j], GAP_CODE, columns[j] + 0.0)  # No zero is negative.
            codes, firsts, counts = np.unique(values, return_index=True, return_counts=True)
            categories[j] = self._within_limit(j, Tally(codes, counts, chunk.indices_at(firsts)))
            columns[j] = 0
        least = np.fmin.reduce(columns, axis=1, initial=np.inf)
        most = np.fmax.reduce(columns, axis=1, initial=-np.inf)
        columns[gaps] = 0
        moments, _ = workspace.device.describe(columns.T, UNWEIGHTED)
        heaviest = float(chunk.weighted(np.ones(len(chunk.rows))).max(initial=0))
        return Census(moments, gaps.sum(axis=1), least, most, heaviest, categories)

    def merge(self, a: Census, b: Census) -> Census:
        return Census(
            a.moments.plus(b.moments),
            a.n_gaps + b.n_gaps,
            np.minimum(a.least, b.least),
            np.maximum(a.most, b.most),
            max(a.heaviest, b.heaviest),
            {j: self._within_limit(j, t.plus(b.categories[j])) for j, t in a.categories.items()},
        )

    def finish(self, partial: Census) -> Census:
        if partial.n_rows == 0:
            raise DataError(f"Every row of {self.name} has a missing value: none is left.")
        return partial

    def need(self, load: Load) -> Need:
        return Need((_BYTES_PER_FEATURE * load.n_features + _BYTES_PER_THREAD) * load.threads)

    def _within_limit(self, column: int, tally: Tally) -> Tally:
        if np.count_nonzero(tally.codes != GAP_CODE) > MOST_CATEGORIES:
            raise DataError(
                f"{self.categorical[column]} of {self.name} has more than {MOST_CATEGORIES} "
                "categories, which is the limit for one_hot. Group the rare ones, or leave it out."
            )
        return tally
