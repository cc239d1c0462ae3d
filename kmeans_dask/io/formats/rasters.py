"""The formats GeoTIFF and VRT: one raster, or several files that are bands, dates or tiles.

`Bands` reads one file, and the side files that it depends on, through rasterio.
"""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np

from kmeans_dask import defaults, events
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.io import cf, grids, joining, source
from kmeans_dask.io.filesystems import FileVersion, GuardedFile, deferred_errors, filesystem, is_url
from kmeans_dask.io.formats.base import ARRAY_SETTINGS, Format, Opened, has_ending
from kmeans_dask.io.manifest import Manifest, StoredFile, import_extra
from kmeans_dask.io.options import ReadOptions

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


class Bands(grids.ArrayReader):
    """The bands of one GeoTIFF as a (band, y, x) array, scaled and with NaN where masked.

    `sides` are the input's side files.
    """

    def __init__(self, file: StoredFile, sides: list[StoredFile], options: ReadOptions) -> None:
        self._file, self.name, self.is_remote = file, file.name, file.is_remote
        self._nodata, self._columns = options.nodata, options.columns
        self._is_positional = options.positional
        stem = _stem_of(self.name)
        beside = [own for own in (file, *sides) if own.name.startswith(f"{stem}.")]
        #: The file and its side files, by the names that GDAL is given for a remote one.
        self._files = {_REMOTE + own.name.removeprefix(stem): own for own in beside}
        with self._opened() as raster:
            stored = np.dtype(raster.dtypes[0].replace("_int16", "64"))
            source.check_numbers(stored, self.name)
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

    def flattened(self) -> Self:
        """Make this a (y, x) array, and return it. Raise unless the file has just one band."""
        if len(self._bands) > 1:
            raise DataError(
                f"{self.name} has {len(self._bands)} bands, but files that are bands must hold "
                "one each. Leave it out with `columns`, or set `files_are` to tiles or dates."
            )
        self.shape, self.unit, self.dims = self.shape[1:], self.unit[1:], ("y", "x")
        return self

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
        Bands without descriptions take a model's names in their order, as an array's columns do.
        """
        if axis != 0:
            return None
        are_names = all(self._descriptions) and len(set(self._descriptions)) == len(self._bands)
        numbers = tuple(map(str, self._bands))
        variables = tuple(f"band_{number}" for number in numbers)  # As rioxarray names them.
        first = self._descriptions if are_names else numbers
        wanted = self._columns or ()
        if self._is_positional and not any(self._descriptions) and len(wanted) == len(numbers):
            first = wanted if {*numbers, *variables}.isdisjoint(wanted) else first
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
        return cf.Coordinates(arrays, "spatial_ref")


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
    is_measured = counts[-1] < _SURELY_MEASURED * counts.sum()
    if is_measured or options.columns:
        return is_measured
    raise AmbiguousInputError(
        f"{name}: band 4 is marked as alpha, but may hold measurements. List the bands to cluster "
        "in `columns`. If band 4 is not among them, it is the mask.",
        {"columns": ["1", "2", "3"]},
    )


def _side_files(location: str) -> dict[str, FileVersion]:
    """Return the files beside a raster from which GDAL takes a mask, nodata, scale or grid."""
    beside = [(location, ending) for ending in (".aux.xml", ".aux", ".msk")]
    beside += [(_stem_of(location), ending) for ending in (".aux", *_WORLD_FILE_ENDINGS)]
    # GDAL also tries upper case. On a remote store, that is worth a request only beside a .TIF.
    may_be_upper = not is_url(location) or PurePosixPath(location).suffix.isupper()
    spellings = [str.lower, str.upper] if may_be_upper else [str.lower]
    found = {}
    for name in (stem + spell(ending) for stem, ending in beside for spell in spellings):
        fs, path = filesystem(name)
        # Without the right to list a bucket, S3 forbids keys that do not exist.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            # Some web servers answer any request with a page.
            if fs.info(path).get("mimetype") != "text/html":
                found[name] = StoredFile(name, "a GeoTIFF's side file").version
    return found


def _vrt_sources(location: str, above: tuple[str, ...] = ()) -> dict[str, FileVersion]:
    """Return the files from which a VRT takes its values. `above` are the VRTs that include it.

    Raise unless all are local files: GDAL would fetch others without our checks and time limits.
    """
    found = _side_files(location)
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
        found |= _vrt_sources(name, (*above, location)) if is_nested else _side_files(name)
        found[name] = StoredFile(name, "a raster").version
    return found


class Tile(NamedTuple):
    """One of the rasters whose cells follow one another in an input's rows, each in C order."""

    name: str  #: The file's path below the folder of all the tiles.
    first_row: int
    shape: tuple[int, int]
    crs: str  #: As WKT, or "" if the raster has none.
    transform: tuple[float, ...]  #: The six numbers of GDAL's geotransform.


#: The array of labels.zarr that holds each field of `Tile`.
_TILE_ARRAYS = ("tile", "tile_first_row", "tile_shape", "tile_crs", "tile_transform")
#: The dimensions of each of those arrays.
_TILE_DIMS = (("tile",), ("tile",), ("tile", "tile_axis"), ("tile",), ("tile", "tile_term"))


def tiles_in(labels: Any) -> list[Tile]:
    """Return the tiles of a Zarr group of labels, or an empty list if its input had none."""
    if "tile_first_row" not in labels:
        return []
    return list(map(Tile, *(labels[name][...].tolist() for name in _TILE_ARRAYS)))


def _open(data: Manifest, options: ReadOptions) -> Opened:
    """Open one raster, or several as `files_are` or else their grids say."""
    files = data.stored_files("a raster", trust := options.trusts_marks)
    sides = [StoredFile(name, "a side file", trust, v) for name, v in data.side_files.items()]
    for mask in (side for side in sides if side.name.lower().endswith(".msk")):
        # GDAL would open a mask of any format, also one that refers to files on this machine.
        if mask.is_remote and mask.read(0, 2) not in (b"II", b"MM"):
            raise DataError(f"{mask.name} is no TIFF mask. Restore or remove it.")
    first, quiet = Bands(files[0], sides, options), replace(options, listener=events.Listener())
    kind, names, wanted = options.files_are, _band_names(data.locations), set(options.columns or ())
    if len(files) == 1 and kind in (None, "bands"):
        return Opened(grids.source_of(first, options))
    if not kind and wanted <= set(names) and not wanted <= set(first.names_along(0) or ()):
        kind = "bands"  # The files that `columns` leaves out may lie on any grid.
    if kind != "bands":
        rasters = [first, *(Bands(file, sides, quiet) for file in files[1:])]
        kind = kind or _kind_of(rasters)
        options.listener.notice(f"The {len(files):,} files of {data} are read as {kind}.")
        bare = [own for own in rasters if not own.masked]
        if kind != "bands" and 0 < len(bare) < len(rasters):
            problem = f"{bare[0].name} declares no nodata value or mask, but other files do"
            options.listener.warning(f"{problem}. If it has empty cells, set `nodata`.")
    if kind == "tiles":
        return Opened(_tiles(data.name, rasters, quiet))
    if kind == "bands":
        if options.feature_dim not in (None, "band", 0):
            raise DataError(f"Each file of {data} is one feature. Leave `feature_dim` out.")
        taken, picked = grids.picked_columns(names, options, data.name)
        files = files if taken is None else [files[place] for place in taken]
        rasters = [Bands(file, sides, quiet).flattened() for file in files]
    if odd := next((own for own in rasters if own.georeference != rasters[0].georeference), None):
        raise _other_grid(odd, rasters[0])
    if kind == "bands":
        return Opened(grids.stack_of(data.name, rasters, picked, options))
    options = replace(options, feature_dim="band") if options.feature_dim is None else options
    return Opened(grids.source_of(joining.join_arrays(data.name, rasters, are_dates=True), options))


def _other_grid(raster: Bands, first: Bands) -> DataError:
    return AmbiguousInputError(
        f"{raster.name} lies on another grid than {first.name}. Resample it, or leave it out with "
        "`columns`. If the files are tiles that overlap, set `files_are: tiles`."
    )


def _kind_of(rasters: list[Bands]) -> defaults.FilesAre:
    """Return "bands", "dates" or "tiles", as the files' grids suggest. Raise if that is unclear."""
    first, counts = rasters[0], {raster.shape[0] for raster in rasters}
    if len(counts) > 1:
        raise DataError(
            f"The files beside {first.name} have {' or '.join(map(str, sorted(counts)))} bands. "
            "Bands need a file each, and tiles or dates the same bands in every file. Name the "
            "files to read with a glob."
        )
    if len({(raster.georeference, raster.shape) for raster in rasters}) == 1:
        has_place = not first.georeference[1].is_identity
        return "bands" if counts == {1} else "dates" if has_place else "tiles"
    # The bands of one scene follow one another by name, and may differ in their resolution.
    for a, b in itertools.pairwise(rasters if counts == {1} else ()):
        (crs, ours), (their_crs, theirs) = a.georeference, b.georeference
        middle = _applied(~ours, *_applied(theirs, b.shape[2] / 2, b.shape[1] / 2))
        if crs == their_crs and 0 < middle[0] < a.shape[2] and 0 < middle[1] < a.shape[1]:
            if a.georeference != b.georeference or a.shape != b.shape:
                raise _other_grid(b, a)
            odd = next(r for r in rasters if (r.georeference, r.shape) != (a.georeference, a.shape))
            raise AmbiguousInputError(
                f"{a.name} and {b.name} may be bands of one scene, but {odd.name} lies on another "
                "grid. Resample it, or join each scene's bands in one file, as `gdalbuildvrt "
                "-separate` does. If every file holds the same band, set `files_are: tiles`."
            )
    return "tiles"


def _applied(transform: Any, x: float, y: float) -> Any:
    """Apply an affine transform to a point. Its library's operator for that differs by version."""
    return np.reshape(transform, (3, 3))[:2] @ (x, y, 1)


def _tiles(name: str, rasters: list[Bands], options: ReadOptions) -> joining.JoinedRows:
    """Return the cells of all the rasters as rows. A tile outside `select` is left out."""
    if options.feature_dim not in (None, "band", 0):
        raise DataError(f"The features of the tiles in {name} are bands. Leave `feature_dim` out.")
    n_folders = _n_shared([raster.name.split("/")[:-1] for raster in rasters])
    sources: list[grids.GridSource] = []
    tiles, n_rows = dict[str, Tile](), 0
    for raster in rasters:
        with contextlib.suppress(EmptyInputError):
            sources.append(rows := grids.source_of(raster, replace(options, feature_dim="band")))
            rows.grid = cf.Coordinates()  # They would go to every worker.
            if rows.feature_names != sources[0].feature_names:
                raise DataError(
                    f"{rows.name} has the bands {rows.feature_names}, and {sources[0].name} has "
                    f"{sources[0].feature_names}. List the bands to cluster in `columns`."
                )
            crs, transform = raster.georeference
            x, y = _applied(transform, *(rows.window.get(d, range(1)).start for d in ("x", "y")))
            transform = x, transform.a, transform.b, y, transform.d, transform.e
            path = str(PurePosixPath(*raster.name.split("/")[n_folders:]).with_suffix(""))
            if path in tiles:
                raise DataError(f"Two tiles of {name} are named {path}. Rename one.")
            tiles[path] = Tile(path, n_rows, (rows.shape[0], rows.shape[1]), crs or "", transform)
            n_rows += rows.n_rows
    if not sources:
        raise EmptyInputError(f"No tile of {name} has a cell within `select`. Check its ranges.")
    fields = zip(_TILE_ARRAYS, _TILE_DIMS, zip(*tiles.values(), strict=True), strict=True)
    arrays = {key: cf.InMemoryCoordinate(dims, values, {}) for key, dims, values in fields}
    joined = joining.JoinedRows(name, sources, chosen=None)
    joined.window, joined.grid = sources[0].window, cf.Coordinates(arrays)
    return joined


def _n_shared(lists: list[list[str]]) -> int:
    """Return the length of the longest prefix that all the lists share."""
    by_place = zip(*lists, strict=False)
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, by_place)))


def _band_names(paths: list[str]) -> tuple[str, ...]:
    """Name each one-band file by the part of its path that differs from the others, as in "B04".

    The scene's own name is dropped, so a model that was fitted on one scene finds the same band
    names in another.
    """
    words = [re.split(r"([/_.-])", path) for path in paths]
    before = _n_shared(words)
    after = _n_shared([own[before:][::-1] for own in words])
    return tuple("".join(own[before : len(own) - after]) for own in words)


_SETTINGS = ARRAY_SETTINGS | {"files_are"}
#: The endings of GDAL's own files, and of the metadata that comes with satellite scenes.
_SIDES = (*_WORLD_FILE_ENDINGS, ".aux", ".msk", ".ovr", ".prj", ".xml", ".txt", ".json", ".vrt")
GEOTIFF = Format(
    "geotiff", has_ending("tiff?"), _open, _SETTINGS, side_endings=_SIDES, side_files_of=_side_files
)
VRT = replace(GEOTIFF, name="vrt", recognises=has_ending("vrt"), side_files_of=_vrt_sources)
