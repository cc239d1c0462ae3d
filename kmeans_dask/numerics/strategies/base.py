"""The interface of a strategy."""

from abc import ABC, abstractmethod

import numpy as np

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook, Packed
from kmeans_dask.numerics.layout import Layout
from kmeans_dask.numerics.search import Batch
from kmeans_dask.numerics.sums import Sums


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
        self, book: Codebook, batch: Batch, rows: Array, weights: Array, drift: Array, sums: Sums
    ) -> None:
        """Update `labels` and `sums`. Each centre has moved at most `drift` since the last call."""
