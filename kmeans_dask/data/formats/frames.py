"""What arrays and frames that the caller passes have in common, lazy or not."""

from typing import Any

from kmeans_dask.data.formats.base import is_instance
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import names_from
from kmeans_dask.errors import DataError


def select_features(data: Any, request: Request) -> tuple[Any, tuple[str, ...] | None]:
    """The requested columns, and their names if they have any."""
    is_xarray = is_instance(data, "xarray", "DataArray")
    if is_instance(data, "xarray", "Dataset") or (is_xarray and data.ndim > 2):
        raise DataError(
            "X is a raster or a cube. Write it with `to_zarr` and pass the path, or stack it into "
            "an array of (rows, features)."
        )
    names = tuple(getattr(data, "columns", ()))
    if is_xarray and data.ndim == 2:
        names = names_from(data[data.dims[1]].to_numpy()) or ()
    if not names or not all(isinstance(name, str) for name in names):
        return data, None
    if not request.columns:
        return data, names
    if absent := [name for name in request.columns if name not in names]:
        raise DataError(f"X lacks the columns {absent}. It has {list(names)}.")
    if is_xarray:
        return data[:, [names.index(name) for name in request.columns]], request.columns
    return data[list(request.columns)], request.columns


def as_column(values: Any, role: str) -> tuple[Any, str]:
    """One number per row as a matrix, and what messages call it."""
    name = "sample_weight" if role == "weights" else role
    if values.ndim != 1:
        raise DataError(f"{name} has shape {values.shape}. It needs one number per row.")
    return values[:, None], name
