"""The page's table of clusters, as much of it as a page can hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.report.numbers import aligned, digits_for, share

#: A reader takes in no more, and a phone draws no more in a second.
_MOST_COLUMNS, _MOST_ROWS = 40, 2000
#: The table's share of the page's 5 MB, and about what a row and a cell take of it.
_MOST_BYTES, _ROW_BYTES, _CELL_BYTES = 1_400_000, 330, 60
#: Cells are shaded at so many standard deviations from the mean of all rows.
_SHADED_FROM = (0.5, 1.5)
#: With a kernel, the clusters whose real row is shown.
_MOST_REPRESENTED = 100


class Cell(NamedTuple):
    text: str
    value: float | None  #: For sorting.
    shade: str = ""


class Listing(NamedTuple):
    columns: list[str]
    n_columns: int  #: Of which those are the ones in which clusters differ most.
    overall: list[Cell]
    clusters: list[dict[str, Any]]  #: As in metrics.json, with `cells`, and perhaps `row`.


def listing_of(metrics: dict[str, Any], has_kernel: bool) -> Listing:
    every = metrics.get("columns", [])
    places = _telling_columns(metrics["clusters"], every)
    clusters = _as_many_as_fit(metrics["clusters"], len(places))
    overall, cells, rows = [], [], []
    for j in places:
        column, means = every[j], [c["mean"] and c["mean"][j] for c in clusters]
        largest = max(abs(mean or 0) for mean in means)
        form = functools.partial(
            aligned, largest=largest, digits=digits_for(means, column["spread"])
        )
        overall.append(_cell(column["mean"], column, form))
        cells.append([_cell(mean, column, form) for mean in means])
        represented = clusters[: _MOST_REPRESENTED * has_kernel]
        rows.append([form(c["centre"][j]) for c in represented if c["centre"]])
    listed = [
        cluster | {"cells": [own[i] for own in cells], "row": [r[i] for r in rows if i < len(r)]}
        for i, cluster in enumerate(clusters)
    ]
    return Listing([every[j]["name"] for j in places], len(every), overall, listed)


def _telling_columns(clusters: list[dict[str, Any]], columns: list[dict[str, Any]]) -> list[int]:
    """By the largest contrast of any cluster, so that what marks a small one is shown."""
    if len(columns) <= _MOST_COLUMNS:
        return list(range(len(columns)))
    means = np.array([cluster["mean"] for cluster in clusters if cluster["mean"]])
    middles, spreads = np.array([(c["mean"], c["spread"] or np.inf) for c in columns]).T
    contrasts = np.abs(means - middles).max(axis=0) / spreads
    return sorted(np.argsort(-contrasts, kind="stable")[:_MOST_COLUMNS].tolist())


def _as_many_as_fit(clusters: list[dict[str, Any]], n_columns: int) -> list[dict[str, Any]]:
    """The largest, in the order of their numbers."""
    largest = sorted(clusters, key=lambda cluster: -cluster["size"])[:_MOST_ROWS]
    sizes = [_ROW_BYTES + n_columns * _CELL_BYTES + 2 * len(c.get("name", "")) for c in largest]
    count = int(np.searchsorted(np.cumsum(sizes), _MOST_BYTES))
    return sorted(largest[: max(count, 1)], key=lambda cluster: cluster["cluster"])


def _cell(mean: float | None, column: dict[str, Any], form: Callable[[float], str]) -> Cell:
    if mean is None:
        return Cell("–", None)
    contrast = (mean - column["mean"]) / (column["spread"] or np.inf)
    level = int(np.searchsorted(_SHADED_FROM, abs(contrast)))
    shade = f"{'up' if contrast > 0 else 'down'}{level}" if level else ""
    # A share that has been through the scaling and back is not exactly 0.
    text = share(round(mean, 9) + 0.0) if column["is_share"] else form(mean)
    return Cell(text, mean, shade)
