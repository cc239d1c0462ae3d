"""`FeaturePlan`, which says which transforms a fit has, and the fitting of all but the kernel's.

`Prepare`'s transforms and the scaling usually take at most three scans. The first finds each
column's missing values, range and categories. The second finds medians and quartiles, and the third
the moments and the covariance. Everything else follows from those by arithmetic, and a scan whose
results the settings do not need is left out.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kmeans_dask.backends.reference.arrays import UNWEIGHTED, Array
from kmeans_dask.backends.reference.sums import ExactSum, Moments, scatter
from kmeans_dask.engine.chunks import Chunk, Transforms, apply_transforms
from kmeans_dask.engine.config import one_thread
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.columns import names_of
from kmeans_dask.io.source import Source
from kmeans_dask.model import transforms
from kmeans_dask.model.assigners import EUCLIDEAN, METRICS, Metric
from kmeans_dask.model.transforms import MISSING_CODE, Components, Encoding, Scaling, Whitening
from kmeans_dask.preprocessing.nystroem import FittedKernel, KernelSettings
from kmeans_dask.preprocessing.prepare import Prepare, check_pca, columns_of, describe_column
from kmeans_dask.solvers import sampling, statistics

#: The number of categories that is assumed per one-hot column, to plan memory before they are
#: counted. Each reduction later checks its own estimate, with the true number.
_ASSUMED_CATEGORIES = 10


@dataclass(frozen=True)
class FeaturePlan:
    """An estimator's checked settings for the transforms that come before its clustering.

    The order is `prepare` with the scaling, then any transform that the metric needs, and then the
    kernel. The cosine distance needs rows of length 1, and the Mahalanobis distance whitened rows.
    """

    metric_name: str  #: The estimator's `metric` setting.
    scale: str
    prepare: Prepare
    kernel: KernelSettings | None = None

    @property
    def whitens(self) -> bool:
        """Whether the rows are whitened, which turns Mahalanobis distance into Euclidean."""
        return self.metric_name == "mahalanobis"

    @property
    def metric(self) -> Metric:
        """The metric that is used between the transformed rows."""
        return EUCLIDEAN if self.whitens else METRICS[self.metric_name]

    @property
    def fixed_transforms(self) -> Transforms:
        """The transforms that the metric needs, and that learn nothing from the data."""
        return (transforms.UnitLength(),) if self.metric.has_unit_centres else ()

    @property
    def depends_on_data(self) -> bool:
        """Whether any transform must be fitted to data."""
        is_prepared = self.scale != "none" or self.prepare != Prepare()
        return bool(is_prepared or self.whitens or self.kernel)

    @property
    def keeps_means(self) -> bool:
        """Whether undoing the fitted transforms on a mean of features will give the rows' mean."""
        return not (self.prepare.log or self.prepare.pca or self.kernel or self.fixed_transforms)

    def check(self, source: Source) -> None:
        """Raise if these settings do not suit the input's columns. No rows are read."""
        if self.prepare != Prepare() or self.scale == "robust":
            source.require_dense("Robust scaling" if self.scale == "robust" else "Prepare")
        columns_of(self.prepare, source)  # This raises if one is missing or does not suit.
        if not self.prepare.one_hot:  # With one-hot columns, the width is known only after a scan.
            check_pca(self.prepare, source.n_features)
        elif self.kernel and isinstance(self.kernel.landmarks, np.ndarray):
            raise SettingError(
                "Landmarks cannot be given as rows together with one_hot. "
                "Set landmarks to 'uniform' or 'kmeans'."
            )

    def likely_width(self, n_rows: int, n_features: int) -> int:
        """Estimate the number of columns after the transforms, without reading any rows."""
        encoded = n_features + _ASSUMED_CATEGORIES * len(self.prepare.one_hot or ())
        width = self.prepare.pca or encoded
        return self.kernel.max_width(n_rows, width) if self.kernel else width

    def memory_estimates(self, n_rows: int, workload: Workload) -> list[MemoryEstimate]:
        """Return the memory estimates of the stages of `fit` that can need much memory."""
        estimates = [_covariance_memory(workload)] if self.whitens or self.prepare.pca else []
        return estimates + ([self.kernel.estimate_memory(n_rows, workload)] if self.kernel else [])

    def raw_reductions(self, raw: Points, seed: int) -> list[sampling.Draw]:
        """Return the reductions that `fit` will run on the raw rows after its first scan."""
        return [self.kernel.sample_draw(raw, seed)] if self.kernel else []

    def before_kernel(self, raw: Points) -> Points:
        """Fit every transform except the kernel's, and return the rows after those transforms."""
        points = ColumnFitter(raw, self.prepare, self.scale).fit().through(*self.fixed_transforms)
        return points.through(_fit_whitening(points)) if self.whitens else points

    def fit(self, raw: Points, seed: int) -> tuple[Points, FittedKernel | None]:
        """Fit all the transforms. Return the transformed rows, and the fitted kernel if any."""
        points = self.before_kernel(raw)
        fitted = self.kernel.fit(points, seed) if self.kernel else None
        return (points.through(fitted.transform) if fitted else points), fitted


# Imputation, logarithm, one-hot encoding and scaling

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
            categories[j] = self._checked(j, codes, counts, chunk.indices_at(firsts))
            columns[j] = 0
        low = np.fmin.reduce(columns, axis=1, initial=np.inf)
        high = np.fmax.reduce(columns, axis=1, initial=-np.inf)
        columns[is_missing] = 0
        moments, _ = workspace.backend.describe(columns.T, UNWEIGHTED)
        max_weight = float(chunk.weighted(np.ones(len(chunk.rows))).max(initial=0))
        return RawStatistics(moments, is_missing.sum(axis=1), low, high, max_weight, categories)

    def merge(self, a: RawStatistics, b: RawStatistics) -> RawStatistics:
        moments, n_missing, categories = a.moments.plus(b.moments), a.n_missing + b.n_missing, {}
        for j, counts in a.categories.items():
            categories[j] = self._checked(j, *statistics.add_counts(counts, b.categories[j]))
        low, high = np.minimum(a.minimum, b.minimum), np.maximum(a.maximum, b.maximum)
        max_weight = max(a.max_weight, b.max_weight)
        return RawStatistics(moments, n_missing, low, high, max_weight, categories)

    def finish(self, partial: RawStatistics) -> RawStatistics:
        if partial.n_rows == 0:
            raise DataError(f"Every row of {self.input_name} has a missing value: none is left.")
        return partial

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        per_thread = _BYTES_PER_FEATURE * workload.n_features + _BYTES_PER_THREAD
        return MemoryEstimate(per_thread * workload.threads)

    def _checked(self, column: int, codes: Array, counts: Array, rows: Array) -> CategoryCounts:
        """Return a column's `CategoryCounts`, or raise if it has too many categories."""
        if np.count_nonzero(codes != MISSING_CODE) > _MAX_CATEGORIES:
            raise DataError(
                f"{self.categorical[column]} of {self.input_name} has more than {_MAX_CATEGORIES} "
                "categories, which is the limit for one_hot. Group the rare ones, or leave it out."
            )
        return CategoryCounts(codes, counts, rows)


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
        points.plan(statistics.CollectStatistics.of(points))
        for j in self.logged:
            if (minimum := self._first_scans[0].minimum[j]) < 0:
                self.raw.listener.warning(
                    f"{describe_column(self.source, j)} has negative values, down to {minimum:g}. "
                    "Under log they become -log(1 - x). If they mark missing values, set `nodata`."
                )
        if self.logged:
            columns = np.searchsorted(self._origins, self.logged)
            points = points.through(transforms.Logarithm(columns))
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
            bracketing = statistics.first_brackets(raw, medians or quartiles)
            summary, brackets = raw.run_together(collecting, bracketing)
            n_rows, n_missing = summary.n_rows, summary.n_missing.tolist()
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
            return summary, statistics.order_statistics(raw, ranks, brackets)

    @functools.cached_property
    def _fills(self) -> Array:
        """The value that replaces NaN in each raw column. It has no effect without `impute`."""
        summary, values = self._first_scans
        fills = summary.means
        if self.prepare.impute == "median":
            for j in self.numeric:
                low, high = _ranks_around(summary.n_rows - summary.n_missing[j], _MEDIAN)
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
        for j, counts in self._first_scans[0].categories.items():
            name = self.source.feature_names[j] if self.source.feature_names else ""
            texts = names_of(counts.codes, counts.first_rows, self.raw.dataset.categories.get(name))
            categories = zip(counts.codes.tolist(), texts, strict=True)
            for code, text in sorted(categories, key=_category_order):
                codes[j].append(code)
                names[j].append(transforms.MISSING_NAME if code == MISSING_CODE else text)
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
            moments = statistics.column_statistics(points).weighted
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
        summary, found = self._first_scans
        n_rows = summary.n_rows
        ranks = np.array(_ranks_around(n_rows, _QUARTILES))
        numbers = np.zeros((len(ranks), self.raw.n_features))
        for j, (i, rank) in itertools.product(self.numeric, enumerate(ranks.tolist())):
            lowest = found.get((j, rank - int(summary.n_missing[j])), -math.inf)
            numbers[i, j] = min(max(self._fills[j], lowest), found.get((j, rank), math.inf))
        n_ones = np.zeros(points.n_features)
        for j, categories in summary.categories.items():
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
        summary, _ = self._first_scans
        numbers = np.array([summary.minimum, summary.means, summary.maximum])
        low, middle, high = self._as_rows_of(points, numbers, np.array([[0], [0], [1]]))
        bound = np.maximum(high - middle, middle - low) * np.sqrt(summary.max_weight)
        outer_products = SumOuterProducts(middle, np.frexp(bound)[1] + 1)
        points.plan(outer_products)
        scaling = self._scaling(points)
        moments = statistics.column_statistics(points).weighted
        offset = moments.mean - middle
        covariance = points.run(outer_products) / moments.weight - np.outer(offset, offset)
        components = _fit_pca(moments.mean, covariance, scaling, n_components)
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


# The covariance of the rows, and the transforms that are fitted from it: PCA and whitening

#: The number of d × d matrices that a thread holds at once while it sums outer products: six
#: products, and the limbs into which they are cut for exact addition.
_MATRICES = 40


@dataclass(frozen=True, eq=False)
class SumOuterProducts(ChunkReduction[ExactSum, Array]):
    """A reduction that sums w (x - mean)(x - mean)ᵀ exactly, over the rows x with weights w."""

    mean: Array
    exponents: Array  #: In each column, √w |x - mean| is below 2 to the power of this exponent.

    def compute(self, chunk: Chunk, workspace: Workspace) -> ExactSum:
        centred = chunk.rows - self.mean
        if len(chunk.weights):
            centred *= np.sqrt(chunk.weights)[:, None]
        with np.errstate(under="ignore"):
            return scatter(np.ldexp(centred, -self.exponents))

    def finish(self, partial: ExactSum) -> Array:
        with np.errstate(under="ignore", over="ignore"):
            return np.ldexp(partial.rounded(), self.exponents + self.exponents[:, None])

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return _covariance_memory(workload)


def _covariance_memory(workload: Workload) -> MemoryEstimate:
    """Return the memory that one process needs to sum the covariance of its rows."""
    n_bytes = 8 * _MATRICES * workload.n_features**2 * workload.threads
    purpose = f"A covariance of {workload.n_features:,} features"
    return MemoryEstimate(n_bytes, purpose, "use fewer features")


def _fit_pca(mean: Array, covariance: Array, scaling: Scaling | None, count: int) -> Components:
    """Return the PCA of the scaled rows, given the mean and the covariance before the scaling.

    `count` is the number of principal components to keep.
    """
    if scaling:
        mean = (mean - scaling.mean) / scaling.scale
        covariance = covariance / scaling.scale / scaling.scale[:, None]
    with one_thread():
        largest = (len(mean) - count, len(mean) - 1)
        _, vectors = scipy.linalg.eigh(covariance, subset_by_index=largest)
    axes = vectors.T[::-1]
    # As in scikit-learn, the largest loading of each component is positive.
    axes = axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]
    return Components(mean, np.ascontiguousarray(axes), np.ascontiguousarray(axes.T))


#: A column is linearly dependent if the other columns leave less than this fraction of its variance
#: unexplained. That is some hundreds of float64 rounding errors.
_DEPENDENT = 1e-13


def _fit_whitening(points: Points) -> Whitening:
    """Fit the transform that makes the columns uncorrelated, each with variance 1.

    It drops columns that are constant or are linear combinations of the others, so it may give
    fewer columns than it takes. The method is a pivoted Cholesky factorisation of the covariance.
    """
    summary = statistics.column_statistics(points)
    moments, weights = summary.weighted, summary.weight_magnitudes
    d, dtype, mean = points.n_features, points.source.dtype, moments.mean
    # Two bounds on √w |x - mean|. No term exceeds the sum of squares, which gives the tighter
    # bound if a column is far from zero.
    by_range = 2 * summary.magnitudes.largest * (np.sqrt(weights.largest) if weights else 1)
    by_squares = np.sqrt(moments.squares + moments.weight * np.spacing(mean) ** 2)
    bound = np.minimum(by_range, np.where(by_squares > 0, by_squares, np.inf))
    unexplained = points.run(SumOuterProducts(mean, np.frexp(bound)[1] + 1)) / moments.weight
    # Variance that only comes from rounding to the stored type is not an independent direction.
    stored_precision = float(np.finfo(dtype if dtype.kind == "f" else float).eps)
    rounding = min(stored_precision, 2.0**-23) * summary.magnitudes.largest
    floor = np.fmax(_DEPENDENT * d * unexplained.diagonal() + np.square(rounding), 1e-300)
    residuals, forward, backward = np.eye(d), [], []
    while (ratios := unexplained.diagonal() / floor).max() > 1:
        pivot = ratios.argmax()
        deviation = np.sqrt(unexplained[pivot, pivot])
        backward.append(unexplained[:, pivot] / deviation)
        forward.append(residuals[pivot] / deviation)
        unexplained -= np.outer(backward[-1], backward[-1])
        residuals -= np.outer(backward[-1], forward[-1])
    if not forward:  # Every column is constant.
        return Whitening(mean, np.zeros((1, d)), np.zeros((d, 1)))
    return Whitening(mean, np.array(forward), np.array(backward).T)
