"""Inspects data and writes a first job file for it, for `kmeans-dask init`.

The job suggests columns, scaling, imputation, logarithms and one-hot encoding, from a sample of the
rows. A comment gives the reason for each suggestion.
"""

import json
import re
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kmeans_dask import Listener, Points, defaults, ingest, likely_categories, open_points
from kmeans_dask.errors import AmbiguousInputError
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.config.loader import job_from, to_text
from kmeans_pipeline.stages.load import SilentListener, conversion_of, is_table, open_input

#: How many of a table's first rows are inspected: enough to judge it, and quick to convert.
_TABLE_ROWS = 100_000
#: Above this ratio of standard deviations, the widest columns decide the clusters almost alone.
_UNEVEN_RATIO = 10
#: A standard deviation below this fraction of the largest is rounding error. Scaling would turn
#: such a column into noise.
_ROUNDING_FRACTION = np.finfo(float).eps
#: The skewness of an exponential distribution. Above it, a few large values pull the centres.
_MAX_SKEWNESS = 2
#: With fewer rows than this, a column's skewness is too uncertain to act on.
_MIN_ROWS_FOR_SKEWNESS = 30
#: A band of integers with at most this many values is a class mask. Sentinel-2's mask has 12.
_MAX_CLASSES = 20
#: The most column names that one comment lists, so that it stays short.
_MAX_NAMES_LISTED = 12
#: The part of a name in which the columns of a time series differ: a number, or a month's name.
_PERIOD = re.compile(
    r"(?i)\d+|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?![a-z])"
)


def starter_job(data: list[str], flags: dict[str, Any], listener: Listener) -> str:
    """Return the text of a job for the input at `data`. `flags` are keys of the job's `input`."""
    paths = list(map(absolute, data))
    settings = {"path": paths if paths[1:] else paths[0]} | flags
    notes: list[str] = []
    points, rows = _inspect(settings, notes, listener)
    is_a_table = is_table(job_from(settings))
    masks = _class_masks(points, rows)
    empty = _mostly_missing(points, rows, can_impute=is_a_table and not points.source.masked)
    kept = [name for name in points.feature_names or () if name not in masks and name not in empty]
    if "columns" not in flags and kept and (masks or empty):
        fractions = [f"{name} ({fraction:.0%})" for name, fraction in empty.items()]
        reasons = {"a class mask, with a few whole numbers": masks, "mostly missing": fractions}
        for reason, names in reasons.items():
            if names:
                notes.append(f"Left out as {reason}: {_listed(names)}.")
                listener.warning(notes[-1])
        settings["columns"] = kept
        points, rows = _inspect(settings, notes, listener)

    complete_rows = rows[np.isfinite(rows).all(axis=1)]
    stds = complete_rows.std(axis=0) if len(complete_rows) else np.zeros(points.n_features)
    stds[stds < _ROUNDING_FRACTION * stds.max()] = 0
    varying = np.sort(stds[stds > 0]) if stds.any() else np.ones(1)
    table_columns = points.feature_names if is_a_table else None
    # A few nearly constant features do not call for scaling, so the narrowest quarter is ignored.
    # A table's columns were each chosen to matter, so there it is only the narrowest twentieth.
    narrow_std = varying[len(varying) // (20 if table_columns else 4)]
    needs_scaling = varying[-1] / narrow_std > _UNEVEN_RATIO and points.source.can_be_centred
    is_missing = np.isnan(rows) & (not points.source.masked)
    preparation = ""
    if table_columns:
        skewed = _skewed_columns(table_columns, rows)
        # A logarithm gives its column other units than the remaining columns have.
        needs_scaling = needs_scaling or (bool(skewed) and points.n_features > 1)
        preparation = _preparation(table_columns, is_missing, skewed) + _one_hot(settings)
    is_narrow = (stds > 0) & (stds * _UNEVEN_RATIO < stds.max())
    if points.feature_names and is_narrow.any():
        narrow = _listed([points.feature_names[j] for j in np.flatnonzero(is_narrow)])
        notes.append(f"Without scaling, these columns would hardly count: {narrow}.")

    settings.pop("date", None)  # Each run has its own date.
    size = f"{points.n_rows:,}{' or more' if is_a_table and points.n_rows == _TABLE_ROWS else ''}"
    missing = f"missing: {settings.pop('missing', 'skip' if is_missing.any() else 'error')}"
    scale = f"scale: {'standard' if needs_scaling else 'none'}"
    n_clusters = f"n_clusters: {min(8, max(1, len(complete_rows) // 2))}"
    ratio = varying[-1] / varying[0]
    return f"""\
# The input has {size} rows of {points.n_features:,} features ({points.source.dtype}).
# Run this job with `kmeans-dask run FILE`. `kmeans-dask schema` lists every key.
version: 1
seed: {defaults.SEED}
{"".join(map(_comment, notes))}{to_text({"input": settings})}\
  {missing:22}# for a row with a missing value: error, or skip to label it -1
features:
{textwrap.indent(preparation, "  ")}\
  {scale:22}# none, standard or robust; standard deviations differ {ratio:,.1f}-fold
model:
  {n_clusters:22}# change this first, or write auto to let the job choose
output:
  path: runs            # a folder beside this file
compute:
  scheduler: threads    # or local, or a Dask scheduler's address such as tcp://host:8786
"""


def _inspect(settings: dict[str, Any], notes: list[str], listener: Listener) -> tuple[Points, Any]:
    """Open the input, or a table's first rows, and return the points and a sample of their rows.

    If the input is ambiguous, the most likely settings are added to `settings`, and a sentence that
    says so is added to `notes`. A table's detected columns are added to `settings` too.
    """
    job = job_from(settings)
    try:
        if not is_table(job):
            points = open_input(job, listener)
            return points, points.preview()
        with tempfile.TemporaryDirectory(prefix="kmeans-dask-") as scratch:
            head, options = f"{scratch}/head.zarr", conversion_of(job)
            found = ingest(job.input.path, head, limit=_TABLE_ROWS, listener=listener, **options)
            settings |= {"id_column": found.id_column} if found.id_column else {}
            settings["columns"] = found.columns
            points = open_points(head, nodata=job.input.nodata)
            return points, points.preview()
    except AmbiguousInputError as error:
        # A suggestion may extend `null_values`, but must not replace any other setting.
        fixed = {key: value for key, value in settings.items() if key != "null_values"}
        is_new = settings | error.suggestion != settings
        if not is_new or (error.suggestion | fixed) != (fixed | error.suggestion):
            raise
        assumed = f"Assuming {json.dumps(error.suggestion, ensure_ascii=False)}. {error.reason}"
        listener.warning(f"{error} {assumed}".strip())
        notes.append(assumed)
        settings |= error.suggestion
        return _inspect(settings, notes, listener)


def _class_masks(points: Points, rows: Any) -> list[str]:
    """Return the names of the raster bands that seem to hold class codes, such as a cloud mask.

    Such a band has only a few distinct whole numbers in the sample `rows`. The list is empty unless
    another band has many more values.
    """
    if not points.source.is_raster or not points.feature_names:
        return []
    bands = zip(points.feature_names, rows.T, strict=True)
    values = {name: np.unique(band[np.isfinite(band)]) for name, band in bands}
    # The factor of 3 stops a dark band from looking like a mask beside slightly brighter bands.
    if max(map(len, values.values())) < 3 * _MAX_CLASSES:
        return []
    few = {name: found for name, found in values.items() if 1 < len(found) <= _MAX_CLASSES}
    return [name for name, found in few.items() if (found == found.round()).all()]


def _mostly_missing(points: Points, rows: Any, can_impute: bool) -> dict[str, float]:
    """Return the features that are mostly missing in the sample `rows`, with their fractions.

    Such a feature has under half as many values as the most complete one. With `can_impute`, only a
    feature that has no values at all is returned.
    """
    counts = np.isfinite(rows).sum(axis=0)
    # Compare with the most complete feature, because all bands may lack an area such as the sea.
    min_count = min(counts.max(), 1) if can_impute else counts.max() / 2
    named = zip(points.feature_names or (), counts, strict=False)
    return {name: 1 - count / len(rows) for name, count in named if count < min_count}


def _skewed_columns(names: Sequence[str], rows: Any) -> list[str]:
    """Return the names of the columns that should get a logarithm, in the table's order.

    Columns whose names differ only in a number or a month are one series with one unit. If most of
    a series is skewed, all of it gets the logarithm, so that its columns stay comparable.
    """
    series: dict[str, list[int]] = {}
    for j, name in enumerate(names):
        series.setdefault(_PERIOD.sub("#", name), []).append(j)
    skewed = []
    for indices in series.values():
        columns = rows[:, indices]
        if 2 * sum(map(_is_skewed, columns.T)) > len(indices) and not (columns < 0).any():
            skewed += indices
    return [names[j] for j in sorted(skewed)]


def _is_skewed(column: Any) -> bool:
    """Return whether a column is strongly skewed, and a logarithm at least halves the skewness."""
    values = column[np.isfinite(column)].astype(float)
    if len(values) < _MIN_ROWS_FOR_SKEWNESS or values.min() < 0:
        return False
    return _skewness(values) > max(_MAX_SKEWNESS, 2 * abs(_skewness(np.log1p(values))))


def _skewness(values: Any) -> float:
    std = values.std()
    return float(np.mean(((values - values.mean()) / std) ** 3)) if std else 0.0


def _one_hot(settings: dict[str, Any]) -> str:
    """Return YAML comments that suggest `one_hot` for the text columns that look like categories.

    `settings` are the keys of the job's `input`. The id column is left out.
    """
    keys = ("format", "null_values", *defaults.DIALECT)
    options = {key: value for key, value in settings.items() if key in keys}
    # The file's messages were shown when it was first opened.
    found = likely_categories(settings["path"], listener=SilentListener(), **options)
    found = {name: count for name, count in found.items() if name != settings.get("id_column", "")}
    counts = _listed([f"{name} ({count})" for name, count in found.items()])
    reason = _comment(
        f"Text columns with a few values: {counts}. To cluster by them too, remove the # from "
        "the next line. A column of known labels goes in evaluate.reference instead."
    )
    return f"{reason}# one_hot: {_yaml_list(found)}\n" if found else ""


def _preparation(names: Sequence[str], is_missing: Any, skewed: list[str]) -> str:
    """Return YAML lines that suggest `impute` and `log`, each with its reason.

    `names` are the table's columns, and `is_missing` has one boolean for each cell of the sampled
    rows. `skewed` names the columns for `log`.
    """
    text = ""
    if is_missing.any() and not is_missing.all(axis=0).any():
        percentages = zip(names, 100 * is_missing.mean(axis=0), strict=True)
        where = _listed([f"{name} ({percent:.3g}%)" for name, percent in percentages if percent])
        reason = f"Values are missing in {where}. Unless imputed, those rows get no cluster."
        text += f"{_comment(reason)}impute: median\n"
    if skewed:
        reason = f"Skewed columns, whose large values would pull the centres: {_listed(skewed)}."
        text += f"{_comment(reason)}log: {_yaml_list(skewed)}\n"
    return text


def _listed(names: Sequence[str]) -> str:
    """Return names separated by commas. A long list ends with a count of the remaining names."""
    n_more = len(names) - _MAX_NAMES_LISTED
    return ", ".join(names[:_MAX_NAMES_LISTED]) + (f" and {n_more:,} more" if n_more > 0 else "")


def _yaml_list(names: Iterable[str]) -> str:
    """Return names as a YAML list on one line, escaped if any of them is not printable."""
    return json.dumps(list(names), ensure_ascii=not all(map(str.isprintable, names)))


def _comment(text: str) -> str:
    """Return text as YAML comment lines that fit in 100 characters."""
    one_line = " ".join(text.split())
    lines = textwrap.wrap(one_line, 96, break_long_words=False, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)
