"""AnnData's HDF5 files, through h5py."""

import contextlib
import re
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


def _located(root: Any, path: str) -> tuple[Any, str | None]:
    """The node at a path, or None. Before anndata 0.7, a table's members were an array's fields."""
    path = re.sub("^raw/", "raw.", path) if "raw.X" in root else path
    table, _, field = path.partition("/")
    if not field or not _fields_of(root.get(table)):
        return root.get(path or "/"), None
    field, _, part = field.partition("/")
    if part == "categories":
        return root.get(f"uns/{field}_categories"), None
    is_there = field in _fields_of(root[table]) and part in ("", "codes")
    return (root[table], field) if is_there else (None, None)


def _fields_of(node: Any) -> tuple[str, ...]:
    return getattr(getattr(node, "dtype", None), "names", None) or ()


def _listing(root: Any) -> list[str]:
    groups = {name: root[name] for name in ("obsm", "layers", "obs") if name in root}
    members = {name: _fields_of(node) or list(node) for name, node in groups.items()}
    paths = [f"{group}/{name}" for group in members for name in members[group]]
    return ["X", *paths] if "X" in root else paths


class _Dataset(Layer, Coordinate):
    def __init__(self, file: StoredFile, path: str, nodata: float | None = None) -> None:
        self.name, self._file, self._path, self._nodata = f"{file.name}/{path}", file, path, nodata
        with _opened(file) as root:
            dataset, field = _located(root, path)
            if not hasattr(dataset, "shape"):
                known = _listing(root)[:50]
                raise DataError(f"{file.name} has no array {path!r}. Name one of {known}.")
            dtype = dataset.dtype[field] if field else dataset.dtype
            self.shape, self.dtype = (*dataset.shape, *dtype.shape), dtype.base
            self.unit = (*(dataset.chunks or (1,) * dataset.ndim), *dtype.shape)
        self.attributes = {}
        self.masked, self.is_remote = nodata is not None, file.is_remote
        self.dtype = np.result_type(self.dtype, np.float32) if self.masked else self.dtype

    def read(self, selection: tuple[Any, ...]) -> Array:
        with _opened(self._file) as root:
            dataset, field = _located(root, self._path)
            if field:
                values = dataset.fields(field)[selection[0]][(slice(None), *selection[1:])]
            else:
                values = dataset[selection]
        return without_nodata(values, self._nodata)

    def probe(self) -> None:
        with _opened(self._file):
            pass


class _Hdf5(Hierarchy):
    def __init__(self, file: StoredFile, request: Request) -> None:
        self._file = file
        super().__init__(file.name, request)

    def attributes(self, path: str) -> dict[str, Any] | None:
        with _opened(self._file) as root:
            node, field = _located(root, path)
            if field:
                is_coded = path.endswith(field) and f"uns/{field}_categories" in root
                return {"encoding-type": "categorical"} if is_coded else {}
            if fields := _fields_of(node):
                return {"_index": fields[0]}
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
        file = self.one_file(data, "an AnnData file", request)
        return _Hdf5(file, request)

    def open(self, data: Any, request: Request) -> Opened:
        hierarchy = self.members(data, request)
        return Opened(hierarchy.rows(request.array or "X"), hierarchy)
