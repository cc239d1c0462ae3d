"""A quick look at stored rows, without a pass over them."""

import numpy as np

from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.source import BlockSizes, StoredSource, regions

_BLOCKS, _ROWS_PER_BLOCK = 8, 2048


def preview(source: StoredSource, sizes: BlockSizes) -> Array:
    """Evenly spaced rows of a few evenly spaced blocks, gaps and all."""
    blocks = regions(sizes)
    found = []
    for block in np.unique(np.linspace(0, len(blocks) - 1, _BLOCKS).astype(int)):
        rows = source.read(blocks[block])
        found.append(rows[:: -(-len(rows) // _ROWS_PER_BLOCK)].astype(float))
    return np.concatenate(found)
