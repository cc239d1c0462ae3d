"""The kinds of input. Each is one file here, which imports its library only when it opens data."""

import glob
import os
import re
from typing import Any

import numpy as np

from kmeans_dask.data.fingerprints import ZARR_MARKS
from kmeans_dask.data.formats.anndata_objects import AnnDataFormat
from kmeans_dask.data.formats.base import FileFormat, Format, is_location
from kmeans_dask.data.formats.cubes import CubeFormat
from kmeans_dask.data.formats.geotiff import GeoTiffFormat
from kmeans_dask.data.formats.h5ad import H5adFormat
from kmeans_dask.data.formats.matrices import MATRIX_FORMATS
from kmeans_dask.data.formats.netcdf import NetcdfFormat
from kmeans_dask.data.formats.npy import NpyFormat
from kmeans_dask.data.formats.npz import NpzFormat
from kmeans_dask.data.formats.parquet import ParquetFormat
from kmeans_dask.data.formats.text import TextFormat
from kmeans_dask.data.formats.zarr_store import ZarrFormat
from kmeans_dask.data.listing import files_of
from kmeans_dask.errors import AmbiguousInputError, SettingError
from kmeans_dask.locations import filesystem

_TEXT, _ZARR = TextFormat(), ZarrFormat()
_IN_FILES: tuple[FileFormat, ...] = (
    ParquetFormat(),
    NpyFormat(),
    NpzFormat(),
    GeoTiffFormat(),
    NetcdfFormat(),
    H5adFormat(),
    _TEXT,
)
_OF_OBJECTS: tuple[Format, ...] = (_ZARR, AnnDataFormat(), CubeFormat(), *MATRIX_FORMATS)
#: The first that recognises an input opens it. Zarr takes any other path, and memory any object.
FORMATS: tuple[Format, ...] = (*_IN_FILES, *_OF_OBJECTS)


def format_of(data: Any, format: str | None = None, *, may_list: bool = True) -> Format:
    """The format that would open a path or an object, or the one with the name `format`.

    No file is read. A folder or a glob with no telling ending is listed, unless that is forbidden.
    """
    if format is not None:
        named = {known.name: known for known in FORMATS if known.name}
        if format not in named or not is_location(data):
            raise SettingError(f"format must be one of {list(named)}, and is only for a path.")
        return named[format]
    if type(data) is np.ndarray:  # Asking every format would slow a small `predict`.
        return FORMATS[-1]
    found = next(f for f in (FORMATS if is_location(data) else _OF_OBJECTS) if f.recognises(data))
    if found is _ZARR and may_list and is_location(data):
        return _of_listed_files(os.fspath(data)) or found
    return found


def _of_listed_files(location: str) -> Format | None:
    if re.search(r"(?i)\.(zarr|zip)(/|$)|^https?://", location):
        return None
    fs, path = filesystem(location)
    if any(fs.exists(f"{path}/{mark}") for mark in ZARR_MARKS):
        return None
    if not (fs.isdir(path) or (glob.has_magic(path) and not fs.exists(path))):
        return None
    files = files_of(location)
    found = [format_ for format_ in _IN_FILES if any(map(format_.recognises, files))]
    # Text beside other files describes them.
    names = [format_.name for format_ in found if format_ is not _TEXT]
    if names[1:]:
        raise AmbiguousInputError(
            f"{location} holds files of the formats {names}. Choose one with `format`."
        )
    return next(iter(found), None)
