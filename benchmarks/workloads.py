"""The speed workloads. Each gives float32 rows and k."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_sample_images

from benchmarks.embeddings import embeddings

Rows = NDArray[np.float32]


def photo_patches(n_rows: int, side: int) -> Rows:
    """Square colour patches from random places in scikit-learn's two sample photos."""
    photos = np.stack(load_sample_images().images)
    windows = np.lib.stride_tricks.sliding_window_view(photos, (side, side), axis=(1, 2))
    rng = np.random.default_rng(0)
    places = tuple(rng.integers(size, size=n_rows) for size in windows.shape[:3])
    return np.ascontiguousarray(windows[places].reshape(n_rows, -1), np.float32) / np.float32(255)


def gaussians(n_rows: int, n_features: int, n_centres: int, spread: float, seed: int = 0) -> Rows:
    """Unit Gaussians whose centres are drawn from N(0, spread²)."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, spread, (n_centres, n_features)).astype(np.float32)
    rows = rng.standard_normal((n_rows, n_features), np.float32)
    rows += centres[rng.integers(n_centres, size=n_rows)]
    return rows


def _counts(n_rows: int, n_features: int) -> Rows:
    rates = np.exp(gaussians(n_rows, n_features, 200, 1.0) / 2)
    return np.random.default_rng(0).poisson(rates).astype(np.float32)


WORKLOADS: dict[str, Callable[[], tuple[Rows, int]]] = {
    "pixels": lambda: (photo_patches(4_000_000, 1), 16),
    "table": lambda: (gaussians(1_000_000, 32, 128, 1.0), 64),
    "patches": lambda: (photo_patches(400_000, 6), 512),
    "embed": lambda: (gaussians(60_000, 768, 1024, 0.25), 512),
    "sentences": lambda: (embeddings("sentences"), 256),
    "wide": lambda: (gaussians(50_000, 1536, 300, 0.25), 100),
    "amounts": lambda: (np.exp(gaussians(1_500_000, 10, 60, 1.5) / 3), 40),
    "tokens": lambda: (embeddings("tokens")[:200_000, :128].copy(), 200),
    "counts": lambda: (_counts(600_000, 48), 128),
    "curves": lambda: (gaussians(150_000, 256, 20, 0.3).cumsum(axis=1), 64),
}
MANY_CENTRES: dict[str, Callable[[], tuple[Rows, int]]] = {
    "patches, k = 16,384": lambda: (photo_patches(100_000, 6), 16_384),
}


def _with_sentinel(value: float, rows: Rows) -> Rows:
    rows[np.random.default_rng(0).random(len(rows)) < 0.3, 0] = value
    return rows


def _softmax(rows: Rows) -> Rows:
    odds = np.exp(5 * (rows - rows.max(axis=1, keepdims=True)))
    return odds / odds.sum(axis=1, keepdims=True)


def _heavy_tails(rows: Rows) -> Rows:
    return rows + np.random.default_rng(0).standard_cauchy(rows.shape).astype(np.float32)


#: What each makes of clustered rows.
AWKWARD: dict[str, Callable[[Rows], Rows]] = {
    "30% of a column at -9999": functools.partial(_with_sentinel, -9999),
    "30% of a column at 10¹⁸": functools.partial(_with_sentinel, 1e18),
    "Sharp probabilities": _softmax,
    "Heavy tails": _heavy_tails,
    "500 distinct rows": lambda rows: rows[np.arange(len(rows)) % 500],
}


def starting_rows(rows: Rows, k: int) -> Rows:
    """k distinct rows, from which every contender starts."""
    rng = np.random.default_rng(1)
    distinct = np.unique(rows[rng.choice(len(rows), min(len(rows), 8 * k), replace=False)], axis=0)
    return distinct[rng.choice(len(distinct), k, replace=False)]
