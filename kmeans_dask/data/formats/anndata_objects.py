"""An AnnData that the caller holds."""

from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.data.annotated import unique_names
from kmeans_dask.data.array_columns import ArrayColumn
from kmeans_dask.data.coordinates import HeldCoordinate
from kmeans_dask.data.formats.base import Format, Opened, is_instance
from kmeans_dask.data.formats.h5ad import H5adFormat
from kmeans_dask.data.formats.matrices import open_matrix
from kmeans_dask.data.grids import picked_columns
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.request import Request
from kmeans_dask.errors import DataError


class _Observations(Members):
    own_ids = "id"

    def __init__(self, table: Any) -> None:
        super().__init__("the AnnData")
        self._table = table

    def column(self, name: str) -> Column:
        if name not in self._table and name != self.own_ids:
            raise DataError(f"X.obs has no column {name!r}. It has {list(self._table)[:50]}.")
        values = np.asarray(self._table.get(name, self._table.index))
        return ArrayColumn(name, self.origin, HeldCoordinate(("row",), values, {}))


class AnnDataFormat(Format):
    has_members = True
    settings = frozenset({"array", "id_column", "nodata"})

    def recognises(self, data: Any) -> bool:
        return is_instance(data, "anndata", "AnnData")

    def open(self, data: Any, request: Request) -> Opened:
        path = (request.array or "X").strip("/")
        if path in ("X", "raw/X") and data.isbacked:
            if data.is_view:
                raise DataError("X is a view of a backed AnnData. Pass its `.to_memory()`.")
            return H5adFormat().open(data.filename, request)
        known = ["X", *["raw/X"] * (data.raw is not None)]
        known += [
            f"{group}/{name}" for group in ("layers", "obsm") for name in getattr(data, group)
        ]
        if path not in known or (matrix := _matrix_of(data, path)) is None:
            raise DataError(f"The AnnData has no {path}. Name one of {known} with `array`.")
        if path.startswith("obsm/"):
            return Opened(open_matrix(matrix, request), _Observations(data.obs))
        index = (data.raw if path == "raw/X" else data).var_names
        taken, names = picked_columns(unique_names(index), request, "X")
        rows = open_matrix(
            matrix if taken is None else matrix[:, taken], replace(request, columns=None)
        )
        rows.feature_names = names
        return Opened(rows, _Observations(data.obs))


def _matrix_of(data: Any, path: str) -> Any:
    group, _, name = path.partition("/")
    return (data.raw if name else data).X if group in ("X", "raw") else getattr(data, group)[name]
