"""AnnData's layout, which is the same in Zarr and in HDF5: matrices, and tables beside them.

AnnData's HDF5 files, through h5py.
"""

import contextlib
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError
from kmeans_dask.io.cf import Coordinate, without_nodata
from kmeans_dask.io.columns import ArrayColumn, Column, ColumnLookup
from kmeans_dask.io.formats.base import FileFormat, Opened
from kmeans_dask.io.formats.sparse import SparseSource
from kmeans_dask.io.grids import ArrayReader, column_source, source_of
from kmeans_dask.io.manifest import StoredFile, library
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, check_numbers

_SPARSE_PARTS = ("data", "indices", "indptr")


class Hierarchy(ColumnLookup):
    """Groups and arrays, by their paths. Those of an AnnData's `obs` also go by their names."""

    def __init__(self, origin: str, options: ReadOptions) -> None:
        super().__init__(origin)
        self.options = options
        self.is_anndata = (self.attributes("") or {}).get("encoding-type") == "anndata"
        if index := (self.attributes("obs") or {}).get("_index"):
            self.is_anndata, self.own_ids = True, f"obs/{index}"

    @abstractmethod
    def attributes(self, path: str) -> dict[str, Any] | None:
        """None if nothing is there."""

    @abstractmethod
    def array(self, path: str) -> Coordinate:
        """With values of any type. It raises if there is none."""

    @abstractmethod
    def layer(self, path: str, options: ReadOptions) -> ArrayReader: ...

    def is_sparse(self, path: str) -> bool:
        return self.attributes(f"{path}/indptr".lstrip("/")) is not None

    def rows(self, path: str, names: tuple[str, ...] | None = None) -> Source:
        """`names` take the place of the stored names of the variables."""
        path = path.strip("/")
        names = names or self._variable_names(path)
        if self._encoding_of(path) == "dataframe":
            raise DataError(f"{path} in {self.origin} is a table. Store it as an array of numbers.")
        if not self.is_sparse(path):
            return source_of(self.layer(path, self.options), self.options, names)
        name = f"{self.origin}/{path}".rstrip("/")
        attributes = self.attributes(path) or {}
        form = attributes.get("encoding-type") or attributes.get("h5sparse_format") or ""
        shape = attributes.get("shape", attributes.get("h5sparse_shape"))
        if form[:3] not in ("csr", "csc") or shape is None:
            raise DataError(
                f"{name} is a sparse matrix, but lacks AnnData's attributes `encoding-type` and "
                "`shape`. Write it with anndata, or name another with `array`."
            )
        own = self.options.for_companion()
        layers: Any = tuple(self.layer(f"{path}/{part}".lstrip("/"), own) for part in _SPARSE_PARTS)
        by_column = form.startswith("csc")
        return SparseSource(name, layers, tuple(map(int, shape)), by_column, self.options, names)

    def _variable_names(self, path: str) -> tuple[str, ...] | None:
        table = {"X": "var", "layers": "var", "raw": "raw/var"}.get(path.partition("/")[0])
        if not table or not (index := (self.attributes(table) or {}).get("_index")):
            return None
        return unique_names(_whole(self._decoded(f"{table}/{index}")).cast("string").to_pylist())

    def _path_of(self, name: str) -> str:
        is_observed = self.is_anndata and self.attributes(f"obs/{name}") is not None
        return f"obs/{name}" if is_observed else name

    def column(self, name: str) -> Column:
        column = self._decoded(path := self._path_of(name))
        column.name = "id" if path in ("obs/_index", "obs/index") else name.removeprefix("obs/")
        return column

    def _decoded(self, path: str) -> Column:
        if (kind := self._encoding_of(path)) == "categorical":
            categories = _whole(self._decoded(f"{path}/categories"))
            return _Coded(self._decoded(f"{path}/codes"), categories)
        if kind.startswith("nullable"):
            return _Nullable(self._decoded(f"{path}/values"), self._decoded(f"{path}/mask"))
        if "categories" in (self.attributes(path) or {}):
            raise DataError(
                f"{path} in {self.origin} holds categories as anndata did before 0.8. Read and "
                "write the file with a newer anndata."
            )
        return ArrayColumn(path, self.origin, self.array(path))

    def _encoding_of(self, path: str) -> str:
        return str((self.attributes(path) or {}).get("encoding-type"))

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        path = self._path_of(name)
        is_coded = self._encoding_of(path).startswith(("categorical", "nullable", "string"))
        if is_coded:
            return super().numbers(name, role, shape)
        return column_source(self.layer(path, self.options.for_companion()), shape)


def unique_names(names: Iterable[str]) -> tuple[str, ...]:
    """Gene symbols repeat. As in anndata, the second gets -1 after it."""
    found: dict[str, None] = {}
    repeats = Counter[str]()
    for first in names:
        name = first
        while name in found:
            repeats[first] += 1
            name = f"{first}-{repeats[first]}"
        found[name] = None
    return tuple(found)


def _whole(column: Column) -> Any:
    return column.reader()(slice(0, column.shape[0]))


class _Coded(Column):
    def __init__(self, codes: Column, categories: Any) -> None:
        self.name, self.origin, self.shape = codes.name, codes.origin, codes.shape
        self._codes = codes
        self._categories = categories

    def reader(self) -> Callable[[slice], Any]:
        import pyarrow.compute as pc

        read_codes = self._codes.reader()

        def read(rows: slice) -> Any:
            codes = read_codes(rows)
            return self._categories.take(pc.if_else(pc.less(codes, 0), None, codes))

        return read


class _Nullable(Column):
    def __init__(self, values: Column, mask: Column) -> None:
        self.name, self.origin, self.shape = values.name, values.origin, values.shape
        self._values = values
        self._mask = mask

    def reader(self) -> Callable[[slice], Any]:
        import pyarrow.compute as pc

        read_mask, read_values = self._mask.reader(), self._values.reader()
        return lambda rows: pc.if_else(read_mask(rows), None, read_values(rows))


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


class _Dataset(ArrayReader, Coordinate):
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
    def __init__(self, file: StoredFile, options: ReadOptions) -> None:
        self._file = file
        super().__init__(file.name, options)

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

    def layer(self, path: str, options: ReadOptions) -> ArrayReader:
        layer = _Dataset(self._file, path, options.nodata)
        check_numbers(layer.dtype, layer.name)
        return layer


class H5adFormat(FileFormat):
    name = endings = "h5ad"
    side_endings = (".json",)
    settings = FileFormat.settings | {"array", "id_column"}

    def members(self, data: Any, options: ReadOptions) -> _Hdf5:
        file = self.one_file(data, "an AnnData file", options)
        return _Hdf5(file, options)

    def open(self, data: Any, options: ReadOptions) -> Opened:
        hierarchy = self.members(data, options)
        return Opened(hierarchy.rows(options.array or "X"), hierarchy)
