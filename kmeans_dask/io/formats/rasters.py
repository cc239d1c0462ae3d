"""The formats GeoTIFF and VRT: one raster, or several files that are bands, dates or tiles."""

import contextlib
import itertools
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.defaults import FilesAre
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.events import Listener
from kmeans_dask.io.cf import Coordinates, InMemoryCoordinate
from kmeans_dask.io.formats.base import ARRAY_SETTINGS, Format, Opened, has_ending
from kmeans_dask.io.formats.geotiff import SIDE_ENDINGS, Bands, side_files_of, vrt_sources
from kmeans_dask.io.grids import GridSource, picked_columns, source_of, stack_of
from kmeans_dask.io.joining import JoinedRows, join_arrays
from kmeans_dask.io.manifest import Manifest, StoredFile
from kmeans_dask.io.options import ReadOptions


class Tile(NamedTuple):
    """One of the rasters whose cells follow one another in an input's rows, each in C order."""

    name: str  #: The file's path below the folder of all the tiles.
    first_row: int
    shape: tuple[int, int]
    crs: str  #: As WKT, or "" if the raster has none.
    transform: tuple[float, ...]  #: The six numbers of GDAL's geotransform.


#: The array of labels.zarr that holds each field of `Tile`, with its dimensions after "tile".
TILE_ARRAYS = {
    "tile": (),
    "tile_first_row": (),
    "tile_shape": ("tile_axis",),
    "tile_crs": (),
    "tile_transform": ("tile_term",),
}


def tiles_in(labels: Any) -> list[Tile]:
    """Return the tiles of a Zarr group of labels, or an empty list if its input had none."""
    if "tile_first_row" not in labels:
        return []
    return list(map(Tile, *(labels[name][...].tolist() for name in TILE_ARRAYS)))


def _open(data: Manifest, options: ReadOptions) -> Opened:
    """Open one raster, or several as `files_are` or else their grids say."""
    files = data.stored_files("a raster", trust := options.trusts_marks)
    sides = [StoredFile(name, "a side file", trust, v) for name, v in data.side_files.items()]
    for mask in (side for side in sides if side.name.lower().endswith(".msk")):
        # GDAL would open a mask of any format, also one that refers to files on this machine.
        if mask.is_remote and mask.read(0, 2) not in (b"II", b"MM"):
            raise DataError(f"{mask.name} is no TIFF mask. Restore or remove it.")
    first, quiet = Bands(files[0], sides, options), replace(options, listener=Listener())
    kind, names, wanted = options.files_are, _band_names(data.locations), set(options.columns or ())
    if len(files) == 1 and kind in (None, "bands"):
        return Opened(source_of(first, options))
    if not kind and wanted <= set(names) and not wanted <= set(first.names_along(0) or ()):
        kind = "bands"  # The files that `columns` leaves out may lie on any grid.
    if kind != "bands":
        rasters = [first, *(Bands(file, sides, quiet) for file in files[1:])]
        kind = kind or _kind_of(rasters)
        options.listener.notice(f"The {len(files):,} files of {data} are read as {kind}.")
    if kind == "tiles":
        return Opened(_tiles(data.name, rasters, quiet))
    if kind == "bands":
        if options.feature_dim not in (None, "band", 0):
            raise DataError(f"Each file of {data} is one feature. Leave `feature_dim` out.")
        taken, picked = picked_columns(names, options, data.name)
        files = files if taken is None else [files[place] for place in taken]
        rasters = [Bands(file, sides, quiet, is_flat=True) for file in files]
    for raster in rasters:
        if raster.georeference != rasters[0].georeference:
            raise _other_grid(raster, rasters[0])
    if kind == "bands":
        return Opened(stack_of(data.name, rasters, picked, options))
    options = replace(options, feature_dim="band") if options.feature_dim is None else options
    return Opened(source_of(join_arrays(data.name, rasters, are_dates=True), options))


def _other_grid(raster: Bands, first: Bands) -> DataError:
    return AmbiguousInputError(
        f"{raster.name} lies on another grid than {first.name}. Resample it, or leave it out with "
        "`columns`. If the files are tiles that overlap, set `files_are: tiles`."
    )


def _kind_of(rasters: list[Bands]) -> FilesAre:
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


def _tiles(name: str, rasters: list[Bands], options: ReadOptions) -> JoinedRows:
    """Return the cells of all the rasters as rows. A tile outside `select` is left out."""
    if options.feature_dim not in (None, "band", 0):
        raise DataError(f"The features of the tiles in {name} are bands. Leave `feature_dim` out.")
    n_folders = _n_shared([raster.name.split("/")[:-1] for raster in rasters])
    sources: list[GridSource] = []
    tiles, n_rows = dict[str, Tile](), 0
    for raster in rasters:
        with contextlib.suppress(EmptyInputError):
            sources.append(rows := source_of(raster, replace(options, feature_dim="band")))
            rows.grid = Coordinates()  # They would go to every worker.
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
    fields = zip(TILE_ARRAYS.items(), zip(*tiles.values(), strict=True), strict=True)
    arrays = {key: InMemoryCoordinate(("tile", *dims), v, {}) for (key, dims), v in fields}
    joined = JoinedRows(name, sources, coordinates=Coordinates(dict(arrays)))
    joined.window = sources[0].window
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


GEOTIFF = Format(
    "geotiff",
    has_ending("tiff?"),
    _open,
    ARRAY_SETTINGS | {"files_are"},
    side_endings=(*SIDE_ENDINGS, ".vrt"),
    side_files_of=side_files_of,
)
VRT = replace(GEOTIFF, name="vrt", recognises=has_ending("vrt"), side_files_of=vrt_sources)
