"""Opening Zarr groups, and finding the arrays in them that hold the rows.

If several arrays could be meant, the error suggests settings. NetCDF files get the same
suggestions.
"""

import difflib
import re
import warnings
import zipfile
from typing import Any, get_args

import zarr

from kmeans_dask import defaults
from kmeans_dask.errors import AmbiguousInputError, DataError, KMeansDaskError
from kmeans_dask.io import atomic, cf, grids, joining
from kmeans_dask.io.columns import Column
from kmeans_dask.io.filesystems import Location, absolute, filesystem, is_http, is_url, zarr_store
from kmeans_dask.io.formats.anndata import Hierarchy
from kmeans_dask.io.listing import ZARR_MARKS
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.zarr import arrays
from kmeans_dask.io.zarr.arrays import ZarrReader, dims_of, name_of

#: The attributes by which the CF conventions mark classes and bit fields.
_FLAGS = ("flag_values", "flag_masks", "flag_meanings")
#: Words in the names of Sentinel's, Landsat's and home-made class masks.
_MASK_WORDS = {
    *("mask", "fmask", "scl", "qa", "qa60", "flag", "flags", "label", "labels"),
    *("class", "classes", "classification", "landcover"),
}


def ambiguity(message: str, group: Any, candidates: dict[str, Any]) -> AmbiguousInputError:
    """Return the error for a group in which it is unclear which array holds the rows.

    `message` is the start of its text. `candidates` are the possible arrays, by path. The error
    suggests a value of `array` or `columns` that picks the likeliest.
    """
    message += " Name the points with `array`, or one array per feature with `columns`."
    if not candidates:
        return AmbiguousInputError(message)
    has_anndata_names = any(name == "X" or name.startswith("obsm/") for name in candidates)
    is_anndata = has_anndata_names or group.attrs.get("encoding-type") == "anndata"
    names, reason = _in_anndata(candidates) if is_anndata else _in_raster(candidates)
    if others := [f"{name} {a.shape}" for name, a in candidates.items() if name not in names]:
        reason += f" The other arrays are {', '.join(others)}."
    settings: dict[str, object] = {"array": names[0]} if len(names) == 1 else {"columns": names}
    return AmbiguousInputError(message, settings if names else {}, reason)


def _in_anndata(candidates: dict[str, Any]) -> tuple[list[str], str]:
    """Choose the likeliest matrix of rows among an AnnData's arrays, which are given by path.

    Return a list with its path, and a sentence that explains the choice. Both are empty if no array
    suits.
    """
    if "X" in candidates:
        return ["X"], "X is where AnnData keeps its data."
    # Only obsm and layers have a row for each observation, and features as columns.
    if not (by_row := [name for name in candidates if name.startswith(("obsm/", "layers/"))]):
        return [], ""
    name = max(by_row, key=lambda name: (name == "obsm/X_pca", candidates[name].size))
    return [name], f"There is no dense X, so {name} stands for it."


def _in_raster(candidates: dict[str, Any]) -> tuple[list[str], str]:
    """Return the names of a raster's likeliest arrays of measurements, and the reason for them."""
    measured = {n: a for n, a in candidates.items() if not _is_mask(n, a)} or candidates
    masks = ", ".join(name for name in candidates if name not in measured)
    note = f" Left out as a class mask, by name, type or flags: {masks}." if masks else ""
    largest = max(measured, key=lambda name: measured[name].size)
    dims = dims_of(measured[largest])
    alike = [name for name, array in measured.items() if dims and dims_of(array) == dims]
    if alike[1:]:
        return alike, f"These variables share the dimensions {dims}.{note}"
    return [largest], f"{largest} is the largest array.{note}"


def _is_mask(name: str, array: Any) -> bool:
    """Return whether an array looks like a class mask, by its type, its name or its CF flags."""
    is_boolean = array.dtype.kind == "b" or array.attrs.get("dtype") == "bool"
    is_named = not _MASK_WORDS.isdisjoint(re.findall("[a-z0-9]+", name.lower()))
    return is_boolean or is_named or any(flag in array.attrs for flag in _FLAGS)


#: The names of the arrays of rows and of ids, in the groups that kmeans-dask writes.
POINTS = "points"
IDS = "ids"
#: The attribute of an ingested table that maps its id, weight and label columns to arrays.
ROLES = "kmeans_dask_columns"


def open_node(location: "Location | zarr.Group | zarr.Array[Any]") -> Any:
    """Open the Zarr array or group at a path or URL, for reading. An open one gains retries."""
    if isinstance(location, zarr.Group | zarr.Array):
        return arrays.resolved(location)
    fs, path = filesystem(location)
    # Zarr refuses rectilinear chunk grids without this setting.
    zarr.config.set({"array.rectilinear_chunks": True})
    try:
        is_zipped = path.lower().endswith(".zip") and not is_url(location)
        inside = _root_in_zip(path) if is_zipped else None
        # Consolidated metadata goes stale when an array grows.
        store = arrays.retrying(zarr_store(location))
        node = zarr.open(store, path=inside, mode="r", use_consolidated=False)
        is_ours = "kmeans_dask" in node.attrs
        if is_ours and not is_http(fs) and atomic.unfinished_members(absolute(location)):
            # While kmeans-dask replaces a group, only its consolidated metadata is consistent.
            return zarr.open(store, mode="r")
        return node
    except KMeansDaskError:
        raise
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        # This is asked only after a failure, because a web server need not answer for a folder.
        if isinstance(error, FileNotFoundError) and not fs.exists(path):
            raise DataError(f"{absolute(location)} does not exist. Check the path.") from error
        raise _unreadable(str(location), error) from error


def _unreadable(name: str, error: Exception) -> DataError:
    """Return the error for a store that Zarr cannot open."""
    if "rectilinear" in str(error):
        return DataError(
            f"{name} has a rectilinear `chunk_grid`, which zarr {zarr.__version__} cannot read. "
            "Install zarr 3.2 or later, which needs Python 3.12, or store it in regular chunks."
        )
    return DataError(
        f"Cannot open {name} as a Zarr store: {error}. Other inputs are known by their "
        f"endings, or by `format`: {', '.join(get_args(defaults.FormatName))}."
    )


def _root_in_zip(path: str) -> str:
    """Return the path of the Zarr root in a zip file. Zipping a folder puts it one level down."""
    with zipfile.ZipFile(path) as archive:
        entries = [name.rpartition("/") for name in archive.namelist()]
    return min((folder for folder, _, name in entries if name in ZARR_MARKS), key=len, default="")


def arrays_in(group: Any) -> dict[str, Any]:
    """Return all the arrays in a group and its subgroups, by path, in sorted order."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Zarr warns of each stray file.
            members = dict(group.members(max_depth=None))
    except (ValueError, TypeError) as error:
        raise _unreadable(name_of(group), error) from error
    return {name: members[name] for name in sorted(members) if hasattr(members[name], "shape")}


def _listing(group: Any) -> str:
    """Describe a group's arrays and their shapes, for a message."""
    shapes = [f"{name} {array.shape}" for name, array in arrays_in(group).items()]
    return ", ".join(shapes[:30]) + (", …" if shapes[30:] else "") or "no arrays that can be listed"


def found_in(group: Any, name: str) -> Any:
    """Return a group's array or subgroup by its path, or None if there is none.

    In a table that `ingest` wrote, `name` may also be the original name of the column of ids,
    weights or labels.
    """
    try:
        return group.get(group.attrs.get(ROLES, {}).get(name, name).strip("/"))
    except (ValueError, TypeError) as error:
        raise _unreadable(f"{name_of(group)}/{name}", error) from error


def member(group: Any, name: str) -> Any:
    """Return a group's array of that name, or raise an error that says what the group holds.

    In a table that `ingest` wrote, `name` may be the original name of the column of ids, weights or
    labels. If it names a subgroup, return the one array there that could hold rows.
    """
    if isinstance(group, zarr.Array):
        raise DataError(
            f"{name_of(group)} is a single array, so it has no member {name!r}. "
            "Give the path of a group, or leave the name out."
        )
    if (node := found_in(group, name)) is None:
        paths = list(arrays_in(group))
        columns = [re.sub("^obs/|/codes$", "", path) for path in paths]
        close = difflib.get_close_matches(name, paths + columns, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It holds: {_listing(group)}."
        raise DataError(f"{name_of(group)} has no array {name!r}. {hint}")
    if isinstance(node, zarr.Group) and "indptr" in node:
        raise DataError(
            f"{name_of(node)} is a sparse matrix, which can only hold the rows. "
            f"Name another. The store holds: {_listing(group)}."
        )
    return only_candidate(node)


def candidates_among(members: dict[str, Any]) -> dict[str, Any]:
    """Return a group's arrays that could hold the rows: numeric ones that are not coordinates.

    Arrays of one dimension count only if there are no others.
    """
    listed = (a.attrs.get(key, "") for a in members.values() for key in ("coordinates", "bounds"))
    coordinates = " ".join(map(str, listed)).split()
    others = {n: a for n, a in members.items() if dims_of(a) != (n,) and n not in coordinates}
    numeric = {n: array for n, array in others.items() if array.dtype.kind in "biuf" and array.ndim}
    return {name: array for name, array in numeric.items() if array.ndim > 1} or numeric


def only_candidate(group: Any) -> Any:
    """Return the one array of a group that could hold the rows, or raise if that is unclear."""
    if isinstance(group, zarr.Array):
        return group
    if "kmeans_dask" in group.attrs and POINTS in group:
        return group[POINTS]
    candidates = candidates_among(members := arrays_in(group))
    sparse = [name.rpartition("/")[0] for name in members if name.split("/")[-1] == "indptr"]
    if len(candidates) == 1 and not sparse:
        return next(iter(candidates.values()))
    note = f" {sparse[0] or 'It'} is a sparse matrix." if sparse else ""
    usable = {name: a for name, a in candidates.items() if a.ndim > 1 or not sparse}
    raise ambiguity(f"{name_of(group)} holds {_listing(group)}.{note}", group, usable)


class ZarrHierarchy(Hierarchy):
    """The arrays of a Zarr store, by path, as rows or as columns."""

    def __init__(self, node: Any, options: ReadOptions) -> None:
        self._node = node
        super().__init__(name_of(node), options)
        roles = node.attrs.get(ROLES, {})
        self.own_ids = next((name for name in roles if roles[name] == IDS), self.own_ids)

    def attributes(self, path: str) -> dict[str, Any] | None:
        if path and isinstance(self._node, zarr.Array):
            return None
        node = found_in(self._node, path) if path else self._node
        return None if node is None else dict(node.attrs)

    def array_reader(self, path: str, options: ReadOptions) -> grids.ArrayReader:
        return ZarrReader(member(self._node, path), options)

    def array(self, path: str) -> cf.LazyArray:
        found = arrays.ConfirmedArray(array := member(self._node, path), self.options)
        # Some absent chunks are normal. Zarr does not store a chunk that is one id of 0, such as
        # the first day of a series, and anndata does not store a chunk of only the first category.
        is_usual = max(found.unit, default=1) == 1 or self.is_anndata
        if (absent := found.manifest.first_absent) and not is_usual:
            arrays.report_absent_chunks(
                f"{found.name} lacks the chunk {absent[0]}, so all of its rows would get the "
                f"value {array.fill_value!r}. If data was lost, restore it. If that value is "
                "meant, set `absent_chunks: fill`.",
                self.options,
            )
        return found

    def column(self, name: str) -> Column:
        column = super().column(name)
        if self._node.attrs.get(ROLES, {}).get(name) == IDS:
            column.former_type = member(self._node, name).attrs.get("type")
        return column


def source_in(nodes: list[Any], options: ReadOptions) -> grids.GridSource:
    """Return the rows of Zarr arrays or groups, one after another, as a source.

    If `options.columns` names arrays of a group, each of them is one feature. Otherwise the rows
    are in `options.array`, or in the one array of the group that could hold them.
    """
    node, columns = nodes[0], options.columns or ()
    name = ", ".join(map(name_of, nodes))

    def joined(key: str | None) -> grids.ArrayReader:
        parts = (member(n, key) if key else only_candidate(n) for n in nodes)
        return joining.join_arrays(name, [ZarrReader(part, options) for part in parts])

    if isinstance(node, zarr.Group) and columns and not options.array:
        if "kmeans_dask" not in node.attrs and any(key in node for key in columns):
            features = list(map(joined, columns))
            grids.check_stacking(options, name, features[0].dims or ())
            return grids.stack_of(name, features, columns, options)
        try:
            only_candidate(node)
        except DataError:
            member(node, columns[0])  # This raises a clearer error if the column is absent.
            raise
    return grids.source_of(joined(options.array), options)
