"""The preparation that `init` suggests for a table, each key with its reason."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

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
