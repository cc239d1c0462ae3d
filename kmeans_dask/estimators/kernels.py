"""The settings that `Nystroem` and `KernelKMeans` share."""

from typing import Any

import numpy as np

from kmeans_dask.chunked.chunks import through
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.sampling import Picks
from kmeans_dask.errors import SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.features.classical import Kernel, KernelMap, fit_map, typical_gamma
from kmeans_dask.features.landmarks import distinct, sample_for, spread_over
from kmeans_dask.numerics.arrays import Array


class KernelSettings:
    kernel: str
    n_components: Any
    gamma: Any
    degree: int
    coef0: float
    landmarks: Any

    def _check_kernel(self, kernels: tuple[str, ...]) -> None:
        checks.one_of("kernel", self.kernel, kernels)
        if self.n_components != "auto":
            checks.whole("n_components", self.n_components)
        if self.gamma != "auto" and checks.real("gamma", self.gamma) == 0:
            raise SettingError("gamma must be 'auto' or above zero.")
        checks.whole("degree", self.degree)
        checks.real("coef0", self.coef0)
        if isinstance(self.landmarks, str):
            checks.one_of("landmarks", self.landmarks, ("uniform", "kmeans"))

    def _sample_and_landmarks(
        self, points: Points, seed: int, most: int, least: int | None = None
    ) -> tuple[Picks, Array]:
        """A sample in the input's units, and landmarks in those of `points`.

        With `least`, the default is landmarks from k-means, and at most one for every two rows.
        """
        given = None
        if self.landmarks is not None and not isinstance(self.landmarks, str):
            given = checks.rows("landmarks", self.landmarks, None, points.source.n_features)
            most = len(given)
        elif self.n_components != "auto":
            most = self.n_components
        sample = sample_for(points.raw, most, seed)
        if given is not None:
            return sample, through(points.steps, given)
        rows, weights = distinct(sample, most)
        rows = through(points.steps, rows)
        if least and self.n_components == "auto":
            most = min(most, max(least, len(rows) // 2))
        if (self.landmarks or ("kmeans" if least else "uniform")) == "uniform":
            return sample, rows[:most].astype(np.float64)
        return sample, spread_over(rows, weights, most, seed)

    def _classical_map(self, landmarks: Array) -> KernelMap:
        gamma = typical_gamma(self.kernel, landmarks) if self.gamma == "auto" else self.gamma
        return fit_map(Kernel(self.kernel, float(gamma), self.degree, self.coef0, landmarks))
