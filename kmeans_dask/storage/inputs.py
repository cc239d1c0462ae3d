"""From whatever the caller passed to a `Source`."""

import os
import sys
from typing import Any

import numpy as np
from sklearn.utils import check_array

from kmeans_dask.errors import DataError
from kmeans_dask.locations import is_path, is_table
from kmeans_dask.numerics.arrays import MOST_FEATURES
from kmeans_dask.storage.grids import GridSource, Layer, check_numbers
from kmeans_dask.storage.source import Source, names_from
from kmeans_dask.storage.supplied import LazySource, MemorySource, SuppliedSource


def _is(value: Any, module: str, *names: str) -> bool:
    """An instance check that imports nothing."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_stored(value: Any) -> bool:
    return _is_path(value) or _is(value, "zarr", "Array", "Group")


def _is_npy(value: Any) -> bool:
    return _is_path(value) and os.fspath(value).lower().endswith(".npy")


def open_source(data: Any, **settings: Any) -> Source:
    source: Source
    if _is_path(data) and is_table(data):
        raise DataError(f"{data} is a table. Convert it with `ingest`, or name it in a job.")
    if _is_stored(data):
        from kmeans_dask.storage.npy import npy_layer
        from kmeans_dask.storage.selections import Selection, source_in, source_of
        from kmeans_dask.storage.stores import open_node

        selection = Selection(**settings)
        if _is_npy(data):
            source = source_of(npy_layer(data), selection)
        else:
            source = source_in(open_node(data) if _is_path(data) else data, selection)
    else:
        source = _supplied(data, settings.get("columns"))
    if source.n_rows == 0 or source.n_features == 0:
        raise DataError(
            f"{source.name} is empty: it has {source.n_rows} rows of {source.n_features} features."
        )
    if source.n_features > MOST_FEATURES:
        raise DataError(
            f"{source.name} has {source.n_features:,} features, and the limit is "
            f"{MOST_FEATURES:,}. If its rows are the features, set `feature_dim: 0`."
        )
    return source


def _supplied(data: Any, columns: tuple[str, ...] | None) -> SuppliedSource:
    names, labelled = tuple(getattr(data, "columns", ())), _is(data, "xarray", "DataArray")
    if _is(data, "xarray", "Dataset") or (labelled and data.ndim > 2):
        raise DataError(
            "X is a raster or a cube. Write it with `to_zarr` and pass the path, or stack it into "
            "an array of (rows, features)."
        )
    if labelled and data.ndim == 2:
        names = names_from(data[data.dims[1]].to_numpy()) or ()
    named = bool(names) and all(isinstance(name, str) for name in names)
    if columns and named:
        if absent := [name for name in columns if name not in names]:
            raise DataError(f"X lacks the columns {absent}. It has {list(names)}.")
        data = data[:, list(map(names.index, columns))] if labelled else data[list(columns)]
        names = columns
    feature_names = names if named else None
    if (lazy := _as_lazy(data)) is not None:
        if lazy.ndim != 2:
            raise DataError(f"X has shape {lazy.shape}. Reshape it to (rows, features).")
        check_numbers(lazy.dtype, "X")
        return LazySource(lazy, "X", feature_names)
    if isinstance(data, np.ma.MaskedArray):
        source = MemorySource(data, "X")
        source.masked = True
        return source
    if type(data) is not np.ndarray or data.ndim != 2 or data.size == 0 or data.dtype.kind != "f":
        data = check_array(data, ensure_all_finite=False, input_name="X")
    check_numbers(data.dtype, "X")
    return MemorySource(data, "X", feature_names)


def _as_lazy(data: Any) -> Any:
    """The Dask array behind a Dask collection, with known chunk sizes. None for anything else."""
    if hasattr(data, "to_dask_array"):
        return data.to_dask_array(lengths=True)
    data = data.data if _is(data, "xarray", "DataArray") else data
    if not _is(data, "dask.array", "Array"):
        return None
    return data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data


def open_companion(value: Any, role: str, data: Any, rows: Source) -> Source:
    """One number per row: an array, a path, or the name of an array beside the points."""
    source: Source
    if _is_stored(value):
        layer = _companion_layer(value, role, data)
        column = layer.values.shape == (*rows.shape, 1)
        source = GridSource(layer.name, [layer], len(rows.shape) if column else None)
    else:
        name = "sample_weight" if role == "weights" else role
        lazy = _as_lazy(value)
        if lazy is None and role == "reference" and np.asarray(value).dtype.kind in "OSU":
            value = np.unique(np.asarray(value).astype(str), return_inverse=True)[1]
        array = np.asarray(value, float) if lazy is None else lazy
        array = np.broadcast_to(array, rows.shape) if array.ndim == 0 else array
        if array.ndim != 1:
            raise DataError(f"{name} has shape {array.shape}. It needs one number per row.")
        source = (MemorySource if lazy is None else LazySource)(array[:, None], name)
    if source.shape != rows.shape:
        raise DataError(
            f"{source.name} has shape {source.shape}, but the rows of {rows.name} have shape "
            f"{rows.shape}. The {role} need one number per row."
        )
    return source


def _companion_layer(value: Any, role: str, data: Any) -> Layer:
    from kmeans_dask.storage.npy import npy_layer
    from kmeans_dask.storage.stores import layer_of, member, only_candidate, open_node

    if _is_npy(value):
        return npy_layer(value)
    if isinstance(value, str) and _is_stored(data) and not is_path(value):
        if _is_npy(data):
            raise DataError(f"{data} is a single array. Give the {role} as a path of their own.")
        value = member(open_node(data) if _is_path(data) else data, value)
    node = open_node(value) if _is_path(value) else value
    return layer_of(node if _is(node, "zarr", "Array") else only_candidate(node))
