"""GeoTIFF, through rasterio: one file with all the bands, or one file for each."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask.data.coordinates import Coordinate, Coordinates, HeldCoordinate
from kmeans_dask.data.fingerprints import fingerprint_files
from kmeans_dask.data.formats.base import FileFormat, Opened
from kmeans_dask.data.grids import GridSource, picked_columns, source_of
from kmeans_dask.data.layers import Layer
from kmeans_dask.data.packing import without_nodata
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import check_numbers
from kmeans_dask.data.stored_files import StoredFile, library
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations import absolute

#: An alpha band is judged in so many windows along each side, of so many cells a side.
_WINDOWS, _WINDOW = 6, 128


def rasterio_for(location: str) -> Any:
    rasterio = library("rasterio", "geo", location)
    # A plain TIFF is a fine input. `catch_warnings` would not be safe among threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    return rasterio


class _Bands(Layer):
    """A file's bands, or with `is_flat` its only one."""

    def __init__(self, path: str, request: Request, is_flat: bool) -> None:
        self._file = StoredFile(path, "a GeoTIFF", request.trusts_marks)
        self.name = self._file.name
        self.is_remote = self._file.is_remote
        self._nodata = request.nodata
        with self._opened() as raster:
            check_numbers(stored := np.dtype(raster.dtypes[0].replace("_int16", "64")), self.name)
            flags = {flag.name for band in raster.mask_flag_enums for flag in band}
            self._bands, self._has_mask = np.array(raster.indexes), flags != {"all_valid"}
            if "alpha" in flags:
                # GDAL calls any fourth band of bytes alpha, also one that holds measurements.
                names = {str(raster.count), raster.descriptions[-1]}
                is_wanted = names & set(request.columns or ())
                self._has_mask = not is_wanted and _is_mask(raster, raster.count)
            if "alpha" in flags and self._has_mask:
                self._bands = self._bands[:-1]
                request.listener.notice(
                    f"{self.name}: band {raster.count} is taken as a mask. To cluster it too, list "
                    "the bands in `columns`."
                )
            #: Those beside it may hold its scales, its mask or its grid.
            self._all_files = [self.name] if self.is_remote else raster.files
            self._scales, self._offsets = np.array([raster.scales, raster.offsets])
            self._descriptions = raster.descriptions[: len(self._bands)]
            self.georeference = raster.crs and raster.crs.to_wkt(), raster.transform
            depth = raster.count if raster.profile.get("interleave") == "pixel" else 1
            self.shape = (len(self._bands), *raster.shape)
            self.unit = (depth, *raster.block_shapes[0])
        self.masked = self._has_mask or self._nodata is not None
        self._is_packed = bool((self._scales != 1).any() or self._offsets.any())
        self.dtype = np.result_type(stored, *[np.float32] * self.masked, *[float] * self._is_packed)
        self.dims = ("band", "y", "x")
        if is_flat and len(self._bands) > 1:
            raise DataError(
                f"{self.name} has {len(self._bands)} bands, but each of several files must hold "
                "one band of the same grid. Name one file, or merge them first."
            )
        if is_flat:
            self.shape, self.unit, self.dims = self.shape[1:], self.unit[1:], self.dims[1:]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        rasterio, file = rasterio_for(self.name), self._file
        path, options = (
            ("remote.tif", {"opener": self._open}) if file.is_remote else (file.name, {})
        )
        with file.reading(), rasterio.open(path, driver="GTiff", **options) as raster:
            yield raster

    def _open(self, path: str, mode: str = "rb") -> Any:
        """GDAL also asks for files that may lie beside it."""
        if path != "remote.tif":
            raise FileNotFoundError(path)
        return self._file.open()

    def read(self, selection: tuple[Any, ...]) -> Array:
        *bands, rows, columns = selection
        numbers = self._bands[bands[0]] if bands else self._bands
        with self._opened() as raster:
            window = ((rows.start, rows.stop), (columns.start, columns.stop))
            stored = raster.read(numbers.tolist(), window=window, masked=self._has_mask)
        values = np.ma.filled(stored.astype(self.dtype, copy=False), np.nan if self.masked else 0)
        if self._is_packed:
            along = (numbers - 1, None, None)
            values = values * self._scales[along] + self._offsets[along]
        values = without_nodata(np.ma.getdata(stored), self._nodata, values)
        return values if bands else values[0]

    def probe(self) -> None:
        with self._opened():
            pass

    def fingerprint(self, content: bool) -> str:
        return fingerprint_files(self._all_files, content)

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        """The bands' descriptions, or else their numbers."""
        if axis != 0:
            return None
        are_names = all(self._descriptions) and len(set(self._descriptions)) == len(self._bands)
        return self._descriptions if are_names else tuple(map(str, self._bands))

    def coordinates(self, dims: tuple[str, ...]) -> Coordinates:
        """As rioxarray gives them."""
        wkt, transform = self.georeference
        if not wkt and transform.is_identity:
            return Coordinates()
        attributes = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
        attributes |= {"crs_wkt": wkt, "spatial_ref": wkt} if wkt else {}
        arrays: dict[str, Coordinate] = {"spatial_ref": HeldCoordinate((), 0, attributes)}
        steps = {"y": (transform.f, transform.e), "x": (transform.c, transform.a)}
        for (dim, (edge, step)), side in zip(steps.items(), self.shape[-2:], strict=True):
            if dim in dims and transform.b == transform.d == 0:
                arrays[dim] = HeldCoordinate((dim,), edge + step * (np.arange(side) + 0.5), {})
        return Coordinates(arrays, "spatial_ref")


def _is_mask(raster: Any, band: int) -> bool:
    """Whether it is all clear or opaque, in windows across the whole raster."""
    starts = (
        np.unique(np.linspace(0, max(0, n - _WINDOW), _WINDOWS, dtype=int)) for n in raster.shape
    )
    opaque = np.iinfo(raster.dtypes[band - 1]).max
    windows = (((y, y + _WINDOW), (x, x + _WINDOW)) for y, x in itertools.product(*starts))
    return all(np.isin(raster.read(band, window=window), (0, opaque)).all() for window in windows)


def _n_shared(lists: list[list[str]]) -> int:
    by_place = zip(*lists, strict=False)
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, by_place)))


def _band_names(paths: list[str]) -> tuple[str, ...]:
    """The words in which the files' names differ, so that another scene's files match by band."""
    words = [re.split(r"([/_.-])", path) for path in paths]
    before = _n_shared(words)
    after = _n_shared([own[before:][::-1] for own in words])
    return tuple("".join(own[before : len(own) - after]) for own in words)


class GeoTiffFormat(FileFormat):
    name = "geotiff"
    endings = "tiff?"

    def open(self, data: Any, request: Request) -> Opened:
        paths = self.files(data)
        if len(paths) == 1:
            return Opened(source_of(_Bands(paths[0], request, is_flat=False), request))
        if request.feature_dim not in (None, "band", 0):
            raise DataError(f"Each file of {data} is one feature. Leave `feature_dim` out.")
        taken, names = picked_columns(_band_names(paths), request, absolute(data))
        paths = paths if taken is None else [paths[place] for place in taken]
        layers = [_Bands(path, request, is_flat=True) for path in paths]
        for layer in layers:
            if layer.georeference != layers[0].georeference:
                raise DataError(
                    f"{layer.name} lies on another grid than {layers[0].name}. Resample it, or "
                    "leave it out with `columns`."
                )
        return Opened(GridSource(absolute(data), layers, None, names))
