"""The first pass over a table that is to be prepared: its gaps, ranges and categories.

Medians and quartiles of a table's columns, as they are once its gaps are filled in.

Standard and robust scaling.

Fitting the steps of `Prepare` and the scaling among them, in three reads at most.

The first takes a census, the second finds medians and quartiles, and the third the moments and the
covariance. Whatever else a step needs follows from those by arithmetic.
"""

import functools
import math
from collections.abc import Iterator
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
from kmeans_dask.preprocessing.prepare import Places, Prepare, column_called, too_many_components
from kmeans_dask.solvers.statistics import (
    CollectStatistics,
    Rank,
    Survey,
    first_survey,
    order_statistics,
    profile,
)

#: Each category adds a column to every row, and distances between so many say little.
MOST_CATEGORIES = 500
#: As for a profile, and a chunk's copy with its gaps marked.
_BYTES_PER_FEATURE, _BYTES_PER_THREAD = 800, 2**24


class ValueCounts(NamedTuple):
    """One column's categories, by ascending code."""

    codes: Array
    counts: Array
    first_rows: Array

    def plus(self, other: "ValueCounts") -> "ValueCounts":
        codes, counts, rows = map(np.concatenate, zip(self, other, strict=True))
        order = np.lexsort((rows, codes))
        distinct, starts = np.unique(codes[order], return_index=True)
        totals = np.add.reduceat(counts[order], starts) if len(starts) else counts
        return ValueCounts(distinct, totals, rows[order][starts])


class Census(NamedTuple):
    """Every row counts once, whatever its weight."""

    moments: Moments  #: With zero for a gap or a category.
    n_gaps: Array
    least: Array
    most: Array
    heaviest: float
    categories: dict[int, ValueCounts]

    @property
    def n_rows(self) -> int:
        return int(self.moments.weight)

    @property
    def means(self) -> Array:
        """Of the values that are there."""
        n_present = np.maximum(self.n_rows - self.n_gaps, 1)
        return np.clip(self.moments.mean * (self.n_rows / n_present), self.least, self.most)


@dataclass(frozen=True, eq=False)
class TakeCensus(ChunkReduction[Census, Census]):
    name: str  #: Of the input.
    categorical: dict[int, str]  #: What messages call those columns.

    def compute(self, chunk: Chunk, workspace: Workspace) -> Census:
        columns = np.array(chunk.rows.T, np.float64, order="C")
        gaps, categories = np.isnan(columns), {}
        for j in self.categorical:
            values = np.where(gaps[j], MISSING_CODE, columns[j] + 0.0)  # No zero is negative.
            codes, firsts, counts = np.unique(values, return_index=True, return_counts=True)
            categories[j] = self._within_limit(
                j, ValueCounts(codes, counts, chunk.indices_at(firsts))
            )
            columns[j] = 0
        least = np.fmin.reduce(columns, axis=1, initial=np.inf)
        most = np.fmax.reduce(columns, axis=1, initial=-np.inf)
        columns[gaps] = 0
        moments, _ = workspace.backend.describe(columns.T, UNWEIGHTED)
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

    def estimate_memory(self, load: Workload) -> MemoryEstimate:
        return MemoryEstimate(
            (_BYTES_PER_FEATURE * load.n_features + _BYTES_PER_THREAD) * load.threads
        )

    def _within_limit(self, column: int, tally: ValueCounts) -> ValueCounts:
        if np.count_nonzero(tally.codes != MISSING_CODE) > MOST_CATEGORIES:
            raise DataError(
                f"{self.categorical[column]} of {self.name} has more than {MOST_CATEGORIES} "
                "categories, which is the limit for one_hot. Group the rare ones, or leave it out."
            )
        return tally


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
        self, raw: Points, census: Census, survey: Survey, medians: list[int], quartiles: list[int]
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


def fit_scaling(view: Points) -> Scaling:
    """Zero mean and unit variance, with weights. A column that is constant is only centred.

    Sparse rows are only divided: centring would make them dense.
    """
    moments = profile(view).weighted
    mean = np.zeros(view.n_features) if view.source.is_sparse else moments.mean
    return Scaling(mean, _divisors(np.sqrt(moments.variance), moments.mean))


def robust_scaling(quartiles: Array) -> Scaling:
    """By the median and the interquartile range. Where that is zero, a column is only centred."""
    lower, median, upper = quartiles
    return Scaling(median, _divisors(upper - lower, median))


def _divisors(spreads: Array, middles: Array) -> Array:
    # A spread within a few roundings of the middle is noise in the last bits.
    return np.where(spreads <= 4 * np.finfo(float).eps * np.abs(middles), 1.0, spreads)


#: The standard deviation of a category that one row in a thousand has. Divided by its own, a
#: category of one row would weigh as much as a whole column, and take a cluster for itself.
_LEAST_CATEGORY_SCALE = 0.0316


def prepared(raw: Points, prepare: Prepare, scale: str) -> Points:
    """The rows after those steps. The profile of the encoded rows is left expected."""
    return _Preparing(raw, prepare, scale).fit()


class _Preparing:
    def __init__(self, raw: Points, prepare: Prepare, scale: str) -> None:
        self.raw = raw
        self.prepare = prepare
        self.scale = scale
        self.source = raw.source
        self.places = Places.of(prepare, self.source)
        self.numeric = [j for j in range(raw.n_features) if j not in self.places.one_hot]

    def fit(self) -> Points:
        view = self.raw.through(*filter(None, [self.encoding]))
        view.plan(CollectStatistics.of(view))
        if self.places.log:
            self._warn_of_negatives()
            view = view.through(Logarithm(np.searchsorted(self.origins, self.places.log)))
        if scatter := self.prepare.pca and self._outer_products(view):
            view.plan(scatter)
        scaling = self._scaling(view)
        transforms = [scaling] if scaling else []
        if not (scatter and self.prepare.pca):
            return view.through(*transforms)
        moments, products = view.run_together(CollectStatistics.of(view), scatter)
        offset = moments.weighted.mean - scatter.mean
        covariance = products / moments.weighted.weight - np.outer(offset, offset)
        components = fit_components(moments.weighted.mean, covariance, scaling, self.prepare.pca)
        return view.through(*transforms, components)

    @functools.cached_property
    def _first_read(self) -> tuple[Census, Ranked]:
        raw, is_robust = self.raw, self.scale == "robust"
        called = {j: column_called(self.source, j) for j in self.places.one_hot}
        numeric = self.numeric
        medians = numeric if self.prepare.impute == "median" else []
        quartiles = numeric if is_robust else []
        with raw.executor.stage():
            surveying = first_survey(raw, medians or quartiles)
            census, survey = raw.run_together(TakeCensus(self.source.name, called), surveying)
            if empty := [j for j in numeric if census.n_gaps[j] == census.n_rows]:
                raise DataError(
                    f"{column_called(self.source, empty[0])} of {self.source.name} has only gaps, "
                    "so nothing can fill them. Leave it out with `columns`."
                )
            return census, Ranked(raw, census, survey, medians, quartiles)

    @property
    def census(self) -> Census:
        return self._first_read[0]

    @functools.cached_property
    def fills(self) -> Array:
        """Without `impute` there are no gaps, and any values will do."""
        census, ranked = self._first_read
        fills = census.means
        if self.prepare.impute == "median":
            fills[self.numeric] = [ranked.median(j) for j in self.numeric]
        fills[self.places.one_hot] = MISSING_CODE
        return fills

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        imputes = self.prepare.impute != "none"
        if not (imputes or self.places.one_hot):
            return None
        codes: list[list[float]] = [[] for _ in range(self.raw.n_features)]
        names: list[list[str]] = [[] for _ in codes]
        for j, tally in self.census.categories.items():
            name = self.source.feature_names[j] if self.source.feature_names else ""
            found = names_of(tally.codes, tally.first_rows, self.raw.dataset.categories.get(name))
            named = zip(tally.codes.tolist(), found, strict=True)
            pairs = sorted(named, key=_reading_order)
            codes[j] = [code for code, _ in pairs]
            names[j] = [MISSING_NAME if code == MISSING_CODE else name for code, name in pairs]
        return Encoding(self.fills if imputes else None, codes, names)

    @property
    def origins(self) -> Array:
        """For each encoded column, the input's that it comes from."""
        return self.encoding.origins if self.encoding else np.arange(self.raw.n_features)

    def _warn_of_negatives(self) -> None:
        for j in self.places.log:
            if (least := self.census.least[j]) < 0:
                self.raw.listener.warning(
                    f"{column_called(self.source, j)} has negative values, down to {least:g}. "
                    "Under log they become -log(1 - x). If they stand for gaps, set `nodata`."
                )

    def _logged(self, view: Points, numbers: Array, indicators: Array | float) -> Array:
        """Rows of the view, from values in the input's columns and in those of the categories."""
        is_indicator = np.isin(self.origins, self.places.one_hot)
        rows = np.where(is_indicator, indicators, numbers[:, self.origins])
        return apply_transforms(view.transforms[len(view.encoded.transforms) :], rows, view.backend)

    def _scaling(self, view: Points) -> Scaling | None:
        """The column weights are part of it."""
        width = view.n_features
        if self.scale == "none" and not self.places.weights:
            return None
        scaling = Scaling(np.zeros(width), np.ones(width))
        if self.scale != "none":
            is_robust = self.scale == "robust"
            scaling = robust_scaling(self._quartiles(view)) if is_robust else fit_scaling(view)
        least = _LEAST_CATEGORY_SCALE * np.isin(self.origins, self.places.one_hot)
        weights = [self.places.weights.get(j, 1.0) for j in self.origins]
        return Scaling(scaling.mean, np.maximum(scaling.scale, least) / weights)

    def _quartiles(self, view: Points) -> Array:
        """The logarithm keeps the order, so it is applied to the values beside each quartile."""
        census, ranked = self._first_read
        places = np.array(neighbours(census.n_rows, QUARTILES))
        numbers = np.zeros((len(places), self.raw.n_features))
        for j in self.numeric:
            numbers[:, j] = ranked.beside_quartiles(j, self.fills[j])
        n_ones = np.zeros(view.n_features)
        for j, tally in census.categories.items():
            assert self.encoding
            order = np.searchsorted(tally.codes, self.encoding.codes[j])
            n_ones[self.origins == j] = tally.counts[order]
        values = self._logged(view, numbers, places[:, None] >= census.n_rows - n_ones)
        return interpolated(values, census.n_rows, QUARTILES)

    def _outer_products(self, view: Points) -> SumOuterProducts:
        """About a point that the census gives, so that they need not wait for the mean."""
        if (self.prepare.pca or 0) > view.n_features:
            raise too_many_components(self.prepare, view.n_features)
        census = self.census
        numbers = np.array([census.least, census.means, census.most])
        least, middle, most = self._logged(view, numbers, np.array([[0], [0], [1]]))
        reach = np.maximum(most - middle, middle - least) * np.sqrt(census.heaviest)
        return SumOuterProducts(middle, np.frexp(reach)[1] + 1)


def _reading_order(category: tuple[float, str]) -> tuple[int, float, str]:
    """Numbers by size, then text, then the gap."""
    code, name = category
    if code == MISSING_CODE:
        return 2, 0, ""
    return (0, code, "") if name == f"{code:.15g}" else (1, 0, name)
