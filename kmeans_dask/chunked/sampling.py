"""Picking rows in one pass. Every pick depends on the seed and the rows, never on the chunks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.parts import Visit
from kmeans_dask.chunked.points import Points
from kmeans_dask.chunked.profile import profile
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.draws import uniforms


class Picks(NamedTuple):
    """Rows in the order of their keys, and of their indices on a tie."""

    keys: Array
    indices: Array
    rows: Array
    weights: Array

    def take(self, which: Array | slice) -> "Picks":
        return Picks(*(values[which] for values in self))


def _lowest_of(count: int, *picks: Picks) -> Picks:
    every = Picks(*map(np.concatenate, zip(*picks, strict=True)))
    return every.take(np.lexsort((every.indices, every.keys))[:count])


def _lowest_in_part(key: Callable[[Chunk], Array], count: int, cap: float, chunks: Visit) -> Picks:
    found: list[Picks] = []
    for chunk in chunks:
        keys = key(chunk)
        places = np.flatnonzero(keys < cap)
        if len(places) > count:
            passed = keys[places]
            places = places[passed <= np.partition(passed, count - 1)[count - 1]]
        chosen = chunk.select(places)
        weights = chosen.weighted(np.ones(len(places)))
        found.append(Picks(keys[places], chosen.indices, chosen.rows, weights))
        if sum(len(picks.keys) for picks in found) > 2 * count:
            found = [_lowest_of(count, *found)]
            cap = np.nextafter(found[0].keys[-1], np.inf)
    return _lowest_of(count, *found)


def lowest(points: Points, key: Callable[[Chunk], Array], count: int, cap: float = np.inf) -> Picks:
    """The `count` rows with the lowest keys, or fewer if fewer have a key below `cap`."""
    return points.by_part(
        functools.partial(_lowest_in_part, key, count, cap), functools.partial(_lowest_of, count)
    )


def _priorities(seed: int, score: Callable[[Array], Array] | None, chunk: Chunk) -> Array:
    keys = uniforms(seed, chunk.indices)
    if score is None and not len(chunk.weights):
        return keys
    with np.errstate(divide="ignore", over="ignore"):
        return keys / (chunk.weighted(score(chunk.rows)) if score else chunk.weights)


def draw(
    points: Points,
    count: int,
    seed: int,
    score: Callable[[Array], Array] | None = None,
    least_total: float = 0.0,
) -> Picks:
    """Up to `count` rows, with chances in proportion to weight × score, and no row twice.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A row's key is a uniform number
    over its weight × score. With τ the first key left out, a row was picked with chance
    min(1, weight × score × τ), and its weight is divided by that, so weighted sums are unbiased.

    `least_total`, a lower bound on the total of weight × score, lets a task drop hopeless rows
    and not send them. It is known when there is no score.
    """
    found = profile(points)
    if score is None and found.weights is None:
        least_total = found.n_rows
    wanted = count + 1 + 8 * np.sqrt(count + 1) + 16
    cap = wanted / least_total if least_total and found.n_rows > count else np.inf
    picks = lowest(points, functools.partial(_priorities, seed, score), count + 1, cap)
    threshold = picks.keys[count] if len(picks.keys) > count else cap
    picks = picks.take(slice(count))
    chances = np.minimum(1, uniforms(seed, picks.indices) / picks.keys * threshold)
    return picks._replace(weights=picks.weights / chances)


def _among(wanted: Array, chunk: Chunk) -> Array:
    return np.where(np.isin(chunk.indices, wanted), 0.0, np.inf)


def gather(points: Points, indices: Array) -> Array:
    """The rows at `indices`, in that order."""
    picks = lowest(points, functools.partial(_among, indices), len(indices))
    return picks.rows[np.searchsorted(picks.indices, indices)]
