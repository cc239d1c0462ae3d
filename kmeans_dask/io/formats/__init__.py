"""The list of input formats, the choice of one for a path or an object, and a path's manifest.

Each format imports its library only when it opens data. That is why Zarr's format is declared here,
apart from its code in `kmeans_dask.io.zarr`.
"""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io import filesystems, grids, listing
from kmeans_dask.io.formats import containers, in_memory
from kmeans_dask.io.formats.anndata import H5AD, Hierarchy
from kmeans_dask.io.formats.base import GROUP_SETTINGS, Format, Opened, is_instance, is_location
from kmeans_dask.io.formats.netcdf import NETCDF
from kmeans_dask.io.formats.numpy_files import NPY, NPZ
from kmeans_dask.io.formats.rasters import GEOTIFF, VRT
from kmeans_dask.io.formats.tables import ARROW, DELTA, ICEBERG, JSONL, PARQUET, TEXT
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source

#: One path or URL, or several that form one input.
Locations = filesystems.Location | Sequence[filesystems.Location]
#: What Hugging Face's datasets leaves beside a saved table when it maps or filters the rows.
_DATASETS_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow$")


def _open_zarr(data: Any, options: ReadOptions) -> Opened:
    """Open a Zarr array or group: in a folder, a zip file or an object store, or already open."""
    from kmeans_dask.io.zarr.groups import ZarrHierarchy, open_node, source_in

    if isinstance(data, Manifest) and data.stores:
        return Opened(source_in(list(map(open_node, data.stores)), options))
    hierarchy = ZarrHierarchy(node := open_node(data), options)
    if options.array or (hierarchy.is_anndata and hierarchy.attributes("X") is not None):
        return Opened(hierarchy.rows(options.array or "X"), hierarchy)
    if hierarchy.is_sparse(""):
        return Opened(hierarchy.rows(""))
    return Opened(source_in([node], options), hierarchy)


def _open_zarr_column(data: Any, role: str, shape: tuple[int, ...], options: ReadOptions) -> Source:
    """Open a Zarr array as one weight or reference label for each row of another input.

    `shape` is the grid of those rows. `role`, which is "weights" or "reference", is not used here.
    """
    from kmeans_dask.io.zarr.arrays import ZarrReader
    from kmeans_dask.io.zarr.groups import only_candidate, open_node

    return grids.column_source(ZarrReader(only_candidate(open_node(data)), options), shape)


def _zarr_columns(data: Any, options: ReadOptions) -> Hierarchy:
    """Open a Zarr store so that its arrays can be read by name, as ids or other columns.

    It does not choose an array to cluster, so the store may hold several candidates.
    """
    from kmeans_dask.io.zarr.groups import ZarrHierarchy, open_node

    return ZarrHierarchy(open_node(data), options)


_ZARR = Format(
    "zarr",
    lambda data: is_instance(data, "zarr", "Array", "Group"),
    _open_zarr,
    GROUP_SETTINGS,
    open_column=_open_zarr_column,
    open_columns=_zarr_columns,
)
#: The first of these that recognises a path, or a file in a folder, opens it. Zarr takes the rest.
_IN_FILES = (PARQUET, NPY, NPZ, GEOTIFF, VRT, NETCDF, H5AD, ARROW, TEXT, JSONL, DELTA, ICEBERG)
#: The first of these that recognises an object opens it.
_OF_OBJECTS = (_ZARR, containers.ANNDATA, containers.CUBE, in_memory.MATRIX)
_BY_NAME = {known.name: known for known in (*_IN_FILES, _ZARR) if known.name}
#: Names that are side files beside binary data. Beside text tables, such a file may be a table.
_NOTES = re.compile(r"(?i).*\.log|(readme|licen[cs]e|notice|changelog|citation)([-_.].*)?\.txt")


def format_of(data: Any, format: str | None = None, *, may_list: bool = True) -> Format:
    """Return the format that would open a path or an object. No rows are read.

    Parameters
    ----------
    data : str, path-like or array-like
        Any input that `open_points` takes.
    format : str, default=None
        The name of a format, such as "parquet" or "csv", to use whatever the path's ending is.
        It is only for paths.
    may_list : bool, default=True
        Whether to list a folder or glob whose ending does not tell its format. If False, such a
        path is taken to be Zarr, and no file is touched.

    Returns
    -------
    Format
        Its ``name`` is the value of `format` that selects it, or None for an object in memory.
        ``is_stored`` says whether the data lies in files, ``is_table`` whether it has typed
        columns, and ``settings`` which format-specific arguments of `open_points` it accepts.

    Examples
    --------
    >>> from kmeans_dask import format_of
    >>> found = format_of("sales.parquet")
    >>> found.name, found.is_table
    ('parquet', True)
    >>> format_of([[0.0, 1.0]]).is_stored
    False
    """
    if isinstance(data, Manifest):
        return _BY_NAME[data.format]
    if is_location(data):
        data = paths_in(data)[0]
        filesystems.refuse_secrets(os.fspath(data))
    if format is not None:
        if format not in _BY_NAME or not is_location(data):
            raise SettingError(f"format must be one of {list(_BY_NAME)}, and is only for a path.")
        return _BY_NAME[format]
    if type(data) is np.ndarray:  # Asking every format would slow a small `predict`.
        return in_memory.MATRIX
    if not is_location(data):
        return next(known for known in _OF_OBJECTS if known.recognises(data))
    if by_ending := next((known for known in _IN_FILES if known.recognises(data)), None):
        return by_ending
    return _BY_NAME[manifest_of(data).format] if may_list else _ZARR


def paths_in(path: Locations) -> list[filesystems.Location]:
    """Return a path, or several, as a list."""
    return [path] if isinstance(path, str | os.PathLike) else list(path)


def condition_of(where: str | None, date: Any) -> Any:
    """Return the checked `Condition` of the settings `where` and `date`, or None without one."""
    if where is None:
        return None
    from kmeans_dask.io.conditions import Condition  # It loads Arrow and DuckDB.

    return Condition.of(where, date)


def resolve(
    data: Any, format: str | None = None, version: int | None = None, condition: Any = None
) -> tuple[Format, Any]:
    """Return an input's format, and the value to pass to that format's `open`.

    That value is the manifest for a path, and `data` itself for an object. The other arguments are
    those of `manifest_of`.
    """
    if is_location(data):
        data, format = manifest_of(data, format, version, condition), None
    return format_of(data, format), data


def manifest_of(
    path: Locations, format: str | None = None, version: int | None = None, condition: Any = None
) -> Manifest:
    """List an input's files. Every file under the path is data, a known side file, or an error.

    `format` is used whatever the endings are, and `version` selects a version of a Delta or Iceberg
    table. Files that cannot meet the `Condition` are left out. A manifest is returned unchanged.
    """
    if isinstance(path, Manifest):
        return path
    paths = list(map(filesystems.absolute, paths_in(path)))
    manifest = Manifest.joined([_listed(location, format, version) for location in paths])
    listing.refuse_repeats(manifest.stores or manifest.locations * (manifest.snapshot is None))
    manifest = condition.applied_to(manifest) if condition else manifest
    sides = map(_BY_NAME[manifest.format].side_files_of, manifest.locations)
    version = manifest.snapshot.version if manifest.snapshot else None
    relist = functools.partial(manifest_of, paths, format, version, condition)
    side_files = {name: own for beside in sides for name, own in beside.items()}
    return replace(manifest, side_files=side_files, relist=relist if manifest.files else None)


def _listed(location: str, format: str | None, version: int | None) -> Manifest:
    """Return the manifest of all the data files at one absolute path, URL or glob."""
    named = format_of(location, format, may_list=False)
    if format is None and named is _ZARR and _is_zarr(location):
        format = "zarr"
    elif format is None and listing.is_folder(location):
        named = _BY_NAME.get(listing.table_format_at(location) or "", named)
    if named.name and "version" in named.settings:
        from kmeans_dask.io.formats.versioned import snapshot_manifest  # It loads Arrow.

        return snapshot_manifest(named.name, location, version)
    if version is not None:
        raise SettingError(f"version is only for Delta and Iceberg tables, and {location} is none.")
    if format == "zarr":
        return Manifest(location, format)
    return _data_files(location, None if named is _ZARR else named)


def _is_zarr(location: str) -> bool:
    """Return whether to open a path with no known ending as Zarr, instead of listing its files."""
    if re.search(r"(?i)\.(zarr|zip)(/|$)|^https?://", location):
        return True
    fs, path = filesystems.filesystem(location)
    for mark in listing.ZARR_MARKS:
        with contextlib.suppress(PermissionError):  # S3 may answer 403 for an absent key.
            if fs.exists(f"{path}/{mark}"):
                return True
    with contextlib.suppress(PermissionError):  # The listing says which right is missing.
        return not glob.has_magic(path) and not fs.exists(path)  # Zarr says that it is absent.
    return False


def _data_files(location: str, format_: Format | None) -> Manifest:
    """Return the manifest of the data files among those that are listed at `location`.

    If `format_` is None, the files' endings decide the format. Raise if they do not, or if a file
    with another ending is not a known side file, and so may hold data too.
    """
    root, versions = listing.list_input(location)
    notes = {path for path in versions if _NOTES.fullmatch(path.rpartition("/")[2])}
    notes = {path for path in notes if not listing.names_explicitly(location, path)}
    paths = [path for path in versions if path not in notes]
    format_ = format_ or next((f for f in _IN_FILES if any(map(f.recognises, paths))), None)
    if not (format_ and format_.name) or "version" in format_.settings:
        raise DataError(
            f"{root}/{(paths or list(versions))[0]} is a file of unknown kind: no ending tells its "
            f"format. Convert it, or set `format` to one of {', '.join(_BY_NAME)}."
        )
    known = next(filter(format_.recognises, versions), None)
    data = {}
    for path, version in versions.items():
        if _DATASETS_CACHE.search(path) and any(p.endswith("state.json") for p in versions):
            continue
        if not format_.recognises(path):
            has_side_ending = path.lower().endswith(format_.side_endings)
            is_side = has_side_ending and not listing.names_explicitly(location, path)
            is_marker = version.size == 0
            if is_side or is_marker or (path in notes and format_ is not TEXT):
                continue
            if known and PurePosixPath(path).suffix:  # Hive gives its files no ending at all.
                raise DataError(
                    f"{root}/{path} may hold data, but its ending is not that of the "
                    f"{format_.name} files beside it. Move it away, rename it, or name the files "
                    f"to read with a glob such as {root}/**/*{PurePosixPath(known).suffix}"
                )
        data[path] = version
    # With no data file at all, the format's own reader says what is wrong with the others.
    return Manifest.of_files(location, format_.name, data or versions, root)
