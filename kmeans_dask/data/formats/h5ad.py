"""AnnData's HDF5 files, through h5py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.data.annotated import Hierarchy
from kmeans_dask.data.coordinates import Coordinate
from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.packing import without_nodata
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import check_numbers
from kmeans_dask.data.stored_files import StoredFile, library
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


@contextlib.contextmanager
def _opened(file: StoredFile) -> Iterator[Any]:
    """For one read, so that no lock or stale handle outlives it."""
    h5py = library("h5py", "anndata", file.name)
    with file.for_library() as source, h5py.File(source, "r") as root:
        yield root


class _Dataset(Layer, Coordinate):
    def __init__(self, file: StoredFile, path: str, nodata: float | None = None) -> None:
        self.name, self._file, self._path, self._nodata = f"{file.name}/{path}", file, path, nodata
        with _opened(file) as root:
            if not hasattr(dataset := root.get(path), "shape"):
                groups = [g for g in ("obsm", "layers", "obs") if hasattr(root.get(g), "keys")]
                known = ["X"] * ("X" in root) + [f"{g}/{name}" for g in groups for name in root[g]]
                raise DataError(f"{file.name} has no array {path!r}. Name one of {known[:50]}.")
            self.shape, self.dtype = dataset.shape, dataset.dtype
            self.unit = dataset.chunks or (1,) * dataset.ndim
        self.attributes = {}
        self.masked, self.is_remote = nodata is not None, file.is_remote
        self.dtype = np.result_type(self.dtype, np.float32) if self.masked else self.dtype

    def read(self, selection: tuple[Any, ...]) -> Array:
        with _opened(self._file) as root:
            return without_nodata(root[self._path][selection], self._nodata)

    def probe(self) -> None:
        with _opened(self._file):
            pass

    def fingerprint(self, content: bool) -> str:
        return self._file.fingerprint(content)


class _Hdf5(Hierarchy):
    def __init__(self, file: StoredFile, request: Request) -> None:
        self._file = file
        super().__init__(file.name, request)

    def attributes(self, path: str) -> dict[str, Any] | None:
        with _opened(self._file) as root:
            node = root.get(path or "/")
            return None if node is None else dict(node.attrs)

    def array(self, path: str) -> Coordinate:
        return _Dataset(self._file, path)

    def layer(self, path: str, request: Request) -> Layer:
        layer = _Dataset(self._file, path, request.nodata)
        check_numbers(layer.dtype, layer.name)
        return layer


class H5adFormat(FileFormat):
    name = endings = "h5ad"
    settings = FileFormat.settings | {"array", "id_column"}

    def members(self, data: Any, request: Request) -> _Hdf5:
        file = StoredFile(self.one_file(data), "an AnnData file", request.trusts_marks)
        return _Hdf5(file, request)

    def open(self, data: Any, request: Request) -> Opened:
        hierarchy = self.members(data, request)
        return Opened(hierarchy.rows(request.array or "X"), hierarchy)
