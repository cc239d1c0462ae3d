"""AnnData's layout of matrices and tables, which is the same in Zarr and HDF5, and .h5ad files."""

import contextlib
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError, did_you_mean
from kmeans_dask.io import cf, grids
from kmeans_dask.io.columns import ArrayColumn, Column, ColumnLookup
from kmeans_dask.io.formats.base import GROUP_SETTINGS, Format, Opened, has_ending
from kmeans_dask.io.formats.sparse import SparseSource
from kmeans_dask.io.manifest import Manifest, StoredFile, import_extra
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source, check_numbers


class Hierarchy(ColumnLookup):
    """A tree of groups and arrays in Zarr or HDF5, read as rows or as columns by their paths.

    It understands AnnData's sparse matrices and encoded columns. A column of an AnnData's `obs` can
    also be given by its bare name.
    """

    def __init__(self, origin: str, options: ReadOptions) -> None:
        super().__init__(origin)
        self.options = options
        self.is_anndata = (self.attributes("") or {}).get("encoding-type") == "anndata"
        if index := (self.attributes("obs") or {}).get("_index"):
            self.is_anndata, self.own_ids = True, f"obs/{index}"

    @abstractmethod
    def attributes(self, path: str) -> dict[str, Any] | None:
        """Return the attributes of the group or array at a path, or None if there is none."""

    @abstractmethod
    def array(self, path: str) -> cf.LazyArray:
        """Return the undecoded array of any type at a path, or raise if there is none."""

    @abstractmethod
    def array_reader(self, path: str, options: ReadOptions) -> grids.ArrayReader:
        """Return a reader of the numbers at a path, or raise if there are none."""

    def is_sparse(self, path: str) -> bool:
        """Return whether the group at a path holds a CSR or CSC matrix."""
        return self.attributes(f"{path}/indptr".lstrip("/")) is not None

    def rows(self, path: str, names: tuple[str, ...] | None = None) -> Source:
        """Return the matrix at a path as rows. `names` replace the stored names of its features."""
        path = path.strip("/")
        names = names or self._variable_names(path)
        if self._encoding_of(path) == "dataframe":
            raise DataError(f"{path} in {self.origin} is a table. Store it as an array of numbers.")
        if not self.is_sparse(path):
            return grids.source_of(self.array_reader(path, self.options), self.options, names)
        name = f"{self.origin}/{path}".rstrip("/")
        attributes = self.attributes(path) or {}
        form = attributes.get("encoding-type") or attributes.get("h5sparse_format") or ""
        shape = attributes.get("shape", attributes.get("h5sparse_shape"))
        if form[:3] not in ("csr", "csc") or shape is None:
            raise DataError(
                f"{name} is a sparse matrix, but lacks AnnData's attributes `encoding-type` and "
                "`shape`. Write it with anndata, or name another with `array`."
            )

        def open_array(part: str) -> grids.ArrayReader:
            return self.array_reader(f"{path}/{part}".lstrip("/"), self.options.for_companion())

        shape, by_column = tuple(map(int, shape)), form.startswith("csc")
        return SparseSource(name, open_array, shape, by_column, self.options, names)

    def _variable_names(self, path: str) -> tuple[str, ...] | None:
        """Return the `var_names` that belong to the matrix at a path, or None if none do."""
        table = {"X": "var", "layers": "var", "raw": "raw/var"}.get(path.partition("/")[0])
        if not table or not (index := (self.attributes(table) or {}).get("_index")):
            return None
        return unique_names(_whole(self._decoded(f"{table}/{index}")).cast("string").to_pylist())

    def _path_of(self, name: str) -> str:
        """Return a column's path: "obs/<name>" if an AnnData has that column, or else `name`."""
        is_observed = self.is_anndata and self.attributes(f"obs/{name}") is not None
        return f"obs/{name}" if is_observed else name

    def column(self, name: str) -> Column:
        column = self._decoded(path := self._path_of(name))
        column.name = "id" if path in ("obs/_index", "obs/index") else name.removeprefix("obs/")
        return column

    def _decoded(self, path: str) -> Column:
        """Return the column at a path, with AnnData's categorical or nullable encoding undone."""
        if (kind := self._encoding_of(path)) == "categorical":
            categories = _whole(self._decoded(f"{path}/categories"))
            return _EncodedColumn(self._decoded(f"{path}/codes"), categories=categories)
        if kind.startswith("nullable"):
            return _EncodedColumn(self._decoded(f"{path}/values"), self._decoded(f"{path}/mask"))
        if "categories" in (self.attributes(path) or {}):
            raise DataError(
                f"{path} in {self.origin} holds categories as anndata did before 0.8. Read and "
                "write the file with a newer anndata."
            )
        return ArrayColumn(path, self.origin, self.array(path))

    def _encoding_of(self, path: str) -> str:
        """Return AnnData's `encoding-type` of a path, or "None" if it has none."""
        return str((self.attributes(path) or {}).get("encoding-type"))

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        path = self._path_of(name)
        if self._encoding_of(path).startswith(("categorical", "nullable", "string")):
            return super().numbers(name, role, shape)
        return grids.column_source(self.array_reader(path, self.options.for_companion()), shape)


def unique_names(names: Iterable[str]) -> tuple[str, ...]:
    """Make repeated names unique as anndata does, by adding -1, -2 and so on.

    Gene symbols often repeat.
    """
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
    """Read all of a column as one Arrow array."""
    return column.reader()(slice(0, column.shape[0]))


class _EncodedColumn(Column):
    """A column that is stored as values with a `mask` of the missing ones, or as codes.

    A code is a position in the Arrow array `categories`. A negative code means a missing value.
    """

    def __init__(self, values: Column, mask: Column | None = None, categories: Any = None) -> None:
        self.name, self.origin, self.shape = values.name, values.origin, values.shape
        self._values, self._mask, self._categories = values, mask, categories

    def reader(self) -> Callable[[slice], Any]:
        import pyarrow.compute as pc

        read_values, read_mask = self._values.reader(), self._mask.reader() if self._mask else None

        def read(rows: slice) -> Any:
            values = read_values(rows)
            if read_mask:
                return pc.if_else(read_mask(rows), None, values)
            return self._categories.take(pc.if_else(pc.less(values, 0), None, values))

        return read


@contextlib.contextmanager
def _opened(file: StoredFile) -> Iterator[Any]:
    """Yield an HDF5 file's root group for one read, so that no lock or handle outlives the read."""
    h5py = import_extra("h5py", "anndata", file.name)
    with file.for_library() as source, h5py.File(source, "r") as root:
        yield root


def _located(root: Any, path: str) -> tuple[Any, str | None]:
    """Find a path in an open .h5ad file. Return the HDF5 node, or None, and a field name.

    Before anndata 0.7, the columns of a table were the fields of one structured array. For such a
    column, the result is that array and the field's name. Otherwise the field name is None.
    """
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
    """Return the field names of a structured HDF5 dataset, or () for any other node."""
    return getattr(getattr(node, "dtype", None), "names", None) or ()


def _listing(root: Any) -> list[str]:
    """Return the paths of an .h5ad file's matrices and `obs` columns, for a message."""
    groups = [group for group in ("obsm", "layers", "obs") if group in root]
    paths = [f"{group}/{n}" for group in groups for n in _fields_of(root[group]) or root[group]]
    return ["X", *paths] if "X" in root else paths


class _Dataset(grids.ArrayReader):
    """An HDF5 dataset, or one field of a structured one, read with NaN for `nodata`."""

    def __init__(self, file: StoredFile, path: str, nodata: float | None = None) -> None:
        self.name, self._file, self._path, self._nodata = f"{file.name}/{path}", file, path, nodata
        with _opened(file) as root:
            dataset, field = _located(root, path)
            if not hasattr(dataset, "shape"):
                hint = did_you_mean(path, _listing(root))
                raise DataError(f"{file.name} has no array {path!r}. {hint}")
            dtype = dataset.dtype[field] if field else dataset.dtype
            self.shape, self.dtype = (*dataset.shape, *dtype.shape), dtype.base
            self.unit = (*(dataset.chunks or (1,) * dataset.ndim), *dtype.shape)
        self.masked, self.is_remote = nodata is not None, file.is_remote
        self.dtype = np.result_type(self.dtype, np.float32) if self.masked else self.dtype

    def read(self, selection: tuple[Any, ...]) -> Array:
        with _opened(self._file) as root:
            dataset, field = _located(root, self._path)
            if field:
                values = dataset.fields(field)[selection[0]][(slice(None), *selection[1:])]
            else:
                values = dataset[selection]
        return cf.without_nodata(values, self._nodata)

    def probe(self) -> None:
        with _opened(self._file):
            pass


class H5adFile(Hierarchy):
    """The groups and arrays of an .h5ad file, also in the layout from before anndata 0.7."""

    def __init__(self, data: Manifest, options: ReadOptions) -> None:
        self._file = data.single_file("an AnnData file", options.trusts_marks)
        super().__init__(self._file.name, options)

    def attributes(self, path: str) -> dict[str, Any] | None:
        with _opened(self._file) as root:
            node, field = _located(root, path)
            if field:
                is_coded = path.endswith(field) and f"uns/{field}_categories" in root
                return {"encoding-type": "categorical"} if is_coded else {}
            if fields := _fields_of(node):
                return {"_index": fields[0]}
            return None if node is None else dict(node.attrs)

    def array(self, path: str) -> cf.LazyArray:
        return _Dataset(self._file, path)

    def array_reader(self, path: str, options: ReadOptions) -> grids.ArrayReader:
        array = _Dataset(self._file, path, options.nodata)
        check_numbers(array.dtype, array.name)
        return array


def _open(data: Manifest, options: ReadOptions) -> Opened:
    """Open an .h5ad file. Its rows are the matrix that `array` names, by default `X`."""
    hierarchy = H5adFile(data, options)
    return Opened(hierarchy.rows(options.array or "X"), hierarchy)


H5AD = Format("h5ad", has_ending("h5ad"), _open, GROUP_SETTINGS, open_columns=H5adFile)
