"""Opening an input: from a path or an object, and its settings, to a `Dataset`."""

import functools
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import MOST_FEATURES
from kmeans_dask.errors import DataError, EmptyInputError, SettingError
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.dataset import Dataset, auto_chunk_rows
from kmeans_dask.io.filesystems import Location, is_path
from kmeans_dask.io.formats import manifest_of, resolve
from kmeans_dask.io.formats.base import Format
from kmeans_dask.io.listing import fingerprint_files
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import MissingMarkers, ReadOptions
from kmeans_dask.io.source import Source


def open_dataset(
    data: Any,
    *,
    weights: Any = None,
    reference: Any = None,
    missing: defaults.Missing = defaults.MISSING,
    keep_gaps: bool = False,
    chunk_rows: int | None = None,
    **settings: Any,
) -> Dataset:
    """Open an input, and return its `Dataset`. Most arguments are those of `open_points`.

    With `keep_gaps`, NaN stays in the rows, for imputation to fill in.
    """
    if missing not in get_args(defaults.Missing):
        raise SettingError(f"missing must be 'error' or 'skip', not {missing!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise SettingError(f"chunk_rows must be at least 1, not {chunk_rows}.")
    format_, data = resolve(data, settings.get("format"), settings.get("version"))
    named, separate = _companions(format_, weights, reference)
    options = ReadOptions.of(named=named, skip_missing=missing == "skip", **settings)
    format_.check_settings(data, options.given_settings())
    _add_digest(data, options)
    data, coded = format_.coded(data, options.categories) if options.categories else (data, {})
    rows, columns = format_.open(data, options)
    _check_size(rows)
    if options.nodata is not None:
        rows.require_dense("nodata")
    columns = columns or ColumnLookup(rows.name)
    columns.null_values = options.null_values
    sources = {"rows": rows}
    for role, name in named.items():
        sources[role] = columns.numbers(name, role, rows.shape)
    for role, value in separate.items():
        own_format, value = resolve(rows.flattened(value))
        _add_digest(value, options)
        sources[role] = own_format.open_column(value, role, rows.shape, options.for_companion())
    for role, source in sources.items():
        if source.shape != rows.shape:
            raise DataError(
                f"{source.name} has shape {source.shape}, but the rows of {rows.name} have shape "
                f"{rows.shape}. The {role} need one number per row."
            )
    ids, carried = exported_columns(columns, options)
    if format_.is_table:
        coded = {name: columns.column(name) for name in options.categories}
    categories = {column.name: column for column in coded.values()}
    chunk_rows = chunk_rows or auto_chunk_rows(rows)
    return Dataset(
        sources,
        chunk_rows,
        skip_missing=missing == "skip",
        ids=ids,
        carried=carried,
        keep_gaps=keep_gaps,
        categories=categories,
        markers=MissingMarkers(np.asarray(options.nodata).item(), options.null_values),
        digests=tuple(options.digests),
    )


def _add_digest(data: Any, options: ReadOptions) -> None:
    """Append to `options.digests` a function that fingerprints the files of `data`.

    Nothing is added unless `data` is a manifest with files: Zarr arrays add their own function. The
    function holds no list of files, so that it is small to send to workers.
    """
    if isinstance(data, Manifest) and data.files:
        version = data.snapshot.version if data.snapshot else None
        options.digests.append(functools.partial(_digest_now, data.name, data.format, version))


def _digest_now(path: str, format: str, version: int | None, content: bool) -> str:
    return manifest_of(path, format, version).digest(content)


def exported_columns(
    columns: ColumnLookup, options: ReadOptions
) -> tuple[Column | None, tuple[Column, ...]]:
    """Return the column of ids, if there is one, and the columns to carry into an export."""
    name = options.id_column or columns.own_ids
    carried = (columns.column(other) for other in dict.fromkeys(options.carry) if other != name)
    return columns.column(name) if name else None, tuple(carried)


def fingerprint_input(
    path: Location,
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
    format_, manifest = resolve(path, settings.get("format"), settings.get("version"))
    if manifest.files:
        separate = _companions(format_, weights, reference)[1].values()
        own = [manifest_of(other) for other in separate]
        digests = [
            m.digest(content) if m.files else fingerprint_files([m], content)
            for m in (manifest, *own)
        ]
        return fingerprint_files(others, content, digests)
    # Only the arrays that are used count, and opening the store tells which those are.
    settings |= {"weights": weights, "reference": reference, "may_read_rows": False}
    dataset = open_dataset(manifest, **settings)
    return fingerprint_files(others, content, dataset.fingerprint(content))


def likely_categories(path: Location, **settings: Any) -> dict[str, int]:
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
    format_, data = resolve(path, settings.get("format"), settings.get("version"))
    return format_.likely_categories(data, ReadOptions.of(**settings))


def _companions(
    format_: Format, weights: Any, reference: Any
) -> tuple[dict[str, str], dict[str, Any]]:
    """Sort `weights` and `reference` into names of the input's columns, and separate inputs.

    Return one dict for each of the two kinds, in that order. The keys are "weights" and
    "reference". An argument that is None is in neither dict.
    """
    named, separate = {}, {}
    for role, value in (("weights", weights), ("reference", reference)):
        if isinstance(value, str) and format_.has_columns and not is_path(value):
            named[role] = value
        elif value is not None:
            separate[role] = value
    return named, separate


def _check_size(rows: Source) -> None:
    if rows.n_rows == 0 or rows.n_features == 0:
        raise EmptyInputError(
            f"{rows.name} is empty: it has {rows.n_rows} rows of {rows.n_features} features."
        )
    if rows.n_features > MOST_FEATURES:
        raise DataError(
            f"{rows.name} has {rows.n_features:,} features, and the limit is "
            f"{MOST_FEATURES:,}. If its rows are the features, set `feature_dim: 0`."
        )
