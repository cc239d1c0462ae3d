"""Points that stand for files which have been labelled, and are not read again."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from kmeans_dask.analysis.incremental import shards
from kmeans_dask.analysis.incremental.recall import Memory, Recall, needs_rows
from kmeans_dask.analysis.incremental.shards import Layout
from kmeans_dask.analysis.sample import score_rows
from kmeans_dask.data.dataset import Dataset, most_chunk_rows
from kmeans_dask.data.source import BlockSizes, Region, StoredSource, regular_blocks
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.points import Points
from kmeans_dask.runtime.traffic import Traffic
from kmeans_dask.runtime.view import View


class Unread(StoredSource):
    def __init__(self, name: str, n_rows: int, n_features: int, layout: Layout) -> None:
        self.name = name
        self.shape = (n_rows,)
        self.n_features = n_features
        self.dtype = np.dtype(layout.dtype)
        self.feature_names = tuple(layout.feature_names) if layout.feature_names else None
        self.masked = layout.masked

    def block_sizes(self, rows: int) -> BlockSizes:
        """Only labels are cut by them, which have one value a row."""
        return regular_blocks(self.shape, (1,), most_chunk_rows(1))

    def read(self, region: Region) -> Array:
        raise needs_rows()

    def probe(self) -> None:
        """No worker reads it."""


class LabelledPoints(Points):
    """From `open_incrementally`. Of its `n_files`, it has read `n_files_read`."""

    n_files: int
    n_files_read: int

    def __init__(
        self, dataset: Dataset, listener: Listener, memory: Memory, traffic: Traffic
    ) -> None:
        super().__init__(dataset, listener)
        self._memory = memory
        self._traffic = traffic

    @property
    def has_enough_rows(self) -> bool:
        """For the scores' sample. Where most files have gone, the rest may have kept too few."""
        sample, cap = self._memory.kept
        wanted = score_rows(self._memory.model.n_clusters, self.n_features)
        return cap == math.inf or len(sample.keys) > wanted

    @contextlib.contextmanager
    def view(self) -> Iterator[View]:
        with Recall(self.dataset, self._memory) as executor:
            yield View(executor, self.listener)

    def traffic(self) -> Traffic:
        return self._traffic

    def forget_others(self) -> None:
        """Remove from the cache what it holds of other files, models and settings."""
        shards.remove_others(self._memory.folders[0].rpartition("/")[0], self._memory.folders)
