"""Fitting the steps of `Prepare` and the scaling among them, in three reads at most.

The first takes a census, the second finds medians and quartiles, and the third the moments and the
covariance. Whatever else a step needs follows from those by arithmetic.
"""

import functools

import numpy as np

from kmeans_dask.algorithms.profile import Profiling
from kmeans_dask.algorithms.ranks import first_survey
from kmeans_dask.data.categories import names_of
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.features.census import Census, TakeCensus
from kmeans_dask.features.components import fit_components
from kmeans_dask.features.prepare import Places, Prepare, column_called, too_many_components
from kmeans_dask.features.quantiles import QUARTILES, Ranked, interpolated, neighbours
from kmeans_dask.features.scaling import fit_scaling, robust_scaling
from kmeans_dask.features.whitening import SumOuterProducts
from kmeans_dask.model.steps.encoding import GAP_CODE, GAP_NAME, Encoding
from kmeans_dask.model.steps.logarithm import Logarithm
from kmeans_dask.model.steps.scaling import Scaling
from kmeans_dask.runtime.steps import apply_steps
from kmeans_dask.runtime.view import View

#: The standard deviation of a category that one row in a thousand has. Divided by its own, a
#: category of one row would weigh as much as a whole column, and take a cluster for itself.
_LEAST_CATEGORY_SCALE = 0.0316


def prepared(raw: View, prepare: Prepare, scale: str) -> View:
    """The rows after those steps. The profile of the encoded rows is left expected."""
    return _Preparing(raw, prepare, scale).fit()


class _Preparing:
    def __init__(self, raw: View, prepare: Prepare, scale: str) -> None:
        self.raw = raw
        self.prepare = prepare
        self.scale = scale
        self.source = raw.dataset.rows
        self.places = Places.of(prepare, self.source)
        self.numeric = [j for j in range(raw.n_features) if j not in self.places.one_hot]

    def fit(self) -> View:
        view = self.raw.through(*filter(None, [self.encoding]))
        view.expect(Profiling.of(view))
        if self.places.log:
            self._warn_of_negatives()
            view = view.through(Logarithm(np.searchsorted(self.origins, self.places.log)))
        if scatter := self.prepare.pca and self._outer_products(view):
            view.expect(scatter)
        scaling = self._scaling(view)
        steps = [scaling] if scaling else []
        if not (scatter and self.prepare.pca):
            return view.through(*steps)
        moments, products = view.run_together(Profiling.of(view), scatter)
        offset = moments.weighted.mean - scatter.mean
        covariance = products / moments.weighted.weight - np.outer(offset, offset)
        components = fit_components(moments.weighted.mean, covariance, scaling, self.prepare.pca)
        return view.through(*steps, components)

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
        fills[self.places.one_hot] = GAP_CODE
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
            names[j] = [GAP_NAME if code == GAP_CODE else name for code, name in pairs]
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

    def _logged(self, view: View, numbers: Array, indicators: Array | float) -> Array:
        """Rows of the view, from values in the input's columns and in those of the categories."""
        is_indicator = np.isin(self.origins, self.places.one_hot)
        rows = np.where(is_indicator, indicators, numbers[:, self.origins])
        return apply_steps(view.steps[len(view.encoded.steps) :], rows, view.device)

    def _scaling(self, view: View) -> Scaling | None:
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

    def _quartiles(self, view: View) -> Array:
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

    def _outer_products(self, view: View) -> SumOuterProducts:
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
    if code == GAP_CODE:
        return 2, 0, ""
    return (0, code, "") if name == f"{code:.15g}" else (1, 0, name)
