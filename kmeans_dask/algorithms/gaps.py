"""Each column's share of gaps, which the steps that fill them in would hide."""

from dataclasses import dataclass

import numpy as np

from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.view import View


@dataclass(frozen=True)
class CountGaps(ChunkPass[Array, Array]):
    """By column, and then the rows themselves."""

    reusable = True

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.append(np.isnan(chunk.rows).sum(axis=0), len(chunk.rows))

    def merge(self, a: Array, b: Array) -> Array:
        return a + b

    def finish(self, partial: Array) -> Array:
        return partial

    def need(self, load: Load) -> Need:
        return Need(16 * load.n_features * load.threads)


def expect_gaps(view: View) -> None:
    if view.dataset.keep_gaps:
        view.raw.expect(CountGaps())


def gap_counts(view: View) -> Array | None:
    """None unless gaps are filled in."""
    return view.raw.run(CountGaps()) if view.dataset.keep_gaps else None


def gap_shares(view: View) -> Array | None:
    counts = gap_counts(view)
    return None if counts is None else counts[:-1] / counts[-1]
