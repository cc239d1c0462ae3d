"""Labels as a tiled, compressed GeoTIFF on the input's grid, in the report's colours."""

import functools
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.data.coordinates import Coordinates
from kmeans_dask.data.formats.geotiff import rasterio_for
from kmeans_dask.data.grids import MAP_AXES
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source, regions, regular_blocks
from kmeans_dask.data.stores.layers import ZarrLayer
from kmeans_dask.data.writers.exports.base import Export, Exporter, whole
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations.writing import new_file

#: GDAL's usual tile, and the cells that are written at once.
_TILE, _BLOCK_CELLS = 256, 2**22
#: Coordinates may miss an even grid by this share of a cell, as those in float32 do.
_UNEVEN = 0.02
#: GDAL would otherwise keep written tiles in a twentieth of the machine's memory.
_CACHE_BYTES = 2**26


class _Georeference(NamedTuple):
    crs: str | None
    transform: tuple[float, ...] | None  #: In GDAL's order.


def _georeference(shape: tuple[int, ...], dims: Any, found: Coordinates) -> _Georeference:
    names = [str(dim).lower() for dim in (dims or ())[-2:]]
    if len(shape) not in (2, 3) or names[:1] in (["x"], ["lon"], ["longitude"]):
        raise SettingError(
            f"A GeoTIFF needs rows on a grid (y, x) or (band, y, x), and these have the shape "
            f"{shape} and the dimensions {dims}. Export them as netcdf or as a table."
        )
    mapping = found.arrays.get((found.grid_mapping or "spatial_ref").split(":")[0])
    attributes = mapping.attributes if mapping else {}
    crs = attributes.get("crs_wkt") or attributes.get("spatial_ref")
    crs = crs or ("EPSG:4326" if set(names) in MAP_AXES[1:] and not mapping else None)
    stated = tuple(map(float, attributes.get("GeoTransform", "").split())) or None
    axes = [found.arrays.get(dim) for dim in (dims or ())[-2:]]
    if not axes or not all(a and a.dtype.kind in "iuf" and a.shape[0] > 1 for a in axes):
        return _Georeference(crs, stated)
    (y, height), (x, width) = (_edge_and_step(axis.whole()) for axis in axes if axis)
    derived = (x, width, 0.0, y, 0.0, height)
    # A stated transform has every digit, but goes stale when a raster is cut.
    error = _UNEVEN * np.abs([width, width / shape[-1], 0, height, 0, height / shape[-2]])
    agrees = stated and (np.abs(np.subtract(stated, derived)) <= error).all()
    return _Georeference(crs, stated if agrees else derived)


def _edge_and_step(centres: Any) -> tuple[float, float]:
    first, last = centres[[0, -1]].astype(float).tolist()
    step = (last - first) / (len(centres) - 1)
    if not np.abs(centres - np.linspace(first, last, len(centres))).max() < _UNEVEN * abs(step):
        raise SettingError(
            "A GeoTIFF needs evenly spaced coordinates, and these are not. Export them as netcdf."
        )
    return first - step / 2, step


class _GeoTiff(Exporter):
    def check(self, rows: Source, export: Export, listener: Listener) -> None:
        rasterio_for(export.path)
        if None in _georeference(rows.shape, rows.dims, rows.coordinates()):
            listener.warning(
                f"{rows.name} lacks coordinates, or a reference system as `crs_wkt`, so the "
                "GeoTIFF will lack them too."
            )

    def fill(self, group: Any, export: Export, target: str, scratch: str) -> None:
        layer = ZarrLayer(group["labels"], Request(absent_chunks="fill"))
        place = _georeference(layer.shape, layer.dims, layer.coordinates(layer.dims or ()))
        export.run(functools.partial(_write, whole(group["labels"]), place), [target])


def _write(labels: Any, place: _Georeference, target: str) -> None:
    rasterio, shape = rasterio_for(target), labels.array.shape
    unit = (1, *(side + -side % _TILE for side in labels.array.chunks[-2:]))[-len(shape) :]
    blocks = regions(regular_blocks(shape, unit, _BLOCK_CELLS))
    k = 1 + max(int(labels.read(block).max()) for block in blocks)
    # Only unsigned types take a colour table. In those, the label -1 becomes the largest value.
    dtype = next(t for t in (np.uint8, np.uint16, np.int32) if k <= np.iinfo(t).max)
    nodata = np.array(-1).astype(dtype).item()
    profile = {
        "driver": "GTiff",
        "count": shape[0] if len(shape) == 3 else 1,
        "height": shape[-2],
        "width": shape[-1],
        "dtype": dtype,
        "nodata": nodata,
        "crs": place.crs,
        "transform": place.transform and rasterio.Affine.from_gdal(*place.transform),
    }
    layout = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "interleave": "band"}
    layout |= {"compress": "deflate", "bigtiff": "if_safer"}
    has_palette = len(shape) == 2 and nodata > 0
    layout |= {"photometric": "palette" if has_palette else "minisblack"}
    with (
        new_file(target) as path,
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
        rasterio.open(path, "w", **profile, **layout) as raster,
    ):
        if has_palette:
            raster.write_colormap(1, dict(enumerate(defaults.map_colours(k))))
        for block in blocks:
            bands = list(range(block[0].start + 1, block[0].stop + 1)) if len(shape) == 3 else 1
            window = tuple((side.start, side.stop) for side in block[-2:])
            raster.write(labels.read(block).astype(dtype), bands, window=window)


EXPORTER = _GeoTiff()
