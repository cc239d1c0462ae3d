"""From the groups that the data supports to one of the candidates, with the reason in words."""

import math
from dataclasses import dataclass, field
from typing import Any

from kmeans_dask.analysis.choosing.levels import Evidence, Level
from kmeans_dask.analysis.choosing.separation import CLEAR, Separation

Table = list[dict[str, Any]]

_EVIDENCE: dict[Evidence, str] = {
    "apart": "the rows thin out clearly between any two neighbours",
    "touching": "they touch, but the silhouette peaks there and the rows thin out between them",
    "repeated": "each is one row, repeated",
    "islands": "sparse gaps part them, whatever their shapes",
}


@dataclass(frozen=True)
class Choice:
    """What `choose_k` found.

    Attributes
    ----------
    n_clusters : int
    criterion : the score that the table gives, "silhouette" or "eigengap"
    table : for each candidate, `n_clusters` and its scores
    is_clear : if not, no candidate is supported, and `n_clusters` is a guess
    clarity : the evidence, over the most that chance gives. Clear from 1
    coarser : candidates that group these clusters
    reason : the choice in words
    """

    n_clusters: int
    criterion: str
    table: list[dict[str, Any]]
    is_clear: bool = True
    clarity: float = 1.0
    coarser: list[int] = field(default_factory=list)
    reason: str = ""


def verdict(level: Level, criterion: str, table: Table, found: dict[int, Separation]) -> Choice:
    """`found` has the candidates' own separations, where k-means will make the clusters."""
    ks, count = [row["n_clusters"] for row in table], level.n_groups

    def choice(k: int, clarity: float, reason: str) -> Choice:
        is_clear = clarity >= 1
        coarser = [j for j in level.coarser if j < k and j in ks and is_clear]
        if coarser:
            reason += f"; they fall into {' or '.join(map(str, coarser))} coarser groups"
        # Rounding down keeps a near miss below 1.
        clarity = math.floor(100 * clarity) / 100
        return Choice(k, criterion, table, is_clear, clarity, coarser, f"{reason}.")

    if count == 1:
        k, basis = _guess(criterion, table)
        reason = (
            "The data has no clear clusters: nowhere do the rows thin out between groups by more "
            f"than chance would have it, so k = {k} is only {basis}"
        )
        return choice(k, level.clarity, reason)
    if count in ks:
        reason = f"The data supports {count} clusters: {_EVIDENCE[level.evidence]}"
        return choice(count, level.clarity, reason + _caveat(level, ks))
    advice = f"add {count} to the candidates"
    if count > ks[-1] > 1 and not found:  # Any of that many islands can be joined.
        reason = f"The data supports {count} clusters, and {ks[-1]} is the largest candidate"
        return choice(ks[-1], level.clarity, f"{reason}, so {advice}")
    apart = {k: one.depth / CLEAR for k, one in found.items() if one.n_groups == k > 1}
    supported = {k: level.clarity for k in level.coarser if k in ks} | apart
    if supported:
        k = max(supported)
        reason = f"The finest candidate that the data supports is {k}, but it has {count} groups"
        return choice(k, supported[k], f"{reason}, so {advice}")
    k = min(ks, key=lambda k: (abs(k - count), -k))
    reason = f"The candidates give no clear clusters, and {k} is only the nearest to the {count}"
    return choice(k, 0.0, f"{reason} groups that the data has, so {advice}")


def _guess(criterion: str, table: Table) -> tuple[int, str]:
    """The eigengap of rows without clusters is highest anywhere."""
    scored = [row for row in table if row.get("silhouette") is not None]
    if criterion != "silhouette" or not scored or table[0]["n_clusters"] == 1:
        return table[0]["n_clusters"], "the smallest candidate"
    best = max(scored, key=lambda row: row["silhouette"])
    return best["n_clusters"], "the candidate with the highest silhouette"


def _caveat(level: Level, ks: list[int]) -> str:
    if level.parted_at:
        return (
            ". But k-means with so many clusters does not follow those gaps: it first parts them "
            f"all at k = {level.parted_at}. Use that k to keep every group apart, or check whether "
            "a category or a few odd rows make the smallest"
        )
    is_last = level.n_groups == ks[-1] and level.evidence in ("apart", "touching")
    return ", and there may be more, as no larger k was tried" if is_last else ""
