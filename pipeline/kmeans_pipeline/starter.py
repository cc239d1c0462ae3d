"""The preparation that `init` suggests for a table, each key with its reason.

A first job for some data, as `init` prints it.
"""

import json
import re
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import kmeans_dask
from kmeans_dask import Listener, Points, defaults
from kmeans_dask.errors import AmbiguousInputError
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.config.documents import to_text
from kmeans_pipeline.config.loader import job_from
from kmeans_pipeline.stages.load import conversion_of, is_table, open_input

#: An exponential distribution has this skewness. Past it, a few large values draw the centres.
_SKEWED = 2
#: Fewer rows say little of a column's shape.
_FEWEST_ROWS = 30
#: Columns that a comment lists.
_MOST_NAMED = 12
#: What sets the columns of a series apart: a number, or the name of a month.
_PERIOD = re.compile(
    r"(?i)\d+|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?![a-z])"
)


class Suggestion(NamedTuple):
    line: str
    reason: str


def skewed_columns(names: Sequence[str], rows: Any) -> list[int]:
    """The places of the columns that need a logarithm.

    Columns whose names differ only in a number or a month are a series in one unit. All of a
    series gets the logarithm if most of it is skewed, so that its columns stay comparable.
    """
    series: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        series.setdefault(_PERIOD.sub("#", name), []).append(place)
    found = []
    for places in series.values():
        columns = rows[:, places]
        if 2 * sum(map(_is_skewed, columns.T)) > len(places) and not (columns < 0).any():
            found += places
    return sorted(found)


def _is_skewed(column: Any) -> bool:
    """Whether a column has a long tail of large values, which the logarithm at least halves."""
    values = column[np.isfinite(column)].astype(float)
    if len(values) < _FEWEST_ROWS or values.min() < 0:
        return False
    return _skewness(values) > max(_SKEWED, 2 * abs(_skewness(np.log1p(values))))


def _skewness(values: Any) -> float:
    spread = values.std()
    return float(np.mean(((values - values.mean()) / spread) ** 3)) if spread else 0.0


def suggestions(
    names: Sequence[str], gaps: Any, skewed: list[int], categories: dict[str, int]
) -> Iterator[Suggestion]:
    """`gaps` marks the cells of some rows."""
    if gaps.any() and not gaps.all(axis=0).any():
        shares = gaps.mean(axis=0)
        where = listed(
            [f"{names[j]} ({100 * shares[j]:.3g}%)" for j in np.flatnonzero(shares).tolist()]
        )
        reason = f"There are gaps in {where}. Without this, those rows get no cluster."
        yield Suggestion("impute: median", reason)
    if logged := [names[j] for j in skewed]:
        reason = f"Skewed, so that a few large values would draw the centres: {listed(logged)}."
        yield Suggestion(f"log: {_in_a_line(logged)}", reason)
    if categories:
        counts = listed([f"{name} ({count})" for name, count in categories.items()])
        reason = (
            f"Text with a few values: {counts}. Take the # from the next line to cluster by "
            "them too, but leave out one that holds the answer."
        )
        yield Suggestion(f"# one_hot: {_in_a_line(list(categories))}", reason)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _in_a_line(names: list[str]) -> str:
    return json.dumps(names, ensure_ascii=not all(map(str.isprintable, names)))


#: Above this ratio of standard deviations, the wide columns decide nearly alone.
_UNEVEN = 10
#: A standard deviation this far below the widest is rounding error, which scaling would inflate.
_NOISE = np.finfo(float).eps
#: A table's rows that are looked at: enough to judge its columns, and quick to convert.
_HEAD = 100_000
#: Whole numbers with no more values than this are classes. Sentinel-2's mask has 12.
_MOST_CLASSES = 20


def _inspect(settings: dict[str, Any], notes: list[str], listener: Listener) -> tuple[Points, Any]:
    """Open the data or a table's first rows. `settings` gets what that took, and `notes` why."""
    job = job_from({"input": settings})
    try:
        if not is_table(job):
            points = open_input(job, listener)
            return points, points.preview()
        with tempfile.TemporaryDirectory(prefix="kmeans-dask-") as scratch:
            head, conversion = f"{scratch}/head.zarr", conversion_of(job)
            found = kmeans_dask.ingest(
                job.input.path, head, limit=_HEAD, listener=listener, **conversion
            )
            settings |= {"id_column": found.id_column} if found.id_column else {}
            settings["columns"] = found.columns
            points = kmeans_dask.open_points(head, nodata=job.input.nodata)
            return points, points.preview()
    except AmbiguousInputError as error:
        # The list of null values grows with each new one. No other setting is overruled.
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
    """A raster's named bands that hold a few whole numbers, beside others that are measured."""
    if len(points.shape) < 2 or not points.feature_names:
        return []
    bands = dict(zip(points.feature_names, rows.T, strict=True))
    values = {name: np.unique(band[np.isfinite(band)]) for name, band in bands.items()}
    # The margin keeps a dim band from passing for a mask beside slightly brighter ones.
    if max(map(len, values.values())) < 3 * _MOST_CLASSES:
        return []
    few = {name: found for name, found in values.items() if 1 < len(found) <= _MOST_CLASSES}
    return [name for name, found in few.items() if (found == found.round()).all()]


def _mostly_missing(points: Points, rows: Any, can_impute: bool) -> dict[str, float]:
    """The named features that would cost most rows their label, with their fractions of gaps."""
    counts = np.isfinite(rows).sum(axis=0)
    # Measured against the fullest feature, since all of a raster's bands may lack the sea.
    fewest = min(counts.max(), 1) if can_impute else counts.max() / 2
    named = zip(points.feature_names or (), counts, strict=False)
    return {name: 1 - count / len(rows) for name, count in named if count < fewest}


def starter_job(data: str, flags: dict[str, Any], listener: Listener) -> str:
    settings = {"path": absolute(data)} | flags
    notes: list[str] = []
    points, rows = _inspect(settings, notes, listener)
    is_a_table = is_table(job_from({"input": settings}))
    masks = _class_masks(points, rows)
    sparse = _mostly_missing(points, rows, can_impute=is_a_table and not points.source.masked)
    kept = [name for name in points.feature_names or () if name not in masks and name not in sparse]
    if "columns" not in flags and kept and (masks or sparse):
        gaps = [f"{name} ({fraction:.0%})" for name, fraction in sparse.items()]
        reasons = {"a class mask, with a few whole numbers": masks, "mostly missing": gaps}
        for reason, names in reasons.items():
            if names:
                notes.append(f"Left out as {reason}: {listed(names)}.")
                listener.warning(notes[-1])
        settings["columns"] = kept
        points, rows = _inspect(settings, notes, listener)
    is_cut_short = is_a_table and points.n_rows == _HEAD
    size = f"{points.n_rows:,}{' or more' if is_cut_short else ''}"
    complete = rows[np.isfinite(rows).all(axis=1)]
    spreads = complete.std(axis=0) if len(complete) else np.zeros(points.n_features)
    spreads[spreads < _NOISE * spreads.max()] = 0
    varying = np.sort(spreads[spreads > 0]) if spreads.any() else np.ones(1)
    ratio = varying[-1] / varying[0]
    # A few flat features among many do not count, and fewer still among a table's chosen columns.
    narrow = varying[len(varying) // (20 if is_a_table and points.feature_names else 4)]
    scale = "standard" if varying[-1] / narrow > _UNEVEN and not points.source.is_sparse else "none"
    preparation = ""
    if is_a_table and points.feature_names:
        skewed = skewed_columns(points.feature_names, rows)
        scale = "standard" if skewed and points.n_features > 1 else scale  # A log has other units.
        preparation = _preparation(settings, points, rows, skewed)
    notes += _unheard(points, spreads)
    comments = "".join(f"# {line}\n" for note in notes for line in _wrapped(note))
    has_gaps = np.isnan(rows).any() and not points.source.masked
    missing = settings.pop("missing", "skip" if has_gaps else "error")
    return f"""\
# {size} rows of {points.n_features:,} features ({points.source.dtype}).
# Run it with `kmeans-dask run FILE`. `kmeans-dask schema` lists every key.
version: 1
seed: {defaults.SEED}
{comments}{to_text({"input": settings})}\
  {f"missing: {missing}":22}# error, or skip to give rows with NaN the label -1
features:
{preparation}\
  {f"scale: {scale}":22}# none, standard or robust; the columns' spreads differ {ratio:,.1f}-fold
model:
  {f"n_clusters: {min(8, max(1, len(complete) // 2))}":22}# change this first, or write auto
output:
  path: runs            # beside this file
compute:
  scheduler: threads    # or local, or an address such as tcp://host:8786
"""


def _preparation(settings: dict[str, Any], points: Points, rows: Any, skewed: list[int]) -> str:
    keys = ("format", "null_values", *defaults.DIALECT)
    how = {key: value for key, value in settings.items() if key in keys}
    categories = kmeans_dask.likely_categories(settings["path"], listener=_Deaf(), **how)
    categories.pop(settings.get("id_column", ""), None)
    gaps = np.isnan(rows) & (not points.source.masked)
    lines = []
    for line, reason in suggestions(points.feature_names or (), gaps, skewed, categories):
        lines += [*(f"# {part}" for part in _wrapped(reason)), line]
    return "".join(f"  {line}\n" for line in lines)


class _Deaf(Listener):
    """For a second look at a file, whose messages have been given."""

    def notice(self, message: str) -> None:
        pass

    warning = notice


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), 96, break_long_words=False, break_on_hyphens=False)


def _unheard(points: Points, spreads: Any) -> list[str]:
    """A note on the named columns that are narrow beside the widest."""
    places = np.flatnonzero((spreads > 0) & (spreads * _UNEVEN < spreads.max()))
    if not len(places) or not points.feature_names:
        return []
    names = listed([points.feature_names[place] for place in places])
    return [f"Without scaling, these columns would hardly count: {names}."]
