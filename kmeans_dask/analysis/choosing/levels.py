"""The finest number of groups that the valleys between k-means clusters support."""

import math
from typing import Literal, NamedTuple

from kmeans_dask.analysis.choosing.separation import CLEAR, Separation, Survey
from kmeans_dask.analysis.choosing.spanning import coarser_levels, shortest_links
from kmeans_dask.exact.arrays import Array

#: Groups that show only by joining clusters are the best of many tries. So a second candidate must
#: show as many, or it must be the last, with this clarity.
_UNCONFIRMED = 1.5
#: Nor do they count with fewer rows than this to a cluster, as k-means then traces chance gaps.
_FEWEST_ROWS = 10
#: Valleys taken together are one test, not the best of hundreds, and need fewer standard errors.
_CLEAR_TOGETHER = 3.0
#: And those that are not clear alone must average so many. A cut through one cluster gives 0 or
#: less, and k-means adds up to 0.7 by seeking out chance gaps.
_LEAST_LEAN = 1.25
#: Valleys say little about clusters that leave out more than this share of the rows as strays.
_MOST_STRAYS = 0.05

#: Every valley is clear; the valleys are clear together; the rows are few, and repeat; gaps part
#: groups of any shape.
Evidence = Literal["apart", "touching", "repeated", "islands"]


class Level(NamedTuple):
    """Some number of groups that the data supports, or 1."""

    n_groups: int
    clarity: float  #: Clear from 1.
    evidence: Evidence = "apart"
    coarser: tuple[int, ...] = ()
    #: If k-means with `n_groups` clusters cuts elsewhere, the least k at which it parts them all.
    parted_at: int | None = None


def finest_level(
    survey: Survey, found: dict[int, Separation], scores: dict[int, float | None]
) -> Level:
    """Separations and silhouettes are by candidate, in rising order."""
    silhouettes = {k: score for k, score in scores.items() if score is not None}

    def coarser(centres: Array) -> tuple[int, ...]:
        return tuple(coarser_levels(link.length for link in shortest_links(centres, survey.device)))

    if (rows := survey.repeats.few_rows(max(found))) is not None:
        # As for a valley without rows, beside the rarest of them.
        depth = math.sqrt(2 * survey.repeats.copies.min() * math.log(2))
        return Level(len(rows), max(1, depth / CLEAR), "repeated", coarser(rows))
    level = Level(1, max(_nearest_miss(one) for one in found.values()))
    for k, one in found.items():
        if one.n_groups > level.n_groups and _is_sure(k, found, len(survey.sample.rows)):
            parted_at = None if one.n_groups == k else k
            level = Level(one.n_groups, one.depth / CLEAR, "apart", coarser(one.groups), parted_at)
    for k in _peaks(silhouettes):
        count = len(found[k].clusters)
        if count < level.n_groups or (count == level.n_groups and level.parted_at is None):
            continue
        # A coarser level with a higher silhouette keeps its valleys to itself.
        rivals = [j for j in silhouettes if j <= level.n_groups and silhouettes[j] > silhouettes[k]]
        clarity = _clarity_together(found[k], max(rivals, default=1, key=silhouettes.__getitem__))
        if clarity >= 1:
            level = Level(count, clarity, "touching", coarser(found[k].clusters))
    return level


def _is_sure(k: int, found: dict[int, Separation], n_rows: int) -> bool:
    one = found[k]
    if one.n_groups == len(one.clusters) and one.stray_share <= _MOST_STRAYS:
        return True
    is_confirmed = sum(other.n_groups >= one.n_groups for other in found.values()) > 1
    is_deep = k == max(found) and one.depth >= _UNCONFIRMED * CLEAR
    return (is_confirmed or is_deep) and n_rows >= _FEWEST_ROWS * k


def _nearest_miss(found: Separation) -> float:
    depths = [valley.depth for valley in found.valleys if valley.depth < CLEAR]
    return max([0, *depths]) / CLEAR


def _peaks(silhouettes: dict[int, float]) -> list[int]:
    """Candidates whose silhouette is above that of the one before, and of all that follow."""
    ks, scores = list(silhouettes), list(silhouettes.values())
    return [
        k
        for place, k in enumerate(ks)
        if scores[place] >= max(scores[place:]) and (not place or scores[place] > scores[place - 1])
    ]


def _clarity_together(found: Separation, n_known: int) -> float:
    """Of the valleys that the clusters add to those of `n_known` groups, by Stouffer's method."""
    added = [valley.lean for valley in found.valleys[: len(found.clusters) - n_known]]
    weak = [valley.lean for valley in found.valleys if valley.depth < CLEAR]
    if not added or not weak or found.stray_share > _MOST_STRAYS:
        return 0.0
    together = sum(added) / math.sqrt(len(added))
    return min(together / _CLEAR_TOGETHER, sum(weak) / len(weak) / _LEAST_LEAN)
