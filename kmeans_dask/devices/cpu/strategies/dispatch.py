"""The one compiled way into the strategies, so that no later shape of data compiles again."""

from kmeans_dask.devices.cpu.batch import Batch
from kmeans_dask.devices.cpu.compiler import compiled
from kmeans_dask.devices.cpu.packed import Packed
from kmeans_dask.devices.cpu.rows import Rows
from kmeans_dask.devices.cpu.strategies.base import ELKAN, HAMERLY, YINYANG, Hints, Kept
from kmeans_dask.devices.cpu.strategies.elkan import label_by_elkan
from kmeans_dask.devices.cpu.strategies.hamerly import label_by_hamerly
from kmeans_dask.devices.cpu.strategies.lanes import label_in_lanes
from kmeans_dask.devices.cpu.strategies.yinyang import label_by_yinyang
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums


@compiled
def label_rows(
    strategy: int,
    book: Packed,
    batch: Batch,
    rows: Rows,
    weights: Array,
    kept: Kept,
    hints: Hints,
    sums: ClusterSums,
) -> None:
    """Update `kept` and `sums`."""
    if strategy == HAMERLY:
        label_by_hamerly(book, batch, rows, weights, kept, hints, sums)
    elif strategy == YINYANG:
        label_by_yinyang(book, batch, rows, weights, kept, hints, sums)
    elif strategy == ELKAN:
        label_by_elkan(book, batch, rows, weights, kept, hints, sums)
    else:
        label_in_lanes(book, batch, rows, weights, kept, hints, sums)
