"""The interface of a stored array, and several that follow one another as one."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinates
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class Layer(ABC):
    """One stored array. It must pickle without its values."""

    name: str
    shape: tuple[int, ...]
    unit: tuple[int, ...]  #: The shape of the smallest read.
    is_regular: bool = True  #: Whether reads begin at multiples of `unit`.
    dtype: np.dtype[Any]
    dims: tuple[str, ...] | None = None
    masked: bool = False
    decodes: bool = True  #: See `Source`, as for the next two.
    is_remote: bool = False
    lies_ready: bool = False

    @abstractmethod
    def read(self, selection: tuple[Any, ...]) -> Array:
        """A slice along each axis, or along one of them sorted indices.

        It raises unless what is stored is whole, and still has the shape and type above.
        """

    @abstractmethod
    def probe(self) -> None: ...

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        return None

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        return Coordinates()


class StackedLayer(Layer):
    """Along the first axis, which cannot hold the features."""

    def __init__(self, name: str, layers: Sequence[Layer]) -> None:
        first = layers[0]
        for layer in layers:
            if layer.shape[1:] != first.shape[1:] or not layer.shape:
                raise DataError(
                    f"{layer.name} has shape {layer.shape}, and {first.name} has {first.shape}. "
                    "Files of one input may differ only in their rows. Correct it, or leave it out."
                )
        self.name = name
        self._layers = layers
        self._starts = [0, *itertools.accumulate(layer.shape[0] for layer in layers)]
        self.shape = (self._starts[-1], *first.shape[1:])
        self.unit = first.unit
        self.dtype = np.result_type(*{layer.dtype for layer in layers})
        self.masked = any(layer.masked for layer in layers)
        self.is_remote = first.is_remote
        self.lies_ready = first.lies_ready

    def read(self, selection: tuple[Any, ...]) -> Array:
        at, stop = selection[0].start, selection[0].stop
        pieces = []
        while at < stop:
            number = bisect.bisect_right(self._starts, at) - 1
            first = self._starts[number]
            end = min(stop, self._starts[number + 1])
            own = (slice(at - first, end - first), *selection[1:])
            pieces.append(self._layers[number].read(own))
            at = end
        if len(pieces) > 1:
            return np.concatenate(pieces, dtype=self.dtype)
        return pieces[0].astype(self.dtype, copy=False)

    def probe(self) -> None:
        for layer in (self._layers[0], self._layers[-1]):
            layer.probe()
