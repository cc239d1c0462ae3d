"""Agreement with known labels, from a table of counts that adds over chunks."""

from collections import Counter

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.numerics.arrays import Array

#: Rows for each (cluster, known label).
Contingency = Counter[tuple[int, float]]
_MOST_PAIRS = 2**20


def count_pairs(labels: Array, reference: Array | None) -> Contingency:
    """Rows whose known label is NaN are left out."""
    if reference is None:
        return Counter()
    known = reference == reference
    classes, codes = np.unique(reference[known], return_inverse=True)
    cells, counts = np.unique(labels[known] * np.int64(len(classes)) + codes, return_counts=True)
    clusters, places = np.divmod(cells, max(len(classes), 1))
    keys = zip(clusters.tolist(), classes[places].tolist(), strict=True)
    return Counter(dict(zip(keys, counts.tolist(), strict=True)))


def merge_pairs(a: Contingency, b: Contingency) -> Contingency:
    if len(merged := a + b) > _MOST_PAIRS:
        raise DataError(
            f"The reference labels and the clusters form over {_MOST_PAIRS:,} different pairs. "
            "Name labels of classes as `reference`, and not ids or measurements."
        )
    return merged


def agreement(pairs: Contingency) -> dict[str, float]:
    """The adjusted Rand index, and mutual information over the mean of the two entropies."""
    margins = [Counter[float](), Counter[float]()]
    for key, count in pairs.items():
        for margin, value in zip(margins, key, strict=True):
            margin[value] += count
    n, tables = pairs.total(), [list(table.values()) for table in margins]
    tables.insert(0, list(pairs.values()))
    both, ours, theirs = (sum(c * (c - 1) for c in table) for table in tables)
    every = n * (n - 1)
    most = every * (ours + theirs) - 2 * ours * theirs
    joint, *apart = (-float(sum(c / n * np.log(c / n) for c in table)) for table in tables)
    return {
        "ari": 2 * (every * both - ours * theirs) / most if most else 1.0,
        "nmi": max(0.0, 2 - 2 * joint / sum(apart)) if sum(apart) else 1.0,
    }
