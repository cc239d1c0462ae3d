"""Curates rows with a fitted model: marks those to remove, and samples evenly from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array, derive, uniforms
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.engine.row_results import PerRow, cells_of
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io.columns import Column
from kmeans_dask.model.assigners import Assigner, Labels
from kmeans_dask.solvers.sampling import LowestByGroup, RowsByGroup, ranks_within

#: A function that returns a mask of some of a chunk's rows.
Mask = Callable[[Chunk, Workspace], Array]


@dataclass(frozen=True, eq=False)
class Marks(PerRow):
    """A per-row result that is true for the rows of a mask, such as `excluded` or `sampled`."""

    mask: Mask
    dtype = np.bool_

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.mask(chunk, workspace)


def is_among(rows: Array, chunk: Chunk, workspace: Workspace) -> Array:
    """Return a mask of the chunk's rows whose numbers are in `rows`, which must be sorted."""
    indices = chunk.indices
    return rows.searchsorted(indices, "right") > rows.searchsorted(indices)


@dataclass(frozen=True, eq=False)
class CountRemoved(ChunkReduction[Array, Array]):
    """Counts the rows that each of some searches removes, and then those that any removes."""

    searches: Sequence[Mask]  #: Each is true for a row that it removes.

    def masks(self, chunk: Chunk, workspace: Workspace) -> Array:
        found = [search(chunk, workspace) for search in self.searches]
        return np.array([*found, np.any([np.zeros(len(chunk.rows), bool), *found], axis=0)])

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.masks(chunk, workspace).sum(axis=1)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(0)  # The results that it reads are smaller than the search's runs.


def sample_clusters(
    model: Clusterer, X: Any, n_rows: int = 10_000, random_state: Any = defaults.SEED
) -> Array:
    """Draw a random sample with equally many rows from each cluster.

    A cluster with too few rows gives all that it has, and the others make up for it. A tree model
    divides the sample evenly at each level. Rows of weight zero are never drawn. If `X` was opened
    with ids, the draws go by those, so that added rows change little of the sample.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows.
    n_rows : int, default=10000
        The size of the sample. If X has fewer rows, all are returned, with a warning.
    random_state : int, NumPy random generator or None, default=0
        The seed of the sample.

    Returns
    -------
    ndarray of int64
        The numbers of the sampled rows, in ascending order.

    Examples
    --------
    >>> from kmeans_dask import KMeans, sample_clusters
    >>> X = [[0.0]] * 97 + [[9.0]] * 3
    >>> sample_clusters(KMeans(2).fit(X), X, n_rows=6)[3:].tolist()
    [97, 98, 99]
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    size, seed = checks.whole("n_rows", n_rows), checks.seed_of(random_state)
    with points.through(*fitted.transforms) as features:
        points.plan(rescans=True)
        return even_sample(features, fitted.assigner, size, seed, CountRemoved([]))


def even_sample(
    points: Points, assigner: Assigner, size: int, seed: int, left_out: CountRemoved
) -> Array:
    """Return the sorted numbers of `size` rows, spread evenly over the clusters, from two scans.

    The rows that `left_out` counts and rows of weight zero are never drawn. If too few rows remain,
    all are returned, with a warning.
    """
    eligible = _CountEligible(assigner, left_out)
    sizes = points.run(eligible)
    if sizes.sum() < size:
        points.listener.warning(
            f"A sample of {size:,} rows was asked for, but there are only {sizes.sum():,} to draw "
            "from. The sample holds all of them."
        )
    sizes_by_level = [sizes]
    for parents in assigner.parents[:0:-1]:
        sizes_by_level.insert(0, np.bincount(parents, sizes_by_level[0]).astype(np.int64))
    quotas = np.array([min(size, sizes.sum())])
    for depth, (parents, caps) in enumerate(zip(assigner.parents, sizes_by_level, strict=True)):
        quotas = _divide_evenly(quotas, parents, caps, derive(seed, "shares", depth))
    return points.run(_DrawQuotas(eligible, quotas, derive(seed, "even"), points.dataset.ids))


def _divide_evenly(totals: Array, parents: Array, caps: Array, seed: int) -> Array:
    """Divide each parent's total evenly among its children in a tree, and return their shares.

    Child i belongs to parent `parents[i]`, and gets at most `caps[i]`. The remainder goes to random
    children, one each.
    """

    def taken(limits: Array) -> Array:
        return np.bincount(parents, np.minimum(caps, limits[parents])).astype(np.int64)

    low, high = np.zeros_like(totals), totals.copy()
    # Bisect for the highest limit per child that stays within each total.
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = taken(middle) <= totals
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    quotas, remainders = np.minimum(caps, low[parents]), totals - taken(low)
    order = np.lexsort((uniforms(seed, np.arange(len(caps))), quotas == caps, parents))
    quotas[order[ranks_within(parents[order]) < remainders[parents[order]]]] += 1
    return quotas


@dataclass(frozen=True, eq=False)
class _CountEligible(ChunkReduction[Array, Array]):
    """Counts each cluster's rows that may be sampled: those with weight that are not left out."""

    assigner: Assigner
    left_out: CountRemoved

    def rows_of(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        """Return the positions and the labels of a chunk's rows that may be sampled."""
        positions = np.flatnonzero(chunk.weighted(~self.left_out.masks(chunk, workspace)[-1]))
        return positions, Labels(self.assigner).of(chunk, workspace)[positions]

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.bincount(self.rows_of(chunk, workspace)[1], minlength=self.assigner.n_clusters)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(8 * self.assigner.n_clusters)


@dataclass(eq=False)
class _DrawQuotas(LowestByGroup[Array]):
    """Draws `quotas[c]` random rows from each cluster c, and gives their sorted row numbers.

    Only the rows that `eligible` counts can be drawn.
    """

    eligible: _CountEligible
    quotas: Array
    seed: int
    ids: Column | None  #: If given, a row's random number derives from its id, and not its place.

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        positions, labels = self.eligible.rows_of(chunk, workspace)
        keys = _hashes(cells_of(self.ids, chunk, workspace)) if self.ids else chunk.indices
        return positions, labels, workspace.backend.uniforms(self.seed, keys[positions])

    def finish(self, partial: RowsByGroup) -> Array:
        return np.sort(partial.indices)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_bytes, n_rows = super().estimate_memory(workload).n_bytes, self.quotas.sum()
        return MemoryEstimate(n_bytes, f"A sample of {n_rows:,} rows", "ask for fewer rows")


def _hashes(ids: Any) -> Array:
    """Return a number for each id in an Arrow array, which is the same in every run."""
    import pandas as pd
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import plain

    if pa.types.is_integer((ids := plain(ids)).type) or pa.types.is_temporal(ids.type):
        ids = ids.cast(pa.string())  # A text table has the same ids as text.
    texts = np.array(ids.to_pylist(), object)
    return (pd.util.hash_array(texts, categorize=False) >> 1).astype(np.int64)
