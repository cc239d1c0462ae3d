"""Drawn rows with a known number of groups, on which to choose k. Noise is one group."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import pdist

from benchmarks.contenders import Array

Drawn = tuple[Array, int]


def _centres(rng: Generator, k: int, n_features: int, gap: float) -> Array:
    """The nearest two are `gap` apart. It takes the most even of many scatterings."""
    centres = max(rng.random((200, k, n_features)), key=lambda tried: pdist(tried).min())
    return centres * gap / pdist(centres).min()


def _around(rng: Generator, centres: Array, sizes: Any) -> Drawn:
    means = np.repeat(centres, sizes, axis=0)
    return means + rng.normal(size=means.shape), len(centres)


def _groups(rng: Generator, k: int, gap: float, sizes: Any) -> Drawn:
    return _around(rng, _centres(rng, k, rng.integers(2, 9), gap), sizes)


def _nested(rng: Generator) -> Drawn:
    d = rng.integers(2, 9)
    centres = np.vstack([top + _centres(rng, 3, d, 7) for top in _centres(rng, 3, d, 50)])
    return _around(rng, centres, 200)


def _with_flags(rng: Generator) -> Drawn:
    rows, k = _groups(rng, 4, 8, 400)
    return np.column_stack([rows.round(), rng.random((len(rows), 2)) < 0.4]), k


def _rings(rng: Generator) -> Drawn:
    k = int(rng.integers(2, 5))
    radii = rng.integers(1, k + 1, 1000 * k) + rng.normal(0, 0.08, 1000 * k)
    angles = rng.uniform(0, 2 * np.pi, len(radii))
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]), k


def _shape(rng: Generator) -> tuple[int, int]:
    return int(10 ** rng.uniform(2, 4)), int(10 ** rng.uniform(0, 2))


def _correlated(rng: Generator) -> Drawn:
    n_rows, d = _shape(rng)
    rows = rng.random((n_rows, d)) if rng.random() < 0.5 else rng.normal(size=(n_rows, d))
    return rows @ rng.normal(size=(d, d)) * rng.lognormal(size=d), 1


KINDS: dict[str, Callable[[Generator], Drawn]] = {
    "Nine groups in three": _nested,
    "Five groups of 50 to 5,000 rows": lambda rng: _groups(rng, 5, 9, [5000, 5000, 500, 50, 50]),
    "Four of 2,000 to 200,000": lambda rng: _groups(rng, 4, 9, [200_000, 20_000, 2000, 2000]),
    "Eight that touch, 4 deviations apart": lambda rng: _groups(rng, 8, 4, 300),
    "Four of 25 rows, 7 apart": lambda rng: _groups(rng, 4, 7, 25),
    "Four in whole numbers, with two 0/1 columns": _with_flags,
    "Two to four rings": _rings,
    "Uniform noise": lambda rng: (rng.random(_shape(rng)), 1),
    "Gaussian noise": lambda rng: (rng.normal(size=_shape(rng)), 1),
    "Either, stretched and correlated": _correlated,
    "Noise in whole numbers": lambda rng: (rng.poisson(2, (2000, rng.integers(2, 9))) * 1.0, 1),
}
