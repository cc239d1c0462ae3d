"""Sums over sparse rows. A zero adds nothing, so they have the bits of the dense rows' sums."""

import numpy as np

from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.sparse.costs import Compressed
from kmeans_dask.devices.cpu.sums import totals_by_label
from kmeans_dask.exact.arrays import Array, frozen
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.exact.functions import two_product
from kmeans_dask.exact.moments import Magnitudes, Moments
from kmeans_dask.exact.sparse import SparseRows
from kmeans_dask.exact.sums import ExactSum


def describe(rows: SparseRows, weights: Array) -> tuple[Moments, Magnitudes]:
    def by_column(terms: Array) -> ExactSum:
        return totals_by_label(terms, rows.columns, rows.n_features)

    values = rows.values
    if len(weights):
        first, first_error = two_product(rows.for_each_value(weights), values)
        second, second_error = two_product(first, values)
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            second_error += first_error * values
        firsts = by_column(first) + by_column(first_error)
    else:
        firsts, (second, second_error) = by_column(values), two_product(values, values)
    mass = ExactSum.of(weights if len(weights) else np.array([float(len(rows))]))
    magnitudes = Magnitudes(np.zeros(rows.n_features), np.full(rows.n_features, np.inf))
    _find_magnitudes(Compressed.of(rows), *magnitudes)
    return Moments(mass, firsts, by_column(second) + by_column(second_error)), magnitudes


@compiled
def _find_magnitudes(rows: Compressed, largest: Array, smallest: Array) -> None:
    for place in range(len(rows.values)):
        size, j = abs(rows.values[place]), rows.columns[place]
        largest[j] = max(largest[j], size)
        smallest[j] = min(smallest[j], size if size else np.inf)


def sample_sums(rows: SparseRows, weights: Array, labels: Array, n_labels: int) -> Array:
    cells = rows.for_each_value(labels.astype(np.int64) * rows.n_features) + rows.columns
    terms = rows.for_each_value(weights) * rows.values
    return np.bincount(cells, terms, n_labels * rows.n_features).reshape(n_labels, -1)


def move_rows(
    sums: ClusterSums, rows: SparseRows, weights: Array, sources: Array, targets: Array
) -> None:
    sources, targets = frozen(sources, np.int32), frozen(targets, np.int32)
    _move_rows(sums, Compressed.of(rows), frozen(weights), sources, targets)


@compiled
def _move_rows(
    sums: ClusterSums, rows: Compressed, weights: Array, sources: Array, targets: Array
) -> None:
    limbs, splitters = sums.limbs, sums.splitters
    for i in range(len(targets)):
        source, target, end = sources[i], targets[i], rows.starts[i + 1]
        weight = weights[i] if len(weights) else 1.0
        sums.counts[target] += 1
        if source >= 0:
            sums.counts[source] -= 1
        for place in range(rows.starts[i], end + 1):  # The weight follows as a value.
            j = np.int64(rows.columns[place]) if place < end else limbs.shape[2] - 1
            rest = weight * rows.values[place] if place < end else weight
            for limb in range(len(splitters)):
                part = (rest + splitters[limb, j]) - splitters[limb, j]
                rest -= part
                limbs[target, limb, j] += part
                if source >= 0:
                    limbs[source, limb, j] -= part
