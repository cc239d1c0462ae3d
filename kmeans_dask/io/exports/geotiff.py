"""Exporting labels as a compressed GeoTIFF, on the input's grid and in the report's colours."""

import errno
import functools
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults, events, progress
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import SettingError
from kmeans_dask.io import atomic, filesystems, manifest, options
from kmeans_dask.io.cf import MAP_AXES, Coordinates, LazyArray, is_described_as, map_dims
from kmeans_dask.io.exports import Export, new_export, with_all_chunks
from kmeans_dask.io.formats.rasters import rasterio_for, tiles_in
from kmeans_dask.io.source import Region, Source, regions, regular_blocks
from kmeans_dask.io.zarr.arrays import ZarrReader

#: The side of GDAL's usual tile, and the number of cells that are written at once.
_TILE, _BLOCK_CELLS = 256, 2**22
#: Coordinates may miss an even grid by this fraction of a cell, as float32 coordinates do.
_UNEVEN = 0.02
#: The size of GDAL's cache of written tiles. Its default is a twentieth of the machine's memory.
_CACHE_BYTES = 2**26
#: The file name that GDAL sees. `_write_file` maps it to the real path.
_DRAFT = "labels.tif"
#: The geotransform that GDAL gives a raster that has none.
_IDENTITY = (0, 1, 0, 0, 0, 1)
#: How coordinates in degrees of latitude are named or described.
_LATITUDE = "lat|latitude|degrees?_?n(orth)?"
_USE_NETCDF = "Export the labels as netcdf."
_NOT_EVEN = f"A GeoTIFF needs evenly spaced coordinates, and the input's are not. {_USE_NETCDF}"
_LAYOUT = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "interleave": "band"}
_LAYOUT |= {"driver": "GTiff", "compress": "deflate", "bigtiff": "if_safer"}


class _Grid(NamedTuple):
    """The layout and the location on Earth of a GeoTIFF. None stands for what is not known."""

    axes: tuple[int, ...]  #: The labels' axes in a GeoTIFF's order: any bands, then y and x.
    shape: tuple[int, ...]  #: The GeoTIFF's own.
    crs: str | None  #: The coordinate reference system.
    transform: tuple[float, ...] | None  #: The six numbers of GDAL's geotransform.
    first_row: int | None = None  #: For a tile, where its cells begin among the labels.


def _grid_of(shape: tuple[int, ...], dims: Any, coordinates: Coordinates, target: str) -> _Grid:
    """Return the axis order, reference system and transform for a GeoTIFF of the labels.

    `shape`, `dims` and `coordinates` describe the labels' grid. Raise if a GeoTIFF cannot hold it.
    `target` is the export's path, for the error if a package is missing.
    """
    if len(shape) not in (2, 3):
        raise SettingError(
            f"A GeoTIFF needs rows on a grid (y, x) or (band, y, x), and these have the shape "
            f"{shape} and the dimensions {dims}. Export them as netcdf or as a table."
        )
    dims = dims or tuple(range(len(shape)))
    plane = map_dims(dims, coordinates.arrays) or dims[-2:]
    axes = tuple(map(dims.index, (*(dim for dim in dims if dim not in plane), *plane)))
    shape = tuple(shape[axis] for axis in axes)
    mapping = coordinates.arrays.get((coordinates.grid_mapping or "spatial_ref").split(":")[0])
    attributes = mapping.attributes if mapping else {}
    crs = _reference_system(attributes, target)
    stated = tuple(map(float, attributes.get("GeoTransform", "").split())) or None
    (y_name, y), (_, x) = (_coordinate_along(dim, coordinates) for dim in plane)
    if not y or not x or (not stated and 1 in (*y.shape, *x.shape)):
        curved = (item for item in coordinates.arrays.items() if len(item[1].shape) > 1)
        if not stated and any(is_described_as(_LATITUDE, n, a.attributes) for n, a in curved):
            raise SettingError(_NOT_EVEN)
        return _Grid(axes, shape, crs, stated)
    if not crs and is_described_as(_LATITUDE, y_name, y.attributes):
        crs = "EPSG:4326"
    left, width = _edge_and_step(x, stated and stated[1], crs)
    top, height = _edge_and_step(y, stated and stated[5], crs)
    derived = (left, width, 0.0, top, 0.0, height)
    # The stored GeoTransform is more precise than one derived from the coordinates, but it is wrong
    # after a raster has been cropped. So it is used only if the two agree.
    error = _UNEVEN * np.abs([width, width / x.shape[0], 0, height, 0, height / y.shape[0]])
    agrees = stated and (np.abs(np.subtract(stated, derived)) <= error).all()
    return _Grid(axes, shape, crs, stated if agrees else derived)


def _coordinate_along(dim: Any, coordinates: Coordinates) -> tuple[Any, LazyArray | None]:
    """Return the name and the array of the coordinate that locates cells along a dimension.

    If there is none, return `dim` and None.
    """
    for name, array in sorted(coordinates.arrays.items(), key=lambda item: item[0] != dim):
        is_place = name == dim or is_described_as("|".join(MAP_AXES), name, array.attributes)
        if is_place and array.dims == (dim,) and array.dtype.kind in "iuf":
            return name, array
    return dim, None


def _reference_system(mapping: dict[str, Any], target: str) -> str | None:
    """Return the coordinate reference system of a CF grid mapping as WKT, or None if it has none.

    `mapping` holds the grid mapping's attributes, which may give only the projection's parameters.
    Raise if they are incomplete, or if a GeoTIFF cannot hold the system. `target` is the export's
    path, for the error if a package is missing.
    """
    wkt = mapping.get("crs_wkt") or mapping.get("spatial_ref")
    if not wkt and "grid_mapping_name" in mapping:
        pyproj = manifest.import_extra("pyproj", "geo", target)
        try:
            wkt = pyproj.CRS.from_cf(mapping).to_wkt()
        except (pyproj.exceptions.CRSError, KeyError) as error:
            raise SettingError(
                f"The input's grid mapping is incomplete or unknown ({error}). Give it the "
                "attribute `crs_wkt`, or export the labels as netcdf."
            ) from error
    if not wkt:
        return wkt
    rasterio = rasterio_for(target)
    # GDAL puts a system that does not fit into a side file, which the export would lose.
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as trial:
        trial.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", crs=wkt).close()
        with trial.open() as raster:
            if raster.crs:
                return wkt
    problem = "A GeoTIFF cannot hold the input's reference system, such as a rotated pole."
    raise SettingError(f"{problem} {_USE_NETCDF}")


def _edge_and_step(coordinate: LazyArray, stated_step: Any, crs: str | None) -> tuple[float, float]:
    """Return the first cell's outer edge and the cell size along one axis, in the units of `crs`.

    `coordinate` holds the cells' centres. Raise unless they are evenly spaced. `stated_step` is the
    cell size to use if there is only one cell.
    """
    centres = coordinate.decoded().astype(float)
    if crs and re.fullmatch("km|kilomet(er|re)s?", str(coordinate.attributes.get("units"))):
        centres *= 1000 / rasterio_for("A GeoTIFF").CRS.from_user_input(crs).units_factor[1]
    first, last = centres[[0, -1]].tolist()
    step = (last - first) / (len(centres) - 1) if len(centres) > 1 else stated_step
    if not np.abs(centres - np.linspace(first, last, len(centres))).max() < _UNEVEN * abs(step):
        raise SettingError(_NOT_EVEN)
    return first - step / 2, step


def check(rows: Source, export: Export, listener: events.Listener) -> None:
    """Raise unless the rows lie on a grid that a GeoTIFF can hold. Warn if it has no location."""
    rasterio_for(export.path)
    if crs := rows.coordinates().arrays.get("tile_crs"):
        systems = set(crs.whole().tolist())
        is_placed = all(_reference_system({"crs_wkt": wkt}, export.path) for wkt in systems)
    else:
        grid = _grid_of(rows.shape, rows.dims, rows.coordinates(), export.path)
        is_placed = None not in (grid.crs, grid.transform)
    if not is_placed:
        problem = f"{rows.name} has no grid coordinates or no reference system"
        listener.warning(f"{problem}, so the GeoTIFF will have none either.")


def write(labels: filesystems.Location, export: Export) -> None:
    """Write the array `labels` of a group as a GeoTIFF, or as a folder with one for each tile."""
    with new_export(labels, export) as (group, target, task):
        grids = {}
        for name, first, shape, crs, transform in tiles_in(group):
            atomic.make_folder(f"{target}/{name}".rpartition("/")[0], parents=True)
            stated = None if tuple(transform) == _IDENTITY else transform
            grids[f"{target}/{name}.tif"] = _Grid((0, 1), tuple(shape), crs or None, stated, first)
        if not grids:
            layer = ZarrReader(group["labels"], options.ReadOptions(absent_chunks="fill"))
            coordinates = layer.coordinates(layer.dims or ())
            grids[target] = _grid_of(layer.shape, layer.dims, coordinates, target)
        array = with_all_chunks(group["labels"])
        k = 1 + max(export.run(functools.partial(_highest_label, array), grids.values()))
        export.run(functools.partial(_write_file, array, k, task), grids.items())


def _blocks(labels: Any, grid: _Grid) -> Iterator[tuple[Region, Array]]:
    """Yield the blocks of a GeoTIFF, each as its region and its labels."""
    if (first := grid.first_row) is not None:
        width = grid.shape[1]
        for block in regions(regular_blocks(grid.shape, (_TILE, width), _BLOCK_CELLS)):
            rows = slice(first + block[0].start * width, first + block[0].stop * width)
            yield block, labels.read((rows,)).reshape(-1, width)
        return
    tiles = (labels.array.chunks[axis] for axis in grid.axes[-2:])
    unit = (1, *(side + -side % _TILE for side in tiles))[-len(grid.shape) :]
    for block in regions(regular_blocks(grid.shape, unit, _BLOCK_CELLS)):
        values = labels.read(tuple(block[i] for i in np.argsort(grid.axes)))
        yield block, values.transpose(grid.axes)


def _highest_label(labels: Any, grid: _Grid) -> int:
    return max(int(values.max()) for _, values in _blocks(labels, grid))


def _write_file(labels: Any, k: int, task: progress.Task, file: tuple[str, _Grid]) -> None:
    """Write labels below `k` to a new GeoTIFF, and verify it by reading it back."""
    target, grid = file
    rasterio, shape = rasterio_for(target), grid.shape
    # Only unsigned types take a colour table. In those, the label -1 becomes the largest value.
    dtype = next(t for t in (np.uint8, np.uint16, np.int32) if k <= np.iinfo(t).max)
    nodata = np.array(-1).astype(dtype).item()
    count, height, width = (1, *shape)[-3:]
    has_palette = len(shape) == 2 and nodata > 0
    profile = {"count": count, "height": height, "width": width, "dtype": dtype, "nodata": nodata}
    profile |= {"crs": grid.crs, "photometric": "palette" if has_palette else "minisblack"}
    profile["transform"] = grid.transform and rasterio.Affine.from_gdal(*grid.transform)
    with atomic.new_file(target) as path, rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
        written = []
        with filesystems.deferred_errors() as errors:

            def opener(name: str, mode: str = "rb") -> filesystems.GuardedFile:
                if name != _DRAFT:  # GDAL also looks for side files.
                    raise FileNotFoundError(name)
                return filesystems.GuardedFile(Path(path).open(mode, buffering=0), errors)

            with rasterio.open(_DRAFT, "w", opener=opener, **profile, **_LAYOUT) as raster:
                if has_palette:
                    raster.write_colormap(1, dict(enumerate(defaults.map_colours(k))))
                for block, own in itertools.takewhile(lambda _: not errors, _blocks(labels, grid)):
                    values, window = np.ascontiguousarray(own, dtype), _window(block)
                    raster.write(values, **window)
                    written.append((window, zlib.crc32(values.data)))
                    task.advance(values.size)
        with rasterio.open(path) as raster:
            if any(zlib.crc32(raster.read(**window)) != crc for window, crc in written):
                raise OSError(errno.EIO, "The GeoTIFF does not read back as it was written", target)


def _window(block: Region) -> dict[str, Any]:
    """Return the arguments of rasterio's `read` and `write` for a block (y, x) or (band, y, x)."""
    *bands, rows, columns = block
    indexes = list(range(bands[0].start + 1, bands[0].stop + 1)) if bands else 1
    return {"indexes": indexes, "window": ((rows.start, rows.stop), (columns.start, columns.stop))}
