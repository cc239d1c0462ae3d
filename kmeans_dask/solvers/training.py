"""The rows that a fit finds its centres on: all of them, or a weighted sample of `sample_size`.

A sample that one process can hold is a coreset, and that process fits it. A larger one stays with
the partitions. Each of them picks its rows by the coreset's rule, and keeps them if it has room.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import frozen
from kmeans_dask.engine.chunks import Chunk
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points, open_sample
from kmeans_dask.engine.reductions import Accumulator, Reduction, Workspace
from kmeans_dask.model.assigners import Metric
from kmeans_dask.solvers import sample_sizes, sampling
from kmeans_dask.solvers.coreset import TOTAL_SENSITIVITY, Coreset, coreset_draw, draw_coreset
from kmeans_dask.solvers.statistics import CollectStatistics, column_statistics


class Training(NamedTuple):
    """A fit's whole input, and the rows that it finds its centres on."""

    input: Points
    points: Points  #: The sample, or the whole input.
    coreset: Coreset | None = None  #: If there is a sample, as much of it as one process holds.

    def coreset_of(self, metric: Metric, k: int, seed: int, size: int) -> Coreset:
        """Return a coreset of at least `size` rows if there are so many. It may take a scan."""
        points = self.input
        return self.coreset or draw_coreset(points, coreset_draw(points, metric, k, seed, size))


def held_rows(size: int, k: int, n_features: int) -> int:
    """Return the size of the coreset that goes with a sample of `size` rows."""
    if size * n_features <= sample_sizes.MOST_HELD_VALUES:
        return size
    return min(size, sample_sizes.search_rows(k, size, n_features))


@contextlib.contextmanager
def open_training(
    points: Points, metric: Metric, k: int, seed: int, size: int | None
) -> Iterator[Training]:
    """Yield the rows to find k centres on: a sample of about `size`, or all if that is None.

    Given a size, it runs the `coreset_draws` for `seed` on the raw rows.
    """
    if size is None:
        yield Training(points, points)
        return
    n_held = held_rows(size, k, points.n_features)
    reduction = coreset_draw(points, metric, k, seed, n_held)
    if n_held < size:
        large = _SampledPoints(points, replace(reduction, least_total=0), size)
        large.plan(CollectStatistics.of(large))
        yield Training(points, large, draw_coreset(points, reduction))
        return
    coreset = draw_coreset(points, reduction)
    sample, cache_bytes = coreset.sample(), points.executor.memory.cache
    with open_sample(sample.rows, sample.weights, k, points.backend, cache_bytes) as sampled:
        yield Training(points, sampled, coreset)


class _SampledPoints(Points):
    """The rows of some points whose keys in a draw are lowest: about `size`, with new weights."""

    def __init__(self, points: Points, draw: sampling.Draw, size: int) -> None:
        vars(self).update(vars(points))
        self.has_weights = True
        total = TOTAL_SENSITIVITY if draw.score else column_statistics(points).weighted.weight
        self._state_key = points.executor.new_state_key()
        self._on_sample = functools.partial(_OnSample, draw, size / total, self._state_key.hex)

    def plan(self, *reductions: Reduction[Any, Any], **options: bool) -> None:
        super().plan(*map(self._on_sample, reductions), **options)

    def run_together(self, *reductions: Reduction[Any, Any]) -> list[Any]:
        return super().run_together(*map(self._on_sample, reductions))


@dataclass(frozen=True, eq=False)
class _OnSample(Reduction[Any, Any]):
    """A reduction that gives another one only the rows whose key in `draw` is below a threshold."""

    draw: sampling.Draw
    threshold: float
    state: str  #: The key under which partitions keep those rows.
    inner: Reduction[Any, Any]

    @property
    def reusable(self) -> bool:  # type: ignore[override]
        return self.inner.reusable

    @property
    def key(self) -> Hashable:
        return self.state, type(self.inner), self.inner.key

    def start(self, workspace: Workspace) -> Accumulator[Any]:
        """Return an accumulator that reads no rows if the partition has kept its sample."""
        # The labels that other reductions share are those of whole chunks.
        inner = self.inner.start(own_workspace := replace(workspace, shared={}))
        kept = workspace.states.get(self.state, [])
        needs_rows, has_room = not kept, True

        def give(chunk: Chunk) -> None:
            inner.add(chunk)
            own_workspace.shared.clear()

        def add(chunk: Chunk) -> None:
            nonlocal kept, has_room
            keys = self.draw.keys(chunk, workspace)
            chosen = chunk.select(positions := np.flatnonzero(keys < self.threshold))
            chances = self.draw.probabilities(chosen.indices, keys[positions], self.threshold)
            chosen = replace(chosen, weights=frozen(chosen.weighted(1 / chances)), reference=None)
            give(chosen)
            n_bytes = chosen.rows.nbytes + 2 * chosen.weights.nbytes
            if has_room and (reservation := workspace.reserve(n_bytes)):
                kept.append((chosen, reservation))
            else:
                kept, has_room = [], False

        def result() -> Any:
            for chunk, _ in () if needs_rows else kept:
                give(chunk)
            if kept:
                workspace.states[self.state] = kept
            return inner.result()

        return Accumulator(add, result, needs_rows)

    def merge(self, a: Any, b: Any) -> Any:
        return self.inner.merge(a, b)

    def finish(self, partial: Any) -> Any:
        return self.inner.finish(partial)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return self.inner.estimate_memory(workload)
