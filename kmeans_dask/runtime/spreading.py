"""Work that needs no input's executor, on Dask's current scheduler."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.formats.memory import MemorySource
from kmeans_dask.runtime.executors import executor_for


def on_workers(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, with the executor's checks of versions, and its limits on waiting."""
    with executor_for(Dataset({"rows": MemorySource(np.zeros((1, 1)), "no input")}, 1)) as executor:
        yield from executor.map(function, items)
