"""The rows that are kept of each file, from which the whole input's sample is drawn.

A row's key derives from its place in the whole input, as in any draw, and each file keeps the rows
with the lowest. So the sample is that of a full run, unless a file has moved of which some rows
were not kept. It is then another uniform sample.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kmeans_dask.algorithms.sampling import LowestRows, Sample
from kmeans_dask.analysis.sample import score_rows
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import uniforms
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.passes import Workspace

#: Up to 32 MB, which is read again each night.
_MOST_ROWS, _MOST_VALUES = 2**17, 2**22


def kept_rows(k: int, n_features: int) -> int:
    """At least twice what scores take, so that half of the files may go."""
    return max(2 * score_rows(k, n_features), min(_MOST_ROWS, _MOST_VALUES // n_features))


class Kept(NamedTuple):
    sample: Sample  #: With the rows' own weights, and the places from which their keys derive.
    cap: float  #: It has every row with a key below this.

    def below(self, cap: float) -> "Kept":
        count = int(np.searchsorted(self.sample.keys, cap))
        return Kept(self.sample.take(slice(count)), min(cap, self.cap))

    def moved_by(self, n_rows: int, seed: int) -> "Kept":
        if not n_rows or self.cap < math.inf:
            return self
        indices = self.sample.indices + n_rows
        moved = self.sample._replace(
            keys=uniforms(seed, indices) / self.sample.weights, indices=indices
        )
        return Kept(moved.take(np.argsort(moved.keys, kind="stable")), self.cap)


class Pool:
    """The lowest rows of the files so far."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cap = math.inf
        self._files: list[Kept] = []

    def add(self, kept: Kept) -> Kept:
        """Returns those of its rows that count."""
        self.cap = min(self.cap, kept.cap)
        self._files = [own.below(self.cap) for own in (*self._files, kept)]
        keys = [own.sample.keys for own in self._files]
        if sum(map(len, keys)) > self.size:
            self.cap = float(np.partition(np.concatenate(keys), self.size)[self.size])
        return kept.below(self.cap)

    def joined(self) -> Kept:
        samples = [own.sample for own in self._files]
        every = Sample(*map(np.concatenate, zip(*samples, strict=True)))
        return Kept(every.take(np.lexsort((every.indices, every.keys))), math.inf).below(self.cap)


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawFromFile(LowestRows):
    count: int
    cap: float
    seed: int
    first_row: int  #: The file's, in the whole input.
    reusable = True

    def keys(self, chunk: Chunk, workspace: Workspace) -> Array:
        keys = workspace.device.uniforms(self.seed, chunk.indices + self.first_row)
        with np.errstate(divide="ignore", over="ignore"):
            return keys / chunk.weights if len(chunk.weights) else keys

    def kept(self, sample: Sample) -> Kept:
        placed = Kept(sample._replace(indices=sample.indices + self.first_row), self.cap)
        return placed.below(float(sample.keys[-1])) if len(sample.keys) == self.count else placed
