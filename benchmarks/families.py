"""Seeded families of data sets for the adaptive kernel. Labels start at 1, and 0 is not scored.

Each member of a family has its own geometry, number of rows and number of features. The kernel was
developed on `DEVELOPMENT` alone, and `HELD_OUT` shows how well that carries over.
"""

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.awkward import Labelled, Random, overlapping
from benchmarks.contenders import Array

#: The rows and features of a family's members.
SIZES = ((200, 2), (1000, 2), (1000, 10), (5000, 3), (5000, 50), (30_000, 2), (1_000_000, 2))


def _joined(parts: list[Array]) -> Labelled:
    """Join clusters whose rows are complex numbers."""
    places, truth = np.concatenate(parts), np.repeat(np.arange(len(parts)), [*map(len, parts)])
    return np.column_stack([places.real, places.imag]), truth + 1


def _sizes(random: Random, n: int, k: int, ratio: float) -> Array:
    """Sizes that differ by up to the factor `ratio`."""
    weights = ratio ** random.random(k)
    return np.maximum((n * weights / weights.sum()).astype(int), 3)


def _noise(random: Random, n: int) -> Array:
    return random.normal(size=n) + 1j * random.normal(size=n)


def _arc(random: Random, n: int, radius: float, turns: float, width: float) -> Array:
    return radius * np.exp(2j * np.pi * turns * random.random(n)) + width * _noise(random, n)


def ring_around_groups(random: Random, n: int) -> Labelled:
    """A thin ring around small dense groups and arcs, with several times their rows."""
    k = random.integers(2, 5)
    places = 0.45 * np.exp(2j * np.pi * (np.arange(k) / k + random.random()))
    inner = [
        place + (_arc(random, m, 0.13, 0.5, 0.012) if i % 2 else 0.04 * _noise(random, m))
        for i, (place, m) in enumerate(zip(places, _sizes(random, n // 2, k, 2), strict=True))
    ]
    return _joined([_arc(random, n // 2, 1, 1, 0.02), *inner])


def unequal_rings(random: Random, n: int) -> Labelled:
    """Rings of unequal size and width around a disc."""
    sizes = np.sort(_sizes(random, n, random.integers(2, 4), 5))
    return _joined([_arc(random, m, i, 1, random.uniform(0.04, 0.11)) for i, m in enumerate(sizes)])


def touching_moons(random: Random, n: int) -> Labelled:
    (a, b), width = _sizes(random, n, 2, 2), random.uniform(0.08, 0.14)
    return _joined([_arc(random, a, 1, 0.5, width), 1 + 0.5j - _arc(random, b, 1, 0.5, width)])


def touching_waves(random: Random, n: int) -> Labelled:
    """Wavy bands that draw closer towards one end."""
    parts, width = [], random.uniform(0.04, 0.08)
    for i, m in enumerate(_sizes(random, n, random.integers(2, 4), 2)):
        x = random.uniform(0, 4, m)
        parts.append(x + 1j * (0.5 * np.sin(2 * x) + i * (1.1 - x / 6)) + width * _noise(random, m))
    return _joined(parts)


def parallel_bars(random: Random, n: int) -> Labelled:
    gap, length = random.uniform(5, 8), random.uniform(40, 70)
    sizes = _sizes(random, n, random.integers(2, 5), 1.5)
    return _joined(
        [length * random.random(m) + 1j * gap * i + _noise(random, m) for i, m in enumerate(sizes)]
    )


def slanted_gaussians(random: Random, n: int) -> Labelled:
    """Long Gaussians side by side, each at a slightly different angle."""
    parts, gap = [], random.uniform(5, 7)
    for i, m in enumerate(_sizes(random, n, random.integers(2, 5), 2)):
        long = random.uniform(5, 9) * random.normal(size=m) + 1j * random.normal(size=m)
        parts.append(long * np.exp(0.05j * random.normal()) + i * (1j * gap + random.normal()))
    return _joined(parts)


def _with_rare(random: Random, rows: Array, truth: Array, distance: float) -> Labelled:
    """Add a small round cluster of 1% of the rows, at a distance beyond the others' edge."""
    count, direction = max(len(rows) // 100, 4), np.exp(2j * np.pi * random.random())
    direction = np.array([direction.real, direction.imag])
    edge = rows[np.argsort(rows @ direction)[-1 - len(rows) // 500]]
    rare = edge + distance * (direction + 0.08 * random.normal(size=(count, 2)))
    return np.vstack([rows, rare]), np.append(truth, np.full(count, truth.max() + 1))


def rare_beside_blobs(random: Random, n: int) -> Labelled:
    return _with_rare(random, *overlapping(random, n, 2, random.integers(2, 5), 9), 4)


def rare_beside_squares(random: Random, n: int) -> Labelled:
    sizes = _sizes(random, n, random.integers(1, 4), 2)
    squares = [random.random(m) + 1j * random.random(m) + 1.5 * i for i, m in enumerate(sizes)]
    return _with_rare(random, *_joined(squares), 0.5)


def _with_outliers(random: Random, rows: Array, truth: Array) -> Labelled:
    """Add scattered rows, one in a hundred, in a box of three times the size."""
    shape = max(len(rows) // 100, 3), rows.shape[1]
    scattered = rows.mean(axis=0) + 1.5 * np.ptp(rows, axis=0) * random.uniform(-1, 1, shape)
    return np.vstack([rows, scattered]), np.pad(truth, (0, len(scattered)))


def blobs_and_outliers(random: Random, n: int) -> Labelled:
    return _with_outliers(random, *overlapping(random, n, 2, random.integers(2, 6), 4.5))


def rings_and_outliers(random: Random, n: int) -> Labelled:
    return _with_outliers(random, *unequal_rings(random, n))


def rounded_blobs(random: Random, n: int) -> Labelled:
    rows, truth = overlapping(random, n, 2, random.integers(2, 6), 4.5)
    return np.round(rows / (step := random.uniform(0.5, 1.2))) * step, truth


def repeated_moons(random: Random, n: int) -> Labelled:
    """Moons in which a few rows make up a third of all."""
    rows, truth = touching_moons(random, 2 * n // 3)
    which = np.append(
        np.arange(len(rows)), random.choice(random.integers(len(rows), size=20), n // 3)
    )
    return rows[which], truth[which]


Family = Callable[[Random, int], Labelled]
DEVELOPMENT: tuple[Family, ...] = (
    ring_around_groups, touching_moons, slanted_gaussians, rare_beside_blobs, rings_and_outliers,
    rounded_blobs,
)  # fmt: skip
HELD_OUT: tuple[Family, ...] = (
    unequal_rings, touching_waves, parallel_bars, rare_beside_squares, blobs_and_outliers,
    repeated_moons,
)  # fmt: skip


def member(family: Family, n_rows: int, n_features: int) -> Labelled:
    """Draw a set in a plane, which is turned at random among further features of slight noise."""
    name = zlib.crc32(family.__name__.encode())
    random = np.random.default_rng([name, n_rows, n_features])
    plane, truth = family(random, n_rows)
    distinct, copies = np.unique(plane, axis=0, return_inverse=True)  # Repeated rows stay equal.
    others = (
        random.normal(size=(len(distinct), n_features - 2)) * 0.03 * plane.std() / n_features**0.5
    )
    rotation = np.linalg.qr(random.normal(size=(n_features, n_features)))[0]
    order = random.permutation(len(plane))
    return (np.hstack([distinct, others]) @ rotation)[copies.ravel()][order], truth[order]


def members(family: Family) -> Iterator[Labelled]:
    for n_rows, n_features in SIZES:
        yield member(family, n_rows, n_features)
