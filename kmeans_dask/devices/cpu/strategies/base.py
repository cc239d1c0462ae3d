"""The interface of a strategy."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from kmeans_dask.devices.cpu.batch import Batch, begin, pack
from kmeans_dask.devices.cpu.compiler import merged
from kmeans_dask.devices.cpu.layout import Layout
from kmeans_dask.devices.cpu.packed import WORDS, Packed, aligned
from kmeans_dask.devices.cpu.rows import Rows
from kmeans_dask.exact.arrays import Array

#: The strategies, as compiled code names them.
LANES_OF_ROWS, HAMERLY, YINYANG, ELKAN = range(4)
NO_BOUNDS, NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)
_NO_GROUP_BOUNDS = np.empty((0, 0, 0), np.float32)


class Kept(NamedTuple):
    """The labels of one chunk's rows, and whatever makes the next search cheaper."""

    labels: Array
    bounds: Array = NO_BOUNDS  #: By row.
    group_bounds: Array = _NO_GROUP_BOUNDS  #: By batch, group and row.
    packed: Array = NO_TABLE  #: The first search fills it.


class Hints(NamedTuple):
    """What a strategy works out once for a set of centres."""

    by_centre: Array = NO_BOUNDS
    by_group: Array = NO_BOUNDS
    table: Array = NO_TABLE


class Strategy(ABC):
    code: ClassVar[int]
    #: Whether it has a use for packed rows from an earlier search.
    can_keep_rows = False

    @staticmethod
    @abstractmethod
    def row_bytes(layout: Layout) -> int:
        """Memory kept per row, without packed rows."""

    @classmethod
    def kept(cls, n_rows: int, layout: Layout, keeps_rows: bool) -> Kept:
        labels = np.full(n_rows, -1, np.int32)
        if not keeps_rows:
            return Kept(labels)
        return Kept(labels, packed=aligned((n_rows, WORDS + layout.filter.words), np.float32))

    @staticmethod
    def hints(book: Packed, drift: Array) -> Hints:
        """Each centre has moved at most `drift` since the last search."""
        return Hints()


@merged
def prepare(
    book: Packed, batch: Batch, rows: Rows, count: int, packed: Array, is_new: bool
) -> None:
    """Make the picked rows ready for a search. `is_new` says that `packed` does not hold them."""
    if is_new:
        pack(book, batch, rows, count, packed)
    begin(book, batch, count, packed)
