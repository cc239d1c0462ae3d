"""Drawn sets of the kinds on which a kernel can lose to plain k-means. Labels start at 1."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.contenders import Array

Labelled = tuple[Array, Array]
Random = np.random.Generator


def overlapping(
    random: Random, n: int, d: int, k: int, gap: float, tails: float | None = None
) -> Labelled:
    """Round clusters of unit spread. `gap` is the median distance to the next centre.

    `tails` are the degrees of freedom of Student's t, in place of a Gaussian.
    """
    pool = random.uniform(size=(20 * k, d))
    centres = pool[:1]
    while len(centres) < k:
        distances = np.linalg.norm(pool[:, None] - centres, axis=2).min(axis=1)
        centres = np.vstack([centres, pool[distances.argmax()]])
    between = np.sort(np.linalg.norm(centres[:, None] - centres, axis=2))[:, 1]
    truth = random.integers(k, size=n)
    noise = random.normal(size=(n, d))
    if tails:
        noise /= np.sqrt(random.chisquare(tails, (n, 1)) / tails)
    return centres[truth] * gap / np.median(between) + noise, truth + 1


def rounded(random: Random, n: int, d: int, k: int, gap: float, step: float) -> Labelled:
    """Values on a coarse grid, so that rows repeat."""
    rows, truth = overlapping(random, n, d, k, gap)
    return np.round(rows / step) * step, truth


def flagged(random: Random, n: int, d: int, k: int, gap: float, flags: int) -> Labelled:
    """Further columns that are zero in all but one row in a hundred."""
    rows, truth = overlapping(random, n, d, k, gap)
    return np.hstack([rows, 7.0 * (random.random((n, flags)) < 0.01)]), truth


def copied(random: Random, n: int, d: int, k: int, gap: float, copies: int) -> Labelled:
    """Ten of the rows come many times."""
    rows, truth = overlapping(random, n, d, k, gap)
    which = np.concatenate([np.arange(n), np.repeat(np.arange(10), copies)])
    return rows[which], truth[which]


def with_strays(random: Random, draw: Callable[[Random], Labelled], clumps: int) -> Labelled:
    """Far clumps that each have one row in 250, and are not scored."""
    rows, truth = draw(random)
    directions = random.normal(size=(clumps, rows.shape[1]))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radius = np.sqrt(rows.var(axis=0).sum())
    strays = np.repeat(rows.mean(axis=0) + 4 * radius * directions, len(rows) // 250, axis=0)
    strays += random.normal(size=strays.shape) * radius / 30
    return np.vstack([rows, strays]), np.pad(truth, (0, len(strays)))


def rings(random: Random, n: int, k: int, noise: float) -> Labelled:
    truth, angles = random.integers(1, k + 1, size=n), random.uniform(0, 2 * np.pi, n)
    rows = truth[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return rows + random.normal(size=(n, 2)) * noise, truth


def arms(
    random: Random, n: int, k: int, width: float, along: str, fan: float = 1, wedge: bool = False
) -> Labelled:
    """Arms that leave the origin over the share `fan` of a turn. A `wedge` widens outwards."""
    truth = random.integers(k, size=n)
    radii = {
        "even": random.uniform(size=n),
        "fading": random.exponential(0.3, n),
        "humped": random.gamma(2, 0.2, n),
        "bell": np.abs(random.normal(0.5, 0.2, n)),
    }[along]
    across = random.normal(size=n) * width * (radii if wedge else 1)
    places = (radii + 1j * across) * np.exp(2j * np.pi * fan * truth / k)
    return np.column_stack([places.real, places.imag]), truth + 1


SETS: dict[str, Callable[[Random], Labelled]] = {
    "overlap, 2 columns, k=2": partial(overlapping, n=2000, d=2, k=2, gap=2.5),
    "overlap, 2 columns, k=7": partial(overlapping, n=3000, d=2, k=7, gap=3),
    "overlap, 3 columns, few rows": partial(overlapping, n=200, d=3, k=4, gap=3),
    "overlap, 8 columns": partial(overlapping, n=2000, d=8, k=5, gap=3),
    "overlap, 64 columns": partial(overlapping, n=2000, d=64, k=3, gap=3.5),
    "heavy tails, 2 columns": partial(overlapping, n=2000, d=2, k=3, gap=4, tails=3),
    "heavy tails, 10 columns": partial(overlapping, n=2000, d=10, k=4, gap=4, tails=4),
    "rounded, 2 columns": partial(rounded, n=3000, d=2, k=3, gap=3.5, step=1),
    "rounded, 5 columns": partial(rounded, n=3000, d=5, k=4, gap=3.5, step=2),
    "rare flags": partial(flagged, n=1500, d=6, k=4, gap=3, flags=3),
    "rare flags, 3 columns": partial(flagged, n=3000, d=3, k=6, gap=3.5, flags=5),
    "rare flags, 4 columns": partial(flagged, n=4000, d=4, k=5, gap=3.5, flags=6),
    "rare flags, 2 columns": partial(flagged, n=2000, d=2, k=3, gap=3, flags=8),
    "copied rows": partial(copied, n=1000, d=4, k=3, gap=3.5, copies=30),
    "blobs and strays": partial(
        with_strays, draw=partial(overlapping, n=2500, d=4, k=3, gap=3.5), clumps=3
    ),
    "rings and strays": partial(with_strays, draw=partial(rings, n=2500, k=2, noise=0.1), clumps=3),
    "4 even arms": partial(arms, n=2000, k=4, width=0.02, along="even"),
    "4 fading arms": partial(arms, n=2000, k=4, width=0.003, along="fading"),
    "4 fading wedges": partial(arms, n=2000, k=4, width=0.1, along="fading", wedge=True),
    "4 humped arms": partial(arms, n=2000, k=4, width=0.02, along="humped"),
    "3 bell arms in a fan": partial(arms, n=1500, k=3, width=0.02, along="bell", fan=0.3),
    "overlap, 1 column": partial(overlapping, n=1500, d=1, k=3, gap=3),
    "overlap, 2 columns, k=20": partial(overlapping, n=4000, d=2, k=20, gap=3.5),
    "overlap, 2 columns, few rows": partial(overlapping, n=150, d=2, k=3, gap=3),
    "overlap, 4 columns, many rows": partial(overlapping, n=10_000, d=4, k=3, gap=2),
    "overlap, 20 columns": partial(overlapping, n=600, d=20, k=6, gap=4),
    "overlap, 128 columns": partial(overlapping, n=2000, d=128, k=2, gap=3),
    "heavy tails, 5 columns": partial(overlapping, n=3000, d=5, k=6, gap=5, tails=2.5),
    "rounded, 3 columns": partial(rounded, n=5000, d=3, k=5, gap=4, step=1.5),
    "rounded, 9 columns": partial(rounded, n=700, d=9, k=2, gap=3, step=3),
    "rare flags, 7 columns": partial(flagged, n=2500, d=7, k=6, gap=3.5, flags=5),
    "copied rows, 2 columns": partial(copied, n=800, d=2, k=4, gap=3.5, copies=60),
    "blobs and strays, 12 columns": partial(
        with_strays, draw=partial(overlapping, n=4000, d=12, k=5, gap=4), clumps=6
    ),
    "3 rings and strays": partial(
        with_strays, draw=partial(rings, n=4000, k=3, noise=0.08), clumps=5
    ),
    "3 even wedges in a fan": partial(
        arms, n=1500, k=3, width=0.05, along="even", fan=0.4, wedge=True
    ),
    "6 fading arms": partial(arms, n=3000, k=6, width=0.005, along="fading"),
    "5 humped wedges": partial(arms, n=5000, k=5, width=0.08, along="humped", wedge=True),
    "8 bell arms": partial(arms, n=2400, k=8, width=0.015, along="bell"),
    "3 fading wedges": partial(arms, n=900, k=3, width=0.15, along="fading", wedge=True),
}
