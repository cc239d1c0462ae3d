"""A sample that is as even over the clusters as their sizes allow."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.algorithms.lowest import Entries, LowestByGroup, ranks_within
from kmeans_dask.analysis.curation.copies import Copies
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive, uniforms
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.results import Labels
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.per_row import PerRow
from kmeans_dask.runtime.view import View


def sample_clusters(
    model: Clusterer, X: Any, n_rows: int = 10_000, random_state: Any = defaults.SEED
) -> Array:
    """The sorted numbers of `n_rows` random rows, as many from each cluster as from any other.

    A cluster that is too small gives all that it has. A tree shares the rows evenly at each level.
    Rows that weigh nothing are left out.
    """
    fitted, points = model_of(model), open_like_fit(model, X)
    size, seed = checks.whole("n_rows", n_rows), checks.seed_of(random_state)
    with points.view() as raw:
        raw.executor.expect_rereads()
        return even_sample(
            raw.through(*fitted.steps), fitted.assigner, size, seed, Copies.joined([])
        )


def even_sample(view: View, assigner: Assigner, size: int, seed: int, left_out: Copies) -> Array:
    eligible = _Eligible(assigner, left_out)
    sizes = view.run(eligible)
    if sizes.sum() < size:
        view.listener.warning(
            f"A sample of {size:,} rows was asked for, but there are only {sizes.sum():,} to draw "
            "from. It holds them all."
        )
    levels = [sizes]
    for parents in assigner.parents[:0:-1]:
        levels.insert(0, np.bincount(parents, levels[0]).astype(np.int64))
    quotas = np.array([min(size, sizes.sum())])
    for depth, (parents, caps) in enumerate(zip(assigner.parents, levels, strict=True)):
        quotas = _even_shares(quotas, parents, caps, derive(seed, "shares", depth))
    return view.run(_Drawing(eligible, quotas, derive(seed, "even")))


def _even_shares(totals: Array, parents: Array, caps: Array, seed: int) -> Array:
    """Each parent's total, shared among its children. Chance decides who gets one more."""

    def taken(levels: Array) -> Array:
        return np.bincount(parents, np.minimum(caps, levels[parents])).astype(np.int64)

    low, high = np.zeros_like(totals), totals.copy()
    while (low < high).any():  # For each parent, the highest level that its total can fill.
        middle = (low + high + 1) // 2
        fits = taken(middle) <= totals
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    shares, left = np.minimum(caps, low[parents]), totals - taken(low)
    order = np.lexsort((uniforms(seed, np.arange(len(caps))), shares == caps, parents))
    ranks = ranks_within(parents[order])
    shares[order[ranks < left[parents[order]]]] += 1
    return shares


@dataclass(frozen=True, eq=False)
class _Eligible(ChunkPass[Array, Array]):
    """It counts each cluster's rows that may be drawn."""

    assigner: Assigner
    left_out: Copies

    def rows_of(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        is_original = self.left_out.originals_of(chunk.indices) < 0
        places = np.flatnonzero(chunk.weighted(is_original))
        return places, Labels(self.assigner).of(chunk, workspace)[places]

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.bincount(self.rows_of(chunk, workspace)[1], minlength=self.assigner.n_clusters)

    def merge(self, a: Array, b: Array) -> Array:
        return a + b

    def finish(self, partial: Array) -> Array:
        return partial

    def need(self, load: Load) -> Need:
        return Need(2 * self.left_out.rows.nbytes, "The list of duplicates", "lower the threshold")


class _Drawing(LowestByGroup[Array]):
    def __init__(self, eligible: _Eligible, quotas: Array, seed: int) -> None:
        self.eligible = eligible
        self.quotas = quotas
        self.seed = seed

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        places, labels = self.eligible.rows_of(chunk, workspace)
        return places, labels, workspace.device.uniforms(self.seed, chunk.indices_at(places))

    def finish(self, partial: Entries) -> Array:
        return np.sort(partial.indices)

    def need(self, load: Load) -> Need:
        purpose = f"A sample of {self.quotas.sum():,} rows"
        return Need(super().need(load).n_bytes, purpose, "ask for fewer rows")


@dataclass(frozen=True, eq=False)
class Sampled(PerRow):
    rows: Array  #: In order.
    dtype = np.bool_

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        indices = chunk.indices
        return np.searchsorted(self.rows, indices, "right") > np.searchsorted(self.rows, indices)
