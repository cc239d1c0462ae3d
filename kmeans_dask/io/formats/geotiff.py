"""One GeoTIFF or VRT file and the files that it depends on, read through rasterio."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.io import cf
from kmeans_dask.io.filesystems import FileVersion, filesystem, is_url
from kmeans_dask.io.grids import ArrayReader
from kmeans_dask.io.guarded_files import GuardedFile, deferred_errors
from kmeans_dask.io.manifest import StoredFile, import_extra
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import check_numbers

_WORLD_FILE_ENDINGS = (".tfw", ".tifw", ".tiffw", ".wld")
#: The name, without its ending, under which GDAL opens a remote file through fsspec.
_REMOTE = "remote"
#: To judge whether a fourth 8-bit band is alpha, sample 6 x 6 windows of 128 x 128 cells, which is
#: under a megabyte.
_WINDOWS, _WINDOW = 6, 128
#: The band is alpha if one value fills this fraction of its nonzero cells. Most of an image is
#: equally opaque, and only its edges fade.
_SURELY_ALPHA = 0.5
#: The band holds measurements if less than this fraction of its nonzero cells is 255. A contrast
#: stretch saturates 2 to 5% of them.
_SURELY_MEASURED = 0.1


def rasterio_for(location: str) -> Any:
    """Import and return rasterio, with its harmless warnings turned off.

    If it is not installed, the error names `location` as the file that needs it.
    """
    rasterio = import_extra("rasterio", "geo", location)
    # A plain TIFF is a fine input. `catch_warnings` would not be safe among threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    return rasterio


class Bands(ArrayReader):
    """The bands of one GeoTIFF as a (band, y, x) array, scaled and with NaN where masked.

    `sides` are the input's side files. With `is_flat`, the file must have one band, and the array
    is (y, x).
    """

    def __init__(
        self, file: StoredFile, sides: list[StoredFile], options: ReadOptions, is_flat: bool = False
    ) -> None:
        self._file, self.name, self.is_remote = file, file.name, file.is_remote
        self._nodata, self._columns = options.nodata, options.columns
        stem = _stem_of(self.name)
        beside = [own for own in (file, *sides) if own.name.startswith(f"{stem}.")]
        #: The file and its side files, by the names that GDAL is given for a remote one.
        self._files = {_REMOTE + own.name.removeprefix(stem): own for own in beside}
        with self._opened() as raster:
            check_numbers(stored := np.dtype(raster.dtypes[0].replace("_int16", "64")), self.name)
            flags = {flag.name for band in raster.mask_flag_enums for flag in band}
            self._has_mask = flags != {"all_valid"} and "alpha" not in flags
            self._alphas = _alpha_bands(raster, self.name, options)
            self._bands = np.setdiff1d(raster.indexes, self._alphas).astype(int)
            self.georeference = raster.crs and raster.crs.to_wkt(), self._transform(raster)
            self._scales, self._offsets = np.array([raster.scales, raster.offsets])
            self._descriptions = tuple(raster.descriptions[band - 1] for band in self._bands)
            depth = raster.count if raster.profile.get("interleave") == "pixel" else 1
            self.shape = (len(self._bands), *raster.shape)
            self.unit = (depth, *raster.block_shapes[0])
        # GDAL silently ignores a mask file that it cannot read.
        mask = f"{self.name}.msk"
        has_mask_file = any(own.name.lower() == mask.lower() for own in sides)
        if has_mask_file and (not self._has_mask or flags == {"nodata"}):
            raise DataError(f"Cannot read {mask} as the mask of {self.name}. Restore or remove it.")
        self.masked = self._has_mask or bool(self._alphas) or self._nodata is not None
        self._is_packed = bool((self._scales != 1).any() or self._offsets.any())
        self.dtype = np.result_type(stored, *[np.float32] * self.masked, *[float] * self._is_packed)
        self.dims = ("band", "y", "x")
        if is_flat and len(self._bands) > 1:
            raise DataError(
                f"{self.name} has {len(self._bands)} bands, but files that are bands must hold "
                "one each. Leave it out with `columns`, or set `files_are` to tiles or dates."
            )
        if is_flat:
            self.shape, self.unit, self.dims = self.shape[1:], self.unit[1:], self.dims[1:]

    def _transform(self, raster: Any) -> Any:
        """Return the raster's affine transform, if need be from a remote world file.

        GDAL finds a remote world file, but cannot read lines of text through rasterio.
        """
        import affine

        if self.is_remote and raster.transform.is_identity:
            for path, file in self._files.items():
                if path.lower().endswith(_WORLD_FILE_ENDINGS):
                    with file.reading():
                        return affine.loadsw(file.read(0, file.size).decode())
        return raster.transform

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Yield the open rasterio dataset, and check that no file of it has changed."""
        rasterio, file = rasterio_for(self.name), self._file
        for own in self._files.values():
            if own is not file:
                own.confirm()
        with file.reading(), deferred_errors() as errors:
            path, opener = file.name, None
            if file.is_remote:
                path = _REMOTE + PurePosixPath(file.name).suffix
                opener = functools.partial(self._open_remote, errors)
            driver = "VRT" if path.lower().endswith(".vrt") else "GTiff"
            with rasterio.open(path, driver=driver, opener=opener) as raster:
                yield raster

    def _open_remote(self, errors: list[Exception], path: str, mode: str = "rb") -> GuardedFile:
        """Open the remote GeoTIFF, or one of its side files, when GDAL asks for it.

        `path` is the stand-in name that GDAL was given, such as "remote.tif". Any other name raises
        `FileNotFoundError`. Errors in opening or reading are appended to `errors`, since GDAL would
        hide them.
        """
        try:
            if file := self._files.get(path):
                return GuardedFile(file.open(), errors)
        except Exception as error:  # GDAL would take any error to mean that there is no such file.
            errors.append(error)
        raise FileNotFoundError(path)

    def read(self, selection: tuple[Any, ...]) -> Array:
        *bands, rows, columns = selection
        numbers = self._bands[bands[0]] if bands else self._bands
        with self._opened() as raster:
            window = ((rows.start, rows.stop), (columns.start, columns.stop))
            stored = raster.read(numbers.tolist(), window=window, masked=self._has_mask)
            alphas = [raster.read(alpha, window=window) for alpha in self._alphas]
        values = np.ma.filled(stored.astype(self.dtype, copy=False), np.nan if self.masked else 0)
        for alpha in alphas:
            values = np.where(alpha > 0, values, np.nan)
        if self._is_packed:
            along = (numbers - 1, None, None)
            values = values * self._scales[along] + self._offsets[along]
        values = cf.without_nodata(np.ma.getdata(stored), self._nodata, values)
        return values if bands else values[0]

    def probe(self) -> None:
        with self._opened():
            pass

    def names_along(self, axis: int) -> tuple[str, ...] | None:
        """Return the bands' names for axis 0, and None for any other axis.

        The names are the bands' descriptions if each has its own, or else their numbers. If the
        setting `columns` names the bands as "1" or as "band_1", that form is returned instead.
        """
        if axis != 0:
            return None
        are_names = all(self._descriptions) and len(set(self._descriptions)) == len(self._bands)
        numbers = tuple(map(str, self._bands))
        variables = tuple(f"band_{number}" for number in numbers)  # As rioxarray names them.
        first = self._descriptions if are_names else numbers
        return cf.matching_names(self._columns, first, numbers, variables)

    def coordinates(self, dims: tuple[str, ...]) -> cf.Coordinates:
        """Return the x and y of the cells' centres and the CRS, in rioxarray's form."""
        wkt, transform = self.georeference
        if not wkt and transform.is_identity:
            return cf.Coordinates()
        attributes = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
        attributes |= {"crs_wkt": wkt, "spatial_ref": wkt} if wkt else {}
        arrays = {"spatial_ref": cf.InMemoryCoordinate((), 0, attributes)}
        steps = {"y": (transform.f, transform.e), "x": (transform.c, transform.a)}
        for (dim, (edge, step)), side in zip(steps.items(), self.shape[-2:], strict=True):
            if dim in dims and transform.b == transform.d == 0:
                centres = edge + step * (np.arange(side) + 0.5)
                arrays[dim] = cf.InMemoryCoordinate((dim,), centres, {})
        return cf.Coordinates(dict(arrays), "spatial_ref")


def _stem_of(location: str) -> str:
    """Return a path or URL without its ending."""
    return location.removesuffix(PurePosixPath(location).suffix)


def _alpha_bands(raster: Any, name: str, options: ReadOptions) -> list[int]:
    """Return the numbers, from 1, of the raster's alpha (transparency) bands that serve as masks.

    A band is not a mask if `options.columns` names it, if it is the only band, or if it seems to
    hold measurements. `name` names the file in notices to `options.listener`.
    """
    alphas, wanted = [], set(options.columns or ())
    for band, kind in enumerate(raster.colorinterp, 1):
        is_wanted = wanted & {str(band), f"band_{band}", raster.descriptions[band - 1]}
        if kind.name != "alpha" or is_wanted or raster.count == 1:
            continue
        # Unless it is told otherwise, GDAL marks the last of any four bands of bytes as alpha.
        is_by_default = band == raster.count == 4 and raster.dtypes[3] == "uint8"
        if is_by_default and _holds_measurements(raster, name, options):
            options.listener.notice(f"{name}: band 4 is marked as alpha, but holds measurements.")
            continue
        alphas.append(band)
        options.listener.notice(
            f"{name}: band {band} is alpha, and is taken as a mask. To cluster it too, list the "
            "bands in `columns`."
        )
    return alphas


def _holds_measurements(raster: Any, name: str, options: ReadOptions) -> bool:
    """Return whether a fourth 8-bit band holds measurements rather than alpha.

    It is judged from windows across the whole raster. Raise if that is unclear and `columns` is
    unset.
    """
    last_starts = (max(0, side - _WINDOW) for side in raster.shape)
    starts = (np.unique(np.linspace(0, last, _WINDOWS, dtype=int)) for last in last_starts)
    windows = (((y, y + _WINDOW), (x, x + _WINDOW)) for y, x in itertools.product(*starts))
    sample = np.concatenate([raster.read(4, window=window).ravel() for window in windows])
    counts = np.bincount(sample, minlength=256)[1:]
    if counts.max() >= _SURELY_ALPHA * counts.sum():
        return False
    if counts[-1] < _SURELY_MEASURED * counts.sum():
        return True
    if options.columns:
        return False
    raise AmbiguousInputError(
        f"{name}: band 4 is marked as alpha, but may hold measurements. List the bands to cluster "
        "in `columns`. If band 4 is not among them, it is the mask.",
        {"columns": ["1", "2", "3"]},
    )


def side_files_of(location: str) -> dict[str, FileVersion]:
    """Return the files beside a raster from which GDAL takes a mask, nodata, scale or grid."""
    beside = [(location, ending) for ending in (".aux.xml", ".aux", ".msk")]
    beside += [(_stem_of(location), ending) for ending in (".aux", *_WORLD_FILE_ENDINGS)]
    # GDAL also tries upper case. On a remote store, that is worth a request only beside a .TIF.
    spellings = [str.lower]
    if not is_url(location) or PurePosixPath(location).suffix.isupper():
        spellings.append(str.upper)
    found = {}
    for name in (stem + spell(ending) for stem, ending in beside for spell in spellings):
        fs, path = filesystem(name)
        # Without the right to list a bucket, S3 forbids keys that do not exist.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            # Some web servers answer any request with a page.
            if fs.info(path).get("mimetype") != "text/html":
                found[name] = StoredFile(name, "a GeoTIFF's side file").version
    return found


def vrt_sources(location: str, above: tuple[str, ...] = ()) -> dict[str, FileVersion]:
    """Return the files from which a VRT takes its values. `above` are the VRTs that include it.

    Raise unless all are local files: GDAL would fetch others without our checks and time limits.
    """
    found = side_files_of(location)
    with (file := StoredFile(location, "a VRT")).reading(), file.open() as stream:
        elements = ElementTree.parse(stream).iter()
    for element in (e for e in elements if e.tag.lower() in ("sourcefilename", "sourcedataset")):
        is_relative = "1" in (v for key, v in element.items() if key.lower() == "relativetovrt")
        path = Path(location).parent / (element.text or "")
        name = os.path.normpath(path)
        is_settled = is_relative or Path(element.text or "").is_absolute()
        if file.is_remote or not is_settled or not path.is_file() or name in above:
            raise DataError(
                f"{location} refers to {(element.text or '').partition('?')[0]!r}, which must be "
                "another file on this file system, by a path that is absolute or relative to the "
                "VRT. Restore it, or give the rasters themselves as the input."
            )
        is_nested = name.lower().endswith(".vrt")
        found |= vrt_sources(name, (*above, location)) if is_nested else side_files_of(name)
        found[name] = StoredFile(name, "a raster").version
    return found


#: The endings of GDAL's own files, and of the metadata that comes with satellite scenes.
SIDE_ENDINGS = (*_WORLD_FILE_ENDINGS, ".aux", ".msk", ".ovr", ".prj", ".xml", ".txt", ".json")
