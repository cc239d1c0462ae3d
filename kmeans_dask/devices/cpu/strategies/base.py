"""The interface of a strategy."""

from abc import ABC, abstractmethod

import numpy as np

from kmeans_dask.devices.cpu.batch import Batch
from kmeans_dask.devices.cpu.codebook import Codebook, Packed
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


class Strategy(ABC):
    """The labels of one chunk's rows, and whatever makes the next search cheaper."""

    def __init__(self, n_rows: int, book: Packed) -> None:
        self.labels = np.full(n_rows, -1, np.int32)

    @staticmethod
    @abstractmethod
    def row_bytes(layout: Layout) -> int:
        """Memory kept per row."""

    @abstractmethod
    def assign(
        self,
        book: Codebook,
        batch: Batch,
        rows: Array,
        weights: Array,
        drift: Array,
        sums: ClusterSums,
    ) -> None:
        """Update `labels` and `sums`. Each centre has moved at most `drift` since the last call."""
