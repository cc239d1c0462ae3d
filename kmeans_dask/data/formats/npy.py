"""NumPy's .npy files, by memory map."""

import os
from typing import Any

import numpy as np

from kmeans_dask.data.fingerprints import fingerprint_files
from kmeans_dask.data.formats.base import Format, is_location
from kmeans_dask.data.grids import Layer, column_source, source_of
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations import Location, absolute, is_url


class NpyLayer(Layer):
    """Mapped anew for each read, so that pages already read do not count as our memory."""

    lies_ready = True

    def __init__(self, location: Location) -> None:
        self.name = absolute(location)
        if is_url(self.name):
            raise DataError(
                f"{self.name}: a .npy file must be on a file system. Copy it, or use Zarr."
            )
        mapped = self._mapped()
        self.shape = mapped.shape
        self.dtype = mapped.dtype
        self.unit = (1,) * mapped.ndim

    def _mapped(self) -> Array:
        try:
            return np.lib.format.open_memmap(self.name, mode="r")
        except FileNotFoundError as error:
            raise DataError(f"{self.name} does not exist. Check the path.") from error
        except (OSError, ValueError, EOFError) as error:
            raise DataError(
                f"Cannot open {self.name} as a .npy file of numbers: {error}"
            ) from error

    def _confirmed(self) -> Array:
        mapped = self._mapped()
        if (mapped.shape, mapped.dtype) != (self.shape, self.dtype):
            raise DataError(
                f"{self.name} held {self.dtype} of shape {self.shape} when it was opened, and now "
                f"holds {mapped.dtype} of shape {mapped.shape}. Open it again."
            )
        return mapped

    def read(self, selection: tuple[Any, ...]) -> Array:
        return np.array(self._confirmed()[selection])

    def probe(self) -> None:
        self._confirmed()

    def fingerprint(self, content: bool) -> str:
        return fingerprint_files([self.name], content)


class NpyFormat(Format):
    is_stored = True
    settings = frozenset({"feature_dim", "id_column"})

    def recognises(self, data: Any) -> bool:
        return is_location(data) and os.fspath(data).lower().endswith(".npy")

    def open(self, data: Any, request: Request) -> dict[str, Source]:
        for role in request.named:
            raise DataError(f"{data} is a single array. Give the {role} as a path of their own.")
        self.ids(data, request)  # It refuses an `id_column`, before any work is done.
        return {"rows": source_of(NpyLayer(data), request)}

    def open_column(self, data: Any, role: str, shape: tuple[int, ...], request: Request) -> Source:
        return column_source(NpyLayer(data), shape)
