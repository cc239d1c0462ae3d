"""Opening an input: from a path or an object, and its settings, to a `Dataset`."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from kmeans_dask.backends.reference.arrays import MOST_FEATURES, Array
from kmeans_dask.defaults import MISSING, Missing
from kmeans_dask.errors import DataError, EmptyInputError, SettingError
from kmeans_dask.io import filesystems, joining, listing
from kmeans_dask.io.columns import ChosenCells, Column, ColumnLookup, cell_blocks
from kmeans_dask.io.dataset import Dataset, auto_chunk_rows, most_chunk_rows
from kmeans_dask.io.formats import condition_of, manifest_of, resolve
from kmeans_dask.io.formats.base import Format
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import MissingMarkers, ReadOptions, check_choice
from kmeans_dask.io.source import Source, StoredSource


def open_dataset(
    data: Any, *, weights: Any, reference: Any, missing: Missing = MISSING, **settings: Any
) -> Dataset:
    """Open an input, and return its `Dataset`. Most arguments are those of `open_points`."""
    check_choice("missing", missing, get_args(Missing))
    format_, data, condition = _resolved(data, settings)
    if condition and not format_.has_columns:
        raise SettingError(
            f"where needs a stored table or an AnnData, and X is a {type(data).__name__}. Filter "
            "it with its own library, or pass its path."
        )
    named, separate = _companions(format_, weights, reference)
    options = ReadOptions.of(named=named, skip_missing=missing == "skip", **settings)
    format_.check_settings(data, options)
    _add_digest(data, options)
    data, coded = format_.coded(data, options.categories) if options.categories else (data, {})
    rows, columns = format_.open(data, options)
    _check_rows(rows, options)
    columns = columns or ColumnLookup(rows.name, rows.coordinates().arrays)
    columns.null_values = options.null_values
    sources = {"rows": rows}
    sources |= {role: columns.numbers(name, role, rows.shape) for role, name in named.items()}
    for role, value in separate.items():
        own_format, value = resolve(rows.flattened(value))
        _add_digest(value, options)
        sources[role] = own_format.open_column(value, role, rows.shape, options.for_companion())
    ids, carried = exported_columns(columns, options)
    # A table's own readers apply the condition.
    chosen = _chosen_rows(condition, rows, columns) if condition and not format_.is_table else None
    sources = {role: _part_of(source, rows, chosen) for role, source in sources.items()}
    if chosen is not None:
        digest = hashlib.sha256(chosen.data).hexdigest()
        options.digests.append(functools.partial(_known_digest, digest))
    part = sources["rows"]
    for role, source in sources.items():
        if source.shape != part.shape:
            raise DataError(
                f"{source.name} has shape {source.shape}, but the rows of {part.name} have shape "
                f"{part.shape}. `{role}` needs one number per row."
            )
    if format_.is_table:
        coded = {name: columns.column(name) for name in options.categories}
    return Dataset(
        sources,
        options.chunk_rows or auto_chunk_rows(part),
        skip_missing=options.skip_missing,
        ids=ids and _part_of(ids, rows, chosen),
        carried=tuple(_part_of(column, rows, chosen) for column in carried),
        keep_gaps=options.keep_gaps,
        categories={column.name: column for column in coded.values()},
        markers=MissingMarkers(np.asarray(options.nodata).item(), options.null_values),
        digests=tuple(options.digests),
    )


def _chosen_rows(condition: Any, rows: Source, columns: ColumnLookup) -> Array:
    """Return a mask of the rows that meet a `Condition` on the arrays that lie beside them."""
    tested = list(map(columns.column, condition.columns))
    if len(rows.shape) > 1 or not tested or any(own.shape != rows.shape for own in tested):
        raise SettingError(
            f"where needs columns with one value for each row, and {rows.name} has none of those "
            "names. For a part of a cube or a raster, use `select`."
        )
    blocks = cell_blocks(tested, slice(0, rows.n_rows), most_chunk_rows(1))
    if not (chosen := np.concatenate([condition.holds(cells, {}) for _, cells in blocks])).any():
        raise condition.no_match(rows.name)
    return chosen


def _part_of(whole: Any, rows: Source, chosen: Array | None) -> Any:
    """Return the part of a source or a column that `select` or `where` chose.

    `rows` lie within the window of `select` already, and `chosen` is a mask of them, if any.
    """
    whole = whole.cropped(rows.window) if rows.window and whole.shape != rows.shape else whole
    if chosen is None or whole.shape != chosen.shape:
        return whole
    if isinstance(whole, Column):
        return ChosenCells(whole, chosen)
    if isinstance(whole, StoredSource):
        return joining.JoinedRows(whole.name, [whole], chosen)
    part = type(whole)(whole.array[chosen], whole.name, whole.feature_names)
    part.masked = whole.masked
    return part


def _add_digest(data: Any, options: ReadOptions) -> None:
    """Append to `options.digests` a function that fingerprints the files of `data`.

    Nothing is added unless `data` is a manifest with files: Zarr arrays add their own function.
    """
    if isinstance(data, Manifest) and data.relist:
        options.digests.append(functools.partial(_digest_now, data.relist))


def _digest_now(relist: Callable[[], Manifest], content: bool) -> str:
    return relist().digest(content)


def _known_digest(digest: str, content: bool) -> str:
    return digest


def exported_columns(
    columns: ColumnLookup, options: ReadOptions
) -> tuple[Column | None, tuple[Column, ...]]:
    """Return the column of ids, if there is one, and the columns to carry into an export."""
    name = options.id_column or columns.own_ids
    carried = (columns.carried(other) for other in dict.fromkeys(options.carry) if other != name)
    return columns.column(name) if name else None, tuple(carried)


def fingerprint_input(
    path: filesystems.Location,
    *,
    content: bool = False,
    others: Sequence[str] = (),
    weights: str | None = None,
    reference: str | None = None,
    **settings: Any,
) -> str:
    """Return a digest that changes when the files that `open_points` would read change.

    It converts no table. It reads no rows, unless `content` is set or the store gives neither ETags
    nor modification times.

    Parameters
    ----------
    path : path
        The input.
    content : bool, default=False
        Whether to hash the files' bytes, in place of their sizes and times.
    others : sequence of str, default=()
        Further paths whose files the digest covers, such as a saved model.
    weights, reference : str or None, default=None
        As in `open_points`. If they are paths, the digest covers their files.
    **settings
        Other arguments of `open_points`.

    Returns
    -------
    str

    Examples
    --------
    >>> import numpy as np
    >>> from kmeans_dask import fingerprint_input
    >>> np.save("rows.npy", [[0.0]])
    >>> before = fingerprint_input("rows.npy")
    >>> np.save("rows.npy", [[0.0], [1.0]])
    >>> fingerprint_input("rows.npy") == before
    False
    """
    format_, manifest, _ = _resolved(path, settings)
    if manifest.files:
        separate = _companions(format_, weights, reference)[1].values()
        digests = [
            own.digest(content) if own.files else listing.fingerprint_files([own], content)
            for own in (manifest, *map(manifest_of, separate))
        ]
        return listing.fingerprint_files(others, content, digests)
    # Only the arrays that are used count, and opening the store tells which those are.
    settings["may_read_rows"] = False
    dataset = open_dataset(manifest, weights=weights, reference=reference, **settings)
    return listing.fingerprint_files(others, content, dataset.fingerprint(content))


def likely_categories(path: filesystems.Location, **settings: Any) -> dict[str, int]:
    """Find the text columns of a table that suit one-hot encoding.

    Parameters
    ----------
    path : path
        The table.
    **settings
        The arguments of `open_points` that say how the file is written.

    Returns
    -------
    dict of str to int
        For each such column, the number of different values in its first rows.

    Examples
    --------
    >>> import pandas as pd
    >>> from kmeans_dask import likely_categories
    >>> pd.DataFrame({"x": range(40), "region": ["north", "south"] * 20}).to_parquet("t.parquet")
    >>> likely_categories("t.parquet")
    {'region': 2}
    """
    format_, data, _ = _resolved(path, settings)
    samples = format_.samples(data, ReadOptions.of(**settings), 1)
    return next((sample.likely_categories() for sample in samples), {})


def _resolved(data: Any, settings: dict[str, Any]) -> tuple[Format, Any, Any]:
    """Return an input's format, the manifest of a path or else the object, and any `Condition`.

    The condition is the part of `where` that is still to apply. `where` and `date` are removed from
    `settings`.
    """
    where, date = settings.pop("where", None), settings.pop("date", None)
    condition = None if isinstance(data, Manifest) else condition_of(where, date)
    format_, data = resolve(data, settings.get("format"), settings.get("version"), condition)
    return format_, data, data.condition if isinstance(data, Manifest) else condition


def _companions(
    format_: Format, weights: Any, reference: Any
) -> tuple[dict[str, str], dict[str, Any]]:
    """Sort `weights` and `reference` into names of the input's columns, and separate inputs.

    Return one dict for each of the two kinds, in that order. The keys are "weights" and
    "reference". An argument that is None is in neither dict.
    """
    named, separate = {}, {}
    for role, value in (("weights", weights), ("reference", reference)):
        if isinstance(value, str) and format_.has_columns and not filesystems.is_path(value):
            named[role] = value
        elif value is not None:
            separate[role] = value
    return named, separate


def _check_rows(rows: Source, options: ReadOptions) -> None:
    """Raise if the rows are empty or too wide, or if `nodata` or `select` cannot apply to them."""
    if rows.n_rows == 0 or rows.n_features == 0:
        raise EmptyInputError(
            f"{rows.name} is empty: it has {rows.n_rows} rows of {rows.n_features} features."
        )
    if rows.n_features > MOST_FEATURES:
        raise DataError(
            f"{rows.name} has {rows.n_features:,} features, and the limit is "
            f"{MOST_FEATURES:,}. If its rows are the features, set `feature_dim: 0`."
        )
    if options.nodata is not None:
        rows.require_dense("nodata")
    if options.select and not rows.window:
        raise SettingError(f"select needs a cube or a raster, and {rows.name} is neither.")
