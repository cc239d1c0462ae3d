"""An AnnData that the caller holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kmeans_dask.data.annotated import unique_names
from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.frame_categories import in_arrow
from kmeans_dask.data.formats.h5ad import H5adFormat
from kmeans_dask.data.formats.matrices import open_matrix
from kmeans_dask.data.grids import picked_columns
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.request import Request
from kmeans_dask.errors import DataError
from kmeans_dask.locations import absolute


class _Observed(Column):
    """A column of `obs`. Arrow keeps whole numbers whole beside a gap, which NumPy does not."""

    origin = "the AnnData"

    def __init__(self, name: str, values: Any) -> None:
        from kmeans_dask.data.tables.cells import plain

        self.name, self.shape, self._cells = name, values.shape, plain(in_arrow(values))

    def reader(self) -> Callable[[slice], Any]:
        return self._cells.__getitem__


class _Observations(Members):
    own_ids = "id"

    def __init__(self, table: Any) -> None:
        super().__init__(_Observed.origin)
        self._table = table

    def column(self, name: str) -> Column:
        name = name.removeprefix("obs/")
        if name not in self._table and name != self.own_ids:
            raise DataError(f"X.obs has no column {name!r}. It has {list(self._table)[:50]}.")
        return _Observed(name, self._table.get(name, self._table.index.to_series()))


class AnnDataFormat(Format):
    has_members = True
    settings = frozenset({"array", "id_column", "nodata"})

    def recognises(self, data: Any) -> bool:
        return is_instance(data, "anndata", "AnnData")

    def open(self, data: Any, request: Request) -> Opened:
        path = (request.array or "X").strip("/")
        known = ["X", *["raw/X"] * (data.raw is not None)]
        known += [
            f"{group}/{name}" for group in ("layers", "obsm") for name in getattr(data, group)
        ]
        is_stored = data.isbacked and path in ("X", "raw/X")
        if path not in known or (not is_stored and _matrix_of(data, path) is None):
            raise DataError(f"The AnnData has no {path}. Name one of {known} with `array`.")
        return Opened(_rows_of(data, path, request), _Observations(data.obs))


def _rows_of(data: Any, path: str, request: Request) -> Any:
    """Of a backed AnnData, only the matrix is in the file. The caller may have edited the rest."""
    if path.startswith("obsm/"):
        return open_matrix(_matrix_of(data, path), request)
    variables = unique_names((data.raw if path == "raw/X" else data).var_names)
    if data.isbacked and path in ("X", "raw/X"):
        if data.is_view:
            raise DataError("X is a view of a backed AnnData. Pass its `.to_memory()`.")
        manifest = Manifest.of_paths(absolute(data.filename), "h5ad", [absolute(data.filename)])
        return H5adFormat().members(manifest, request).rows(path, variables)
    matrix, (taken, names) = _matrix_of(data, path), picked_columns(variables, request, "X")
    rows = open_matrix(
        matrix if taken is None else matrix[:, taken], replace(request, columns=None)
    )
    rows.feature_names = names
    return rows


def _matrix_of(data: Any, path: str) -> Any:
    group, _, name = path.partition("/")
    return (data.raw if name else data).X if group in ("X", "raw") else getattr(data, group)[name]
