"""Finding the arrays that were meant in a Zarr store."""

import difflib
import warnings
import zipfile
from typing import Any, get_args

import zarr

from kmeans_dask import defaults
from kmeans_dask.data.fingerprints import ZARR_MARKS
from kmeans_dask.data.stores.conventions import dims_of
from kmeans_dask.data.stores.resolving import name_of, retrying
from kmeans_dask.data.stores.suggestions import likeliest
from kmeans_dask.errors import AmbiguousInputError, DataError, KMeansDaskError
from kmeans_dask.locations import Location, absolute, filesystem, is_url, zarr_store
from kmeans_dask.locations.file_systems import is_http
from kmeans_dask.locations.writing import unfinished_members

#: Where our own stores keep their rows.
POINTS = "points"
IDS = "ids"
#: The attribute in which a converted table says which array holds each special column.
ROLES = "kmeans_dask_columns"


def open_node(location: Location) -> Any:
    fs, path = filesystem(location)
    zarr.config.set({"array.rectilinear_chunks": True})  # Without it, Zarr refuses to open them.
    try:
        is_zipped = path.lower().endswith(".zip") and not is_url(location)
        inside = _root_in_zip(path) if is_zipped else None
        # Consolidated metadata goes stale when an array grows.
        store = retrying(zarr_store(location))
        node = zarr.open(store, path=inside, mode="r", use_consolidated=False)
        if (
            "kmeans_dask" in node.attrs
            and not is_http(fs)
            and unfinished_members(absolute(location))
        ):
            # While one of our groups is being replaced, only that metadata is of one version.
            return zarr.open(store, mode="r")
        return node
    except KMeansDaskError:
        raise
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        # Asked only now, because a web server need not answer for a folder.
        if isinstance(error, FileNotFoundError) and not fs.exists(path):
            raise DataError(f"{absolute(location)} does not exist. Check the path.") from error
        raise _unreadable(str(location), error) from error


def _unreadable(name: str, error: Exception) -> DataError:
    if "rectilinear" in str(error):
        return DataError(
            f"{name} has a rectilinear `chunk_grid`, which zarr {zarr.__version__} cannot read. "
            "Install zarr 3.2 or later, which needs Python 3.12, or store it in regular chunks."
        )
    return DataError(
        f"Cannot open {name} as a Zarr store: {error}. Other inputs are known by their "
        f"endings, or by `format`: {', '.join(get_args(defaults.Format))}."
    )


def _root_in_zip(path: str) -> str:
    """Zipping a store's folder, and not its content, puts it one level down."""
    with zipfile.ZipFile(path) as archive:
        entries = [name.rpartition("/") for name in archive.namelist()]
    return min((folder for folder, _, name in entries if name in ZARR_MARKS), key=len, default="")


def arrays_in(group: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Zarr warns of each stray file.
            members = dict(group.members(max_depth=None))
    except (ValueError, TypeError) as error:
        raise _unreadable(name_of(group), error) from error
    return {name: members[name] for name in sorted(members) if hasattr(members[name], "shape")}


def _listing(group: Any) -> str:
    shapes = [f"{name} {array.shape}" for name, array in arrays_in(group).items()]
    return ", ".join(shapes[:30]) + (", …" if shapes[30:] else "") or "no arrays that can be listed"


def found_in(group: Any, name: str) -> Any:
    try:
        return group.get(group.attrs.get(ROLES, {}).get(name, name).strip("/"))
    except (ValueError, TypeError) as error:
        raise _unreadable(f"{name_of(group)}/{name}", error) from error


def member(group: Any, name: str) -> Any:
    """The array of that name, or the one that `ingest` made from a column of that name."""
    if isinstance(group, zarr.Array):
        raise DataError(
            f"{name_of(group)} is a single array, so it has no member {name!r}. "
            "Give the path of a group, or leave the name out."
        )
    if (node := found_in(group, name)) is None:
        close = difflib.get_close_matches(name, list(arrays_in(group)), 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It holds: {_listing(group)}."
        raise DataError(f"{name_of(group)} has no array {name!r}. {hint}")
    if isinstance(node, zarr.Group) and "indptr" in node:
        raise DataError(
            f"{name_of(node)} is a sparse matrix, which can only hold the rows. "
            f"Name another. The store holds: {_listing(group)}."
        )
    return node if isinstance(node, zarr.Array) else only_candidate(node)


def candidates_among(arrays: dict[str, Any]) -> dict[str, Any]:
    """Those that could be the points: numbers that are no coordinates."""
    beside = [
        str(a.attrs.get(key, "")) for a in arrays.values() for key in ("coordinates", "bounds")
    ]
    numeric = {
        name: array
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and array.ndim and dims_of(array) != (name,)
        if name not in " ".join(beside).split()
    }
    return {name: array for name, array in numeric.items() if array.ndim > 1} or numeric


def only_candidate(group: Any) -> Any:
    """The one array of a group that could be the points."""
    if "kmeans_dask" in group.attrs and POINTS in group:
        return group[POINTS]
    candidates = candidates_among(arrays := arrays_in(group))
    sparse = [name.rpartition("/")[0] for name in arrays if name.split("/")[-1] == "indptr"]
    if len(candidates) == 1 and not sparse:
        return next(iter(candidates.values()))
    note = f" {sparse[0] or 'It'} is a sparse matrix." if sparse else ""
    usable = {name: a for name, a in candidates.items() if a.ndim > 1 or not sparse}
    raise AmbiguousInputError(
        f"{name_of(group)} holds {_listing(group)}.{note} Name the points with `array`, or one "
        "array per feature with `columns`.",
        *likeliest(group, usable),
    )
