"""Mini-batch k-means (Sculley, 2010): each centre is the running mean of the rows it has met."""

import functools
from collections.abc import Iterator

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry, Passes
from kmeans_dask.algorithms.summary import summarise
from kmeans_dask.chunked.chunks import Chunk
from kmeans_dask.chunked.points import Points, add_each
from kmeans_dask.chunked.sampling import Picks, draw
from kmeans_dask.events import Descent
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.direct import all_costs
from kmeans_dask.numerics.draws import derive, uniforms
from kmeans_dask.numerics.layout import plan_layout
from kmeans_dask.numerics.portable import sums_by_label
from kmeans_dask.numerics.tally import nearest, weight_by_label
from kmeans_dask.numerics.vectors import LANES

_ROWS_PER_CLUSTER, _FEWEST_BATCHES, _MOST_VALUES = 512, 8, 2**25
#: A centre starts each round as if it had met this many rows, so one batch cannot throw it far.
_HEAD_START = 16
#: A round that lowers the held-out cost by less than this share is the last.
_LEAST_GAIN = 2e-3


def _totals(book: Codebook, chunk: Chunk | Picks) -> tuple[Array, Array]:
    labels, k = nearest(chunk.rows, book), len(book.centres)
    sums = sums_by_label(chunk.rows, chunk.weights, labels, k)
    return sums, weight_by_label(labels, chunk.weights, k)


def _blend(
    geometry: Geometry, centres: Array, masses: Array, sums: Array, gained: Array
) -> tuple[Array, Array]:
    masses = masses + gained
    pull = (sums - gained[:, None] * centres) / np.where(masses > 0, masses, 1)[:, None]
    return geometry.project(centres + pull, centres), masses


def minibatch(
    points: Points,
    geometry: Geometry,
    passes: Passes,
    descent: Descent,
    max_iter: int,
    least_shift: float,
    batch_size: int,
    seed: int,
) -> Iterator[Descent]:
    """Yield the descent after each round.

    A round draws its batches from all the rows in one pass, so their stored order cannot matter.
    It depends on the last round through the centres alone, so it can be resumed.
    """
    k, d = descent.centres.shape
    size = min(max(_ROWS_PER_CLUSTER * k, _FEWEST_BATCHES * batch_size), _MOST_VALUES // d)
    layout = plan_layout(descent.centres)
    while not descent.finished:
        sample = draw(points, max(size, 2 * batch_size), derive(seed, "round", descent.iteration))
        held = sample.take(slice(min(batch_size, len(sample.rows) // 2)))
        centres, prior = descent.centres, _HEAD_START * sample.weights.mean()
        masses = np.full(k, prior)
        for start in range(len(held.rows), len(sample.rows), batch_size):
            totals = _totals(
                Codebook(centres, layout), sample.take(slice(start, start + batch_size))
            )
            centres, masses = _blend(geometry, centres, masses, *totals)
        if (masses == prior).any():  # Only all the rows can tell a small cluster from an empty one.
            centres = passes.update(centres).centres
        before, after = (
            float((geometry.own_costs(Codebook(c, layout), held.rows) * held.weights).sum())
            for c in (descent.centres, centres)
        )
        shift = float(np.square(centres - descent.centres).sum())
        settled = shift <= least_shift or after >= before * (1 - _LEAST_GAIN)
        inertia = after * sample.weights.sum() / (held.weights.sum() or 1)
        descent = descent.advance(
            centres, inertia, shift, settled or descent.iteration + 1 >= max_iter
        )
        yield descent


def absorb(
    points: Points, geometry: Geometry, centres: Array, masses: Array, seed: int
) -> tuple[Array, Array]:
    """One step with all of `points` as the batch. `masses` is what each centre has met so far."""
    summary = summarise(points, geometry, len(centres), seed)
    centres, masses = _make_room(summary, geometry, centres.copy(), masses.copy(), seed)
    totals = points.map_reduce(functools.partial(_totals, Codebook(centres)), add_each)
    return _blend(geometry, centres, masses, *totals)


def _make_room(
    sample: Picks, geometry: Geometry, centres: Array, masses: Array, seed: int
) -> tuple[Array, Array]:
    """Merge two centres and free one for a new group, for as long as that clearly pays.

    Without it, a stream that is sorted by cluster would spend every centre on its first cluster.
    """
    for turn in range(len(centres) - 1):
        book = Codebook(centres)
        labels = nearest(sample.rows, book)
        costs = geometry.costs(book, sample.rows, labels) / geometry.cost_factor
        chances = costs * sample.weights / uniforms(derive(seed, turn), sample.indices)
        offers = sample.rows[np.argsort(-chances, kind="stable")[:LANES]]
        savings = np.maximum(costs[:, None] - all_costs(sample.rows, offers), 0)
        gains = (savings * sample.weights[:, None]).sum(axis=0)
        held = masses + weight_by_label(labels, sample.weights, len(centres)) + 1e-100
        losses = all_costs(centres, centres) / (1 / held + 1 / held[:, None])  # Ward's criterion.
        np.fill_diagonal(losses, np.inf)
        if gains.max() <= 2 * losses.min():
            break
        pair = np.array(np.unravel_index(losses.argmin(), losses.shape))
        stays, freed = pair[np.argsort(-held[pair], kind="stable")]
        merged = np.average(centres[pair], axis=0, weights=held[pair])[None]
        centres[stays] = geometry.project(merged, centres[stays, None])[0]
        centres[freed] = offers[gains.argmax()]
        masses[stays], masses[freed] = masses[pair].sum(), 0
    return centres, masses
