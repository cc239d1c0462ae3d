"""NumPy's .npy files, by memory map."""

import numpy as np

from kmeans_dask.errors import DataError
from kmeans_dask.locations import Location, absolute, is_url
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.grids import Layer
from kmeans_dask.storage.source import Region


class _Mapped:
    """Mapped anew for each read, so that pages already read do not count as our memory."""

    def __init__(self, path: str) -> None:
        mapped = np.lib.format.open_memmap(path, mode="r")
        self.path, self.shape, self.dtype = path, mapped.shape, mapped.dtype

    def __getitem__(self, region: Region) -> Array:
        return np.array(np.lib.format.open_memmap(self.path, mode="r")[region])


def npy_layer(location: Location) -> Layer:
    path = absolute(location)
    if is_url(path):
        raise DataError(f"{path}: a .npy file must be on a file system. Copy it, or use Zarr.")
    try:
        values = _Mapped(path)
    except FileNotFoundError as error:
        raise DataError(f"{path} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot open {path} as a .npy file of numbers: {error}") from error
    return Layer(values, path, (1,) * len(values.shape), path)
