"""The fitting of `Prepare`'s transforms and of the scaling, usually in at most three scans.

The first scan finds each column's missing values, range and categories. The second finds medians
and quartiles, and the third the moments and the covariance. Everything else follows from those by
arithmetic, and a scan whose results the settings do not need is left out.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array
from kmeans_dask.backends.reference.sums import Moments
from kmeans_dask.engine.chunks import Chunk, apply_transforms
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import DataError
from kmeans_dask.io.columns import names_of
from kmeans_dask.model.transforms import MISSING_CODE, MISSING_NAME, Encoding, Logarithm, Scaling
from kmeans_dask.preprocessing.decomposition import SumOuterProducts, fit_components
from kmeans_dask.preprocessing.prepare import Prepare, check_pca, columns_of, describe_column
from kmeans_dask.solvers.statistics import CollectStatistics, first_brackets, order_statistics

#: The limit on one column's categories. Each adds a column to every row, and distances over so many
#: columns of 0 and 1 say little.
_MAX_CATEGORIES = 500
#: The memory of one thread in the first scan: exact sums for each column, and a copy of a chunk
#: with a mask of its missing values.
_BYTES_PER_FEATURE, _BYTES_PER_THREAD = 800, 2**24
#: The least divisor of a one-hot column: the standard deviation of a category that one row in a
#: thousand has. Divided by its own standard deviation, a category of one row would weigh as much
#: as a whole column, and take a cluster for itself.
_MIN_CATEGORY_SCALE = 0.0316
_MEDIAN, _QUARTILES = (0.5,), (0.25, 0.5, 0.75)


class CategoryCounts(NamedTuple):
    """The categories of one column, in the order of their codes."""

    codes: Array
    counts: Array  #: The number of rows that have each category.
    first_rows: Array  #: The index of the first row that has each category.

    def plus(self, other: "CategoryCounts") -> "CategoryCounts":
        """Return the counts over the rows of both."""
        codes, counts, rows = map(np.concatenate, zip(self, other, strict=True))
        order = np.lexsort((rows, codes))
        distinct, starts = np.unique(codes[order], return_index=True)
        totals = np.add.reduceat(counts[order], starts) if len(starts) else counts
        return CategoryCounts(distinct, totals, rows[order][starts])


class RawStatistics(NamedTuple):
    """Column statistics of the raw rows, which may have missing values. Weights are not applied."""

    moments: Moments  #: Missing values and categories count as zero in these moments.
    n_missing: Array
    minimum: Array
    maximum: Array
    max_weight: float  #: The largest weight of any row.
    categories: dict[int, CategoryCounts]  #: The counts of each one-hot column, by its number.

    @property
    def n_rows(self) -> int:
        return int(self.moments.weight)

    @property
    def means(self) -> Array:
        """Each column's mean over the values that are not missing."""
        n_present = np.maximum(self.n_rows - self.n_missing, 1)
        return np.clip(self.moments.mean * (self.n_rows / n_present), self.minimum, self.maximum)


@dataclass(frozen=True, eq=False)
class CollectRawStatistics(ChunkReduction[RawStatistics, RawStatistics]):
    """A reduction that finds each raw column's missing values, range, mean and categories."""

    input_name: str
    categorical: dict[int, str]  #: The number of each one-hot column, and how messages name it.

    def compute(self, chunk: Chunk, workspace: Workspace) -> RawStatistics:
        columns = np.array(chunk.rows.T, np.float64, order="C")
        is_missing, categories = np.isnan(columns), {}
        for j in self.categorical:
            # Adding zero drops the sign of -0, which would otherwise depend on the rows' order.
            values = np.where(is_missing[j], MISSING_CODE, columns[j] + 0.0)
            codes, firsts, counts = np.unique(values, return_index=True, return_counts=True)
            found = CategoryCounts(codes, counts, chunk.indices_at(firsts))
            categories[j], columns[j] = self._checked(j, found), 0
        low = np.fmin.reduce(columns, axis=1, initial=np.inf)
        high = np.fmax.reduce(columns, axis=1, initial=-np.inf)
        columns[is_missing] = 0
        moments, _ = workspace.backend.describe(columns.T, UNWEIGHTED)
        max_weight = float(chunk.weighted(np.ones(len(chunk.rows))).max(initial=0))
        return RawStatistics(moments, is_missing.sum(axis=1), low, high, max_weight, categories)

    def merge(self, a: RawStatistics, b: RawStatistics) -> RawStatistics:
        return RawStatistics(
            a.moments.plus(b.moments),
            a.n_missing + b.n_missing,
            np.minimum(a.minimum, b.minimum),
            np.maximum(a.maximum, b.maximum),
            max(a.max_weight, b.max_weight),
            {j: self._checked(j, a.categories[j].plus(b.categories[j])) for j in a.categories},
        )

    def finish(self, partial: RawStatistics) -> RawStatistics:
        if partial.n_rows == 0:
            raise DataError(f"Every row of {self.input_name} has a missing value: none is left.")
        return partial

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        per_thread = _BYTES_PER_FEATURE * workload.n_features + _BYTES_PER_THREAD
        return MemoryEstimate(per_thread * workload.threads)

    def _checked(self, column: int, counts: CategoryCounts) -> CategoryCounts:
        """Return `counts`, or raise if the column has too many categories."""
        if np.count_nonzero(counts.codes != MISSING_CODE) > _MAX_CATEGORIES:
            raise DataError(
                f"{self.categorical[column]} of {self.input_name} has more than {_MAX_CATEGORIES} "
                "categories, which is the limit for one_hot. Group the rare ones, or leave it out."
            )
        return counts


class ColumnFitter:
    """One fit of `prepare` and `scale`. It scans for each statistic when that is first needed."""

    def __init__(self, raw: Points, prepare: Prepare, scale: str) -> None:
        self.raw, self.source, self.prepare, self.scale = raw, raw.source, prepare, scale
        self.logged, self.one_hot, self.weights = columns_of(prepare, raw.source)
        self.numeric = [j for j in range(raw.n_features) if j not in self.one_hot]

    def fit(self) -> Points:
        """Return the rows after encoding, logarithm, scaling and PCA, as far as each is wanted.

        The column statistics of the encoded rows are added to the scan plan, so that they need no
        scan of their own later.
        """
        points = self.raw.through(self._encoding) if self._encoding else self.raw
        points.plan(CollectStatistics.of(points))
        for j in self.logged:
            if (minimum := self._statistics.minimum[j]) < 0:
                self.raw.listener.warning(
                    f"{describe_column(self.source, j)} has negative values, down to {minimum:g}. "
                    "Under log they become -log(1 - x). If they mark missing values, set `nodata`."
                )
        if self.logged:
            points = points.through(Logarithm(np.searchsorted(self._origins, self.logged)))
        if self.prepare.pca:
            return self._scale_and_project(points, self.prepare.pca)
        scaling = self._scaling(points)
        return points.through(scaling) if scaling else points

    @functools.cached_property
    def _first_scans(self) -> tuple[RawStatistics, dict[tuple[int, int], float]]:
        """The raw statistics, and the values that medians and quartiles need, by column and rank.

        A rank counts from 0 among the column's sorted values that are not missing.
        """
        raw, source = self.raw, self.source
        medians = self.numeric if self.prepare.impute == "median" else []
        quartiles = self.numeric if self.scale == "robust" else []
        names = {j: describe_column(source, j) for j in self.one_hot}
        collecting = CollectRawStatistics(source.name, names)
        with raw.executor.stage():
            sampling = first_brackets(raw, medians or quartiles)
            statistics, brackets = raw.run_together(collecting, sampling)
            n_rows, n_missing = statistics.n_rows, statistics.n_missing.tolist()
            if empty := [j for j in self.numeric if n_missing[j] == n_rows]:
                raise DataError(
                    f"{describe_column(source, empty[0])} of {source.name} has only missing "
                    "values, so it cannot be imputed. Leave it out with `columns`."
                )
            ranks = {(j, r) for j in medians for r in _ranks_around(n_rows - n_missing[j], _MEDIAN)}
            for j in quartiles:  # `_quartiles` explains the two ranks.
                for rank in _ranks_around(n_rows, _QUARTILES):
                    both = (rank, rank - n_missing[j])
                    ranks |= {(j, r) for r in both if 0 <= r < n_rows - n_missing[j]}
            return statistics, order_statistics(raw, ranks, brackets)

    @property
    def _statistics(self) -> RawStatistics:
        return self._first_scans[0]

    @functools.cached_property
    def _fills(self) -> Array:
        """The value that replaces NaN in each raw column. It has no effect without `impute`."""
        statistics, values = self._first_scans
        fills = statistics.means
        if self.prepare.impute == "median":
            for j in self.numeric:
                low, high = _ranks_around(statistics.n_rows - statistics.n_missing[j], _MEDIAN)
                fills[j] = (values[j, low] + values[j, high]) / 2
        fills[self.one_hot] = MISSING_CODE
        return fills

    @functools.cached_property
    def _encoding(self) -> Encoding | None:
        """The fitted imputation and one-hot encoding, or None if neither is wanted."""
        imputes = self.prepare.impute != "none"
        if not (imputes or self.one_hot):
            return None
        codes: list[list[float]] = [[] for _ in range(self.raw.n_features)]
        names: list[list[str]] = [[] for _ in codes]
        for j, counts in self._statistics.categories.items():
            name = self.source.feature_names[j] if self.source.feature_names else ""
            texts = names_of(counts.codes, counts.first_rows, self.raw.dataset.categories.get(name))
            pairs = sorted(zip(counts.codes.tolist(), texts, strict=True), key=_category_order)
            codes[j] = [code for code, _ in pairs]
            names[j] = [MISSING_NAME if code == MISSING_CODE else text for code, text in pairs]
        return Encoding(self._fills if imputes else None, codes, names)

    @property
    def _origins(self) -> Array:
        """For each encoded column, the number of the raw column that it comes from."""
        return self._encoding.origins if self._encoding else np.arange(self.raw.n_features)

    def _as_rows_of(self, points: Points, numbers: Array, indicators: Array) -> Array:
        """Convert rows of statistics, such as minima, from the raw columns to those of `points`.

        Numeric columns take their values from `numbers`, which has the raw columns. One-hot columns
        take their 0 or 1 from `indicators`. Any logarithm that `points` has is then applied.
        """
        is_indicator = np.isin(self._origins, self.one_hot)
        rows = np.where(is_indicator, indicators, numbers[:, self._origins])
        after_encoding = points.transforms[len(points.encoded.transforms) :]
        return apply_transforms(after_encoding, rows, points.backend)

    def _scaling(self, points: Points) -> Scaling | None:
        """Return the scaling that `scale` and `column_weights` ask for, or None if neither does."""
        if self.scale == "none" and not self.weights:
            return None
        middle, divisors = np.zeros(points.n_features), np.ones(points.n_features)
        if self.scale == "robust":
            lower, middle, upper = self._quartiles(points)
            divisors = _usable_divisors(upper - lower, middle)
        elif self.scale == "standard":
            moments = points.run(CollectStatistics.of(points)).weighted
            divisors = _usable_divisors(np.sqrt(moments.variance), moments.mean)
            if self.source.can_be_centred:
                middle = moments.mean
        divisors = np.maximum(divisors, _MIN_CATEGORY_SCALE * np.isin(self._origins, self.one_hot))
        return Scaling(middle, divisors / [self.weights.get(j, 1.0) for j in self._origins])

    def _quartiles(self, points: Points) -> Array:
        """Return the three quartiles of each column of `points`, as NumPy's default method does.

        The logarithm keeps the order, so it is applied only to the raw values around each quartile.

        Imputation inserts m copies of the fill value among the sorted values v. The value at rank r
        is then the fill value, clipped to the range from v[r - m] to v[r].
        """
        statistics, found = self._first_scans
        n_rows = statistics.n_rows
        ranks = np.array(_ranks_around(n_rows, _QUARTILES))
        numbers = np.zeros((len(ranks), self.raw.n_features))
        for j, (i, rank) in itertools.product(self.numeric, enumerate(ranks.tolist())):
            lowest = found.get((j, rank - int(statistics.n_missing[j])), -math.inf)
            numbers[i, j] = min(max(self._fills[j], lowest), found.get((j, rank), math.inf))
        n_ones = np.zeros(points.n_features)
        for j, categories in statistics.categories.items():
            assert self._encoding
            order = np.searchsorted(categories.codes, self._encoding.codes[j])
            n_ones[self._origins == j] = categories.counts[order]
        values = self._as_rows_of(points, numbers, ranks[:, None] >= n_rows - n_ones)
        fractions = np.modf(np.array(_QUARTILES) * (n_rows - 1))[0][:, None]
        return values[::2] + fractions * (values[1::2] - values[::2])

    def _scale_and_project(self, points: Points, n_components: int) -> Points:
        """Fit the scaling and then the PCA, and return the rows after both.

        The outer products are summed about an estimate of the mean from the first scan. So they can
        share a scan with the true mean, and are corrected to it afterwards.
        """
        check_pca(self.prepare, points.n_features)
        statistics = self._statistics
        numbers = np.array([statistics.minimum, statistics.means, statistics.maximum])
        low, middle, high = self._as_rows_of(points, numbers, np.array([[0], [0], [1]]))
        bound = np.maximum(high - middle, middle - low) * np.sqrt(statistics.max_weight)
        outer_products = SumOuterProducts(middle, np.frexp(bound)[1] + 1)
        points.plan(outer_products)
        scaling = self._scaling(points)
        columns, products = points.run_together(CollectStatistics.of(points), outer_products)
        moments = columns.weighted
        offset = moments.mean - middle
        covariance = products / moments.weight - np.outer(offset, offset)
        components = fit_components(moments.mean, covariance, scaling, n_components)
        return points.through(scaling, components) if scaling else points.through(components)


def _ranks_around(n_values: int, quantiles: tuple[float, ...]) -> list[int]:
    """Return, for each quantile, the ranks of the two sorted values that it lies between."""
    return [end(q * (n_values - 1)) for q in quantiles for end in (math.floor, math.ceil)]


def _usable_divisors(scales: Array, middles: Array) -> Array:
    """Return the columns' scales, with 1 for each column that is constant up to rounding.

    `scales` are the columns' spreads. `middles` are their means or medians, which set how large a
    rounding error can be.
    """
    return np.where(scales <= 4 * np.finfo(float).eps * np.abs(middles), 1.0, scales)


def _category_order(category: tuple[float, str]) -> tuple[int, float, str]:
    """Return the sort key of a category: numbers by size, then text, then the missing category."""
    code, name = category
    if code == MISSING_CODE:
        return 2, 0, ""
    return (0, code, "") if name == f"{code:.15g}" else (1, 0, name)
