"""The preparation that `init` suggests for a table, each key with its reason."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

#: An exponential distribution has this skewness. Past it, a few large values draw the centres.
_SKEWED = 2
#: Fewer rows say little of a column's shape.
_FEWEST_ROWS = 30
#: Columns that a comment lists.
_MOST_NAMED = 12


class Suggestion(NamedTuple):
    line: str
    reason: str


def skewed_columns(rows: Any) -> list[int]:
    """Those with a long tail of large values, which the logarithm at least halves."""
    found = []
    for place, column in enumerate(rows.T):
        values = column[np.isfinite(column)].astype(float)
        if len(values) >= _FEWEST_ROWS and values.min() >= 0:
            skewness = _skewness(values)
            if skewness > max(_SKEWED, 2 * abs(_skewness(np.log1p(values)))):
                found.append(place)
    return found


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
